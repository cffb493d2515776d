"""The gateway, as the official SDKs see it. They check every field of every reply and event."""

import asyncio

import aiohttp
import anthropic
import openai
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared._httpx_utils import create_mcp_http_client

from gymwright import Message, ReasoningBlock, TextBlock, ToolCallBlock
from gymwright.models import ContextFull, Reply, Scripted
from tests.harness.test_loop import Desk
from tests.support.gateway import open_gateway

SCHEMA = {"type": "object", "properties": {"at": {"type": "string"}}}
CALLS = [ToolCallBlock(id=f"c{n}", name="look", input={"at": at}) for n, at in enumerate(["é", "b"])]
TURN = Message(role="assistant", blocks=[ReasoningBlock(text="Hm."), TextBlock(text="Looking."), *CALLS])
DONE = Message(role="assistant", blocks=[TextBlock(text="Done.")])
STRICT = {"_strict_response_validation": True, "max_retries": 0}


async def chat(gateway, stream, history):
    client = openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key=gateway.key, **STRICT)
    history = history or [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Go."}]
    tool = {"type": "function", "function": {"name": "look", "parameters": SCHEMA, "strict": True}}
    fields = {"model": "m", "messages": history, "tools": [tool]}
    if stream:
        async with client.chat.completions.stream(**fields) as events:
            reply = await events.get_final_completion()
    else:
        reply = await client.chat.completions.create(**fields)
    turn, usage = reply.choices[0].message, reply.usage
    calls = [(call.id, call.function.arguments) for call in turn.tool_calls or ()]
    results = [{"role": "tool", "tool_call_id": name, "content": "ok"} for name, _ in calls]
    counts = usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens
    return turn.content, len(calls), counts, [*history, turn.to_dict(), *results]


async def responses(gateway, stream, history):
    client = openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key=gateway.key, **STRICT)
    history = history or [{"role": "user", "content": [{"type": "input_text", "text": "Go."}]}]
    tools = [{"type": "function", "name": "look", "parameters": SCHEMA}, {"type": "web_search"}]
    fields = {"model": "m", "instructions": "Be brief.", "input": history, "tools": tools}
    if stream:
        async with client.responses.stream(**fields) as events:
            *_, last = [event async for event in events]
        reply = last.response
    else:
        reply = await client.responses.create(**fields)
    calls, usage = [item for item in reply.output if item.type == "function_call"], reply.usage
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "ok"} for call in calls]
    counts = usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens
    return (
        reply.output_text,
        len(calls),
        counts,
        [*history, *(item.to_dict() for item in reply.output), *results],
    )


async def messages(gateway, stream, history):
    client = anthropic.AsyncAnthropic(base_url=gateway.url, api_key=gateway.key, **STRICT)
    history = history or [{"role": "user", "content": "Go."}]
    tools = [{"name": "look", "input_schema": SCHEMA}, {"type": "web_search_20250305", "name": "web_search"}]
    fields = {"model": "m", "max_tokens": 99, "system": "Be brief.", "messages": history, "tools": tools}
    if stream:
        async with client.beta.messages.stream(**fields) as events:
            reply = await events.get_final_message()
    else:
        reply = await client.messages.create(**fields)
    calls, usage = [block for block in reply.content if block.type == "tool_use"], reply.usage
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "ok"} for call in calls]
    counts = (
        usage.input_tokens + usage.cache_read_input_tokens,
        usage.cache_read_input_tokens,
        usage.output_tokens,
    )
    turns = [
        {"role": "assistant", "content": reply.to_dict()["content"]},
        {"role": "user", "content": results},
    ]
    return "".join(b.text for b in reply.content if b.type == "text"), len(calls), counts, history + turns


every_api = pytest.mark.parametrize("ask", [chat, responses, messages])


@every_api
@pytest.mark.parametrize("stream", [False, True])
async def test_each_api_carries_a_conversation(ask, stream):
    requests = []

    def script(request):
        requests.append(request)
        return Reply(DONE if request.turn else TURN, prompt_tokens=9, completion_tokens=2, cached_tokens=4)

    async with open_gateway(Scripted(script)) as gateway:
        *first, history = await ask(gateway, stream, [])
        *second, _ = await ask(gateway, stream, history)
    assert (first, second) == (["Looking.", 2, (9, 4, 2)], ["Done.", 0, (9, 4, 2)])
    system, prompt, turn, results = requests[1].messages
    assert (system.role, system.text, prompt.text, turn) == ("system", "Be brief.", "Go.", TURN)
    assert [(block.tool_call_id, block.blocks[0].text) for block in results.blocks] == [
        ("c0", "ok"),
        ("c1", "ok"),
    ]
    assert [(tool.name, tool.input_schema) for tool in requests[1].tools] == [("look", SCHEMA)]
    assert (gateway.rollout.contexts, gateway.rollout.rewritten) == ([[0, 1, 2, 3, 4]], [])


