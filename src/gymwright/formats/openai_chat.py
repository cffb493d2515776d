"""OpenAI's chat format, which chat templates, TRL's completions and training sets also use.

Reading is lenient by default, because a model wrote the text and its mistakes must be graded. `strict`
reading is for a task's prompt, where a part that is dropped would make it another task.
"""

import json
import re
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gymwright.core.messages import (
    Block,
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
from gymwright.core.tools import ToolSpec, argument_problem
from gymwright.formats.exchange import Ending, Event, RawTurn, Reply, Request, Tokens, join_items

Turn = dict[str, Any]

MALFORMED = "malformed"
"""The key in a call's `detail` that holds its arguments as they were written, if they could not be read."""

_DATA_URL = re.compile(r"data:(?P<type>[^;,]+);base64,(?P<data>.*)", re.DOTALL)
_ENDINGS: dict[str | None, Ending] = {
    "length": "length",
    "content_filter": "filtered",
    "abort": "aborted",
    "error": "aborted",
    "server_interrupted": "aborted",
}

# As a client


def write_request(request: Request) -> dict[str, Any]:
    """Return a request's fields, apart from the model and how it is sampled."""
    fields: dict[str, Any] = {"messages": write_messages(request.messages, wire=True)}
    if request.tools:
        fields["tools"] = write_tools(request.tools)
    if request.schema:
        form = {"name": "reply", "strict": True, "schema": request.schema}
        fields["response_format"] = {"type": "json_schema", "json_schema": form}
    return fields


def read_reply(body: Mapping[str, Any], label: str = "") -> Reply:
    """Read a chat completion. `label` goes into the ids that are made up for calls that have none."""
    choice, usage = body["choices"][0], body.get("usage") or {}
    refusal, cache = choice["message"].get("refusal"), usage.get("prompt_tokens_details") or {}
    turn = {**choice["message"], "role": "assistant", **({"content": refusal} if refusal else {})}
    return Reply(
        read_message(turn, label),
        _ENDINGS.get(choice.get("finish_reason"), "refusal" if refusal else "end"),
        _read_tokens(body, choice),
        usage.get("prompt_tokens"),
        usage.get("completion_tokens"),
        cached_tokens=cache.get("cached_tokens"),
        cache_write_tokens=cache.get("cache_write_tokens"),
    )


def _read_tokens(body: Mapping[str, Any], choice: Mapping[str, Any]) -> Tokens | None:
    """Read the ids of vLLM, of SGLang, or of llama.cpp, which gives only the sampled ones."""
    entries = (choice.get("logprobs") or {}).get("content") or []
    sampled = choice.get("token_ids") or choice.get("response_token_ids") or [e.get("id") for e in entries]
    if not sampled or None in sampled:
        return None
    logprobs = [entry.get("logprob") for entry in entries]
    prompt = body.get("prompt_token_ids") or choice.get("prompt_token_ids")
    has_all = len(logprobs) == len(sampled) and None not in logprobs
    return Tokens(prompt, sampled, logprobs if has_all else None)


# As a server


def split_turns(body: Mapping[str, Any]) -> list[RawTurn]:
    """Return a request's messages, still unread. The results of one turn's calls are one message."""
    if body.get("n") not in (None, 1):
        raise ValueError("n must be 1")
    kinds = {"tool": "tool", "system": "system", "developer": "system"}
    return join_items(body["messages"], lambda turn: kinds.get(turn["role"]))


def read_turn(turn: RawTurn) -> Message:
    """Read one of the messages that `split_turns` gave."""
    messages = [read_message(item) for item in turn]
    return Message(role=messages[0].role, blocks=[block for each in messages for block in each.blocks])


def read_tools(declared: Iterable[Mapping[str, Any]]) -> list[ToolSpec]:
    """Read the `tools` field of a request."""
    return list(map(read_tool, declared))


def write_reply(reply: Reply, asked: Mapping[str, Any]) -> dict[str, Any]:
    """Return the chat completion that answers the request `asked`."""
    [turn] = write_messages([reply.message], wire=True)
    for call, block in zip(turn.get("tool_calls", ()), reply.calls, strict=True):
        call["function"]["arguments"] = written_arguments(block)
    ending = "tool_calls" if reply.calls else "length" if reply.stop == "length" else "stop"
    read, written = reply.prompt_tokens or 0, reply.completion_tokens or 0
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": str(asked.get("model")),
        "choices": [{"index": 0, "message": turn, "finish_reason": ending}],
        "usage": {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": reply.cached_tokens or 0},
        },
    }


