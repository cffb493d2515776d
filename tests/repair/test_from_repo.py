import json

import pytest

from gymwright.sandbox import get_backend
from gymwright.synthesis.candidates import Dropped, Planter
from gymwright.synthesis.journal import Entry
from gymwright.tasks.repair.folder import Runtime
from gymwright.tasks.repair.git import GitRepository
from tests.support.commands import run
from tests.support.repositories import NEW_TESTS, STATS, Repository, with_a_fix
from tests.support.tasks import play, reference_of, write_files

pytestmark = pytest.mark.usefixtures("sandboxed")


def make(count, folder):
    return run("new", "tasks", "--from-repo", "stats", "--num-tasks", count, "--image", "host", cwd=folder)


@pytest.mark.thorough
async def test_a_repository_becomes_tasks_and_a_second_run_goes_on(tmp_path):
    with_a_fix(tmp_path / "stats")
    assert make(1, tmp_path).returncode == 0
    [first] = (tmp_path / "tasks").glob("*/*/instruction.md")
    written = first.stat().st_mtime_ns
    done = make(4, tmp_path)
    assert done.returncode == 0 and first.stat().st_mtime_ns == written, done.stderr
    entries = map(json.loads, (tmp_path / "tasks/.journal.jsonl").read_text().splitlines())
    kept = [entry for entry in entries if entry["result"] == "kept"]
    assert len(kept) == 4 and {"bug", "commit"} <= {entry["kind"] for entry in kept}
    for entry in kept:
        task = tmp_path / "tasks" / entry["split"] / entry["name"]
        failing = json.loads((task / "tests/plan.json").read_text())["must_turn_green"]
        untouched, [seen] = await play(task, "cat tests/*.py stats.py; ls -A")
        assert untouched.reward == 0 and (await reference_of(task)).reward == 1
        assert STATS not in seen and ".git" not in seen
        assert not any(f"def {name.rpartition('::')[2]}(" in seen for name in failing)
        assert "stats.py:" not in (task / "instruction.md").read_text().replace("test_stats.py", "")


def test_a_project_that_cannot_give_tasks_is_refused_and_leaves_nothing(tmp_path):
    repository = Repository(tmp_path / "stats")
    repository.commit("Begin", {"stats.py": STATS})
    assert "no test module" in make(1, tmp_path).stderr
    repository.commit("Test", {"test_stats.py": "import missing"})
    assert "No module named 'missing'" in make(1, tmp_path).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["stats"]


async def test_a_bug_is_not_written_through_a_link_or_shown_by_its_time(tmp_path):
    repository = Repository(tmp_path / "stats")
    write_files(repository.folder, {"tests/test_stats.py": NEW_TESTS})
    (repository.folder / "tests/test_again.py").symlink_to("test_stats.py")
    head = repository.commit("Begin", {"stats.py": STATS})
    planter = await Planter.of(
        GitRepository(str(repository.folder)), head, get_backend(), Runtime("host"), tmp_path / "tree"
    )
    assert "tests/test_again.py" not in planter.sources
    edit = next(each for each in planter.mutations().values() if each.replacement.text == b"*")
    await planter.single("key", edit).write(task := tmp_path / "task")
    assert "def test_spread" in (task / "environment/tests/test_stats.py").read_text()
    assert len({path.lstat().st_mtime_ns for path in (task / "environment").rglob("*")}) == 1


async def test_bugs_are_combined_only_if_each_still_shows(tmp_path):
    repository = GitRepository(str(with_a_fix(tmp_path / "stats").folder))
    planter = await Planter.of(repository, "HEAD", get_backend(), Runtime("host"), tmp_path / "tree")

    async def planted(old, new):
        edits = planter.mutations().items()
        wanted, source = STATS.replace(old, new).encode(), planter.sources["stats.py"]
        key, edit = next(each for each in edits if source.replaced([each[1].replacement]) == wanted)
        draft = await planter.single(key, edit).write(tmp_path / key)
        return {edit: Entry(name=key, kind="bug", head="", failing=draft.failing)}

    first, second = await planted(") - min", ") + min"), await planted("return 0", "return 1")
    with pytest.raises(Dropped, match="hides another"):
        await planter.combined(first | second).write(tmp_path / "hidden")
    assert "assert spread([]) == ..." in (await planter.combined(second).write(tmp_path / "alone")).report
