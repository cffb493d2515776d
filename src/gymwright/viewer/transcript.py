"""Prepares a rollout for reading: its turns, with each call beside its output."""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gymwright.core.messages import (
    ImageBlock,
    Message,
    MessageBlock,
    ReasoningBlock,
    TextBlock,
    ToolCallBlock,
    ToolResultBlock,
    flatten,
    split_reasoning,
    strip_reasoning,
    text_of,
)
from gymwright.core.outcome import Invalid
from gymwright.formats.exchange import NOT_RUN
from gymwright.formats.openai_chat import MALFORMED
from gymwright.formats.turns import WHOLE_TURN, WholeTurn, written_text
from gymwright.harness import Rollout, Step
from gymwright.harness.task_tools import as_sandbox_call

Kind = Literal["text", "reasoning", "image", "call"]


class Context(NamedTuple):
    """One of the lists of messages that the model was shown."""

    number: int
    kind: str
    """`Context`; `Sub-agent` if an earlier one goes on after it; or `Side request`, which has no tools."""
    kept: int
    """How many of the earlier messages it holds."""
    places: Sequence[int]


class Switch(NamedTuple):
    """A change to another context."""

    context: Context
    is_new: bool
    earlier: int
    """How many messages came before it."""

    def __str__(self) -> str:
        number, kind, kept, _ = self.context
        name = f"Context {number}" if kind == "Context" else f"{kind} in context {number}"
        if not self.is_new:
            return f"{name} goes on here"
        holding = f", with {kept:,} of the {self.earlier:,} earlier messages" if self.earlier else ""
        return f"{name} begins here{holding}"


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
    problem: str = ""
    """Why a call was never run."""
    step: Step | None = None


@dataclass
class Turn:
    """One message, as its parts."""

    role: str
    parts: list[Part]
    count: int
    """How many turns the model has had, including this one."""
    speaker: str
    """Who or what it came from, such as `Turn 3` or `User`."""
    context: Context
    switch: Switch | None = None
    """The change of context that comes just before it, as after compaction or at a sub-agent's start."""
    rewritten: list[Part] = field(default_factory=list)
    """At the start of a context, what a command-line agent put there in place of earlier messages."""
    step: Step | None = None
    """The step that a plain text turn took, if it took one."""


