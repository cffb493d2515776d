"""Prepares a rollout for reading: its turns, with each call beside its output, and its tokens."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple

from gymwright.core.errors import needs_extra
from gymwright.core.messages import (
    ImageBlock,
    Message,
    MessageBlock,
    ReasoningBlock,
    TextBlock,
    ToolCallBlock,
    ToolResultBlock,
)
from gymwright.core.outcome import Invalid
from gymwright.formats.turns import WHOLE_TURN, WholeTurn, written_text
from gymwright.harness import Rollout, Segment, Step
from gymwright.harness.task_tools import as_sandbox_call

Kind = Literal["text", "reasoning", "image", "call"]

_THOUGHT = re.compile(r"\A\s*(?:<think(?:ing)?>)?(.*?)</think(?:ing)?>", re.DOTALL)


@dataclass
class Part:
    """One text, piece of reasoning, image or tool call in a transcript."""

    kind: Kind
    text: str
    """For a call, its tool's name. For an image, its bytes in base64."""
    number: int
    """The part's index among all of the rollout's, by which a link reaches it alone."""
    arguments: dict[str, "Part"] = field(default_factory=dict)
    output: list["Part"] = field(default_factory=list)
    is_error: bool = False
    step: Step | None = None


@dataclass
class Turn:
    """One message, as its parts."""

    role: str
    parts: list[Part]
    count: int
    """How many turns the model has had, including this one."""
    restart: str = ""
    """A note, if this turn is in another context than the last, as after compaction or in a sub-agent."""
    step: Step | None = None
    """The step that a plain text turn took, if it took one."""


class Transcript:
    """A rollout's messages as turns, in which each call holds its output and its reward."""

    def __init__(self, rollout: Rollout) -> None:
        self.parts: list[Part] = []
        self.turns: list[Turn] = []
        self._calls: dict[str, Part] = {}
        self._steps = list(rollout.steps)
        restarts, count = _restarts(rollout), 0
        for place, message in enumerate(rollout.messages):
            is_own = message.role == "assistant"
            count += is_own
            parts = [part for block in message.blocks for part in self._read(block, is_own)]
            if parts or place in restarts or is_own:
                step = self._step_of(message) if is_own else None
                self.turns.append(Turn(message.role, parts, count, restarts.get(place, ""), step))
        outcome = rollout.outcome
        verdicts, notes = (
            ((), [outcome.reason]) if isinstance(outcome, Invalid) else (outcome.verdicts, outcome.notes)
        )
        self.verdicts = [(verdict, self._part("text", verdict.evidence)) for verdict in verdicts]
        self.notes = [self._part("text", note) for note in notes]
        """The grader's notes, or the reason why the rollout is invalid."""

    @property
    def prompt(self) -> list[Turn]:
        """The turns before the model's first."""
        return [turn for turn in self.turns if not turn.count]

    @property
    def answer(self) -> list[Turn]:
        """The turns from the model's first onward."""
        return [turn for turn in self.turns if turn.count]

    def _read(self, block: MessageBlock, is_own: bool) -> Iterator[Part]:
        match block:
            case TextBlock(text=text) if is_own and (thought := _THOUGHT.match(text)):
                yield self._part("reasoning", thought[1].strip())
                if rest := text[thought.end() :].strip():
                    yield self._part("text", rest)
            case TextBlock(text=text) if text:
                yield self._part("text", text)
            case ReasoningBlock():
                yield self._part("reasoning", block.text)
            case ImageBlock():
                yield self._part("image", block.data)
            case ToolCallBlock():
                self._calls[block.id] = call = self._part("call", block.name)
                call.arguments = {
                    name: self._part("text", _as_text(value)) for name, value in block.input.items()
                }
                name, arguments = as_sandbox_call(block.name, block.input)
                call.step = self._take(block.name, dict(block.input)) or self._take(name, dict(arguments))
                yield call
            case ToolResultBlock():
                output = [part for inner in block.blocks for part in self._read(inner, False)]
                if asked := self._calls.pop(block.tool_call_id, None):
                    asked.output, asked.is_error = output, block.is_error
                else:
                    yield from output

    def _part(self, kind: Kind, text: str) -> Part:
        self.parts.append(Part(kind, text, len(self.parts)))
        return self.parts[-1]

    def _step_of(self, message: Message) -> Step | None:
        """Remove and return the step that a message took as a whole, if it took one."""
        if calls := [block for block in message.blocks if isinstance(block, ToolCallBlock)]:
            return self._take(WHOLE_TURN, WholeTurn.of(message, calls).model_dump())
        return self._take(None, {"text": message.text}) or self._take(None, {"text": written_text(message)})

    def _take(self, tool: str | None, arguments: dict[str, object]) -> Step | None:
        """Remove and return the step that matches a call, or None for a refused call, which is no step.

        Several steps are searched, since calls that overlap may be a little out of order.
        """
        for place, step in enumerate(self._steps[:20]):
            if step.tool == tool and step.input == arguments:
                return self._steps.pop(place)
        return None


def _restarts(rollout: Rollout) -> dict[int, str]:
    """Return a note for each change of context, by the index of the first message after it."""
    first_in = {place: n for n, context in reversed(list(enumerate(rollout.contexts))) for place in context}
    found, opened, present = {}, {0}, 0
    for place in range(len(rollout.messages)):
        if (number := first_in.get(place, present)) in opened - {present}:
            found[place] = f"Context {number + 1} goes on here"
        elif number != present:
            kept = sum(0 <= earlier < place for earlier in rollout.contexts[number])
            found[place] = f"Context {number + 1} begins here: {kept} of {place} earlier messages were kept"
        opened.add(present := number)
    return found


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class TokenSpan(NamedTuple):
    """Consecutive tokens that are all trained on, or all masked."""

    is_trained: bool
    ids: list[int]
    text: str | None
    mean_logprob: float | None


def token_spans(segment: Segment, tokenizer: Any) -> Iterator[TokenSpan]:
    """Split a segment where its loss mask changes. The spans have text only if there is a tokenizer."""
    for is_trained, run in groupby(range(len(segment.ids)), key=lambda place: segment.mask[place]):
        places = list(run)
        ids = segment.ids[places[0] : places[-1] + 1]
        logprobs = segment.logprobs[places[0] : places[-1] + 1] if is_trained and segment.logprobs else None
        text = tokenizer.decode(ids, skip_special_tokens=False) if tokenizer else None
        yield TokenSpan(bool(is_trained), ids, text, sum(logprobs) / len(ids) if logprobs else None)


@lru_cache(maxsize=4)
def tokenizer_of(model: str) -> Any:
    """Load a tokenizer from a folder or the Hub's local cache, or return None. Nothing is downloaded."""
    with needs_extra("train"):
        from huggingface_hub import try_to_load_from_cache
        from tokenizers import Tokenizer
    try:
        file = Path(model, "tokenizer.json")
        found = str(file) if file.is_file() else try_to_load_from_cache(model, "tokenizer.json")
        return Tokenizer.from_file(found) if isinstance(found, str) else None
    except Exception:  # the library raises nothing narrower for a damaged file
        return None
