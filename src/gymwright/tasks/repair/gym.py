"""A software-engineering data set as a Gym. Each row is a task, which is built when it is first played."""

import asyncio
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gymwright.core.errors import EnvironmentFailure, GymwrightError, UnknownTask
from gymwright.core.gym import AuditHints, Gym, Split
from gymwright.core.messages import SUPPORTED_MESSAGE_BLOCK_TYPES, JSONObject
from gymwright.core.tools import ListToolsOutput
from gymwright.core.world import EpisodeRequest, GymInfo, TaskRef, World
from gymwright.grading.check import CheckFailed, Checks
from gymwright.sandbox import SandboxLimits, get_backend
from gymwright.sandbox.packing import digest_of
from gymwright.tasks.check import TaskCheck
from gymwright.tasks.contents import Pins, hints_of, pins_of
from gymwright.tasks.data.hub_reader import HubData
from gymwright.tasks.options import TaskOptions
from gymwright.tasks.prepared import PreparedTask, prefetch_images, prepare_images
from gymwright.tasks.repair.formats import read_instance, require_parsers
from gymwright.tasks.repair.instances import RowOptions, task_of
from gymwright.tasks.repair.rows import Rows, columns_of, open_rows
from gymwright.tasks.text import gym_name
from gymwright.tasks.world import TaskWorld, tool_specs


class RowGym(Gym):
    """The rows of SWE-bench, SWE-Gym, SWE-smith, SWE-rebench-V2 or R2E-Gym. A task gives only its name."""

    def __init__(self, source: Path | HubData, options: TaskOptions, own: RowOptions) -> None:
        options.check()
        require_parsers(columns_of(source))
        self._source = source.absolute() if isinstance(source, Path) else source
        self._options, self._own, self._backend = options, own, get_backend(options.sandbox)
        self._opened: Rows | None = None
        self._built: dict[int, TaskCheck] = {}
        self._builds, self._checks, self._opening = Checks(), Checks(), asyncio.Lock()
        name = gym_name(source.stem if isinstance(source, Path) else Path(source.name).name) or "rows"
        self.info = GymInfo(name, grades_at_end=True, has_reference=True, checks_tasks=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return RowGym, (self._source, self._options, self._own)

    async def connect(self) -> None:
        await asyncio.to_thread(self._backend.check)
        await self._rows()

    async def close(self) -> None:
        await self._builds.aclose()
        await self._checks.aclose()

    async def splits(self) -> list[Split]:
        return [Split.named(name) for name in sorted((await self._rows()).splits, key="train".__ne__)]

    async def num_tasks(self, split: str) -> int:
        await self.check_split(split)
        return len((await self._rows()).splits[split])

    async def task(self, split: str, index: int) -> JSONObject:
        rows, index = await self._rows(), await self.locate(split, index)
        return {"split": split, "row": index, "name": rows.name(rows.splits[split][index])}

    async def task_digest(self, split: str, index: int) -> str | None:
        number = await self._find(TaskRef(split, index))
        return digest_of([self.info.digest, number])

    async def tools(self) -> ListToolsOutput:
        tools = tool_specs(SandboxLimits().command_seconds)
        return ListToolsOutput(tools=tools, message_block_types=SUPPORTED_MESSAGE_BLOCK_TYPES)

    async def audit_hints(self, split: str, index: int) -> AuditHints:
        try:
            check = await self._build(await self._find(TaskRef(split, index)))
        except EnvironmentFailure:  # the audit reports that, when it starts the world
            return AuditHints(is_local=True)
        return await asyncio.to_thread(hints_of, check.prepared.task)

    async def prefetch(self, task: TaskRef) -> None:
        check = await self._build(await self._find(task))
        await prefetch_images(check.prepared.task, self._backend)  # the cache may have lost them since

    def world(self, request: EpisodeRequest) -> World:
        return TaskWorld(partial(self._prepare, request), request)

    async def pins(self) -> dict[str, Pins]:
        """Return what a lock records. It leaves out the rows' images, which would all have to be pulled."""
        return {self.info.name: {"tasks": {"a row": (await self._rows()).digest}}}

    async def _rows(self) -> Rows:
        if self._opened:
            return self._opened
        async with self._opening:
            self._opened = self._opened or await asyncio.to_thread(open_rows, self._source)
        settings = [self._backend.name, self._options.image, self._options.network, self._own.parsers]
        self.info = replace(self.info, digest=digest_of([self._opened.digest, *settings]))
        return self._opened

    async def _find(self, asked: TaskRef | JSONObject) -> int:
        """Return the number of a task's row. Raises `UnknownTask` if there is none."""
        split, index = asked if isinstance(asked, TaskRef) else (asked.get("split"), asked.get("row"))
        if not (isinstance(split, str) and isinstance(index, int)):
            raise UnknownTask(f"a task of {self.info.name} has a split and a row; this is {asked!r:.200}")
        rows, index = await self._rows(), await self.locate(split, index)
        number = rows.splits[split][index]
        if not isinstance(asked, TaskRef) and asked.get("name") not in (None, rows.name(number)):
            raise UnknownTask(f"row {index} of {self.info.name} has another name")
        return number

    async def _build(self, number: int) -> TaskCheck:
        """Build a row's task, once. Raises `EnvironmentFailure`, with the row's name, if it cannot be."""
        rows, backend = await self._rows(), self._backend

        async def build() -> None:
            name = rows.name(number)
            try:
                cells = await asyncio.to_thread(rows.row, number)
                instance = await read_instance(name, cells, self._own.parsers)
                task = await task_of(instance, backend, self._options, self._own)
                prepared = await PreparedTask.of(task, backend, await prepare_images(task, backend), None)
            except GymwrightError as error:
                raise CheckFailed(name, str(error), "Until that is fixed, it gives no rewards.") from error
            self._built[number] = TaskCheck(prepared, await asyncio.to_thread(pins_of, task), self._options)

        if failure := await self._builds.failure(str(number), build):
            raise EnvironmentFailure.of(failure.invalid)
        return self._built[number]

    async def _prepare(self, request: EpisodeRequest) -> PreparedTask:
        check = await self._build(number := await self._find(request.task))
        failure = await self._checks.failure(str(number), partial(check.run, request.seed))
        if failure and request.checked:
            raise EnvironmentFailure.of(failure.invalid)
        return check.prepared
