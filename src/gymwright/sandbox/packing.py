"""Reads this machine's folders into snapshots, and computes digests that show when they change."""

import hashlib
import io
import json
import os
import re
import stat
import tarfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Self

from gymwright.core.errors import GymwrightError
from gymwright.sandbox.snapshot import Snapshot

Ignore = Callable[[str], bool]
"""Says whether to skip a path. The path is relative to the folder, and a folder's ends in `/`."""


def is_tool_cache(name: str) -> bool:
    """Return whether a name is that of a tool's cache, which would change digests and can hold answers."""
    return name.rstrip("/").rpartition("/")[2] in ("__pycache__", ".pytest_cache", ".DS_Store")


def walk(folder: Path, ignore: Ignore = is_tool_cache, prefix: str = "") -> Iterator[tuple[str, Path]]:
    """Yield the relative name and the path of each file, link and folder, in a fixed order.

    Links are not followed. Raises `GymwrightError` for a device, FIFO or socket.
    """
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        name, is_folder = prefix + entry.name, entry.is_dir(follow_symlinks=False)
        if ignore(f"{name}/" if is_folder else name):
            continue
        if not (is_folder or entry.is_symlink() or entry.is_file()):
            raise GymwrightError(f"{entry.path} is a device, FIFO or socket, which cannot go in a sandbox")
        yield name, Path(entry.path)
        if is_folder:
            yield from walk(Path(entry.path), ignore, f"{name}/")


def fingerprint(path: Path) -> str:
    """Return a digest of what git keeps of a file: its content or link target, and its executable bit."""
    mode = path.lstat().st_mode
    if not stat.S_ISREG(mode):
        return digest_of(str(path.readlink()) if stat.S_ISLNK(mode) else None)
    content = hashlib.sha256()
    with path.open("rb", buffering=0) as file:  # `file_digest` would first clear 256 KiB for each small file
        while piece := file.read(2**16):
            content.update(piece)
    return digest_of([content.hexdigest(), bool(mode & stat.S_IXUSR)])


def folder_digest(folder: Path) -> str:
    """Return a digest of the names and fingerprints of everything that `walk` finds in a folder."""
    return digest_of({name: fingerprint(path) for name, path in walk(folder)})


def digest_of(value: object) -> str:
    """Return the SHA-256 of a value as JSON. An object that is not JSON counts by its `repr`."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=_plain).encode()).hexdigest()


def _plain(value: object) -> object:
    """Return an object's `repr` without memory addresses, which would differ in the next process."""
    return re.sub(r" at 0x[0-9a-f]+", "", repr(sorted(map(repr, value)) if isinstance(value, set) else value))


class Packer:
    """Builds a snapshot to put into sandboxes. Fill it in a `with` block, and then use its `snapshot`."""

    def __init__(self) -> None:
        self.snapshot = Snapshot()
        self.owner = (0, 0)
        """The user id and group id of the entries that are added next."""
        self._archive = tarfile.TarFile(fileobj=self.snapshot.file, mode="w", format=tarfile.GNU_FORMAT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._archive.close()
        self.snapshot.file.flush()

    def remove(self, path: str) -> None:
        """Add the removal of a path and of all that is beneath it."""
        self._archive.addfile(self._entry(path, tarfile.CHRTYPE, 0))

    def folder(self, path: str, mode: int = 0o755) -> None:
        """Add a folder."""
        self._archive.addfile(self._entry(path, tarfile.DIRTYPE, mode))

    def link(self, path: str, target: str) -> None:
        """Add a symbolic link to `target`."""
        entry = self._entry(path, tarfile.SYMTYPE, 0o777)
        entry.linkname = target
        self._archive.addfile(entry)

    def files(self, contents: Mapping[str, str | bytes], mode: int = 0o644) -> None:
        """Add files, given by their paths."""
        for path, content in contents.items():
            entry = self._entry(path, tarfile.REGTYPE, mode)
            entry.size = len(data := content.encode() if isinstance(content, str) else content)
            self._archive.addfile(entry, io.BytesIO(data))

    def copy(self, source: Path, path: str, *, runnable: bool = False) -> None:
        """Add one of this machine's files, links or folders, without a folder's content.

        As in a git clone, only the executable bit of its mode is kept.
        """
        status = source.lstat()
        if stat.S_ISDIR(status.st_mode):
            self.folder(path)
        elif stat.S_ISLNK(status.st_mode):
            self.link(path, str(source.readlink()))
        else:
            mode = 0o755 if runnable or status.st_mode & stat.S_IXUSR else 0o644
            entry = self._entry(path, tarfile.REGTYPE, mode)
            entry.size, entry.mtime = status.st_size, int(status.st_mtime)
            with source.open("rb") as content:
                self._archive.addfile(entry, content)

    def copy_all(
        self, folder: Path, path: str, ignore: Ignore = is_tool_cache, *, scripts: bool = False
    ) -> None:
        """Add everything in a folder beneath `path`. With `scripts`, every `.sh` file is made executable."""
        for name, source in walk(folder, ignore):
            self.copy(source, f"{path.rstrip('/')}/{name}", runnable=scripts and name.endswith(".sh"))

    def _entry(self, path: str, kind: bytes, mode: int) -> tarfile.TarInfo:
        entry = tarfile.TarInfo(path.lstrip("/") or ".")
        entry.type, entry.mode, entry.mtime = kind, mode, int(time.time())
        entry.uid, entry.gid = self.owner
        return entry
