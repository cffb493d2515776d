import asyncio
import json
import shutil

import pytest

from gymwright import GymwrightError, Invalid, load
from tests.support.commands import run
from tests.support.engine import IMAGE, NAME
from tests.support.engine import run as run_program
from tests.support.tasks import ON_DEBIAN, outcome_of, play, write_files, write_task

pytestmark = pytest.mark.usefixtures("sandboxed")

ENVIRONMENT = (
    "from gymwright.examples.echo import EchoEnvironment\n\nclass Mine(EchoEnvironment):\n    pass\n"
)


def lock(target, *flags):
    done = run("lock", target, "--json", *flags)
    return done.returncode, json.loads(done.stdout)


@pytest.fixture
def locked(tmp_path):
    write_task(tmp_path / "tasks/a", files={"environment/data": "1"})
    assert lock(tmp_path / "tasks", "--seed", 7)[1]["unpinned"] == ["a"]
    return tmp_path / "tasks"


async def test_a_copy_of_a_locked_folder_runs_with_its_seed(locked, tmp_path):
    copy = shutil.copytree(locked, tmp_path / "copy")
    write_files(copy, {"a/README.md": "notes", "a/task.toml": "# a remark\nmetadata.level = 1"})
    assert (await play(copy, "echo $GYMWRIGHT_SEED"))[1] == ["7"]


async def test_a_run_on_a_drifted_folder_stops_and_names_each_change(locked):
    changes = {
        "environment/data": "world: environment/data changed",
        "instruction.md": "world: instruction.md changed",
        "tests/more": "tests: tests/more was added",
        "solution/solve.sh": "reference: solution/solve.sh changed",
    }
    write_files(locked / "a", dict.fromkeys(changes, "2") | {"task.toml": "verifier.timeout_sec = 5"})
    write_task(locked / "b")
    expected = {
        "b: was added",
        "a: rubric: task.toml [verifier] was added",
        *(f"a: {c}" for c in changes.values()),
    }
    with pytest.raises(GymwrightError, match="has drifted") as raised:
        await outcome_of(locked)
    assert {line.strip() for line in str(raised.value).splitlines()[1:]} == expected
    served = run("serve", locked, "--port", 0)
    assert served.returncode == 2 and "tests/more was added" in served.stderr
    status, report = lock(locked, "--check")
    assert (status, set(report["changes"])) == (1, expected)
    assert lock(locked)[1]["seed"] == 7 and lock(locked, "--check")[0] == 0


def test_a_held_out_task_that_moves_into_training_is_a_drift(tmp_path):
    write_task(tmp_path / "train/a"), write_task(tmp_path / "test/b", 'task.name = "org/b"')
    lock(tmp_path)
    (tmp_path / "test/b").rename(tmp_path / "train/b")
    assert lock(tmp_path, "--check", "--seed", 5)[1]["changes"] == [
        "org/b: place: split changed",
        "the seed was 0",
    ]


async def test_tests_that_change_during_a_locked_run_give_no_reward(locked):
    async with load(locked) as gym, gym.open("train", 0) as episode:
        write_files(locked, {"a/tests/test.sh": "echo 1 > /logs/verifier/reward.txt"})
        outcome = await episode.finish()
    assert isinstance(outcome, Invalid) and "changed during the run" in outcome.reason


async def test_an_image_is_pinned_by_its_digest_which_both_back_ends_agree_on(with_engine, tmp_path):
    tag = "localhost/moving:1"
    run_program(NAME, "tag", IMAGE, tag)
    task = write_task(tmp_path / "task", ON_DEBIAN.replace(IMAGE, tag))
    assert lock(task)[1]["unpinned"] == [] and lock(task, "--check", "--sandbox", NAME)[0] == 0
    context = write_files(tmp_path / "next", {"Dockerfile": f"FROM {IMAGE}\nENV MOVED=1\n"})
    await asyncio.to_thread(run_program, NAME, "build", "--tag", tag, context)
    with pytest.raises(GymwrightError, match="task: image: agent changed"):
        await outcome_of(task, sandbox=NAME)


def test_a_python_environment_is_locked_by_its_code(tmp_path):
    file = write_files(tmp_path, {"mine.py": ENVIRONMENT}) / "mine.py"
    assert lock(file)[1]["file"] == str(tmp_path / "mine.lock")
    file.write_text(ENVIRONMENT.replace("pass", "reward_floor = -1"))
    assert lock(file, "--check")[1]["changes"] == ["mine: code: mine.py changed"]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("<<<<<<< ours", "cannot be read"),
        ("[]", "cannot be read"),
        ("{}", r"\(seed is missing\)"),
        ('{"format": 2}', "upgrade"),
    ],
)
async def test_a_lock_that_cannot_be_read_stops_the_run(tmp_path, content, said):
    with pytest.raises(GymwrightError, match=said):
        await outcome_of(write_task(tmp_path, files={"gymwright.lock": content}))


async def test_a_lock_of_format_1_still_holds(tmp_path, request):
    task = write_task(tmp_path / "task", "verifier.timeout_sec = 5", files={"environment/data": "1"})
    shutil.copy(request.path.with_name("format-1.lock"), task / "gymwright.lock")
    assert (await play(task, "echo $GYMWRIGHT_SEED"))[1] == ["3"]
