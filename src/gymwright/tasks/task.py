"""A task folder, read: all that is needed to play it, and nothing that has to be built."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gymwright.grading import Rubric
from gymwright.sandbox import Image, SandboxSpec, Selection
from gymwright.tasks.config import Collect, Healthcheck, TaskConfig


@dataclass(frozen=True)
class Grading:
    spec: SandboxSpec
    user: str | None
    seconds: float
    tests: Sequence[Path]
    """Folders laid over one another at /tests. None are, for an image that has its own."""
    hand_over: str
    """`workdir`, `artifacts`, `tree` or `stacked`."""
    artifacts: Selection
    collect: Sequence[Collect]
    healthcheck: Healthcheck | None
    """What must pass, after the task's `restart`, before the tests run."""


@dataclass(frozen=True)
class Step:
    """A task with no `[[steps]]` has one."""

    name: str
    instruction: str
    user: str | None
    seconds: float | None
    """For all of the agent's commands together."""
    files: Path | None
    healthcheck: Healthcheck | None
    solution: Path | None
    grading: Grading
    min_reward: float | Mapping[str, float] | None


@dataclass(frozen=True)
class Task:
    name: str
    folder: Path
    split: str
    config: TaskConfig = field(repr=False)
    spec: SandboxSpec
    steps: Sequence[Step]
    solution_env: Mapping[str, str] = field(repr=False)
    warnings: Sequence[str]
    rubric: Rubric | None

    @property
    def has_reference(self) -> bool:
        return all(step.solution for step in self.steps)

    @property
    def images(self) -> list[Image]:
        """The agent's, and then any others that grade."""
        return list(dict.fromkeys([self.spec.image, *(step.grading.spec.image for step in self.steps)]))
