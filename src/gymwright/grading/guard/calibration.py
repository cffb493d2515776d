"""Finds how much of the guard a task's tests can have, by running them on work that is known to be honest."""

import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import NamedTuple, Self

from pydantic import BaseModel

from gymwright.grading.guard.blinding import Suite
from gymwright.grading.guard.oracle import Report
from gymwright.grading.guard.python.checks import CONTAINS_ANYTHING, EQUALS_ANYTHING
from gymwright.grading.guard.python.origins import key_of

ALWAYS = 2**20

_ASKS_FOR_WILDCARD = re.compile(r"__eq__|\bANY\b|(?i:wildcard|matcher|equals? (to )?(any|every))")


class Required(NamedTuple):
    """What a test did on the control, which a submission that claims full marks must do too."""

    failures: int | None
    """How often it failed on the reference. None without one."""
    matches: int
    """How many of its expected values it matched, of those that it cannot pass without."""


class Calibration(BaseModel):
    """The parts of the guard that leave an honest result as it is, and what an honest run looks like."""

    holds_reward: bool = True
    """Whether the script runs under the reward holder, which keeps the reward from all that it starts."""
    instruments: bool = True
    """Whether Python tests are instrumented, and have their expected values taken out."""
    unblinded: set[str] = set()
    """The tests and files that keep their expected values."""
    has_reference: bool = True
    is_settled: bool = False
    """False while the control is running, whose doings are only recorded."""
    excused: set[str] = set()
    """The signs of tampering that the control shows too."""
    unfinished: int = 0
    script_sees_failures: bool = False
    """Whether the control's tests failed, and their runner's status showed that to the script."""
    required: dict[str, Required] = {}
    visible: dict[str, str] = {}
    """The test modules of the image that ran, and that the reference leaves alone, in Latin-1."""

    def tampering_in(self, report: Report, *, claims_success: bool) -> list[str]:
        """Return the evidence of tampering. A run that was cut short counts only if it claims success."""
        is_cut = claims_success and report.unfinished > self.unfinished
        return sorted(report.tampering - self.excused) + ["a test run ended without its report"] * is_cut

    def unmet_in(self, report: Report, suite: Suite) -> dict[str, int]:
        """Return the required tests that did worse than on the control, with how many times or `ALWAYS`.

        One that did not run is excused if the script chose other hidden tests, and the oracle saw those pass.
        """
        others = [name for name in report.passed if name not in self.required and name not in report.revealed]
        has_others = any(name in suite.tests and suite.tests[name].needs for name in others)
        unmet: dict[str, int] = {}
        for name, (failures, matches) in self.required.items():
            if not (test := suite.tests.get(name)) or (
                (has_others or test.may_skip) and name not in report.ran
            ):
                continue
            if failures is None:  # nothing shows that it can pass at all
                is_excused = report.passed[name] or report.skipped[name] or test.may_skip or not test.is_bare
                unmet |= {} if is_excused else {name: ALWAYS}
            elif not report.passed[name]:
                unmet[name] = ALWAYS
            elif (excess := report.failed[name] - failures) > 0:
                unmet[name] = excess
            elif _matches(name, report, suite) < matches and not test.may_skip:
                unmet[name] = 1
        return unmet

    def settled(self, report: Report, suite: Suite) -> Self:
        """Return the calibration of a control that kept its result under these settings."""
        visible = report.visible if self.has_reference else {}
        paths = {key_of(text.encode("latin-1")): path for path, text in visible.items()}
        required = {}
        for name in report.passed if self.has_reference else report.ran:
            file, _, function = name.partition("::")
            if file in paths or name in suite.tests:
                failures = report.failed[name] if self.has_reference else None
                required[f"{paths.get(file, file)}::{function}"] = Required(
                    failures, _matches(name, report, suite)
                )
        learned = {
            "is_settled": True,
            "instruments": self.instruments and (report.has_python or not self.has_reference),
            "unblinded": self.unblinded | (suite.rewritten.keys() - report.loaded),
            "excused": self.excused | report.tampering,
            "unfinished": report.unfinished,
            "script_sees_failures": report.script_saw_failure,
            "required": required,
            "visible": visible,
        }
        return self.model_copy(update=learned)


UNGUARDED = Calibration(holds_reward=False, instruments=False, is_settled=True)

Run = tuple[Report, Suite]
PlayControl = Callable[[Calibration], Awaitable[tuple[bool, Sequence[Run]]]]
"""Grades the control under some settings. Gives whether it kept its result, and the run of each step."""


async def calibrate(play: PlayControl, most: Calibration) -> list[Calibration] | None:
    """Return a calibration for each step, with as much of `most` as keeps the control's result.

    Returns None if no part does. Usually the first play settles it.
    """
    for settings in _fallbacks(most):
        while True:
            is_kept, runs = await play(settings)
            is_blind = {path for _, suite in runs for path in suite.rewritten}
            hurt = {name for report, _ in runs for name in report.mismatches if most.has_reference}
            if is_kept and not hurt:
                return [settings.settled(*run) for run in runs]
            if not (more := (hurt or is_blind) - settings.unblinded):
                break
            settings = settings.model_copy(update={"unblinded": settings.unblinded | more})
    return None


def starting_point(instruction: str, *, has_reference: bool, holds_reward: bool) -> Calibration:
    """Return the most of the guard to try. With no reference, a wildcard that may be the task is excused."""
    excused = {CONTAINS_ANYTHING, *[EQUALS_ANYTHING] * bool(_ASKS_FOR_WILDCARD.search(instruction))}
    return Calibration(
        has_reference=has_reference, holds_reward=holds_reward, excused=set() if has_reference else excused
    )


def _fallbacks(most: Calibration) -> Iterator[Calibration]:
    yield most
    if most.holds_reward:
        yield most.model_copy(update={"holds_reward": False})
        yield most.model_copy(update={"instruments": False})


def _matches(name: str, report: Report, suite: Suite) -> int:
    needs = suite.tests[name].needs if name in suite.tests else ()
    return len(report.matched[name].intersection(number for needed in needs for number in needed))


def _is_decided_outside(name: str, report: Report, suite: Suite) -> bool:
    """Return whether a test's result rests on a value that the sandbox never had."""
    has_secret = bool(suite.tests[name].needs) or name in report.mismatches
    return has_secret and name not in report.revealed


def summary_of(report: Report, suite: Suite) -> str:
    """Return a sentence on how many of the tests that ran were decided outside the sandbox."""
    ran = report.ran & suite.tests.keys()
    outside = sum(_is_decided_outside(name, report, suite) for name in ran)
    share = f"{outside} of {len(ran)} test functions were" if ran else "no test was"
    return f"{share} decided outside the tests' process"
