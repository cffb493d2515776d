import asyncio
import json
from dataclasses import replace

import pytest

from gymwright import Environment, ImageBlock, Invalid, ToolCall, ToolOutput, load, tool
from gymwright.core.errors import DeclarationError
from gymwright.harness import Harness
from gymwright.models import ContextFull, Endpoint, Noop, Reference, Scripted
from tests.core.test_conformance import Guessing
from tests.support.judges import HANG_UP, REFUSE
from tests.support.sampling import completion


class Desk(Environment):
    @classmethod
    def list_tasks(cls, split):
        return [{}]

    def setup(self):
        self.both = asyncio.Barrier(2)

    def get_prompt(self):
        return "Say done."

    @tool
    def say(self, text: str, times: int = 1) -> str:
        return text * times

    @tool(concurrent=True)
    async def meet(self) -> str:
        await asyncio.wait_for(self.both.wait(), 20)
        return "Met."

    @tool
    def look(self) -> ToolOutput:
        return ToolOutput(blocks=[ImageBlock(data="AAAA", mimeType="image/png")])

    @tool
    def crash(self) -> str:
        raise OSError("the answer")

    def grade(self, message):
        return message == "done"

    def reference(self):
        yield ToolCall(name="say", input={"text": "hello"})
        yield "done"


def say(text, times=1):
    return ToolCall(name="say", input={"text": text, "times": times})


async def play(policy, target=Desk, index=0, **settings):
    async with load(target, author_key="k") as gym:
        return await Harness(policy, **settings).play(gym.open("train", index))


def results(rollout):
    return [b.blocks[0].text for m in rollout.messages for b in m.blocks if b.type == "tool_result"]


async def test_reference_noop_and_the_record(place):
    target = place(Desk, author_key="k")
    rollout = await play(Reference(), target, system_prompt="Be brief.")
    assert (rollout.reward, rollout.stop, rollout.final_message) == (1, "agent", "done")
    assert [m.role for m in rollout.messages] == ["system", "user", "assistant", "user", "assistant"]
    assert [(step.tool, step.output) for step in rollout.steps] == [("say", "hello")]
    assert (
        rollout.settings["harness"]["system_prompt"] == "Be brief."
        and rollout.settings["model"] == "reference"
    )
    assert rollout.seconds.keys() == {"setup", "model", "tools", "grading"}
    assert (rollout.segments, rollout.no_tokens) == ([], "the sampler gave no token ids")
    assert (await play(Noop(), target)).reward == 0


async def test_long_output_keeps_its_ends_and_the_record_keeps_it_whole():
    rollout = await play(Scripted([say("abc", 100)]), max_output_characters=6)
    assert results(rollout) == ["abc\n[294 characters left out]\nabc"] and len(rollout.steps[0].output) == 300


async def test_parallel_calls():
    assert results(await play(Scripted([[ToolCall(name="meet")] * 2]))) == ["Met.", "Met."]
    one_by_one = await play(Scripted([[say("a"), say("b")]]), parallel_calls=False)
    assert results(one_by_one)[0] == "a" and "one call at a time" in results(one_by_one)[1]


@pytest.mark.parametrize(("settings", "stop"), [({"max_turns": 3}, "turns"), ({"max_seconds": 0.05}, "time")])
async def test_a_spent_budget_is_graded(settings, stop):
    rollout = await play(Scripted(lambda _: say("a")), **{"max_turns": 10**9, **settings})
    assert (rollout.reward, rollout.stop) == (0, stop)


async def test_how_a_turn_with_no_call_ends():
    assert (await play(Scripted(["done", say("a")]))).steps == []
    assert len((await play(Scripted(["done", say("a")]), on_text="nudge", max_turns=3)).steps) == 1
    rollout = await play(Scripted(["1", "<think>2?</think>3"]), Guessing(), index=3)
    assert (rollout.reward, rollout.stop, [step.output for step in rollout.steps]) == (
        1,
        "environment",
        ["No.", "Yes."],
    )


async def test_breakage_is_invalid_whoever_has_it():
    assert "the answer" not in str((rollout := await play(Scripted([ToolCall(name="crash")]))).messages)
    assert isinstance(rollout.outcome, Invalid)
    rollout = await play(Scripted(lambda _: 1 / 0))
    assert isinstance(rollout.outcome, Invalid) and rollout.stop == "broken"


def cramped(room):
    def script(request):
        if len(request.messages) > room:
            raise ContextFull("full")
        return (
            "the gist" if "Sum up" in request.messages[-1].text else "done" if request.turn > 9 else say("a")
        )

    return Scripted(script)


@pytest.mark.parametrize(
    ("compaction", "reward", "note"), [("summary", 1, "the gist"), ("trim", 1, "removed"), ("off", 0, "")]
)
async def test_a_full_context(compaction, reward, note):
    rollout = await play(cramped(8), compaction=compaction)
    assert (rollout.reward, rollout.stop) == (reward, "agent" if reward else "context")
    last = [rollout.messages[place] for place in rollout.contexts[-1]]
    assert (
        last[0].text == "Say done." and note in last[1].text and (len(rollout.contexts) > 1) == bool(reward)
    )


async def test_a_prompt_that_never_fits_is_not_the_agents_failure():
    assert (await play(cramped(0))).outcome.cause == "the prompt alone is too long"


