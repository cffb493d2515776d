"""The commands of every day: listing and deleting runs, reasons for low rewards, and the project file."""

import json
import os
import pty
import threading

import pytest

from gymwright import Graded, ToolCall, Verdict, load
from gymwright.cli import COMMANDS, _flags_of
from gymwright.harness import Harness, Rollout
from gymwright.models import Scripted
from gymwright.runs import Evaluation, Store, evaluate, regrade
from gymwright.runs.deletion import delete_runs
from gymwright.runs.reasons import reason_for, reasons_of
from gymwright.runs.store import StoreError
from tests.support.commands import run
from tests.support.tasks import paying_for, write_task


def bash(command):
    return ToolCall(name="bash", input={"command": command})


async def test_deleting_frees_what_no_other_run_has(sandboxed, tmp_path):
    task = write_task(
        tmp_path / "task", solve="touch made", files={"tests/test.sh": paying_for("[ -e made ]")}
    )
    with Store() as store:
        async with load(task) as gym:
            large, small = [
                store.run((await evaluate(gym, Harness(Scripted([bash(command)])), store)).run)
                for command in ("head -c 3000000 /dev/urandom > made", "touch made")
            ]
            child = store.run((await regrade(store, small, gym)).summary.run)
            assert [each["run"] for each in json.loads(run("runs", "--json").stdout)] == [
                child.id,
                small.id,
                large.id,
            ]
            assert "--yes" in run("runs", "delete", large.id, input="y\n").stderr
            with store.writing(small), pytest.raises(StoreError, match="still running"):
                delete_runs(store, [large, small])
            assert len(store.runs()) == 3
            report = json.loads(run("runs", "delete", large.id, small.id, "--yes", "--json").stdout)
            assert report["freed_bytes"] > 2_900_000 and store.runs() == [child]
            middle = store.run((await regrade(store, child, gym)).summary.run)
            last = store.run((await regrade(store, middle, gym)).summary.run)
            with store.writing(last), pytest.raises(StoreError, match=f"still running {last.id}"):
                delete_runs(store, [middle])
            delete_runs(store, [middle])
            [row], [origin] = store.rows(last), store.rows(child)
            assert (row.reward, row.place.source, store.run(last.id).parent) == (1, origin.id, child.id)


def test_it_asks_before_it_deletes():
    run("eval", "example:echo", "--policy", "noop", "--num-tasks", "1")
    for answer, left in (b"\n", 1), (b"y\n", 0):
        ours, theirs = pty.openpty()
        os.write(ours, answer)
        asked = run("runs", "delete", "last", stdin=theirs).stderr
        os.close(ours), os.close(theirs)
        with Store() as store:
            assert "echo" in asked and len(store.runs()) == left


def test_a_snapshot_that_is_being_added_is_not_swept_up():
    with Store() as store:
        swept = threading.Event()
        sweep = threading.Thread(target=store.snapshots.keep_only, args=[lambda: swept.set() or ()])
        with store.snapshots.in_use():
            sweep.start()
            assert not swept.wait(0.2)
        sweep.join()
    assert swept.is_set()


@pytest.mark.parametrize(
    ("target", "turns", "reason"),
    [
        ("example:math", ["\\boxed{-7}"], "expected …"),
        ("example:echo", ["Hello."], "without calling a tool"),
        ("example:support", ["Which order?"] * 9, "ran out of turns"),
        (
            "example:support",
            [ToolCall(name="get_order", input={"order_id": 1})],
            "order looked up: not consulted",
        ),
    ],
)
async def test_rollouts_that_fail_alike_have_one_reason(target, turns, reason):
    with Store() as store:
        async with load(target) as gym:
            summary = await evaluate(
                gym, Harness(Scripted(turns), max_turns=3), store, Evaluation(num_tasks=4)
            )
        count, [found] = reasons_of(store, store.run(summary.run))
    assert (count, found.share) == (4, 1) and reason in found.text


