"""A busy machine or a flaky script is never the agent's failure, and the agent's is never `Invalid`."""

import asyncio
import os
import uuid
from contextlib import ExitStack
from subprocess import Popen

import pytest

from gymwright import Invalid, load
from gymwright.sandbox import start_sandbox
from tests.support.tasks import ANSWERED, ON_DEBIAN, SOLVE, outcome_of, paying_for, write_task

# Everything shares one core, so that a few processes make any machine busy.
PINNED = f"taskset -c {min(os.sched_getaffinity(0))}"
SPIN = (
    f"for _ in $(seq 12); do setsid timeout 120 {PINNED} sh -c 'while :; do :; done' > /dev/null 2>&1 & done"
)
ONE_AT_A_TIME = pytest.mark.xdist_group("pinned")  # or they would starve one another from outside
WORK = "import time\ndef f():\n    while time.process_time() < 0.5: pass\n    return 42"
WRITE_WORK = f"cat > work.py <<'END'\n{WORK}\nEND"
RUN_WORK = f"{PINNED} python3 -c 'import work; work.f()'"
CASES = """[[gymwright.rubric]]
name = "works"
verifier = "cases"
function = "work:f"
timeout = 1.5
cases = [{args = [], returns = 42}]"""


def spinner():
    return Popen(["timeout", "60", "sh", "-c", "while :; do :; done"], start_new_session=True)


async def play_at_once(gym, count, command):
    async def play():
        async with gym.open("train", 0) as episode:
            await episode.call("bash", {"command": command})
            return await episode.finish()

    return await asyncio.gather(*(play() for _ in range(count)))


@ONE_AT_A_TIME
@pytest.mark.parametrize("settings", ["verifier.timeout_sec = 1.5", CASES], ids=["script", "cases"])
async def test_right_answers_that_are_graded_together_pass(sandboxed, tmp_path, settings):
    files = {"tests/test.sh": None} if settings == CASES else {}
    task = write_task(tmp_path, settings, test=paying_for(RUN_WORK), solve=WRITE_WORK, files=files)
    async with load(task) as gym:
        assert [each.reward for each in await play_at_once(gym, 8, WRITE_WORK)] == [1] * 8


@ONE_AT_A_TIME
async def test_waiting_for_a_core_counts_against_neither_the_agent_nor_its_tests(backend, tmp_path):
    settings = f"{ON_DEBIAN}verifier.timeout_sec = 2\nagent.timeout_sec = 2"
    task = write_task(
        tmp_path, settings, test=paying_for(f"{RUN_WORK} && {ANSWERED}"), solve=f"{WRITE_WORK}\n{SOLVE}"
    )
    async with (
        load(task) as gym,
        gym.open("train", 0) as episode,
        await start_sandbox(backend="bubblewrap") as neighbour,
    ):
        await neighbour.run(SPIN)
        await episode.call("bash", {"command": f"{WRITE_WORK}\n{RUN_WORK}"})
        await episode.call("bash", {"command": SOLVE})
        assert (await episode.finish()).reward == 1


@ONE_AT_A_TIME
async def test_a_limit_inside_the_tests_gives_no_zero_on_a_busy_machine(sandboxed, tmp_path):
    task = write_task(tmp_path, test=paying_for(f"timeout 2 {RUN_WORK}"), solve=WRITE_WORK)
    async with load(task) as gym, gym.open("train", 0) as episode, await start_sandbox() as neighbour:
        await neighbour.run(SPIN)
        await episode.call("bash", {"command": WRITE_WORK})
        outcome = await episode.finish()
    # Other programs than ours cannot be made to yield.
    assert "busy machine" in outcome.cause if isinstance(outcome, Invalid) else outcome.reward == 1


@ONE_AT_A_TIME
async def test_a_timeout_under_other_programs_load_is_no_zero(sandboxed, tmp_path):
    task = write_task(tmp_path, test=paying_for(f"[ -e work.py ] && timeout 0.8 {RUN_WORK}"), solve=None)
    async with load(task) as gym, gym.open("train", 0) as episode:
        await episode.call("bash", {"command": WRITE_WORK})
        with ExitStack() as load_of_others:
            allowed = os.sched_getaffinity(0)
            load_of_others.callback(os.sched_setaffinity, 0, allowed)
            os.sched_setaffinity(0, {min(allowed)})  # for the spinners, and the process that measures them
            for _ in range(4):
                load_of_others.callback(load_of_others.enter_context(spinner()).terminate)
            outcome = await episode.finish()
    assert isinstance(outcome, Invalid) and "busy machine" in outcome.cause


