"""Messages and the blocks that they are made of. Field names are those of the ORS wire."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

JSONValue = Mapping[str, Any] | Sequence[Any] | str | int | float | bool | None
JSONObject = Mapping[str, Any]


class TextBlock(BaseModel, extra="forbid"):
    """A piece of text. `detail` carries any further data, and is not shown to the model."""

    text: str
    detail: JSONObject | None = None
    type: Literal["text"] = "text"


class ImageBlock(BaseModel, extra="forbid"):
    """An image file, with its bytes in base64."""

    data: str
    mimeType: str
    detail: JSONObject | None = None
    type: Literal["image"] = "image"


Block = TextBlock | ImageBlock
Blocks = Sequence[Block]


class ReasoningBlock(BaseModel, extra="forbid"):
    """A model's reasoning. It is stored for people to read, and never shown to a grader."""

    text: str
    signature: str | None = None
    detail: JSONObject | None = None
    type: Literal["reasoning"] = "reasoning"


class ToolCallBlock(BaseModel, extra="forbid"):
    """A call of a tool, in an assistant turn."""

    id: str
    name: str
    input: JSONObject
    detail: JSONObject | None = None
    type: Literal["tool_call"] = "tool_call"


class ToolResultBlock(BaseModel, extra="forbid"):
    """The result of the call whose id is `tool_call_id`, in a user turn."""

    tool_call_id: str
    blocks: Blocks
    is_error: bool = False
    detail: JSONObject | None = None
    type: Literal["tool_result"] = "tool_result"


MessageBlock = Block | ReasoningBlock | ToolCallBlock | ToolResultBlock
MessageBlocks = Sequence[MessageBlock]
Role = Literal["system", "user", "assistant"]

SUPPORTED_MESSAGE_BLOCK_TYPES = ["text", "image", "reasoning", "tool_call", "tool_result"]
_ONLY_IN_ROLE = {"reasoning": "assistant", "tool_call": "assistant", "tool_result": "user"}


class Message(BaseModel, extra="forbid"):
    """One turn of a conversation. Tool results are in user turns."""

    role: Role
    # By default pydantic goes on to try every kind of block, even after one has matched.
    blocks: Sequence[Annotated[MessageBlock, Field(union_mode="left_to_right")]]
    detail: JSONObject | None = None

    @property
    def text(self) -> str:
        """The text blocks, one to a line."""
        return text_of(self.blocks)

    @model_validator(mode="after")
    def _blocks_suit_the_role(self) -> Self:
        for block in self.blocks:
            if (role := _ONLY_IN_ROLE.get(block.type, self.role)) != self.role:
                raise ValueError(f"a {block.type} block belongs in a {role!r} turn, not {self.role!r}")
        return self


def user_turn(content: str | Blocks) -> Message:
    """Return a user message with this text or these blocks."""
    return Message(role="user", blocks=[TextBlock(text=content)] if isinstance(content, str) else content)


def text_of(blocks: MessageBlocks) -> str:
    """Return the text blocks, one to a line."""
    return "\n".join(block.text for block in blocks if isinstance(block, TextBlock) and block.text)


def encodable(text: str) -> str:
    """Replace lone surrogates, which JSON can carry but tokenizers, SQLite and Arrow refuse."""
    return text.encode(errors="replace").decode()


