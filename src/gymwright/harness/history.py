"""Recognises the messages that an agent sends back, so that each is stored and trained on only once."""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, count
from operator import attrgetter, ne
from typing import Any, NamedTuple

from gymwright.core.messages import Message, ReasoningBlock, ToolCallBlock, ToolResultBlock, text_of
from gymwright.core.tools import ToolSpec
from gymwright.formats.exchange import RawTurn
from gymwright.harness.rollout import Rollout

_RECENT_REQUESTS = 16


@dataclass
class ModelCall:
    """A call in one of the model's replies, and the result that the agent has reported for it."""

    block: ToolCallBlock
    reply: int
    is_known: bool
    """Whether the agent had offered a tool of its name."""
    result: ToolResultBlock | None = None


class _Seen(NamedTuple):
    """A turn of a request, and what it was found to be."""

    raw: RawTurn
    place: int
    call_ids: Mapping[str, str]
    """Our id for each call that the agent has given one of its own."""


class History:
    """Maps the messages of an agent's requests to places in a rollout, and adds those that are new.

    Agents do not return a reply as they got it. They drop its reasoning, trim its text, and write its calls
    anew. So a reply is recognised by its words and its parsed calls, and the model is shown its original.
    """

    def __init__(self, rollout: Rollout) -> None:
        self.calls: deque[ModelCall] = deque()
        """The model's calls in order. The caller removes those that it has dealt with."""
        self.characters = 0
        """The size of all that the agent has added."""
        self.has_reply_returned = False
        """Whether any request has gone on from a reply."""
        self._rollout = rollout
        self._by_content: defaultdict[Hashable, list[int]] = defaultdict(list)
        self._previous: dict[int, int | None] = {}
        """The place that came before each, when it was first seen."""
        self._replies: set[int] = set()
        self._unanswered: dict[str, ModelCall] = {}
        self._recent: deque[list[_Seen]] = deque(maxlen=_RECENT_REQUESTS)

    def add_reply(self, context: Sequence[int], tools: Sequence[ToolSpec]) -> None:
        """Take note of the reply at the end of a context."""
        place, message = context[-1], self._rollout.messages[context[-1]]
        self._by_content[_content(message)].append(place)
        self._previous[place] = context[-2]
        self._replies.add(place)
        names = {tool.name for tool in tools}
        self.calls += (calls := [ModelCall(block, place, block.name in names) for block in _calls(message)])
        self._unanswered |= {call.block.id: call for call in calls}

    def has_reply(self, places: Iterable[int]) -> bool:
        """Return whether any of these places is that of one of the model's replies."""
        return not self._replies.isdisjoint(places)

    def places_of(self, turns: Sequence[RawTurn], read: Callable[[RawTurn], Message]) -> list[int]:
        """Return the place of each turn, for `Rollout.message_at`. Raises whatever `read` does.

        Turns that a recent request began with are not read again, which keeps a long history cheap.
        """
        seen = self._known_start(turns)
        unread = turns[len(seen) :]
        messages = [
            _as_shown(read(turn), is_first=not number) for number, turn in enumerate(unread, len(seen))
        ]
        own = [
            n
            for n, message in enumerate(messages)
            if self._candidates(message) and message.role == "assistant"
        ]
        used = {each.place for each in seen}
        for number, (turn, message) in enumerate(zip(unread, messages, strict=True)):
            message = _with_call_ids(message, seen[-1].call_ids) if seen else message
            previous = seen[-1].place if seen else None
            place = self._find(message, previous, used)
            if place is None:
                place = self._add(message, previous, is_past=number < max(own, default=0))
            used.add(place)
            ids = zip(_ids(message), _ids(self._rollout.message_at(place)), strict=False)
            seen.append(_Seen(turn, place, {theirs: ours for theirs, ours in ids if theirs != ours}))
        self.has_reply_returned |= self.has_reply(used)
        self._recent.appendleft(seen)
        return [each.place for each in seen]

    def _known_start(self, turns: Sequence[RawTurn]) -> list[_Seen]:
        """Return the longest start that these turns share with a recent request."""
        best: list[_Seen] = []
        for earlier in list(self._recent):
            differences = compress(count(), map(ne, map(attrgetter("raw"), earlier), turns))
            if len(shared := earlier[: next(differences, len(turns))]) == len(earlier):
                self._recent.remove(earlier)  # the new request will stand for it
            best = max(best, shared, key=len)
        return best

    def _candidates(self, message: Message) -> list[int]:
        """Return the places of the messages that this one may be."""
        places = self._by_content[_content(message)]
        # An agent may fill in or tidy arguments before it runs a call, and from then on send that version.
        ids = _ids(message)
        call = self._unanswered.get(ids[0]) if ids else None
        if call and call.reply not in places and _ids(self._rollout.messages[call.reply]) == ids:
            places.append(call.reply)
        return places

    def _find(self, message: Message, previous: int | None, used: set[int]) -> int | None:
        places = [place for place in self._candidates(message) if place not in used]
        if message.role != "assistant" and previous in self._replies:  # two calls may have the same result
            places = [place for place in places if self._previous[place] == previous or place < 0]

        def likelihood(place: int) -> tuple[bool, bool, int]:
            has_same_ids = _ids(self._rollout.message_at(place)) == _ids(message)
            return has_same_ids, self._previous[place] == previous, place

        return max(places, key=likelihood, default=None)

    def _add(self, message: Message, previous: int | None, *, is_past: bool) -> int:
        """Store a message, and return its place. It is a rewrite unless it has just happened."""
        results = [block for block in message.blocks if isinstance(block, ToolResultBlock)]
        answered = [(self._unanswered.pop(each.tool_call_id, None), each) for each in results]
        for call, result in answered:
            if call:
                call.result = result
        is_new = any(call for call, _ in answered) or not (is_past or results or message.role == "assistant")
        kept = self._rollout.messages if is_new else self._rollout.rewritten
        place = len(kept) if is_new else ~len(kept)
        kept.append(message)
        self._by_content[_content(message)].append(place)
        self._previous[place] = previous
        self.characters += len(message.model_dump_json())
        return place


