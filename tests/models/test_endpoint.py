"""Model clients, against a server that behaves as each service's source or SDK says that it does."""

import json
import re

import pytest
from anthropic.types import MessageCreateParams
from openai.types.responses import Response, ResponseInputParam
from pydantic import TypeAdapter

from gymwright import Environment, ToolOutput, ToolSpec, tool
from gymwright.core.errors import DeclarationError
from gymwright.formats.portable import portable_schema
from gymwright.models import Endpoint
from tests.harness.test_loop import play
from tests.support import commands
from tests.support.sampling import completion

SAY = [("say", '{"text": "hi"}')]
USE_RESPONSES = (
    "Function tools are not supported for m in /v1/chat/completions. Please use /v1/responses instead."
)


class Quiz(Environment):
    @classmethod
    def list_tasks(cls, split):
        return [{}]

    def get_prompt(self):
        return "Answer 7."

    @tool
    def answer(self, value: int = 0) -> ToolOutput:
        return ToolOutput.of("", reward=value == 7, finished=True)


def message(*content, stop="tool_use", **usage):
    return json.dumps({"content": content, "stop_reason": stop, "usage": usage}).encode()


def use(name, **arguments):
    return {"type": "tool_use", "id": "t", "name": name, "input": arguments}


def response(*output, **more):
    usage = {
        "input_tokens": 10,
        "output_tokens": 3,
        "total_tokens": 13,
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    usage["input_tokens_details"] = {"cached_tokens": 4, "cache_write_tokens": 0}
    heading = {"id": "r", "object": "response", "created_at": 0, "model": "m", "status": "completed"}
    body = heading | {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "usage": usage}
    Response.model_validate(body := body | {"output": output, **more})
    return json.dumps(body).encode()


def function_call(name, arguments):
    return {"type": "function_call", "call_id": "c", "name": name, "arguments": arguments}


def model(judge, api="openai", **fields):
    return Endpoint("m", judge.url + "/v1" * (api != "anthropic"), api, retries=1, **fields)


def check(kind, value):
    """Validate a request against an SDK's own type, whose lists are lazy."""
    adapter = TypeAdapter(kind)
    adapter.dump_json(adapter.validate_python(value), warnings=False)


async def test_a_model_that_refuses_tools_on_chat_completions_is_asked_through_responses(judge):
    thought = {"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": "sealed"}
    part = {"type": "output_text", "text": "done", "annotations": []}
    text = {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": [part]}
    turns = [response(thought, text | {"phase": "commentary"}, function_call(*SAY[0])), response(text)]
    judge.otherwise = lambda request: (400, USE_RESPONSES) if "messages" in request else turns.pop(0)
    rollout = await play(model(judge, extra={"reasoning_effort": "low"}))
    assert (rollout.reward, rollout.prompt_tokens, rollout.cached_tokens, len(judge.requests)) == (
        1,
        20,
        8,
        3,
    )
    sent = judge.requests[-1]
    check(ResponseInputParam, sent["input"])
    assert sent["input"][1:3] == [thought, {"role": "assistant", "content": "done", "phase": "commentary"}]
    assert (sent["input"][-1]["output"], sent["reasoning"], sent["store"]) == ("hi", {"effort": "low"}, False)
    assert not any(each["strict"] for each in sent["tools"])


@pytest.mark.parametrize("compaction", ["trim", "summary"])
async def test_a_thinking_block_goes_back_only_after_the_messages_that_it_was_made_after(judge, compaction):
    made_after, returned = {}, []

    def plain(turns):
        return re.sub(r', "cache_control": {[^}]*}', "", json.dumps(turns))

    def claude(request):
        check(MessageCreateParams, request)
        turns = request["messages"]
        for number, turn in enumerate(turns):
            if signature := turn["content"][0].get("signature"):
                returned.append(signature)
                if made_after[signature] != plain(turns[:number]):
                    return 400, "Invalid `signature` in `thinking` block"
        if len(turns) > 8:
            return 400, "prompt is too long"
        made_after[signature := str(len(made_after))] = plain(turns)
        said = {"type": "text", "text": "done"} if len(made_after) > 12 else use("say", text="hi")
        return message({"type": "thinking", "thinking": "hm", "signature": signature}, said)

    judge.otherwise = claude
    rollout = await play(model(judge, "anthropic"), compaction=compaction)
    assert rollout.reward == 1 and len(rollout.contexts) > 2 and len(set(returned)) > 8
    assert all("cache_control" in request["messages"][-1]["content"][-1] for request in judge.requests)


CUT = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
RIGHT = {
    "openai": completion(calls=[("answer", '{"value": 7}')]),
    "responses": response(function_call("answer", '{"value": 7}')),
    "anthropic": message(use("answer", value=7)),
}


@pytest.mark.parametrize(
    ("api", "slip"),
    [
        ("openai", completion(calls=[("answer", "")], finish="length")),
        ("openai", (500, "Malformed Qwen4 tool call: text outside a parameter")),
        ("openai", (500, "Incomplete Qwen4 tool call: the output ended inside a call")),
        ("responses", response(function_call("answer", "{}"), **CUT)),
        ("anthropic", message(use("answer"), stop="max_tokens")),
        ("anthropic", message(use("answer"), stop="schema_enforcement_failed")),
    ],
    ids=range(6),
)
async def test_a_broken_call_is_not_run_and_costs_a_turn(judge, api, slip):
    judge.script = [slip, RIGHT[api]]
    rollout = await play(model(judge, api), Quiz)
    assert rollout.reward == 1 and "your tool call was not run" in rollout.messages[2].text


@pytest.mark.parametrize(
    ("api", "reply", "cause"),
    [
        ("openai", completion(finish="content_filter"), "content filter"),
        ("openai", (400, "content_filter: the prompt was filtered"), "content filter"),
        ("openai", completion(finish="server_interrupted"), "broke its reply off"),
        (
            "openai",
            (400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser'),
            "start vLLM",
        ),
        (
            "responses",
            response(status="incomplete", incomplete_details={"reason": "content_filter"}),
            "content filter",
        ),
        (
            "responses",
            response(status="failed", error={"code": "server_error", "message": ""}),
            "broke its reply off",
        ),
        ("anthropic", message(stop="refusal"), "content filter"),
    ],
    ids=range(7),
)
async def test_what_the_service_did_is_not_graded_as_the_models(judge, api, reply, cause):
    judge.otherwise = reply
    assert cause in (await play(model(judge, api), Quiz)).outcome.cause


async def test_the_models_own_refusal_is_graded_and_kept(judge):
    judge.otherwise = completion(choice={"message": {"content": None, "refusal": "I will not."}})
    rollout = await play(model(judge), Quiz)
    assert (rollout.reward, rollout.final_message) == (0, "I will not.")


@pytest.mark.parametrize(
    ("api", "complaint", "limits"),
    [
        ("openai", "max_tokens=4096 cannot be greater than max_model_len=max_total_tokens=2048.", {}),
        (
            "openai",
            "max_completion_tokens is too large: 4096.This model supports at most 2048 completion tokens.",
            {},
        ),
        (
            "openai",
            "'max_tokens' is not supported. Use 'max_completion_tokens' instead.",
            {"max_completion_tokens": 4096},
        ),
        ("anthropic", "max_tokens: 4096 > 2048, which is the maximum allowed", {"max_tokens": 2048}),
    ],
)
async def test_a_limit_that_the_server_refuses(judge, api, complaint, limits):
    judge.otherwise = lambda request: (400, complaint) if request.get("max_tokens") == 4096 else RIGHT[api]
    assert (await play(model(judge, api), Quiz)).reward == 1
    assert {name: value for name, value in judge.requests[-1].items() if name.startswith("max_")} == limits


@pytest.mark.parametrize(
    ("second", "sampling", "logprobs"),
    [(-9999, {}, [0, -0.5]), (-2, {}, None), (-2, {"temperature": 1, "top_p": 1, "top_k": -1}, [0, -0.5])],
)
async def test_sglangs_ids_and_only_true_log_probabilities_are_stored(
    judge, caplog, second, sampling, logprobs
):
    entry = {"logprob": -0.5, "top_logprobs": [{"logprob": 0}, {"logprob": second}]}
    choice = {"prompt_token_ids": [1], "response_token_ids": [2], "logprobs": {"content": [entry]}}
    judge.otherwise = completion("done", choice=choice)
    [segment] = (await play(model(judge, extra=sampling))).segments
    assert (segment.ids, segment.mask, segment.logprobs) == ([1, 2], [0, 1], logprobs)


class Awkward(Quiz):
    def list_task_tools(self):
        return [ToolSpec(name=name, description="") for name in ("fs.read", "fs_read", "x" * 70)]


@pytest.mark.parametrize("api", ["openai", "responses", "anthropic"])
async def test_a_tool_keeps_a_name_that_the_api_would_refuse(judge, api):
    calls = {
        "openai": lambda name: completion(calls=[(name, "{}")]),
        "anthropic": lambda name: message(use(name)),
    }
    calling = calls.get(api, lambda name: response(function_call(name, "{}")))
    judge.script = [calling("fs_read_2"), calling("made up!"), RIGHT[api]]
    rollout = await play(model(judge, api), Awkward)
    assert rollout.messages[1].blocks[0].name == "fs.read"
    names = re.findall(r'"name": "([^"]*)"', judge.heard)
    assert {"fs_read", "fs_read_2"} < {*names} and all(re.fullmatch(r"[\w-]{1,64}", name) for name in names)


def test_schemas_that_the_apis_would_refuse():
    pair = portable_schema({"properties": {"items": TypeAdapter(tuple[int, str] | None).json_schema()}})
    assert pair["properties"]["items"]["anyOf"][0]["items"] == {
        "anyOf": [{"type": "integer"}, {"type": "string"}]
    }
    move = {"properties": {"kind": {"const": "move"}, "to": {"type": "array"}}, "required": ["kind", "to"]}
    wait = {"properties": {"kind": {"const": "wait"}}, "required": ["kind"]}
    merged = portable_schema({"anyOf": [{"$ref": "#/$defs/Move"}, wait], "$defs": {"Move": move}})
    assert (merged["type"], merged["required"], "anyOf" in merged) == ("object", ["kind"], False)
    assert merged["properties"] == {
        "kind": {"anyOf": [{"const": "move"}, {"const": "wait"}]},
        "to": {"type": "array", "items": {}},
    }


def test_eval_reports_tokens_and_cost(judge):
    usage = {"input_tokens": 100, "cache_read_input_tokens": 800, "cache_creation_input_tokens": 100}
    judge.otherwise = message({"type": "text", "text": "no"}, stop="end_turn", output_tokens=50, **usage)
    flags = ["--policy", "anthropic", "--model", "m", "--base-url", judge.url, "--num-tasks", 2, "--json"]
    prices = [word for price in ("prompt=3", "completion=15", "cached=0.3") for word in ("--price", price)]
    summary = json.loads(commands.run("eval", "example:echo", *flags, *prices).stdout)
    assert [summary[f"{kind}_tokens"] for kind in ("prompt", "cached", "completion")] == [2000, 1600, 100]
    assert summary["cost"] == pytest.approx(2 * (200 * 3 + 800 * 0.3 + 50 * 15) / 1e6)
    with pytest.raises(DeclarationError, match="of prompt and of completion"):
        Endpoint("m", prices={"input": 3})
