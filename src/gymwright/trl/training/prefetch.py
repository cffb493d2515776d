"""Has the images of a trainer's next batches prepared, while it generates and learns from this one."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import Any

from transformers import TrainerCallback

from gymwright.core.world import TaskRef
from gymwright.distributed import ranks
from gymwright.trl.dataset import Row, task_key
from gymwright.trl.spec import Mix
from gymwright.utils.background import background

BATCHES_AHEAD = 2
"""The data loader reads one batch ahead, and a task may be played untouched as soon as it is read."""


class PrefetchTasks(TrainerCallback):  # type: ignore[misc]
    """Learns the order of the rows from a second sampler, which has the same seed as the trainer's own."""

    def __init__(self, trainer: Any, mix: Mix, rows: Sequence[Row]) -> None:
        self._sampler, self._mix, self._rows = trainer._get_train_sampler(), mix, rows
        self._batches: list[list[int]] = []
        """The rows that this rank plays in each generation batch, since the start of the run."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        epoch = self._next_epoch(args)
        # A run that is resumed in a later epoch starts again with the order of the first.
        self._batches = epoch * (1 + int(_batches_in(args, state.global_step)) // len(epoch))
        self.on_step_end(args, state, control)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        start = int(_batches_in(args, state.global_step)) + 1  # the present batch prepares its own
        ahead = math.ceil(_batches_in(args, state.global_step + 1)) + BATCHES_AHEAD
        stop = min(ahead, math.ceil(_batches_in(args, state.max_steps)))
        while len(self._batches) < stop:
            self._batches += self._next_epoch(args)
        keys = [task_key(self._rows[slot]) for batch in self._batches[start:stop] for slot in batch]
        for name, spec in self._mix.specs.items():
            tasks = [TaskRef(split, index) for environment, split, index in keys if environment == name]
            background().start(spec.connection.expect(tasks))

    def _next_epoch(self, args: Any) -> list[list[int]]:
        size, order, batches = args.generation_batch_size, iter(self._sampler), []
        share = size // ranks.count()
        while repeated := list(islice(order, size * args.steps_per_generation * args.num_iterations)):
            batches.append(list(dict.fromkeys(repeated[ranks.mine() * share :][:share])))
        return batches


def _batches_in(args: Any, steps: int) -> float:
    """Return how many generation batches a number of optimizer steps use up."""
    return float(steps * args.gradient_accumulation_steps / (args.steps_per_generation * args.num_iterations))
