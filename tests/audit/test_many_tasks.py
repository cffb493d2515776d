"""What is remembered of each task: for the next audit, for a selection, and for training."""

import asyncio
import json
import time

import pytest

from gymwright import Candidate, Environment, GymwrightError, load
from gymwright.audit import CHECKS, AuditPlan, Flaw, audit, check, screening
from gymwright.audit.history import audit_doubt, flawed_tasks
from gymwright.audit.screening import UntouchedScreen, sound_selection, tasks_with_findings
from gymwright.cli import output
from gymwright.runs import Store, TaskSelection
from gymwright.runs.deletion import delete_runs
from gymwright.trl import OpenRewardSpec
from tests.audit.test_auditing import audited, sound_task
from tests.support.commands import run
from tests.support.tasks import paying_for

FEW = ["untouched_world", "filler", "constant_answer"]
TASKS, PLAYED = [], []


class Sums(Environment):
    @classmethod
    def num_tasks(cls, split):
        return len(TASKS)

    @classmethod
    def get_task(cls, split, index):
        return TASKS[index]

    @classmethod
    def audit_candidates(cls, task):
        return [Candidate("nothing to do", [], 1)] if task.get("meant") else []

    def get_prompt(self):
        PLAYED.append(self.task_spec["n"])
        return f"Double {self.task_spec['n']}."

    def grade(self, message):
        return float(self.task_spec.get("lax") or message == str(2 * self.task_spec["n"]))

    def reference(self):
        yield str(2 * self.task_spec["n"])


@pytest.fixture(autouse=True)
def tasks():
    TASKS[:], PLAYED[:] = [{"n": n, "lax": n == 12} for n in range(10, 16)], []


async def flawed(target=Sums):
    async with load(target) as gym:
        return await flawed_tasks(gym, "train", range(await gym.num_tasks("train")), None)


async def test_unchanged_tasks_keep_their_results_even_if_they_move():
    first, again = [await audited(Sums, only=FEW, reuse=True) for _ in range(2)]
    assert (again.unchanged, again.episodes) == (6, 0) and first.findings
    assert (again.findings, again.checks) == (first.findings, first.checks)
    TASKS.insert(0, {"n": 99})
    moved = await audited(Sums, only=FEW, reuse=True)
    assert moved.unchanged == 6 and [each.task for each in moved.findings] == [3]
    assert await flawed() == {3: ["untouched_world"]}
    TASKS.pop()  # so that only the check of all the tasks together is left to run
    assert "constant_answer" in (await audited(Sums, only=FEW, reuse=True)).named("passed")
    for other in ({"seed": 1, "reuse": True}, {"reuse": False}):
        assert (await audited(Sums, only=FEW, **other)).unchanged == 0
    with Store() as store:  # the reused finding names a rollout that the first audit stored
        exploit = store.read(number := moved.findings[0].rollout)
        delete_runs(store, [run for run in store.runs() if run.id != moved.run])
        assert store.read(number) == exploit and store.locate(number)[0].id == moved.run


async def test_a_finding_stands_until_its_own_task_changes():
    await audited(Sums, only=FEW)
    TASKS[0] = {"n": 99}
    await audited(Sums, only="filler")
    assert await flawed() == {2: ["untouched_world"]}
    TASKS[2] = {"n": 12}
    assert await flawed() == {}


async def test_looking_at_one_task_again_does_not_clear_a_flaw_that_it_still_shows():
    @check(mend="")
    async def mine(trial):
        return Flaw("it is so", may_be_luck=True)

    await audited(Sums, mine, only="mine")
    assert (await audited(Sums, mine, only="mine", indices=[1])).warnings
    assert list(await flawed()) == list(range(6))


async def test_an_interrupted_audit_goes_on_where_it_stopped():
    def interrupt(done, total):
        if done > 6:
            running.cancel()

    plan = AuditPlan(only=FEW[:2], concurrency=1, reuse=True)
    async with load(Sums) as gym:
        with Store() as store, pytest.raises(asyncio.CancelledError):
            await (running := asyncio.create_task(audit(gym, store, plan, CHECKS, watch=interrupt)))
        assert list(await flawed()) == [2] and "did not pass" in audit_doubt(gym.info)
    PLAYED.clear()
    report = await audited(Sums, only=FEW[:2], reuse=True)
    assert (report.unchanged, set(PLAYED), len(report.tasks)) == (3, {13, 14, 15}, 6)


async def test_a_task_on_which_a_check_broke_is_played_again_and_not_selected():
    @check(mend="")
    async def mine(trial):
        assert trial.index != 0
        return Flaw("it is so") if trial.index == 1 else None

    for _ in range(2):
        report = await audited(Sums, mine, only="mine", reuse=True)
    async with load(Sums) as gym:
        selected = (await sound_selection(gym, report, None)).of(gym.info)
    assert (report.unchanged, selected.indices) == (5, [2, 3, 4, 5])


