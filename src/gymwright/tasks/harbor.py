"""Reads a folder in Harbor's format as a `Task`."""

import posixpath
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

from gymwright.core.errors import DeclarationError
from gymwright.core.gym import Candidate, Resources
from gymwright.core.tools import ToolCall
from gymwright.grading import Rubric
from gymwright.grading.verifiers import Cases, Pytest
from gymwright.sandbox import Image, Network, SandboxLimits, SandboxSpec, Selection
from gymwright.sandbox.packing import digest_of
from gymwright.sandbox.spec import HOST, absolute
from gymwright.sandbox.workspace import MAIN
from gymwright.tasks.compose import COMPOSE_FILES, PROVIDED, Compose
from gymwright.tasks.config import (
    Artifact,
    CandidateTable,
    EnvironmentTable,
    HealthcheckTable,
    McpTable,
    Networked,
    StepTable,
    Table,
    TaskConfig,
    VerifierTable,
    unknown_keys,
)
from gymwright.tasks.contents import REWARD_FOLDER
from gymwright.tasks.folder import Layout, Variables
from gymwright.tasks.mcp_transports import McpServer
from gymwright.tasks.options import TaskOptions
from gymwright.tasks.rubric import RubricReader
from gymwright.tasks.task import (
    WORKDIR,
    CollectHook,
    Grading,
    Healthcheck,
    PythonProject,
    Scoring,
    Service,
    Solution,
    Sources,
    Task,
    TaskStep,
    UnsupportedTask,
)
from gymwright.tasks.text import read_text

T = TypeVar("T", bound=Table)

MARKER_FILES = ("task.toml", "instruction.md")
ALWAYS_HANDED_OVER = "/logs/artifacts"

_PINNED_TABLES = {
    "world": ("environment", "agent", "solution"),
    "rubric": ("verifier", "artifacts", "steps", "multi_step_reward_strategy", "gymwright"),
}
_COMPOSE_VARIABLES = {
    "TEST_DIR": "/tests",
    "MAIN_IMAGE_NAME": PROVIDED,
    **{f"HOST_{kind}_PATH": PROVIDED for kind in ("VERIFIER_LOGS", "AGENT_LOGS", "ARTIFACTS")},
    **{f"ENV_{kind}_PATH": "/logs" for kind in ("VERIFIER_LOGS", "AGENT_LOGS", "ARTIFACTS")},
}


def read_task(folder: Path, name: str, split: str, options: TaskOptions) -> Task:
    """Read a task. Raises `DeclarationError` if it is broken, or `UnsupportedTask` if it cannot be played."""
    return _Reader(folder, options).read(name, split)


