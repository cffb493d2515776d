"""Each load takes seconds, so one test covers all that an environment can show."""

import asyncio
import socket

import pytest

from gymwright import GymwrightError, Invalid, load
from gymwright.harness import Harness
from gymwright.models import Scripted
from gymwright.rollouts import run_group
from gymwright.runs.writer import origin_of
from tests.support.frameworks import FOLDER, VERIFIERS, conforms, parts_of, play
from tests.support.peers import SCRIPTS, run_peer

pytestmark = pytest.mark.interop

PYTHON = FOLDER / "verifiers-classic" / "bin" / "python"
FILE = SCRIPTS / "foreign" / "fairground.py"
SHOP, QUIZ, BUGGY_QUIZ, GAME = range(4)
NAILS = ("price", {"item": "nail", "count": 2})

SAME_AS_ITS_OWN_LOOP = [
    (QUIZ, ["<think>Hm.</think><answer>4.0</answer>"], 1),
    (QUIZ, ["secretly <answer>5</answer>"], 0.25),
    (QUIZ, ["<answer>four</answer>"], 0),  # the reward raises, and the agent is to blame
    (QUIZ, ["no tags"], 0),
    (SHOP, [["Let me see.", ("price", {"item": "nail"}), NAILS], "6"], 0.75),
    (SHOP, [("price", {"item": "gold"}), [("price", {"item": "tack"}), ("haggle", {})], "No."], -0.375),
    (SHOP, [("price", {"item": "nail", "count": "2"}), ("price", {}), NAILS, NAILS], 0.5),
    (GAME, ["3", "7", "9"], 1),
    (GAME, ["3", "4", "5"], -1),
]
BROKEN = [
    (QUIZ, ["<answer>4</answer> outage"], "the reward judged raised ConnectionError"),
    (QUIZ, ["<answer>4</answer> appeal"], "the judge of the reward judged raised APIConnectionError"),
    (BUGGY_QUIZ, ["<answer>13</answer>"], "the reward buggy raised "),
    (SHOP, [("price", {"item": "fire"}), "6"], "a tool raised OSError"),
    (GAME, ["crash"], "the environment raised RuntimeError"),
    (GAME, ["3", "forget"], "the environment rewrites the conversation"),
]


def own_loop(arguments, groups):
    cases = [
        {
            "file": str(FILE),
            "arguments": arguments,
            "index": index,
            "scripts": [[*map(parts_of, s)] for s in scripts],
        }
        for index, scripts in groups
    ]
    return asyncio.create_task(run_peer("verifiers_classic_runner.py", given=cases, python=PYTHON))


@pytest.fixture
def dead_judge():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


@pytest.mark.timeout(300)
@pytest.mark.parametrize("packages", ["", FOLDER / "verifiers-early"], ids=["late", "early"])
async def test_it_pays_what_its_own_loop_pays_unless_something_broke(packages, dead_judge, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(packages))
    async with load(f"{FILE}#bonus=0.25,judge_url={dead_judge}", python=PYTHON) as gym:
        theirs = own_loop({"bonus": 0.25}, [(index, [script]) for index, script, _ in SAME_AS_ITS_OWN_LOOP])
        assert await conforms(gym)
        assert (gym.info.name, gym.info.floor, await gym.num_tasks("train")) == ("fairground", -0.125, 4)
        assert (await play(gym, QUIZ, ["<answer>5</answer>"], split="test")).reward == 1

        ours = await asyncio.gather(*(play(gym, index, script) for index, script, _ in SAME_AS_ITS_OWN_LOOP))
        assert [[each.reward] for each in ours] == await theirs == [[r] for *_, r in SAME_AS_ITS_OWN_LOOP]
        assert [(each.name, each.score, each.weight) for each in ours[4].outcome.verdicts] == [
            ("read_off", 1, 1),
            ("turns", 2, -0.125),
        ]
        assert (ours[5].steps[0].output, ours[5].steps[0].is_error) == ("Not for sale.", True)
        assert [step.output for step in ours[7].steps] == ["Higher.", "Not higher.", ""]

        for index, script, cause in BROKEN:
            rollout = await play(gym, index, script)
            assert isinstance(rollout.outcome, Invalid), script
            assert rollout.outcome.cause.startswith(cause)
            assert "the answer is" not in f"{rollout.outcome.cause} {rollout.messages}"

        assert (await play(gym, QUIZ, ["<think>secretly</think><answer>4</answer>"])).reward == 1
        assert (await play(gym, GAME, ["3", ""])).reward == -1  # quitting does not skip the loss
        assert (await play(gym, GAME, ["seven"])).outcome.floored  # its own loop would crash
        assert (await play(gym, SHOP, [("price", "{"), "6"])).reward <= -0.125


async def test_group_rewards_add_up_to_those_of_its_own_loop(monkeypatch):
    monkeypatch.chdir(FILE.parent)
    replies = ["8", "It is 8, please.", "<think>Long, long ago.</think>nine", "8"]
    theirs = own_loop({"kind": "contest"}, [(0, [[each.rpartition(">")[2]] for each in replies])])
    async with load("verifiers:someone/fairground#kind=contest", python=PYTHON) as gym:
        assert not gym.info.converses
        group = await run_group(gym, ("train", 0), [Harness(Scripted([each])).play for each in replies])
        assert [each.reward for each in group.rollouts] == [1, 1.25, 0, 1]
        assert (await play(gym, 0, [""])).reward == 0
    assert sorted(group.rewards) == pytest.approx((await theirs)[0])


@pytest.mark.parametrize(
    ("target", "python", "complaint"),
    [
        (
            f"{FILE}#kind=completion",
            PYTHON,
            "cannot be played here: it continues a text .*; it has no reward",
        ),
        (FILE, VERIFIERS, r"is a classic Verifiers environment, and .* has verifiers 0\.4\.0"),
        (FILE, None, "has no module verifiers; install the environment .* --python"),
    ],
)
async def test_what_cannot_be_played_is_refused_by_name(target, python, complaint):
    with pytest.raises(GymwrightError, match=complaint):
        await load(target, python=python).connect()


def test_a_run_stores_the_file_without_its_key(monkeypatch):
    monkeypatch.chdir(FILE.parent)
    origin = origin_of(load("example:echo"), "fairground.py#judge.api_key=sk-not-real,kind=shop")
    assert origin.target == f"verifiers:{FILE}#kind=shop"
