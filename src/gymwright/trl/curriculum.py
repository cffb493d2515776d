"""A sampler that favours the tasks that still have signal."""

import random
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from gymwright.runs.signal import has_signal
from gymwright.trl import ranks
from gymwright.trl.dataset import Row, dataset_of

LEAST = 0.1
"""A task that had no signal may gain some as the model learns, so none is dropped for good."""
MEMORY = 0.3
"""How much of a task's weight is left from before its latest group."""


class SignalSampler:
    """Train on its `dataset`, and call `observe` from your reward function, on every rank."""

    def __init__(self, rows: Sequence[Row], seed: int = 0) -> None:
        self._rows, self._seed, self._batches = rows, seed, 0
        self._recent: dict[Hashable, float] = {}

    @property
    def dataset(self) -> Any:
        """As long as the rows. A slot whose own row has no signal mostly gives another."""
        slots = [{"prompt": "", "slot": slot} for slot in range(len(self._rows))]
        return dataset_of(slots).with_transform(self._fill)

    def weight(self, row: Mapping[str, Any]) -> float:
        return max(self._recent.get(_key(row), 1.0), LEAST)

    def observe(self, batch: Mapping[str, Any], rewards: Sequence[float | None]) -> None:
        """Given a reward function's keywords, and its result."""
        columns = [name for name in ("environment", "task_split", "task_index") if name in batch]
        part = [(_key({name: batch[name][n] for name in columns}), each) for n, each in enumerate(rewards)]
        groups: dict[Hashable, list[float]] = {}
        for key, reward in ranks.gather_batch(part):
            if reward is not None:
                groups.setdefault(key, []).append(reward)
        self._batches += 1
        for key, graded in groups.items():
            if graded[1:]:
                signal = float(has_signal(graded))
                self._recent[key] = MEMORY * self._recent.get(key, signal) + (1 - MEMORY) * signal

    def _fill(self, batch: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
        """The trainer reads a batch at once, with each slot as many times as a group has rollouts."""
        chosen = {slot: self._choose(slot) for slot in dict.fromkeys(batch["slot"])}
        names = dict.fromkeys(name for row in chosen.values() for name in row)
        return {name: [chosen[slot].get(name) for slot in batch["slot"]] for name in names}

    def _choose(self, slot: int) -> Row:
        # Each rank reads other slots, so no draw may depend on those before it.
        row, draw = self._rows[slot], random.Random(f"{self._seed}/{self._batches}/{slot}")
        while draw.random() >= self.weight(row):
            row = draw.choice(self._rows)
        return row


def _key(row: Mapping[str, Any]) -> Hashable:
    return row.get("environment"), row.get("task_split") or "train", row["task_index"]
