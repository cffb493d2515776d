"""A request to a model and its reply, in no API's format."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal, NamedTuple, Self

from gymwright.core.episode import Episode
from gymwright.core.messages import JSONObject, Message, ToolCallBlock
from gymwright.core.tools import ToolSpec

Ending = Literal["end", "length", "refusal", "filtered", "aborted"]
"""Why a reply stopped. A `refusal` is the model's own; `filtered` and `aborted` are its service's doing."""

Event = tuple[str | None, Mapping[str, Any] | str]
"""The name of a server-sent event, if it has one, and its data."""

RawTurn = list[Mapping[str, Any]]
"""The items of a request that make up one message."""

NOT_RUN = "not_run"
"""In a reply's `detail`: its calls, if it was cut off."""


class Tokens(NamedTuple):
    """Token ids and log-probabilities, exactly as the sampler gave them."""

    prompt: Sequence[int] | None
    sampled: Sequence[int]
    logprobs: Sequence[float] | None = None


class Prefix(NamedTuple):
    """The ids of a request's first messages, as they were sampled."""

    ids: Sequence[int]
    messages: int


@dataclass(frozen=True)
class Request:
    """A request for the agent's next turn."""

    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    max_tokens: int | None = None
    """A limit for this reply, which applies if it is lower than the policy's own."""
    schema: JSONObject | None = None
    """A JSON Schema for the reply, where the service can enforce one."""
    prefix: Prefix | None = None
    wants_tokens: bool = False
    turn: int = 0
    """How many replies this rollout has had."""
    episode: Episode | None = None


@dataclass(frozen=True)
class Reply:
    """One turn of the agent, with its tokens where the policy knows them."""

    message: Message
    stop: Ending = "end"
    tokens: Tokens | None = None
    prompt_tokens: int | None = None
    """All of the prompt's tokens, cached or not."""
    completion_tokens: int | None = None
    problem: str | None = None
    """What was wrong, if the model tried to call a tool in a way that must not be run."""
    cached_tokens: int | None = None
    """How many of the prompt's tokens were read from the service's cache."""
    cache_write_tokens: int | None = None
    """How many of the prompt's tokens were written to that cache."""
    cost: float | None = None

    @property
    def calls(self) -> list[ToolCallBlock]:
        """The tool calls in the message."""
        return [block for block in self.message.blocks if isinstance(block, ToolCallBlock)]

    def without_calls(self, problem: str) -> Self:
        """Return the reply with its calls moved to the message's `detail`, where nothing will run them."""
        if not (calls := self.calls):
            return self
        blocks = [block for block in self.message.blocks if not isinstance(block, ToolCallBlock)]
        detail = {**(self.message.detail or {}), NOT_RUN: [call.model_dump() for call in calls]}
        return replace(self, message=Message(role="assistant", blocks=blocks, detail=detail), problem=problem)


def join_items(items: Iterable[Mapping[str, Any]], kind: Callable[[Any], str | None]) -> list[RawTurn]:
    """Group a request's items into turns. Neighbours of one `kind` join, unless that is None."""
    turns: list[RawTurn] = []
    for name, run in groupby(items, kind):
        members = list(run)
        turns += [members] if name else [[item] for item in members]
    return turns
