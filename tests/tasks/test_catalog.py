"""In a large folder only the tasks that changed are read again, and nothing else shows it."""

import os
import shutil

import pytest

from gymwright import GymwrightError, load
from gymwright.tasks import catalog, index_cache
from gymwright.utils.cache import cache_folder
from tests.support.tasks import outcome_of, read_tasks, write_task

RUBRIC = '[[gymwright.rubric]]\nname = "said"\n'


@pytest.fixture
def reads(monkeypatch):
    monkeypatch.setattr(catalog, "MIN_CACHED_TASKS", 0)
    monkeypatch.setattr(index_cache, "SETTLED_NS", 0)
    seen, real = [], catalog._read_task
    monkeypatch.setattr(catalog, "_read_task", lambda *given: seen.append(given[1]) or real(*given))
    return seen


@pytest.fixture
def folder(tmp_path):
    write_task(tmp_path / "set/a", '[task]\nname = "own"\n[verifier]\ntimeout = 1')
    write_task(tmp_path / "set/b", f'{RUBRIC}verifier = "number"\nexpected = 3', files={"environment/x": "1"})
    write_task(tmp_path / "set/test/c")
    return tmp_path / "set"


async def seen_in(folder, caplog, **options):
    caplog.clear()
    async with load(folder, **options) as gym:
        places = [(s.name, n) for s in await gym.splits() for n in range(await gym.num_tasks(s.name))]
        tasks = [(place, await gym.task(*place), await gym.task_digest(*place)) for place in places]
        return (
            gym.info,
            gym.left_out,
            tasks,
            await gym.tools(),
            caplog.messages,
            read_tasks(folder, **options),
        )


def same_size_and_time(file):
    before = file.stat()
    file.write_text("2")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def described(seen):
    return seen[:-1], [(task.name, task.steps, task.rubric and task.rubric.digest) for task in seen[-1]]


EDITS = {
    "nothing": (lambda folder: None, []),
    "a file": (lambda folder: same_size_and_time(folder / "b/environment/x"), ["b"]),
    "a mode": (lambda folder: (folder / "b/environment/x").chmod(0o755), ["b"]),
    "a removed file": (lambda folder: (folder / "a/solution/solve.sh").unlink(), ["a"]),
    "an empty folder": (lambda folder: (folder / "a/steps/one").mkdir(parents=True), ["a"]),
    "a link": (lambda folder: (folder / "a/tests/link").symlink_to("../task.toml"), ["a"]),
    "a name that is taken": (lambda folder: write_task(folder / "own"), ["own"]),
    "a new split": (lambda folder: (folder / "a").rename(folder / "test/a"), ["test/a"]),
    "a removed task": (lambda folder: shutil.rmtree(folder / "b"), []),
}


@pytest.mark.parametrize(("edit", "read_again"), EDITS.values(), ids=EDITS)
async def test_the_cache_gives_what_reading_gives(edit, read_again, folder, reads, caplog):
    await seen_in(folder, caplog)
    edit(folder)
    reads.clear()
    cached = await seen_in(folder, caplog)
    assert reads == read_again
    shutil.rmtree(cache_folder("indexes"))
    assert described(cached) == described(await seen_in(folder, caplog))


async def test_a_task_that_breaks_is_refused_each_time(folder, reads, caplog):
    await seen_in(folder, caplog)
    (folder / "a/instruction.md").write_text("")
    for _ in range(2):
        assert (await seen_in(folder, caplog, skip_unsupported=True))[1][0].what == "task a"
        with pytest.raises(GymwrightError, match=r"task a: instruction\.md is empty"):
            load(folder)


async def test_options_and_variables_are_followed_and_no_value_is_saved(folder, reads, caplog, monkeypatch):
    write_task(folder / "a", '[environment.env]\nKEY = "${SOME_KEY:-none}"')
    write_task(folder / "b", f'{RUBRIC}verifier = "judge"\ncriterion = "Is it kind?"')
    assert (await seen_in(folder, caplog))[-1][0].spec.env == {"KEY": "none"}
    for value in ("", "first-secret", "second-secret"):
        for name in ("SOME_KEY", "GYMWRIGHT_JUDGE_MODEL"):
            monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name, raising=False)
        a, b, _ = (await seen_in(folder, caplog, allow_env=["SOME_KEY"]))[-1]
        assert a.spec.env == {"KEY": value or "none"}
        assert getattr(b.rubric.entries[0].check.model, "model", "") == value
    assert not any(b"-secret" in file.read_bytes() for file in cache_folder("indexes").iterdir())
    assert (await seen_in(folder, caplog, network="open"))[-1][2].steps[0].network.mode == "open"


async def test_a_task_is_not_kept_if_its_stamp_could_miss_an_edit(folder, reads, caplog, monkeypatch):
    (folder / "a/tests/.harborignore").symlink_to(folder.parent / "rules")
    await seen_in(folder, caplog)
    assert reads == ["a", "b", "test/c", "a"]
    monkeypatch.setattr(index_cache, "SETTLED_NS", 3600 * 10**9)
    assert (
        index_cache.folder_stamp(str(folder / "b")) is index_cache.file_stamp(folder / "b/task.toml") is None
    )


async def test_a_task_from_the_cache_is_played_and_trusted_as_its_files_are(tmp_path, reads):
    task = write_task(tmp_path / "set/a")
    async with load(task.parent) as gym:
        before = await gym.task_digest("train", 0)
    assert (await outcome_of(task.parent, "echo 42 > /app/answer")).reward == 1
    gym = load(task.parent)
    (task / "tests/more").touch()
    async with gym:
        assert await gym.task_digest("train", 0) != before and reads == ["a"]