def write_events(completion: Mapping[str, Any]) -> Iterator[Event]:
    """Yield a chat completion as a stream of one chunk."""
    [choice] = completion["choices"]
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [{"index": n, **call} for n, call in enumerate(delta["tool_calls"])]
    chunk = {"index": 0, "delta": delta, "finish_reason": choice["finish_reason"]}
    yield None, {**completion, "object": "chat.completion.chunk", "choices": [chunk]}
    yield None, "[DONE]"


def write_error(message: str, code: str | None = None) -> dict[str, Any]:
    """Return the body of an error."""
    return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}


# Tools and messages


def written_arguments(call: ToolCallBlock) -> str:
    """Return a call's arguments as JSON, or as the model wrote them if they could not be read."""
    return str((call.detail or {}).get(MALFORMED) or json.dumps(call.input, ensure_ascii=False))


def write_tools(tools: Iterable[ToolSpec]) -> list[Turn]:
    """Return the `tools` field of a request."""
    functions = [{"name": t.name, "description": t.description, "parameters": t.object_schema} for t in tools]
    return [{"type": "function", "function": function} for function in functions]


def read_tool(declared: Any) -> ToolSpec:
    """Read a function tool, nested as in chat completions or flat as in Responses.

    Raises `ValueError` for any other kind of tool, and for one with no name.
    """
    if not (isinstance(declared, Mapping) and declared.get("type", "function") == "function"):
        raise ValueError(f"it has a tool that is not a function: {declared!r:.60}")
    function = declared.get("function", declared)
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise ValueError("it has a tool with no name")
    description = function.get("description") or ""
    return ToolSpec(name=function["name"], description=description, input_schema=function.get("parameters"))


def write_messages(messages: Iterable[Message], *, wire: bool) -> list[Turn]:
    """Return messages as chat turns.

    For an API (`wire`), arguments are JSON text and images are included. For a chat template, arguments
    are objects, images are placeholders, and each result has its tool's name.
    """
    turns: list[Turn] = []
    names: dict[str, str] = {}
    for message in messages:
        results = [block for block in message.blocks if isinstance(block, ToolResultBlock)]
        for result in results:
            named = {} if wire else {"name": names.get(result.tool_call_id, "")}
            content = _write_content(result.blocks, images=False)
            turns.append({"role": "tool", "tool_call_id": result.tool_call_id, **named, "content": content})
        # A tool's turn can hold no image, so images follow in a user turn.
        images = [b for result in results for b in result.blocks if wire and isinstance(b, ImageBlock)]
        turn: Turn = {
            "role": message.role,
            "content": _write_content([*images, *message.blocks], images=wire),
        }
        for block in message.blocks:
            if isinstance(block, ReasoningBlock):
                turn["reasoning_content"] = turn.get("reasoning_content", "") + block.text
            elif isinstance(block, ToolCallBlock):
                names[block.id] = block.name
                arguments = json.dumps(block.input) if wire else dict(block.input)
                function = {"name": block.name, "arguments": arguments}
                call = {"id": block.id, "type": "function", "function": function}
                turn.setdefault("tool_calls", []).append(call)
        if turn["content"] or not results:
            turns.append(turn)
    return turns


def read_messages(turns: Iterable[Mapping[str, Any]]) -> list[Message]:
    """Read a conversation. The tool results that follow one turn become one message.

    A result with no `tool_call_id`, as TRL writes them, answers the first open call of its tool.
    """
    messages: list[Message] = []
    open_calls: list[ToolCallBlock] = []
    for number, turn in enumerate(turns):
        if turn["role"] != "tool":
            messages.append(read_message(turn, str(number)))
            open_calls = [block for block in messages[-1].blocks if isinstance(block, ToolCallBlock)]
            continue
        call = next((call for call in open_calls if call.name == turn.get("name")), None)
        if call:
            open_calls.remove(call)
        results = read_message(
            {**turn, "tool_call_id": turn.get("tool_call_id") or (call and call.id)}
        ).blocks
        joins = messages and any(isinstance(block, ToolResultBlock) for block in messages[-1].blocks)
        messages.append(Message(role="user", blocks=[*(messages.pop().blocks if joins else ()), *results]))
    return messages


