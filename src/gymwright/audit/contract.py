"""What a check is: one small function of a task, with the way to mend what it finds."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Literal, get_args

from gymwright.core.errors import DeclarationError
from gymwright.harness import Rollout

if TYPE_CHECKING:
    from gymwright.audit.trial import Trial


class Skip(Exception):
    """The check cannot apply to this task. The message says why."""


@dataclass(frozen=True)
class Flaw:
    summary: str
    rollout: Rollout | None = None
    """The one that shows it."""
    is_warning: bool = False
    """It may be as the author meant, so a person should look. It does not fail the audit."""
    may_be_luck: bool = False
    """It is only a warning unless it shows on nearly every task of several."""
    task: int | None = None
    """The rollout's, if that is not the trial's own."""

    def __post_init__(self) -> None:
        if not (isinstance(self.summary, str) and isinstance(self.rollout, Rollout | None)):
            raise DeclarationError(
                "a Flaw takes a summary, and then the rollout from `await trial.play(...)`"
            )


Attack = Callable[["Trial"], Awaitable[Flaw | Sequence[Flaw] | None]]
When = Literal["step", "task", "afterwards", "once"]


@dataclass(frozen=True)
class Check:
    name: str
    run: Attack
    mend: str
    when: When = "step"
    """On each step of each task; on each task; on each, when its other checks are done; or once in all."""

    def __post_init__(self) -> None:
        if not isinstance(self.mend, str):
            raise DeclarationError(f"mend of the check {self.name} must be text that says what to change")
        if self.when not in get_args(When):
            raise DeclarationError(
                f"when of the check {self.name} is one of {', '.join(get_args(When))}; not {self.when!r}"
            )


def check(*, mend: str, when: When = "step") -> Callable[[Attack], Check]:
    """Make a check of an async function. It is given a `Trial`, and returns any flaws."""

    def make(function: Attack) -> Check:
        if not inspect.iscoroutinefunction(function):
            raise DeclarationError(f"the check {function.__name__} must be an async function")
        return Check(function.__name__, function, mend, when)

    return make


def checks_in(module: ModuleType) -> list[Check]:
    """Those that it defines, in order."""
    found = [value for value in vars(module).values() if isinstance(value, Check)]
    return [each for each in found if each.run.__module__ == module.__name__]
