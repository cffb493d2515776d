"""Serves the tasks in a folder as a Gym."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gymwright.core.errors import DeclarationError, EnvironmentFailure, UnknownTask
from gymwright.core.gym import AuditHints, Gym, Needs, Split
from gymwright.core.messages import SUPPORTED_MESSAGE_BLOCK_TYPES, JSONObject
from gymwright.core.tools import ListToolsOutput
from gymwright.core.world import EpisodeRequest, GymInfo, TaskRef, World
from gymwright.grading.check import Checks
from gymwright.grading.rubric import warn_of_needs
from gymwright.grading.world import RubricWorld
from gymwright.sandbox import Image, get_backend
from gymwright.sandbox.packing import digest_of
from gymwright.sandbox.protocol import PreparedImage
from gymwright.tasks.catalog import Catalog
from gymwright.tasks.check import TaskCheck
from gymwright.tasks.contents import Pins, hints_of
from gymwright.tasks.options import TaskOptions
from gymwright.tasks.prepared import PreparedTask, prefetch_images, prepare_images
from gymwright.tasks.task import Task
from gymwright.tasks.text import gym_name
from gymwright.tasks.world import TaskWorld, tool_specs
from gymwright.utils.concurrency import attempt_once

UNPINNED = "unpinned"


class FolderGym(Gym):
    """A folder of tasks. It is read at once, so a bad task is refused at load.

    Each task is built and checked when it is first played.
    """

    def __init__(self, folder: Path, options: TaskOptions) -> None:
        self._folder, self._options = folder.resolve(), options
        self._backend = get_backend(options.sandbox)
        self._catalog = Catalog(self._folder, options)
        self.left_out, listings = self._catalog.left_out, self._catalog.listings
        self._by_split: dict[str, list[str]] = {}
        for name in sorted(listings, key=lambda name: listings[name].split != "train"):
            self._by_split.setdefault(listings[name].split, []).append(name)
        self._pinned_images: dict[str, Mapping[Image, PreparedImage]] = {}
        self._preparations: dict[str, asyncio.Task[TaskCheck]] = {}
        self._checks = Checks()
        self._rubrics = [each.rubric for each in listings.values() if each.rubric]
        maximum, *others = {each.maximum for each in listings.values()}
        if others:
            raise DeclarationError(
                f"the tasks in {folder} differ in reward_maximum; load them apart, and mix them"
            )
        self.info = GymInfo(
            name=gym_name(self._folder.name) or "tasks",
            floor=min(each.floor for each in listings.values()),
            maximum=maximum,
            dense=any(rubric.subgoals for rubric in self._rubrics),
            grades_at_end=True,
            has_reference=any(each.has_reference for each in listings.values()),
            checks_tasks=True,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return FolderGym, (self._folder, self._options)

    async def connect(self) -> None:
        await asyncio.to_thread(self._backend.check)
        if not self.info.digest:
            pins = await asyncio.to_thread(self._catalog.all_pins)
            warn_of_needs(self.info.name, self._rubrics)
            options = [self._backend.name, self._options.image, self._options.network]
            self.info = replace(self.info, digest=digest_of([pins, options]))

    async def close(self) -> None:
        await self._checks.aclose()

    async def splits(self) -> list[Split]:
        return [Split.named(name) for name in self._by_split]

    async def num_tasks(self, split: str) -> int:
        await self.check_split(split)
        return len(self._by_split[split])

    async def task(self, split: str, index: int) -> JSONObject:
        task = await self._find(TaskRef(split, index))
        return {
            "name": task.name,
            "hand_over": task.steps[0].grading.hand_over,
            "image_name": _label(task.spec.image),
        }

    async def tools(self) -> ListToolsOutput:
        limits = {each.command_seconds for each in self._catalog.listings.values()}
        tools = tool_specs(limits.pop() if len(limits) == 1 else None)
        return ListToolsOutput(tools=tools, message_block_types=SUPPORTED_MESSAGE_BLOCK_TYPES)

    async def audit_hints(self, split: str, index: int) -> AuditHints:
        return await asyncio.to_thread(hints_of, await self._find(TaskRef(split, index)))

    async def needs(self, task: TaskRef | JSONObject) -> Needs:
        found = await self._find(task)
        images = found.images if self._backend.name == "bubblewrap" else ()
        return Needs(
            found.resources, [image for image in images if not image.is_host], self._options.allow_env
        )

    async def prefetch(self, task: TaskRef) -> None:
        await prefetch_images(await self._find(task), self._backend)

    def world(self, request: EpisodeRequest) -> World:
        make = partial(TaskWorld, partial(self._prepare, request), request)
        return RubricWorld(make, has_reference=self.info.has_reference) if self._rubrics else make()

    async def pins(self) -> dict[str, Pins]:
        """Return what a lock records of each task. This builds every image, and pins each task to its own."""
        pins = {}
        for name in self._catalog.listings:
            task, files = self._catalog.task(name), await self._pins_of(name)
            images = self._pinned_images[name] = await prepare_images(task, self._backend)
            digests = [prepared.digest or UNPINNED for prepared in images.values()]
            graders = {step.grading.spec.image for step in task.steps}
            kinds = ["grader" if image in graders else "sidecar" for image in images]
            roles = ["agent", *(f"{kind} {number}" for number, kind in enumerate(kinds) if number)]
            pins[name] = {"image": dict(zip(roles, digests, strict=True)), **files}
        return pins

    async def _pins_of(self, name: str) -> Pins:
        return await asyncio.to_thread(self._catalog.pins, name)

    async def _find(self, asked: TaskRef | JSONObject) -> Task:
        """Return the task at an index, or with a name. Raises `UnknownTask` if there is none."""
        if isinstance(asked, TaskRef):
            index = await self.locate(*asked)
            return self._catalog.task(self._by_split[asked.split][index])
        name = asked.get("name")  # it comes from a client, so it is only ever a key, never a path
        if not isinstance(name, str) or name not in self._catalog.listings:
            raise UnknownTask(f"{self.info.name} has no task named {name!r:.200}")
        return self._catalog.task(name)

    async def task_digest(self, split: str, index: int) -> str | None:
        """Return a digest of a task's own files, and not of its neighbours'."""
        pins, options = await self._pins_of((await self.task(split, index))["name"]), self._options
        return digest_of([pins, self._backend.name, options.image, options.network])

    async def _prepare(self, request: EpisodeRequest) -> PreparedTask:
        """Build and check the task, the first time that it is played.

        Raises `EnvironmentFailure` if it fails its check, unless the request waives that.
        """
        task = await self._find(request.task)

        async def attempt() -> TaskCheck:
            pinned = self._pinned_images.get(task.name)
            images = pinned or await prepare_images(task, self._backend)
            pins = await self._pins_of(task.name)
            prepared = await PreparedTask.of(task, self._backend, images, pins["tests"] if pinned else None)
            return TaskCheck(prepared, pins, self._options)

        check = await attempt_once(self._preparations, task.name, attempt)
        failure = await self._checks.failure(task.name, partial(check.run, request.seed))
        if failure and request.checked:
            raise EnvironmentFailure.of(failure.invalid)
        return check.prepared


def _label(image: Image) -> str:
    return "Dockerfile" if image.build else f"host ({UNPINNED})" if image.is_host else image.name
