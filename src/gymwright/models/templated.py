"""A policy over a sampler of token ids. What was sampled goes back in as it is, never tokenized again."""

import inspect
import uuid
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from gymwright.core.errors import GymwrightError, needs_extra
from gymwright.core.messages import JSONObject, Message, TextBlock, ToolCallBlock
from gymwright.core.tools import ToolSpec
from gymwright.formats.exchange import Prefix, Reply, Request, Tokens
from gymwright.formats.openai_chat import read_message, write_messages, write_tools
from gymwright.models.policy import ChatError, ContextFull, Declined

Sample = Callable[[Sequence[int], int], Awaitable[Tokens]]
"""Samples at most this many tokens to continue a prompt of token ids."""

_OPENING_TOKENS = 256  # the parser needs only the start of this turn, which the template may have written


class Templated:
    """A policy that renders messages with a chat template, samples, and parses the reply."""

    def __init__(
        self,
        sample: Sample,
        tokenizer: Any,
        ends: Collection[int],
        settings: JSONObject,
        **template_options: Any,
    ) -> None:
        """`ends` are the ids that end a turn. `settings` has `model`, `max_tokens` and `context_tokens`."""
        self.settings = settings
        self._sample, self._tokenizer, self._ends, self._options = sample, tokenizer, ends, template_options

    def reply_limit(self, prompt: Sequence[int], request: Request) -> int:
        """Return the most tokens to sample after this prompt."""
        return min(self.settings["max_tokens"], self.settings["context_tokens"] - len(prompt))  # type: ignore[no-any-return]

    async def reply(self, request: Request) -> Reply:
        """Sample the next turn. Raises `ContextFull` if there is no room, or `Declined` if the template
        fails.
        """
        prompt = self._prompt(request)
        if (limit := self.reply_limit(prompt, request)) < 1:
            raise ContextFull(f"{len(prompt):,} tokens leave no room for a reply", "the context is full")
        tokens = await self._sample(prompt, min(limit, request.max_tokens or limit))
        turn, problem = self._parse(tokens, request)
        stop: Any = "end" if tokens.sampled[-1] in self._ends else "length"
        return Reply(
            read_message(turn, str(request.turn)), stop, tokens, len(prompt), len(tokens.sampled), problem
        )

    def _prompt(self, request: Request) -> list[int]:
        if prefix := request.prefix:
            return [*prefix.ids, *self._encode(self._after(prefix, request))]
        text = self._render(request.messages, request.tools)
        # The name alone proves nothing, since the prompt may have it too.
        if request.tools and (
            request.tools[0].name not in text or text == self._render(request.messages, ())
        ):
            raise Declined(
                "the model's chat template drops tools; pass --chat-template with one that can call them, "
                "such as qwen2_5"
            )
        if request.tools and not _reads_calls(self._tokenizer):
            raise Declined(
                "nothing can read the calls in this model's chat template; use a template that TRL ships, "
                "or save the tokenizer with a response_template"
            )
        return self._encode(text)

    def _after(self, prefix: Prefix, request: Request) -> str:
        """Return what the template puts after the sampled turn, up to the model's next one.

        A marker is rendered in that turn's place, since templates rewrite earlier turns.
        """
        mark, last = uuid.uuid4().hex, request.messages[prefix.messages - 1]
        calls = [
            block.model_copy(update={"input": {"x": mark}})
            for block in last.blocks
            if isinstance(block, ToolCallBlock)
        ]
        stand_in = Message(role="assistant", blocks=calls or [TextBlock(text=mark)])
        opening = Message(role="user", blocks=[TextBlock(text="x")])
        rendered = self._render([opening, stand_in, *request.messages[prefix.messages :]], request.tools)
        after = rendered.rpartition(mark)[2]
        endings = [self._tokenizer.decode([end]) for end in self._ends]
        if not (closings := [(after.index(text), text) for text in endings if text in after]):
            raise ChatError("the chat template does not end a turn with any token that ends generation")
        at, closing = min(closings)
        is_closed = prefix.ids[-1] in self._ends
        return after[at + len(closing) :] if is_closed else after[at:]

    def _render(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> str:
        turns, functions = write_messages(messages, wire=False), write_tools(tools) or None
        options = {"add_generation_prompt": True, "tokenize": False, **self._options}
        try:
            text: str = self._tokenizer.apply_chat_template(turns, tools=functions, **options)
        except Exception as error:  # a template may raise anything
            cause = "the chat template refuses the conversation"
            raise Declined(f"{cause}: {error}", cause) from error
        return text

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _parse(self, tokens: Tokens, request: Request) -> tuple[dict[str, Any], str | None]:
        """Return the reply as a chat turn, and what is wrong if it holds a call that cannot be read."""
        ids, problem = list(tokens.sampled), None
        if _reads_calls(self._tokenizer):
            opening = list((tokens.prompt or ())[-_OPENING_TOKENS:])
            hints = {"prefix": opening, "tools": write_tools(request.tools) or None}
            # Trainers pin their own transformers, and older releases take neither.
            taken = inspect.signature(self._tokenizer.parse_response).parameters
            try:
                turn = self._tokenizer.parse_response(ids, **{k: v for k, v in hints.items() if k in taken})
                turn = {**turn, "role": "assistant"}
                if isinstance(turn.get("content"), str) and ids[-1] in self._ends:
                    turn["content"] = turn["content"].removesuffix(self._tokenizer.decode(ids[-1:]))
                read_message(turn, "")  # which raises if the parser let a malformed one through
                return turn, None
            except (ValueError, TypeError, AttributeError, LookupError, RecursionError):
                problem = "It is not in the form that calls take." if request.tools else None
        text = self._tokenizer.decode(ids[:-1] if ids[-1] in self._ends else ids)
        return {"role": "assistant", "content": text}, problem


def _reads_calls(tokenizer: Any) -> bool:
    return any(getattr(tokenizer, name, None) for name in ("response_template", "response_schema"))


def add_call_parser(tokenizer: Any, *, replace: bool = False) -> None:
    """Give a tokenizer TRL's parser for its chat template, if TRL knows it and the tokenizer has none."""
    if replace or not _reads_calls(tokenizer):
        with needs_extra("train"):
            from trl.chat_template_utils import add_response_schema

        with suppress(ValueError):  # replies are then plain text
            add_response_schema(tokenizer)


def turn_ends(tokenizer: Any) -> list[int]:
    """Return the ids that end a model's turn.

    They are its end of text, its chat template's closing token, and those that its generation config stops
    at. Some models, such as gpt-oss, end a tool call with a token that only the last of these has.
    """
    mark = uuid.uuid4().hex
    turns = [{"role": "user", "content": "x"}, {"role": "assistant", "content": mark}]
    after = tokenizer.apply_chat_template(turns, tokenize=False).rpartition(mark)[2]
    added = {*tokenizer.get_added_vocab().values()}
    closing = [token for token in tokenizer.encode(after, add_special_tokens=False) if token in added]
    ends = {tokenizer.eos_token_id, *closing[:1], *_configured_ends(tokenizer.name_or_path)}
    return sorted(end for end in ends if end is not None)


def _configured_ends(model: str) -> list[int | None]:
    with needs_extra("train"):
        from transformers import GenerationConfig

    try:
        ends = GenerationConfig.from_pretrained(model).eos_token_id if model else None
    except (OSError, ValueError):  # a tokenizer need not come with one
        return []
    return ends if isinstance(ends, list) else [ends]


def template_text(name: str) -> str:
    """Return a chat template, from a file or by the name of one that TRL ships. Raises `GymwrightError`."""
    for file in (Path(name), files("trl") / "chat_templates" / f"{name}.jinja"):
        if file.is_file():
            try:
                return file.read_text(encoding="utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise GymwrightError(f"cannot read the chat template {name} as UTF-8: {error}") from None
    raise GymwrightError(
        f"the chat template {name!r} is neither a file nor one that TRL ships, such as qwen2_5"
    )


@contextmanager
def loading_model(name: str) -> Iterator[None]:
    """Turn a failure of transformers in the block into a `GymwrightError` that gives the remedy."""
    try:
        yield
    except Exception as error:  # each format of weights has errors of its own
        remedy = (
            "the folder needs all that save_pretrained writes, of the model and of its tokenizer"
            if Path(name).is_dir()
            else "give --model a folder that holds one, or its name on the Hub"
        )
        first_line = str(error).strip().partition("\n")[0].rstrip(":. ")
        raise GymwrightError(f"cannot load the model {name}; {remedy} ({first_line})") from error
