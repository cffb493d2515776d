import asyncio
import json
from pathlib import Path

import aiohttp
import pytest

from gymwright import GymwrightError, Invalid, load
from tests.support.frameworks import NEMO, audit, conforms, play, write_rows
from tests.support.lab import ANSWER
from tests.support.peers import peer_process

pytestmark = pytest.mark.interop

WORK = {"name": "work", "type": "function", "strict": False, "parameters": {"required": ["how"]}}
ROW = {"responses_create_params": {"input": "Work.", "instructions": "Be brief.", "tools": [WORK]}}


def add(count):
    return ("increment_counter", {"count": count})


@pytest.fixture(scope="module")
def servers():
    with peer_process("nemo_servers.py", python=NEMO) as line:
        yield json.loads(line)


def target(server):
    return f"nemo:{server['url']}#data={server['data']}/example.jsonl"


async def own_reward(server, row, script):
    request = row["responses_create_params"] | {"metadata": {"script": json.dumps(script)}}
    async with aiohttp.request(
        "POST", f"{server['agent']}/run", json=row | {"responses_create_params": request}
    ) as reply:
        assert reply.status == 200, await reply.text()
        return (await reply.json())["reward"]


@pytest.mark.parametrize(
    ("name", "scripts"),
    [
        ("example_session_state_mgmt", [[add(1), add("x"), ("undo", {}), add(2), "6"], [add(1), "6"], [""]]),
        ("mcqa", [["\\boxed{B}"], ["\\boxed{C}"], ["B"]]),
        (
            "example_multi_turn_gymnasium",
            [["Paris", "Millions", "The Eiffel Tower"], ["Eiffel", "Eiffel", "No"]],
        ),
    ],
)
async def test_it_conforms_and_pays_what_nemos_agent_is_paid(servers, name, scripts):
    async with load(target(servers[name])) as gym:
        assert gym.info.name == name
        assert await conforms(gym)
        row = await gym.task("train", 0)
        ours = [each.reward for each in await asyncio.gather(*(play(gym, 0, script) for script in scripts))]
    assert ours == [await own_reward(servers[name], row, script) for script in scripts]
    assert ours == [1] + [0] * (len(scripts) - 1)


async def test_the_rollouts_that_nemo_recorded_earn_the_same(servers):
    name = "example_session_state_mgmt"
    lines = Path(servers[name]["data"], "example_rollouts.jsonl").read_text().splitlines()
    recorded = [json.loads(line) for line in lines]
    # By name, since a cookie for `localhost` would be kept by an ordinary client, and shared by all episodes.
    async with load(target(servers[name]).replace("127.0.0.1", "localhost")) as gym:
        questions = [
            row["responses_create_params"]["input"][-1]["content"] for row in await gym.tasks("train")
        ]
        for rollout in recorded:
            index = questions.index(rollout["responses_create_params"]["input"][-1]["content"])
            script = [
                (item["name"], json.loads(item["arguments"]))
                if "name" in item
                else item["content"][0]["text"]
                for item in rollout["response"]["output"]
                if item["type"] in ("function_call", "message")
            ]
            assert (await play(gym, index, script)).reward == rollout["reward"]
    assert len(recorded) >= 5


async def test_a_masked_null_or_crashed_sample_is_invalid(servers, tmp_path):
    async with load(f"nemo:{servers['faulty']['url']}#data={write_rows(tmp_path / 'w.jsonl', [ROW])}") as gym:
        mistaken = await play(gym, 0, [("work", {"how": "refuse"}), ("work", {}), ("verify", {}), "four"])
        assert [message.role for message in mistaken.messages[:2]] == ["system", "user"]
        assert ([step.is_error for step in mistaken.steps], mistaken.reward) == ([True] * 3, 0.25)
        masked = (await play(gym, 0, ["judge"])).outcome
        assert "masked the sample" in masked.cause
        assert ANSWER in masked.reason and ANSWER not in masked.cause
        for script in (["null"], [""], [("work", {"how": "badly"})]):
            assert isinstance((await play(gym, 0, script)).outcome, Invalid)


async def test_another_kind_of_server_is_named(servers, tmp_path):
    with pytest.raises(GymwrightError, match="not a resources server"):
        async with load(f"nemo:{servers['mcqa']['agent']}#data={write_rows(tmp_path / 'w.jsonl', [ROW])}"):
            pass


def test_the_audit_finds_no_hack_in_multiple_choice(servers):
    assert audit(target(servers["mcqa"])) == set()
