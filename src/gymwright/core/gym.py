"""A set of tasks: the one interface between every source of environments and every user of them."""

import json
import logging
import zlib
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Literal, Self

from pydantic import BaseModel

from gymwright.core.blocks import JSONObject
from gymwright.core.episode import Episode
from gymwright.core.errors import UnknownTask
from gymwright.core.hints import AuditHints
from gymwright.core.needs import Needs
from gymwright.core.tools import ListToolsOutput
from gymwright.core.warn import WarnOnce
from gymwright.core.world import EpisodeRequest, GymInfo, Secrets, TaskRef, World

logger = logging.getLogger(__name__)


class Split(BaseModel, extra="forbid"):
    name: str
    type: Literal["train", "validation", "test"]

    @classmethod
    def named(cls, name: str) -> Self:
        return cls.model_validate({"name": name, "type": name if name in ("train", "test") else "validation"})


class Gym(ABC):
    """Tasks, and a way to open an episode of each. Use it with `async with`, on one event loop."""

    info: GymInfo
    """Known once connected."""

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
    async def splits(self) -> list[Split]: ...

    @abstractmethod
    async def num_tasks(self, split: str) -> int: ...

    @abstractmethod
    async def task(self, split: str, index: int) -> JSONObject:
        """One task. A negative index counts from the end."""

    @abstractmethod
    async def tools(self) -> ListToolsOutput:
        """The tools that every task has."""

    @abstractmethod
    def world(self, request: EpisodeRequest) -> World:
        """A world that has not started, and holds nothing yet."""

    async def tasks(self, split: str, start: int | None = None, stop: int | None = None) -> list[JSONObject]:
        """A slice of a split."""
        return [await self.task(split, index) for index in range(await self.num_tasks(split))[start:stop]]

    async def audit_hints(self, split: str, index: int) -> AuditHints:
        return AuditHints()

    async def needs(self, task: TaskRef | JSONObject) -> Needs:
        return Needs()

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
        """An episode of one task. `EpisodeRequest` explains the options."""
        return self.episode(EpisodeRequest(TaskRef(split, index), seed, secrets or {}, dense, timeout))

    def episode(self, request: EpisodeRequest) -> Episode:
        """Like `open`, and also for a task given whole rather than by its place."""
        return Episode(self.world(request), self.info, request, self._warn)

    def seed_for(self, task: TaskRef | JSONObject, base: int) -> int:
        """A function of the task alone, so that a group agrees on it even when split across processes."""
        base = base if self.info.seed is None else self.info.seed
        return zlib.crc32(json.dumps([base, task], sort_keys=True, default=str).encode()) >> 1

    async def check_split(self, split: str) -> None:
        names = [known.name for known in await self.splits()]
        if split not in names:
            raise UnknownTask(f"{self.info.name} has no split {split!r}; it has {', '.join(names)}")

    async def locate(self, split: str, index: int) -> int:
        """The index, counted from the start. Raises `UnknownTask` if there is no such task."""
        count = await self.num_tasks(split)
        if not -count <= index < count:
            raise UnknownTask(f"{self.info.name} has no task {index} in {split!r}, which holds {count}")
        return index % count

    @cached_property
    def _warn(self) -> WarnOnce:
        return WarnOnce(logger)
