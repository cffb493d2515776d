"""The candidates for tasks: commits of the history, and bugs planted in the latest commit."""

import ast
import asyncio
import difflib
import os
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import starmap, zip_longest
from pathlib import Path
from random import Random
from typing import NamedTuple, Self

from gymwright.core.errors import GymwrightError, one_line
from gymwright.sandbox import Backend
from gymwright.sandbox.errors import ImageError
from gymwright.sandbox.packing import digest_of
from gymwright.synthesis.instructions import BUG_OPENING, BUGS_OPENING, symptom_of
from gymwright.synthesis.journal import NOT_BUILT, Entry, Kind
from gymwright.synthesis.mutations import Mutation, mutations_of
from gymwright.synthesis.source import Source, edited_functions
from gymwright.tasks.repair.commits import Commit, is_test_module, own_modules, says_nothing, tests_among
from gymwright.tasks.repair.folder import (
    CHANGE_OPENING,
    NotABugFix,
    Runtime,
    SuitePlan,
    write_commit_task,
    write_grader,
    write_solution,
    write_world,
)
from gymwright.tasks.repair.git import Blob, GitRepository
from gymwright.tasks.repair.runs import Failure, SuiteRun, Workbench, function_of, time_limit

MAX_COMMITS = 2000
MAX_FIX_LINES = 100
MAX_FAILING_NOTED = 20
MAX_DETAILS = 500
TEST_BUDGET_SECONDS = 30
"""A planted bug is graded by the test modules that run its line, the quickest first, up to this long."""


class Dropped(Exception):
    """A candidate cannot be a task. `why` has the same words for each such candidate."""

    def __init__(self, why: str, details: object = "") -> None:
        super().__init__(why)
        self.why, self.details = why, one_line(details)[-MAX_DETAILS:]


class Draft(NamedTuple):
    """A candidate whose folder is written, except for its instruction."""

    opening: str
    report: str
    diff: str
    """The fix."""
    functions: Collection[str]
    failing: Sequence[str]


class Candidate(NamedTuple):
    """Something that may become a task. `write` fills a folder, or raises `Dropped`."""

    key: str
    kind: Kind
    write: Callable[[Path], Awaitable[Draft]]


def mined(repository: GitRepository, head: str, backend: Backend, runtime: Runtime) -> list[Candidate]:
    """Return the small commits that change both a test module and other Python, the latest first. Blocks."""

    def is_promising(changed: Mapping[str, int]) -> bool:
        code = [lines for path, lines in changed.items() if path.endswith(".py") and not tests_among([path])]
        return 0 < sum(code) <= MAX_FIX_LINES and any(map(is_test_module, changed))

    return [
        Candidate(commit[:8], "commit", partial(_write_commit, repository, commit, backend, runtime))
        for commit, changed in repository.history(head, MAX_COMMITS).items()
        if is_promising(changed) and repository.commit(f"{commit}^")
    ]


async def _write_commit(
    repository: GitRepository, name: str, backend: Backend, runtime: Runtime, folder: Path
) -> Draft:
    commit = await asyncio.to_thread(Commit.read, repository, name)
    try:
        plan, broken = await write_commit_task(commit, folder, backend, runtime)
    except NotABugFix as error:
        raise Dropped("no test turns green", error) from None
    except ImageError as error:
        raise Dropped(NOT_BUILT, error) from None

    def python_in(files: Mapping[str, Blob], names: Collection[str]) -> dict[str, bytes]:
        return repository.read(
            {name: files[name] for name in names if name in files and name.endswith(".py")}
        )

    before, after = (python_in(files, commit.fixed) for files in (commit.before, commit.after))
    tests = {path: Source(text) for path, text in python_in(commit.after, plan.run).items()}
    symptom = symptom_of(_failures_of(broken, plan.must_turn_green), tests)
    message = "" if says_nothing(commit.message) else commit.message
    if not (symptom and (message or symptom.is_whole)):
        raise Dropped("nothing says what to do")
    edited = {path: edited_functions(before.get(path, b""), after.get(path, b"")) for path in before | after}
    functions = {name for names in edited.values() for name in names} or set(edited)
    return Draft(CHANGE_OPENING, f"{message}\n\n{symptom.text}".strip(), _diff(before, after), functions, [])


