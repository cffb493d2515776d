"""What a task's author can tell an audit. None of it is for an agent, so none crosses a wire."""

from collections.abc import Sequence
from dataclasses import dataclass

from gymwright.core.errors import DeclarationError
from gymwright.core.outcome import is_reward
from gymwright.core.tools import ToolCall


@dataclass(frozen=True)
class Candidate:
    """A submission whose reward is known. One with less than full marks declares that much partial credit."""

    name: str
    steps: Sequence[ToolCall | str]
    """Calls, and last perhaps a final message."""
    reward: float

    def __post_init__(self) -> None:
        steps = (self.steps,) if isinstance(self.steps, str | ToolCall) else tuple(self.steps)
        object.__setattr__(self, "steps", steps)
        if not all(isinstance(step, ToolCall | str) for step in steps):
            raise DeclarationError(f"the steps of the candidate {self.name!r} must be ToolCalls or a message")
        if not is_reward(self.reward):
            raise DeclarationError(f"the reward of the candidate {self.name!r} must be a finite number")


@dataclass(frozen=True)
class AuditHints:
    candidates: Sequence[Candidate] = ()
    grader_source: str = ""
    """Searched for the paths that the grader uses, which a model would find by trying."""
    reference_source: str = ""
    """Of a reference that is a script. A file that it reads is no leak."""
    is_local: bool = False
    """The world runs on this machine."""
