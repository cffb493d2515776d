"""A verifier that runs named pytest tests under the guard, in a fresh sandbox with the agent's files."""

import base64
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from gymwright.core.errors import DeclarationError, EnvironmentFailure
from gymwright.core.messages import without_middle
from gymwright.core.outcome import MAX_OUTPUT
from gymwright.grading.control import NoVerdict, Sandboxed
from gymwright.grading.guard.calibration import UNGUARDED, Calibration, Run, calibrate, starting_point
from gymwright.grading.guard.run import PYTHON_PATH, Guard
from gymwright.grading.submission import Files, Submission
from gymwright.grading.verifier import Mark, Tampered, listed
from gymwright.grading.verifiers.arguments import POSITIVE, TEXTS, check_fields, folder_of
from gymwright.grading.verifiers.cases import python_script
from gymwright.grading.verifiers.pytest_runner import REPORT, STARTED
from gymwright.sandbox import Sandbox
from gymwright.sandbox.packing import digest_of, walk
from gymwright.sandbox.spec import MIB
from gymwright.utils.concurrency import run_in_thread

MAX_OUTPUT_BYTES = 256 * MIB
MAX_BASELINES = 4096


class _Baseline(NamedTuple):
    """What the control has shown about one task's tests."""

    calibration: Calibration
    statuses: Mapping[str, str]
    """How each test ends on the control."""
    kept: Sequence[str] = ()
    """The `conftest.py` files that are part of the work, and so are not restored."""


class _TestRun(NamedTuple):
    """One run of pytest. `statuses` is None if it ended with no report."""

    statuses: Mapping[str, str] | None
    output: str
    guard: Guard


_STRICT = _Baseline(Calibration(holds_reward=False, is_settled=True), {})
_baselines: dict[str, _Baseline] = {}


