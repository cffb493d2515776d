"""What a store holds of a run, and of each rollout beside its transcript."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from gymwright.core.world import GymInfo


class Played(BaseModel):
    """One environment of a run."""

    info: GymInfo
    target: str | None = None
    """None for a class or a Gym that was given from Python."""
    options: dict[str, Any] = {}
    """Keywords of `load`, without keys."""
    lock: dict[str, Any] | None = None


class Run(BaseModel):
    id: str
    kind: Literal["eval", "train", "regrade", "audit"]
    created: float
    environments: dict[str, Played]
    settings: dict[str, Any]
    parent: str | None = None
    """The run that this one regrades."""
    finished: bool = False
    report: dict[str, Any] | None = None
    """Of an audit."""


@dataclass(frozen=True)
class Place:
    """Which rollout of its run."""

    environment: str
    split: str
    task: int
    group: int
    """Rollouts that are compared with one another share this."""
    sample: int
    seed: int | None
    attempt: int = 0
    step: int | None = None
    """Of the trainer."""
    source: int | None = None
    """The rollout that this one regrades."""


class Row(NamedTuple):
    """Small, so that a whole run's can be read at once."""

    id: int
    place: Place
    reward: float | None
    """With any group score. None if it is invalid."""
    cause: str | None
    stop: str
    seconds: float
    prompt_tokens: int
    completion_tokens: int
    group_score: float | None
    flags: str
    """The names of its hack flags, with spaces between them."""
