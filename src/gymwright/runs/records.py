"""What a store holds of a run, and of each rollout beside its transcript."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from gymwright.core.world import Exclusion, GymInfo


class Origin(BaseModel):
    """One environment of a run, and how to load it again."""

    info: GymInfo
    target: str | None = None
    """The target, or None for a class or a Gym that was given from Python."""
    options: dict[str, Any] = {}
    """Keywords of `load`, without keys."""
    lock: dict[str, Any] | None = None
    left_out: list[Exclusion] = []
    """The tasks that could not be loaded, or that were found unfit to train on."""
    held_out: str | None = None
    """The split on which a training is only measured, if its trainer said."""


class Measurement(NamedTuple):
    """The mean reward on the held-out tasks at one step."""

    step: int
    reward: float | None
    samples: int
    invalid: int


class Measurements(NamedTuple):
    """A training's first and latest measurements."""

    before: Measurement | None
    after: Measurement | None


class StoredRun(BaseModel):
    """One evaluation, training, regrade or audit."""

    id: str
    kind: Literal["eval", "train", "regrade", "audit"]
    created: float
    environments: dict[str, Origin]
    settings: dict[str, Any]
    parent: str | None = None
    """The run that this one regrades."""
    finished: bool = False
    report: dict[str, Any] | None = None
    """The report, if it is an audit."""
    held_out: Measurements | None = None
    """What a finished `train` printed. If it was resumed, the rollouts of `before` are in an earlier run."""


@dataclass(frozen=True)
class Place:
    """Where a rollout stands in its run."""

    environment: str
    split: str
    task: int
    group: int
    """Rollouts that are compared with one another share this."""
    sample: int
    seed: int | None
    attempt: int = 0
    step: int | None = None
    """The trainer's step."""
    source: int | None = None
    """The rollout that this one regrades."""


class Row(NamedTuple):
    """A rollout's result without its transcript. It is small, so a whole run's can be read at once."""

    id: int
    place: Place
    reward: float | None
    """The reward with any group score, or None if the rollout is invalid."""
    cause: str | None
    stop: str
    seconds: float
    prompt_tokens: int
    completion_tokens: int
    group_score: float | None
    flags: str
    """The names of its hack flags, with spaces between them."""
