"""OpenAI's Responses format. Its input is a list of chat turns and items, and its output a list of items."""

import json
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from gymwright.core.messages import (
    JSONObject,
    Message,
    MessageBlocks,
    ReasoningBlock,
    TextBlock,
    ToolCallBlock,
    encodable,
    text_of,
    user_turn,
)
from gymwright.core.tools import ToolSpec
from gymwright.formats import openai_chat
from gymwright.formats.exchange import Ending, Event, RawTurn, Reply, Request, join_items
from gymwright.formats.openai_chat import read_message, read_tool, written_arguments

Item = dict[str, Any]

_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_KINDS = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("assistant", "reasoning", *_CALLS), "assistant"),
    **dict.fromkeys(_RESULTS, "tool"),
}
_ENDINGS: dict[str | None, Ending] = {
    "completed": "end",
    None: "end",
    "max_output_tokens": "length",
    "content_filter": "filtered",
}
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}

# As a client


def write_request(request: Request) -> dict[str, Any]:
    """Return a request's fields, apart from the model and how it is sampled. The server keeps nothing."""
    fields: dict[str, Any] = {"input": [i for m in request.messages for i in _write_input(m)], "store": False}
    if request.tools:
        tools = openai_chat.write_tools(request.tools)
        fields["tools"] = [{"type": "function", **tool["function"], "strict": False} for tool in tools]
    if request.schema:
        fields["text"] = {
            "format": {"type": "json_schema", "name": "reply", "strict": True, "schema": request.schema}
        }
    return fields


def read_reply(body: Mapping[str, Any]) -> Reply:
    """Read a response. Kinds of item that we do not have are left out."""
    usage, items = body.get("usage") or {}, body["output"]
    cache = usage.get("input_tokens_details") or {}
    ending = _ENDINGS.get(
        (body.get("incomplete_details") or {}).get("reason") or body.get("status"), "aborted"
    )
    if "policy" in ((body.get("error") or {}).get("code") or ""):
        ending = "filtered"
    has_refused = any(part.get("type") == "refusal" for item in items for part in item.get("content") or ())
    return Reply(
        Message(role="assistant", blocks=[block for item in items for block in _read_item(item)]),
        "refusal" if has_refused and ending == "end" else ending,
        prompt_tokens=usage.get("input_tokens"),
        completion_tokens=usage.get("output_tokens"),
        cached_tokens=cache.get("cached_tokens"),
        cache_write_tokens=cache.get("cache_write_tokens"),
    )


def _write_input(message: Message) -> Iterator[JSONObject]:
    if message.role != "assistant":
        for turn in openai_chat.write_messages([message], wire=True):
            if turn["role"] == "tool":
                yield write_result({"call_id": turn["tool_call_id"]}, turn["content"])
            else:
                content = turn["content"]
                yield {
                    **turn,
                    "content": content if isinstance(content, str) else [*map(_input_part, content)],
                }
        return
    for place, block in enumerate(message.blocks, 1):
        match block:
            # The API refuses reasoning that has nothing after it, as when a reply was cut off.
            case ReasoningBlock(signature=str(), detail=dict(kept)) if message.blocks[place:]:
                yield {"type": "reasoning", "encrypted_content": block.signature, **kept}
            case TextBlock():
                phase = {"phase": block.detail["phase"]} if "phase" in (block.detail or {}) else {}  # type: ignore[index]
                yield {"role": "assistant", "content": encodable(block.text), **phase}
            case ToolCallBlock():
                call = {"call_id": block.id, "name": block.name, "arguments": json.dumps(block.input)}
                yield {"type": "function_call", **call}


def _input_part(part: Mapping[str, Any]) -> Item:
    if "text" in part:
        return {"type": "input_text", "text": part["text"]}
    return {"type": "input_image", "image_url": part["image_url"]["url"], "detail": "auto"}


# As a server


def split_turns(body: Mapping[str, Any]) -> list[RawTurn]:
    """Return a request's messages, still unread, with its instructions first."""
    if body.get("previous_response_id") or body.get("conversation"):
        raise ValueError("no response is stored, so send the whole conversation as `input`")
    system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
    return join_items([*system, *items], _kind)


