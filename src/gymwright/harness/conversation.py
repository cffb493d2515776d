"""A rollout's conversation with its model: the contexts, the tokens and the budgets."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from gymwright.core.errors import DeclarationError, EnvironmentFailure
from gymwright.core.messages import Message, ReasoningBlock, TextBlock, strip_reasoning, user_turn
from gymwright.core.stopwatch import Stopwatch
from gymwright.core.tools import ToolSpec
from gymwright.formats.exchange import Prefix
from gymwright.harness.recorder import Recorder
from gymwright.harness.rollout import Segment, Stop
from gymwright.models import ContextFull, Policy, Reply, Request, Tokens

CUT_OFF = "It was cut off."
ASK_FOR_SUMMARY = "Your context is full. Sum up what you have done and found, and what is left. Call no tool."
SUMMARY = "You have already worked on this. Your summary:\n{}"
TRIMMED = "(Earlier turns were removed to make room.)"


class HarnessSettings(BaseModel, extra="forbid", frozen=True):
    """How the harness treats its model. Train a model under the settings that it will be used with."""

    system_prompt: str | None = None
    max_turns: PositiveInt = 100
    max_tokens: PositiveInt | None = None
    """The most tokens to sample in the whole rollout."""
    max_seconds: PositiveFloat | None = None
    """It is checked between turns, so a model that never answers is a failure and not a spent budget."""
    max_output_characters: PositiveInt = 16_000
    """The most of one tool's output to show. Its start and its end are kept."""
    compaction: Literal["summary", "trim", "off"] = "summary"
    """When the context is full: start again from the model's own summary, drop the older half, or stop."""
    context_tokens: PositiveInt | None = None
    """Count the context as full from here on, without waiting for the model to say so."""
    parallel_calls: bool = True
    """Without it, only a turn's first call is run."""
    on_text: Literal["finish", "nudge"] = "finish"
    """A turn with no call is the final message, or is answered with a reminder to call a tool."""
    images: bool = False
    """Whether the model is shown images, or placeholders."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Return these settings. Raises `DeclarationError` for an unknown name or a bad value."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            name, known = first["loc"][0], ", ".join(cls.model_fields)
            if first["type"] == "extra_forbidden":
                raise DeclarationError(f"the harness has no setting {name}; there is {known}") from None
            raise DeclarationError(f"the harness setting {name}: {first['msg']}") from None


class _Origin(NamedTuple):
    """Where a reply was sampled. Contexts and segments only grow, so their starts stay as they were."""

    context: list[int]
    messages: int
    """The length of the context, with the reply."""
    tools: Sequence[ToolSpec]
    segment: Segment | None
    ids: int
    """The length of the segment, with the reply."""


class Conversation:
    """Asks a policy for turns, for our loop or for the gateway, and records them with their tokens.

    Any number of contexts stay open. A request goes on from the sampled ids of the last reply that is still
    in the context in which it was drawn, and each reply's tokens are trained on in exactly one segment.
    """

    def __init__(self, recorder: Recorder, policy: Policy, settings: HarnessSettings) -> None:
        self.turns = 0
        self.size = 0
        """Tokens in the context when the model last spoke, as far as it says."""
        self.stopwatch = Stopwatch()
        """The agent's own time, which outages are no part of."""
        self.context: list[int] = []
        """The present context, which is one of the rollout's."""
        self._recorder, self._rollout = recorder, recorder.rollout
        self.policy, self._settings = policy, settings
        self._origins: dict[int, _Origin] = {}
        self._signed: set[int] = set()
        """The replies whose reasoning a service has signed."""

    @property
    def spent_budget(self) -> Stop | None:
        """The budget that has run out, if any has."""
        settings = self._settings
        if self.turns >= settings.max_turns:
            return "turns"
        if settings.max_tokens and self._rollout.completion_tokens >= settings.max_tokens:
            return "tokens"
        if settings.max_seconds and self.stopwatch.elapsed >= settings.max_seconds:
            return "time"
        return None

    def add(self, *messages: Message) -> None:
        """Add messages to the transcript, and to the present context."""
        for message in messages:
            self.context.append(len(self._rollout.messages))
            self._rollout.messages.append(message)

    def restart(self, kept: Sequence[int]) -> None:
        """Begin a new context that holds these of the rollout's messages."""
        self.context, self.size = list(kept), 0
        self._rollout.contexts.append(self.context)

    def switch_to(self, places: list[int], tools: list[ToolSpec]) -> None:
        """Make these messages the present context. They extend an open context if they begin with one."""
        rollout = self._rollout
        for number, context in reversed(list(enumerate(rollout.contexts))):
            if places[: len(context)] == context and tools == rollout.tools_of(number):
                self.context = context
                context += places[len(context) :]
                return
        rollout.tools = rollout.tools or tools
        if not tools or tools != rollout.tools:
            rollout.context_tools[len(rollout.contexts)] = tools
        self.restart(places)

    def trim(self, prompt_length: int) -> bool:
        """Drop the older half of the model's turns with their results, and return whether there were any.

        The prompt, which is the first `prompt_length` messages, always stays.
        """
        context, turns = self.context, self._model_turns(prompt_length)
        if not turns:
            return False
        kept = context[turns[len(turns) // 2] :] if len(turns) > 1 else []
        self.restart(context[:prompt_length])
        self.add(_note(TRIMMED))
        self.context.extend(kept)
        return True

    async def summarize(self, prompt_length: int, tools: Sequence[ToolSpec]) -> bool:
        """Start again from the prompt and the model's own summary, and return whether that made room.

        If even the request for a summary does not fit, the context is trimmed first.
        """
        while self._model_turns(prompt_length):
            self.add(user_turn(ASK_FOR_SUMMARY))
            try:
                reply = await self.ask(tools)
            except ContextFull:
                self.context.pop()
                self.trim(prompt_length)
                if not self._model_turns(prompt_length):
                    return True
                continue
            self.restart(self.context[:prompt_length])
            self.add(_note(SUMMARY.format(strip_reasoning(reply.message.text) or "(none)")))
            return True
        return False

    async def ask(self, tools: Sequence[ToolSpec], max_tokens: int | None = None) -> Reply:
        """Get the next turn from the policy, and add it to the context. Raises `ChatError`.

        A reply that was cut off comes without its calls, since any of them may be half of what was meant.
        """
        rollout, budget = self._rollout, self._settings.max_tokens
        limits = filter(None, [max_tokens, budget and budget - rollout.completion_tokens])
        request = Request(
            [self._as_sent(place, tools) for place in self.context],
            tools,
            max_tokens=min(limits, default=None),
            prefix=self._prefix(tools),
            wants_tokens=True,
            turn=self.turns,
            episode=self._recorder.episode,
        )
        with self._recorder.timing("model"), self.stopwatch.watching():
            reply = await self.policy.reply(request)
        if reply.stop == "length":
            reply = reply.without_calls(CUT_OFF)
        self._count(reply)
        self._record(reply, tools)
        return reply

    def _model_turns(self, prompt_length: int) -> list[int]:
        return [n for n in range(prompt_length, len(self.context)) if self.context[n] in self._origins]

    def _is_in_place(self, origin: _Origin, tools: Sequence[ToolSpec]) -> bool:
        """Return whether all that came before a reply is still as it was when the reply was sampled."""
        length = origin.messages
        is_same = origin.context is self.context or origin.context[:length] == self.context[:length]
        return is_same and origin.tools == tools

    def _as_sent(self, place: int, tools: Sequence[ToolSpec]) -> Message:
        """Return a message, without any signed reasoning that has moved. Anthropic's API refuses that."""
        message = self._rollout.message_at(place)
        if place not in self._signed or self._is_in_place(self._origins[place], tools):
            return message
        return Message(role=message.role, blocks=[block for block in message.blocks if not _is_signed(block)])

    def _prefix(self, tools: Sequence[ToolSpec]) -> Prefix | None:
        for place in reversed(self.context):
            if (origin := self._origins.get(place)) and origin.segment and self._is_in_place(origin, tools):
                return Prefix(origin.segment.ids[: origin.ids], origin.messages)
        return None

    def _count(self, reply: Reply) -> None:
        rollout = self._rollout
        self.turns += 1
        self.size = (reply.prompt_tokens or 0) + (reply.completion_tokens or 0)
        rollout.prompt_tokens += reply.prompt_tokens or 0
        rollout.cached_tokens += reply.cached_tokens or 0
        rollout.completion_tokens += reply.completion_tokens or 0
        if reply.cost is not None:
            rollout.cost = (rollout.cost or 0) + reply.cost

    def _record(self, reply: Reply, tools: Sequence[ToolSpec]) -> None:
        """Add a reply to the context, and its tokens to a segment, or to its `detail` if they fit in none."""
        message, tokens, segment = reply.message, reply.tokens, None
        if tokens and tokens.prompt is not None:
            segment = _extend(self._rollout.segments, tokens)
        else:
            self._rollout.no_tokens = f"the sampler gave no {'prompt' if tokens else 'token'} ids"
        if tokens and not segment:
            detail = {**(message.detail or {}), "sampled_ids": tokens.sampled, "logprobs": tokens.logprobs}
            message = message.model_copy(update={"detail": detail})
        self.add(message)
        place, ids = self.context[-1], len(segment.ids) if segment else 0
        self._origins[place] = _Origin(self.context, len(self.context), tools, segment, ids)
        if any(map(_is_signed, message.blocks)):
            self._signed.add(place)


def prompt_too_long(full: ContextFull) -> EnvironmentFailure:
    """Return the failure of a rollout whose context is full before the model's first turn."""
    return EnvironmentFailure(f"the prompt alone is too long: {full}", "the prompt alone is too long")


def _is_signed(block: object) -> bool:
    return isinstance(block, ReasoningBlock) and bool(block.signature or block.detail)


def _note(text: str) -> Message:
    return Message(role="user", blocks=[TextBlock(text=text)], detail={"compaction": True})


def _extend(segments: list[Segment], tokens: Tokens) -> Segment:
    """Add a turn to a segment if its prompt begins with all of that, or else start another."""
    prompt = tokens.prompt if isinstance(tokens.prompt, list) else list(tokens.prompt or ())

    def is_continued(segment: Segment) -> bool:
        end = len(segment.ids)
        return prompt[end - 1 : end] == segment.ids[-1:] and prompt[:end] == segment.ids

    segment = next(filter(is_continued, reversed(segments)), Segment())
    # The last turn stays last, since that is where a trainer looks to see whether a rollout was cut off.
    segments[:] = [*(other for other in segments if other is not segment), segment]
    given = prompt[len(segment.ids) :]
    segment.ids += [*given, *tokens.sampled]
    segment.mask += [0] * len(given) + [1] * len(tokens.sampled)
    if segment.logprobs is None or tokens.logprobs is None:
        segment.logprobs = None
    else:
        segment.logprobs += [0.0] * len(given) + list(tokens.logprobs)
    return segment
