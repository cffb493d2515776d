"""How a run went."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from gymwright.runs.records import Row, Run
from gymwright.runs.store import Store


@dataclass(frozen=True)
class Summary:
    run: str
    rollouts: int
    mean_reward: float | None
    """Of the graded ones. None if there is none."""
    invalid: int
    causes: dict[str, int]
    """Of the invalid ones."""
    retried: int
    """Attempts that were invalid, and were made again."""
    stops: dict[str, int]
    """What ended the graded ones."""
    completion_tokens: int
    flags: dict[str, int]
    """How many rollouts have each hack flag."""

    @classmethod
    def of(cls, store: Store, run: Run) -> Self:
        rows = store.rows(run)
        graded = [row for row in rows if row.reward is not None]
        return cls(
            run=run.id,
            rollouts=len(rows),
            mean_reward=mean_reward(rows),
            invalid=len(rows) - len(graded),
            causes=causes_of(rows),
            retried=sum(row.place.attempt for row in rows),
            stops=dict(Counter(row.stop for row in graded).most_common()),
            completion_tokens=sum(row.completion_tokens for row in rows),
            flags=dict(Counter(name for row in rows for name in row.flags.split()).most_common()),
        )


def mean_reward(rows: Sequence[Row]) -> float | None:
    rewards = [row.reward for row in rows if row.reward is not None]
    return fmean(rewards) if rewards else None


def causes_of(rows: Sequence[Row]) -> dict[str, int]:
    """Of the invalid ones, the commonest first."""
    return dict(Counter(row.cause for row in rows if row.cause is not None).most_common())
