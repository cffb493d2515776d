"""`--python`. What needs no framework is not marked, and so runs with the other tests."""

import os
import pickle
import subprocess
import sys

import pytest

from gymwright import GymwrightError, load
from gymwright.tasks.lock import Lock
from tests.support.frameworks import CLASSIC, NEMO, play
from tests.support.tasks import eventually

SCRIPT = """
import asyncio, sys, gymwright
async def main():
    async with gymwright.load("gymnasium:CartPole-v1", python=sys.argv[1]) as gym:
        print(gym._host.pid, flush=True)
        await asyncio.sleep(60)
asyncio.run(main())
"""


def is_alive(process):
    try:
        with open(f"/proc/{process}/stat") as stat:  # noqa: PTH123
            return stat.read().rpartition(")")[2].split()[0] != "Z"
    except FileNotFoundError:
        return False


@pytest.mark.parametrize("python", [None, sys.executable])
async def test_a_missing_framework_is_named_with_the_remedy(python):
    with pytest.raises(GymwrightError, match=r"has no module gymnasium; install gymnasium .* --python"):
        await load("gymnasium:CartPole-v1", python=python).connect()


@pytest.mark.parametrize(
    ("python", "complaint"), [("/no/python", "cannot run /no/python"), ("true", "ended before")]
)
async def test_a_python_that_is_none_is_named(python, complaint):
    with pytest.raises(GymwrightError, match=complaint):
        await load("gymnasium:CartPole-v1", python=python).connect()


@pytest.mark.interop
async def test_the_framework_gets_none_of_our_packages(tmp_path, monkeypatch):
    (tmp_path / "needy.py").write_text("import torch")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(
        GymwrightError, match="cannot import needy: ModuleNotFoundError: No module named 'torch'"
    ):
        await load("gymnasium:needy:Any-v0", python=CLASSIC).connect()


@pytest.mark.interop
async def test_another_version_of_python_runs_our_server():
    with pytest.raises(GymwrightError, match="has no module skyrl_gym"):
        await load("skyrl:gsm8k", python=NEMO).connect()


@pytest.mark.interop
async def test_it_connects_again_after_closing_and_after_pickling():
    gym = load("gymnasium:CartPole-v1", python=CLASSIC.parents[1])
    for each in (gym, gym, pickle.loads(pickle.dumps(gym))):
        async with each:
            host = each._host.pid
            assert (await play(each, 0, [("step", {"action": 1})])).reward == 1
        assert not os.path.exists(f"/proc/{host}")  # noqa: PTH110


@pytest.mark.interop
async def test_what_an_environment_started_ends_with_it(tmp_path, monkeypatch):
    starts = "import subprocess; open('child', 'w').write(str(subprocess.Popen(['sleep', '100']).pid))"
    (tmp_path / "parent.py").write_text(starts)
    monkeypatch.chdir(tmp_path)
    async with load("gymnasium:parent:CartPole-v1", python=CLASSIC):
        child = int((tmp_path / "child").read_text())
        assert is_alive(child)
    eventually(lambda: not is_alive(child))


@pytest.mark.interop
def test_the_other_python_ends_when_ours_is_killed():
    with subprocess.Popen([sys.executable, "-c", SCRIPT, CLASSIC], stdout=subprocess.PIPE) as parent:
        host = int(parent.stdout.readline())
        assert is_alive(host)
        parent.kill()
    eventually(lambda: not is_alive(host))


ENVIRONMENTS = """
import importlib.util

import gymnasium
from gymwright import Environment, ToolOutput, tool
from gymwright.sandbox import start_sandbox


class Dice(Environment):
    sides = 6

    @classmethod
    def list_splits(cls):
        return ["train"]

    @classmethod
    def list_tasks(cls, split):
        return [{}]

    def get_prompt(self):
        return "Name a side."

    @tool
    async def pick(self, side: int) -> ToolOutput:
        "Name a side of the die."
        import gymwright.ors.client  # which needs a package that only our Python has

        assert not importlib.util.find_spec("torch")
        async with await start_sandbox() as sandbox:  # whose supervisor imports gymwright
            side = int((await sandbox.run(f"echo {side}")).text)
        return ToolOutput.of("Named.", reward=side in gymnasium.spaces.Discrete(self.sides), finished=True)


class Coin(Dice):
    sides = 2
"""


@pytest.mark.interop
async def test_a_python_file_runs_with_the_other_pythons_packages(tmp_path, monkeypatch):
    (tmp_path / "dice.py").write_text(ENVIRONMENTS)
    monkeypatch.chdir(tmp_path)
    async with pickle.loads(pickle.dumps(load("dice.py:Dice#sides=20", python=CLASSIC))) as gym:
        assert [(await play(gym, 0, [("pick", {"side": side})])).reward for side in (19, 20)] == [1, 0]
    with pytest.raises(GymwrightError, match=r"several environments \(dice, coin\); choose one"):
        await load("dice.py", python=CLASSIC).connect()
    Lock(seed=0, pins={"coin": {"code": {"dice.py": "earlier"}}}).write(tmp_path / "dice.lock")
    with pytest.raises(GymwrightError, match="coin has drifted"):
        await load("dice.py:Coin", python=CLASSIC).connect()
