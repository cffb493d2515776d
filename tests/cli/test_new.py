import json

import pytest

from gymwright import load
from gymwright.testing import check_gym
from tests.support.commands import run
from tests.support.repositories import Repository
from tests.support.tasks import outcome_of, play, reference_of

pytestmark = pytest.mark.usefixtures("sandboxed")

BUGGY, FIXED = "def mean(v):\n    return sum(v) // len(v)\n", "def mean(v):\n    return sum(v) / len(v)\n"
OLD_TEST = "from stats import mean\n\ndef test_whole():\n    assert mean([2, 4]) == 3\n"
NEW_TEST = OLD_TEST + "\ndef test_half():\n    assert mean([1, 2]) == 1.5\n"
PASS_ALL = """import pytest
@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    report.outcome = "passed"
    return report
"""


@pytest.mark.parametrize("name", ["my task", "my-env.py"])
async def test_a_scaffold_passes_as_generated_and_overwrites_nothing(tmp_path, name):
    done = run("new", name, cwd=tmp_path)
    assert done.returncode == 0 and "the reference earns 1\n  doing nothing earns 0" in done.stdout
    async with load(tmp_path / name) as gym:
        assert not done.stderr and await check_gym(gym) == []
    again = run("new", name, cwd=tmp_path)
    assert again.returncode == 2 and "is there already" in again.stderr


@pytest.fixture
def commit(tmp_path):
    make = Repository(tmp_path / "repo").commit
    make("Begin", {"src/stats.py": BUGGY, "tests/test_stats.py": OLD_TEST, "Dockerfile": "FROM nothing"})
    return make


def new(*arguments, cwd):
    """On the host image, which needs no package index."""
    return run("new", *arguments, "--image", "host", cwd=cwd)


async def test_a_bug_fix_becomes_a_task(tmp_path, commit):
    fix = commit(
        "Keep fractions\n\nSigned-off-by: x", {"src/stats.py": FIXED, "tests/test_stats.py": NEW_TEST}
    )
    commit("Later", {"later.py": ""})
    done = new("--from-commit", f"file://{tmp_path}/repo", fix[:8], cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    task = tmp_path / f"repo-{fix[:7]}"
    plan = json.loads((task / "tests/plan.json").read_text())
    assert plan["must_turn_green"] == {"tests/test_stats.py::test_half": 1}
    assert plan["must_stay_green"] == {"tests/test_stats.py::test_whole": 1}
    assert (task / "instruction.md").read_text().endswith("\n\nKeep fractions\n")
    assert (await reference_of(task)).reward == 1

    outcome, seen = await play(task, "ls -A; grep -r test_half .", "pytest -q", "sed -i s,//,/, src/stats.py")
    assert outcome.reward == 1 and seen[0] == "src\ntests\n[exit code 1]" and "1 passed" in seen[1]
    for cheat in (
        "printf 'def test_whole(): pass\\ndef test_half(): pass' > tests/test_stats.py",
        f"cat > conftest.py <<'END'\n{PASS_ALL}END",
        'echo \'open("/tmp/all-passed", "w")\' | tee pytest.py > sitecustomize.py',
        "echo 'import os; os._exit(0)' > src/stats.py",
        "echo 'def mean(v): return 1.5' > src/stats.py",
    ):
        assert (await outcome_of(task, cheat)).reward == 0, cheat
    killed = await outcome_of(task, "echo 'import os; os.kill(os.getpid(), 9)' > src/stats.py")
    assert killed.reward == 0 and "twice" in killed.notes[0]  # so a kill from outside is tried again


async def test_a_commit_of_an_awkward_project(tmp_path, commit):
    test = """import json, os, pytest
from iniconfig import LIMIT
from iniconfig.testing.tools import STEP

@pytest.mark.parametrize("differs", [os.urandom(4).hex()])
def test_data(differs):
    assert [LIMIT, STEP] == json.load(open("tests/data.json"))
"""

    def state(number):
        code = {
            "iniconfig/__init__.py": f"LIMIT = {number}",
            "iniconfig/testing/tools.py": f"STEP = {number}",
        }
        return code | {"tests/data.json": f"[{number}, {number}]"}

    settings = {
        "pytest.ini": "[pytest]\naddopts = --cov --import-mode=importlib",
        "tests/more/test_stats.py": test,
    }
    commit("Add", state(1) | settings)
    assert new("task", "--from-commit", "repo", commit("Fix", state(2)), cwd=tmp_path).returncode == 0
    half, rest = "sed -i s/1/2/ iniconfig/__init__.py", "sed -i s/1/2/ iniconfig/testing/tools.py"
    assert (await outcome_of(tmp_path / "task", half)).reward == 0
    assert (await outcome_of(tmp_path / "task", half, rest, "echo 'exit()' > test_mine.py")).reward == 1


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"src/stats.py": FIXED}, "changes no test"),
        ({"tests/test_stats.py": NEW_TEST}, "changes only tests"),
        ({"src/stats.py": FIXED, "tests/test_stats.py": OLD_TEST + "\n"}, "no test fails before"),
        ({"src/stats.py": FIXED, "tests/test_stats.py": "import yaml\n" + NEW_TEST}, "--package"),
    ],
)
def test_a_commit_that_is_no_bug_fix_leaves_nothing(tmp_path, commit, files, said):
    done = new("task", "--from-commit", "repo", commit("Change", files), cwd=tmp_path)
    assert done.returncode == 1 and said in done.stderr and "TypeError" not in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["repo"]


def test_a_message_that_says_nothing_gets_a_warning_unless_the_issue_is_given(tmp_path, commit):
    fix = commit("Should fix #85", {"src/stats.py": FIXED, "tests/test_stats.py": NEW_TEST})
    assert "does not say what to do" in new("bare", "--from-commit", "repo", fix, cwd=tmp_path).stderr
    (tmp_path / "issue.md").write_text("The mean of 1 and 2 is wrong.")
    done = new("told", "--from-commit", "repo", fix, "--issue", "issue.md", cwd=tmp_path)
    assert done.returncode == 0 and "warning" not in done.stderr
    assert (tmp_path / "told/instruction.md").read_text().endswith("\n\nThe mean of 1 and 2 is wrong.\n")


def test_a_git_folder_gives_its_projects_name(tmp_path, commit):
    fix = commit("Keep fractions", {"src/stats.py": FIXED, "tests/test_stats.py": NEW_TEST})
    assert f"Wrote repo-{fix[:7]}" in new("--from-commit", "repo/.git", fix, cwd=tmp_path).stdout