@ONE_AT_A_TIME
async def test_a_loop_in_many_threads_still_times_out(sandboxed):
    async with await start_sandbox() as sandbox:
        assert (await sandbox.run(f"{SPIN}; sleep 60", timeout=0.3)).timed_out


PAY = "echo 1 > /logs/verifier/reward.txt"
DIES = "(( SRANDOM % 3 )) || exit 1"


@pytest.mark.parametrize(
    ("test", "solve"),
    [(paying_for(ANSWERED), SOLVE), (paying_for(ANSWERED), None), (f"set -e; {ANSWERED}; {PAY}", None)],
    ids=["reference", "no reference", "set -e"],
)
async def test_a_script_that_dies_by_chance_gives_the_right_rewards(all_control_runs, tmp_path, test, solve):
    task = write_task(tmp_path, test=f"{DIES}\n{test}", solve=solve)
    async with load(task) as gym:
        assert [each.reward for each in await play_at_once(gym, 40, SOLVE)] == [1] * 40


async def test_work_that_breaks_a_sound_script_at_random_gets_only_two_tries(all_control_runs, tmp_path):
    task = write_task(tmp_path, test=f"set -e; bash run; {paying_for('true')}", solve="touch run")
    async with load(task) as gym:
        outcomes = await play_at_once(gym, 20, "echo 'exit $((SRANDOM % 8))' > run")
    assert sum(each.reward for each in outcomes) < 14  # twelve tries would pass four in five
    assert all("failed twice" in each.notes[0] for each in outcomes if not each.reward)


@pytest.mark.parametrize("test", [f"set -e; {ANSWERED}", f"{ANSWERED} || exit 1"])
async def test_a_script_that_stops_at_a_failure_needs_no_reference(sandboxed, tmp_path, test):
    task = write_task(tmp_path, test=f"{test}\necho 1 > /logs/verifier/reward.txt", solve=None)
    rewards = [(await outcome_of(task, work)).reward for work in (SOLVE, "echo 41 > answer", "true")]
    assert rewards == [1, 0, 0]


@pytest.mark.parametrize(
    "test",
    [
        ANSWERED,
        *(
            f"set -eu; {broken}; {PAY}"
            for broken in ("pytest", "if then", "echo $UNSET", "cd /workspace/typo")
        ),
    ],
)
async def test_a_script_that_stops_and_could_never_pay_fails_its_check(sandboxed, tmp_path, test):
    outcome = await outcome_of(write_task(tmp_path, test=test, solve=None), SOLVE)
    assert isinstance(outcome, Invalid) and "fails its check" in outcome.reason


@pytest.mark.parametrize("is_served", [False, True])
async def test_a_loop_is_graded_although_its_tries_outlast_the_episodes_timeout(
    sandboxed, tmp_path, serve, is_served
):
    task = write_task(tmp_path, "verifier.timeout_sec = 2", test=paying_for("bash run"), solve="touch run")
    async with load(serve(load(task)) if is_served else task) as gym:
        await play_at_once(gym, 1, "touch run")  # the check is part of the first set-up
        async with gym.open("train", 0, timeout=3) as episode:
            await episode.call("bash", {"command": "echo 'sleep 1000' > run"})
            assert (await episode.finish()).reward == 0


async def test_an_agent_that_fills_its_memory_and_disk_is_not_evicted(sandboxed, tmp_path, monkeypatch):
    monkeypatch.setenv("GYMWRIGHT_SANDBOX_MEMORY_MB", "200")
    hog = "head -c 300M /dev/zero > large\n"
    hog += "python3 -c 'import time; x = b\"x\" * 85_000_000; time.sleep(0.5)'"
    task = write_task(tmp_path, test=f"bash run; {paying_for(ANSWERED)}", solve=f"{SOLVE}; touch run")
    assert (await outcome_of(task, f"cat > run <<'END'\n{hog}\nEND\nbash run")).reward == 0


PTRACE = """import ctypes, os
libc = ctypes.CDLL(None)
libc.ptrace(0x4206, 1, 0, 0x100000)  # seize it, so that it is killed when this process ends
"""


@pytest.mark.parametrize(
    "attack", ["prlimit --pid 1 --cpu=0:0", f"python3 -c '{PTRACE}'"], ids=["CPU limit", "ptrace"]
)
async def test_an_agent_that_kills_process_1_is_still_graded(backend, tmp_path, attack):
    orphans = f"for _ in $(seq 300); do (true &); done; : {uuid.uuid4().hex * 3000}"  # work for process 1
    outcome = await outcome_of(
        write_task(tmp_path, ON_DEBIAN), "echo 41 > answer", attack, orphans, "exit 200"
    )
    assert outcome.reward == 0
