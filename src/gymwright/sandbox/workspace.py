"""An episode's sandboxes as seen from outside its world.

A run uses them to save and restore a state, to find what changed files held before, and to host an agent.
"""

import asyncio
import io
import os
import tarfile
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from gymwright.core.errors import DeclarationError
from gymwright.sandbox.guest import Guest, run_guest
from gymwright.sandbox.packing import Packer, is_tool_cache
from gymwright.sandbox.protocol import Accept, Sandbox, guest_files
from gymwright.sandbox.snapshot import Selection, Snapshot, is_removal

MAIN = "main"


@dataclass(frozen=True)
class Workspace:
    """Named sandboxes on one private network. The agent works in `MAIN`, and the others are its sidecars."""

    sandboxes: Mapping[str, Sandbox]
    selection: Selection
    """The paths that grading can see."""
    file_tools: Collection[str]
    """The tools whose calls leave nothing but files and processes."""
    steps_left: Callable[[], int] = lambda: 1
    """Returns how many more times work is to be handed in."""
    step_seconds: Callable[[], float | None] = lambda: None
    """Returns how long the agent's commands may take in the present step, if there is a limit."""

    @property
    def sandbox(self) -> Sandbox:
        """The sandbox in which the agent works."""
        return self.sandboxes[MAIN]

    async def listen(self, accept: Accept) -> int:
        """Open a port on the agent's loopback, give each connection to `accept`, and return its number."""
        return await self.sandbox.listen(accept)

    async def run_guest(self, guest: Guest) -> str:
        """Run a command-line agent in the agent's sandbox, as the function `run_guest` does."""
        return await run_guest(self.sandbox, guest)

    async def save(self) -> Snapshot:
        """Return a snapshot of the selected changes in the agent's sandbox."""
        return await self.sandbox.snapshot(self.selection)

    async def restore(self, state: Snapshot) -> None:
        """Make the selected files what they were, in a sandbox that has only been set up."""
        if gone := await asyncio.to_thread(_missing_from, state, await self.save()):
            await self.sandbox.put(await self._removals(gone))
        await self.sandbox.put(state)

    async def originals(self, set_ups: Sequence[tuple[Snapshot, Snapshot]], end: Snapshot) -> Snapshot:
        """Return what the files of the end state held when the agent began."""
        return await originals(self.sandbox, set_ups, end)

    async def _removals(self, paths: Sequence[str]) -> Snapshot:
        """Remove what set-up made and the agent then removed, which leaves no trace in a snapshot.

        What the image has does leave one. If that is missing, the state was only kept from fewer paths.
        """
        async with await self.sandbox.backend.start(self.sandbox.spec, self.sandbox.image) as fresh:
            in_image = await kinds_of(fresh, paths)
        with Packer() as packer:
            for path in (path for path in paths if path not in in_image):
                packer.remove(path)
        return packer.snapshot


@contextmanager
def with_guest_files(folder: str | os.PathLike[str] | None) -> Iterator[None]:
    """Mount a folder read-only at /opt/agent in sandboxes started in this block, or in tasks made in it.

    Raises `DeclarationError` if it is not a folder.
    """
    if folder is not None and not os.path.isdir(folder):  # noqa: PTH112
        raise DeclarationError(f"an agent's files must be a folder, and {folder} is not")
    token = guest_files.set(None if folder is None else os.path.realpath(folder))
    try:
        yield
    finally:
        guest_files.reset(token)


def _missing_from(wanted: Snapshot, now: Snapshot) -> list[str]:
    """Return the paths that `now` has written and `wanted` does not mention."""
    with now.open() as made, wanted.open() as kept:
        names = {entry.name for entry in made if not is_removal(entry)} - set(kept.getnames())
    return [f"/{name}" for name in sorted(names)]


MAX_FILES = 200
MAX_FILES_READ = 2000
MAX_FILE_BYTES = 256 * 1024
MAX_CACHED = 1024

_KINDS = """while IFS= read -r -d '' path; do
  if [[ -d $path && ! -L $path ]]; then printf d
  elif [[ -e $path || -L $path ]]; then printf f
  else printf .; fi
done"""
_UNREAD = tarfile.FIFOTYPE  # no true snapshot has one


