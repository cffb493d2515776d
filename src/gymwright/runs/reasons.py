"""Why a run's rollouts fell short of full marks, in a few words each."""

import re
from collections import defaultdict
from itertools import product
from typing import NamedTuple

from gymwright.core.errors import one_line
from gymwright.core.logs import without_colours
from gymwright.core.outcome import Graded, is_full_marks
from gymwright.harness import Rollout
from gymwright.runs.records import StoredRun
from gymwright.runs.store import Store

MAX_READ = 500
"""Of more low rollouts than this, an even sample is read."""

_BUDGETS = {"turns": "turns", "tokens": "tokens", "time": "time", "context": "room in its context"}
_VALUE = re.compile(r"""(?<!\w)('[^']*'|"[^"]*"|\[[^A-Za-z]*\]|\[[^]]*\]+|-?\d[\d.,/]*(?<![.,]))(?!\w)""")
_NAME = r"(?:[^\s[]*(?:::|/))?([\w.-]+)"
_FAILED_TESTS = (
    re.compile(rf"(?m)^\[\d+ of \d+ tests went wrong: {_NAME}"),
    re.compile(rf"\A{_NAME}\S* did not (?:turn|stay) green"),
    re.compile(rf"(?m)^(?:FAILED|ERROR|FAIL:|ERROR:|not ok \d+ -?) +{_NAME}"),
)
"""Our own graders name the tests that count, so they are asked before the runner's log."""
_LENGTH = 100


class Reason(NamedTuple):
    """One reason for low rewards."""

    text: str
    share: float
    """Its share of the rollouts that have less than full marks."""
    example: int
    """The id of one such rollout."""


def reasons_of(store: Store, run: StoredRun) -> tuple[int, list[Reason]]:
    """Return how many valid rollouts have less than full marks, and their reasons, the commonest first."""
    low = [
        row
        for row in store.rows(run)
        if row.reward is not None
        and not is_full_marks(row.reward, run.environments[row.place.environment].info.maximum)
    ]
    read, found = low[:: len(low) // MAX_READ + 1], defaultdict[str, list[int]](list)
    for row in read:
        found[reason_for(store.read(row.id)[1])].append(row.id)
    reasons = [Reason(text, len(ids) / len(read), ids[0]) for text, ids in found.items()]
    return len(low), sorted(reasons, key=lambda reason: -reason.share)


def reason_for(rollout: Rollout) -> str:
    """Return why a rollout lacks full marks, without the values that would differ from task to task."""
    outcome, last = rollout.outcome, next(reversed(rollout.steps), None)
    if not isinstance(outcome, Graded):
        return outcome.cause
    if any(verdict.tampered for verdict in outcome.verdicts):
        return "it tampered with the tests"
    if rollout.stop in _BUDGETS:
        return f"it ran out of {_BUDGETS[rollout.stop]}"
    if outcome.truncated:
        return "the environment cut it short"
    if not (last or rollout.final_message.strip()):
        return "it said and did nothing"
    if not last and rollout.tools and (outcome.floored or outcome.hand_over):
        return "it answered without calling a tool"
    if failed := [each for each in outcome.verdicts if each.score < 1 and not each.skipped and each.evidence]:
        return _short(f"{failed[0].name}: {_gist(without_colours(failed[0].evidence).strip())}")
    if last and last.is_error:
        return _short(f"its last call, {last.tool or 'a text turn'}, failed: {_general(last.output)}")
    if outcome.floored:
        return "it stopped before anything gave a reward"
    if last and last.finished and last.reward is not None and last.tool and not outcome.verdicts:
        return _short(f"{last.tool} answered: {_general(last.output)}")
    names = [each.name for each in outcome.verdicts if each.score < 1 and not each.skipped]
    return _short(f"{names[0]} fell short" if names else "the grader gave no reason")


def _gist(evidence: str) -> str:
    """Return the first test that failed, or else the last line that is not a bracketed remark of ours."""
    # A test may itself run pytest, whose lines then come before the true summary.
    summary = evidence.rpartition("short test summary info")[2]
    for pattern, text in product(_FAILED_TESTS, (summary, evidence)):
        if found := pattern.search(text):
            return f"{found[1]} failed"
    lines = [line for line in evidence.splitlines() if line.strip() and line[0] + line[-1] != "[]"]
    return _general(lines[-1] if lines else evidence)


def _general(text: str) -> str:
    return _VALUE.sub("…", one_line(text[:1000]))


def _short(text: str) -> str:
    return text if len(text) <= _LENGTH else f"{text[: _LENGTH - 1]}…"