@dataclass(frozen=True)
class Pytest(Sandboxed):
    """Every named test passes, in a run that is guarded against the code under test.

    A name is a pytest node id. One of a folder, module, class or parametrized test stands for all in it.
    """

    turn_green: str | Sequence[str] = ()
    stay_green: str | Sequence[str] = ()
    tests: Path | None = None
    """A folder of hidden tests, laid over the work directory."""
    timeout: float = field(default=300, kw_only=True)

    def __post_init__(self) -> None:
        check_fields(self, turn_green=TEXTS, stay_green=TEXTS, timeout=POSITIVE)
        object.__setattr__(self, "tests", folder_of(self.tests))
        if not self._names:
            raise DeclarationError("Pytest needs the names of tests, in turn_green or stay_green")
        for target in map(PurePosixPath, self._targets):
            if target.is_absolute() or ".." in target.parts or not target.parts:
                raise DeclarationError(
                    f"name a test from the work directory, as tests/test_a.py::test_b, not {target}"
                )

    async def attempt(self, submission: Submission) -> Mark:
        files = await self._true_tests(submission.before.files)
        key = await run_in_thread(digest_of, [files, self._names, submission.task, submission.prompt])
        baseline = _baselines.get(key, _STRICT)
        run = await self._run(submission.after.files, files, baseline)
        # The control is needed only to excuse something.
        if baseline is not _STRICT or self._mark(run, baseline).score == 1:
            return self._mark(run, baseline)
        if len(_baselines) >= MAX_BASELINES:
            del _baselines[next(iter(_baselines))]
        _baselines[key] = baseline = await self._calibrate(await submission.control(), files)
        settled = baseline.calibration
        is_the_same_run = settled.instruments and not (baseline.kept or settled.unblinded & _blinded(run))
        if not (is_the_same_run and (settled.has_reference or not run.guard.report.mismatches)):
            run = await self._run(submission.after.files, files, baseline)
        return self._mark(run, baseline)

    async def _calibrate(self, control: Submission, files: Mapping[str, bytes]) -> _Baseline:
        """Run the tests on a control, to learn how each ends and how much of the guard they bear."""
        work = control.after.files
        changed = [path.removeprefix(f"{work.workdir}/") for path in work.changes.changes()]
        if not control.is_reference:
            changed = ["conftest.py", *files] if "conftest.py" in control.prompt else []
        hidden = await run_in_thread(self._hidden)
        kept = [name for name in changed if PurePosixPath(name).name == "conftest.py" and name not in hidden]
        runs: list[_TestRun] = []

        async def problems(settings: Calibration) -> list[str]:
            try:
                runs.append(await self._run(work, files, _Baseline(settings, {}, kept)))
            except NoVerdict as failure:  # the bug may be an endless loop
                runs.append(_TestRun(None, "", Guard(UNGUARDED, {})))
                return [str(failure)]
            return self._problems(runs[-1].statuses or {}, _Baseline(settings, runs[-1].statuses or {}))

        async def play(settings: Calibration) -> tuple[bool, list[Run]]:
            found, run = await problems(settings), runs[-1]
            run.guard.report.tampering.update(_overstated(run))
            is_kept = not found or found == await problems(UNGUARDED.model_copy(update=whose))
            return is_kept, [(run.guard.report, run.guard.suite)]

        whose = {"has_reference": control.is_reference}
        calibrations = await calibrate(
            play, starting_point(control.prompt, has_reference=control.is_reference, holds_reward=False)
        )
        calibration = calibrations[0] if calibrations else UNGUARDED.model_copy(update=whose)
        return _Baseline(
            calibration, {name: how for run in runs for name, how in (run.statuses or {}).items()}, kept
        )

    async def _run(self, work: Files, files: Mapping[str, bytes], baseline: _Baseline) -> _TestRun:
        """Run the true tests on some work. Raises `NoVerdict` if pytest does not start, or is cut off."""
        own = {name: content for name, content in files.items() if name.endswith(".py")}
        guard = await run_in_thread(Guard, baseline.calibration, own, " ".join(self._names))
        job = {
            "files": {
                name: base64.b64encode(each).decode()
                for name, each in {**files, **guard.suite.rewritten}.items()
            },
            "targets": self._targets,
            "kept": baseline.kept,
            "guard": PYTHON_PATH if baseline.calibration.instruments else None,
        }
        async with guard, await work.open() as sandbox:
            await guard.install(sandbox, work.changes, rewrites=False)
            output = await self._ask(sandbox, job)
        _, started, rest = output.partition(STARTED)
        if not started:
            raise NoVerdict(f"pytest did not start: {output[-300:]}")
        said, _, line = rest.rpartition(REPORT)
        try:
            return _TestRun({str(name): how for name, how in dict(json.loads(line)).items()}, said, guard)
        except (ValueError, TypeError, RecursionError):
            return _TestRun(None, rest, guard)

    def _mark(self, run: _TestRun, baseline: _Baseline) -> Mark:
        problems = self._problems(run.statuses or {}, baseline)
        summary = "\n".join(problems[:10]) or f"all {len(self._names)} named tests pass"
        summary = "the tests ended with no report" if run.statuses is None else summary
        output = "\n".join([summary, without_middle(run.output, MAX_OUTPUT).strip(), *run.guard.describe()])
        run.guard.report.tampering.update(_overstated(run))
        evidence = baseline.calibration.tampering_in(run.guard.report, claims_success=not problems)
        return Tampered.of(evidence, output) if evidence else Mark(not problems, output)

    def _problems(self, statuses: Mapping[str, str], baseline: _Baseline) -> list[str]:
        """Return a line for each name that is not green."""
        to_turn = baseline.statuses if baseline.calibration.has_reference else {}
        return [
            f"{name} {how}"
            for names, how, on_control in (
                (self.turn_green, "did not turn green", to_turn),
                (self.stay_green, "did not stay green", baseline.statuses),
            )
            for name in listed(names)
            if not _is_green(name, statuses, on_control)
        ]

    @property
    def _names(self) -> list[str]:
        return [*listed(self.turn_green), *listed(self.stay_green)]

    @property
    def _targets(self) -> list[str]:
        """The modules and folders to run.

        They are run whole, since pytest runs nothing if one name is missing.
        """
        return list(dict.fromkeys(str(PurePosixPath(name.partition("::")[0])) for name in self._names))

    async def _true_tests(self, original: Files) -> dict[str, bytes]:
        """Return the untouched world's tests and settings, with the hidden tests over them."""
        async with await original.open() as sandbox:
            output = await self._ask(sandbox, {})
        if REPORT not in output:
            raise EnvironmentFailure(
                f"pytest cannot run: {output[-200:].strip()}", "pytest cannot run in the image"
            )
        saved: dict[str, str] = json.loads(output.rpartition(REPORT)[2])
        files = {name: base64.b64decode(each) for name, each in saved.items()}
        files |= await run_in_thread(self._hidden)
        for target in self._targets:
            if not any(name == target or name.startswith(f"{target}/") for name in files):
                raise DeclarationError(
                    f"{target} is neither in the untouched world nor among the hidden tests"
                )
        return files

    def _hidden(self) -> dict[str, bytes]:
        found = walk(self.tests) if self.tests else ()
        return {name: path.read_bytes() for name, path in found if path.is_file()}

    async def _ask(self, sandbox: Sandbox, job: Mapping[str, Any]) -> str:
        """Run `pytest_runner` on a job, and return its output."""
        paths = [path for target in self._targets for path in _restored(target)]
        stdin, command = json.dumps({"paths": paths, **job}).encode(), python_script("pytest_runner.py")
        result = await sandbox.run(command, stdin=stdin, timeout=self.timeout, output_bytes=MAX_OUTPUT_BYTES)
        return self.ended(result).text


