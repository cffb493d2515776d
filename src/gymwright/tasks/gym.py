"""Finds the tasks in a folder, and serves them as a Gym."""

import asyncio
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gymwright.core.errors import DeclarationError, EnvironmentFailure, GymwrightError, UnknownTask
from gymwright.core.gym import AuditHints, Gym, Needs, Split
from gymwright.core.messages import SUPPORTED_MESSAGE_BLOCK_TYPES, JSONObject
from gymwright.core.tools import ListToolsOutput
from gymwright.core.world import EpisodeRequest, Exclusion, GymInfo, TaskRef, World
from gymwright.grading.check import Checks
from gymwright.grading.rubric import warn_of_needs
from gymwright.grading.world import RubricWorld
from gymwright.sandbox import Image, get_backend
from gymwright.sandbox.packing import digest_of
from gymwright.sandbox.protocol import PreparedImage
from gymwright.tasks import harbor, terminal_bench
from gymwright.tasks.check import TaskCheck
from gymwright.tasks.contents import Pins, hints_of, pins_of
from gymwright.tasks.options import TaskOptions
from gymwright.tasks.prepared import PreparedTask, prefetch_images, prepare_images
from gymwright.tasks.task import Task, UnsupportedTask
from gymwright.tasks.text import gym_name, printable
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
        tasks, self.left_out = read_tasks(self._folder, options)
        self._by_name = {task.name: task for task in tasks}
        self._by_split: dict[str, list[Task]] = {}
        for task in sorted(self._by_name.values(), key=lambda task: task.split != "train"):
            self._by_split.setdefault(task.split, []).append(task)
        self._pins: dict[str, Pins] = {}
        self._pinned_images: dict[str, Mapping[Image, PreparedImage]] = {}
        self._preparations: dict[str, asyncio.Task[TaskCheck]] = {}
        self._checks = Checks()
        self._rubrics = [task.rubric for task in self._by_name.values() if task.rubric]
        settings = [task.scoring for task in self._by_name.values()]
        if len({own.maximum for own in settings}) > 1:
            raise DeclarationError(
                f"the tasks in {folder} differ in reward_maximum; load them apart, and mix them"
            )
        self.info = GymInfo(
            name=gym_name(self._folder.name) or "tasks",
            floor=min(own.floor for own in settings),
            maximum=settings[0].maximum,
            dense=any(rubric.subgoals for rubric in self._rubrics),
            grades_at_end=True,
            has_reference=any(task.has_reference for task in self._by_name.values()),
            checks_tasks=True,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return FolderGym, (self._folder, self._options)

    async def connect(self) -> None:
        await asyncio.to_thread(self._backend.check)
        if not self._pins:
            try:
                self._pins = await asyncio.to_thread(self._read_pins)
            except OSError as error:
                raise GymwrightError(f"cannot read {error.filename}: {error.strerror}") from error
            warn_of_needs(self.info.name, self._rubrics)
            options = [self._backend.name, self._options.image, self._options.network]
            self.info = replace(self.info, digest=digest_of([self._pins, options]))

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
        limits = {task.spec.limits.command_seconds for task in self._by_name.values()}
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
        for name, task in self._by_name.items():
            images = self._pinned_images[name] = await prepare_images(task, self._backend)
            digests = [prepared.digest or UNPINNED for prepared in images.values()]
            graders = {step.grading.spec.image for step in task.steps}
            kinds = ["grader" if image in graders else "sidecar" for image in images]
            roles = ["agent", *(f"{kind} {number}" for number, kind in enumerate(kinds) if number)]
            pins[name] = {"image": dict(zip(roles, digests, strict=True)), **self._pins[name]}
        return pins

    def _read_pins(self) -> dict[str, Pins]:
        return {name: pins_of(task) for name, task in self._by_name.items()}

    async def _find(self, asked: TaskRef | JSONObject) -> Task:
        """Return the task at an index, or with a name. Raises `UnknownTask` if there is none."""
        if isinstance(asked, TaskRef):
            index = await self.locate(*asked)
            return self._by_split[asked.split][index]
        name = asked.get("name")  # it comes from a client, so it is only ever a key, never a path
        if not isinstance(name, str) or name not in self._by_name:
            raise UnknownTask(f"{self.info.name} has no task named {name!r:.200}")
        return self._by_name[name]

    async def task_digest(self, split: str, index: int) -> str | None:
        """Return a digest of a task's own files, and not of its neighbours'."""
        pins, options = self._pins[(await self.task(split, index))["name"]], self._options
        return digest_of([pins, self._backend.name, options.image, options.network])

    async def _prepare(self, request: EpisodeRequest) -> PreparedTask:
        """Build and check the task, the first time that it is played.

        Raises `EnvironmentFailure` if it fails its check, unless the request waives that.
        """
        task = await self._find(request.task)

        async def attempt() -> TaskCheck:
            pinned = self._pinned_images.get(task.name)
            images = pinned or await prepare_images(task, self._backend)
            pins = self._pins[task.name]
            prepared = await PreparedTask.of(task, self._backend, images, pins["tests"] if pinned else None)
            return TaskCheck(prepared, pins, self._options)

        check = await attempt_once(self._preparations, task.name, attempt)
        failure = await self._checks.failure(task.name, partial(check.run, request.seed))
        if failure and request.checked:
            raise EnvironmentFailure.of(failure.invalid)
        return check.prepared


def _label(image: Image) -> str:
    return "Dockerfile" if image.build else f"host ({UNPINNED})" if image.is_host else image.name


logger = logging.getLogger(__name__)

_SPLITS = ("train", "validation", "test")
_MARKER_FILES = {*harbor.MARKER_FILES, terminal_bench.MARKER_FILE}
_MAX_DEPTH, _MAX_SHOWN = 6, 20


def read_tasks(root: Path, options: TaskOptions) -> tuple[list[Task], list[Exclusion]]:
    """Return every task, in the order of their paths, and those that were left out.

    Raises one error that lists all that cannot be played, unless the options say to leave those out.
    """
    options.check()
    tasks, left_out = [], []
    kind: type[DeclarationError] = UnsupportedTask
    for folder in _task_folders(root, _MAX_DEPTH):
        parts = folder.relative_to(root).parts
        place = "/".join(parts) or root.name
        split = parts[0] if len(parts) > 1 and parts[0] in _SPLITS else "train"
        is_harbor = not (folder / terminal_bench.MARKER_FILE).exists() or (folder / "instruction.md").exists()
        try:
            tasks.append(
                (harbor if is_harbor else terminal_bench).read_task(folder.resolve(), place, split, options)
            )
        except (DeclarationError, OSError) as error:
            left_out.append(Exclusion(f"task {place}", str(error)))
            kind = kind if isinstance(error, UnsupportedTask) else DeclarationError
    problems = [f"{each.what}: {each.why}" for each in left_out]
    if problems and not (tasks and options.skip_unsupported):
        raise kind(_listed(problems) + (" (--skip-unsupported goes on without)" if tasks else ""))
    if not tasks:
        raise GymwrightError(
            f"{root} holds no task: a task is a folder with instruction.md and tests/test.sh, "
            "or with task.yaml and run-tests.sh"
        )
    if problems:
        logger.warning("left out %d of %d: %s", len(problems), len(problems) + len(tasks), _listed(problems))
    _warn(tasks)
    return _with_own_names(tasks), left_out


def _task_folders(folder: Path, depth: int) -> Iterator[Path]:
    """Yield the task folders at or beneath a folder, down to `depth` levels."""
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise GymwrightError(f"cannot read {folder}: {error.strerror}") from error
    if any(entry.name in _MARKER_FILES for entry in entries):
        yield folder
    elif depth:
        inner = [Path(entry) for entry in entries if entry.is_dir() and not entry.name.startswith(".")]
        inner = [path for path in inner if not (path / "pyvenv.cfg").exists()]
        found = [task for path in inner for task in _task_folders(path, depth - 1)]
        # With tests and no instruction it is a broken task, which should not be passed over.
        yield from found or ([folder] if (folder / "tests/test.sh").exists() else [])


def _with_own_names(tasks: list[Task]) -> list[Task]:
    """Name each task by its `[task] name` where that is unique, and otherwise by its path."""
    own = [task.own_name or task.name for task in tasks]
    taken = Counter([*own, *(task.name for task, name in zip(tasks, own, strict=True) if name != task.name)])
    return [
        replace(task, name=name) if taken[name] == 1 else task for task, name in zip(tasks, own, strict=True)
    ]


def _warn(tasks: list[Task]) -> None:
    """Log each distinct warning once, with the tasks that it concerns."""
    concerned = defaultdict(list)
    for task in tasks:
        for warning in task.warnings:
            concerned[warning].append(task.name)
    for warning, names in concerned.items():
        logger.warning("%s%s: %s", names[0], f" and {len(names) - 1} more" if names[1:] else "", warning)


def _listed(problems: list[str]) -> str:
    more = len(problems) - _MAX_SHOWN
    return "\n".join([*map(printable, problems[:_MAX_SHOWN]), *([f"and {more} more"] if more > 0 else [])])