def read_turn(turn: RawTurn) -> Message:
    """Read one of the messages that `split_turns` gave. Images become placeholders."""
    role: Any = kind if (kind := _kind(turn[0])) in ("system", "assistant") else "user"
    return Message(role=role, blocks=[block for item in turn for block in _read_item(item)])


def read_tools(declared: Iterable[Mapping[str, Any]]) -> list[ToolSpec]:
    """Read the `tools` field of a request, leaving out those that OpenAI itself would run.

    A tool in a namespace is named `NAMESPACE__NAME`, and one that takes free text has the argument `input`.
    """
    return [
        read_tool(
            {
                "parameters": _FREE_TEXT if tool["type"] == "custom" else None,
                **tool,
                "type": "function",
                "name": name,
            }
        )
        for name, (_, tool) in _by_flat_name(declared).items()
    ]


def write_reply(reply: Reply, asked: Mapping[str, Any]) -> dict[str, Any]:
    """Return the response that answers the request `asked`."""
    tools, output = _by_flat_name(asked.get("tools") or ()), list[Item]()
    for block in reply.message.blocks:
        name = uuid.uuid4().hex
        if isinstance(block, ToolCallBlock):
            output.append(_write_call(block, *tools.get(block.name, (None, {}))) | {"id": f"fc_{name}"})
        elif isinstance(block, ReasoningBlock) and block.text:
            content = [{"type": "reasoning_text", "text": block.text}]
            output.append({"type": "reasoning", "id": f"rs_{name}", "summary": [], "content": content})
        elif isinstance(block, TextBlock) and block.text:
            output.append({**write_message(block.text), "id": f"msg_{name}"})
    read, written, is_cut = reply.prompt_tokens or 0, reply.completion_tokens or 0, reply.stop == "length"
    return {
        **write_response(output),
        "id": f"resp_{uuid.uuid4().hex}",
        "created_at": int(time.time()),
        "model": str(asked.get("model")),
        "status": "incomplete" if is_cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "usage": {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens or 0, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": read + written,
        },
    }


def write_events(response: Mapping[str, Any]) -> Iterator[Event]:
    """Yield a response as a stream, in which each item comes in one piece."""
    for number, (kind, fields) in enumerate(_events(response)):
        yield f"response.{kind}", {"type": f"response.{kind}", "sequence_number": number, **fields}


write_error = openai_chat.write_error


def write_failure(message: str, code: str) -> dict[str, Any]:
    """Return a failed response, which is how a stream reports an error."""
    return {**write_response([]), "status": "failed", "error": {"message": message, "code": code}}


