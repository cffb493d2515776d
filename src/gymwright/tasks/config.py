"""The schema of `task.toml`: Harbor's tables, and our own `[gymwright]`."""

import difflib
import re
import tomllib
from collections.abc import Iterator
from datetime import date
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    FiniteFloat,
    ValidationError,
    model_validator,
)

from gymwright.core.errors import DeclarationError
from gymwright.core.tools import nests_deeper
from gymwright.sandbox.spec import check_user


def _not_a_flag(value: Any) -> Any:
    """Refuse a Boolean, which Pydantic would take for 0 or 1."""
    if isinstance(value, bool):
        raise ValueError("it cannot be true or false")
    return value


def _user(value: Any) -> str:
    try:
        check_user(user := str(_not_a_flag(value)))
    except DeclarationError as error:
        raise ValueError(str(error)) from None  # to which Pydantic adds the key
    return user


def _not_all_zero(weights: dict[str, float]) -> dict[str, float]:
    if not any(weights.values()):
        raise ValueError("at least one weight must be above 0")
    return weights


def _step_name(name: str) -> str:
    if (
        not name.strip(". ")
        or not name.isprintable()
        or re.search(r"[/\\]", name)
        or len(name.encode()) > 255
    ):
        raise ValueError("it must be the name of a folder in steps/")
    return name


Number = Annotated[FiniteFloat, BeforeValidator(_not_a_flag)]
Seconds = Annotated[Number, Field(gt=0, lt=1e9)]
Pause = Annotated[Number, Field(ge=0, lt=1e9)]
Count = Annotated[int, Field(gt=0, lt=2**31), BeforeValidator(_not_a_flag)]
User = Annotated[str, BeforeValidator(_user)]
Weights = Annotated[dict[str, Annotated[Number, Field(ge=0, lt=1e9)]], AfterValidator(_not_all_zero)]

MAX_DEPTH = 64
"""How deeply a task's settings, and the JSON files that they name, may nest."""

_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d+)?)\s*([GMK])\s*", re.IGNORECASE)


class Table(BaseModel, extra="allow"):
    """A table of task.toml. Harbor ignores unknown keys, and we keep them in order to warn of them."""


class HealthcheckTable(Table):
    """The `healthcheck` of the environment or of a step."""

    command: str
    interval_sec: Pause = 5
    timeout_sec: Seconds = 30
    retries: int = 3
    start_period_sec: Pause = 0
    start_interval_sec: Pause = 5


class Networked(Table):
    """A table that may state a network rule."""

    network_mode: Literal["public", "no-network", "allowlist"] | None = None
    allowed_hosts: list[str] | None = None


class McpTable(Table):
    """One entry of `environment.mcp_servers`."""

    name: str
    transport: Literal["sse", "streamable-http", "http", "stdio"] = "sse"
    url: str | None = None
    headers: dict[str, str] = Field(default_factory=dict)
    command: str | None = None
    args: list[str] = Field(default_factory=list)

    @model_validator(mode="after")
    def _can_be_reached(self) -> Self:
        needed = "command" if self.transport == "stdio" else "url"
        if not getattr(self, needed):
            raise ValueError(f"the transport {self.transport} needs a {needed}")
        return self


class EnvironmentTable(Networked):
    """The `[environment]` table, or a separate verifier's own."""

    docker_image: str | None = None
    build_timeout_sec: Seconds = 600
    os: str = "linux"
    workdir: str | None = None
    env: dict[str, str] = Field(default_factory=dict)
    skills_dir: str | None = None
    healthcheck: HealthcheckTable | None = None
    mcp_servers: list[McpTable] = Field(default_factory=list)
    cpus: Annotated[Number, Field(gt=0, lt=1e6)] | None = None
    memory_mb: Count | None = None
    storage_mb: Count | None = None
    gpus: int | None = None
    gpu_types: list[str] | None = None
    tpu: Any = None

    @model_validator(mode="before")
    @classmethod
    def _old_spellings(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        table = dict(table)
        for old in {"memory", "storage"} & table.keys():
            if not (size := _SIZE.fullmatch(str(table.pop(old)))):
                raise ValueError(f'{old} must be a size such as "2G" or "512M"')
            megabytes = int(float(size[1]) * {"G": 1024, "M": 1, "K": 1 / 1024}[size[2].upper()])
            if table.setdefault(f"{old}_mb", megabytes) != megabytes:
                raise ValueError(f"{old} and {old}_mb disagree")
        if (online := table.pop("allow_internet", None)) is not None:
            if not isinstance(online, bool):
                raise ValueError("allow_internet must be true or false")
            table.setdefault("network_mode", "public" if online else "no-network")
        return table


class AgentTable(Networked):
    """The `[agent]` table of the task or of a step."""

    timeout_sec: Seconds | None = None
    user: User | None = None


class Collect(Table):
    """One entry of `verifier.collect`."""

    command: str
    service: str = "main"
    timeout_sec: Seconds = 60
    user: User | None = None


class VerifierTable(Networked):
    """The `[verifier]` table of the task or of a step."""

    timeout_sec: Seconds = 600
    env: dict[str, str] = Field(default_factory=dict)
    user: User | None = None
    environment_mode: Literal["shared", "separate"] | None = None
    environment: EnvironmentTable | None = None
    collect: list[Collect] = Field(default_factory=list)

    @model_validator(mode="after")
    def _one_mode(self) -> Self:
        if self.environment and self.environment_mode == "shared":
            raise ValueError('environment_mode = "shared" cannot have a [verifier.environment]')
        return self

    @property
    def is_separate(self) -> bool:
        """Whether the tests run in an environment of their own, which gets only the artifacts."""
        return self.environment_mode == "separate" or (
            self.environment is not None and not self.environment_mode
        )


class Artifact(Table):
    """One entry of `artifacts`, which may be written as a bare path."""

    source: str
    destination: str | None = None
    exclude: list[str] = Field(default_factory=list)
    service: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, value: Any) -> Any:
        return {"source": value} if isinstance(value, str) else value


