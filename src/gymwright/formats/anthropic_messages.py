"""Anthropic's Messages format."""

import json
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gymwright.core.messages import (
    ImageBlock,
    Message,
    MessageBlock,
    MessageBlocks,
    ReasoningBlock,
    TextBlock,
    ToolCallBlock,
    ToolResultBlock,
    encodable,
)
from gymwright.core.tools import ToolSpec
from gymwright.formats.exchange import Ending, Event, RawTurn, Reply, Request, join_items
from gymwright.formats.openai_chat import MALFORMED, read_message

_ENDINGS: dict[str | None, Ending] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "filtered",
    "server_timeout": "aborted",
}
_CACHED = {"cache_control": {"type": "ephemeral"}}
_NO_SIGNATURE = "unsigned"  # clients drop a thinking block whose signature is empty

# As a client


def write_request(request: Request) -> dict[str, Any]:
    """Return a request's fields, apart from the model and how it is sampled.

    A conversation that is likely to go on is marked for the cache. A single question is not, since writing
    to the cache costs more than reading the prompt does.
    """
    own = [message for message in request.messages if message.role != "system"]
    turns: list[Any] = [{"role": each.role, "content": _write_content(each.blocks)} for each in own]
    fields: dict[str, Any] = {"messages": turns}
    if own and own[-1].role == "user" and (request.tools or request.turn):
        turns[-1]["content"][-1] |= _CACHED
    if system := "\n\n".join(message.text for message in request.messages if message.role == "system"):
        fields["system"] = system
    if request.tools:
        fields["tools"] = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.object_schema}
            for tool in request.tools
        ]
    if request.schema:
        fields["output_config"] = {"format": {"type": "json_schema", "schema": request.schema}}
    return fields


def read_reply(body: Mapping[str, Any]) -> Reply:
    """Read a reply. Kinds of block that we do not have are left out."""
    usage, ending = body.get("usage") or {}, body.get("stop_reason")
    fresh, cached, written = (
        usage.get(f"{kind}input_tokens") for kind in ("", "cache_read_", "cache_creation_")
    )
    reply = Reply(
        read_turn([{"role": "assistant", "content": body["content"]}]),
        _ENDINGS.get(ending, "end"),
        prompt_tokens=sum(filter(None, [fresh, cached, written])) or None,
        completion_tokens=usage.get("output_tokens"),
        cached_tokens=cached,
        cache_write_tokens=written,
    )
    if ending == "schema_enforcement_failed":
        return reply.without_calls("Its arguments do not match the tool's schema.")
    return reply


# As a server


def split_turns(body: Mapping[str, Any]) -> list[RawTurn]:
    """Return a request's messages, still unread, with its system prompt first."""
    system = [{"role": "system", "content": body["system"]}] if body.get("system") else []
    return join_items([*system, *body["messages"]], lambda turn: "system" * (turn["role"] == "system"))


def read_turn(turn: RawTurn) -> Message:
    """Read one of the messages that `split_turns` gave. Images become placeholders."""
    return Message(role=turn[0]["role"], blocks=[b for item in turn for b in _read_content(item["content"])])


def read_tools(declared: Iterable[Mapping[str, Any]]) -> list[ToolSpec]:
    """Read the `tools` field of a request. Anthropic's own tools have no schema, and are left out."""
    return [
        ToolSpec(name=tool["name"], description=tool.get("description") or "", input_schema=schema)
        for tool in declared
        if (schema := tool.get("input_schema")) is not None
    ]


def write_reply(reply: Reply, asked: Mapping[str, Any]) -> dict[str, Any]:
    """Return the message that answers the request `asked`."""
    cached, ending = reply.cached_tokens or 0, "max_tokens" if reply.stop == "length" else "end_turn"
    return {
        "id": f"msg_{uuid.uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": str(asked.get("model")),
        "content": list(filter(None, (_write_block(_as_served(block)) for block in reply.message.blocks))),
        "stop_reason": "tool_use" if reply.calls else ending,
        "stop_sequence": None,
        "usage": {
            "input_tokens": (reply.prompt_tokens or 0) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": reply.completion_tokens or 0,
        },
    }


def write_events(message: Mapping[str, Any]) -> Iterator[Event]:
    """Yield a message as a stream, in which each block comes in one piece."""
    for event in _events(message):
        yield event["type"], event


def write_error(message: str, code: str | None = None) -> dict[str, Any]:
    """Return the body of an error. Its format has no place for `code`."""
    return {"type": "error", "error": {"type": "invalid_request_error", "message": message}}


def _as_served(block: MessageBlock) -> MessageBlock:
    match block:
        case ReasoningBlock():
            return ReasoningBlock(text=block.text, signature=_NO_SIGNATURE if block.text else None)
        case ToolCallBlock(detail=dict(detail)) if MALFORMED in detail:
            return block.model_copy(update={"input": detail})  # a tool might accept an empty input
    return block


def _events(message: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    usage = message["usage"]
    unwritten: dict[str, Any] = {"content": [], "stop_reason": None, "usage": {**usage, "output_tokens": 0}}
    yield {"type": "message_start", "message": {**message, **unwritten}}
    for index, block in enumerate(message["content"]):
        if block["type"] == "tool_use":
            empty: dict[str, Any] = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        else:
            empty = {name: "" for name in block if name != "type"}
            deltas = [{"type": f"{name}_delta", name: block[name]} for name in empty]
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    ending = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": ending, "usage": usage}
    yield {"type": "message_stop"}


# Blocks


def _write_content(blocks: MessageBlocks) -> list[dict[str, Any]]:
    # The API refuses blank text, and a turn with nothing in it.
    return list(filter(None, map(_write_block, blocks))) or [{"type": "text", "text": "(nothing)"}]


def _write_block(block: MessageBlock) -> dict[str, Any] | None:
    match block:
        case TextBlock() if block.text.strip():
            return {"type": "text", "text": encodable(block.text)}
        case ImageBlock():
            source = {"type": "base64", "media_type": block.mimeType, "data": block.data}
            return {"type": "image", "source": source}
        case ReasoningBlock(detail={"redacted": data}):
            return {"type": "redacted_thinking", "data": data}
        case ReasoningBlock(signature=str()):
            return {"type": "thinking", "thinking": block.text, "signature": block.signature}
        case ToolCallBlock():
            call = {"id": block.id, "name": block.name, "input": dict(block.input)}
            return {"type": "tool_use", **call}
        case ToolResultBlock():
            result = {"content": _write_content(block.blocks), "is_error": block.is_error}
            return {"type": "tool_result", "tool_use_id": block.tool_call_id, **result}
    return None


def _read_content(content: Any) -> list[Any]:
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content or ()
    return [block for part in parts for block in _read_block(part)]


def _read_block(block: Mapping[str, Any]) -> MessageBlocks:
    match block["type"]:
        case "text" | "image":
            return read_message({"role": "user", "content": [block]}).blocks
        case "tool_result":
            blocks, is_error = _read_content(block.get("content")), bool(block.get("is_error"))
            return [ToolResultBlock(tool_call_id=block["tool_use_id"], blocks=blocks, is_error=is_error)]
        case "thinking":
            return [ReasoningBlock(text=encodable(block["thinking"]), signature=block.get("signature"))]
        case "redacted_thinking":
            return [ReasoningBlock(text="", detail={"redacted": block["data"]})]
        case "tool_use":
            call = {**block, "arguments": block["input"]}
            return read_message({"role": "assistant", "tool_calls": [call]}).blocks
    return []
