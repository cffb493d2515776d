"""Reading an outcome's verdicts: which are checks that pass or fail, and which changed in a regrade."""

from collections.abc import Mapping

from gymwright.core.outcome import Graded, Outcome, Verdict

TAMPERED = "tampered with the tests"
"""Among a rollout's failed items, the name that stands for tampering."""

Scores = Mapping[str, float]


def checks_of(outcome: Outcome) -> list[Verdict]:
    """Return the verdicts that are scored from 0 to 1, where 1 is a pass.

    Other frameworks also report figures, such as a count of turns, which have no weight beside those that do.
    """
    if not isinstance(outcome, Graded):
        return []
    verdicts = outcome.item_verdicts
    if outcome.rubric:
        return list(verdicts)
    is_weighted = any(each.weight for each in verdicts)
    return [each for each in verdicts if 0 <= each.score <= 1 and (each.weight > 0 or not is_weighted)]


def failed_items(outcome: Outcome) -> list[str]:
    """Return the names of the checks that scored under 1, after `TAMPERED` if the submission did that."""
    failed = [each.name for each in checks_of(outcome) if each.score < 1 and not each.skipped]
    return [TAMPERED] * (isinstance(outcome, Graded) and any(v.tampered for v in outcome.verdicts)) + failed


def scores_of(outcome: Outcome) -> Scores:
    """Return the score of each verdict that was not skipped, by its name."""
    verdicts = outcome.verdicts if isinstance(outcome, Graded) else ()
    return {verdict.name: verdict.score for verdict in verdicts if not verdict.skipped}


def changed_scores(old: Scores, new: Scores) -> dict[str, tuple[float | None, float | None]]:
    """Return the scores that differ, before and after. None stands for one that is missing."""
    return {name: (old.get(name), new.get(name)) for name in {**old, **new} if old.get(name) != new.get(name)}