class _Reader:
    def __init__(self, folder: Path, options: TaskOptions) -> None:
        self._folder, self._options = folder, options
        self._layout, self._variables = Layout(folder), Variables(options.allow_env)
        settings = self._layout.file("task.toml")
        self._text = read_text(settings) if settings else ""
        self._config = TaskConfig.parse(self._text)

    def read(self, name: str, split: str) -> Task:
        config, own, table = self._config, self._config.gymwright, self._config.environment
        if needs := list(dict.fromkeys(self._unsupported())):
            raise UnsupportedTask(f"it needs {'; and '.join(needs)}")
        if len({step.name for step in config.steps}) < len(config.steps):
            raise DeclarationError("task.toml: two steps have one name")
        services = self._services()
        spec = services[MAIN].spec
        steps = [self._step(step, f"steps/{step.name}/", spec) for step in config.steps]
        steps = steps or [self._step(StepTable(name="tests"), "", spec)]
        with _setting("solution.env"):
            solution_env = self._variables.fill(config.solution.env)
        strategy, is_sized = config.multi_step_reward_strategy, table.cpus or table.memory_mb
        return Task(
            name=name,
            folder=self._folder,
            split=own.split or split,
            services=services,
            steps=steps,
            sources=self._sources(steps),
            own_name=str(config.task.get("name") or "") or None,
            project=PythonProject(**own.project.model_dump()) if own.project and spec.image.python else None,
            scoring=Scoring(
                own.reward_floor, own.reward_maximum, own.reward_key, own.reward_weights, strategy
            ),
            rubric=self._rubric(),
            solution_env=solution_env,
            mcp_servers=[self._mcp_server(server, services) for server in table.mcp_servers],
            skills=table.skills_dir,
            candidates=list(map(_candidate, own.candidates)),
            resources=Resources(table.cpus or 1, table.memory_mb or 0) if is_sized else None,
            warnings=list(self._warnings(spec, steps)),
            reads_variables=self._variables.were_read,
        )

    def _unsupported(self) -> Iterator[str]:
        """Yield a phrase for each thing that the task needs and a sandbox cannot give."""
        config = self._config
        verifiers = [config.verifier, *(step.verifier for step in config.steps)]
        for table in filter(None, [config.environment, *(verifier.environment for verifier in verifiers)]):
            if table.gpus or table.gpu_types:
                yield "GPUs (gpus), which sandboxes do not have"
            if table.tpu:
                yield "a TPU (tpu), which sandboxes do not have"
            if table.os.lower() != "linux":
                yield f"the {table.os} operating system (os)"
        artifacts = [*config.artifacts, *(artifact for step in config.steps for artifact in step.artifacts)]
        services = [artifact.service for artifact in artifacts]
        services += [hook.service for verifier in verifiers for hook in verifier.collect]
        for service in (each for each in services if each not in (None, MAIN)):
            yield f"files from the sidecar {service!r}, and only the agent's are handed over"

    def _warnings(self, spec: SandboxSpec, steps: Sequence[TaskStep]) -> Iterator[str]:
        config, options = self._config, self._options
        yield from (f"task.toml has the unknown key {key}" for key in unknown_keys(config))
        yield from self._variables.warnings
        if config.gymwright.hand_over == "stacked":
            yield 'hand_over = "stacked" is weak: the grader runs programs that the agent could replace'
        if any(step.network == Network("open") for step in steps) and not options.network:
            yield "the agent's network is open, as the task asks; --network none closes it"
        if spec.image.is_host and (self._folder / "environment/Dockerfile").exists():
            yield "the Dockerfile is not run on the host image; all of environment/ is copied in"
        if config.gymwright.packages and not spec.image.is_host and not options.image:
            yield "[gymwright] packages is for the host image, and is not used"
        sent = [*(path for step in steps for path in step.grading.tests), *_solutions(steps)]
        yield from self._layout.warnings([step.name for step in config.steps], sent)

    def _sources(self, steps: Sequence[TaskStep]) -> Sources:
        root, stated = self._folder, tomllib.loads(self._text)
        settings = {
            part: {f"task.toml [{key}]": digest_of(stated[key]) for key in keys if key in stated}
            for part, keys in _PINNED_TABLES.items()
        }
        names = [f"the instruction of {step.name!r}" for step in self._config.steps] or ["instruction.md"]
        instructions = {name: digest_of(step.instruction) for name, step in zip(names, steps, strict=True)}
        settings["world"] = instructions | settings["world"]
        world = [root / "environment", *(step.files for step in steps if step.files)]
        return Sources(
            world, [root / "tests", *sorted(root.glob("steps/*/tests"))], _solutions(steps), settings
        )

    def _services(self) -> dict[str, Service]:
        config, table = self._config, self._config.environment
        agents = [_over(config.agent, step.agent) for step in config.steps] or [config.agent]
        compose = self._compose("environment")
        spec = self._spec(table, self._agent_image(agents[0].user, compose))
        allowed = [agent.timeout_sec for agent in agents if agent.timeout_sec]
        if allowed and not config.gymwright.command_timeout_sec:
            spec = replace(spec, limits=replace(spec.limits, command_seconds=max(allowed)))
        main = Service(spec, healthcheck=_healthcheck(table.healthcheck))
        return compose.services(main, table.build_timeout_sec) if compose else {MAIN: main}

    def _compose(self, place: str) -> Compose | None:
        table, files = self._config.environment, [f"{place}/{name}" for name in COMPOSE_FILES]
        sizes = {"CPUS": str(table.cpus or 1), "MEMORY": f"{table.memory_mb or SandboxLimits().memory_mb}M"}
        file = next(filter(None, map(self._layout.file, files)), None)
        known = _COMPOSE_VARIABLES | sizes | {"CONTEXT_DIR": str(self._folder / place)}
        return Compose.read(file, self._folder, self._variables, known, MAIN) if file else None

    def _mcp_server(self, table: McpTable, services: Mapping[str, Service]) -> McpServer:
        if table.transport == "stdio":
            return McpServer(table.name, "stdio", command=[str(table.command), *table.args])
        names = {
            "localhost",
            "127.0.0.1",
            *(alias.lower() for each in services.values() for alias in each.aliases),
        }
        try:
            url = urlsplit(table.url or "")
            is_inside = url.scheme == "http" and url.hostname in names and url.port != 0
        except ValueError as error:
            raise DeclarationError(f"task.toml: mcp_servers: {table.url!r}: {error}") from None
        if not is_inside:
            raise UnsupportedTask(
                f"it needs the MCP server at {table.url!r}; mcp_servers may name only a command, "
                "or an http:// URL of localhost or a sidecar"
            )
        headers = {name: self._variables.interpolate(text, {}) for name, text in table.headers.items()}
        return McpServer(
            table.name, "sse" if table.transport == "sse" else "streamable-http", table.url, headers
        )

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

    def _step(self, table: StepTable, prefix: str, spec: SandboxSpec) -> TaskStep:
        agent = _over(self._config.agent, table.agent)
        instruction = self._layout.instruction(prefix)
        solution = self._script_of_step(prefix, "solution/solve.sh")
        files = self._layout.folder(f"{prefix}workdir") if prefix else None
        if files:
            self._layout.script(f"{prefix}workdir/setup.sh")
        return TaskStep(
            name=table.name,
            instruction=instruction,
            grading=self._grading(table, prefix, spec),
            solution=Solution([solution.parent]) if solution else None,
            seconds=agent.timeout_sec,
            network=self._network(table.agent, self._config.agent, self._config.environment),
            user=agent.user,
            files=files,
            healthcheck=_healthcheck(table.healthcheck),
            min_reward=table.min_reward,
        )

    def _grading(self, step: StepTable, prefix: str, agent: SandboxSpec) -> Grading:
        config, own = self._config, self._config.gymwright
        verifier = _over(config.verifier, step.verifier)
        says_which = step.verifier.environment_mode or step.verifier.environment
        is_separate = (step.verifier if says_which else config.verifier).is_separate
        places = ["tests", f"{prefix}tests"] if prefix else ["tests"]
        tests = [folder for place in places if (folder := self._layout.folder(place))]
        table = (is_separate and verifier.environment) or config.environment
        own_image = self._verifier_image(verifier, tests) if is_separate else None
        if not (own_image or self._script_of_step(prefix, "tests/test.sh") or own.rubric is not None):
            raise DeclarationError(
                f"{prefix}tests/test.sh is missing; it must write a number to {REWARD_FOLDER}/reward.txt"
            )
        if is_separate and own.hand_over not in (None, "workdir"):
            raise DeclarationError(
                f'task.toml: hand_over = "{own.hand_over}" cannot go with a separate verifier'
            )
        if is_separate and any(each and each.tables.keys() - {MAIN} for each in map(self._compose, places)):
            raise UnsupportedTask("it needs sidecars of the verifier's own, and only the agent's are started")
        spec = self._spec(table, own_image or agent.image) if is_separate else agent
        with _setting("verifier.env"):
            variables = {**spec.env, **self._variables.fill(config.verifier.env | step.verifier.env)}
        limits = replace(spec.limits, disk_mb=max(spec.limits.disk_mb, agent.limits.disk_mb))
        hooks = [*config.verifier.collect, *step.verifier.collect]
        return Grading(
            spec=replace(spec, env=variables, limits=limits),
            network=self._network(step.verifier, config.verifier, table),
            seconds=verifier.timeout_sec,
            tests=[] if own_image else tests,
            command=f"{'chmod +x /tests/test.sh 2> /dev/null; ' if own_image else ''}/tests/test.sh",
            user=verifier.user,
            hand_over="artifacts" if is_separate else own.hand_over or "all",
            artifacts=_selection([*config.artifacts, *step.artifacts], whole=own_image is not None),
            collect=[CollectHook(hook.command, hook.timeout_sec, hook.user) for hook in hooks],
            is_guarded=own.guard,
            restart=own.restart,
            healthcheck=_healthcheck(step.healthcheck or table.healthcheck) if own.restart else None,
        )

    def _script_of_step(self, prefix: str, name: str) -> Path | None:
        """Return the step's own script of that name, or else the task's."""
        return self._layout.script(prefix + name) or self._layout.script(name)

    def _agent_image(self, user: str | None, compose: Compose | None) -> Image:
        table, own = self._config.environment, self._config.gymwright
        files, dockerfile = self._layout.folder("environment"), self._layout.file("environment/Dockerfile")
        name = self._options.image or own.image or table.docker_image
        with _setting("environment.workdir"):
            workdir = None if table.workdir is None else absolute(table.workdir)
        if not name and compose and (composed := compose.main_image()):
            return replace(composed, workdir=workdir, user=user, build_timeout=table.build_timeout_sec)
        is_host = name == HOST or not (name or dockerfile)
        if is_host and own.project and not files:
            raise DeclarationError("task.toml: [gymwright.project] needs the project in environment/")
        with _setting("the agent's image"):
            return Image(
                name=name or HOST,
                build=files if dockerfile and not name else None,
                # An image that stands in for a Dockerfile was built from it, and has the files already.
                files=files if name == HOST or not (dockerfile or compose) else None,
                workdir=workdir,
                user=user,
                packages=own.packages if is_host else (),
                python=own.project.python if own.project and is_host else None,
                build_timeout=table.build_timeout_sec,
            )

    def _verifier_image(self, verifier: VerifierTable, tests: list[Path]) -> Image | None:
        """Return a separate verifier's own image, or None if it uses the agent's."""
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

    def _spec(self, table: EnvironmentTable, image: Image) -> SandboxSpec:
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
            return SandboxSpec(image, limits, env=self._variables.fill(table.env))

    def _network(self, *tables: Networked) -> Network | None:
        """Return the rule of `--network`, or of the first table that states one, or else None."""
        if self._options.network:
            return Network.parse(self._options.network)
        if not (rule := next((each for each in tables if each.network_mode or each.allowed_hosts), None)):
            return None
        if rule.network_mode == "allowlist" or rule.allowed_hosts:
            if rule.network_mode != "allowlist":
                raise DeclarationError('task.toml: allowed_hosts needs network_mode = "allowlist" beside it')
            with _setting("allowed_hosts"):
                return Network("allowlist", rule.allowed_hosts or ())
        return Network("open" if rule.network_mode == "public" else "none")


