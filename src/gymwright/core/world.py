"""What a source of environments implements. `Episode` drives it, and owns every rule of the life cycle."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

from gymwright.core.errors import DeclarationError, Unsupported
from gymwright.core.messages import JSONObject, Message
from gymwright.core.outcome import GroupCandidate, GroupScore, Outcome
from gymwright.core.tools import TerminalToolSpec, ToolCall, ToolOutput, ToolSpec

if TYPE_CHECKING:
    from gymwright.sandbox.workspace import Workspace

Secrets = Mapping[str, str | tuple[str, Sequence[str]]]
"""Values by name. A pair adds the domains that the hosted catalog lets the value reach."""


def secret_values(secrets: Secrets) -> dict[str, str]:
    """Return the secrets without their domains. Raises `DeclarationError` for one of another type."""
    values = {}
    for name, secret in secrets.items():
        match secret:
            case str(value) | [str(value), _]:
                values[name] = value
            case _:
                raise DeclarationError(
                    f"the secret {name!r} must be a string or (string, domains), not {type(secret).__name__}"
                )
    return values


@dataclass(frozen=True)
class GymInfo:
    """A description of a Gym: its name, the range of its rewards, and its optional capabilities."""

    name: str
    digest: str | None = None
    """A hash that changes when the grader's code does, or None where that cannot be known."""
    floor: float = 0.0
    """The lowest reward to be had, given to an episode that earned none."""
    maximum: float = 1.0
    """Full marks."""
    dense: bool = False
    """Step rewards add up, rather than the last one counting."""
    grades_at_end: bool = False
    """`World.grade` may give a reward that no step gave."""
    has_reference: bool = False
    """At least one task has a reference solution; see `World.reference`."""
    scores_groups: bool = False
    """It compares the rollouts of a group; see `World.score_group`."""
    converses: bool = False
    """It answers plain text turns; see `World.reply`."""
    seed: int | None = None
    """The seed that a lock file fixes, from which episodes' seeds are derived."""
    checks_tasks: bool = False
    """Each task is checked when it is first played, so there is no need to play its reference beforehand."""
    takes_whole_turns: bool = False
    """It reads a turn as another framework's loop would pass it on.

    Reasoning tags are emptied and not removed, and a turn's text and calls come as one `WholeTurn`.
    """
    has_task_tools: bool = False
    """Some tasks are known to have tools that `Gym.tools` does not list."""
    toolsets: Sequence[str] = ()
    """The built-in toolsets that an episode may ask for by name."""

    @property
    def offers_say(self) -> bool:
        """Whether a client that can only call tools needs `say`. A whole turn cannot be sent that way."""
        return self.converses and not self.takes_whole_turns


class Exclusion(NamedTuple):
    """Tasks that are not played, and the reason."""

    what: str
    why: str
    tasks: int = 1


class TaskRef(NamedTuple):
    """A task, by its split and its index in that split."""

    split: str
    position: int


@dataclass(frozen=True, kw_only=True)
class EpisodeOptions:
    """The options that the episodes of a run share."""

    secrets: Secrets = field(default_factory=dict, repr=False)
    """Values that the environment needs, and that are masked in logs and stores."""
    dense: bool | None = None
    """Whether step rewards add up, or only the last counts. None leaves it to the Gym."""
    timeout: float | None = None
    """Seconds that set-up, one call or grading may take before the episode is invalid."""
    checked: bool = True
    """Whether a sandboxed task that fails its check is invalid. The audit plays such a task all the same."""

    def request(self, task: TaskRef | JSONObject, seed: int | None) -> "EpisodeRequest":
        """Return the request for an episode of this task, with these options."""
        options = {option.name: getattr(self, option.name) for option in fields(EpisodeOptions)}
        return EpisodeRequest(task, seed, **options)


@dataclass(frozen=True)
class EpisodeRequest(EpisodeOptions):
    """The task, seed and options of one episode."""

    task: TaskRef | JSONObject
    """The task's place in a split, or the whole task."""
    seed: int | None = None
    toolset: str | None = field(default=None, kw_only=True)
    """One of `GymInfo.toolsets`, to add to the task's tools."""


class Access(Enum):
    """Which of an episode's earlier steps a step waits for."""

    CONCURRENT = auto()  # exclusive ones
    ORDERED = auto()  # exclusive and ordered ones
    EXCLUSIVE = auto()  # all

    def waits_for(self, earlier: "Access") -> bool:
        """Return whether a step with this access must wait for an earlier one."""
        return Access.EXCLUSIVE in (self, earlier) or self is earlier is Access.ORDERED


@dataclass(frozen=True)
class Opening:
    """What the agent is given before it acts."""

    messages: Sequence[Message]
    tools: Sequence[ToolSpec]
    terminal: TerminalToolSpec | None = None


class World(ABC):
    """One task's live state.

    A method may raise anything: the episode becomes `Invalid`, and the model never sees the text.
    `start` is called once and first, `grade` at most once, and `close` once, when nothing else runs.
    """

    calls_terminal = False
    """True for a world whose `grade` gives the final message to the terminal tool itself."""
    hand_over: str | None = None
    """How a sandbox's end state reaches the grader, if it has a sandbox."""
    rubric: str | None = None
    """The digest of its rubric, if it has one."""
    regradable = True
    """Whether its files and its calls are all that a grader could need."""
    truncated = False
    """Set before a call finishes the episode at a limit, and not at an end of the task's own."""

    @abstractmethod
    async def start(self) -> Opening:
        """Set the world up, and return its prompt and tools.

        Raises `UnknownTask` if there is no such task.
        """

    @abstractmethod
    async def call(self, name: str, arguments: JSONObject) -> ToolOutput:
        """Run a tool. For the agent's own mistake, raise `ToolError` or return a `Refusal`."""

    async def grade(self, message: str, last_call: ToolOutput | None) -> float | Outcome | None:
        """Judge the end state. `last_call` is the output that ended the episode, if one did.

        A number counts as one more step reward, an outcome is final, and None leaves it to the steps.
        `ToolError` rejects the answer, which earns the floor.
        """
        return None

    async def close(self) -> None:  # noqa: B027
        """Free everything. Also called after a `start` that failed."""

    def access(self, tool: str) -> Access:
        """Return which earlier calls a call of this tool must wait for."""
        return Access.ORDERED

    # Optional capabilities. Those that raise `Unsupported` are announced in `GymInfo`.

    @property
    def workspace(self) -> "Workspace | None":
        """The episode's sandboxes, where it has any."""
        return None

    async def record_external_call(self, name: str, arguments: JSONObject, output: ToolOutput) -> ToolOutput:
        """Take note of a call that has already had its effect on the workspace."""
        return output

    async def reply(self, text: str) -> ToolOutput:
        """Answer a plain text turn."""
        raise Unsupported("this environment takes tool calls, not text turns")

    def reference(self) -> AsyncIterator[ToolCall | str]:
        """Yield the calls, and perhaps a final message, that earn full marks.

        Each is played before the next.
        """
        raise Unsupported("this environment has no reference")

    async def score_group(self, candidates: Sequence[GroupCandidate]) -> Sequence[GroupScore]:
        """Score rollouts of this task against one another, in order."""
        raise Unsupported("this environment does not score groups")
