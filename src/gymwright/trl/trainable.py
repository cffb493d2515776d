"""What a spec and a mix of specs have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

from gymwright.trl.dataset import Row, dataset_of
from gymwright.trl.rewards import Rewards, environment_reward


class Trainable(ABC):
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def train_dataset(self) -> Any:
        """A `datasets.Dataset` of `prompt` (empty, for `reset` to fill), `task_index` and task fields."""
        return dataset_of(self.rows)

    @property
    def reward_funcs(self) -> Callable[..., Rewards]:
        return environment_reward

    @cached_property
    def rows(self) -> list[Row]:
        """The rows of `train_dataset`."""
        return self._fetch_rows()

    @abstractmethod
    def close(self) -> None:
        """Close open episodes and connections now, rather than when the process exits."""

    @abstractmethod
    def _fetch_rows(self) -> list[Row]: ...