@contextmanager
def _setting(name: str) -> Iterator[None]:
    """Add a setting's name to an error from a sandbox's checks, which do not know where it was written."""
    try:
        yield
    except DeclarationError as error:
        raise DeclarationError(f"task.toml: {name}: {error}") from None


def _selection(artifacts: Sequence[Artifact], *, whole: bool) -> Selection:
    with _setting("artifacts"):
        paths = [absolute(posixpath.join(WORKDIR, artifact.source)) for artifact in artifacts]
    exclude = [
        posixpath.join(path, between, pattern.removeprefix("./").rstrip("/"))
        for path, artifact in zip(paths, artifacts, strict=True)
        for pattern in artifact.exclude
        for between in ("", "*")  # at the artifact's top, or deeper
    ]
    return Selection([ALWAYS_HANDED_OVER, *paths], exclude, whole=whole)


def _healthcheck(table: HealthcheckTable | None) -> Healthcheck | None:
    return Healthcheck(**table.model_dump(include=set(HealthcheckTable.model_fields))) if table else None


def _candidate(table: CandidateTable) -> Candidate:
    calls = [ToolCall(name="bash", input={"command": table.run})] if table.run else []
    return Candidate(table.name, [*calls, *filter(None, [table.message])], table.reward)


def _solutions(steps: Sequence[TaskStep]) -> list[Path]:
    return [path for step in steps if step.solution for path in step.solution.files]


def _over(base: T, step: T) -> T:
    """Return a step's table, with the task's values where it states none."""
    return base.model_copy(update={name: getattr(step, name) for name in step.model_fields_set})
