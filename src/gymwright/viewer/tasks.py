"""Queries for the list of a run's tasks, sorted and filtered."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import stdev
from typing import Any, Literal

from pydantic import BaseModel, Field, FiniteFloat

from gymwright.runs.groups import groups_of, mean_reward
from gymwright.runs.index import phrase
from gymwright.runs.records import Row, StoredRun
from gymwright.runs.signal import Kind
from gymwright.runs.store import Store
from gymwright.viewer.overview import count_groups

PAGE = 50
MAX_CELLS = 64

_VARIANCE = "(total(reward * reward) - total(reward) * avg(reward)) / (count(reward) - 1)"
_ORDERS = {
    "low": "avg(reward) NULLS LAST",
    "high": "avg(reward) DESC",
    "spread": f"round({_VARIANCE}, 9) DESC",
    "flags": "total(flags != '') DESC",
    "failed": "total(failed != '') DESC",
    "invalid": "total(reward IS NULL) DESC",
}
_AMONG = "(environment, split, task) IN (SELECT environment, split, task FROM run_tasks WHERE {})"
_NAMES = ("name", "question", "prompt", "title", "id")


class Page(BaseModel):
    """The page number in a URL's query."""

    page: int = Field(1, ge=1, lt=10**9)


class Filter(Page):
    """The sort order and filters in the query of a list of tasks."""

    sort: Literal["task", "low", "high", "spread", "flags", "failed", "invalid"] = "task"
    split: str | None = None
    least: FiniteFloat | None = None
    most: FiniteFloat | None = None
    """`least` and `most` bound a task's mean reward."""
    spread: Literal["some", "none"] | None = None
    """Whether rewards differ within a group. A task that only fails early and passes later has no spread."""
    result: Kind | Literal["never_pass"] | None = None
    """A label of `gymwright signal`, or `never_pass`, which needs no groups."""
    flag: str | None = None
    """The name of a flag, or `any`."""
    failed: str | None = None
    cause: str | None = None
    """The cause of an invalid rollout, or `any`."""
    q: str | None = Field(None, max_length=500)

    def of_rollouts(self) -> tuple[str, list[object]]:
        """Return an SQL condition that holds for each matching rollout, and its parameters."""
        conditions = {
            "flags != ''": self.flag,
            "instr(' ' || flags || ' ', ?)": self.flag not in (None, "any") and f" {self.flag} ",
            "failed != '' AND instr(char(10) || failed || char(10), ?)": self.failed and f"\n{self.failed}\n",
            "reward IS NULL": self.cause,
            "cause = ?": self.cause != "any" and self.cause,
            "+id IN hits": self.q,
        }
        asked = {sql: value for sql, value in conditions.items() if value}
        return " AND ".join(asked), [value for sql, value in asked.items() if "?" in sql]

    def of_tasks(self) -> tuple[str, list[object]]:
        """Return an SQL `HAVING` condition that holds for each matching task, and its parameters."""
        matching, values = self.of_rollouts()
        parts = [f"max({matching})"] if matching else ["1"]
        for sign, bound in ((">=", self.least), ("<=", self.most)):
            if bound is not None:
                parts.append(f"round(avg(reward), 9) {sign} ?")
                values.append(bound)
        if self.split:
            parts.append("split = ?")
            values.append(self.split)
        if self.spread:
            parts.append(_AMONG.format(f"has_pair AND {'NOT ' * (self.spread == 'none')}signal"))
        if self.result == "never_pass":
            parts.append(_AMONG.format("graded AND NOT passed"))
        elif self.result:
            parts.append(_AMONG.format("kind = ?"))
            values.append(self.result)
        return " AND ".join(parts), values


@dataclass(frozen=True)
class TaskRow:
    """One task in the list, with its groups of rollouts."""

    label: str
    groups: Sequence[Sequence[Row]]
    """Only the latest groups, where there are too many to show."""
    rollouts: int
    mean: float | None
    spread: float | None
    matching: set[int] | None
    """The rollouts that the filter asks for. None if it asks for all."""


def tasks_of(store: Store, run: StoredRun, asked: Filter) -> tuple[list[TaskRow], int]:
    """Return one page of the tasks that match, and how many match in all."""
    if asked.q:  # searched once, for both the tasks and their cells
        store.require_index()
        store.query("CREATE TEMP TABLE hits (id INTEGER PRIMARY KEY)")
        store.query("INSERT INTO hits SELECT rowid FROM words WHERE words MATCH ?", phrase(asked.q))
    if asked.spread or asked.result:
        count_groups(store, run)
    having, values = asked.of_tasks()
    order = "" if asked.sort == "task" else f"{_ORDERS[asked.sort]}, "
    found = store.query(
        f"""SELECT environment, split, task, count(*) OVER () FROM rollouts INDEXED BY by_task
        WHERE run = ? AND superseded = 0 GROUP BY 1, 2, 3 HAVING {having}
        ORDER BY {order}1, 2, 3 LIMIT ? OFFSET ?""",
        *(run.id, *values, PAGE, (asked.page - 1) * PAGE),
    )
    tasks = [rows_of_task(store, run, *task[:3]) for task in found]
    shown = [_latest(list(groups_of(rows))) for rows in tasks]
    matching = _matching(store, asked, [row.id for groups in shown for group in groups for row in group])
    page = [_row(store, rows, groups, matching) for rows, groups in zip(tasks, shown, strict=True)]
    return page, found[0][3] if found else 0


def splits_of(store: Store, run: StoredRun) -> Counter[str]:
    """Return how many tasks a run has played in each split."""
    tasks = "SELECT split FROM rollouts WHERE run = ? AND superseded = 0 GROUP BY environment, split, task"
    return Counter(dict(store.query(f"SELECT split, count(*) FROM ({tasks}) GROUP BY 1", run.id)))


def rows_of_task(store: Store, run: StoredRun, environment: str, split: str, task: int) -> list[Row]:
    """Return a task's rollouts in a run, ordered by group and sample."""
    where = "run = ? AND superseded = 0 AND environment = ? AND split = ? AND task = ?"
    return sorted(
        store.rows_where(where, run.id, environment, split, task),
        key=lambda row: (row.place.group, row.place.sample),
    )


def label_of(store: Store, rollout: int) -> str:
    """Return a short label for a rollout's task: its name or question, or else its values."""
    [(text,)] = store.query("SELECT task FROM transcripts WHERE rollout = ?", rollout)
    task: dict[str, Any] = json.loads(text)
    named = [task[key] for key in _NAMES if isinstance(task.get(key), str)]
    return str(named[0] if named else ", ".join(f"{key}: {value!s:.80}" for key, value in task.items()))[:200]


def _row(store: Store, rows: Sequence[Row], groups: list[list[Row]], matching: set[int] | None) -> TaskRow:
    rewards = [row.reward for row in rows if row.reward is not None]
    return TaskRow(
        label_of(store, rows[0].id),
        groups,
        len(rows),
        mean_reward(rows),
        stdev(rewards) if rewards[1:] else None,
        matching,
    )


def _latest(groups: list[list[Row]]) -> list[list[Row]]:
    return [group[:MAX_CELLS] for group in groups[-max(MAX_CELLS // len(groups[-1]), 1) :]]


def _matching(store: Store, asked: Filter, ids: list[int]) -> set[int] | None:
    condition, values = asked.of_rollouts()
    if not condition:
        return None
    query = f"SELECT id FROM rollouts WHERE id IN (SELECT value FROM json_each(?)) AND {condition}"
    return {number for (number,) in store.query(query, json.dumps(ids), *values)}
