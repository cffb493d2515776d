"""A run's figures. SQLite does the counting, since a run may have a hundred thousand rollouts.

Here and in the other pages' queries, a `+` before a column keeps SQLite from choosing an index by it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from gymwright.runs.records import Measurement, Measurements, StoredRun
from gymwright.runs.store import PHASES, Store

BINS = 10
MAX_POINTS = 150

_HELD_OUT = ", held out"
_OF_RUN = "FROM rollouts WHERE run = ? AND superseded = 0"


class Totals(NamedTuple):
    """A run's counts of rollouts, and its mean reward."""

    rollouts: int = 0
    graded: int = 0
    mean: float | None = None
    flagged: int = 0


class Scale(NamedTuple):
    """A range of rewards, from the floor to the maximum."""

    low: float
    high: float

    def share(self, reward: float) -> float:
        """Return where a reward lies in the range, from 0 to 1."""
        return min(max((reward - self.low) / ((self.high - self.low) or 1), 0), 1)


class StepMetrics(NamedTuple):
    """The metrics of one training step, or of several neighbouring steps that are pooled."""

    step: float
    reward: float | None
    invalid_share: float
    signal_share: float | None


@dataclass
class FailureCounts:
    """How many rollouts had each cause of being invalid, each flag and each failed rubric item."""

    causes: Counter[str] = field(default_factory=Counter)
    flags: Counter[str] = field(default_factory=Counter)
    failed: Counter[str] = field(default_factory=Counter)


@dataclass
class Progress:
    """A run's metrics over its steps, its totals of groups, and the seconds spent in each phase."""

    series: dict[str, list[StepMetrics]]
    """The metrics by split, and by environment where there are several. Empty for a run with no steps."""
    groups: int
    """The number of groups with at least two graded rollouts. Like `mean`, it leaves out held-out ones."""
    with_signal: int
    seconds: dict[str, float]
    mean: float | None
    kinds: Counter[str]
    """How many tasks have each label of `gymwright signal`."""
    mean_over_tasks: float | None


class _Sums(NamedTuple):
    rollouts: float = 0
    graded: float = 0
    earned: float = 0
    groups: float = 0
    """The number of groups with at least two graded rollouts."""
    with_signal: float = 0


def scale_of(run: StoredRun, environment: str | None = None) -> Scale:
    """Return the reward range of one environment, or else a range that covers all of the run's."""
    infos = [played.info for name, played in run.environments.items() if environment in (name, None)]
    return Scale(
        min((info.floor for info in infos), default=0), max((info.maximum for info in infos), default=1)
    )


def totals_of(store: Store, run: StoredRun) -> Totals:
    """Count a run's rollouts, and average their rewards."""
    query = "SELECT count(*), count(reward), avg(reward), total(flags != '')"
    [(count, graded, mean, flagged)] = store.query(f"{query} {_OF_RUN}", run.id)
    return Totals(count, graded, mean, int(flagged))


def failures_of(store: Store, run: StoredRun) -> FailureCounts:
    """Count a run's invalid causes, flags and failed rubric items."""
    query, found = f"SELECT failed, flags, cause, count(*) {_OF_RUN} GROUP BY 1, 2, 3", FailureCounts()
    for failed, flags, cause, count in store.query(query, run.id):
        found.failed.update(dict.fromkeys(failed.splitlines(), count))
        found.flags.update(dict.fromkeys(flags.split(), count))
        if cause is not None:
            found.causes[cause] += count
    return found


def histogram_of(store: Store, run: StoredRun) -> list[tuple[float, int]]:
    """Return each bar's middle and count. The outer bars are centred on the lowest and highest rewards."""
    [seen] = store.query(f"SELECT min(reward), max(reward) {_OF_RUN}", run.id)
    ends = [end for end in (*scale_of(run), *seen) if end is not None]
    low, width = min(ends), (max(ends) - min(ends)) / BINS
    query = f"SELECT CAST((reward - ?) / ? + 0.5 AS INTEGER), count(*) {_OF_RUN} GROUP BY 1"
    counts = dict(store.query(query, low, width or 1, run.id))
    return [(low + width * place, counts.get(place, 0)) for place in range(BINS + 1)]


