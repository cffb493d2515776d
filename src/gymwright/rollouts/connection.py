"""A trainer's connection to a Gym. Trainers are sync, so episodes live on the background event loop."""

import asyncio
import logging
import os
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

from gymwright.core.episode import Episode
from gymwright.core.errors import GymwrightError
from gymwright.core.gym import Gym
from gymwright.core.logs import WarnOnce
from gymwright.core.messages import JSONObject
from gymwright.core.world import EpisodeOptions, GymInfo, TaskRef
from gymwright.harness import Rollout
from gymwright.rollouts.monitor import RewardMonitor
from gymwright.rollouts.prefetch import Prefetcher
from gymwright.targets import Target, load
from gymwright.utils.background import background

logger = logging.getLogger(__name__)


class FinalRollout(NamedTuple):
    """One of this rank's rollouts, once its group is final."""

    rollout: Rollout
    group_score: float | None
    reward: float | None
    """The reward to train on, or None if the rollout is invalid."""

    @property
    def reported_reward(self) -> float | None:
        """The reward at the declared floor, as it is stored. Its scale does not change during a run."""
        return None if self.rollout.reward is None else self.rollout.reward + (self.group_score or 0)


class GroupLog(Protocol):
    """Where a training's groups are stored. Every rank makes the same calls, each with its own rollouts."""

    def register(self, connection: "Connection") -> None:
        """Take note of an environment, before any of its groups is added."""

    def add(
        self, connection: "Connection", task: TaskRef, step: int | None, own: Mapping[int, FinalRollout]
    ) -> None:
        """Store this rank's rollouts of one group, which are given by their place in it."""

    def add_alone(self, connection: "Connection", task: TaskRef, final: FinalRollout) -> None:
        """Store a rollout that was scored without its group. No other rank takes part."""


@dataclass(frozen=True)
class TrainingOptions(EpisodeOptions):
    """What a trainer plays, and how. It is plain data, so that it can be sent to another process."""

    target: Target
    load_options: Mapping[str, Any] = field(repr=False)
    split: str
    seed: int
    """With the task, it fixes each episode's seed."""
    group_size: int | None
    """How many rollouts a group has, where the trainer has said."""
    group_weight: float
    """How much of the environment's `score_group` is added to each reward."""
    max_invalid_share: float
    log: GroupLog | None

    def __post_init__(self) -> None:
        if self.group_size is not None and self.group_size < 1:
            raise ValueError(f"group_size is GRPOConfig's num_generations, so at least 1: {self.group_size}")
        if self.timeout is not None and not self.timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds: {self.timeout}")
        if not 0 <= self.max_invalid_share <= 1:
            raise ValueError(f"max_invalid_share must be from 0 to 1: {self.max_invalid_share}")


class ConnectionKey(NamedTuple):
    """Names one connection on every rank, though each rank may reach its Gym by a target of its own."""

    name: str
    split: str
    ordinal: int
    """Its number among this process's connections with that name and split."""


_ordinals = Counter[tuple[str, str]]()
_by_key = WeakValueDictionary[ConnectionKey, "Connection"]()


class Connection:
    """Loads a Gym, opens its episodes, and sees that they are closed.

    It connects on first use, again after `close`, and anew in each process. Call it on the background loop.
    """

    # These three are known once it has connected.
    info: GymInfo
    key: ConnectionKey
    monitor: RewardMonitor

    _gym: Gym | None
    _prefetcher: Prefetcher | None
    _episodes: set[Episode]
    _closing: set[asyncio.Task[None]]

    def __init__(self, options: TrainingOptions) -> None:
        self.options = options
        self.warn = WarnOnce(logger)
        self.left_out: dict[int, str] = {}
        """Why each task that was found unfit is not trained on, by its index."""
        self.is_held_out = False
        """Whether its split is only measured, where the trainer has said."""
        self._reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (self.options,)

    @staticmethod
    def find(key: ConnectionKey) -> "Connection":
        """Return this rank's connection for another rank's key. Raises `GymwrightError` if it has none."""
        if key not in _by_key:
            raise GymwrightError(
                f"another rank plays a spec of {key.name} that this one lacks; "
                "make and read the same specs, in the same order, on every rank"
            )
        return _by_key[key]

    @property
    def scores_groups(self) -> bool:
        """Whether its groups get scores from the environment's `score_group`."""
        return bool(self.info.scores_groups and self.options.group_weight)

    async def gym(self) -> Gym:
        """Return the Gym, connecting to it first if need be."""
        if self._process != os.getpid():  # after a fork, what is open belongs to the parent
            self._inherited = self._gym, self._episodes  # kept, since collecting them would close its sockets
            self._reset()
        async with self._connecting:
            if self._gym is None:
                gym = load(self.options.target, **self.options.load_options)
                await gym.connect()
                if not hasattr(self, "info"):
                    self._register(gym.info)
                background().at_exit.add(self.close)
                self._gym, self._prefetcher = gym, Prefetcher(gym)
            return self._gym

    async def expect(self, tasks: Sequence[TaskRef]) -> None:
        """Start preparing the tasks that come next, without waiting for them. See `Prefetcher`."""
        if self._prefetcher:
            self._prefetcher.expect(tasks)

    async def open(self, task: TaskRef | JSONObject) -> Episode:
        """Return a new episode, not yet started. Give it back with `release`."""
        gym = await self.gym()
        episode = gym.episode(self.options.request(task, gym.seed_for(task, self.options.seed)))
        self._episodes.add(episode)
        return episode

    @asynccontextmanager
    async def started(self, task: TaskRef | JSONObject) -> AsyncIterator[Episode]:
        """Start an episode for the block, and close it afterwards."""
        episode = await self.open(task)
        try:
            await episode.start()
            yield episode
        finally:
            await self.release(episode)

    def release(self, episode: Episode) -> asyncio.Task[None]:
        """Start closing an episode. The returned task need not be awaited."""
        self._episodes.discard(episode)
        closing = asyncio.create_task(episode.close())
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)
        return closing

    async def wait_for_released(self) -> None:
        """Wait until the episodes that have been released are closed."""
        if self._closing:
            await asyncio.wait(self._closing)

    async def close(self) -> None:
        """Close every episode, and then the Gym."""
        prefetcher, self._prefetcher = self._prefetcher, None
        for episode in list(self._episodes):
            self.release(episode)
        if prefetcher:
            await prefetcher.close()
        await self.wait_for_released()
        background().at_exit.discard(self.close)  # only now, since a signal may end the wait for this
        gym, self._gym = self._gym, None
        if gym:
            await gym.close()

    def _register(self, info: GymInfo) -> None:
        self.info, self.monitor = info, RewardMonitor(info, self.options.max_invalid_share)
        kind = info.name, self.options.split
        _ordinals[kind] += 1
        self.key = ConnectionKey(*kind, _ordinals[kind])
        _by_key[self.key] = self

    def _reset(self) -> None:
        self._process, self._connecting = os.getpid(), asyncio.Lock()
        self._gym, self._prefetcher, self._episodes, self._closing = None, None, set(), set()
