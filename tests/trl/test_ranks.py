"""Two real ranks under `accelerate launch`, each with half of every group of four."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from gymwright.core.secrets import Redactor
from gymwright.runs import Store
from gymwright.runs.groups import groups_of
from tests.support.tasks import write_task
from tests.support.tiny import call, save_tiny_model

pytestmark = pytest.mark.scale

ROOT, LAUNCHED = Path(__file__).parents[2], Path(__file__).parent / "launched"
# Without --multi_gpu, which needs no GPU, accelerate starts one process.
LAUNCH = """-m accelerate.commands.launch --multi_gpu --num_processes 2 --num_machines 1 --main_process_port 0
    --mixed_precision no --dynamo_backend no --quiet""".split()
GROUP_SCORES = [0.01, 0.02, 0.03, 0.04]


class Launch:
    """One at a time, in a folder. Notes and output are those of the latest."""

    def __init__(self, folder):
        self.folder = folder
        self.config = save_tiny_model(folder / "model", [call("step"), *"àéîõü"])

    def command(self, target, *flags, **fields):
        config = json.dumps(self.config | {"per_device_train_batch_size": 2} | fields)
        own = ["--model", "model", "--store", "store", "--group", 4, "--config", config, "--json"]
        return ["-m", "gymwright", "train", LAUNCHED / target, *own, *flags]

    @contextmanager
    def started(self, arguments):
        variables = {
            "NOTES": str(self.folder / "notes"),
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]),
        }
        (self.folder / "notes").write_text("")
        with (self.folder / "stdout").open("w") as out, (self.folder / "stderr").open("w") as err:
            self.process = psutil.Popen(
                [sys.executable, *LAUNCH, *map(str, arguments)],
                **{"cwd": self.folder, "env": os.environ | variables, "stdout": out, "stderr": err},
                stdin=subprocess.DEVNULL,
            )
        try:
            yield self.process
            self.status = self.process.wait(150)
        finally:
            if self.process.is_running():
                for process in (*self.process.children(), self.process):
                    process.kill()

    def run(self, arguments):
        with self.started(arguments):
            pass

    def wait_for(self, condition):
        while not condition():
            assert self.process.poll() is None, self.stderr
            time.sleep(0.05)

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text()

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text()

    @property
    def report(self):
        assert self.status == 0, self.stderr
        return json.loads(self.stdout)

    def noted(self, what):
        """The values, for each rank."""
        notes = [json.loads(line) for line in (self.folder / "notes").read_text().split("\n")[:-1]]
        return [[n["value"] for n in notes if (n["what"], n["rank"]) == (what, rank)] for rank in (0, 1)]

    def assert_torn_down(self):
        for opened, closed in zip(self.noted("setup"), self.noted("teardown"), strict=True):
            assert opened and sorted(opened) == sorted(closed)
        assert "SIGKILL" not in self.stderr

    def assert_one_error(self, text):
        [error] = [line for line in self.stderr.splitlines() if line.startswith("error:")]
        assert text in error and self.status and not self.stdout and "SIGKILL" not in self.stderr


def training_groups(store, run):
    return [group for group in groups_of(store.rows(run)) if group[0].place.split == "train"]


@pytest.fixture
def launch(tmp_path):
    return Launch(tmp_path)


def test_the_tool_loop_makes_one_run_and_one_report(launch):
    launch.run(launch.command("relay.py:Relay", "--steps", 3, "--favour-signal"))
    report = launch.report
    # Five held-out tasks over two ranks, so one is played twice.
    assert report["before"] == report["after"] == {"reward": 2.5, "samples": 5, "invalid": 1}
    assert (report["rollouts"], report["invalid"], report["tasks_left_out"]) == (5 + 12 + 5, 2, 1)
    assert [sorted(tasks) for tasks in launch.noted("reference")] == [[0, 2, 4], [1, 3]]
    assert launch.noted("score_group") == [[4, 4, 4], []]
    with Store(launch.folder / "store") as store:
        [run] = store.runs()
        assert run.id == report["run"] and run.finished and len(store.rows(run)) == report["rollouts"]
        groups = training_groups(store, run)
        said = [[str(store.read(row.id)[1].answer) for row in group] for group in groups]
    assert [group[0].place.step for group in groups] == [0, 1, 2]
    for group in groups:
        assert [row.place.sample for row in group] == [0, 1, 2, 3]
        assert [row.group_score for row in group] == GROUP_SCORES
        assert [row.reward for row in group] == pytest.approx([0.01, 0.02, 1.03, 1.04])
        [(task, _)] = {(row.place.task, row.place.seed) for row in group}
        assert task != 3
    assert any(texts[:2] != texts[2:] for texts in said)
    for line in ("it has no audit", "leaving out 1 of 5 tasks", "step 2/3  reward 0.5"):
        assert launch.stderr.count(line) == 1, launch.stderr
    assert launch.stderr.count("1 of 5 rollouts are invalid") == 2
    # Rank 1 opens no episode for the other half of a group. One is spare, until it learns the held-out size.
    references, probe, held_out, training, spare = 2, 1, 2 * 3, 3 * 2, 1
    assert len(launch.noted("setup")[1]) == references + probe + held_out + training + spare
    launch.assert_torn_down()


def test_ctrl_c_ends_a_harness_run_which_resumes_and_keeps_each_ranks_snapshots(launch, sandboxed):
    flags = ["desk.py:Desk", "--use-harness", "--harness", "max_turns=3", "--eval-tasks", 3]
    with launch.started(launch.command(*flags, "--steps", 9999, save_steps=1)) as process:
        launch.wait_for(lambda: "step 3/" in launch.stderr)
        process.send_signal(signal.SIGINT)
    assert launch.status == 130 and "Traceback" not in launch.stderr, launch.stderr
    assert launch.stderr.count("stopped by SIGINT") == 1
    launch.assert_torn_down()
    saved = [
        int(path.name.removeprefix("checkpoint-")) for path in launch.folder.glob("checkpoints/checkpoint-*")
    ]
    steps = max(saved) + 1

    launch.run(launch.command(*flags, "--steps", steps, "--resume"))
    report = launch.report
    assert report["before"] == report["after"] == {"reward": 2, "samples": 3, "invalid": 1}
    played = launch.stderr.count("  reward ")
    assert played in (1, 2) and played < steps  # the last checkpoint may have been cut short
    assert (report["steps"], report["rollouts"]) == (steps, played * 4 + 3)
    with Store(launch.folder / "store") as store:
        groups = training_groups(store, store.run(report["run"]))
        assert [[row.group_score for row in group] for group in groups] == [GROUP_SCORES] * played
        for row in groups[0]:
            with store.snapshots.get(store.read(row.id)[1].states[-1]).open() as archive:
                [file] = [entry for entry in archive if entry.name.endswith("/rank")]
                assert int(archive.extractfile(file).read()) == row.place.sample // 2
    launch.assert_torn_down()


def test_too_many_invalid_rollouts_are_counted_over_both_ranks(launch):
    launch.run(
        launch.command("relay.py:Broken", "--eval-tasks", 0, per_device_train_batch_size=10, max_steps=50)
    )
    launch.assert_one_error("of the last 64 rollouts of broken were invalid")
    assert "step 3/" in launch.stderr and "step 4/" not in launch.stderr
    launch.assert_torn_down()


def test_an_error_on_one_rank_ends_both(launch):
    launch.run(launch.command("relay.py:Lopsided", "--eval-tasks", 0, "--steps", 9999))
    launch.assert_one_error("the tasks are gone")
    assert "Traceback" not in launch.stderr, launch.stderr
    launch.assert_torn_down()


def test_a_bad_flag_is_one_error(launch):
    launch.run(launch.command("relay.py:Relay", "--secret", "UNSET_VARIABLE"))
    launch.assert_one_error("is not set")


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    launch = Launch(tmp_path_factory.mktemp("own"))
    with launch.started([LAUNCHED / "own_trainer.py", launch.folder]) as process:
        launch.wait_for(lambda: all(launch.noted("stuck")))
        process.terminate()
    return launch


@pytest.mark.xdist_group("own trainer")
class TestOwnTrainer:
    def test_a_reward_on_one_rank_lowers_the_floor_on_both(self, own):
        assert own.noted("floor") == [[[-3, -3]], [[-3, -3]]]

    def test_a_group_whose_first_rank_has_no_prompt_is_invalid_on_both(self, own):
        assert own.noted("no prompt") == [[[None, None]], [[None, None]]]

    def test_a_mixs_groups_are_each_scored_whole_and_once(self, own):
        [first], [second] = own.noted("mix")
        assert first + second == pytest.approx([n // 6 + GROUP_SCORES[n % 4] for n in range(12)])
        assert [sizes[:2] for sizes in own.noted("score_group")] == [[4, 4], [4]]
        for name in "abc":
            with Store(own.folder / name) as store:
                [run] = store.runs()
                assert [row.group_score for row in store.rows(run)] == GROUP_SCORES

    def test_the_sampler_sees_and_draws_the_same_on_both(self, own):
        batches = [first + second for first, second in zip(*own.noted("drawn"), strict=True)]
        assert all(batch[::2] == batch[1::2] for batch in batches)
        [first], [second] = own.noted("weights")
        assert first == second and min(first) == 0.1
        assert len({task for batch in batches for task in batch}) > 1

    def test_a_rank_with_fewer_turns_generates_with_the_other(self, own):
        assert [len(calls) for calls in own.noted("generate")] == [3, 3]

    def test_what_cannot_work_is_refused_on_both(self, own):
        reasons = ["different tools", "--use-harness", "dispatch_batches"]
        for errors in own.noted("refused"):
            assert all(reason in error for reason, error in zip(reasons, errors, strict=True))

    def test_sigterm_ends_ranks_that_are_stuck_in_a_collective(self, own):
        assert own.status == 143 and own.stderr.count("stopped by SIGTERM") == 1
        own.assert_torn_down()


def test_ranks_on_two_machines_train_into_one_run(launch):
    for rank in (0, 1):
        shutil.copytree(launch.folder / "model", launch.folder / f"machine{rank}/model")
    command = launch.command(
        "desk.py:Desk", "--steps", 2, "--use-harness", "--harness", "max_turns=3", "--eval-tasks", 2
    )
    apart = [
        "unshare",
        *["--map-root-user"] * bool(os.geteuid()),
        "--net",
        "--pid",
        "--kill-child",
        "--mount-proc",
    ]
    variables = {
        "NOTES": "notes",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": str(ROOT),
    }
    done = subprocess.run(
        [*apart, "bash", LAUNCHED / "two_machines.sh", sys.executable, *map(str, command)],
        **{
            "cwd": launch.folder,
            "env": os.environ | variables,
            "capture_output": True,
            "text": True,
            "timeout": 170,
        },
    )
    assert done.returncode == 0, done.stderr
    assert (
        "setup" in (launch.folder / "machine1/notes").read_text()
        and not (launch.folder / "machine1/store").exists()
    )
    with Store(launch.folder / "machine0/store") as store:
        [run] = store.runs()
        groups = training_groups(store, run)
        assert run.finished and len(store.rows(run)) == json.loads(done.stdout)["rollouts"] == 2 + 8 + 2
        assert [[row.place.sample for row in group] for group in groups] == [[0, 1, 2, 3]] * 2
        states = [store.read(row.id)[1].states[-1] for group in groups for row in group]
        assert all(store.snapshots.get(state, Redactor({})).open() for state in states)


def test_the_ranks_share_the_hosts_limit_of_sandboxes(launch, sandboxed, monkeypatch, tmp_path):
    """Each rank holds two, so a limit of three would leave both waiting for ever."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    command = launch.command(write_task(tmp_path / "task"), "--steps", 1)
    monkeypatch.setenv("GYMWRIGHT_MAX_SANDBOXES", "3")
    launch.run(command)
    launch.assert_one_error("a batch keeps 4 episodes open, but this host may have 3 sandboxes")
    monkeypatch.setenv("GYMWRIGHT_MAX_SANDBOXES", "4")
    launch.run(command)
    assert (launch.report["rollouts"], launch.report["invalid"]) == (4, 0)
