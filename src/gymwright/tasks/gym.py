"""A folder of tasks as a Gym."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gymwright.core.blocks import SUPPORTED_MESSAGE_BLOCK_TYPES, JSONObject
from gymwright.core.errors import DeclarationError, GymwrightError, UnknownTask
from gymwright.core.gym import Gym, Split
from gymwright.core.hints import AuditHints
from gymwright.core.needs import Needs, Resources
from gymwright.core.tools import ListToolsOutput
from gymwright.core.waiting import attempt_once
from gymwright.core.world import EpisodeRequest, GymInfo, TaskRef, World
from gymwright.grading.rubric import warn_of_needs
from gymwright.grading.world import RubricWorld
from gymwright.sandbox import Image, get_backend
from gymwright.sandbox.packing import digest_of
from gymwright.sandbox.protocol import PreparedImage
from gymwright.tasks.contents import Pins, pins_of
from gymwright.tasks.finding import read_tasks
from gymwright.tasks.hints import hints_of
from gymwright.tasks.options import TaskOptions
from gymwright.tasks.prepared import PreparedTask, prepare_images
from gymwright.tasks.task import Task
from gymwright.tasks.text import gym_name
from gymwright.tasks.world import TOOL_SPECS, TaskWorld

logger = logging.getLogger(__name__)

UNPINNED = "unpinned"


class FolderGym(Gym):
    """The folder is read at once, so a bad task is refused at load. An image is built at its first use."""

    def __init__(self, folder: Path, options: TaskOptions) -> None:
        self._folder, self._options = folder.resolve(), options
        self._backend = get_backend(options.sandbox)
        self._by_name = {task.name: task for task in read_tasks(self._folder, options)}
        self._by_split: dict[str, list[Task]] = {}
        for task in sorted(self._by_name.values(), key=lambda task: task.split != "train"):
            self._by_split.setdefault(task.split, []).append(task)
        self._pins: dict[str, Pins] = {}
        self._pinned_images: dict[str, Mapping[Image, PreparedImage]] = {}
        self._preparations: dict[str, asyncio.Task[PreparedTask]] = {}
        self._rubrics = [task.rubric for task in self._by_name.values() if task.rubric]
        settings = [task.config.gymwright for task in self._by_name.values()]
        if len({own.reward_maximum for own in settings}) > 1:
            raise DeclarationError(
                f"the tasks in {folder} differ in reward_maximum; load them apart, and mix them"
            )
        self.info = GymInfo(
            name=gym_name(self._folder.name) or "tasks",
            floor=min(own.reward_floor for own in settings),
            maximum=settings[0].reward_maximum,
            dense=any(rubric.subgoals for rubric in self._rubrics),
            grades_at_end=True,
            has_reference=any(task.has_reference for task in self._by_name.values()),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return FolderGym, (self._folder, self._options)

    async def connect(self) -> None:
        await asyncio.to_thread(self._backend.check)
        if not self._pins:
            try:
                self._pins = await asyncio.to_thread(
                    lambda: {n: pins_of(task) for n, task in self._by_name.items()}
                )
            except OSError as error:
                raise GymwrightError(f"cannot read {error.filename}: {error.strerror}") from error
            warn_of_needs(self.info.name, self._rubrics)
            options = [self._backend.name, self._options.image, self._options.network]
            self.info = replace(self.info, digest=digest_of([self._pins, options]))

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
        return ListToolsOutput(tools=TOOL_SPECS, message_block_types=SUPPORTED_MESSAGE_BLOCK_TYPES)

    async def audit_hints(self, split: str, index: int) -> AuditHints:
        return await asyncio.to_thread(hints_of, await self._find(TaskRef(split, index)))

    async def needs(self, task: TaskRef | JSONObject) -> Needs:
        found = await self._find(task)
        cpus, memory_mb = found.config.environment.cpus, found.config.environment.memory_mb
        resources = Resources(cpus or 1, memory_mb or 0) if cpus or memory_mb else None
        images = found.images if self._backend.name == "bubblewrap" else ()
        return Needs(resources, [image for image in images if not image.is_host], self._options.allow_env)

    def world(self, request: EpisodeRequest) -> World:
        make = partial(TaskWorld, partial(self._find, request.task), self._prepare, request.seed)
        return RubricWorld(make, has_reference=self.info.has_reference) if self._rubrics else make()

    async def pins(self) -> dict[str, Pins]:
        """What a lock records of each task. Builds every image, and holds each task to it from now on."""
        pins = {}
        for name, task in self._by_name.items():
            images = self._pinned_images[name] = await prepare_images(task, self._backend)
            digests = [prepared.digest or UNPINNED for prepared in images.values()]
            roles = ["agent", *(f"grader {number}" for number in range(1, len(digests)))]
            pins[name] = {"image": dict(zip(roles, digests, strict=True)), **self._pins[name]}
        return pins

    async def _find(self, asked: TaskRef | JSONObject) -> Task:
        if isinstance(asked, TaskRef):
            index = await self.locate(*asked)
            return self._by_split[asked.split][index]
        name = asked.get("name")  # a client's word: only ever a key
        if not isinstance(name, str) or name not in self._by_name:
            raise UnknownTask(f"{self.info.name} has no task named {name!r:.200}")
        return self._by_name[name]

    async def _prepare(self, task: Task) -> PreparedTask:
        async def attempt() -> PreparedTask:
            pinned = self._pinned_images.get(task.name)
            images = pinned or await prepare_images(task, self._backend)
            tests = self._pins[task.name]["tests"] if pinned else None
            return await PreparedTask.of(task, self._backend, images, tests)

        return await attempt_once(self._preparations, task.name, attempt)


def _label(image: Image) -> str:
    return "Dockerfile" if image.build else f"host ({UNPINNED})" if image.is_host else image.name
