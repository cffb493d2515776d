"""A set of tasks: the one interface between every source of environments and every user of them."""

import hashlib
import json
import logging
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

from pydantic import BaseModel

from gymwright.core.episode import Episode
from gymwright.core.errors import DeclarationError, UnknownTask
from gymwright.core.logs import WarnOnce
from gymwright.core.messages import JSONObject
from gymwright.core.outcome import is_reward
from gymwright.core.tools import ListToolsOutput, ToolCall
from gymwright.core.world import EpisodeRequest, Exclusion, GymInfo, Secrets, TaskRef, World


@dataclass(frozen=True)
class Candidate:
    """A submission whose reward is known. One with less than full marks declares that much partial credit."""

    name: str
    steps: Sequence[ToolCall | str]
    """Tool calls, perhaps followed by a final message."""
    reward: float

    def __post_init__(self) -> None:
        steps = (self.steps,) if isinstance(self.steps, str | ToolCall) else tuple(self.steps)
        object.__setattr__(self, "steps", steps)
        if not all(isinstance(step, ToolCall | str) for step in steps):
            raise DeclarationError(f"the steps of the candidate {self.name!r} must be ToolCalls or a message")
        if not is_reward(self.reward):
            raise DeclarationError(f"the reward of the candidate {self.name!r} must be a finite number")


@dataclass(frozen=True)
class AuditHints:
    """What a task's author can tell an audit. None of it is for the agent, so it is never served."""

    candidates: Sequence[Candidate] = ()
    grader_source: str = ""
    """The grader's code. The audit searches it for paths, which a model would find by trying."""
    reference_source: str = ""
    """The reference's script. A file that it reads is not a leak."""
    is_local: bool = False
    """The world runs on this machine."""


@dataclass(frozen=True)
class Resources:
    """What a cluster sets aside for one episode."""

    cpus: float = 1
    memory_mb: int = 0
    gpus: float = 0

    def __post_init__(self) -> None:
        if not all(isinstance(each, int | float) and 0 <= each < math.inf for each in vars(self).values()):
            raise DeclarationError(f"resources are numbers from 0 up, and these are {self!r}")

    def __str__(self) -> str:
        amounts = {"CPUs": self.cpus, "MB": self.memory_mb, "GPUs": self.gpus}
        return " and ".join(f"{amount:g} {unit}" for unit, amount in amounts.items() if amount) or "nothing"


@dataclass(frozen=True)
class Needs:
    """What an episode needs of the machine that it runs on."""

    resources: Resources | None = None
    """None if the episode asks for nothing, and may share a process with others."""
    images: Sequence[object] = ()
    """The `gymwright.sandbox.Image`s that can be sent ahead of it."""
    variables: Sequence[str] = ()
    """The names of the environment variables that it may read."""


logger = logging.getLogger(__name__)


class Split(BaseModel, extra="forbid"):
    """A named subset of the tasks."""

    name: str
    type: Literal["train", "validation", "test"]

    @classmethod
    def named(cls, name: str) -> Self:
        """Return a split whose type is guessed from its name."""
        return cls.model_validate({"name": name, "type": name if name in ("train", "test") else "validation"})


