"""Writes the folder of a task whose world is a Python project, and whose hidden tests run under pytest."""

import asyncio
import json
import os
import shutil
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from gymwright.core.errors import GymwrightError
from gymwright.grading.verifiers import pytest_runner
from gymwright.grading.verifiers.pytest_runner import SETTINGS
from gymwright.sandbox import Backend, Image
from gymwright.sandbox.spec import DEFAULT_WORKDIR, HOST, HOST_STAND_IN
from gymwright.tasks.compose import COMPOSE_FILES
from gymwright.tasks.repair.commits import Commit, own_modules, tests_among
from gymwright.tasks.repair.git import Blob, GitRepository
from gymwright.tasks.repair.project import built, resolve
from gymwright.tasks.repair.runs import IMPORT_PATH, SuiteRun, Workbench, time_limit
from gymwright.tasks.scaffold import TEMPLATES, copy_template
from gymwright.tasks.task import PythonProject

CHANGE_OPENING = "The Python project in /app needs this change. Make it; hidden tests will check your work."

Files = Mapping[str, Blob]


class NotABugFix(GymwrightError):
    """The tests do not tell the world from the reference."""


class SuitePlan(NamedTuple):
    """The content of tests/plan.json. Each test function has the number of its cases that must pass."""

    run: Sequence[str]
    own_modules: Sequence[str]
    must_turn_green: Mapping[str, int]
    must_stay_green: Mapping[str, int]

    @classmethod
    def of(
        cls, run: Sequence[str], own: Sequence[str], fixed: Counter[str], broken: Sequence[SuiteRun]
    ) -> Self:
        """Return the plan for tests that pass so often with the fix, and did this in each run without it."""
        counts, tests = [each.passed for each in broken], sorted(fixed.items())
        turning = {name: cases for name, cases in tests if all(each[name] < cases for each in counts)}
        staying = {name: cases for name, cases in tests if all(each[name] >= cases for each in counts)}
        return cls(run, own, turning, staying)


@dataclass(frozen=True)
class Runtime:
    """What a project runs on: an image of the user's, or else a world that uv builds."""

    image: str | None = None
    packages: Sequence[str] = ()
    """More requirements. With the `host` image, they are copied from this Python."""
    project: PythonProject | None = None
    """How uv builds it, once that has been resolved."""

    async def resolved(self, backend: Backend, tree: Path, repository: GitRepository, commit: str) -> Self:
        """Return the runtime with its `project`, for a commit whose files are in `tree`."""
        if self.image:
            return self
        day, version = await asyncio.to_thread(lambda: (repository.date(commit), repository.version(commit)))
        image = Image(files=tree, workdir=DEFAULT_WORKDIR)
        return replace(self, project=await resolve(backend, image, day, version, self.packages))

    async def image_of(self, backend: Backend, tree: Path) -> Image:
        """Return the image of a task whose world is `tree`."""
        image = Image(self.image or HOST, files=tree, workdir=DEFAULT_WORKDIR)
        if self.project:
            image = await built(backend, replace(image, python=self.project.python), self.project)
        elif image.is_host:
            image = replace(image, packages=["pytest", *self.packages])
        await backend.prepare(image, again=True)
        return image

    def settings(self, metadata: Mapping[str, object], seconds: int) -> str:
        """Return the text of task.toml. Harbor, which has no `host` image, reads `docker_image`."""
        project, is_host = self.project, self.image in (None, HOST)
        stand_in = f"python:{project.python}-slim" if project else HOST_STAND_IN
        tables: dict[str, Mapping[str, object]] = {
            "metadata": metadata,
            "environment": {"docker_image": stand_in if is_host else self.image, "workdir": DEFAULT_WORKDIR},
            "environment.env": IMPORT_PATH,
            "verifier": {"timeout_sec": seconds},
        }
        if project:
            tables |= {"gymwright": {"image": HOST}, "gymwright.project": vars(project)}
        elif is_host:
            tables["gymwright"] = {"image": HOST, "packages": ["pytest", *self.packages]}
        lines = ['schema_version = "1.4"']
        for title, table in tables.items():
            lines.append(f"\n[{title}]")
            lines += [f"{key} = {json.dumps(value, default=str)}" for key, value in table.items()]
        return "\n".join(lines) + "\n"


