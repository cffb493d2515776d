"""Put the hidden tests in place of the agent's, run them, and mark whether all that must pass did."""

import json
import re
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest  # before the project is on the path, where it could be replaced

HERE, PROJECT = Path(__file__).parent, Path("/app")
PLAN = json.loads((HERE / "plan.json").read_text())


class Outcomes:
    def __init__(self) -> None:
        self.passed: set[str] = set()
        self.failed: set[str] = set()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self.failed.add(report.nodeid)
        elif report.passed and report.when == "call":
            self.passed.add(report.nodeid)


def restore_tests() -> None:
    """Settings and conftest.py files can change what passing means, so only the commit's own are kept."""
    for name in PLAN["protected"]:
        for path in list(PROJECT.rglob(name)):
            remove(path)
    for source in (path for path in (HERE / "files").rglob("*") if not path.is_dir()):
        target = PROJECT / source.relative_to(HERE / "files")
        for folder in reversed(target.parents):
            if folder.is_symlink() or folder.is_file():
                folder.unlink()
        remove(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target, follow_symlinks=False)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def main() -> None:
    restore_tests()
    outcomes = Outcomes()

    class ProjectOnPath:
        """Only once plug-ins are loaded, so that the project cannot bring its own."""

        @pytest.hookimpl(tryfirst=True)
        def pytest_load_initial_conftests(self) -> None:
            sys.path[:0] = [str(PROJECT / "src"), str(PROJECT)]
            for name in list(sys.modules):  # pytest may itself use an installed copy of the project
                if name.partition(".")[0] in PLAN["own_modules"]:
                    del sys.modules[name]

    # The project's own options may need plug-ins that are not here.
    flags = f"-q --tb=line --rootdir={PROJECT} -o addopts= --continue-on-collection-errors".split()
    settings = [HERE / "files" / name for name in PLAN["protected"]]
    if any(re.search(rb"import-mode\W+importlib", file.read_bytes()) for file in settings if file.is_file()):
        flags.append("--import-mode=importlib")
    pytest.main([*flags, *PLAN["run"]], plugins=[outcomes, ProjectOnPath()])
    # Cases are counted for each function, since their names may differ from run to run.
    passed = Counter(name.partition("[")[0] for name in outcomes.passed - outcomes.failed)
    Path("/tmp/passed.json").write_text(json.dumps(passed))
    if not Counter({**PLAN["must_turn_green"], **PLAN["must_stay_green"]}) - passed:
        Path("/tmp/all-passed").touch()


if __name__ == "__main__":
    main()