@pytest.mark.parametrize(
    ("evidence", "reason"),
    [
        ("\x1b[31mFAILED\x1b[0m t.py::\x1b[1mtest_a\x1b[0m - no", "test_a failed"),
        ("FAILED t.py::inner\n== short test summary info ==\nFAILED t.py::A::test_a[x/y]", "test_a failed"),
        ("ERROR ../tests/test_a.py", "test_a.py failed"),
        ("FAILED t.py::other\n[1 of 9 tests went wrong: t.py::test_a (FAILED)]", "test_a failed"),
        ("t.py::test_a did not turn green\nFAILED t.py::other", "test_a failed"),
        ("no such file\n[no test was decided outside the tests' process]", "no such file"),
        ("([[1], [2]]) gave ['a']; expected [[1, 2]]", "(…) gave …; expected …"),
    ],
)
def test_a_reason_is_what_the_grader_went_by(evidence, reason):
    rollout = Rollout(outcome=Graded(0, [Verdict("tests", 0, evidence)]), final_message="Done.")
    assert reason_for(rollout) == f"tests: {reason}"


def test_eval_plays_a_task_by_its_name_and_says_why_it_failed(sandboxed, tmp_path):
    for name in "ab":
        write_task(tmp_path / "tasks" / name)
    done = run("eval", tmp_path / "tasks", "--policy", "noop", "--task", "b")
    assert "100%  it said and did nothing  (gymwright show 1" in done.stdout
    assert [row["place"]["task"] for row in json.loads(run("runs", "last", "--json").stdout)] == [1]
    assert "no task called 'c'" in run("eval", tmp_path / "tasks", "--policy", "noop", "--task", "c").stderr


async def test_show_has_the_turns_the_diff_and_the_graders_output(sandboxed, tmp_path):
    test = paying_for("[ -e made ]") + "\necho 'FAILED t.py::test_made - no'"
    task = write_task(tmp_path / "task", solve="touch made", files={"tests/test.sh": test})
    turns = [bash(r"echo plum > mad; seq 2000 > many; printf '\e[2J'; seq 5000"), "<think>Sure?</think>Done."]
    with Store() as store:
        async with load(task) as gym:
            summary = await evaluate(gym, Harness(Scripted(turns)), store)
        assert reasons_of(store, store.run(summary.run))[1][0].text == "tests: test_made failed"
    shown = run("show", "1").stdout
    parts = [
        "[calls bash]",
        "characters left out",
        "Sure?",
        "added '/app/mad'  +1 -0",
        "+plum",
        "test_made",
        "Reward: 0",
    ]
    places = [shown.index(part) for part in parts]
    assert places == sorted(places) and "\x1b" not in shown and "[2J" not in shown.split("[result]")[1]
    full = run("show", "--full").stdout
    assert all(line in full and line not in shown for line in ("\n    1000\n", "\n    +2000\n"))
    assert json.loads(run("show", "--json").stdout)["rollout"]["outcome"]["reward"] == 0
    assert "no rollout 9" in run("show", "9").stderr and "gymwright runs" in run("show", summary.run).stderr


PROJECT = """
policy = "noop"
port = 9000
num_tasks = 5

[eval]
target = "example:echo"
num-tasks = 2
json = true
harness = { max_turns = 7 }
"""


def test_flags_come_from_the_project_file_unless_they_are_given(tmp_path):
    (tmp_path / "gymwright.toml").write_text(PROJECT)
    done = run("eval", "--group", "3", "--policy", "reference", cwd=tmp_path)
    assert (json.loads(done.stdout)["rollouts"], json.loads(done.stdout)["mean_reward"]) == (6, 1)
    with Store() as store:
        assert store.run("last").settings["harness"]["max_turns"] == 7 and "gymwright.toml" in done.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[eval]\nnum_task = 1", "did you mean num-tasks"),
        ("modle = 'm'", "did you mean model"),
        ("[evl]\ngroup = 2", "did you mean eval"),
        ("group = [1, 2]", "one value"),
        ("group = 0", "--group"),
        ("group 2", "cannot read gymwright.toml"),
    ],
)
def test_a_mistake_in_it_is_named(tmp_path, text, message):
    (tmp_path / "gymwright.toml").write_text(text)
    done = run("eval", "example:echo", "--policy", "noop", cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr


def test_help_groups_the_flags():
    for name in COMMANDS:
        loose = [each for each in _flags_of(name).values() if each.param_type_name == "option"]
        assert sum(not each.rich_help_panel for each in loose) <= 3, name