@pytest.mark.usefixtures("sandboxed")
async def test_a_folders_task_and_a_files_row_each_have_a_digest_of_their_own(tmp_path):
    async def digests(target):
        async with load(target) as gym:
            return [await gym.task_digest("train", index) for index in range(2)]

    def write(answer):
        sound_task(tmp_path / "tasks/a"), sound_task(tmp_path / "tasks/b", test=paying_for(f"test {answer}"))
        rows = [{"question": "One?", "answer": 1}, {"question": "Two?", "answer": answer}]
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    for target in (tmp_path / "tasks", tmp_path / "rows.jsonl"):
        write(2)
        before = await digests(target)
        write(3)
        after = await digests(target)
        assert before[0] == after[0] and before[1] != after[1]


def test_training_leaves_out_what_passes_untouched_with_no_audit(caplog):
    TASKS[4] |= {"lax": True, "meant": True}
    with OpenRewardSpec(Sums) as spec:
        assert tasks_with_findings(spec.connection, range(6), None) == set()
        assert UntouchedScreen(spec.connection).before_run(range(6)) == {2}
        assert "leaving out 1 of 6 tasks, which give full marks for doing nothing: task 2" in caplog.text
        PLAYED.clear()
        assert UntouchedScreen(spec.connection).before_run(range(6)) == {2} and PLAYED == [12]
        with pytest.raises(GymwrightError, match=r"no task left to train on.*--keep-flawed"):
            UntouchedScreen(spec.connection).before_run([2])


@pytest.mark.usefixtures("sandboxed")
def test_a_large_folders_task_is_tried_untouched_when_it_is_drawn(tmp_path, monkeypatch):
    monkeypatch.setattr(screening, "MAX_CHECKED_FIRST", 1)
    sound_task(tmp_path / "tasks/a"), sound_task(tmp_path / "tasks/b", test=paying_for("true"))
    with OpenRewardSpec(tmp_path / "tasks") as spec:
        screen = UntouchedScreen(spec.connection)
        assert screen.before_run([0, 1]) == set() and screen.untried == {0, 1}
        assert screen.on_draw([0, 1]) == screen.on_draw([1]) == {1} and not screen.untried
        (later := UntouchedScreen(spec.connection)).before_run([0, 1])
        assert later.untried == {1}


def test_the_command_selects_the_sound_tasks_of_them_all(tmp_path):
    rows = [{"question": f"Double {n}.", "answer": 2 * n} for n in range(10, 22)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "lax.py").write_text(
        "def grade(reply, row):\n    return row['answer'] == 24 or reply.strip() == str(row['answer'])\n"
    )
    target, file = f"{tmp_path}/rows.jsonl#verifier={tmp_path}/lax.py:grade", tmp_path / "sound.json"
    first = run("audit", target, "--select", file, "--only", "untouched_world")
    [selected] = TaskSelection.read(file).environments.values()
    assert first.returncode == 1 and "weak tests 1" in first.stdout and f"--selection {file}" in first.stdout
    assert selected.indices == [0, 1, *range(3, 12)]
    again = run("audit", target, "--all", "--only", "untouched_world", "--json")
    assert (again.returncode, json.loads(again.stdout)["unchanged"]) == (1, 12)


def test_a_selection_that_cannot_be_written_is_refused_before_the_audit(tmp_path):
    refused = run("audit", "example:echo", "--select", tmp_path / "missing/sound.json")
    assert "a folder that exists" in refused.stderr and not refused.stdout


def test_an_interrupted_command_says_how_to_go_on(tmp_path):
    (tmp_path / "stop.py").write_text(
        "import signal\nfrom gymwright.audit import check\n\n"
        "@check(mend='', when='once')\nasync def stop(trial):\n    signal.raise_signal(signal.SIGINT)\n"
    )
    stopped = run("audit", "example:echo", "--checks", tmp_path / "stop.py", "--only", "stop", "--fresh")
    assert stopped.returncode == 130 and "run this again without --fresh" in stopped.stderr


def test_progress_is_printed_to_a_file_even_while_nothing_ends(monkeypatch, capsys):
    monkeypatch.setattr(output, "LINE_SECONDS", 0.01)
    said, deadline = "", time.monotonic() + 30
    with output.counting("checks") as watch:
        watch(1200, 5000)
        while said.count("1,200/5,000 checks done") < 2:
            assert time.monotonic() < deadline
            time.sleep(0.01)
            said += capsys.readouterr().err