def _as_shown(message: Message, *, is_first: bool) -> Message:
    """Return an agent's message in a form that every chat template and API takes.

    Many allow a system prompt only at the start, and none takes reasoning that the agent has signed.
    """
    if message.role == "system" and not is_first:
        return Message(role="user", blocks=message.blocks)
    blocks = [ReasoningBlock(text=b.text) if isinstance(b, ReasoningBlock) else b for b in message.blocks]
    return Message(role=message.role, blocks=blocks)


def _content(message: Message) -> Hashable:
    """Return the parts of a message that survive an agent's handling."""
    if message.role == "assistant":
        calls = [(call.name, call.input) for call in _calls(message)]
        return "".join(message.text.split()), json.dumps(calls, sort_keys=True, default=dict)
    results = (block for block in message.blocks if isinstance(block, ToolResultBlock))
    return message.role, message.text, *((each.tool_call_id, text_of(each.blocks)) for each in results)


def _calls(message: Message) -> Iterable[ToolCallBlock]:
    return (block for block in message.blocks if isinstance(block, ToolCallBlock))


def _ids(message: Message) -> list[str]:
    return [call.id for call in _calls(message)]


def _with_call_ids(message: Message, ours: Mapping[str, str]) -> Message:
    """Return a message whose results answer our ids for their calls."""
    blocks: list[Any] = [
        block.model_copy(update={"tool_call_id": ours[block.tool_call_id]})
        if isinstance(block, ToolResultBlock) and block.tool_call_id in ours
        else block
        for block in message.blocks
    ]
    return message.model_copy(update={"blocks": blocks})
