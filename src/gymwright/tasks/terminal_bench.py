"""Reads a folder in the layout of Terminal-Bench 1, which SETA also uses, as a `Task`."""

import json
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from gymwright.core.errors import DeclarationError
from gymwright.sandbox import Image, Network, SandboxLimits, SandboxSpec
from gymwright.sandbox.spec import HOST
from gymwright.sandbox.workspace import MAIN
from gymwright.tasks.compose import COMPOSE_FILES, PROVIDED, Compose
from gymwright.tasks.config import Seconds, Weights, first_fault
from gymwright.tasks.folder import Layout, Variables
from gymwright.tasks.options import TaskOptions
from gymwright.tasks.task import Grading, Scoring, Service, Solution, Sources, Task, TaskStep, UnsupportedTask
from gymwright.tasks.text import read_text, read_yaml
from gymwright.tasks.toolchain import typed_in

MARKER_FILE = "task.yaml"

_BUILD_SECONDS = 1800
_CLIENT = "gymwright-client"
_KNOWN = {
    "T_BENCH_TEST_DIR": "/tests",
    "T_BENCH_TASK_DOCKER_CLIENT_CONTAINER_NAME": _CLIENT,
    "T_BENCH_TASK_DOCKER_NAME_PREFIX": "task",
    "T_BENCH_TASK_DOCKER_CLIENT_IMAGE_NAME": PROVIDED,
    "T_BENCH_TASK_LOGS_PATH": PROVIDED,
    "T_BENCH_TASK_AGENT_LOGS_PATH": PROVIDED,
    "T_BENCH_CONTAINER_LOGS_PATH": "/logs",
    "T_BENCH_CONTAINER_AGENT_LOGS_PATH": "/agent-logs",
}


class _Description(BaseModel):
    key: str = "base"
    description: str


class _Settings(BaseModel):
    instruction: str = ""
    descriptions: list[_Description] = Field(default_factory=list)
    """How the earliest tasks gave their instruction."""
    parser_name: str | None = None
    max_agent_timeout_sec: Seconds = 360
    max_test_timeout_sec: Seconds = 60


class _Keys(BaseModel, coerce_numbers_to_str=True):
    """One entry of solution.yaml."""

    command: str
    append_enter: bool = True
    block: bool = False
    min_timeout_sec: Annotated[float, Field(ge=0, lt=1e9)] = 0


def read_task(folder: Path, name: str, split: str, options: TaskOptions) -> Task:
    """Read a task. Raises `DeclarationError` if it is broken, or `UnsupportedTask` if it cannot be played."""
    layout, variables = Layout(folder), Variables(options.allow_env)
    file = layout.file(MARKER_FILE)
    assert file
    settings: _Settings = _validated(_Settings, read_yaml(file), MARKER_FILE)
    if settings.parser_name not in (None, "pytest"):
        raise UnsupportedTask(f"it needs the parser {settings.parser_name!r}, and only pytest's is here")
    instruction = settings.instruction or "".join(each.description for each in settings.descriptions[:1])
    if not instruction.strip():
        raise DeclarationError(f"{MARKER_FILE} has no instruction; write the agent's prompt in it")
    if not (script := layout.script("run-tests.sh")):
        raise DeclarationError("run-tests.sh is missing; it must run pytest with -rA")
    services = _services(folder, layout, variables, options, settings.max_agent_timeout_sec)
    network = Network.parse(options.network) if options.network else None
    tests, weights = [*filter(None, [layout.folder("tests")]), script], layout.file("weights.json")
    spec = services[MAIN].spec
    grading = Grading(
        spec=replace(spec, env={"TEST_DIR": "/tests", **spec.env}),
        network=network,
        seconds=settings.max_test_timeout_sec,
        tests=tests,
        command="bash /tests/run-tests.sh",
        in_terminal=True,
        report="pytest summary",
    )
    solution = _solution(layout)
    step = TaskStep("tests", instruction.strip(), grading, solution, settings.max_agent_timeout_sec, network)
    graded, solved = [*tests, *filter(None, [weights])], sorted(folder.glob("solution.*"))
    world = [
        path for path in sorted(folder.iterdir()) if path not in (*graded, *solved, folder / "gymwright.lock")
    ]
    return Task(
        name,
        folder,
        split,
        services,
        [step],
        Sources(world, graded, solved, {}),
        scoring=Scoring(weights=_weights(weights) if weights else None),
        warnings=variables.warnings,
        reads_variables=variables.were_read,
    )


def _services(
    folder: Path, layout: Layout, variables: Variables, options: TaskOptions, seconds: float
) -> dict[str, Service]:
    file = next(filter(None, map(layout.file, COMPOSE_FILES)), None)
    compose = file and Compose.read(file, folder, variables, _KNOWN, "client", _CLIENT)
    if options.image:
        image = Image(options.image)
    elif compose and (stated := compose.main_image()):
        image = stated
    else:
        image = Image(build=folder) if layout.file("Dockerfile") else Image(HOST)
    limits = SandboxLimits(command_seconds=seconds)
    main = Service(SandboxSpec(replace(image, build_timeout=_BUILD_SECONDS), limits))
    return compose.services(main, _BUILD_SECONDS) if compose else {MAIN: main}


def _solution(layout: Layout) -> Solution | None:
    """Return the reference: solution.sh, or a script that types solution.yaml's keys into tmux."""
    if script := layout.script("solution.sh"):
        return Solution([script], f"#!/bin/bash\n{typed_in('bash /solution/solution.sh')}\n")
    if not (file := layout.file("solution.yaml")):
        return None
    lines = ["#!/bin/bash", "set -e", "tmux new-session -d -s reference -x 160 -y 40 bash"]
    for keys in _validated(list[_Keys], read_yaml(file), file.name):
        waits = keys.block and keys.append_enter
        text = keys.command.rstrip("\n") + "; tmux wait -S done" if waits else keys.command
        lines.append(f"tmux send-keys -t reference -- {shlex.quote(text)}{' Enter' * keys.append_enter}")
        lines.append("tmux wait done" if waits else f"sleep {keys.min_timeout_sec:g}")
    return Solution([], "\n".join([*lines, ""]))


def _weights(file: Path) -> dict[str, float]:
    try:
        content = json.loads(read_text(file))
    except (ValueError, RecursionError) as error:
        raise DeclarationError(f"{file.name} is not JSON: {error}") from None
    weights: dict[str, float] = _validated(Weights, content, file.name)
    return weights


def _validated(kind: Any, content: object, name: str) -> Any:
    try:
        return TypeAdapter(kind).validate_python(content)
    except ValidationError as error:
        raise DeclarationError(f"{name}: {first_fault(error)}") from None