@every_api
async def test_a_call_that_was_cut_off_does_not_reach_the_agent(ask):
    async with open_gateway(Scripted([Reply(TURN, "length")] * 2)) as gateway:
        for stream in (False, True)[: 1 if ask is chat else 2]:  # that SDK's stream raises for any such reply
            assert (await ask(gateway, stream, []))[:2] == ("Looking.", 0)


@every_api
async def test_errors_are_each_apis_own(ask):
    def full(request):
        if request.turn:
            raise ContextFull("full")
        return "Done."

    async with open_gateway(Scripted(full)) as gateway:
        await ask(gateway, False, [])
        with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="prompt is too long"):
            await ask(gateway, False, [])
        gateway.key = "another"
        with pytest.raises((openai.AuthenticationError, anthropic.AuthenticationError)):
            await ask(gateway, False, [])


async def test_codexs_tools_in_a_namespace_and_with_free_text():
    tools = [
        {
            "type": "namespace",
            "name": "team",
            "description": "",
            "tools": [{"type": "function", "name": "ask"}],
        },
        {"type": "custom", "name": "patch"},
    ]
    calls = [
        ToolCallBlock(id="a", name="team__ask", input={}),
        ToolCallBlock(id="b", name="patch", input={"input": "+x"}),
    ]
    async with open_gateway(Scripted([Reply(Message(role="assistant", blocks=calls))])) as gateway:
        client = openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key=gateway.key, **STRICT)
        ask, patch = (await client.responses.create(model="m", input="Go.", tools=tools)).output
        await client.responses.create(
            model="m", input=[{"role": "user", "content": "Go."}, ask, patch], tools=tools
        )
    assert (ask.namespace, ask.name, patch.type, patch.input) == ("team", "ask", "custom_tool_call", "+x")
    assert [tool.name for tool in gateway.rollout.tools] == [
        "team__ask",
        "patch",
    ] and not gateway.rollout.rewritten


@pytest.mark.parametrize(
    ("path", "body", "said"),
    [
        ("chat/completions", b"{", "JSONDecodeError"),
        ("chat/completions", b"[" * 100_000, "RecursionError"),
        ("chat/completions", b'{"messages": []}', "needs a message"),
        ("chat/completions", b'{"messages": [{"role": "user", "content": "x"}], "n": 2}', "n must be 1"),
        ("messages", b'{"messages": [{"role": "king", "content": "x"}]}', "role"),
        ("responses", b'{"input": "x", "previous_response_id": "r"}', "send the whole conversation"),
    ],
    ids=range(6),
)
async def test_a_bad_request_is_named_and_ends_nothing(path, body, said):
    async with (
        open_gateway(Scripted(["Done."])) as gateway,
        aiohttp.ClientSession(headers=gateway.headers) as http,
    ):
        answer = await http.post(f"{gateway.url}/v1/{path}", data=body)
        assert answer.status == 400 and said in await answer.text()
        assert (await chat(gateway, False, []))[0] == "Done." and len(gateway.rollout.messages) == 3


async def test_the_final_message_is_the_reply_that_the_agent_printed():
    async with open_gateway(Scripted(["The\nanswer.", "A child's words."])) as gateway:
        for _ in range(2):
            await chat(gateway, False, [])
        assert gateway.itself.final_message("tokens used\nThe answer.\n") == "The\nanswer."
        assert gateway.itself.final_message("") == "A child's words."


async def test_requests_at_once_share_the_budget():
    async with open_gateway(Scripted(lambda _: "Done."), max_turns=3) as gateway:
        answers = await asyncio.gather(*(chat(gateway, False, []) for _ in range(6)), return_exceptions=True)
        assert sum(isinstance(each, openai.PermissionDeniedError) for each in answers) == 3
        assert gateway.itself.over.result() == "turns"


async def test_the_official_mcp_client_uses_the_tasks_tools():
    async with open_gateway(Scripted([]), Desk) as gateway, create_mcp_http_client(gateway.headers) as http:
        async with Client(streamable_http_client(f"{gateway.url}/mcp", http_client=http)) as client:
            assert {tool.name for tool in (await client.list_tools()).tools} == {
                "say",
                "meet",
                "look",
                "crash",
            }
            assert (await client.call_tool("say", {"text": "hi", "times": 2})).content[0].text == "hihi"
            assert (await client.call_tool("look")).content[0].type == "image"
            assert (await client.call_tool("say", {})).is_error
            assert "the answer" not in str(await client.call_tool("crash"))
        assert gateway.rollout.reward is None and gateway.itself.over.done()
