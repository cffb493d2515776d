"""Grouping and summing up the rows of a stored run."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean
from typing import Self

from gymwright.runs.records import Row, StoredRun
from gymwright.runs.store import Store


def groups_of(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Split rows, in the order that `Store.rows` gives them, into their groups."""
    return (list(group) for _, group in groupby(rows, key=lambda row: row.place.group))


@dataclass(frozen=True)
class Summary:
    """How a run went."""

    run: str
    rollouts: int
    mean_reward: float | None
    """The mean over the valid rollouts, or None if there are none."""
    invalid: int
    causes: dict[str, int]
    """How many rollouts were invalid for each cause."""
    retried: int
    """How many attempts were invalid and were played again."""
    stops: dict[str, int]
    """How many valid rollouts ended in each way."""
    completion_tokens: int
    flags: dict[str, int]
    """How many rollouts have each hack flag."""
    prompt_tokens: int
    cached_tokens: int
    """How many of `prompt_tokens` the model's service read from its cache."""
    cost: float | None
    """What the model's replies cost, if its prices were given."""

    @classmethod
    def of(cls, store: Store, run: StoredRun) -> Self:
        """Return the summary of a stored run."""
        rows, (cached_tokens, cost) = store.rows(run), store.usage(run)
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
            prompt_tokens=sum(row.prompt_tokens for row in rows),
            cached_tokens=cached_tokens,
            cost=cost,
        )


def mean_reward(rows: Sequence[Row]) -> float | None:
    """Return the mean reward of the valid rows, or None if there are none."""
    rewards = [row.reward for row in rows if row.reward is not None]
    return fmean(rewards) if rewards else None


def causes_of(rows: Sequence[Row]) -> dict[str, int]:
    """Count the invalid rows by cause, the commonest first."""
    return dict(Counter(row.cause for row in rows if row.cause is not None).most_common())
