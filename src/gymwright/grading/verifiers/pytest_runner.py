"""Runs in a sandbox, in the project's folder: puts the true tests in place of the agent's, and runs them."""

from __future__ import annotations

import base64
import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

STARTED, REPORT = "gymwright: started", "gymwright: passed "
NO_PYTEST = 'it is not installed; for the host image, add packages = ["pytest"]'

SETTINGS = (
    "conftest.py pytest.ini .pytest.ini pytest.toml .pytest.toml pyproject.toml tox.ini setup.cfg".split()
)
"""These can change what passing means."""
START_UP_HOOKS = ["sitecustomize.py", "usercustomize.py", "*.pth", "*.pyc"]


class Outcomes:
    """A pytest plug-in that records how each test ended: `passed`, `failed`, `skipped` or `xfailed`."""

    def __init__(self) -> None:
        self.statuses: dict[str, str] = {}
        self._failed: set[str] = set()

    def pytest_itemcollected(self, item: Any) -> None:
        """Record a test as failed, until it has run."""
        self.statuses[item.nodeid] = "failed"

    def pytest_runtest_logreport(self, report: Any) -> None:
        """Record the result of a test's set-up, call or teardown."""
        if report.failed or report.nodeid in self._failed:
            self._failed.add(report.nodeid)
            self.statuses[report.nodeid] = "failed"
        elif report.skipped:
            self.statuses[report.nodeid] = "xfailed" if hasattr(report, "wasxfail") else "skipped"
        elif report.passed and report.when == "call":
            self.statuses[report.nodeid] = "passed"

    def pytest_collectreport(self, report: Any) -> None:
        """Record a module that could not be collected, or that skips itself."""
        if not report.passed:
            self.statuses[report.nodeid] = report.outcome


def guarded(paths: Iterable[str]) -> Iterator[Path]:
    """Yield the files whose submitted versions must not count: these paths, settings and start-up hooks."""
    for path in paths:
        yield from list(Path().glob(path)) if "*" in path else [Path(path)]
    for pattern in (*SETTINGS, *START_UP_HOOKS):
        yield from list(Path().rglob(pattern))


def restore(paths: Iterable[str], files: Mapping[str, bytes], kept: Iterable[str] = ()) -> None:
    """Remove everything that is guarded, and write the true files in its place. What is `kept` stays."""
    files = {**files, **{name: Path(name).read_bytes() for name in kept if Path(name).is_file()}}
    for name in files:
        for folder in reversed(Path(name).parents):
            if folder.is_symlink() or folder.is_file():
                folder.unlink()
    for path in (*guarded(paths), *map(Path, files)):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif os.path.lexists(path):
            path.unlink()
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)
        Path(name).chmod(0o755 if content.startswith(b"#!") else 0o644)


def run(
    targets: Sequence[str], own_modules: Sequence[str] = (), plugins: Sequence[object] = ()
) -> dict[str, str]:
    """Run pytest, and return how each test that it collected ended."""
    import pytest  # before the project is on the path, where it could be replaced

    outcomes, project = Outcomes(), Path.cwd()

    class ProjectOnPath:
        """Only once plug-ins are loaded, so that the project cannot bring its own."""

        @pytest.hookimpl(tryfirst=True)
        def pytest_load_initial_conftests(self) -> None:
            sys.path[:0] = [str(project / "src"), str(project)]
            for name in list(sys.modules):  # pytest may itself use an installed copy of the project
                if name.partition(".")[0] in own_modules:
                    del sys.modules[name]

    # The project's own options may need plug-ins that are not here.
    flags = [f"--rootdir={project}", *"-q --tb=line -o addopts= --continue-on-collection-errors".split()]
    settings = [Path(name) for name in SETTINGS if Path(name).is_file()]
    if any(re.search(rb"import-mode\W+importlib", file.read_bytes()) for file in settings):
        flags.append("--import-mode=importlib")
    pytest.main([*flags, *targets], plugins=[outcomes, ProjectOnPath(), *plugins])
    return outcomes.statuses


def save(paths: Iterable[str]) -> dict[str, str]:
    """Return the content of every guarded file, in base64 and by its path."""
    files = [file for path in guarded(paths) for file in (path, *path.rglob("*")) if file.is_file()]
    return {
        str(file): base64.b64encode(file.read_bytes()).decode() for file in files if file.suffix != ".pyc"
    }


def main(job: Mapping[str, Any]) -> None:
    """Print the guarded files if the job has none. Otherwise restore those that it has, and run the tests."""
    if "files" not in job:
        print(REPORT + json.dumps(save(job["paths"])) if find_spec("pytest") else NO_PYTEST)
        return
    files = {name: base64.b64decode(content) for name, content in job["files"].items()}
    restore(job["paths"], files, job["kept"])
    if job["guard"]:
        sys.path.insert(0, job["guard"])
        sys.modules.pop("sitecustomize", None)
        __import__("sitecustomize")
    print(STARTED, flush=True)
    print(f"\n{REPORT}{json.dumps(run(job['targets']))}", flush=True)
    os._exit(0)  # without the code's exit hooks, or its threads


if __name__ == "__main__":
    main(json.load(sys.stdin))