class Transcript:
    """A rollout's messages as turns, in which each call holds its output and its reward."""

    def __init__(self, rollout: Rollout, *, has_user: bool = False) -> None:
        """`has_user` says that the environment answers plain text as a user would."""
        self.parts: list[Part] = []
        self.turns: list[Turn] = []
        self._calls: dict[str, deque[Part]] = {}
        """The calls that await their output, by id. A model may give several calls the same id."""
        self._steps, self._has_user = list(rollout.steps), has_user
        (contexts, switches), count, switch = _switches(rollout), 0, None
        for place, message in enumerate(rollout.messages):
            is_own = message.role == "assistant"
            count += is_own
            # A message of outputs alone is shown with its calls, so its switch waits for the next turn.
            switch = switches.get(place, switch)
            if (parts := self._parts_of(message)) or is_own:
                speaker = self._speaker(message, count, contexts[place])
                turn, switch = Turn(message.role, parts, count, speaker, contexts[place], switch), None
                turn.step = self._step_of(message) if is_own else None
                if turn.switch and turn.switch.is_new:
                    rewritten = [rollout.message_at(each) for each in turn.context.places if each < 0]
                    turn.rewritten = [self._part("text", text_of(flatten(rewritten)))] if rewritten else []
                self.turns.append(turn)
        outcome = rollout.outcome
        self.evidence = [self._part("text", each.evidence) for each in getattr(outcome, "verdicts", ())]
        """The evidence of each verdict."""
        notes = [outcome.reason] if isinstance(outcome, Invalid) else outcome.notes
        self.notes = [self._part("text", note) for note in notes]
        """The grader's notes, or the reason why the rollout is invalid."""
        self.failure = self._part("text", outcome.output if isinstance(outcome, Invalid) else "")
        """For an invalid rollout, what the grader printed, or a traceback."""

    @property
    def prompt(self) -> list[Turn]:
        """The turns before the model's first."""
        return [turn for turn in self.turns if not turn.count]

    @property
    def answer(self) -> list[Turn]:
        """The turns from the model's first onward."""
        return [turn for turn in self.turns if turn.count]

    def _speaker(self, message: Message, count: int, context: Context) -> str:
        if message.role != "user":
            return f"Turn {count}" if message.role == "assistant" else "System"
        last = next((turn for turn in reversed(self.turns) if turn.context is context), None)
        if (message.detail or {}).get("compaction"):
            return "Compaction"
        if not last or last.role == "system" or not count:
            return "User" if self._has_user and not count else "Prompt"
        is_answer = last.step and last.step.tool is None
        return "User" if self._has_user and is_answer else "Environment"

    def _parts_of(self, message: Message) -> list[Part]:
        is_own = message.role == "assistant"
        for block in message.blocks:
            if isinstance(block, ToolCallBlock):  # an earlier call with its id will never be answered now
                self._calls[block.id] = deque()
        parts = [part for block in message.blocks for part in self._read(block, is_own)]
        for call in (message.detail or {}).get(NOT_RUN, ()):
            parts.append(self._call(ToolCallBlock.model_validate(call)))
            parts[-1].problem = "cut off, and not run"
        return parts

    def _call(self, block: ToolCallBlock) -> Part:
        call, written = self._part("call", block.name), (block.detail or {}).get(MALFORMED)
        arguments = block.input if written is None else {"as written": written}
        call.arguments = {name: self._part("text", _as_text(value)) for name, value in arguments.items()}
        call.problem = "" if written is None else "malformed"
        return call

    def _read(self, block: MessageBlock, is_own: bool) -> Iterator[Part]:
        match block:
            case TextBlock(text=text) if is_own and strip_reasoning(text) != text:
                for is_reasoning, piece in split_reasoning(text):
                    if piece.strip():
                        yield self._part("reasoning" if is_reasoning else "text", piece.strip())
            case TextBlock(text=text) if text:
                yield self._part("text", text)
            case ReasoningBlock():
                yield self._part("reasoning", block.text)
            case ImageBlock():
                yield self._part("image", block.data)
            case ToolCallBlock():
                self._calls[block.id].append(call := self._call(block))
                name, arguments = as_sandbox_call(block.name, block.input)
                if not call.problem:
                    call.step = self._take(block.name, dict(block.input)) or self._take(name, dict(arguments))
                yield call
            case ToolResultBlock():
                output = [part for inner in block.blocks for part in self._read(inner, False)]
                if waiting := self._calls.get(block.tool_call_id):
                    asked = waiting.popleft()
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


def _switches(rollout: Rollout) -> tuple[list[Context], dict[int, Switch]]:
    """Return the context of each message, and each change of context by the first message after it."""
    first_in = {place: n for n, context in reversed(list(enumerate(rollout.contexts))) for place in context}
    numbers: list[int] = []
    for place in range(len(rollout.messages)):
        numbers.append(first_in.get(place, numbers[-1] if numbers else 0))
    ends = {number: place for place, number in enumerate(numbers)}
    contexts: dict[int, Context] = {}
    switches = {}
    for place, number in enumerate(numbers):
        is_new = number not in contexts
        if is_new:
            own = rollout.contexts[number] if rollout.contexts else []
            # Compaction replaces a context for good. A sub-agent's caller goes on afterwards.
            is_aside = any(ends[other] > ends[number] for other in contexts)
            kind = "Sub-agent" if is_aside else "Context"
            if not rollout.tools_of(number) and (is_aside or any(map(rollout.tools_of, ends))):
                kind = "Side request"  # such as for a title, which may come before the work begins
            contexts[number] = Context(number + 1, kind, sum(0 <= each < place for each in own), own)
        if number != numbers[place - 1] if place else contexts[number].kind != "Context":
            switches[place] = Switch(contexts[number], is_new, place)
    return [contexts[number] for number in numbers], switches


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