class SnapshotFile(NamedTuple):
    """A plain file as a snapshot holds it."""

    content: bytes | None
    """None if the file is too large, or if there are too many files to read them all."""
    is_executable: bool


_cache: OrderedDict[tuple[str, str], SnapshotFile | None] = OrderedDict()
"""Files by image and path, so that all rollouts of a task share one extra sandbox to read them."""
_cache_lock = threading.Lock()


async def originals(
    sandbox: Sandbox, set_ups: Sequence[tuple[Snapshot, Snapshot]], end: Snapshot
) -> Snapshot:
    """Return a snapshot of what the files in `end` held when the agent began.

    `set_ups` has the states before and after each time that the task itself wrote files. Other files are read
    from a fresh sandbox on the same image.
    """
    given = await asyncio.to_thread(_written_by_set_up, set_ups)
    written = [path for path in await asyncio.to_thread(files_of, end) if path not in given]
    return await asyncio.to_thread(_packed, await _in_image(sandbox, sorted(written)[:MAX_FILES]) | given)


async def kinds_of(sandbox: Sandbox, paths: Sequence[str]) -> dict[str, str]:
    """Return `d` for each path that is a real folder in the sandbox, and `f` for any other that exists."""
    if not paths:
        return {}
    listing = b"".join(os.fsencode(path) + b"\0" for path in paths)
    result = await sandbox.run(
        _KINDS, timeout=600, user="root", stdin=listing, output_bytes=len(paths) + 4096
    )
    return {path: kind for path, kind in zip(paths, result.text[-len(paths) :], strict=True) if kind != "."}


def files_of(snapshot: Snapshot) -> dict[str, SnapshotFile]:
    """Return a snapshot's plain files by absolute path, without those in tools' caches."""
    files: dict[str, SnapshotFile] = {}
    with snapshot.open() as archive:
        for entry in archive:
            if (entry.isreg() or entry.type == _UNREAD) and not is_in_tool_cache(entry.name):
                is_read = entry.size <= MAX_FILE_BYTES and len(files) < MAX_FILES_READ
                reader = archive.extractfile(entry) if is_read else None
                files[f"/{entry.name}"] = SnapshotFile(
                    reader.read() if reader else None, bool(entry.mode & 0o100)
                )
    return files


def is_in_tool_cache(path: str) -> bool:
    """Return whether a path lies in a tool's cache, such as `__pycache__`."""
    return any(map(is_tool_cache, path.split("/")))


def _written_by_set_up(set_ups: Sequence[tuple[Snapshot, Snapshot]]) -> dict[str, SnapshotFile]:
    given: dict[str, SnapshotFile] = {}
    for before, after in set_ups:
        given.update(files_of(after).items() - files_of(before).items())
    return given


async def _in_image(sandbox: Sandbox, paths: Sequence[str]) -> dict[str, SnapshotFile]:
    """Return those of the paths that are plain files in the sandbox's image."""
    image = repr(sandbox.image.handle)
    with _cache_lock:
        known = {path: _cache[image, path] for path in paths if (image, path) in _cache}
    if unknown := [path for path in paths if path not in known and path.isprintable()]:
        async with await sandbox.backend.start(sandbox.spec, sandbox.image) as fresh:
            found = await asyncio.to_thread(files_of, await fresh.snapshot(Selection(unknown, whole=True)))
        known |= {path: found.get(path) for path in unknown}
        with _cache_lock:
            _cache.update({(image, path): known[path] for path in unknown})
            while len(_cache) > MAX_CACHED:
                _cache.popitem(last=False)
    return {path: file for path, file in known.items() if file}


def _packed(files: dict[str, SnapshotFile]) -> Snapshot:
    """Return the files as a snapshot. It has no times, so that a store keeps equal snapshots once."""
    snapshot = Snapshot()
    with tarfile.open(fileobj=snapshot.file, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for path, (content, is_executable) in sorted(files.items()):
            entry = tarfile.TarInfo(path.lstrip("/"))
            entry.type = _UNREAD if content is None else tarfile.REGTYPE
            entry.size, entry.mode = len(content or b""), 0o755 if is_executable else 0o644
            archive.addfile(entry, io.BytesIO(content or b""))
    snapshot.file.flush()
    return snapshot
