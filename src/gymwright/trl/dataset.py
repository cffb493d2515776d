"""A spec's tasks as the rows that TRL samples from."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from gymwright.core.errors import GymwrightError, needs_extra
from gymwright.core.messages import JSONObject
from gymwright.distributed import ranks
from gymwright.rollouts.connection import Connection
from gymwright.rollouts.sampling import SignalWeights
from gymwright.runs import TaskSelection
from gymwright.trainers.selection import chosen_tasks
from gymwright.utils.concurrency import for_each

Row = dict[str, Any]

# Columns that TRL or `reset` would act on, or that would clash with a reward function's other arguments.
_RESERVED = frozenset(
    """completion completion_ids completions environment environments image images log_extra log_metric
    prompts self task_spec task_split trainer_state""".split()
)


@dataclass(frozen=True)
class TaskFilter:
    """Which tasks of a split a spec uses. `OpenRewardSpec` documents the fields."""

    num_tasks: int | None
    indices: Sequence[int] | None
    selection: TaskSelection | None
    include_metadata: bool

    def __post_init__(self) -> None:
        if self.num_tasks is not None and self.indices is not None:
            raise ValueError("Provide num_tasks or indices, not both.")
        if self.selection and self.indices is not None:
            raise ValueError("Provide a selection or indices, not both.")
        if self.num_tasks is not None and self.num_tasks < 0:
            raise ValueError(f"num_tasks cannot be negative: {self.num_tasks}")


async def fetch_rows(connection: Connection, choice: TaskFilter) -> list[Row]:
    """Return a row for each chosen task. Raises `GymwrightError` if there is none."""
    gym, split, indices = await connection.gym(), connection.options.split, choice.indices
    if choice.selection:
        indices = await chosen_tasks(gym, split, choice.selection, choice.num_tasks)
    tasks: Sequence[JSONObject]
    if indices is not None and choice.include_metadata:
        tasks = await for_each(indices, partial(gym.task, split))
    elif indices is not None:
        tasks = [{}] * len(indices)
    elif choice.include_metadata:
        tasks = await gym.tasks(split, stop=choice.num_tasks)
    else:
        tasks = [{}] * len(range(await gym.num_tasks(split))[: choice.num_tasks])
    if not tasks:
        raise GymwrightError(f"no task of {gym.info.name} is selected from its split {split!r}")
    # Each row names its split, so that one factory can play a training set and an evaluation set.
    place = {} if split == "train" else {"task_split": split}
    column_of = _column_names(sorted({field for task in tasks for field in task} - {"prompt", "task_index"}))
    return [
        {"prompt": [{"role": "user", "content": ""}], "task_index": index, **place}
        | {column: task.get(field) for field, column in column_of.items()}
        for index, task in zip(range(len(tasks)) if indices is None else indices, tasks, strict=True)
    ]


def dataset_of(rows: Sequence[Row]) -> Any:
    """Return rows as a `datasets.Dataset`. A column that Arrow cannot hold is stored as JSON."""
    with needs_extra("train"):
        import datasets

    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: [row.get(name) for row in rows] for name in names}
    mixed = [name for name, values in columns.items() if not _fits_arrow(values)]
    for name in mixed:
        columns[name] = [None if value is None else _as_json(value) for value in columns[name]]
    dataset = datasets.Dataset.from_dict(columns)
    for name in mixed:
        dataset = dataset.cast_column(name, datasets.Json())
    return dataset


def drawn_dataset(size: int, draw: Callable[[list[int]], Sequence[Row]]) -> Any:
    """Return a dataset of `size` slots, whose rows `draw` chooses each time that a batch of slots is read."""
    slots = [{"prompt": "", "slot": slot} for slot in range(size)]
    return dataset_of(slots).with_transform(partial(_fill, draw))


def _fill(draw: Callable[[list[int]], Sequence[Row]], batch: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
    # The trainer reads a batch at once, with each slot as many times as a group has rollouts.
    slots = list(dict.fromkeys(batch["slot"]))
    chosen = dict(zip(slots, draw(slots), strict=True))
    names = dict.fromkeys(name for row in chosen.values() for name in row)
    return {name: [chosen[slot].get(name) for slot in batch["slot"]] for name in names}


class SignalSampler:
    """Draws the tasks that still have signal more often than the rest.

    Train on its `dataset`, and call `observe` from your reward function, on every rank.
    """

    def __init__(self, rows: Sequence[Row], seed: int = 0) -> None:
        self._rows, self._weights = rows, SignalWeights([task_key(row) for row in rows], seed)

    @property
    def dataset(self) -> Any:
        """A dataset as long as the rows. A slot whose own task has no signal mostly gives another."""
        return drawn_dataset(len(self._rows), self.draw)

    def weight(self, row: Mapping[str, Any]) -> float:
        """Return how often a row's task is drawn, from 0.1 to 1."""
        return self._weights.weight(task_key(row))

    def observe(self, batch: Mapping[str, Any], rewards: Sequence[float | None]) -> None:
        """Update the weights from a reward function's keywords and its result."""
        columns = [name for name in ("environment", "task_split", "task_index") if name in batch]
        tasks = [task_key({name: batch[name][n] for name in columns}) for n in range(len(rewards))]
        self._weights.update(ranks.gather_batch(list(zip(tasks, rewards, strict=True))))

    def draw(self, slots: Sequence[int]) -> list[Row]:
        """Return a row for each slot: its own, or by chance another if its task has no signal."""
        return [self._rows[self._weights.draw(slot)] for slot in slots]


def task_key(row: Mapping[str, Any]) -> tuple[str | None, str, int]:
    """Return the environment, split and index that a row names. The first is None outside a mix."""
    return row.get("environment"), row.get("task_split") or "train", row["task_index"]


def _column_names(fields: Sequence[str]) -> dict[str, str]:
    names = {}
    for field in fields:
        name = field
        while name in _RESERVED or (name != field and name in fields):
            name = f"task_{name}"
        names[field] = name
    return names


def _fits_arrow(values: list[Any]) -> bool:
    import pyarrow

    try:
        # Arrow would also pad dicts with missing keys, and read a string among lists as its letters.
        return bool(pyarrow.array(values).to_pylist() == values)
    except (pyarrow.ArrowException, OverflowError, TypeError, ValueError):
        return False


def _as_json(value: object) -> str:
    def integer(digits: str) -> int | str:  # the reader in `datasets` stops at 64 bits
        return int(digits) if abs(int(digits)) < 2**63 else digits

    return json.dumps(json.loads(json.dumps(value, default=_plain), parse_int=integer))


def _plain(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else str(value)