def without_middle(text: str, limit: int) -> str:
    """Return a text with `limit` characters at most of its start and its end, and a line for the gap."""
    if len(text) <= limit:
        return text
    start, end = text[: limit // 2], text[limit // 2 - limit :]
    return f"{start}\n[{len(text) - limit:,} characters left out]\n{end}"


def flatten(messages: Sequence[Message]) -> list[Block]:
    """Return a conversation as one prompt, with `[role]` headings unless it is a single user turn."""
    headed = [message.role for message in messages] != ["user"]
    blocks: list[Block] = []
    for message in messages:
        if headed:
            blocks.append(TextBlock(text=f"[{message.role}]", detail={"role": message.role}))
        for block in message.blocks:
            blocks += _plain(block)
    return blocks


def _plain(block: MessageBlock) -> Blocks:
    match block:
        case ReasoningBlock():
            return [TextBlock(text=f"<think>{block.text}</think>")]
        case ToolCallBlock():
            return [TextBlock(text=f"[tool_call {block.name}] {json.dumps(dict(block.input))}")]
        case ToolResultBlock():
            heading = "[tool_result (error)]" if block.is_error else "[tool_result]"
            return [TextBlock(text=heading), *block.blocks]
        case _:
            return [block]


_REASONING_TAGS = "think|thinking|thought|reasoning|scratchpad|seed:think"
_UNQUOTED = r"""(?<!['"`])"""  # a reply may well mention a tag
_REASONING_MARK = re.compile(
    rf"{_UNQUOTED}(?P<opens><(?:{_REASONING_TAGS})>|\[THINK\]|◁think▷|<\|begin_of_thought\|>|<\|channel\|>analysis)"
    rf"""|{_UNQUOTED}</(?:{_REASONING_TAGS})>|</(?:{_REASONING_TAGS})>(?!['"`])"""
    r"|\[/THINK\]|◁/think▷|<\|end_of_thought\|>|<\|channel\|>final<\|message\|>",
    re.IGNORECASE,
)


def strip_reasoning(text: str) -> str:
    """Return the text outside reasoning tags such as `<think>`.

    The prompt may have opened the reasoning, and a length limit may have cut it off. Graders never see
    reasoning, because a model that is paid for it learns to write it for the judge.
    """
    pieces = _pieces(text)
    return "".join(piece for kind, piece in pieces if kind == "said").strip() if len(pieces) > 1 else text


def empty_reasoning(text: str) -> str:
    """Return the text with its reasoning tags in place and a space inside, for a grader that checks its form.

    A line break just inside a tag stays too, since some forms require it.
    """

    def blank(thought: str) -> str:
        return thought and "\n" * thought.startswith("\n") + " " + "\n" * thought.endswith("\n")

    return "".join(blank(piece) if kind == "thought" else piece for kind, piece in _pieces(text))


def has_reasoning_tags(text: str) -> bool:
    """Return whether a text names a reasoning tag, even in quotes, as a prompt that asks for one does."""
    return bool(_REASONING_MARK.search(re.sub("['\"`]", "", text)))


def split_reasoning(text: str) -> list[tuple[bool, str]]:
    """Return a text's pieces without their tags, each with whether `strip_reasoning` removes it."""
    pieces = _pieces(text)
    dropped = text[: len(text) - sum(len(piece) for _, piece in pieces)]
    split: list[tuple[bool, str]] = []
    for kind, piece in [("thought", dropped), *pieces]:
        if kind != "tag" and split and split[-1][0] == (kind == "thought"):
            split[-1] = split[-1][0], split[-1][1] + piece
        elif kind != "tag" and piece:
            split.append((kind == "thought", piece))
    return split


def _pieces(text: str) -> list[tuple[Literal["said", "thought", "tag"], str]]:
    pieces: list[tuple[Literal["said", "thought", "tag"], str]] = []
    position, thinking = 0, False
    for mark in _REASONING_MARK.finditer(text):
        if not (
            thinking or mark["opens"]
        ):  # it closes what the prompt opened, so all before it was reasoning
            pieces.clear()
        is_said = mark["opens"] and not thinking
        pieces += [("said" if is_said else "thought", text[position : mark.start()]), ("tag", mark[0])]
        position, thinking = mark.end(), bool(mark["opens"])
    return [*pieces, ("thought" if thinking else "said", text[position:])]


def without_reasoning(message: Message) -> Message:
    """Return a message without its reasoning. An assistant's always keeps at least one block."""
    if message.role != "assistant":
        return message
    blocks: list[MessageBlock] = [
        block.model_copy(update={"text": strip_reasoning(block.text)})
        if isinstance(block, TextBlock)
        else block
        for block in message.blocks
        if not isinstance(block, ReasoningBlock)
    ]
    # The message's `detail` is dropped too, since a provider's own fields may repeat the reasoning.
    return Message(role=message.role, blocks=blocks or [TextBlock(text="")])