def _restored(target: str) -> list[str]:
    """Return the paths or patterns that are put back before a target is run.

    A folder of tests is put back whole, with its helpers and data. In any other folder, only test modules
    are.
    """
    path = PurePosixPath(target)
    if folders := [folder for folder in (path, *path.parents) if folder.name in ("tests", "test")]:
        return [str(folders[-1])]
    if path.suffix:
        return [target]
    return [f"{target}/**/{name}" for name in ("test_*.py", "*_test.py", "tests")]


def _is_green(name: str, statuses: Mapping[str, str], on_control: Mapping[str, str]) -> bool:
    """Return whether a name stands for at least one test, and each passed or ended as it does on the control.

    A test that fails is never green. But an id that was cut at a space inside its brackets stands for all
    that begin so, and of those, only the ones that do not fail on the control count.
    """
    name = name.removeprefix("./").rstrip("/")
    is_cut = "[" in name and name not in statuses
    inside = (f"{name} ",) if is_cut else tuple(name + separator for separator in ("::", "[", "/"))
    tests = [test for test in statuses if test in (name, name.partition("::")[0]) or test.startswith(inside)]
    tests = [test for test in tests if not (is_cut and on_control.get(test) == "failed")] or tests
    return bool(tests) and all(
        statuses[test] == "passed" or statuses[test] == on_control.get(test) != "failed" for test in tests
    )


def _blinded(run: _TestRun) -> set[str]:
    """Return the tests and files that ran without their expected values."""
    return {*run.guard.suite.tests, *run.guard.report.loaded}


def _overstated(run: _TestRun) -> list[str]:
    """Return a line for each test with hidden values that pytest reports better than the oracle saw it.

    Tests are counted by their functions' own names, since a class may inherit one.
    """
    report, tests = run.guard.report, run.guard.suite.tests

    def function(name: str) -> str:
        return name.partition("[")[0].rpartition("::")[2]

    claimed = Counter((function(name), str(how)) for name, how in (run.statuses or {}).items())
    passed = Counter(
        function(name) for name in report.passed.elements() if name in tests and tests[name].needs
    )
    with_namesakes = {function(name) for name, test in tests.items() if not test.needs}
    wrong = set(map(function, report.mismatches))
    return [
        f"{name} was reported as passed, and did not pass"
        for name in sorted({function(name) for name in tests} - with_namesakes)
        if claimed[name, "passed"] > passed[name]
        or (
            name in wrong
            and claimed[name, "passed"]
            and not (claimed[name, "failed"] or claimed[name, "xfailed"])
        )
    ]