def _events(response: Mapping[str, Any]) -> Iterator[tuple[str, Item]]:
    begun: Item = {
        **response,
        "status": "in_progress",
        "output": [],
        "usage": None,
        "incomplete_details": None,
    }
    yield "created", {"response": begun}
    for index, item in enumerate(response["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        empty = {"message": {"content": []}, "function_call": {"arguments": ""}}.get(item["type"], {})
        yield "output_item.added", {"output_index": index, "item": item | empty}
        if item["type"] == "function_call":
            yield "function_call_arguments.delta", {**place, "delta": item["arguments"]}
            yield "function_call_arguments.done", {**place, "arguments": item["arguments"]}
        elif item["type"] == "message":
            [part], place = item["content"], place | {"content_index": 0}
            yield "content_part.added", {**place, "part": {**part, "text": ""}}
            yield "output_text.delta", {**place, "delta": part["text"], "logprobs": []}
            yield "output_text.done", {**place, "text": part["text"], "logprobs": []}
            yield "content_part.done", {**place, "part": part}
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}


def _kind(item: Mapping[str, Any]) -> str | None:
    return _KINDS.get(item.get("role") or item["type"])


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _by_flat_name(declared: Iterable[Mapping[str, Any]]) -> dict[str, tuple[str | None, Mapping[str, Any]]]:
    """Return each tool that the client runs, with its namespace."""
    found = {}
    for entry in declared:
        namespace = entry["name"] if entry["type"] == "namespace" else None
        for tool in entry["tools"] if namespace else [entry]:
            if tool["type"] in ("function", "custom"):
                found[_flat_name(namespace, tool["name"])] = namespace, tool
    return found


def _write_call(call: ToolCallBlock, namespace: str | None, tool: Mapping[str, Any]) -> Item:
    item = {"call_id": call.id, "name": tool.get("name", call.name), "status": "completed"}
    item |= {"namespace": namespace} if namespace else {}
    if tool.get("type") == "custom":
        return {"type": "custom_tool_call", **item, "input": str(call.input.get("input", ""))}
    return {"type": "function_call", **item, "arguments": written_arguments(call)}


# Items


def _read_item(item: Mapping[str, Any]) -> MessageBlocks:
    kind, content = item.get("type", "message"), item.get("content")
    if kind == "reasoning":
        text = encodable("\n\n".join(part["text"] for part in content or item.get("summary") or ()))
        kept = {"id": item.get("id"), "summary": item.get("summary") or []}
        return [ReasoningBlock(text=text, signature=item.get("encrypted_content"), detail=kept)]
    if kind in _CALLS:
        arguments = item["arguments"] if kind == "function_call" else {"input": item["input"]}
        name = _flat_name(item.get("namespace"), item["name"])
        call = {"id": item["call_id"], "name": name, "arguments": arguments}
        return read_message({"role": "assistant", "tool_calls": [call]}).blocks
    if kind in _RESULTS:
        return read_message(
            {"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]}
        ).blocks
    if isinstance(content, list):
        content = [{"text": part["refusal"]} if "refusal" in part else part for part in content]
    text = text_of(read_message({"role": "user", "content": content}).blocks)
    return (
        [TextBlock(text=text, detail={"phase": item["phase"]} if item.get("phase") else None)] if text else []
    )


def read_prompt(prompt: Any) -> list[Message]:
    """Read a task's prompt: a text, or a list of chat turns and Responses items.

    Raises `ValueError` if it cannot be shown whole, since a prompt with a part missing is another task.
    """
    if isinstance(prompt, str):
        return [user_turn(prompt)]
    if not (isinstance(prompt, list) and all(isinstance(item, Mapping) for item in prompt)):
        raise ValueError(f"a prompt is a text or a list of messages, not {prompt!r:.60}")
    try:
        turns = [_as_chat_turn(item) for item in prompt if item.get("type") != "reasoning"]
        return [read_message(turn, str(number), strict=True) for number, turn in enumerate(turns)]
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"a message of the prompt is malformed: {type(error).__name__}: {error}") from None


def write_call(number: int, name: str, arguments: str) -> JSONObject:
    """Return a `function_call` item. `number` makes its ids unique in a response."""
    fields = {"call_id": f"call_{number}", "name": name, "arguments": arguments}
    return {"type": "function_call", "id": f"fc_{number}", "status": "completed", **fields}


def write_result(call: JSONObject, output: str) -> JSONObject:
    """Return the `function_call_output` item that answers a call."""
    return {"type": "function_call_output", "call_id": call["call_id"], "output": output}


def write_message(text: str) -> JSONObject:
    """Return an assistant's `message` item."""
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "id": "msg", "role": "assistant", "status": "completed", "content": content}


def write_response(output: Sequence[JSONObject]) -> JSONObject:
    """Return a response object that holds these items."""
    heading = {"id": "resp", "object": "response", "created_at": 0, "model": "gymwright"}
    return {**heading, "output": output, "parallel_tool_calls": True, "tool_choice": "auto", "tools": []}


def _as_chat_turn(item: Mapping[str, Any]) -> Mapping[str, Any]:
    role, kind = item.get("role"), item.get("type")
    if kind == "function_call":
        call = {"id": item["call_id"], "name": item["name"], "arguments": item["arguments"]}
        return {"role": "assistant", "tool_calls": [call]}
    if kind == "function_call_output":
        return {"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]}
    if role == "tool":
        return {"role": role, "tool_call_id": item["tool_call_id"], "content": item["content"]}
    if role not in ("system", "developer", "user", "assistant"):
        raise ValueError(f"a message of the prompt has the role {role!r}")
    if role != "assistant" and item.get("content") is None:
        raise ValueError(f"a {role} message of the prompt has no content")
    return item
