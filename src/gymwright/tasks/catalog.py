"""Finds and reads the tasks in a folder. In a large one, only those that have changed are read again."""

import logging
import os
import pickle
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

from gymwright.core.errors import DeclarationError, GymwrightError
from gymwright.core.world import Exclusion
from gymwright.grading import Rubric
from gymwright.grading.verifier import Nested
from gymwright.grading.verifiers import Judge
from gymwright.tasks import harbor, terminal_bench
from gymwright.tasks.contents import Pins, pins_of
from gymwright.tasks.index_cache import IndexCache, folder_stamp
from gymwright.tasks.options import TaskOptions
from gymwright.tasks.task import Task, UnsupportedTask
from gymwright.tasks.text import printable

logger = logging.getLogger(__name__)

MIN_CACHED_TASKS = 100

_SPLITS = ("train", "validation", "test")
_MARKER_FILES = {*harbor.MARKER_FILES, terminal_bench.MARKER_FILE}
_MAX_DEPTH, _MAX_SHOWN = 6, 20


class Listing(NamedTuple):
    """What a Gym must know of every task, whether or not it is played."""

    place: str
    """Its path from the Gym's folder."""
    own_name: str | None
    split: str
    floor: float
    maximum: float
    has_reference: bool
    command_seconds: float
    rubric: Rubric | None
    warnings: Sequence[str]
    pickled: bytes
    """The whole `Task`. Most are never played, and this form is smaller and quicker to load."""

    @classmethod
    def of(cls, task: Task) -> Self:
        """Return the listing of a task that still has its path for a name."""
        return cls(
            task.name,
            task.own_name,
            task.split,
            task.scoring.floor,
            task.scoring.maximum,
            task.has_reference,
            task.spec.limits.command_seconds,
            task.rubric,
            task.warnings,
            pickle.dumps(task),
        )


class _Saved(NamedTuple):
    stamp: str
    listing: Listing
    pins: Pins


class Catalog:
    """The tasks of a folder, as they were when this was made.

    Making one blocks. It raises one error that lists all the tasks that cannot be played, unless the options
    say to leave those out.
    """

    def __init__(self, root: Path, options: TaskOptions) -> None:
        options.check()
        self._options = options
        self.left_out: list[Exclusion] = []
        self._tasks: dict[str, Task] = {}
        self._pins: dict[str, Pins] = {}
        # These three go by a task's place.
        self._saved: dict[str, _Saved] = {}
        self._stamps_to_save: dict[str, str] = {}
        self._unhashed: dict[str, Task] = {}
        folders = list(_task_folders(os.path.realpath(root), "", _MAX_DEPTH))
        settings = [options.image, options.network, options.allow_env]
        self._cache = IndexCache(root, settings) if len(folders) >= MIN_CACHED_TASKS else None
        listings = self._read_all(root, folders)
        _warn(listings)
        self.listings = dict(zip(_names(listings), listings, strict=True))
        """Each task's listing by its name, in the order of their paths."""

    def task(self, name: str) -> Task:
        """Return the task with a name that is in `listings`."""
        if name not in self._tasks:
            self._tasks[name] = replace(pickle.loads(self.listings[name].pickled), name=name)
        return self._tasks[name]

    def pins(self, name: str) -> Pins:
        """Return one task's digests, which never come from the cache, since checks and audits go by them.

        Blocks, and raises `GymwrightError` if a file cannot be read.
        """
        if name not in self._pins:
            task = self._unhashed.pop(self.listings[name].place, None)
            self._pins[name] = _read_pins(task or self.task(name))
        return self._pins[name]

    def all_pins(self) -> dict[str, Pins]:
        """Return every task's digests, and bring the cache up to date. Blocks and raises as `pins` does."""
        found = {}
        for name, listing in self.listings.items():
            saved = self._saved.get(listing.place)
            found[name] = saved.pins if saved else self.pins(name)
            if stamp := self._stamps_to_save.get(listing.place):
                self._saved[listing.place] = _Saved(stamp, listing, found[name])
        if self._cache and self._stamps_to_save:
            self._cache.save(self._saved)
        return found

    def _read_all(self, root: Path, folders: Sequence[tuple[str, str]]) -> list[Listing]:
        saved: dict[str, _Saved] = {}
        if found := self._cache and self._cache.load():
            with found[0]:
                saved = found[1]
        listings = []
        kind: type[DeclarationError] = UnsupportedTask
        for place, folder in folders:
            # It is taken first, so an edit during the reading leaves a stamp that never matches.
            stamp = folder_stamp(folder) if self._cache else None
            if (known := saved.get(place := place or root.name)) and known.stamp == stamp:
                self._saved[place] = known
                listings.append(known.listing)
                continue
            try:
                task = self._unhashed[place] = _read_task(Path(folder), place, self._options)
            except (DeclarationError, OSError) as error:
                self.left_out.append(Exclusion(f"task {place}", str(error)))
                kind = kind if isinstance(error, UnsupportedTask) else DeclarationError
                continue
            listings.append(Listing.of(task))
            if stamp and not _depends_on_variables(task):
                self._stamps_to_save[place] = stamp
        self._report(root, len(listings), kind)
        return listings

    def _report(self, root: Path, count: int, kind: type[DeclarationError]) -> None:
        """Raise or warn of the tasks that were left out, given the count of the others."""
        problems = [f"{each.what}: {each.why}" for each in self.left_out]
        if problems and not (count and self._options.skip_unsupported):
            raise kind(_listed(problems) + (" (--skip-unsupported goes on without)" if count else ""))
        if not count:
            raise GymwrightError(
                f"{root} holds no task: a task is a folder with instruction.md and tests/test.sh, "
                "or with task.yaml and run-tests.sh"
            )
        if problems:
            logger.warning("left out %d of %d: %s", len(problems), len(problems) + count, _listed(problems))


