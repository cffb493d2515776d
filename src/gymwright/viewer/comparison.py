"""Two runs compared: task by task, or rollout by rollout if they are gradings of the same rollouts."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from gymwright.runs.records import StoredRun
from gymwright.runs.store import Store
from gymwright.runs.verdicts import changed_scores
from gymwright.viewer.tasks import PAGE, label_of

MAX_RANGES = 50

Changed = dict[str, tuple[float | None, float | None]]

_CHANGED = "(a IS NULL) != (b IS NULL) OR abs(b - a) > 1e-9 OR old_scores IS NOT NULL"
# A regrade gives each rollout the place that its original has, however many regrades lie between them.
_BY_ROLLOUT = """
SELECT new.task, new.split, old.id AS first, new.id AS second, old.reward AS a, new.reward AS b,
    iif(was.scores != now.scores AND new.reward NOT NULL AND old.reward NOT NULL, was.scores, NULL)
        AS old_scores,
    now.scores AS new_scores
FROM rollouts AS new
CROSS JOIN rollouts AS old ON old.run = ?1 AND old."group" = new."group" AND old.sample = new.sample
LEFT JOIN scores AS was ON was.rollout = old.id LEFT JOIN scores AS now ON now.rollout = new.id
WHERE new.run = ?2 AND new.superseded = 0 AND +old.superseded = 0"""
_TASKS = """SELECT {environment} AS environment, split, task, max(id) AS id, avg(reward) AS reward
FROM rollouts WHERE run = ? AND superseded = 0 GROUP BY rollouts.environment, 2, 3"""
_SAME_TASK = "USING (environment, split, task)"
_BY_TASK = f"""
SELECT task, split, old.id AS first, new.id AS second, old.reward AS a, new.reward AS b,
    NULL AS old_scores, NULL AS new_scores
FROM new_tasks AS new JOIN old_tasks AS old {_SAME_TASK}"""


class Difference(NamedTuple):
    """A task, or a rollout, whose reward or verdicts differ between two runs."""

    task: int
    split: str
    first: int
    second: int
    """`first` and `second` are the ids of a rollout in each run."""
    before: float | None
    after: float | None
    label: str
    items: Changed


class Unshared(NamedTuple):
    """The tasks that only one of two runs has played."""

    tasks: int
    mean: float | None
    names: str


@dataclass(frozen=True)
class Comparison:
    """The counts of what differs between two runs, and one page of the differences."""

    by_rollout: bool
    shared: int
    graded: int
    """How many of the shared have a reward in both runs. `before` and `after` are their means."""
    before: float | None
    after: float | None
    rose: int
    fell: int
    changed: int
    """This also counts those that became or ceased to be invalid, or whose verdicts alone differ."""
    items: dict[str, Counter[str]]
    """For each verdict that changed, in how many rollouts it `rose`, `fell`, was `added` or was `dropped`."""
    unshared: list[Unshared]
    """The first run's own tasks, and the second's. It is empty for a comparison by rollout."""
    page: list[Difference]
    tasks_differ: bool
    """Whether some tasks that were paired by index are not the same. Only a sample is compared."""


def compare(store: Store, first: StoredRun, second: StoredRun, page: int) -> Comparison:
    """Compare what two runs share. The temporary tables that it makes go when the store is closed."""
    by_rollout, unshared = _origin_of(store, first) == _origin_of(store, second), []
    if by_rollout:
        store.require_index()
        store.query(f"CREATE TEMP TABLE pairs AS {_BY_ROLLOUT}", first.id, second.id)
    else:
        is_lone = len(first.environments) == len(second.environments) == 1  # then its name may differ
        tasks = _TASKS.format(environment="''" if is_lone else "environment")
        for table, run in (("old_tasks", first), ("new_tasks", second)):
            store.query(f"CREATE TEMP TABLE {table} AS {tasks}", run.id)
            store.query(f"CREATE INDEX {table}_key ON {table} (environment, split, task)")
        store.query(f"CREATE TEMP TABLE pairs AS {_BY_TASK}")
        unshared = [_unshared(store, "old_tasks", "new_tasks"), _unshared(store, "new_tasks", "old_tasks")]
    [(shared, graded, before, after, rose, fell, changed)] = store.query(
        f"""SELECT count(*), count(a + b), avg(a + 0 * b), avg(b + 0 * a),
        count(*) FILTER (WHERE b - a > 1e-9), count(*) FILTER (WHERE a - b > 1e-9),
        count(*) FILTER (WHERE {_CHANGED}) FROM pairs"""
    )
    found = store.query(
        f"""SELECT task, split, first, second, a, b, old_scores, new_scores FROM pairs WHERE {_CHANGED}
        ORDER BY (a IS NULL) != (b IS NULL) DESC, abs(b - a) DESC, second LIMIT ? OFFSET ?""",
        *(PAGE, (page - 1) * PAGE),
    )
    [(tasks_differ,)] = store.query(
        """SELECT total(old.task != new.task) FROM (SELECT first, second FROM pairs LIMIT 200)
        JOIN transcripts AS old ON old.rollout = first JOIN transcripts AS new ON new.rollout = second"""
    )
    differences = [Difference._make([*row[:6], label_of(store, row[3]), _changed(*row[6:])]) for row in found]
    counts = (shared, graded, before, after, rose, fell, changed)
    return Comparison(by_rollout, *counts, _items(store), unshared, differences, bool(tasks_differ))


def _origin_of(store: Store, run: StoredRun) -> str:
    """Return the id of the run that played a run's rollouts, as far back as the store can trace them."""
    name, parent = run.id, run.parent
    while parent:
        found = store.query("SELECT json_extract(body, '$.parent') FROM runs WHERE id = ?", parent)
        name, parent = parent, found[0][0] if found else None
    return name


def _changed(old: str | None, new: str) -> Changed:
    return changed_scores(json.loads(old), json.loads(new)) if old else {}


def _items(store: Store) -> dict[str, Counter[str]]:
    """Count the ways in which each verdict changed, with the one that changed most often first."""
    items = defaultdict[str, Counter[str]](Counter)
    query = "SELECT old_scores, new_scores, count(*) FROM pairs WHERE old_scores IS NOT NULL GROUP BY 1, 2"
    for old, new, count in store.query(query):
        for name, (was, now) in _changed(old, new).items():
            how = "added" if was is None else "dropped" if now is None else "rose" if now > was else "fell"
            items[name][how] += count
    return dict(sorted(items.items(), key=lambda item: -item[1].total()))


def _unshared(store: Store, own: str, other: str) -> Unshared:
    """Return the tasks in one table that another lacks, named by ranges of their numbers."""
    rows = store.query(
        f"""SELECT environment, split, task, own.reward FROM {own} AS own
        LEFT JOIN {other} AS other {_SAME_TASK} WHERE other.id IS NULL ORDER BY 1, 2, 3"""
    )
    ranges, named = [], None
    for (*where, _), run in groupby(enumerate(rows), key=lambda each: (*each[1][:2], each[1][2] - each[0])):
        numbers = [row[2] for _, row in run]
        heading, named = f"{' '.join(where).strip()} " * (where != named), where
        ranges.append(f"{heading}{numbers[0]}" + f" to {numbers[-1]}" * bool(numbers[1:]))
    rewards = [reward for *_, reward in rows if reward is not None]
    names = ", ".join(ranges[:MAX_RANGES]) + ", and more" * bool(ranges[MAX_RANGES:])
    return Unshared(len(rows), sum(rewards) / len(rewards) if rewards else None, names)
