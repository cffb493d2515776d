"""`task.toml`, as Harbor reads it, and our own table in it."""

import difflib
import re
import tomllib
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, FiniteFloat, ValidationError, model_validator

from gymwright.core.errors import DeclarationError
from gymwright.core.tools import nests_deeper

Seconds = Annotated[float, Field(gt=0, lt=1e9)]
Pause = Annotated[float, Field(ge=0, lt=1e9)]
Count = Annotated[int, Field(gt=0, lt=2**31)]
User = Annotated[str, BeforeValidator(str)]
HandOver = Literal["workdir", "tree", "stacked"]

MAX_DEPTH = 64
"""Of a task's settings, and of the JSON files that they name."""

_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d+)?)\s*([GMK])\s*", re.IGNORECASE)


class Table(BaseModel, extra="allow"):
    """Harbor ignores unknown keys. We keep them, to warn of them."""


class Healthcheck(Table):
    command: str
    interval_sec: Pause = 5
    timeout_sec: Seconds = 30
    retries: int = 3
    start_period_sec: Pause = 0
    start_interval_sec: Pause = 5


class Networked(Table):
    network_mode: Literal["public", "no-network", "allowlist"] | None = None
    allowed_hosts: list[str] | None = None


class EnvironmentTable(Networked):
    docker_image: str | None = None
    build_timeout_sec: Seconds = 600
    os: str = "linux"
    workdir: str | None = None
    env: dict[str, str] = Field(default_factory=dict)
    skills_dir: str | None = None
    healthcheck: Healthcheck | None = None
    mcp_servers: list[dict[str, Any]] = Field(default_factory=list)
    cpus: Annotated[float, Field(gt=0, lt=1e6)] | None = None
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
    timeout_sec: Seconds | None = None
    user: User | None = None


class Collect(Table):
    command: str
    service: str = "main"
    timeout_sec: Seconds = 60
    user: User | None = None


class VerifierTable(Networked):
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
        return self.environment_mode == "separate" or (
            self.environment is not None and not self.environment_mode
        )


class Artifact(Table):
    source: str
    destination: str | None = None
    exclude: list[str] = Field(default_factory=list)
    service: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, value: Any) -> Any:
        return {"source": value} if isinstance(value, str) else value


class StepTable(Table):
    name: Annotated[str, Field(pattern=r"^\w[\w .-]*$")]
    agent: AgentTable = AgentTable()
    verifier: VerifierTable = VerifierTable()
    healthcheck: Healthcheck | None = None
    artifacts: list[Artifact] = Field(default_factory=list)
    min_reward: FiniteFloat | dict[str, FiniteFloat] | None = None


class SolutionTable(Table):
    env: dict[str, str] = Field(default_factory=dict)


class CandidateTable(Table):
    name: str
    reward: FiniteFloat
    run: str | None = None
    message: str | None = None


class OwnTable(Table):
    """`[gymwright]`. An unknown key here is an error."""

    split: Annotated[str, Field(min_length=1)] | None = None
    image: str | None = None
    packages: list[str] = Field(default_factory=list)
    hand_over: HandOver = "workdir"
    restart: str | None = None
    command_timeout_sec: Seconds | None = None
    processes: Count | None = None
    output_bytes: Count | None = None
    reward_key: str | None = None
    reward_floor: FiniteFloat = 0.0
    reward_maximum: FiniteFloat = 1.0
    rubric: list[dict[str, Any]] | None = None
    candidates: list[CandidateTable] = Field(default_factory=list)


class TaskConfig(Table):
    schema_version: Any = None
    version: Any = None
    source: Any = None
    task: dict[str, Any] = Field(default_factory=dict)
    metadata: dict[str, Any] = Field(default_factory=dict)
    agent: AgentTable = AgentTable()
    verifier: VerifierTable = VerifierTable()
    solution: SolutionTable = SolutionTable()
    environment: EnvironmentTable = EnvironmentTable()
    artifacts: list[Artifact] = Field(default_factory=list)
    steps: list[StepTable] = Field(default_factory=list)
    multi_step_reward_strategy: Literal["mean", "final"] = "mean"
    gymwright: OwnTable = OwnTable()

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            if nests_deeper(settings := tomllib.loads(text), MAX_DEPTH):
                raise DeclarationError(f"task.toml nests more than {MAX_DEPTH} levels deep")
            repr(settings)  # in hexadecimal, tomllib takes integers that are too long to print or digest
        except (ValueError, RecursionError) as error:
            raise DeclarationError(f"task.toml is not valid TOML: {error}") from None
        try:
            config = cls.model_validate(settings)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(str(part) for part in first["loc"])
            raise DeclarationError(
                f"task.toml: {place}: {first['msg'].removeprefix('Value error, ')}"
            ) from None
        for unknown in unknown_keys(config.gymwright, "gymwright."):
            raise DeclarationError(f"task.toml: unknown key {unknown}")
        return config


def unknown_keys(table: Table, prefix: str = "") -> Iterator[str]:
    """Each with the key that was likely meant."""
    known = list(type(table).model_fields)
    for key in table.model_extra or ():
        close = difflib.get_close_matches(key.lower(), known, 1)
        yield prefix + key + (f" (did you mean {close[0]}?)" if close else "")
    for key in known:
        value = getattr(table, key)
        for inner in value if isinstance(value, list) else [value]:
            if isinstance(inner, Table):
                yield from unknown_keys(inner, f"{prefix}{key}.")