class StepTable(Table):
    """One entry of `[[steps]]`."""

    name: Annotated[str, AfterValidator(_step_name)]
    agent: AgentTable = Field(default_factory=AgentTable)
    verifier: VerifierTable = Field(default_factory=VerifierTable)
    healthcheck: HealthcheckTable | None = None
    artifacts: list[Artifact] = Field(default_factory=list)
    min_reward: Number | dict[str, Number] | None = None


class SolutionTable(Table):
    """The `[solution]` table."""

    env: dict[str, str] = Field(default_factory=dict)


class CandidateTable(Table):
    """One entry of `gymwright.candidates`: an attempt for the audit to play, and the reward it should get."""

    name: str
    reward: Number
    run: str | None = None
    message: str | None = None


class ProjectTable(Table):
    """The `[gymwright.project]` table, which has the fields of `PythonProject`."""

    python: str
    as_of: date
    version: str = "0.1.dev0"
    requirements: list[str] = Field(default_factory=list)


class OwnTable(Table):
    """The `[gymwright]` table, in which an unknown key is an error."""

    split: Annotated[str, Field(min_length=1)] | None = None
    image: str | None = None
    packages: list[str] = Field(default_factory=list)
    project: ProjectTable | None = None
    hand_over: Literal["all", "workdir", "tree", "stacked"] | None = None
    guard: bool = True
    restart: str | None = None
    command_timeout_sec: Seconds | None = None
    processes: Count | None = None
    output_bytes: Count | None = None
    reward_key: str | None = None
    reward_weights: Weights | None = None
    reward_floor: Number = 0.0
    reward_maximum: Number = 1.0
    rubric: list[dict[str, Any]] | None = None
    candidates: list[CandidateTable] = Field(default_factory=list)

    @model_validator(mode="after")
    def _rewards_make_sense(self) -> Self:
        if self.reward_floor >= self.reward_maximum:
            raise ValueError(f"reward_floor must be below reward_maximum, which is {self.reward_maximum:g}")
        if self.reward_key and self.reward_weights:
            raise ValueError("give reward_key or reward_weights, and not both")
        return self


class TaskConfig(Table):
    """The whole of task.toml."""

    schema_version: Any = None
    version: Any = None
    source: Any = None
    task: dict[str, Any] = Field(default_factory=dict)
    metadata: dict[str, Any] = Field(default_factory=dict)
    agent: AgentTable = Field(default_factory=AgentTable)
    verifier: VerifierTable = Field(default_factory=VerifierTable)
    solution: SolutionTable = Field(default_factory=SolutionTable)
    environment: EnvironmentTable = Field(default_factory=EnvironmentTable)
    artifacts: list[Artifact] = Field(default_factory=list)
    steps: list[StepTable] = Field(default_factory=list)
    multi_step_reward_strategy: Literal["mean", "final"] = "mean"
    gymwright: OwnTable = Field(default_factory=OwnTable)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse the file's text. Raises `DeclarationError`, naming the first key at fault."""
        try:
            if nests_deeper(settings := tomllib.loads(text), MAX_DEPTH):
                raise DeclarationError(f"task.toml nests more than {MAX_DEPTH} levels deep")
            repr(settings)  # in hexadecimal, tomllib takes integers that are too long to print or digest
        except (ValueError, RecursionError) as error:
            raise DeclarationError(f"task.toml is not valid TOML: {error}") from None
        try:
            config = cls.model_validate(settings)
        except ValidationError as error:
            raise DeclarationError(f"task.toml: {first_fault(error)}") from None
        for unknown in unknown_keys(config.gymwright, "gymwright."):
            raise DeclarationError(f"task.toml: unknown key {unknown}")
        return config


def first_fault(error: ValidationError) -> str:
    """Describe the first validation error with its key, in the file's terms rather than Pydantic's."""
    fault = error.errors()[0]
    place = ".".join(map(str, fault["loc"])) or "its content"
    if fault["type"] == "missing":
        return f"{place} is missing"
    if fault["type"] == "value_error":
        return f"{place}: {fault['msg'].removeprefix('Value error, ')}"
    wanted = fault["msg"].removeprefix("Input ").partition(", unable to")[0]
    if fault["type"] in ("model_type", "dict_type"):
        wanted = "should be a table"
    return f"{place}: {wanted}, not {fault['input']!r:.60}"


def unknown_keys(table: Table, prefix: str = "") -> Iterator[str]:
    """Yield each unknown key in a table or beneath it, with a hint at what was meant."""
    for key in table.model_extra or ():
        yield prefix + key + _hint(key, list(type(table).model_fields))
    for key, value in vars(table).items():
        if key not in table.model_fields_set:
            continue
        for inner in value if isinstance(value, list) else [value]:
            if isinstance(inner, Table):
                yield from unknown_keys(inner, f"{prefix}{key}.")


def _hint(key: str, known: list[str]) -> str:
    tables = {name: type(value) for name, value in TaskConfig() if isinstance(value, Table)}
    if homes := [f"[{name}]" for name, table in tables.items() if key in table.model_fields]:
        return f" (it belongs in {' or '.join(homes)})"
    close = difflib.get_close_matches(key.lower(), known, 1)
    return f" (did you mean {close[0]}?)" if close else ""
