"""Reads and writes a root file system from outside it. No link in it, old or new, leads out of it."""

import errno
import os
import shutil
import stat
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from typing import IO

from gymwright.sandbox.archive import PIECE_BYTES
from gymwright.sandbox.snapshot import attributes_of, is_kept, is_removal, nanoseconds_of

FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_MAX_LINKS = 40


class Tree:
    """A root file system, given as a descriptor of its top folder."""

    def __init__(self, root: int, users: int) -> None:
        self._root, self._users = root, users

    @contextmanager
    def folder(self, path: str, *, create: bool = False) -> Iterator[tuple[int, str]]:
        """Yield a folder's descriptor and real path, following links as a process inside would.

        With `create`, missing folders are made. Raises `FileNotFoundError` or `NotADirectoryError` otherwise.
        """
        trail: list[tuple[int, str]] = [(self._root, "")]
        pending, links = path.split("/")[::-1], 0
        try:
            while pending:
                name, (here, real) = pending.pop(), trail[-1]
                if name == ".." and len(trail) > 1:
                    os.close(trail.pop()[0])
                if name in ("", ".", ".."):
                    continue
                try:
                    trail.append((os.open(name, FOLDER, dir_fd=here), f"{real}/{name}"))
                except FileNotFoundError:
                    if not create:
                        raise
                    os.mkdir(name, 0o755, dir_fd=here)
                    pending.append(name)
                except NotADirectoryError:
                    if (links := links + 1) > _MAX_LINKS or not stat.S_ISLNK(mode_of(here, name)):
                        raise NotADirectoryError(errno.ENOTDIR, "Not a directory", f"{real}/{name}") from None
                    target = os.readlink(name, dir_fd=here)
                    pending += target.split("/")[::-1]
                    if target.startswith("/"):  # back to this tree's root first
                        pending += [".."] * len(trail)
            yield trail[-1]
        finally:
            for descriptor, _ in trail[1:]:
                os.close(descriptor)

    def has_folder(self, path: str) -> bool:
        """Return whether the path leads to a folder."""
        with suppress(FileNotFoundError, NotADirectoryError), self.folder(path):
            return True
        return False

    def read(self, path: str, limit: int) -> str:
        """Return the start of a plain file as ASCII, or "" if there is no such file."""
        parent, name = split(path)
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # opening a FIFO would block
        with suppress(OSError), self.folder(parent) as (folder, _), opened(name, flags, folder) as file:
            if stat.S_ISREG(os.fstat(file).st_mode):
                return os.read(file, limit).decode("ascii", "ignore")
        return ""

    def apply(self, archive: tarfile.TarFile) -> None:
        """Apply a snapshot."""
        for (parent, is_removed), entries in groupby(archive, lambda e: (split(e.name)[0], is_removal(e))):
            if is_removed:
                for entry in entries:
                    self.remove(entry.name)
            elif added := list(filter(_can_be_added, entries)):
                with self.folder(parent, create=True) as (here, _):
                    for entry in added:
                        self._add_to(here, entry, archive.extractfile(entry) if entry.isreg() else None)

    def remove(self, path: str) -> None:
        """Remove whatever is at a path, if anything is."""
        parent, name = split(path)
        with suppress(FileNotFoundError, NotADirectoryError), self.folder(parent) as (here, _):
            if name:
                _remove(here, name)

    def add(self, entry: tarfile.TarInfo, content: IO[bytes] | None) -> None:
        """Put a file, folder or link in place of what is there. Other kinds are passed over."""
        if _can_be_added(entry):
            with self.folder(split(entry.name)[0], create=True) as (here, _):
                self._add_to(here, entry, content)

    def _add_to(self, here: int, entry: tarfile.TarInfo, content: IO[bytes] | None) -> None:
        name = split(entry.name)[1]
        try:
            self._create(here, name, entry, content)
        except FileExistsError:
            _remove(here, name)
            self._create(here, name, entry, content)

    def _create(self, here: int, name: str, entry: tarfile.TarInfo, content: IO[bytes] | None) -> None:
        """Raises `FileExistsError` if the name is taken, unless by a folder where a folder is wanted."""
        if entry.issym():
            os.symlink(entry.linkname, name, dir_fd=here)
            os.chown(name, *self._owner(entry), dir_fd=here, follow_symlinks=False)
            os.utime(name, ns=(nanoseconds_of(entry),) * 2, dir_fd=here, follow_symlinks=False)
        elif entry.islnk():
            source_parent, source = split(entry.linkname)
            with self.folder(source_parent) as (there, _):
                os.link(source, name, src_dir_fd=there, dst_dir_fd=here, follow_symlinks=False)
        elif content is not None:
            file = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=here)
            try:
                while piece := content.read(PIECE_BYTES):
                    while piece := piece[os.write(file, piece) :]:
                        pass
                self._describe(file, entry)
            finally:
                os.close(file)
        else:
            if not stat.S_ISDIR(mode_of(here, name)):
                os.mkdir(name, dir_fd=here)
            with opened(name, FOLDER, here) as folder:
                self._describe(folder, entry)

    def _describe(self, descriptor: int, entry: tarfile.TarInfo) -> None:
        """Give an open file the entry's owner, attributes, mode and time."""
        os.fchown(descriptor, *self._owner(entry))  # first, since it clears the set-user-id bit
        for name in read_attributes(descriptor):  # such as an ACL that it took from its folder
            os.removexattr(descriptor, name)
        for name, value in attributes_of(entry).items():
            with suppress(OSError):  # not every file system has them, and an ACL may name an unknown user
                os.setxattr(descriptor, name, value)
        os.fchmod(descriptor, stat.S_IMODE(entry.mode))
        os.utime(descriptor, ns=(nanoseconds_of(entry),) * 2)

    def _owner(self, entry: tarfile.TarInfo) -> tuple[int, int]:
        highest = max(self._users - 2, 0)
        return min(entry.uid, highest), min(entry.gid, highest)


def _can_be_added(entry: tarfile.TarInfo) -> bool:
    return bool(split(entry.name)[1]) and (entry.isreg() or entry.isdir() or entry.issym() or entry.islnk())


def read_attributes(descriptor: int) -> dict[str, bytes]:
    """Return those of an open file's extended attributes that a snapshot keeps."""
    with suppress(OSError):
        return {name: os.getxattr(descriptor, name) for name in os.listxattr(descriptor) if is_kept(name)}
    return {}


@contextmanager
def opened(name: str, flags: int, folder: int | None = None) -> Iterator[int]:
    """Yield a descriptor of a file, named relative to `folder` if that is given, and close it afterwards."""
    descriptor = os.open(name, flags, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def mode_of(folder: int, name: str) -> int:
    """Return the mode of a name in a folder without following a link, or 0 if there is no such name."""
    try:
        return os.lstat(name, dir_fd=folder).st_mode
    except FileNotFoundError:
        return 0


def split(path: str) -> tuple[str, str]:
    """Return a path's parent and name. The name is empty if the path has none of its own, as with `a/..`."""
    parent, _, name = path.rstrip("/").rpartition("/")
    return parent, "" if name in (".", "..") else name


def _remove(folder: int, name: str) -> None:
    if stat.S_ISDIR(mode := mode_of(folder, name)):
        shutil.rmtree(name, dir_fd=folder)
    elif mode:
        os.unlink(name, dir_fd=folder)
