"""One episode as it was played. Plain data, but for the snapshots."""

from itertools import dropwhile, pairwise
from typing import Annotated, Any, Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field

from gymwright.core.episode import Episode
from gymwright.core.messages import JSONObject, Message
from gymwright.core.outcome import Graded, Invalid, Outcome
from gymwright.core.tools import ToolSpec

Stop = Literal["environment", "truncated", "agent", "turns", "tokens", "time", "context", "broken"]


class Segment(BaseModel):
    """One sequence to train on. Every token was in the sampler's context, or came out of it."""

    ids: list[int] = Field(default_factory=list)
    mask: list[int] = Field(default_factory=list)
    """1 where the model wrote the token."""
    logprobs: list[float] | None = Field(default_factory=list[float])
    """The log-probability of each token that the model wrote, and 0 for the rest. None if unknown."""

    @property
    def prompt_length(self) -> int:
        """The number of tokens before the model's first."""
        return self.mask.index(1)

    @property
    def turns(self) -> list[tuple[int, int]]:
        """Where each of the model's turns starts and ends."""
        edges = [n for n, pair in enumerate(pairwise([0, *self.mask, 0])) if pair[0] != pair[1]]
        return list(zip(edges[::2], edges[1::2], strict=True))

    def columns(self, start: int | None = None) -> dict[str, Any]:
        """Return it as the fields that TRL's `rollout_func` returns, with the completion from `start` on."""
        start = self.prompt_length if start is None else start
        return {
            "prompt_ids": self.ids[:start],
            "completion_ids": self.ids[start:],
            "env_mask": self.mask[start:],
            "logprobs": self.logprobs and self.logprobs[start:],
        }


class Step(BaseModel):
    """A call or a text turn, as the environment saw it."""

    tool: str | None
    """None for a text turn, which is in `input["text"]`."""
    input: JSONObject
    output: str
    is_error: bool = False
    reward: float | None = None
    finished: bool = False
    seconds: float = 0
    state: int | None = None
    """Which of the rollout's states was graded here."""
    state_before: int | None = None
    """Which of them the step found, if the environment ran it after the agent had worked on the files."""
    outside: bool = False
    """A command-line agent ran it, and the environment was only told."""


class Rollout(BaseModel):
    """The record of one episode: its outcome, transcript, steps and tokens."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    outcome: Annotated[Outcome, Field(discriminator="kind")] = Invalid("the rollout did not end")
    stop: Stop = "broken"
    """What ended it: a tool, the environment's limit, the agent, a budget, or a failure (`broken`)."""
    settings: JSONObject = Field(default_factory=dict)
    """The settings of the harness and the policy."""
    prompt: str = ""
    """The environment's prompt, as text. A replay must begin with the same."""
    tools: list[ToolSpec] = Field(default_factory=list)
    messages: list[Message] = Field(default_factory=list)
    """Every message in order, and each once, as the model first saw or wrote it."""
    rewritten: list[Message] = Field(default_factory=list)
    """What a command-line agent put in a context in place of earlier messages."""
    contexts: list[list[int]] = Field(default_factory=list)
    """Each context that the model was in, for `message_at`. Compaction or a sub-agent starts a new one."""
    context_tools: dict[int, list[ToolSpec]] = Field(default_factory=dict)
    """The tools of each context, by its number, if they are not `tools`."""
    steps: list[Step] = Field(default_factory=list)
    final_message: str = ""
    segments: list[Segment] = Field(default_factory=list)
    no_tokens: str | None = None
    """Why there are no segments, or not for every turn."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """How many of `prompt_tokens` the model's service read from its cache."""
    completion_tokens: int = 0
    cost: float | None = None
    """What the model's replies cost, if its prices were given."""
    seconds: dict[str, float] = Field(default_factory=dict)
    """The time spent on `setup`, `model`, `tools` and `grading`."""
    masked: list[str] = Field(default_factory=list)
    """The names of the secrets that a store has taken out of it."""
    states: list[Any] = Field(default_factory=list, exclude=True, repr=False)
    """Snapshots of the sandbox. The last is the end state."""
    before: Any = Field(default=None, exclude=True, repr=False)
    """A snapshot of what the end state's files were when the agent began."""

    @property
    def reward(self) -> float | None:
        """The episode's reward, or None if it is invalid."""
        return self.outcome.reward if isinstance(self.outcome, Graded) else None

    @property
    def answer(self) -> list[Message]:
        """The messages from the model's first on."""
        return list(dropwhile(lambda message: message.role != "assistant", self.messages))

    def message_at(self, place: int) -> Message:
        """Return a context's message: `messages[place]`, or `rewritten[~place]` for a negative place."""
        return self.messages[place] if place >= 0 else self.rewritten[~place]

    def tools_of(self, context: int) -> list[ToolSpec]:
        """Return the tools that the model had in the context with this number."""
        return self.context_tools.get(context, self.tools)


class Agent(Protocol):
    """Anything that plays episodes, such as a `Harness` or a `CommandAgent`."""

    @property
    def settings(self) -> JSONObject:
        """What is stored with each rollout. It has at least `model`."""

    async def play(self, episode: Episode, *, keep_state: bool = False) -> Rollout:
        """Start the episode, play it, and close it. `keep_state` takes snapshots, for regrading."""
