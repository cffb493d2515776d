"""A bug-fix commit as a task: its parent to mend, its tests hidden, its fix as the reference."""

import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path

from gymwright.core.errors import GymwrightError
from gymwright.sandbox import get_backend
from gymwright.sandbox.spec import HOST
from gymwright.tasks.contents import pack_tests
from gymwright.tasks.options import TaskOptions
from gymwright.tasks.prepared import PreparedTask, prepare_images
from gymwright.tasks.reading import Reader
from gymwright.tasks.refusals import COMPOSE_FILES
from gymwright.tasks.repository import Blob, Repository
from gymwright.tasks.scaffold import TEMPLATES, copy_template
from gymwright.tasks.workspace import SOLVE, Workspace

_TEST_MODULE = re.compile(r"(.*/)?(test_[^/]*|[^/]*_tests?|tests?)\.py")
_IN_TEST_FOLDER = re.compile(r"(.*/)?(tests?|testing)/.*")
_PROTECTED = [
    "conftest.py",
    "pytest.ini",
    ".pytest.ini",
    "pytest.toml",
    ".pytest.toml",
    "pyproject.toml",
    "tox.ini",
    "setup.cfg",
]
_TRAILER = re.compile(r"^[\w-]+-(by|id|on): .*\n?", re.MULTILINE | re.IGNORECASE)


class NotABugFix(GymwrightError):
    """The commit's tests do not tell it from its parent."""


@dataclass(frozen=True)
class Commit:
    repository: Repository
    id: str
    before: Mapping[str, Blob]
    after: Mapping[str, Blob]

    @classmethod
    def read(cls, repository: Repository, name: str) -> "Commit":
        if not (found := repository.commit(name)):
            raise GymwrightError(f"the repository has no commit {name}")
        if not (parent := repository.commit(f"{found}^")):
            raise GymwrightError(
                f"commit {name} has no parent here; if the clone is shallow, fetch more of it"
            )
        return cls(repository, found, repository.files(parent), repository.files(found))

    @property
    def changed(self) -> list[str]:
        return sorted(
            name for name in {*self.before, *self.after} if self.before.get(name) != self.after.get(name)
        )


async def write_task(
    commit: Commit, folder: Path, packages: Sequence[str], options: TaskOptions
) -> dict[str, list[str]]:
    """Returns the plan for the tests, which is found by running them before the fix and after it."""
    changed_tests = [name for name in commit.changed if _is_test(name)]
    fixed = [name for name in commit.changed if not _is_test(name)]
    if not changed_tests or not fixed:
        raise NotABugFix(f"commit {commit.id[:10]} changes {'only tests' if changed_tests else 'no test'}")
    _write_files(commit, fixed, folder)
    (folder / "task.toml").write_text(_settings(commit, packages, options.image))
    # If only their data changed, there is no telling which tests read it.
    modules = [name for name in changed_tests if name in commit.after and _TEST_MODULE.fullmatch(name)]
    plan = {"run": modules, "must_turn_green": [], "must_stay_green": [], "protected": _PROTECTED}
    _write_plan(plan, folder)

    task, backend = Reader(folder.resolve(), options).read(folder.name, "train"), get_backend(options.sandbox)
    prepared = await PreparedTask.of(task, backend, await prepare_images(task, backend), None)
    before, _ = await _passing(prepared, solved=False)
    after, output = await _passing(prepared, solved=True)
    if not after:
        advice = "give what they import with --package, or use --image"
        raise NotABugFix(f"none of the commit's tests passes after it; {advice}. They printed:\n{output}")
    if not after - before:
        raise NotABugFix(
            f"no test fails before commit {commit.id[:10]} and passes after it. They printed:\n{output}"
        )
    plan |= {"must_turn_green": sorted(after - before), "must_stay_green": sorted(after & before)}
    _write_plan(plan, folder)
    return plan


def _is_test(name: str) -> bool:
    return bool(_TEST_MODULE.fullmatch(name) or _IN_TEST_FOLDER.fullmatch(name)) or name.endswith(
        "conftest.py"
    )


def _write_files(commit: Commit, fixed: Sequence[str], folder: Path) -> None:
    write = commit.repository.write
    # At the top of environment/, these would be taken for the task's own.
    write(
        {n: b for n, b in commit.before.items() if n not in ("Dockerfile", *COMPOSE_FILES)},
        folder / "environment",
    )
    write(
        {n: b for n, b in commit.after.items() if _is_test(n) or Path(n).name in _PROTECTED},
        folder / "tests/files",
    )
    write({name: commit.after[name] for name in fixed if name in commit.after}, folder / "solution/files")
    (folder / "solution/removed").write_bytes(
        b"".join(os.fsencode(f"{n}\0") for n in fixed if n not in commit.after)
    )
    for name, part in (("test.sh", "tests"), ("run_tests.py", "tests"), ("solve.sh", "solution")):
        copy_template(TEMPLATES / "commit" / name, folder / part / name)
    message = _TRAILER.sub("", commit.repository.message(commit.id)).strip()
    opening = "The Python project in /app needs this change. Make it; hidden tests will check your work."
    (folder / "instruction.md").write_text(f"{opening}\n\n{message}\n", encoding="utf-8")


def _settings(commit: Commit, packages: Sequence[str], image: str | None) -> str:
    on_host = image in (None, HOST)
    stand_in = f"python:{sys.version_info.major}.{sys.version_info.minor}-slim"
    own = f'\n[gymwright]\nimage = "host"\npackages = {json.dumps(["pytest", *packages])}\n'
    return f"""schema_version = "1.4"

[metadata]
commit = "{commit.id}"

[environment]
docker_image = {json.dumps(stand_in if on_host else image)}
workdir = "/app"
env = {{ PYTHONPATH = "/app/src:/app" }}
{own if on_host else ""}"""


def _write_plan(plan: Mapping[str, Sequence[str]], folder: Path) -> None:
    (folder / "tests/plan.json").write_text(json.dumps(plan, indent=1) + "\n")


async def _passing(prepared: PreparedTask, *, solved: bool) -> tuple[set[str], str]:
    step = prepared.task.steps[0]
    async with aclosing(Workspace(prepared, None)) as workspace:
        await workspace.start()
        await workspace.begin(step)
        if solved:
            await workspace.receive_solution()
            await workspace.run(SOLVE)
        changes = [await workspace.end_state(last=True), pack_tests(step.grading.tests)]
    async with await prepared.backend.start_grader(step.grading.spec, prepared.image, changes) as grader:
        result = await grader.run("/tests/test.sh", timeout=step.grading.seconds, output_bytes=3000)
        report = await grader.run("cat /tmp/passed.json", output_bytes=2**26)
    return set(json.loads(report.output) if report.ok else ()), result.text.strip()
