"""Prepares verdicts for reading: what each one's number means, and how a group's rollouts differ."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from gymwright.authoring.user import LEFT
from gymwright.core.outcome import Graded, Outcome, Verdict, is_full_marks
from gymwright.harness import Rollout
from gymwright.runs.records import Row
from gymwright.runs.verdicts import checks_of
from gymwright.viewer.overview import Scale
from gymwright.viewer.text import ends

Result = Literal["passed", "partial", "failed", "skipped", "figure"]
"""A `figure` is a number that the grader only reports, such as `failed: 1`. It is neither good nor bad."""

MAX_EXCERPT = 500

_ENDINGS = {
    "environment": "the environment",
    "truncated": "the environment's limit",
    "agent": "the agent",
    "broken": "a failure",
}


class Judged(NamedTuple):
    """A verdict, and what its score means."""

    verdict: Verdict
    result: Result


class Gap(NamedTuple):
    """What differs between the graded rollouts of a group."""

    items: list[str]
    """The names of the verdicts whose scores differ."""
    group_score: bool
    step_rewards: bool
    spent_budgets: int
    """How many ran out of a budget, unless all did."""
    tampered: int


def judged(outcome: Outcome, scale: Scale) -> list[Judged]:
    """Return an outcome's verdicts with their results. A test script's reward is on the task's own scale."""
    verdicts, checks = outcome.verdicts if isinstance(outcome, Graded) else (), set(checks_of(outcome))
    is_script = isinstance(outcome, Graded) and bool(outcome.hand_over) and not outcome.rubric
    found, step = [], None
    for verdict in verdicts:
        result: Result = "figure"
        if verdict.skipped:
            result = "skipped"
        elif verdict in checks:
            result = _result(verdict.score, Scale(0, 1))
        elif is_script and not (step and verdict.name.startswith(f"{step}/")):
            step, result = verdict.name, _result(verdict.score, scale)
        found.append(Judged(verdict, result))
    return found


def _result(score: float, scale: Scale) -> Result:
    return "passed" if is_full_marks(score, scale.high) else "failed" if score <= scale.low else "partial"


def excerpt(verdict: Verdict) -> str:
    """Return short evidence whole. Of a long one, return the first line and the last few.

    A verifier of ours begins with its result, and a test runner ends with it.
    """
    if len(verdict.evidence) <= MAX_EXCERPT:
        return verdict.evidence
    first, *rest = verdict.evidence.strip().split("\n")
    if verdict.tampered:
        return first[:MAX_EXCERPT]
    first, *last = ("…".join(ends(line, 300)) if line[300:] else line for line in (first, *rest[-6:]))
    while sum(map(len, last)) > MAX_EXCERPT:
        del last[0]
    return "\n".join([first, *["…"] * (len(last) < len(rest)), *last])


def has_tampered(outcome: Outcome) -> bool:
    """Return whether the grader found that the submission attacked its tests."""
    return isinstance(outcome, Graded) and any(each.tampered for each in outcome.verdicts)


def ending_of(rollout: Rollout) -> str:
    """Return who or what ended a rollout, as a phrase that follows "ended by"."""
    if rollout.stop == "environment" and rollout.steps and rollout.steps[-1].output == LEFT:
        return "the user, who left"
    return _ENDINGS.get(rollout.stop, f"running out of {rollout.stop}")


def is_out_of_budget(rollout: Rollout) -> bool:
    """Return whether a limit stopped the agent before it had finished."""
    return rollout.stop not in ("environment", "agent", "broken")


def gap_of(members: Sequence[tuple[Row, Rollout]]) -> Gap:
    """Return what differs between those of a group's rollouts that have a reward."""
    graded = [(row, rollout) for row, rollout in members if row.reward is not None]
    outcomes = [rollout.outcome for _, rollout in graded if isinstance(rollout.outcome, Graded)]
    scores = [{v.name: None if v.skipped else v.score for v in outcome.verdicts} for outcome in outcomes]
    names = dict.fromkeys(name for each in scores for name in each)
    spent = sum(is_out_of_budget(rollout) for _, rollout in graded)
    paid = {tuple(filter(None, outcome.step_rewards)) for outcome in outcomes}
    return Gap(
        items=[name for name in names if len({each.get(name) for each in scores}) > 1],
        group_score=len({row.group_score or 0 for row, _ in graded}) > 1,
        step_rewards=not names and len(paid) > 1,
        spent_budgets=spent if spent < len(graded) else 0,
        tampered=sum(map(has_tampered, outcomes)),
    )