def read_message(turn: Mapping[str, Any], label: str = "", *, strict: bool = False) -> Message:
    """Read one turn. `label` goes into the ids that are made up for calls that have none.

    Images become placeholders, and a call with unreadable arguments is marked `MALFORMED`. With `strict`,
    images are kept, reasoning is left out, and whatever cannot be kept whole raises `ValueError`.
    """
    content = read_content(turn.get("content")) if strict else _read_text(turn.get("content"))
    if turn["role"] == "tool":
        result = ToolResultBlock(tool_call_id=turn.get("tool_call_id") or "", blocks=content)
        return Message(role="user", blocks=[result])
    thought = (
        None if strict else turn.get("reasoning_content") or turn.get("reasoning") or turn.get("thinking")
    )
    blocks: list[MessageBlock] = [ReasoningBlock(text=encodable(thought))] if isinstance(thought, str) else []
    calls = [_read_call(call, f"call_{label}_{n}") for n, call in enumerate(turn.get("tool_calls") or ())]
    if strict and any(call.detail for call in calls):
        raise ValueError("the arguments of a tool call in the prompt are not a JSON object")
    role: Any = "system" if turn["role"] == "developer" else turn["role"]
    return Message(role=role, blocks=[*blocks, *content, *calls])


def read_content(content: Any) -> list[Block]:
    """Read a text, or a list of parts as chat completions, Responses or MCP write them.

    Raises `ValueError` for a part that is neither text nor an image in base64.
    """
    parts = content if isinstance(content, list) else [] if content is None else [content]
    return [_read_part(part) for part in parts]


def as_text(value: Any) -> str:
    """Return a string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _read_part(part: Any) -> Block:
    if not isinstance(part, Mapping):
        return TextBlock(text=as_text(part))
    if isinstance(text := part.get("text"), str):
        return TextBlock(text=text)
    if part.get("type") == "image" and part.get("data"):
        return ImageBlock(data=part["data"], mimeType=part.get("mimeType") or part["mime_type"])
    url = part.get("image_url")
    if image := _DATA_URL.fullmatch(str(url["url"] if isinstance(url, Mapping) else url)):
        return ImageBlock(data=image["data"], mimeType=image["type"])
    what = "an image by its address" if url else f"a part of type {part.get('type')!r}"
    raise ValueError(f"it holds {what}; only text and images in base64 can be shown")


def _read_text(content: Any) -> list[Block]:
    parts = [{"text": content}] if isinstance(content, str) else content or ()
    return [TextBlock(text=encodable(text)) for part in parts if (text := part.get("text", "(image)"))]


def _read_call(call: Mapping[str, Any], spare_id: str) -> ToolCallBlock:
    function = call.get("function") or call
    arguments = written = function.get("arguments")
    if arguments is None or isinstance(arguments, str):
        try:
            arguments = json.loads(arguments) if arguments and arguments.strip() else {}
        except (ValueError, RecursionError):
            arguments = None
    block = ToolCallBlock(id=call.get("id") or spare_id, name=encodable(str(function.get("name"))), input={})
    if argument_problem(arguments):
        return block.model_copy(update={"detail": {MALFORMED: encodable(str(written))[:10_000]}})
    return block.model_copy(update={"input": arguments})


def _write_content(blocks: MessageBlocks, *, images: bool) -> str | list[Turn]:
    parts: list[Turn] = []
    for block in blocks:
        if isinstance(block, TextBlock):
            parts.append({"type": "text", "text": encodable(block.text)})
        elif isinstance(block, ImageBlock):
            image = {"type": "image_url", "image_url": {"url": f"data:{block.mimeType};base64,{block.data}"}}
            parts.append(image if images else {"type": "text", "text": "(image)"})
    return parts if any("text" not in part for part in parts) else "\n".join(part["text"] for part in parts)