class Gym(ABC):
    """A set of tasks, and a way to open an episode of each. Use it with `async with`, on one event loop."""

    info: GymInfo
    """Its description, which is known once it is connected."""
    left_out: Sequence[Exclusion] = ()
    """The tasks in its source that it does not offer. A stored run records them."""

    async def __aenter__(self) -> Self:
        try:
            await self.connect()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def connect(self) -> None:  # noqa: B027
        """Do whatever I/O is needed before first use. A Gym's constructor does none."""

    async def close(self) -> None:  # noqa: B027
        """Free what `connect` took."""

    @abstractmethod
    async def splits(self) -> list[Split]:
        """Return the splits."""

    @abstractmethod
    async def num_tasks(self, split: str) -> int:
        """Return the size of a split. Raises `UnknownTask` if there is no such split."""

    @abstractmethod
    async def task(self, split: str, index: int) -> JSONObject:
        """Return one task. A negative index counts from the end. Raises `UnknownTask` if there is none."""

    @abstractmethod
    async def tools(self) -> ListToolsOutput:
        """Return the tools that every task has."""

    @abstractmethod
    def world(self, request: EpisodeRequest) -> World:
        """Return a world for one episode. It has not started, and holds no resources yet."""

    async def tasks(self, split: str, start: int | None = None, stop: int | None = None) -> list[JSONObject]:
        """Return a slice of a split."""
        return [await self.task(split, index) for index in range(await self.num_tasks(split))[start:stop]]

    async def audit_hints(self, split: str, index: int) -> AuditHints:
        """Return what the task's author can tell an audit."""
        return AuditHints()

    async def task_digest(self, split: str, index: int) -> str | None:
        """Return a hash that changes when this task or its grader does, or None where that cannot be known.

        A Gym whose own digest covers all its tasks overrides this, so that one task's change spares the rest.
        """
        if self.info.digest is None:
            return None
        content = json.dumps([self.info.digest, await self.task(split, index)], default=str)
        return hashlib.sha256(content.encode()).hexdigest()

    async def needs(self, task: TaskRef | JSONObject) -> Needs:
        """Return what an episode of this task needs of a machine."""
        return Needs()

    async def prefetch(self, task: TaskRef) -> None:  # noqa: B027
        """Build or pull what a task needs, as it will soon be played.

        This only saves time: an episode must work without it, and any error from it is ignored.
        """

    def open(
        self,
        split: str,
        index: int,
        *,
        seed: int | None = None,
        secrets: Secrets | None = None,
        dense: bool | None = None,
        timeout: float | None = None,
    ) -> Episode:
        """Return an episode of one task, not yet started. `EpisodeOptions` explains the options."""
        return self.episode(
            EpisodeRequest(TaskRef(split, index), seed, secrets=secrets or {}, dense=dense, timeout=timeout)
        )

    def episode(self, request: EpisodeRequest) -> Episode:
        """Return an episode as `open` does, for a task that may also be given whole."""
        return Episode(self.world(request), self.info, request, self._warn)

    def seed_for(self, task: TaskRef | JSONObject, base: int) -> int:
        """Return a seed that depends only on the task and `base`, so that a group agrees on it across
        processes.
        """
        base = base if self.info.seed is None else self.info.seed
        return zlib.crc32(json.dumps([base, task], sort_keys=True, default=str).encode()) >> 1

    async def check_split(self, split: str) -> None:
        """Raise `UnknownTask`, naming the splits that there are, unless this is one."""
        names = [known.name for known in await self.splits()]
        if split not in names:
            raise UnknownTask(f"{self.info.name} has no split {split!r}; it has {', '.join(names)}")

    async def locate(self, split: str, index: int) -> int:
        """Return the index counted from the start. Raises `UnknownTask` if there is no such task."""
        count = await self.num_tasks(split)
        if not -count <= index < count:
            raise UnknownTask(f"{self.info.name} has no task {index} in {split!r}, which holds {count}")
        return index % count

    @cached_property
    def _warn(self) -> WarnOnce:
        return WarnOnce(logger)


class Wrapper(Gym):
    """A Gym that forwards everything to another. A subclass overrides what it changes."""

    def __init__(self, gym: Gym) -> None:
        self.gym = gym
        if hasattr(gym, "info"):
            self.info = gym.info

    async def connect(self) -> None:
        await self.gym.connect()
        self.info = self.gym.info

    async def close(self) -> None:
        await self.gym.close()

    async def splits(self) -> list[Split]:
        return await self.gym.splits()

    async def num_tasks(self, split: str) -> int:
        return await self.gym.num_tasks(split)

    async def task(self, split: str, index: int) -> JSONObject:
        return await self.gym.task(split, index)

    async def tasks(self, split: str, start: int | None = None, stop: int | None = None) -> list[JSONObject]:
        return await self.gym.tasks(split, start, stop)

    async def tools(self) -> ListToolsOutput:
        return await self.gym.tools()

    async def audit_hints(self, split: str, index: int) -> AuditHints:
        return await self.gym.audit_hints(split, index)

    async def task_digest(self, split: str, index: int) -> str | None:
        return await self.gym.task_digest(split, index)

    async def needs(self, task: TaskRef | JSONObject) -> Needs:
        return await self.gym.needs(task)

    async def prefetch(self, task: TaskRef) -> None:
        await self.gym.prefetch(task)

    def world(self, request: EpisodeRequest) -> World:
        return self.gym.world(request)
