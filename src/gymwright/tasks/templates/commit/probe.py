"""Run some of a project's tests as its grader would, and write what each one did. It is no part of a task."""

from __future__ import annotations

import json
import os
import runpy
import sys
import traceback
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

MAX_TRACED_CALLS = 500
PROJECT = f"{Path.cwd()}/"


class Observer:
    """A pytest plug-in that records where tests fail, and each module's time and the lines that it runs."""

    def __init__(self, traces: bool) -> None:
        self.failures: dict[str, dict[str, Any]] = {}
        self.seconds: dict[str, float] = defaultdict(float)
        self.lines: dict[str, set[tuple[str, int]]] = defaultdict(set)
        self._traces, self._module = traces, ""
        self._calls: Counter[tuple[str, Any]] = Counter()

    def pytest_runtest_setup(self, item: Any) -> None:
        self._module = item.nodeid.partition("::")[0]
        if self._traces:
            sys.settrace(self._trace_call)

    def pytest_runtest_logreport(self, report: Any) -> None:
        self.seconds[self._module] += report.duration
        if report.when == "teardown" and self._traces:
            sys.settrace(None)

    def pytest_exception_interact(self, node: Any, call: Any) -> None:
        """Record the error, and the line of the test's own function from which it came."""
        name, error = getattr(node, "originalname", None) or node.name, call.excinfo.value
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.name == name]
        parameters = getattr(getattr(node, "callspec", None), "params", {})
        self.failures.setdefault(
            node.nodeid,
            {
                "error": traceback.format_exception_only(type(error), error)[-1][:2000].strip(),
                "path": frames[0].filename[len(PROJECT) :] if frames else None,
                "line": frames[0].lineno if frames else None,
                "parameters": {key: repr(value)[:300] for key, value in parameters.items()},
            },
        )

    def _trace_call(self, frame: Any, *_: object) -> Any:
        if not frame.f_code.co_filename.startswith(PROJECT):
            return None
        key = self._module, frame.f_code
        self._calls[key] += 1
        return self._trace_line if self._calls[key] <= MAX_TRACED_CALLS else None

    def _trace_line(self, frame: Any, *_: object) -> Any:
        self.lines[self._module].add((frame.f_code.co_filename[len(PROJECT) :], frame.f_lineno or 0))
        return self._trace_line


def main(job: dict[str, Any]) -> None:
    runner, seen = runpy.run_path(str(Path(__file__).with_name("pytest_runner.py"))), Observer(job["traces"])
    statuses = runner["run"](job["run"], job["own_modules"], [seen])
    lines = {module: sorted(found) for module, found in seen.lines.items()}
    report = {"statuses": statuses, "failures": seen.failures, "seconds": seen.seconds, "lines": lines}
    Path("/tmp/report.json").write_text(json.dumps(report))
    sys.stdout.flush()
    os._exit(0)  # without waiting for the tests' threads


if __name__ == "__main__":
    main(json.load(sys.stdin))
