"""Rollouts that clients play at their own pace, kept as one run for each environment."""

import asyncio
import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from gymwright.core.gym import Gym
from gymwright.core.outcome import Invalid
from gymwright.core.world import Secrets, TaskRef
from gymwright.harness import Rollout
from gymwright.runs.records import Place, Played, Run
from gymwright.runs.secrets import Redactor
from gymwright.runs.store import Store

logger = logging.getLogger(__name__)


class Archive:
    def __init__(
        self,
        folder: str | os.PathLike[str] | None,
        origin: Callable[[Gym], Played],
        secrets: Secrets,
        keys: Sequence[str | None],
    ) -> None:
        self._open = ExitStack()
        self._store, self._origin = self._open.enter_context(Store(folder)), origin
        self._secrets, self._keys = secrets, keys
        self._runs: dict[Gym, Run] = {}
        self._groups: dict[tuple[Gym, TaskRef, int], int] = {}
        self._samples: Counter[int] = Counter()

    async def add(self, gym: Gym, task: TaskRef, seed: int, rollout: Rollout) -> int:
        """Episodes of one task and seed are a group. Gives the rollout's id."""
        run = self._runs.get(gym) or self._begin(gym, task.split)
        group = self._groups.setdefault((gym, task, seed), len(self._groups))
        place = Place(gym.info.name, task.split, task.position, group, self._samples[group], seed)
        self._samples[group] += 1
        redactor = Redactor(self._secrets, run.environments[gym.info.name].options, self._keys)
        row = await asyncio.to_thread(self._store.add, run, place, await gym.task(*task), rollout, redactor)
        outcome = rollout.outcome
        result = (
            f"invalid ({outcome.cause})" if isinstance(outcome, Invalid) else f"reward {outcome.reward:g}"
        )
        logger.info("%s, %s task %d: %s; rollout %d of run %s", gym.info.name, *task, result, row.id, run.id)
        return row.id

    def close(self) -> None:
        with self._open:
            for run in self._runs.values():
                self._store.save_run(run.model_copy(update={"finished": True}))

    def _begin(self, gym: Gym, split: str) -> Run:
        settings = {"model": "mcp", "split": split, "dense": None}
        run = self._runs[gym] = self._store.new_run("eval", {gym.info.name: self._origin(gym)}, settings)
        self._open.enter_context(self._store.writing(run))
        return run
