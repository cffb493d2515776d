"""However an agent treats its history, each reply is trained once, in the context that it was drawn in."""

import copy
import json
import os
import random

import aiohttp
import pytest

from gymwright import ToolCall
from gymwright.models import Scripted
from tests.support.gateway import open_gateway
from tests.support.sampling import rolling
from tests.support.tiny import call, tiny_model

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("run", "read")]
UTTERANCES = [
    call("run", b=1, a="é"),
    call("read") + call("run", a=2),
    "ok " + call("read"),
    " Done. ",
    "<call>{",
]


def user(text):
    return {"role": "user", "content": text}


class Chain:
    """One conversation of an agent that sends nothing back as it got it."""

    def __init__(self, post, draw, turns, tools):
        self.post, self.draw, self.turns, self.tools = post, draw, copy.deepcopy(turns), tools
        self.renames = draw.random() < 0.3

    async def step(self):
        turn = (await self.post(self.turns, self.tools))["choices"][0]["message"]
        turn["content"], calls = turn["content"].strip() or None, turn.get("tool_calls", [])
        for each in calls:
            arguments = json.loads(each["function"]["arguments"])
            each["function"]["arguments"] = json.dumps(arguments, sort_keys=True, indent=1)
            each["id"] += "x" * self.renames
        results = [
            {"role": "tool", "tool_call_id": each["id"], "content": self.draw.choice("ab")} for each in calls
        ]
        self.turns += [turn, *(results or [user(self.draw.choice(["Go on.", "More."]))])]

    def some_turn(self):
        return self.draw.choice(
            [n for n, turn in enumerate(self.turns) if turn["role"] == "assistant"] or [2]
        )

    def rewrite(self):
        match self.draw.choice(["forget", "shorten", "system", "tools", "invent"]):
            case "forget":
                del self.turns[2 : self.some_turn()]
            case "shorten":
                self.draw.choice(self.turns)["content"] = "(removed)"
            case "system":
                self.turns[0]["content"] += "!"
            case "tools":
                self.tools = self.draw.choice([TOOLS, TOOLS[:1], []])
            case "invent":
                self.turns += [{"role": "assistant", "content": "Made up."}, user("Go on.")]


def poster(http, gateway):
    async def post(turns, tools=TOOLS):
        answer = await http.post(
            f"{gateway.url}/v1/chat/completions", json={"messages": turns, "tools": tools}
        )
        assert answer.status == 200
        return await answer.json()

    return post


def trained_turns(rollout):
    """Yield the context, the ids and the log-probabilities of each run of trained tokens."""
    for segment in rollout.segments:
        edges = [n for n, bit in enumerate([*segment.mask, 0]) if bit != [0, *segment.mask][n]]
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            yield segment.ids[:start], segment.ids[start:end], segment.logprobs[start:end]


@pytest.mark.torch
async def test_any_mix_of_appends_rewrites_and_branches():
    tokenizer, split = tiny_model(UTTERANCES)[1], 0
    for seed in range(seeds := 36 if os.environ.get("FULL") else 12):
        draw, rewrites = random.Random(seed), seed % 3 == 0
        policy, dice = rolling(tokenizer, UTTERANCES, seed, max_tokens=500 if seed % 4 else 12)
        async with open_gateway(policy) as gateway, aiohttp.ClientSession(headers=gateway.headers) as http:
            post, opening = poster(http, gateway), [{"role": "system", "content": "Work."}, user("Do it.")]
            chains, stepped = [Chain(post, draw, opening, TOOLS)], set()
            for _ in range(20):
                chain, event = draw.choice(chains), draw.random()
                if event < 0.1:
                    chains.append(
                        chain := Chain(post, draw, [opening[0], user(f"Part {len(chains)}.")], TOOLS[:1])
                    )
                elif event < 0.2 and seed % 3 != 1:
                    earlier = [*chain.turns[: chain.some_turn()], user("Sum up.")]
                    chains.append(chain := Chain(post, draw, earlier, chain.tools))
                elif event < 0.5 and rewrites:
                    chain.rewrite()
                await chain.step()
                stepped.add(chain)
        rollout = gateway.rollout
        assert sorted(trained_turns(rollout)) == sorted(map(tuple, dice.log)), seed
        assert sum(message.role == "assistant" for message in rollout.messages) == 20, seed
        if seed % 3 == 1:  # a chain that only grows is one sequence, whatever happens between its turns
            assert len(rollout.segments) == len(stepped) and not rollout.rewritten, seed
        split += len(rollout.segments) > len(stepped)
    assert split > seeds / 6


async def test_the_transcript_has_each_turn_once_and_the_model_sees_the_rewrite():
    requests = []
    policy = Scripted(
        lambda request: requests.append(request) or ToolCall(name="run", input={"n": request.turn})
    )
    async with open_gateway(policy) as gateway, aiohttp.ClientSession(headers=gateway.headers) as http:
        post, turns = poster(http, gateway), [user("Do it.")]
        for _ in range(5):
            turn = (await post(turns))["choices"][0]["message"]
            turns = [turns[0], *turns[1:][-2:]]
            for earlier in turns[2:]:
                earlier["content"] = "(removed)"
            turns += [turn, {"role": "tool", "tool_call_id": turn["tool_calls"][0]["id"], "content": "long"}]
    rollout = gateway.rollout
    assert [message.role for message in rollout.messages] == ["user", "assistant"] * 5
    assert "removed" not in str(rollout.messages) and len(rollout.rewritten) == 3
    assert requests[-1].messages == [*map(rollout.message_at, rollout.contexts[-1][:-1])]
    assert requests[-1].messages[2].blocks[0].blocks[0].text == "(removed)"


async def test_arguments_that_an_agent_fills_in_do_not_start_another_context():
    async with (
        open_gateway(Scripted(lambda _: ToolCall(name="run", input={"n": 1}))) as gateway,
        aiohttp.ClientSession(headers=gateway.headers) as http,
    ):
        post, turns = poster(http, gateway), [user("Do it.")]
        for _ in range(3):
            turn = (await post(turns))["choices"][0]["message"]
            turn["tool_calls"][0]["function"]["arguments"] = '{"n": 1, "all": false}'
            turns += [turn, {"role": "tool", "tool_call_id": turn["tool_calls"][0]["id"], "content": "ok"}]
    assert gateway.rollout.contexts == [list(range(6))]