def test_a_wrong_setting_is_named():
    for settings, said in [
        ({"max_turn": 1}, "there is system_prompt, max_turns"),
        ({"max_turns": 0}, "greater than 0"),
    ]:
        with pytest.raises(DeclarationError, match=said):
            Harness(Noop(), **settings)


@pytest.fixture
def served(judge):
    return Endpoint("m", f"{judge.url}/v1", retries=1, extra={"top_p": 0.5})


async def test_an_openai_server_and_malformed_calls(judge, served):
    judge.script = [
        429,
        completion(
            calls=[("say", '{"text": "hi"}'), ("say", '{"text": '), ("no such tool!", ""), ("say", "[1]")]
        ),
        completion('<tool_call>{"name": "say"'),
        completion(calls=[("look", "{}")]),
        completion("done"),
    ]
    rollout = await play(served, images=True)
    assert (rollout.reward, rollout.prompt_tokens, rollout.completion_tokens) == (1, 40, 12)
    sent = judge.requests[-1]
    assert [turn["content"][:5] for turn in sent["messages"] if turn["role"] == "tool"] == [
        "hi",
        *["Error"] * 3,
        "(imag",
    ]
    assert all(
        json.loads(call["function"]["arguments"]) is not None for call in sent["messages"][1]["tool_calls"]
    )
    assert (
        "was not run" in sent["messages"][7]["content"]
        and sent["messages"][-1]["content"][0]["type"] == "image_url"
    )
    assert sent["top_p"] == 0.5 and len(sent["tools"]) == 4


@pytest.mark.parametrize(
    ("fault", "graded"), [(HANG_UP, False), (503, False), (400, False), (413, True), (REFUSE, False)]
)
async def test_whose_fault_a_servers_failure_is(judge, served, fault, graded):
    judge.script, judge.otherwise = [completion(calls=[("say", '{"text": "hi"}')])], fault
    assert (await play(served, compaction="off")).reward == (0 if graded else None)


async def test_a_servers_odd_ways(judge, served):
    too_long = (
        "This model's maximum context length is 4096 tokens (60 in the messages, 4096 in the completion)"
    )
    judge.script = [(500, "Failed to parse tool call arguments"), (400, too_long), completion("done")]
    rollout = await play(served)
    assert (
        rollout.reward == 1
        and "was not run" in rollout.messages[2].text
        and "max_tokens" not in judge.requests[2]
    )
    judge.otherwise = completion("", finish="abort")
    assert (await play(served)).reward is None


async def test_the_token_budget_bounds_each_request(judge, served):
    judge.otherwise = completion(calls=[("say", '{"text": "hi"}')])
    assert (await play(served, max_tokens=7)).stop == "tokens"
    assert [request["max_tokens"] for request in judge.requests] == [7, 4, 1]


async def test_ids_from_a_server_that_gives_them_and_a_rewritten_prefix(judge, served):
    def turn(prompt, sampled, **message):
        choice = {"token_ids": sampled, "logprobs": {"content": [{"logprob": -0.5}] * len(sampled)}}
        return completion(prompt_token_ids=prompt, choice=choice, **message)

    calls = [("say", '{"text": "hi"}')]
    judge.script = [
        turn([1], [2, 3], calls=calls),
        turn([1, 2, 3, 4], [5], calls=calls),
        turn([1, 9, 4], [6], content="done"),
    ]
    unfiltered = replace(served, temperature=1, extra={"top_p": 1, "top_k": -1})
    first, second = (await play(unfiltered)).segments
    assert (first.ids, first.mask, first.logprobs) == (
        [1, 2, 3, 4, 5],
        [0, 1, 1, 0, 1],
        [0, -0.5, -0.5, 0, -0.5],
    )
    assert (second.ids, second.mask) == ([1, 9, 4, 6], [0, 0, 0, 1])


async def test_ids_are_never_invented(judge, served):
    judge.script = [completion("done", choice={"logprobs": {"content": [{"id": 7, "logprob": -1}]}})]
    rollout = await play(served)
    assert (rollout.segments, rollout.no_tokens) == ([], "the sampler gave no prompt ids")
    assert rollout.messages[-1].detail == {"sampled_ids": [7], "logprobs": [-1]}
    judge.otherwise = lambda request: 422 if "return_token_ids" in request else completion("done")
    assert [(await play(served)).reward for _ in range(2)] == [1, 1] and len(judge.requests) == 4


async def test_an_anthropic_server(judge):
    thought = {"type": "thinking", "thinking": "hm", "signature": "s"}
    use = {"type": "tool_use", "id": "t", "name": "say", "input": {"text": ""}}
    usage = {"input_tokens": 5, "cache_read_input_tokens": 2, "output_tokens": 1}
    judge.script = [
        json.dumps({"content": [thought, use], "stop_reason": "tool_use", "usage": usage}).encode(),
        "done",
    ]
    rollout = await play(Endpoint("m", judge.url, "anthropic"), system_prompt="Be brief.")
    assert (rollout.reward, rollout.prompt_tokens, rollout.messages[2].blocks[0].text) == (1, 7, "hm")
    sent = judge.requests[1]
    assert sent["system"] == "Be brief." and sent["messages"][1]["content"] == [thought, use]
    assert sent["messages"][2]["content"][0]["tool_use_id"] == "t" and sent["tools"][0]["input_schema"]