def write_world(repository: GitRepository, files: Files, folder: Path) -> None:
    """Write a commit's files, except those that a task's `environment` folder would take for its own."""
    own = ("Dockerfile", *COMPOSE_FILES)
    repository.write({name: blob for name, blob in files.items() if name not in own}, folder)


def write_grader(repository: GitRepository, files: Files, plan: SuitePlan, folder: Path) -> None:
    """Write a task's tests: those among a commit's files, pytest's settings, and a script to run them."""
    tests = tests_among(files)
    hidden = {name: blob for name, blob in files.items() if name in tests or Path(name).name in SETTINGS}
    repository.write(hidden, folder / "tests/files")
    for name in ("test.sh", "run_tests.py"):
        copy_template(TEMPLATES / "commit" / name, folder / "tests" / name)
    copy_template(Path(pytest_runner.__file__), folder / "tests/pytest_runner.py")
    (folder / "tests/plan.json").write_text(json.dumps(plan._asdict(), indent=1) + "\n")


def write_solution(repository: GitRepository, files: Files, fixed: Collection[str], folder: Path) -> None:
    """Write a reference that makes the `fixed` files what they are among a commit's files."""
    repository.write({name: files[name] for name in fixed if name in files}, folder / "solution/files")
    removed = "".join(f"{name}\0" for name in fixed if name not in files)
    (folder / "solution/removed").write_bytes(os.fsencode(removed))
    copy_template(TEMPLATES / "commit/solve.sh", folder / "solution/solve.sh")


async def write_commit_task(
    commit: Commit, folder: Path, backend: Backend, runtime: Runtime
) -> tuple[SuitePlan, SuiteRun]:
    """Write all of a commit's task except its instruction. Returns its plan, and a run without the fix.

    The tests run twice with the fix and twice without it, and any that is flaky is left out. Raises
    `NotABugFix` if none turns green.
    """
    repository, fixed, modules = commit.repository, commit.fixed, commit.modules_to_run
    if not fixed or fixed == commit.changed or not modules:
        raise NotABugFix(f"commit {commit.id[:10]} changes {'no test' if fixed else 'only tests'}")
    # The fix may need a new dependency, which the agent could not download.
    await asyncio.to_thread(write_world, repository, commit.after, world := folder / "environment")
    runtime = await runtime.resolved(backend, world, repository, commit.id)
    await asyncio.to_thread(shutil.rmtree, world)
    await asyncio.to_thread(write_world, repository, commit.before, world)
    bench = Workbench(backend, await runtime.image_of(backend, world), own_modules(fixed))

    blobs = {name: commit.after[name] for name in commit.changed if name in commit.after}
    changed, removed = await asyncio.to_thread(repository.read, blobs), {*commit.changed} - {*blobs}
    after = await bench.run(modules, changed, removed)
    if not (passed := after.passed):
        advice = "give what they import with --package, or use --image"
        raise NotABugFix(
            f"none of the commit's tests passes after it; {advice}. They printed:\n{after.output}"
        )
    seconds = time_limit(after.elapsed)
    tests = {name: text for name, text in changed.items() if name not in fixed or Path(name).name in SETTINGS}
    before = [await bench.run(modules, tests, seconds=seconds)]
    if passed - before[0].passed:
        passed &= (await bench.run(modules, changed, removed, seconds=seconds)).passed
        before.append(await bench.run(modules, tests, seconds=seconds))
    if not (plan := SuitePlan.of(modules, bench.own_modules, passed, before)).must_turn_green:
        why = f"no test fails before commit {commit.id[:10]} and passes after it"
        raise NotABugFix(f"{why}. After it, they printed:\n{after.output}")

    await asyncio.to_thread(write_grader, repository, commit.after, plan, folder)
    await asyncio.to_thread(write_solution, repository, commit.after, fixed, folder)
    (folder / "task.toml").write_text(runtime.settings({"commit": commit.id}, seconds))
    return plan, before[0]