@dataclass(frozen=True)
class Planter:
    """The latest commit, with what its tests do when nothing is wrong."""

    repository: GitRepository
    head: str
    files: Mapping[str, Blob]
    sources: Mapping[str, Source]
    """The test files, and the other files that the tests run."""
    runtime: Runtime
    bench: Workbench
    passing: Counter[str]
    seconds: Mapping[str, float]
    """How long each test module takes."""
    reach: Mapping[tuple[str, int], Collection[str]]
    """The test modules that run each line of the project."""

    @classmethod
    async def of(
        cls, repository: GitRepository, head: str, backend: Backend, runtime: Runtime, tree: Path
    ) -> Self:
        """Build a commit in the folder `tree`, and run its tests. Raises `GymwrightError` if none passes."""
        files = await asyncio.to_thread(repository.files, head)
        if not (modules := sorted(filter(is_test_module, files))):
            raise GymwrightError("the project has no test module, such as test_x.py or x_test.py")
        await asyncio.to_thread(write_world, repository, files, tree)
        runtime, tests = await runtime.resolved(backend, tree, repository, head), tests_among(files)
        bench = Workbench(backend, await runtime.image_of(backend, tree), own_modules(files.keys() - tests))
        plain, traced = await asyncio.gather(bench.run(modules, {}), bench.run(modules, {}, traces=True))
        if not (passing := plain.passed & traced.passed):
            advice = "give what they import with --package, or use --image"
            raise GymwrightError(
                f"none of the project's tests passes; {advice}. They printed:\n{plain.output}"
            )
        reach = defaultdict[tuple[str, int], list[str]](list)
        for module, lines in traced.lines.items():
            for path, line in lines:
                if path in files and path not in tests:
                    reach[path, line].append(module)
        # Edits are written on this machine, where a link could lead to any file.
        names = tests | {path for path, _ in reach}
        wanted = {name: files[name] for name in names if name.endswith(".py") and not files[name].is_link}
        sources = {
            name: Source(text) for name, text in (await asyncio.to_thread(repository.read, wanted)).items()
        }
        return cls(repository, head, files, sources, runtime, bench, passing, plain.seconds, dict(reach))

    def mutations(self) -> dict[str, Mutation]:
        """Return every edit by its key, in a fixed order that gives each function its turn."""
        covered, by_function = defaultdict[str, set[int]](set), defaultdict[object, list[Mutation]](list)
        for path, line in self.reach:
            covered[path].add(line)
        for path in sorted(covered.keys() & self.sources.keys()):
            for mutation in mutations_of(path, self.sources[path], covered[path]):
                by_function[path, mutation.function].append(mutation)
        random, groups = Random(0), list(by_function.values())
        for group in groups:
            random.shuffle(group)
        random.shuffle(groups)
        ordered = (each for turn in zip_longest(*groups) for each in turn if each)
        return {digest_of([each.path, each.replacement])[:8]: each for each in ordered}

    def single(self, key: str, mutation: Mutation) -> Candidate:
        """Return the candidate with one edit."""
        return Candidate(key, "bug", partial(self._write, {mutation: None}))

    def combined(self, parts: Mapping[Mutation, Entry]) -> Candidate:
        """Return the candidate with several edits, each of which has made a task by itself."""
        key = digest_of(sorted(entry.name for entry in parts.values()))[:8]
        return Candidate(
            key, "combined", partial(self._write, {m: entry.failing for m, entry in parts.items()})
        )

    def _texts(self, mutations: Collection[Mutation]) -> dict[str, bytes]:
        return {
            path: self.sources[path].replaced(each.replacement for each in mutations if each.path == path)
            for path in sorted({each.path for each in mutations})
        }

    def _modules(self, mutation: Mutation) -> Iterator[str]:
        reaching = {module for line in mutation.lines for module in self.reach.get((mutation.path, line), ())}
        spent = 0.0
        for module in sorted(reaching, key=lambda module: (round(self.seconds.get(module, 0)), module)):
            if spent < TEST_BUDGET_SECONDS:
                yield module
            spent += self.seconds.get(module, 0)

    async def _write(self, edits: Mapping[Mutation, Collection[str] | None], folder: Path) -> Draft:
        """Write the task of some edits. Each has the signs of its failures alone, if those are known."""
        texts = self._texts(edits)
        original = {path: self.sources[path].text for path in texts}
        for path, text in texts.items():
            if not (tree := Source(text).tree).body or ast.dump(tree) == ast.dump(self.sources[path].tree):
                raise Dropped("it is no other program")
        plan, broken = await self._plan(sorted({m for each in edits for m in self._modules(each)}), texts)
        failures, symptoms = _failures_of(broken, plan.must_turn_green), []
        for alone in edits.values():
            own = {test: each for test, each in failures.items() if not alone or _sign(test, each) in alone}
            if not (symptom := symptom_of(own, self.sources)) or symptom.text in symptoms:
                raise Dropped("one bug hides another" if alone else "nothing says what to do")
            symptoms.append(symptom.text)

        def write() -> None:
            write_world(self.repository, self.files, world := folder / "environment")
            for path, text in (texts | self._without(failures)).items():
                (world / path).write_bytes(text)
            now = time.time()
            for each in world.rglob("*"):  # or the newest file would be the one with the bug
                os.utime(each, (now, now), follow_symlinks=False)
            write_grader(self.repository, self.files, plan, folder)
            write_solution(self.repository, self.files, texts, folder)
            metadata = {"commit": self.head, "bugs": [f"{m.rule} in {m.path}: {m.function}" for m in edits]}
            (folder / "task.toml").write_text(self.runtime.settings(metadata, time_limit(broken.elapsed)))

        await asyncio.to_thread(write)
        opening = BUGS_OPENING if len(edits) > 1 else BUG_OPENING
        report, failing = "\n\n".join(symptoms), sorted(starmap(_sign, failures.items()))[:MAX_FAILING_NOTED]
        return Draft(opening, report, _diff(texts, original), {each.function for each in edits}, failing)

    async def _plan(self, modules: Sequence[str], texts: Mapping[str, bytes]) -> tuple[SuitePlan, SuiteRun]:
        """Run test modules twice on files with bugs. Returns the plan that they give, and one of the runs."""
        passing = Counter({name: n for name, n in self.passing.items() if name.partition("::")[0] in modules})
        seconds = 5 + 5 * sum(self.seconds.get(module, 0) for module in modules)
        first = await self.bench.run(modules, texts, seconds=seconds)
        if not first.passed:
            raise Dropped("it breaks every test" if first.statuses else "the tests do not end")
        if not passing - first.passed:
            raise Dropped("no test catches it")
        second = await self.bench.run(modules, texts, seconds=seconds)
        if passing - second.passed != passing - first.passed:
            raise Dropped("its tests are flaky")
        return SuitePlan.of(modules, self.bench.own_modules, passing, [first, second]), first

    def _without(self, failures: Mapping[str, Failure]) -> dict[str, bytes]:
        """Return the test files without the tests that fail, which would show every expected value."""
        names = defaultdict[str, set[str]](set)
        for test, failure in failures.items():
            for path in {test.partition("::")[0], failure.path or ""} & self.sources.keys():
                names[path].add(function_of(test).rpartition("::")[2])
        return {path: self.sources[path].without(gone) for path, gone in names.items() if tests_among([path])}


def _failures_of(run: SuiteRun, functions: Collection[str]) -> dict[str, Failure]:
    return {test: failure for test, failure in run.failures.items() if function_of(test) in functions}


def _sign(test: str, failure: Failure) -> str:
    """Return what a test's failure has in common wherever the same bug causes it."""
    return f"{function_of(test)}:{failure.line} {failure.error.partition(':')[0]:.80}"


def _diff(before: Mapping[str, bytes], after: Mapping[str, bytes]) -> str:
    def lines(files: Mapping[str, bytes], path: str) -> list[str]:
        return files.get(path, b"").decode(errors="replace").splitlines(keepends=True)

    paths = sorted({*before, *after})
    return "".join(
        line for p in paths for line in difflib.unified_diff(lines(before, p), lines(after, p), p, p)
    )
