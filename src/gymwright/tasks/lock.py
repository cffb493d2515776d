"""Lock files, which record what a target was made of, so that a run can tell when it has drifted."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from gymwright.authoring.digest import source_files
from gymwright.authoring.gym import EnvironmentGym
from gymwright.core.errors import GymwrightError
from gymwright.core.gym import Gym, Wrapper
from gymwright.core.world import EpisodeRequest, World
from gymwright.sandbox.packing import digest_of, fingerprint
from gymwright.tasks.config import first_fault
from gymwright.tasks.contents import Pins
from gymwright.tasks.data.gym import DataGym
from gymwright.tasks.gym import UNPINNED, FolderGym
from gymwright.tasks.repair.gym import RowGym
from gymwright.tasks.text import printable, read_text

FORMAT = 1
MAX_LISTED = 200
"""A part with more files than this is recorded as one digest."""
MAX_TASKS_READ = 10_000
_MAX_SHOWN = 10


class Drifted(GymwrightError):
    """A locked target is not what it was."""


class Lock(BaseModel):
    """The content of a lock file."""

    format: int = FORMAT
    seed: int
    pins: dict[str, Pins]
    """The digests of each task of a folder, or of each environment of a Python file."""

    @classmethod
    def read(cls, file: Path) -> Self:
        """Read a lock file. Raises `GymwrightError` if it is missing, damaged or too new."""
        try:
            content = json.loads(read_text(file))
            if isinstance(content, dict) and content.get("format", FORMAT) != FORMAT:
                raise GymwrightError(f"{file} has format {content['format']!r}; upgrade gymwright to read it")
            return cls.model_validate(content)
        except FileNotFoundError:
            raise GymwrightError(f"there is no lock {file}; run gymwright lock") from None
        except (OSError, ValueError, RecursionError) as error:
            why = printable(first_fault(error)) if isinstance(error, ValidationError) else error
            raise GymwrightError(
                f"{file} cannot be read ({why}); restore it, or run gymwright lock"
            ) from error

    def write(self, file: Path) -> None:
        """Replace the file in one step. Raises `GymwrightError` if it cannot be written."""
        partial = file.with_name(f".{file.name}.partial")
        try:
            partial.write_text(json.dumps(self.model_dump(), indent=1) + "\n")
            partial.replace(file)
        except OSError as error:
            raise GymwrightError(f"cannot write {file}: {error.strerror}") from error

    @property
    def unpinned(self) -> list[str]:
        """The tasks that use an image with no digest, such as `host`."""
        return [name for name, pins in self.pins.items() if UNPINNED in pins.get("image", {}).values()]


async def pins_of_gym(gym: Gym, file: Path) -> dict[str, Pins]:
    """Return what the lock at `file` records of a connected Gym."""
    if isinstance(gym, FolderGym | DataGym | RowGym):
        found = await gym.pins()
    else:
        assert isinstance(gym, EnvironmentGym)
        found = {gym.info.name: await _pins_of_environment(gym, file.parent)}
    return {name: {part: _brief(items) for part, items in pins.items()} for name, pins in found.items()}


async def _pins_of_environment(gym: EnvironmentGym, folder: Path) -> Pins:
    files = sorted(source_files(gym.classes) or ())
    pins: Pins = {"code": {os.path.relpath(path, folder): fingerprint(path) for path in files}, "tasks": {}}
    for split in await gym.splits():
        tasks, label = await gym.tasks(split.name, 0, MAX_TASKS_READ), f"split {split.name!r}"
        pins["tasks"][label] = digest_of([await gym.num_tasks(split.name), tasks])
        if digests := [rubric.digest for task in tasks if (rubric := await gym.rubric(task))]:
            pins.setdefault("rubric", {})[label] = (
                digests[0] if len(set(digests)) == 1 else digest_of(digests)
            )
    return pins


def differences(locked: Mapping[str, Pins], now: Mapping[str, Pins]) -> list[str]:
    """Return a line for each thing that was added, removed or changed since the lock was made."""
    if len(locked) == len(now) == 1:  # a lone task is named for its folder, which a copy may rename
        locked = dict(zip(now, locked.values(), strict=True))
    changes = [f"{name}: {how}" for name, how in _compare(locked, now) if how != "changed"]
    for name in sorted(locked.keys() & now.keys()):
        for part, items in locked[name].items():  # a later release may pin more
            changes += [
                f"{name}: {part}: {item} {how}" for item, how in _compare(items, now[name].get(part, {}))
            ]
    return changes


class LockedGym(Wrapper):
    """A Gym that raises `Drifted` on connecting if it differs from its lock, and uses the locked seed."""

    def __init__(self, gym: Gym, file: Path) -> None:
        super().__init__(gym)
        self._file, self._checked = file, False

    def __reduce__(self) -> tuple[Any, ...]:
        return LockedGym, (self.gym, self._file)

    async def connect(self) -> None:
        lock = Lock.read(self._file)
        await self.gym.connect()
        if not self._checked:
            now = await pins_of_gym(self.gym, self._file)
            locked = lock.pins
            if isinstance(self.gym, EnvironmentGym):  # its file may hold others, which are not being run
                locked = {name: pins for name, pins in locked.items() if name in now}
            if changes := differences(locked, now):
                more = [f"and {len(changes) - _MAX_SHOWN} more"] if changes[_MAX_SHOWN:] else []
                listing = "".join(f"\n  {line}" for line in [*changes[:_MAX_SHOWN], *more])
                raise Drifted(
                    f"{self.info.name} has drifted from {self._file}; undo this, or run gymwright lock:"
                    + listing
                )
            self._checked = True
        self.info = replace(self.gym.info, seed=lock.seed)

    def world(self, request: EpisodeRequest) -> World:
        return self.gym.world(request if request.seed is not None else replace(request, seed=self.info.seed))


def _brief(items: Mapping[str, str]) -> dict[str, str]:
    return dict(items) if len(items) <= MAX_LISTED else {"its files": digest_of(items)}


def _compare(before: Mapping[str, object], after: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    for key in sorted(before.keys() | after.keys()):
        if before.get(key) != after.get(key):
            yield key, "was added" if key not in before else "was removed" if key not in after else "changed"
