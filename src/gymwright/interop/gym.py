"""What the Gyms of all other frameworks share: settings, tasks, and a description of themselves."""

import asyncio
import importlib
import inspect
import re
import sys
from abc import abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from gymwright.core.episode import Episode
from gymwright.core.errors import DeclarationError, GymwrightError, MissingExtra, NotConnected
from gymwright.core.gym import AuditHints, Gym, Split
from gymwright.core.messages import SUPPORTED_MESSAGE_BLOCK_TYPES, JSONObject
from gymwright.core.tools import ListToolsOutput, ToolSpec
from gymwright.core.world import EpisodeRequest, GymInfo, TaskRef
from gymwright.interop.rows import RowFilter, Rows
from gymwright.interop.target import FRAMEWORKS, ForeignTarget
from gymwright.sandbox.packing import digest_of

DEFAULT_SEEDS = 100
_TEST_SEEDS_FROM = 1_000_000_000


class TaskList(Protocol):
    """The tasks of one split, by index."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> JSONObject: ...


class Seeds:
    """The tasks of an environment that has none of its own. Each is a seed."""

    def __init__(self, first: int, count: int) -> None:
        self._seeds = range(first, first + count)

    def __len__(self) -> int:
        return len(self._seeds)

    def __getitem__(self, index: int) -> JSONObject:
        return {"default_seed": self._seeds[index]}


def seed_of(task: JSONObject, request: EpisodeRequest) -> int | None:
    """Return an episode's seed: the row's own, or else the caller's, or else the task's default.

    A row that names a seed stands for that very episode, so the caller cannot override it.
    """
    given = (task.get("seed"), request.seed, task.get("default_seed"))
    return next((seed for seed in given if seed is not None), None)


class ForeignGym(Gym):
    """The base class of another framework's Gym. A subclass implements `_connect` and `world`."""

    def __init__(self, target: ForeignTarget) -> None:
        self.target, self.settings = target, target.settings
        self.shared_tools: list[ToolSpec] = []
        self._splits: Mapping[str, TaskList] = {}
        self._connecting, self._connected = asyncio.Lock(), False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.target,)

    async def connect(self) -> None:
        async with self._connecting:
            if not self._connected:
                await self._connect()
                self._connected = True

    async def close(self) -> None:
        self._connected = False

    @abstractmethod
    async def _connect(self) -> None:
        """Find the tasks and the shared tools, and call `_describe`."""

    async def splits(self) -> list[Split]:
        if not self._connected:
            raise NotConnected
        return [Split.named(name) for name in self._splits]

    async def num_tasks(self, split: str) -> int:
        await self.check_split(split)
        return len(self._splits[split])

    async def task(self, split: str, index: int) -> JSONObject:
        index = await self.locate(split, index)
        return self._splits[split][index]

    async def task_of(self, request: EpisodeRequest) -> JSONObject:
        """Return the task that a request gives whole, or names by its split and index."""
        return await self.task(*request.task) if isinstance(request.task, TaskRef) else request.task

    def episode(self, request: EpisodeRequest) -> Episode:
        if not self._connected:
            raise NotConnected
        return super().episode(request)

    def is_dense(self, request: EpisodeRequest) -> bool:
        """Return whether the step rewards of this request's episode add up."""
        return self.info.dense if request.dense is None else request.dense

    async def tools(self) -> ListToolsOutput:
        return ListToolsOutput(tools=self.shared_tools, message_block_types=SUPPORTED_MESSAGE_BLOCK_TYPES)

    async def audit_hints(self, split: str, index: int) -> AuditHints:
        return AuditHints(is_local=self.target.runs_here)

    def _describe(self, name: str, **found: Any) -> None:
        """Set `info` from what was found, which the user's settings override."""
        said = self.settings.model_dump(include={"name", "floor", "maximum", "dense"}, exclude_none=True)
        fields = {
            "name": re.sub(r"[^\w.-]+", "-", name).strip("-.") or self.target.framework,
            **found,
            **said,
        }
        self.info = GymInfo(**fields | {"name": fields["name"].lower()})
        if self.info.floor >= self.info.maximum:
            raise DeclarationError(
                f"the floor {self.info.floor:g} must be below the maximum {self.info.maximum:g}"
            )

    def _digest(self, framework: ModuleType, environment: Callable[..., Any]) -> str | None:
        """Return a digest of the framework's version, the environment's files, the settings and rows.

        `environment` is its class, or the function that makes it. Returns None if that source cannot be read.
        """
        try:
            file = Path(inspect.getfile(environment))
            is_in_package = bool(sys.modules[environment.__module__].__package__)
            files = sorted(file.parent.glob("*.py")) if is_in_package else [file]
            sources = [each.read_text(errors="replace") for each in files]
        except (OSError, TypeError, KeyError):
            return None
        rows = [tasks.digest for tasks in self._splits.values() if isinstance(tasks, Rows)]
        settings = [
            self.target.address,
            self.target.own_settings,
            self.settings.floor,
            self.settings.dense,
            self.settings.show_errors,
        ]
        return digest_of([getattr(framework, "__version__", ""), sources, settings, rows])

    async def _read_rows(self, check: RowFilter) -> None:
        """Load the splits from the `data` and `test_data` files. Raises `DeclarationError` with neither."""
        files = {"train": self.settings.data, "test": self.settings.test_data}
        if not any(files.values()):
            example = FRAMEWORKS[self.target.framework].example
            raise DeclarationError(f"{self.target} needs a data file with its tasks, as in {example}")
        self._splits = {
            split: await asyncio.to_thread(Rows, file, self.settings.tasks, check)
            for split, file in files.items()
            if file
        }

    async def _read_rows_or_seeds(self, check: RowFilter) -> None:
        """Load the splits from the data files if any is given, and otherwise make them of seeds."""
        if self.settings.data or self.settings.test_data:
            await self._read_rows(check)
        else:
            count = self.settings.tasks or DEFAULT_SEEDS
            self._splits = {"train": Seeds(0, count), "test": Seeds(_TEST_SEEDS_FROM, count)}

    def _refuse_own_settings(self, *allowed: str) -> None:
        for name in self.target.own_settings.keys() - allowed:
            known = ", ".join([*type(self.settings).model_fields, *allowed])
            raise DeclarationError(f"{self.target.framework} has no setting {name!r}; it has {known}")


def import_framework(module: str, package: str) -> ModuleType:
    """Import and return a framework's module, or raise `MissingExtra` with the package to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"{sys.executable} has no module {error.name}; install {package} in a virtual environment of "
            "its own, and name that with --python"
        ) from error


def import_own_module(address: str) -> str:
    """Import the module in `module:id`, which registers that id, and return the id."""
    module, _, name = address.rpartition(":")
    if module:
        add_working_folder_to_path()
        try:
            importlib.import_module(module)
        except Exception as error:
            raise GymwrightError(f"cannot import {module}: {type(error).__name__}: {error}") from error
    return name


def add_working_folder_to_path() -> None:
    """Make the working folder's modules importable, as `python -m` does, but after installed ones."""
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)
