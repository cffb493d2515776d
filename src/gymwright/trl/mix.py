"""Several environments in one run."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice

from gymwright.trl.adapter import AdapterFactory
from gymwright.trl.dataset import Row
from gymwright.trl.spec import OpenRewardSpec
from gymwright.trl.trainable import Trainable


class Mix(Trainable):
    """Specs by name, used like one spec. Each prompt shows only its own environment's tools.

    Args:
        specs: A mix that serves as another's evaluation set must use the same names.
        weights: Each environment's share of the rows. By default every task appears once.
        size: How many rows, if weighted. By default as many as there are tasks in all; an environment
            with too few for its share repeats them, and one with too many is sampled.
        seed: Fixes that sample.
    """

    def __init__(
        self,
        specs: Mapping[str, OpenRewardSpec],
        weights: Mapping[str, float] | None = None,
        *,
        size: int | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(specs, Mapping) or not specs:
            raise ValueError('a mix takes specs by name, such as {"math": math_spec, "code": code_spec}')
        if weights is not None and weights.keys() != specs.keys():
            raise ValueError(f"give one weight for each of {', '.join(specs)}, not for {', '.join(weights)}")
        if weights and not all(0 < weight < math.inf for weight in weights.values()):
            raise ValueError("every weight must be a positive number")
        if size is not None and (weights is None or size < len(specs)):
            raise ValueError("size needs weights, and room for one row of each environment")
        self.specs = dict(specs)
        self._weights, self._size, self._seed = weights, size, seed

    @cached_property
    def environment_factory(self) -> dict[str, AdapterFactory]:
        return {name: spec.environment_factory for name, spec in self.specs.items()}

    @cached_property
    def get_reward_factory(self) -> dict[str, AdapterFactory]:
        return {name: spec.get_reward_factory for name, spec in self.specs.items()}

    def close(self) -> None:
        for spec in self.specs.values():
            spec.close()

    def _fetch_rows(self) -> list[Row]:
        """Evenly interleaved, so the shares hold even if the trainer does not shuffle."""
        placed: list[tuple[float, Row]] = []
        for name, count in self._counts().items():
            rows = self.specs[name].rows
            chosen = rows if count == len(rows) else islice(_shuffled_forever(rows, self._seed), count)
            placed += [
                ((n + 0.5) / count, {"task_split": "train", **row, "environment": name})
                for n, row in enumerate(chosen)
            ]
        return [row for _, row in sorted(placed, key=lambda pair: pair[0])]

    def _counts(self) -> dict[str, int]:
        counts = {name: len(spec.rows) for name, spec in self.specs.items()}
        if not self._weights:
            return counts
        scale = (self._size or sum(counts.values())) / sum(self._weights.values())
        return {name: max(1, round(self._weights[name] * scale)) for name in counts}


def _shuffled_forever(rows: Sequence[Row], seed: int) -> Iterator[Row]:
    order = random.Random(seed)
    while True:
        yield from order.sample(rows, len(rows))
