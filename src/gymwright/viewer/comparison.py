"""Two runs, task by task; or a run and its regrade, rollout by rollout."""

from dataclasses import dataclass
from typing import NamedTuple

from gymwright.runs.records import Run
from gymwright.runs.store import Store
from gymwright.viewer.tasks import PAGE, label_of

_CHANGED = "(a IS NULL) != (b IS NULL) OR abs(b - a) > 1e-9 OR differs"
_BY_ROLLOUT = """
SELECT new.task, new.split, old.id AS first, new.id AS second, old.reward AS a, new.reward AS b,
    old.failed != new.failed AS differs
FROM rollouts AS new CROSS JOIN rollouts AS old ON old.id = new.source
WHERE +old.run = ?1 AND new.run = ?2 AND new.superseded = 0"""


class Difference(NamedTuple):
    task: int
    split: str
    first: int
    second: int
    """A rollout of each run."""
    before: float | None
    after: float | None
    label: str


@dataclass(frozen=True)
class Comparison:
    by_rollout: bool
    shared: int
    rose: int
    fell: int
    changed: int
    """With those that became or ceased to be invalid, or failed other items for the same reward."""
    page: list[Difference]
    tasks_differ: bool
    """Some that were paired by their number are not the same task. Only a sample is looked at."""


def compare(store: Store, first: Run, second: Run, page: int) -> Comparison:
    by_rollout = second.parent == first.id
    pairs = _BY_ROLLOUT if by_rollout else _by_task(first, second)
    store.query(f"CREATE TEMP TABLE pairs AS {pairs}", first.id, second.id)  # it goes with the connection
    [counts] = store.query(
        f"SELECT count(*), total(b - a > 1e-9), total(a - b > 1e-9), total({_CHANGED}) FROM pairs"
    )
    found = store.query(
        f"""SELECT task, split, first, second, a, b FROM pairs WHERE {_CHANGED}
        ORDER BY (a IS NULL) != (b IS NULL) DESC, abs(b - a) DESC, second LIMIT ? OFFSET ?""",
        *(PAGE, (page - 1) * PAGE),
    )
    [(tasks_differ,)] = store.query(
        """SELECT total(old.task != new.task) FROM (SELECT first, second FROM pairs LIMIT 200)
        JOIN transcripts AS old ON old.rollout = first JOIN transcripts AS new ON new.rollout = second"""
    )
    shared, rose, fell, changed = map(int, counts)
    differences = [Difference._make([*row, label_of(store, row[3])]) for row in found]
    return Comparison(by_rollout, shared, rose, fell, changed, differences, bool(tasks_differ))


def _by_task(first: Run, second: Run) -> str:
    """Two runs of one environment each are paired even if it has been renamed."""
    is_lone = len(first.environments) == len(second.environments) == 1
    name = "(SELECT environment FROM rollouts WHERE run = ?1 LIMIT 1)" if is_lone else "new.environment"
    return f"""
    SELECT new.task, new.split, max(old.id) AS first, second, avg(old.reward) AS a, b, 0 AS differs FROM (
        SELECT environment, split, task, max(id) AS second, avg(reward) AS b FROM rollouts
        WHERE run = ?2 AND superseded = 0 GROUP BY 1, 2, 3
    ) AS new CROSS JOIN rollouts AS old ON old.run = ?1 AND old.superseded = 0
        AND old.environment = {name} AND old.split = new.split AND old.task = new.task
    GROUP BY second"""
