"""How an episode turned out: a reward, or the reason there is none. Plain, serialisable data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from pydantic import BaseModel

from gymwright.core.messages import JSONObject, Message

MAX_OUTPUT = 60_000
"""The most characters of a grader's output that an outcome keeps. Its middle is left out."""
NOT_REGRADABLE = "it was graded on a running service, so it cannot be regraded from its files"


@dataclass(frozen=True)
class Verdict:
    """A grader's finding on one criterion. The evidence may give the answer away."""

    name: str
    score: float
    evidence: str = ""
    weight: float = 0
    """Its share of the reward, in a rubric."""
    gate: bool = False
    skipped: bool = False
    """A gate failed first, so this was not checked."""
    tampered: bool = False
    """The submission attacked the tests, and has the lowest reward for that."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "score", float(self.score))


@dataclass(frozen=True)
class Graded:
    """The environment worked, and this is what the agent earned."""

    reward: float
    verdicts: Sequence[Verdict] = ()
    step_rewards: Sequence[float | None] = ()
    ended_by: Literal["environment", "agent"] = "agent"
    floored: bool = False
    """Nothing gave a reward, so `reward` is the floor."""
    hand_over: str | None = None
    """How a sandbox's end state reached the grader. None where there is no such thing."""
    notes: Sequence[str] = ()
    """Notes for the author, such as files that did not reach the grader, or hosts that were blocked."""
    rubric: str | None = None
    """The digest of the rubric, where there is one."""
    truncated: bool = False
    """The environment cut the episode short, as at a step limit. It did not reach an end of its own."""
    regradable: bool = True
    """False if the grader probed a running service, which the stored files cannot bring back."""
    kind: Literal["graded"] = field(default="graded", repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "reward", float(self.reward))  # graders often give NumPy's numbers
        object.__setattr__(self, "verdicts", tuple(self.verdicts))
        object.__setattr__(self, "notes", tuple(self.notes))

    @property
    def item_verdicts(self) -> Sequence[Verdict]:
        """The verdicts that are scored from 0 to 1. A test.sh's own figures are on any scale, so are left
        out.
        """
        return self.verdicts if self.rubric or not self.hand_over else ()

    def redacted(self) -> Self:
        """Return a copy without the evidence and notes, which only the environment's author may read."""
        verdicts = [replace(verdict, evidence="", tampered=False) for verdict in self.verdicts]
        return replace(self, verdicts=verdicts, notes=())


@dataclass(frozen=True)
class Invalid:
    """Something other than the agent failed. There is no `reward`, so none can be used by mistake."""

    reason: str
    cause: str = ""
    """`reason` without any exception's text: safe to send, and the same for failures of one kind."""
    step_rewards: Sequence[float | None] = ()
    hand_over: str | None = None
    rubric: str | None = None
    phase: Literal["acting", "grading"] | None = field(default=None, compare=False, repr=False)
    """Whether the agent's work was already done. The episode in which the failure happens sets this."""
    regradable: bool = field(default=True, compare=False, repr=False)
    """False if a verdict may depend on a running service, which the stored files cannot bring back."""
    output: str = field(default="", compare=False, repr=False)
    """What the grader printed, or the exception's traceback. It is as private as `reason`."""
    kind: Literal["invalid"] = field(default="invalid", repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "cause", self.cause or self.reason)

    def redacted(self) -> Self:
        """Return a copy without any exception's text, which only the environment's author may read."""
        return replace(self, reason=self.cause, output="")


Outcome = Graded | Invalid


class GroupCandidate(BaseModel, extra="forbid"):
    """One rollout of a group, to be scored against the others."""

    messages: list[Message]
    metadata: JSONObject | None = None


class GroupScore(BaseModel, extra="forbid"):
    """What is added to one rollout's reward, after comparing it with the rest of its group."""

    reward: float
    metadata: JSONObject | None = None


def reward_of_steps(step_rewards: Sequence[float | None], *, dense: bool) -> float | None:
    """Return the sum of dense rewards, or the last of sparse ones; or None if no step gave any."""
    given = [reward for reward in step_rewards if reward is not None]
    if not given:
        return None
    return sum(given) if dense else given[-1]


def is_full_marks(reward: float, maximum: float) -> bool:
    """Return whether a reward reaches the maximum, allowing for rounding."""
    return reward >= maximum or math.isclose(reward, maximum)


def is_reward(value: object) -> bool:
    """Return whether a value is a finite number."""
    return isinstance(value, int | float) and math.isfinite(value)