def count_groups(store: Store, run: StoredRun) -> None:
    """Make the temporary table `run_groups`, and the view `run_tasks`, with the labels of `signal`."""
    maxima = [each for name, origin in run.environments.items() for each in (name, origin.info.maximum)]
    maximum = f"CASE environment {'WHEN ? THEN ? ' * len(run.environments)} END" if maxima else "1"
    phases = ", ".join(f"total({phase}_seconds) AS {phase}" for phase in PHASES)
    store.query(
        f"""CREATE TEMP TABLE run_groups AS
        SELECT environment, split, task, step, count(*) AS n, count(reward) AS graded,
            total(reward) AS earned, coalesce(max(reward) - min(reward) > 1e-9, 0) AS signal, {phases},
            total(reward - coalesce(group_score, 0) >= {maximum} - 1e-9) AS passed
        FROM rollouts WHERE run = ? AND +superseded = 0 GROUP BY "group" """,
        *(*maxima, run.id),
    )
    store.query(
        """CREATE TEMP VIEW run_tasks AS SELECT *, CASE
            WHEN NOT has_pair THEN 'unknown' WHEN signal OR passed NOT IN (0, graded) THEN 'can_teach'
            WHEN passed THEN 'always_pass' ELSE 'always_fail' END AS kind
        FROM (SELECT environment, split, task, max(graded) > 1 AS has_pair, max(signal) AS signal,
            total(passed) AS passed, total(graded) AS graded, total(earned) / total(graded) AS mean
            FROM run_groups GROUP BY 1, 2, 3)"""
    )


def progress_of(store: Store, run: StoredRun) -> Progress:
    """Compute a run's metrics for each step and in total."""
    count_groups(store, run)
    columns = ("n", "graded", "earned", "graded > 1", "signal", *PHASES)
    sums = ", ".join(f"total({column})" for column in columns)
    rows = store.query(f"SELECT environment, split, step, {sums} FROM run_groups GROUP BY 1, 2, 3")
    by_series: dict[str, list[tuple[int, _Sums]]] = defaultdict(list)
    trained, seconds, held_out = [], dict.fromkeys(PHASES, 0.0), held_out_splits(store, run)
    for environment, split, step, *figures in rows:
        of_step, is_held_out = _Sums(*figures[: -len(PHASES)]), (environment, split) in held_out
        trained += [of_step] * (not is_held_out)
        for phase, spent in zip(PHASES, figures[-len(PHASES) :], strict=True):
            seconds[phase] += spent
        if step is not None:
            name = f"{environment} " * (len(run.environments) > 1) + split + _HELD_OUT * is_held_out
            by_series[name].append((step, of_step))
    training_first = sorted(by_series, key=lambda name: name.endswith(_HELD_OUT))
    series, whole = {name: _points(by_series[name]) for name in training_first}, _added(trained)
    labels = store.query("SELECT kind, count(*), total(mean), count(mean) FROM run_tasks GROUP BY 1")
    means = sum(count for *_, count in labels)
    return Progress(
        series,
        groups=int(whole.groups),
        with_signal=int(whole.with_signal),
        seconds=seconds,
        mean=whole.earned / whole.graded if whole.graded else None,
        kinds=Counter({kind: count for kind, count, *_ in labels}),
        mean_over_tasks=sum(total for _, _, total, _ in labels) / means if means else None,
    )


def held_out_splits(store: Store, run: StoredRun) -> set[tuple[str, str]]:
    """Return the environment and split of whatever a training only measures.

    If its trainer did not say, that is every other split of an environment that trains on `train`.
    """
    if run.kind != "train":
        return set()
    if said := {(name, each.held_out) for name, each in run.environments.items() if each.held_out}:
        return said
    played = set(store.query(f"SELECT DISTINCT environment, split {_OF_RUN}", run.id))
    return {(name, split) for name, split in played if split != "train" and (name, "train") in played}


def held_out_of(store: Store, run: StoredRun) -> Measurements | None:
    """Return a training's held-out reward at step 0 and at the latest step, or None if it has none."""
    if run.held_out and any(run.held_out):
        return run.held_out
    if not (splits := held_out_splits(store, run)):
        return None
    among = " OR ".join(["(environment = ? AND split = ?)"] * len(splits))
    rows = store.query(
        f"""SELECT step, avg(reward), count(*), count(*) - count(reward) {_OF_RUN} AND step NOT NULL
        AND ({among}) GROUP BY 1 ORDER BY 1""",
        *(run.id, *(each for pair in splits for each in pair)),
    )
    found = [Measurement(*row) for row in rows]
    if not found:
        return None
    return Measurements(None if found[0].step else found[0], found[-1] if found[-1].step else None)


def _points(steps: Sequence[tuple[int, _Sums]]) -> list[StepMetrics]:
    """Return at most `MAX_POINTS` points, by pooling the neighbouring steps of a long run."""
    size, points = math.ceil(len(steps) / MAX_POINTS), []
    for first in range(0, len(steps), size):
        pool = dict(steps[first : first + size])
        sums = _added(pool.values())
        reward = sums.earned / sums.graded if sums.graded else None
        signal_share = sums.with_signal / sums.groups if sums.groups else None
        points.append(StepMetrics(fmean(pool), reward, 1 - sums.graded / sums.rollouts, signal_share))
    return points


def _added(sums: Iterable[_Sums]) -> _Sums:
    return _Sums(*map(sum, zip(*sums, strict=True)))
