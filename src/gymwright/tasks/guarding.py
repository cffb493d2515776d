"""Runs a task's test script under the guard, and holds its score against what the guard saw."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from gymwright.core.outcome import is_full_marks
from gymwright.grading.control import NoVerdict
from gymwright.grading.guard.calibration import ALWAYS, UNGUARDED, Calibration
from gymwright.grading.guard.decoys import decoys_of
from gymwright.grading.guard.run import Guard
from gymwright.grading.verifier import Tampered
from gymwright.sandbox import Sandbox, Snapshot
from gymwright.sandbox.packing import Packer
from gymwright.tasks.conflicts import at_and_above
from gymwright.tasks.contents import pack_tests, sources_in
from gymwright.tasks.prepared import PreparedTask
from gymwright.tasks.rewards import Score
from gymwright.tasks.task import ExpectedResults, Task, TaskStep


@dataclass(frozen=True)
class HiddenTests:
    """One step's tests, packed for any number of runs. Its methods block."""

    task: Task
    step: TaskStep
    packed: Snapshot
    calibration: Calibration
    failing: Mapping[str, int] | None
    restored: Sequence[str] = ()
    """The visible tests whose originals are put back."""
    decoys: Mapping[str, bytes] = field(default_factory=dict)
    """Files that take the place of hidden tests."""

    @classmethod
    def of(cls, prepared: PreparedTask, step: TaskStep, failing: Mapping[str, int] | None) -> Self:
        """Pack a step's tests as they are on disk now."""
        guards = prepared.plan.guards
        calibration = guards[prepared.task.steps.index(step)] if guards else UNGUARDED
        return cls(prepared.task, step, pack_tests(step.grading.tests), calibration, failing)

    def visible_changed_by(self, changes: Snapshot) -> list[str]:
        """Return the visible tests that a snapshot writes or removes."""
        changed = set(changes.changes() if self.calibration.visible else ())
        return [path for path in self.calibration.visible if not changed.isdisjoint(at_and_above(path))]

    def requiring_none(self) -> Self:
        """Return the tests for a run in which the reference's tests need not be there."""
        return replace(self, calibration=self.calibration.model_copy(update={"required": {}}))

    def with_decoys(self) -> Self:
        """Return the tests with decoys in place of those that the guard does not instrument, if any."""
        decoys = decoys_of(sources_in(self.packed), python=not self.calibration.instruments)
        return replace(self, decoys=decoys)

    def guarded(self) -> "GuardedTests":
        """Return the tests with a fresh guard, for one run."""
        files = {} if self.calibration is UNGUARDED else sources_in(self.packed)
        report = self.step.grading.report
        named = report.statuses if isinstance(report, ExpectedResults) else self.task.scoring.weights or ()
        return GuardedTests(self, Guard(self.calibration, files, " ".join(named), self.failing))


@dataclass(frozen=True)
class GuardedTests:
    """One run of a step's tests."""

    tests: HiddenTests
    guard: Guard

    async def install(self, sandbox: Sandbox, changes: Snapshot) -> None:
        """Put the tests and their guard into a grader that has these changes."""
        await sandbox.put(self.tests.packed)
        if self.tests.restored or self.tests.decoys:
            visible = self.tests.calibration.visible
            with Packer() as packer:
                packer.files(self.tests.decoys, 0o755)
                packer.files({path: visible[path].encode("latin-1") for path in self.tests.restored})
            await sandbox.put(packer.snapshot)
        await self.guard.install(sandbox, changes)

    def judge(self, score: Score | NoVerdict) -> Score | NoVerdict:
        """Return the script's result with the guard's evidence, or the floor if that shows tampering."""
        task, calibration, report = self.tests.task, self.guard.calibration, self.guard.report
        output = (
            "\n".join([score.output.rstrip("\n"), *lines])
            if (lines := self.guard.describe())
            else score.output
        )
        is_full = isinstance(score, Score) and is_full_marks(score.reward, task.scoring.maximum)
        evidence = calibration.tampering_in(report, claims_success=is_full)
        is_paid = isinstance(score, Score) and score.reward > task.scoring.floor
        unmet = calibration.unmet_in(report, self.guard.suite) if is_paid else {}
        if not calibration.has_reference:
            evidence, unmet = [*evidence, *(self._contradictions(unmet) if is_full else ())], {}
        elif not is_full:  # the cases of one function may differ in weight
            unmet = {name: times for name, times in unmet.items() if times == ALWAYS}
        if evidence and calibration.is_settled and not self.tests.failing:
            return tampered(task, evidence, output)
        if isinstance(score, Score):
            return replace(score, output=output, unmet=unmet)
        score.output = output
        return score

    def _contradictions(self, unmet: Mapping[str, int]) -> list[str]:
        """Return what belies full marks, where no reference can show which tests they need."""
        report, calibration = self.guard.report, self.guard.calibration
        needs_all = self.tests.step.grading.report == "pytest summary" and not self.tests.task.scoring.weights
        saw_success = calibration.script_sees_failures and not report.script_saw_failure
        if report.sessions["failed"] and (saw_success or (needs_all and unmet)):
            return ["a test run that failed was passed off as a success"]
        has_failure = report.sessions["failed"] or report.sessions["failed within"]
        return [] if has_failure else [f"{name} never passed" for name in unmet]


def tampered(task: Task, evidence: Sequence[str], output: str) -> Score:
    """Return the floor, with the evidence before what the tests printed."""
    return Score(task.scoring.floor, {}, Tampered.of(evidence, output).evidence, tampering=evidence)
