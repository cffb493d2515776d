"""Git repositories written for a test."""

import os
import subprocess
from pathlib import Path

from tests.support.tasks import write_files

STATS = """def mean(values):
    return sum(values) / len(values)


def spread(values):
    if not values:
        return 0
    return max(values) - min(values)
"""
BUGGY_STATS = STATS.replace(") / len", ") // len")
OLD_TESTS = """from stats import mean, spread


def test_whole():
    assert mean([2, 4]) == 3


def test_spread():
    assert spread([3, 10, 4]) == 7
    assert spread([]) == 0
"""
NEW_TESTS = (
    OLD_TESTS
    + """

def test_half():
    assert mean([1, 2]) == 1.5


def test_quarter():
    assert mean([1, 0, 0, 0]) == 0.25
"""
)


class Repository:
    def __init__(self, folder, day="2024-06-01"):
        self.folder, self.day = Path(folder), day

    def git(self, *words):
        who = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
        dated = os.environ | {"GIT_COMMITTER_DATE": f"{self.day}T12:00:00Z"}
        return subprocess.check_output(["git", *who, *words], cwd=self.folder, env=dated, text=True)

    def commit(self, message, files):
        """Gives the new commit's id."""
        write_files(self.folder, files)
        self.git("init", "--quiet"), self.git("add", "--all"), self.git("commit", "--quiet", "-m", message)
        return self.git("rev-parse", "HEAD").strip()


def with_a_fix(folder):
    """A project whose last commit fixes `mean`."""
    repository = Repository(folder)
    repository.commit("Begin", {"stats.py": BUGGY_STATS, "tests/test_stats.py": OLD_TESTS})
    repository.commit("Keep the mean's fraction", {"stats.py": STATS, "tests/test_stats.py": NEW_TESTS})
    return repository
