import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from gymwright import ToolCall, load
from gymwright.harness import Harness
from gymwright.models import Scripted
from gymwright.runs import Evaluation, Store, evaluate
from tests.support import commands
from tests.support.chaos import MENDABLE
from tests.support.crowd import Crowd
from tests.support.tasks import APART, write_task

pytestmark = pytest.mark.scale

EPISODES = 10_000 if os.environ.get("FULL") else 600
ON_A_SMALL_DISK = 'mount -t tmpfs -o size=256m none "$1/disk" && exec "$0" -m tests.support.chaos "$@"'


@pytest.mark.timeout(1800)
def test_no_fault_gives_a_wrong_reward_runs_a_tool_twice_or_leaks(tmp_path, sandboxed, monkeypatch):
    for name in ("disk", "tmp"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    words = [sys.executable, tmp_path, str(EPISODES), os.environ.get("SEED", "0")]
    done = subprocess.run(
        [*APART, "sh", "-c", ON_A_SMALL_DISK, *words], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr[-3000:]
    print(done.stdout)
    report = json.loads(done.stdout)
    assert (report["wrong"], report["invalid without cause"], report["run twice"], report["leaked"]) == (
        [],
        [],
        [],
        {},
    )
    assert report["stored"] == EPISODES and EPISODES / 2 < report["graded"] < report["played"]
    assert report["of those, hit by network faults"] > EPISODES / 10
    killed = {f"{what} killed" for what in ("server", "sandbox", "grader")}
    assert set(report["faults"]) >= {*MENDABLE, *killed, "full disk"}


@pytest.mark.timeout(3600)
def test_a_crowded_machine_and_outages_give_no_wrong_reward(tmp_path, all_control_runs):
    episodes, outage = (2004, 60) if os.environ.get("FULL") else (96, 3)
    counts = (crowd := Crowd(tmp_path, episodes, outage)).run()
    print(json.dumps(counts, indent=2))
    totals = sum(counts.values(), Counter())
    assert not totals["wrong"] and sorted(crowd.outages) == ["model", "server"]
    assert totals.total() == episodes and totals["invalid"] <= episodes / 50


GROWING = "head -c 150M /dev/zero > /dev/shm/work; sleep 2; rm /dev/shm/work; echo 42 > /app/answer"


@pytest.mark.timeout(900)
async def test_sandboxes_that_would_exhaust_the_memory_together_take_turns(tmp_path, sandboxed, monkeypatch):
    monkeypatch.setenv("GYMWRIGHT_SANDBOX_MEMORY_MB", "700")
    agent = Harness(Scripted([ToolCall(name="bash", input={"command": GROWING})]))
    with Store() as store:
        async with load(write_task(tmp_path / "task")) as gym:
            await evaluate(gym, agent, store, Evaluation(group=12, retries=1))
        assert [row.reward for row in store.rows(store.runs()[0])] == [1] * 12
        causes = store.query("SELECT DISTINCT cause FROM rollouts WHERE superseded")
    assert causes == [("the machine ran out of memory",)]


def test_a_full_temporary_folder_is_named(tmp_path, sandboxed):
    task = write_task(tmp_path / "task", solve="head -c 30M /dev/zero > large; echo 42 > answer")
    (small := tmp_path / "small").mkdir()
    script = 'mount -t tmpfs -o size=8m none "$0" && TMPDIR="$0" exec "$@"'
    words = [small, *commands.COMMAND, "eval", task, "--policy", "reference", "--retries", "0"]
    done = subprocess.run([*APART, "sh", "-c", script, *words], capture_output=True, text=True, check=False)
    assert f"the temporary folder {small} is full" in done.stderr and "store" not in done.stderr
