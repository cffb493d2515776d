"""Runs a project's tests on some version of its files, to learn which tests a task can be graded by."""

import json
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from gymwright.grading.verifiers import pytest_runner
from gymwright.sandbox import Backend, Image, SandboxSpec
from gymwright.sandbox.packing import Packer
from gymwright.sandbox.spec import DEFAULT_WORKDIR, MIB
from gymwright.tasks.scaffold import TEMPLATES

IMPORT_PATH = {"PYTHONPATH": f"{DEFAULT_WORKDIR}/src:{DEFAULT_WORKDIR}"}
FIRST_RUN_SECONDS = 1800


class Failure(BaseModel):
    """How one test failed. `path` and `line` are in its own function, if it got that far."""

    error: str
    path: str | None
    line: int | None
    parameters: dict[str, str]


class SuiteRun(BaseModel):
    """What one run of the tests showed. It has only their output if they did not come to their end."""

    statuses: dict[str, str] = {}
    failures: dict[str, Failure] = {}
    seconds: dict[str, float] = {}
    """How long each test module took."""
    lines: dict[str, list[tuple[str, int]]] = {}
    """The project's files and lines that each test module ran, if it was traced."""
    output: str = ""
    elapsed: float = 0

    @property
    def passed(self) -> Counter[str]:
        """How many cases of each test function passed. Their names may differ from run to run."""
        return Counter(function_of(name) for name, status in self.statuses.items() if status == "passed")


def function_of(test: str) -> str:
    """Return a test's id without its parameters."""
    return test.partition("[")[0]


@dataclass(frozen=True)
class Workbench:
    """An image with a project in it. `own_modules` are the project's top-level modules."""

    backend: Backend
    image: Image
    own_modules: Sequence[str]

    async def run(
        self,
        modules: Sequence[str],
        files: Mapping[str, bytes],
        removed: Collection[str] = (),
        *,
        seconds: float = FIRST_RUN_SECONDS,
        traces: bool = False,
    ) -> SuiteRun:
        """Run test modules in a fresh sandbox, in which these files are written and those removed."""
        with Packer() as packer:
            for name in removed:
                packer.remove(f"{DEFAULT_WORKDIR}/{name}")
            for name, content in files.items():
                packer.files({f"{DEFAULT_WORKDIR}/{name}": content}, 0o755 if content[:2] == b"#!" else 0o644)
            packer.copy(TEMPLATES / "commit/probe.py", "/tests/probe.py")
            packer.copy(Path(pytest_runner.__file__), "/tests/pytest_runner.py")
        job = json.dumps({"run": modules, "own_modules": self.own_modules, "traces": traces}).encode()
        spec = SandboxSpec(self.image, env=IMPORT_PATH)
        async with await self.backend.start(spec, changes=[packer.snapshot]) as sandbox:
            began, command = time.monotonic(), "python3 -I /tests/probe.py"
            result = await sandbox.run(command, stdin=job, timeout=seconds, output_bytes=3000)
            elapsed = time.monotonic() - began
            report = await sandbox.run("cat /tmp/report.json", output_bytes=256 * MIB)
        said = result.text.strip() + f"\n[they took longer than {seconds:g} s]" * result.timed_out
        return SuiteRun(**json.loads(report.output) if report.ok else {}, output=said, elapsed=elapsed)


def time_limit(seconds: float) -> int:
    """Return the limit for tests that take this long when they pass. A bug may be an endless loop."""
    return 60 + 10 * round(seconds)
