"""Named items with fixed weights, and gates that zero the reward."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from gymwright.core.errors import DeclarationError, GymwrightError, ToolError
from gymwright.core.logs import WarnOnce
from gymwright.core.messages import encodable, strip_reasoning, without_middle
from gymwright.core.outcome import MAX_OUTPUT, Graded, Invalid, Outcome, Verdict, is_reward
from gymwright.core.steps import StepGuard
from gymwright.grading.digest import describe
from gymwright.grading.submission import Submission
from gymwright.grading.verifier import Check, Mark, Tampered, Verifier, as_verifier
from gymwright.sandbox.packing import digest_of

logger = logging.getLogger(__name__)

DEFAULT_TIMEOUT = 600.0
MAX_EVIDENCE = MAX_OUTPUT + 4000
"""A grader's output, and room for what a verifier adds to it."""

_warn = WarnOnce(logger)


@dataclass(frozen=True)
class _RubricEntry:
    """What items and gates share: a name, a check and a timeout."""

    name: str
    check: Check
    timeout: float | None = field(default=None, kw_only=True)
    """The seconds that the check may take.

    Where it runs the agent's work, a timeout is the agent's failure.
    """

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise DeclarationError(f"a rubric's item needs a name first, not {self.name!r}")
        if self.timeout is not None and not (is_reward(self.timeout) and self.timeout > 0):
            raise DeclarationError(f"the timeout of {self.name!r} must be a positive number of seconds")
        as_verifier(self.check)

    @cached_property
    def verifier(self) -> Verifier:
        """The check as a `Verifier`, with this entry's timeout if it enforces one itself."""
        verifier = as_verifier(self.check)
        if verifier.keeps_time and self.timeout:
            return replace(verifier, timeout=self.timeout)  # type: ignore[type-var]
        return verifier

    async def mark(self, submission: Submission) -> Mark | Invalid:
        """Run the check. Returns `Invalid` if it raises, times out or gives a score outside 0 to 1."""
        what = f"the rubric's item {self.name!r}"
        limit = None if self.verifier.keeps_time else self.timeout or DEFAULT_TIMEOUT
        try:
            mark = await StepGuard("grading", limit, _warn)(
                what, partial(self._attempt, submission), ToolError
            )
        except ToolError as mistake:
            return Mark(0, str(mistake))
        if isinstance(mark, Invalid):
            return mark if what in mark.reason else replace(mark, reason=f"{what}: {mark.reason}")
        if not 0 <= mark.score <= 1:
            return Invalid(f"{what} gave the score {mark.score}, which is not from 0 to 1")
        return type(mark)(mark.score, encodable(without_middle(mark.evidence, MAX_EVIDENCE)))

    async def _attempt(self, submission: Submission) -> Mark:
        """Run the verifier, and retry once if it raises an unexpected exception."""
        try:
            score, evidence = mark = await self.verifier.check(submission)
        except (ToolError, GymwrightError):
            raise
        except Exception as error:  # far cheaper than sampling the rollout again
            logger.warning("the rubric's item %r raised %r; trying once more", self.name, error)
            score, evidence = mark = await self.verifier.check(submission)
        return (Tampered if isinstance(mark, Tampered) else Mark)(float(score), str(evidence))


@dataclass(frozen=True)
class Item(_RubricEntry):
    """A check of one behaviour. It earns its score times its share of the rubric's weights."""

    weight: float = 1
    subgoal: bool = False
    """Whether it is also checked after every call. It is paid when first met in full, and then stays met."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (is_reward(self.weight) and self.weight > 0):
            raise DeclarationError(
                f"the weight of {self.name!r} must be a positive number; or make it a Gate"
            )


@dataclass(frozen=True)
class Gate(_RubricEntry):
    """A check that earns nothing itself. If it fails, the reward is 0."""

    at_least: float = 1
    """The lowest score that passes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (is_reward(self.at_least) and 0 < self.at_least <= 1):
            raise DeclarationError(f"at_least of {self.name!r} must be above 0 and at most 1")


