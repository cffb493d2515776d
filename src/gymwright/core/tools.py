"""How tools are described, called and answered."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from gymwright.core.messages import Blocks, JSONObject, TextBlock, text_of

MAX_ARGUMENT_DEPTH = 32
MAX_ARGUMENT_VALUES = 200_000

_STRICT = json.JSONEncoder(allow_nan=False, ensure_ascii=False)

RefusalReason = Literal["not_found", "input_validation", "episode_finished"]


class ToolSpec(BaseModel, extra="forbid"):
    """A tool as the model is shown it. `input_schema` is the JSON Schema of its arguments."""

    name: str
    description: str
    input_schema: JSONObject | None = None

    @property
    def object_schema(self) -> dict[str, Any]:
        """The schema as that of an object. ORS lets a tool have none, and other APIs do not."""
        return {"type": "object", "properties": {}, **(self.input_schema or {})}


SAY = ToolSpec(
    name="say",
    description="Send a message to the user or the environment, and get the reply.",
    input_schema={"type": "object", "properties": {"message": {"type": "string"}}, "required": ["message"]},
)
"""A text turn as a tool, for a client that can only call tools. A rubric sees text turns as its calls."""


def with_say(tools: Sequence[ToolSpec]) -> list[ToolSpec]:
    """Return the tools and `SAY`, unless one of them has its name."""
    return [*tools, *[SAY] * all(tool.name != SAY.name for tool in tools)]


class TerminalToolSpec(BaseModel, extra="forbid"):
    """A tool that the model never sees. It is called at the end, with the model's final message as `arg`."""

    name: str
    arg: str | None = None
    description: str = ""


class ListToolsOutput(BaseModel, extra="forbid"):
    """The tools of an environment, and the optional features that it supports."""

    tools: list[ToolSpec]
    terminal_tool: TerminalToolSpec | None = None
    supports_score_group: bool | None = None
    message_block_types: list[str] | None = None


class ToolCall(BaseModel, extra="forbid"):
    """A call of the tool `name`, with the arguments `input`."""

    name: str
    input: JSONObject = Field(default_factory=dict)


class ToolOutput(BaseModel, extra="forbid"):
    """A tool's answer. The model sees only `blocks`."""

    blocks: Blocks
    metadata: JSONObject | None = None
    reward: float | None = None
    finished: bool = False
    is_error: bool = False

    @classmethod
    def of(cls, text: str, **fields: Any) -> Self:
        """Return an output of one text block: `ToolOutput.of("Right.", reward=1, finished=True)`."""
        return cls(blocks=[TextBlock(text=text)], **fields)

    @property
    def text(self) -> str:
        """The text blocks, one to a line."""
        return text_of(self.blocks)


class Refusal(ToolOutput):
    """The answer to a call that did not run. It is the agent's mistake, and is no step of the episode."""

    reason: RefusalReason
    is_error: bool = True


def argument_problem(arguments: object) -> str | None:
    """Return why these arguments could not be sent as JSON, or None if they could.

    Local Gyms check this too, so that an environment behaves the same when it is served.
    """
    if not isinstance(arguments, Mapping):
        return f"Arguments must be a JSON object, not {type(arguments).__name__}."
    if nests_deeper(arguments, MAX_ARGUMENT_DEPTH):
        return f"Arguments may nest at most {MAX_ARGUMENT_DEPTH} levels deep."
    try:
        encoded = _STRICT.encode(dict(arguments)).encode()
    except (TypeError, ValueError) as error:
        return f"Arguments must be valid JSON: {error}"
    if has_more_values(encoded, MAX_ARGUMENT_VALUES):
        return f"Arguments may hold at most {MAX_ARGUMENT_VALUES:,} values."
    return None


def has_more_values(encoded: bytes, limit: int) -> bool:
    """Return whether JSON in UTF-8 has more than `limit` members and elements, without parsing it.

    Parsing takes time and memory for each value, however short. An empty container counts as having one.
    """

    def count(text: bytes) -> int:
        return text.count(b",") + text.count(b"[") + text.count(b"{")

    if len(encoded) <= limit or count(encoded) <= limit:
        return False
    unescaped = encoded.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * limit:  # a member has at most two strings
        return True
    return count(b"".join(unescaped.split(b'"')[::2])) > limit


def nests_deeper(value: object, limit: int) -> bool:
    """Return whether objects and arrays nest more than `limit` deep, without recursion."""
    level: list[Any] = [value]
    for _ in range(limit + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        if not containers:
            return False
        level = [
            child for item in containers for child in (item.values() if isinstance(item, dict) else item)
        ]
    return True
