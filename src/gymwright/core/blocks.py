"""What prompts, tool results and conversations are made of. Field names are those of the ORS wire."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import BaseModel, model_validator

JSONValue = Mapping[str, Any] | Sequence[Any] | str | int | float | bool | None
JSONObject = Mapping[str, Any]


class TextBlock(BaseModel, extra="forbid"):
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
    text: str
    signature: str | None = None
    detail: JSONObject | None = None
    type: Literal["reasoning"] = "reasoning"


class ToolCallBlock(BaseModel, extra="forbid"):
    id: str
    name: str
    input: JSONObject
    detail: JSONObject | None = None
    type: Literal["tool_call"] = "tool_call"


class ToolResultBlock(BaseModel, extra="forbid"):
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
    """One turn of a conversation. Tool results ride in user turns."""

    role: Role
    blocks: MessageBlocks
    detail: JSONObject | None = None

    @property
    def text(self) -> str:
        return text_of(self.blocks)

    @model_validator(mode="after")
    def _blocks_suit_the_role(self) -> Self:
        for block in self.blocks:
            if (role := _ONLY_IN_ROLE.get(block.type, self.role)) != self.role:
                raise ValueError(f"a {block.type} block belongs in a {role!r} turn, not {self.role!r}")
        return self


def user_turn(content: str | Blocks) -> Message:
    return Message(role="user", blocks=[TextBlock(text=content)] if isinstance(content, str) else content)


def text_of(blocks: MessageBlocks) -> str:
    """The text blocks, one to a line."""
    return "\n".join(block.text for block in blocks if isinstance(block, TextBlock) and block.text)


def flatten(messages: Sequence[Message]) -> list[Block]:
    """A conversation as one prompt, for readers that know no roles. A lone user turn gets no heading."""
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
