"""A run's figures. SQLite does the counting, since a run may have a hundred thousand rollouts."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from gymwright.runs.records import Run
from gymwright.runs.schema import PHASES
from gymwright.runs.store import Store

BINS = 10
MAX_POINTS = 150

HAS_SIGNAL = "max(reward) - min(reward) > 1e-9"
_OF_RUN = "FROM rollouts WHERE run = ? AND superseded = 0"


class Totals(NamedTuple):
    rollouts: int = 0
    graded: int = 0
    mean: float | None = None
    flagged: int = 0


class Scale(NamedTuple):
    """From the floor to full marks."""

    low: float
    high: float

    def share(self, reward: float) -> float:
        return min(max((reward - self.low) / ((self.high - self.low) or 1), 0), 1)


class Point(NamedTuple):
    step: float
    reward: float | None
    invalid_share: float
    signal_share: float | None


@dataclass
class Results:
    causes: Counter[str] = field(default_factory=Counter)
    flags: Counter[str] = field(default_factory=Counter)
    failed: Counter[str] = field(default_factory=Counter)


@dataclass
class Course:
    series: dict[str, list[Point]]
    """By split, and by environment where there are several. Empty for a run with no steps."""
    groups: int
    """Those with two graded rollouts."""
    with_signal: int
    seconds: dict[str, float]


def scale_of(run: Run, environment: str | None = None) -> Scale:
    """Of that environment, or else wide enough for all."""
    infos = [played.info for name, played in run.environments.items() if environment in (name, None)]
    return Scale(
        min((info.floor for info in infos), default=0), max((info.maximum for info in infos), default=1)
    )


def totals_of(store: Store, run: Run) -> Totals:
    query = "SELECT count(*), count(reward), avg(reward), total(flags != '')"
    [(count, graded, mean, flagged)] = store.query(f"{query} {_OF_RUN}", run.id)
    return Totals(count, graded, mean, int(flagged))


def results_of(store: Store, run: Run) -> Results:
    query, found = f"SELECT failed, flags, cause, count(*) {_OF_RUN} GROUP BY 1, 2, 3", Results()
    for failed, flags, cause, count in store.query(query, run.id):
        found.failed.update(dict.fromkeys(failed.splitlines(), count))
        found.flags.update(dict.fromkeys(flags.split(), count))
        found.causes.update({cause: count} if cause is not None else {})
    return found


def histogram_of(store: Store, run: Run) -> list[tuple[float, int]]:
    """Each bar's middle and count. The outer two are centred on the lowest and highest rewards."""
    [seen] = store.query(f"SELECT min(reward), max(reward) {_OF_RUN}", run.id)
    ends = [end for end in (*scale_of(run), *seen) if end is not None]
    low, width = min(ends), (max(ends) - min(ends)) / BINS
    query = f"SELECT CAST((reward - ?) / ? + 0.5 AS INTEGER), count(*) {_OF_RUN} GROUP BY 1"
    counts = dict(store.query(query, low, width or 1, run.id))
    return [(low + width * place, counts.get(place, 0)) for place in range(BINS + 1)]


def course_of(store: Store, run: Run) -> Course:
    phases = ", ".join(f"total({phase}_seconds) AS {phase}" for phase in PHASES)
    groups = f"""SELECT environment, split, step, count(*) AS n, count(reward) AS graded,
        total(reward) AS earned, {HAS_SIGNAL} AS signal, {phases}
        FROM rollouts WHERE run = ? AND +superseded = 0 GROUP BY "group" """
    sums = ", ".join(
        f"total({column})" for column in ("n", "graded", "earned", "graded > 1", "signal", *PHASES)
    )
    rows = store.query(f"SELECT environment, split, step, {sums} FROM ({groups}) GROUP BY 1, 2, 3", run.id)
    by_series = defaultdict(list)
    for environment, split, step, *figures in rows:
        if step is not None:
            by_series[f"{environment} {split}" if len(run.environments) > 1 else split].append(
                [step, *figures]
            )
    *_, comparable, with_signal = (int(sum(row[column] for row in rows)) for column in range(3, 8))
    seconds = {phase: sum(row[column] for row in rows) for column, phase in enumerate(PHASES, 8)}
    ordered = sorted(by_series.items(), key=lambda pair: not pair[0].endswith("train"))
    return Course({name: _points(steps) for name, steps in ordered}, comparable, with_signal, seconds)


def _points(steps: list[list[float]]) -> list[Point]:
    """A long run's neighbouring steps are pooled."""
    size, points = math.ceil(len(steps) / MAX_POINTS), []
    for first in range(0, len(steps), size):
        pool = steps[first : first + size]
        step, count, graded, earned, comparable, with_signal, *_ = map(sum, zip(*pool, strict=True))
        signal = with_signal / comparable if comparable else None
        points.append(
            Point(step / len(pool), earned / graded if graded else None, 1 - graded / count, signal)
        )
    return points
