"""A Gym whose tasks are read here, and whose episodes run wherever Ray finds room."""

import asyncio
import math
from dataclasses import replace
from functools import partial
from typing import Any

from gymwright.cluster.connection import LOCAL, join
from gymwright.cluster.courier import Courier
from gymwright.cluster.pool import Pool
from gymwright.cluster.world import RayWorld
from gymwright.core.blocks import JSONObject
from gymwright.core.errors import DeclarationError, GymwrightError
from gymwright.core.gym import Gym
from gymwright.core.hints import AuditHints
from gymwright.core.needs import Needs, Resources
from gymwright.core.world import EpisodeRequest, TaskRef, World
from gymwright.core.wrapper import Wrapper
from gymwright.tasks.lock import LockedGym


class RayGym(Wrapper):
    """
    Args:
        address: `local` for this machine's cores, `auto`, or the `HOST:PORT` of a cluster's head.
        cpus: For each episode, in place of what its task asks for. With 0, episodes share actors.
    """

    def __init__(self, gym: Gym, address: str = LOCAL, *, cpus: float | None = None) -> None:
        if cpus is not None and not 0 <= cpus < math.inf:
            raise DeclarationError(f"an episode's CPUs are a number from 0 up, and not {cpus}")
        super().__init__(gym)
        self._address, self._cpus = address, cpus
        self._placing: tuple[Pool, Courier] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(RayGym, cpus=self._cpus), (self.gym, self._address)

    async def connect(self) -> None:
        await super().connect()
        node = await join(self._address)
        if self._placing is None:
            # A lock is checked here. The nodes get these very files and images, and need build nothing.
            pool, sent = Pool.of_loop(), self.gym.gym if isinstance(self.gym, LockedGym) else self.gym
            self._placing = pool, Courier(sent, pool, node)
            pool.users += 1

    async def close(self) -> None:
        placing, self._placing = self._placing, None
        if placing:
            pool, courier = placing
            unloading = (actor.ask("unload", courier.key) for actor in courier.actors if not actor.is_lost)
            await asyncio.gather(*unloading, return_exceptions=True)
            pool.users -= 1
            if not pool.users:
                pool.close()
        await super().close()

    async def audit_hints(self, split: str, index: int) -> AuditHints:
        hints = await super().audit_hints(split, index)
        return replace(hints, is_local=hints.is_local and self._address == LOCAL)

    async def needs(self, task: TaskRef | JSONObject) -> Needs:
        needs = await super().needs(task)
        if self._cpus is None:
            return needs
        asked = replace(needs.resources or Resources(), cpus=self._cpus)
        return replace(needs, resources=asked if self._cpus else None)

    async def fixed_room(self, task: TaskRef) -> int | None:
        """How many such episodes fit at once. None if any number do, or a cluster might grow."""
        import ray

        if self._address != LOCAL or not (asked := (await self.needs(task)).resources):
            return None
        total = ray.cluster_resources()
        amounts = {"CPU": asked.cpus, "GPU": asked.gpus, "memory": asked.memory_mb * 2**20}
        return min(
            (int(total.get(name, 0) / amount) for name, amount in amounts.items() if amount), default=None
        )

    def world(self, request: EpisodeRequest) -> World:
        if self._placing is None:
            raise GymwrightError("this Gym is not connected; use it inside `async with load(target) as gym:`")
        # The limit on time is kept here, where waiting for room counts too.
        there = replace(request, seed=self.info.seed if request.seed is None else request.seed, timeout=None)
        return RayWorld(*self._placing, there, partial(self.needs, request.task))
