"""Prepares the images of the tasks that come next, while earlier rollouts play."""

import asyncio
import logging
from collections import deque
from collections.abc import Iterable
from itertools import islice

from gymwright.core.gym import Gym
from gymwright.core.world import TaskRef
from gymwright.utils import machine

logger = logging.getLogger(__name__)

MAX_AHEAD = 64
DELAY = 0.2
"""Episodes that begin at the same time get this many seconds to ask for their own images first."""


class Prefetcher:
    """Calls a connected Gym's `prefetch` in the background, for a few tasks at a time. Close it."""

    def __init__(self, gym: Gym) -> None:
        self._gym, self._most_at_once = gym, max(2, machine.cores() // 4)
        self._queue, self._begun = deque[TaskRef](), set[TaskRef]()
        self._workers: list[asyncio.Task[None]] = []

    def expect(self, tasks: Iterable[TaskRef]) -> None:
        """Say which tasks come next, in order. Those named earlier and not yet begun are forgotten."""
        self._queue = deque(islice(tasks, MAX_AHEAD))
        self._begun.intersection_update(self._queue)
        self._workers = [worker for worker in self._workers if not worker.done()]
        wanted = min(self._most_at_once - len(self._workers), len(self._queue) - len(self._begun))
        self._workers += [asyncio.create_task(self._work()) for _ in range(wanted)]

    async def close(self) -> None:
        """Stop. A pull or a build that is under way goes on in its thread."""
        for worker in self._workers:
            worker.cancel()
        await asyncio.gather(*self._workers, return_exceptions=True)

    async def _work(self) -> None:
        await asyncio.sleep(DELAY)
        while self._queue:
            if (task := self._queue.popleft()) not in self._begun:
                self._begun.add(task)
                try:
                    await self._gym.prefetch(task)
                except Exception as error:  # the task's own episodes try again, and report it
                    logger.debug("%s was not prepared ahead: %s", task, error)
