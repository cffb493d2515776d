"""From one folder to a `Task`."""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from gymwright.core.errors import DeclarationError
from gymwright.grading import Rubric
from gymwright.grading.verifiers import Cases, Pytest
from gymwright.sandbox import Image, Network, SandboxLimits, SandboxSpec, Selection
from gymwright.sandbox.spec import HOST, absolute
from gymwright.tasks.config import (
    Artifact,
    EnvironmentTable,
    Networked,
    StepTable,
    Table,
    TaskConfig,
    VerifierTable,
)
from gymwright.tasks.contents import REWARD_FOLDER
from gymwright.tasks.layout import Layout
from gymwright.tasks.oddities import oddities
from gymwright.tasks.options import TaskOptions
from gymwright.tasks.refusals import UnsupportedTask, refuse_unsupported
from gymwright.tasks.rubric import RubricReader
from gymwright.tasks.task import Grading, Step, Task
from gymwright.tasks.text import read_text
from gymwright.tasks.variables import Variables

T = TypeVar("T", bound=Table)

ALWAYS_HANDED_OVER = "/logs/artifacts"


class Reader:
    def __init__(self, folder: Path, options: TaskOptions) -> None:
        self._folder, self._options = folder, options
        self._layout, self._variables = Layout(folder), Variables(options.allow_env)
        settings = self._layout.file("task.toml")
        self._config = TaskConfig.parse(read_text(settings) if settings else "")

    def read(self, name: str, split: str) -> Task:
        config = self._config
        refuse_unsupported(config, self._folder)
        names = [step.name for step in config.steps]
        if len(set(names)) < len(names):
            raise DeclarationError("task.toml: two steps have one name")
        agents = [_over(config.agent, step.agent) for step in config.steps] or [config.agent]
        networks = {self._network(config.environment, agent) for agent in agents}
        if len(networks) > 1:
            raise UnsupportedTask(
                "it needs a network rule that changes between steps, which share one sandbox"
            )
        spec = self._spec(config.environment, self._agent_image(agents[0].user), networks.pop())
        steps = [self._step(table, f"steps/{table.name}/", spec) for table in config.steps]
        steps = steps or [self._step(StepTable(name="tests"), "", spec)]
        with _setting("solution.env"):
            solution_env = self._variables.fill(config.solution.env)
        split = config.gymwright.split or split
        warnings = list(oddities(self._folder, config, spec, steps, self._options, self._variables.withheld))
        return Task(name, self._folder, split, config, spec, steps, solution_env, warnings, self._rubric())

    def _rubric(self) -> Rubric | None:
        config, own = self._config, self._config.gymwright
        if own.rubric is None:
            return None
        if config.steps:
            raise DeclarationError(
                "task.toml: a rubric cannot go with [[steps]]; use items with subgoal = true"
            )
        if (own.reward_floor, own.reward_maximum) != (0, 1):
            raise DeclarationError(
                "task.toml: a rubric scores from 0 to 1; remove reward_floor and reward_maximum"
            )
        rubric = RubricReader(self._folder).read(own.rubric)
        if own.hand_over == "tree" and any(isinstance(e.check, Cases | Pytest) for e in rubric.entries):
            raise DeclarationError(
                'task.toml: cases and pytest need the work directory, so not hand_over = "tree"'
            )
        return rubric

    def _step(self, table: StepTable, prefix: str, spec: SandboxSpec) -> Step:
        agent = _over(self._config.agent, table.agent)
        instruction = self._layout.instruction(prefix)
        solution = self._script_of_step(prefix, "solution/solve.sh")
        files = self._layout.folder(f"{prefix}workdir") if prefix else None
        if files:
            self._layout.script(f"{prefix}workdir/setup.sh")
        return Step(
            name=table.name,
            instruction=instruction,
            user=agent.user,
            seconds=agent.timeout_sec,
            files=files,
            healthcheck=table.healthcheck,
            solution=solution and solution.parent,
            grading=self._grading(table, prefix, spec),
            min_reward=table.min_reward,
        )

    def _grading(self, step: StepTable, prefix: str, agent: SandboxSpec) -> Grading:
        config, own = self._config, self._config.gymwright
        verifier = _over(config.verifier, step.verifier)
        places = ["tests", f"{prefix}tests"] if prefix else ["tests"]
        tests = [folder for place in places if (folder := self._layout.folder(place))]
        table = (verifier.is_separate and verifier.environment) or config.environment
        own_image = self._verifier_image(verifier, tests) if verifier.is_separate else None
        if not (own_image or self._script_of_step(prefix, "tests/test.sh") or own.rubric is not None):
            raise DeclarationError(
                f"{prefix}tests/test.sh is missing; it must write a number to {REWARD_FOLDER}/reward.txt"
            )
        if verifier.is_separate and own.hand_over != "workdir":
            raise DeclarationError(
                f'task.toml: hand_over = "{own.hand_over}" cannot go with a separate verifier'
            )
        spec = self._spec(table, own_image or agent.image, self._network(table, verifier))
        with _setting("verifier.env"):
            variables = {**spec.env, **self._variables.fill(config.verifier.env | step.verifier.env)}
        limits = replace(spec.limits, disk_mb=max(spec.limits.disk_mb, agent.limits.disk_mb))
        return Grading(
            spec=replace(spec, env=variables, limits=limits),
            user=verifier.user,
            seconds=verifier.timeout_sec,
            tests=[] if own_image else tests,
            hand_over="artifacts" if verifier.is_separate else own.hand_over,
            artifacts=_selection([*config.artifacts, *step.artifacts], whole=own_image is not None),
            collect=[*config.verifier.collect, *step.verifier.collect],
            healthcheck=(step.healthcheck or table.healthcheck) if own.restart else None,
        )

    def _script_of_step(self, prefix: str, name: str) -> Path | None:
        """The step's own, or else the task's."""
        return self._layout.script(prefix + name) or self._layout.script(name)

    def _agent_image(self, user: str | None) -> Image:
        table, own = self._config.environment, self._config.gymwright
        files, dockerfile = self._layout.folder("environment"), self._layout.file("environment/Dockerfile")
        name = self._options.image or own.image or table.docker_image
        with _setting("environment.workdir"):
            workdir = None if table.workdir is None else absolute(table.workdir)
        with _setting("the agent's image"):
            return Image(
                name=name or HOST,
                build=files if dockerfile and not name else None,
                # An image that stands in for a Dockerfile was built from it, and has the files already.
                files=files if name == HOST or not dockerfile else None,
                workdir=workdir,
                user=user,
                packages=own.packages if name == HOST or not (name or dockerfile) else (),
                build_timeout=table.build_timeout_sec,
            )

    def _verifier_image(self, verifier: VerifierTable, tests: list[Path]) -> Image | None:
        table = verifier.environment or EnvironmentTable()
        built = [folder for folder in tests if (folder / "Dockerfile").is_file()]
        if not (table.docker_image or built):
            return None
        build = None if table.docker_image else built[-1]
        with _setting("verifier.environment"):
            return Image(
                table.docker_image or HOST,
                build,
                workdir=table.workdir,
                build_timeout=table.build_timeout_sec,
            )

    def _spec(self, table: EnvironmentTable, image: Image, network: Network) -> SandboxSpec:
        own = self._config.gymwright
        stated = {
            "command_seconds": own.command_timeout_sec,
            "memory_mb": table.memory_mb,
            "processes": own.processes,
            "disk_mb": table.storage_mb,
            "output_bytes": own.output_bytes,
            "cpus": table.cpus,
        }
        limits = SandboxLimits(**{name: value for name, value in stated.items() if value})  # type: ignore[arg-type]
        with _setting("env"):
            return SandboxSpec(image, limits, network, self._variables.fill(table.env))

    def _network(self, baseline: Networked, phase: Networked) -> Network:
        if self._options.network:
            return Network.parse(self._options.network)
        rule = phase if phase.network_mode or phase.allowed_hosts else baseline
        if rule.network_mode == "allowlist" or rule.allowed_hosts:
            if rule.network_mode != "allowlist":
                raise DeclarationError('task.toml: allowed_hosts needs network_mode = "allowlist" beside it')
            with _setting("allowed_hosts"):
                return Network("allowlist", rule.allowed_hosts or ())
        return Network("open" if rule.network_mode == "public" else "none")


@contextmanager
def _setting(name: str) -> Iterator[None]:
    """A sandbox's own checks do not know where a value was written."""
    try:
        yield
    except DeclarationError as error:
        raise DeclarationError(f"task.toml: {name}: {error}") from None


def _selection(artifacts: Sequence[Artifact], *, whole: bool) -> Selection:
    with _setting("artifacts"):
        paths = [absolute(artifact.source) for artifact in artifacts]
    exclude = [
        posixpath.join(path, between, pattern.removeprefix("./").rstrip("/"))
        for path, artifact in zip(paths, artifacts, strict=True)
        for pattern in artifact.exclude
        for between in ("", "*")  # at the artifact's top, or deeper
    ]
    return Selection([ALWAYS_HANDED_OVER, *paths], exclude, whole=whole)


def _over(base: T, step: T) -> T:
    """A step's table, with the task's values where it states none."""
    return base.model_copy(update={name: getattr(step, name) for name in step.model_fields_set})