def _read_task(folder: Path, place: str, options: TaskOptions) -> Task:
    top, _, rest = place.partition("/")
    is_harbor = not (folder / terminal_bench.MARKER_FILE).exists() or (folder / "instruction.md").exists()
    split = top if rest and top in _SPLITS else "train"
    read = harbor.read_task if is_harbor else terminal_bench.read_task
    return read(folder, place, split, options)


def _read_pins(task: Task) -> Pins:
    try:
        return pins_of(task)
    except OSError as error:
        raise GymwrightError(f"cannot read {error.filename}: {error.strerror}") from error


def _depends_on_variables(task: Task) -> bool:
    """Return whether this machine's variables went into a task. They may change, and may be secrets."""

    def is_judged(check: object) -> bool:
        return is_judged(check.holds) if isinstance(check, Nested) else isinstance(check, Judge)

    entries = task.rubric.entries if task.rubric else ()
    return task.reads_variables or any(is_judged(entry.check) for entry in entries)


def _task_folders(folder: str, place: str, depth: int) -> Iterator[tuple[str, str]]:
    """Yield the place and the real path of each task at or beneath a real path, down to `depth` levels.

    Paths are strings here, since making a `Path` costs more than listing its folder.
    """
    try:
        entries = {entry.name: entry for entry in os.scandir(folder)}
    except OSError as error:
        raise GymwrightError(f"cannot read {folder}: {error.strerror}") from error
    if place and "pyvenv.cfg" in entries:
        return
    if not _MARKER_FILES.isdisjoint(entries):
        yield place, folder
    elif depth:
        found = [
            task
            for name, entry in sorted(entries.items())
            if entry.is_dir() and not name.startswith(".")
            for task in _task_folders(
                os.path.realpath(entry) if entry.is_symlink() else entry.path,
                f"{place}/{name}" if place else name,
                depth - 1,
            )
        ]
        # With tests and no instruction it is a broken task, which should not be passed over.
        yield from found or ([(place, folder)] if Path(folder, "tests/test.sh").exists() else [])


def _names(listings: Sequence[Listing]) -> list[str]:
    """Name each task by its `[task] name` where that is unique, and otherwise by its path."""
    pairs = [(each.own_name or each.place, each.place) for each in listings]
    taken = Counter(name for pair in pairs for name in set(pair))
    return [own if taken[own] == 1 else place for own, place in pairs]


def _warn(listings: Sequence[Listing]) -> None:
    """Log each distinct warning once, with the tasks that it concerns."""
    concerned = defaultdict(list)
    for listing in listings:
        for warning in listing.warnings:
            concerned[warning].append(listing.place)
    for warning, names in concerned.items():
        logger.warning("%s%s: %s", names[0], f" and {len(names) - 1} more" if names[1:] else "", warning)


def _listed(problems: list[str]) -> str:
    more = len(problems) - _MAX_SHOWN
    return "\n".join([*map(printable, problems[:_MAX_SHOWN]), *([f"and {more} more"] if more > 0 else [])])
