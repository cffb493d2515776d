"""A task as plain data: all that is needed to play it, whichever format it was read from."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Literal

from gymwright.core.errors import DeclarationError
from gymwright.core.gym import Candidate, Resources
from gymwright.grading import Rubric
from gymwright.sandbox import Image, Network, SandboxSpec, Selection
from gymwright.sandbox.workspace import MAIN
from gymwright.tasks.mcp_transports import McpServer

HandOver = Literal["all", "workdir", "artifacts", "tree", "stacked"]
Condition = Literal["service_started", "service_healthy", "service_completed_successfully"]


class UnsupportedTask(DeclarationError):
    """A well-formed task that needs what sandboxes do not have. Playing it would give wrong rewards."""


@dataclass(frozen=True)
class Healthcheck:
    """A command that must succeed before a service counts as ready, with Docker's rules for retries."""

    command: str
    interval_sec: float
    timeout_sec: float
    retries: int
    start_period_sec: float
    start_interval_sec: float


@dataclass(frozen=True)
class Mount:
    """A file or folder of the task's, copied into a sandbox when it starts."""

    source: Path
    target: str
    read_only: bool


@dataclass(frozen=True)
class Service:
    """One sandbox of a task: the agent's own, or a sidecar."""

    spec: SandboxSpec
    entrypoint: Sequence[str] | None = None
    command: Sequence[str] | None = None
    """None leaves each of these two to the image. The agent's sandbox does not run the image's command."""
    healthcheck: Healthcheck | None = None
    depends_on: Mapping[str, Condition] = field(default_factory=dict)
    mounts: Sequence[Mount] = ()
    ports: Sequence[int] = ()
    aliases: Sequence[str] = ()
    """More names by which the others reach it."""
    hosts: Mapping[str, str] = field(default_factory=dict)
    """Addresses by name, for its /etc/hosts."""


@dataclass(frozen=True)
class CollectHook:
    """A command that turns live state into files, just before they are handed over."""

    command: str
    seconds: float
    user: str | None


@dataclass(frozen=True)
class ExpectedResults:
    """What the log of a task's tests must show for full marks."""

    parser: tuple[str, str]
    """Who publishes the log's parser, and its name: see `gymwright.grading.test_logs`."""
    statuses: Mapping[str, Collection[str]]
    """The statuses that each test may have."""
    is_complete: bool = False
    """Whether the log may show no other test."""


@dataclass(frozen=True)
class Grading:
    """How one step is graded: the grader's sandbox, its tests, and what it is handed."""

    spec: SandboxSpec
    network: Network | None
    """None where no rule is stated: the grader has no network, but gets what the tests download."""
    seconds: float
    tests: Sequence[Path]
    """Folders and files, laid over one another at /tests. There are none for an image that has its own."""
    command: str
    report: Literal["reward file", "pytest summary"] | ExpectedResults = "reward file"
    in_terminal: bool = False
    """The tests expect the variables that ~/.bashrc exports."""
    user: str | None = None
    hand_over: HandOver = "all"
    artifacts: Selection = field(default_factory=lambda: Selection([]))
    """A path in the work directory starts with `WORKDIR`, since only the image can say where that is."""
    collect: Sequence[CollectHook] = ()
    is_guarded: bool = True
    """Whether the tests are protected from the submitted code that they run."""
    restart: str | None = None
    healthcheck: Healthcheck | None = None
    """What must pass, after `restart`, before the tests run."""


WORKDIR = "/$WORKDIR"


@dataclass(frozen=True)
class Solution:
    """The reference, as it is laid out at /solution."""

    files: Sequence[Path]
    script: str | None = None
    """The text of solve.sh, where that is not among the files."""


@dataclass(frozen=True)
class TaskStep:
    """One instruction and its tests. Most tasks have one."""

    name: str
    instruction: str
    grading: Grading
    solution: Solution | None
    seconds: float | None
    """The time limit for all of the agent's commands together."""
    network: Network | None
    """None where no rule is stated: the agent has no network, but gets what the reference downloads."""
    user: str | None = None
    files: Path | None = None
    healthcheck: Healthcheck | None = None
    min_reward: float | Mapping[str, float] | None = None


@dataclass(frozen=True)
class Scoring:
    """How the numbers that the tests give become the reward."""

    floor: float = 0
    maximum: float = 1
    key: str | None = None
    weights: Mapping[str, float] | None = None
    steps: Literal["mean", "final"] = "mean"


@dataclass(frozen=True)
class Sources:
    """What a task was read from, by the part of it that each decides. Digests and locks cover these."""

    world: Sequence[Path]
    tests: Sequence[Path]
    reference: Sequence[Path]
    settings: Mapping[str, Mapping[str, str]]
    """Digests of what is not a whole file, by part and then by name."""


@dataclass(frozen=True)
class PythonProject:
    """How to install the project whose files a `host` image has."""

    python: str
    as_of: date
    """No package is newer than this."""
    version: str
    """The project's own, for an install step that would ask git."""
    requirements: Sequence[str] = ()
    """Every other distribution to install, each with its exact version."""


@dataclass(frozen=True)
class Task:
    """A task as it was read. Nothing has been built or run."""

    name: str
    folder: Path
    split: str
    services: Mapping[str, Service]
    """The services by name, each after those it depends on. The agent's is `MAIN`."""
    steps: Sequence[TaskStep]
    sources: Sources
    own_name: str | None = None
    """What it calls itself, which may not be unique."""
    project: PythonProject | None = None
    scoring: Scoring = Scoring()
    rubric: Rubric | None = None
    solution_env: Mapping[str, str] = field(default_factory=dict, repr=False)
    mcp_servers: Sequence[McpServer] = field(default=(), repr=False)
    skills: str | None = None
    """The folder in the agent's image that holds its skills."""
    candidates: Sequence[Candidate] = ()
    resources: Resources | None = None
    warnings: Sequence[str] = ()
    reads_variables: bool = False
    """Whether it asked for any variable of this machine that it is allowed."""

    @property
    def spec(self) -> SandboxSpec:
        """The spec of the agent's sandbox."""
        return self.services[MAIN].spec

    @property
    def has_reference(self) -> bool:
        """Whether every step has a reference solution."""
        return all(step.solution for step in self.steps)

    @property
    def instructions(self) -> str:
        """The instructions of all the steps, joined."""
        return "\n".join(step.instruction for step in self.steps)

    @property
    def images(self) -> list[Image]:
        """Every image that the task needs: the agent's, then any others that grade, then the sidecars'."""
        graders = [step.grading.spec.image for step in self.steps]
        sidecars = [service.spec.image for service in self.services.values()]
        return list(dict.fromkeys([self.spec.image, *graders, *sidecars]))