class Rubric:
    """Scores a submission from 0 to 1, with a verdict for every item and gate."""

    def __init__(self, *entries: Item | Gate) -> None:
        for entry in entries:
            if not isinstance(entry, Item | Gate):
                raise DeclarationError(f"a Rubric takes Item(...) and Gate(...), one by one, not {entry!r}")
        self.entries = entries
        self.items = [entry for entry in entries if isinstance(entry, Item)]
        self.gates = [entry for entry in entries if isinstance(entry, Gate)]
        self.subgoals = [item for item in self.items if item.subgoal]
        if not self.items:
            raise DeclarationError("a rubric needs an item that is not a gate, or doing nothing might pass")
        [(name, count)] = Counter(entry.name for entry in entries).most_common(1)
        if count > 1:
            raise DeclarationError(f"a rubric has {count} items named {name!r}")
        try:
            self._total = math.fsum(item.weight for item in self.items)
        except OverflowError:
            raise DeclarationError("a rubric's weights are too large to add up") from None
        self.digest = digest_of(describe(entries))

    @property
    def watches(self) -> list[str]:
        """The sandbox's paths that its verifiers read."""
        return [path for entry in self.entries for path in entry.verifier.watches]

    def share(self, item: Item) -> float:
        """Return an item's fraction of the total weight."""
        return item.weight / self._total

    async def grade(self, submission: Submission, reached: Mapping[str, Mark] | None = None) -> Outcome:
        """Return the outcome of a submission, which is `Invalid` if any check broke.

        Gates go first, the cheap before the costly, and nothing is checked after one fails. `reached` has the
        marks of the sub-goals that were met earlier.
        """
        submission = replace(submission, message=strip_reasoning(submission.message))
        marks, failed = dict(reached or {}), ""
        cheap = [gate for gate in self.gates if not gate.verifier.costly]
        costly = [gate for gate in self.gates if gate.verifier.costly]
        for stage in (cheap, costly, [item for item in self.items if item.name not in marks]):
            found = await mark_all(stage, submission)
            if isinstance(found, Invalid):
                return replace(found, rubric=self.digest)
            marks |= found
            failing = [
                gate for gate in self.gates if gate.name in found and found[gate.name].score < gate.at_least
            ]
            if failing:
                failed = failing[0].name
                break
        is_void = failed or any(isinstance(mark, Tampered) for mark in marks.values())
        earned = 0 if is_void else math.fsum(item.weight * marks[item.name].score for item in self.items)
        verdicts = [self._verdict(entry, marks.get(entry.name), failed) for entry in self.entries]
        after = submission.after
        reward = earned / self._total
        return Graded(reward, verdicts, notes=after.notes, rubric=self.digest, regradable=not after.is_live)

    def _verdict(self, entry: Item | Gate, mark: Mark | None, failed: str) -> Verdict:
        score, evidence = mark or (0, f"not checked, since the gate {failed!r} failed")
        weight = self.share(entry) if isinstance(entry, Item) else 0
        is_gate, is_tampered = isinstance(entry, Gate), isinstance(mark, Tampered)
        return Verdict(entry.name, score, evidence, weight, is_gate, skipped=not mark, tampered=is_tampered)


async def mark_all(entries: Sequence[Item | Gate], submission: Submission) -> dict[str, Mark] | Invalid:
    """Run the checks concurrently, and return their marks by name, or the first `Invalid`."""
    marks = {}
    results = await asyncio.gather(*(entry.mark(submission) for entry in entries))
    for entry, mark in zip(entries, results, strict=True):
        if isinstance(mark, Invalid):
            return mark
        marks[entry.name] = mark
    return marks


def warn_of_needs(name: str, rubrics: Iterable[Rubric]) -> None:
    """Log a warning if a rubric needs an extra or a judge that is missing.

    It is not an error, because tasks can be listed and served without it.
    """
    for entry in (entry for rubric in rubrics for entry in rubric.entries):
        try:
            entry.verifier.require()
        except GymwrightError as need:
            logger.warning("%s: episodes that reach the item %r will be invalid: %s", name, entry.name, need)
            return
