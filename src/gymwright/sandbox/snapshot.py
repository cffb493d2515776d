"""A sandbox's end state, as a tar file of changes to its image.

A removal is stored as a character device, as in an overlay file system. No other kind of device is stored.
What an agent leaves is untrusted, so on every back end each entry passes through `SnapshotWriter`.
Exact times and extended attributes are kept in an entry's pax headers.
"""

import errno
import io
import os
import posixpath
import re
import tarfile
import tempfile
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from fnmatch import translate
from functools import cached_property
from pathlib import PurePosixPath
from typing import IO, Any, Self

from gymwright.sandbox.archive import Archive, ArchiveWriter, reader_of
from gymwright.sandbox.errors import BadSnapshot, NoTemporarySpace
from gymwright.sandbox.spec import absolute, within

GRADER_ONLY = ("/tests", "/solution", "/logs/verifier")
KERNEL_PATHS = ("/proc", "/sys", "/dev")
OWN_FOLDER = "/.gymwright"
"""Holds gymwright's own files in a sandbox. It is never in a snapshot, and no link may lead there."""
MAX_DEPTH = 64
MAX_PATH_BYTES = 1024
MAX_NOTES = 20
MAX_ATTRIBUTE_BYTES = 3500
"""For one file: what is sure to fit in the one block that ext4 gives it."""
MAX_ALL_ATTRIBUTE_BYTES = 4 * 2**20
SMALL_BYTES = 2**20
ENTRY_BYTES = 4096
"""A disk limit allows one file, folder or link for each this many bytes."""

_KINDS = {
    tarfile.REGTYPE,
    tarfile.DIRTYPE,
    tarfile.SYMTYPE,
    tarfile.LNKTYPE,
    tarfile.CHRTYPE,
    tarfile.FIFOTYPE,
}


@dataclass(frozen=True)
class Selection:
    """The paths that a snapshot takes."""

    paths: Sequence[str]
    exclude: Sequence[str] = ()
    """Patterns for absolute paths. `*` also matches `/`."""
    hidden: Sequence[str] = GRADER_ONLY
    """Paths that are never taken, and to which no link may lead."""
    whole: bool = False
    """Whether to take unchanged files too, for a grader on another image. Links must then stay in `paths`."""
    movable: bool = False
    """Whether to make links relative, so that they still work when the tree is shown in a sub-folder."""

    def __post_init__(self) -> None:
        paths = sorted({absolute(path) for path in self.paths})
        outermost = [path for index, path in enumerate(paths) if not within(path, *paths[:index])]
        for name, value in {"paths": outermost, "exclude": self.exclude, "hidden": self.hidden}.items():
            object.__setattr__(self, name, tuple(value))

    @property
    def closed(self) -> tuple[str, ...]:
        """The `hidden` paths, and those that no selection takes."""
        return (*self.hidden, *KERNEL_PATHS, OWN_FOLDER)

    def takes(self, path: str) -> bool:
        """Return whether an absolute path is selected."""
        return bool(self._taken.match(path))

    def holds_hidden(self, path: str) -> bool:
        """Return whether a path is one of the `closed` paths, or a folder above one."""
        return path in self._holding_hidden

    @cached_property
    def _taken(self) -> re.Pattern[str]:
        def any_within(folders: Sequence[str]) -> str:
            return "|".join(rf"{re.escape(each.rstrip('/'))}(/|\Z)" for each in folders) or "(?!)"

        excluded = [translate(form) for each in self.exclude for form in (each, f"{each}/*")]
        return re.compile(f"(?!{'|'.join([any_within(self.closed), *excluded])})({any_within(self.paths)})")

    @cached_property
    def _holding_hidden(self) -> set[str]:
        return {*self.closed, *(str(above) for path in self.closed for above in PurePosixPath(path).parents)}


class SnapshotFile(io.FileIO):
    """A snapshot's file. Writing to it raises `NoTemporarySpace` if the temporary folder is full."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise NoTemporarySpace from error
            raise


class Snapshot:
    """A tar archive of changes. Its file has no name, so it is freed with this object or the process."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        """What was left out, and why."""
        with tempfile.TemporaryFile() as file:
            raw = SnapshotFile(os.dup(file.fileno()), "r+")
        self.file = io.BufferedRandom(raw)
        weakref.finalize(self, raw.close)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it with its content, for another process or machine."""
        return Snapshot, (), (reader_of(self.file.fileno()).read(), self.notes)

    def __setstate__(self, state: tuple[bytes, list[str]]) -> None:
        content, self.notes = state
        self.file.write(content)
        self.file.flush()

    @classmethod
    def empty(cls) -> Self:
        """Return a snapshot with no changes."""
        snapshot = cls()
        SnapshotWriter(snapshot.file, Selection([]), 0).close()
        return snapshot

    @property
    def size(self) -> int:
        """The bytes in its file."""
        return os.fstat(self.file.fileno()).st_size

    def open(self) -> tarfile.TarFile:
        """Open the archive for reading. Raises `BadSnapshot` if it is damaged."""
        return open_checked(self.file.fileno(), self)

    def changes(self) -> list[str]:
        """Return every path that was written or removed, without folders."""
        with self.open() as archive:
            return sorted({f"/{entry.name}" for entry in archive if not entry.isdir()})

    def read(self, path: str, limit: int = -1) -> bytes | None:
        """Return up to `limit` bytes of a plain file, or None if the snapshot has no such file."""
        with self.open() as archive:
            entry = {entry.name: entry for entry in archive}.get(path.lstrip("/"))
            content = archive.extractfile(entry) if entry and (entry.isreg() or entry.islnk()) else None
            return content.read(limit) if content else None


class SnapshotWriter:
    """Writes the entries that are selected and safe into a snapshot's file, up to `max_bytes`.

    Add a folder before what is in it. After `close`, copy `notes`, which names the unsafe entries, to the
    snapshot.
    """

    def __init__(self, out: IO[bytes], selection: Selection, max_bytes: int) -> None:
        self.notes: list[str] = []
        self._archive = ArchiveWriter(out)
        self._selection, self._bytes_left = selection, max_bytes
        self._reserve = max_bytes // 4  # so that a sparse file does not push a small answer out
        self._entries_left = max_bytes // ENTRY_BYTES + 1024
        self._attribute_bytes_left = MAX_ALL_ATTRIBUTE_BYTES
        self._files: set[str] = set()
        self._folders: set[str] = set()
        self._links: dict[str, tarfile.TarInfo] = {}

    def close(self) -> None:
        """Finish the archive. Symbolic links are written now, since each can change where another leads."""
        selection, texts = self._selection, {path: entry.linkname for path, entry in self._links.items()}
        check = LinkCheck(selection.closed, self._folders)
        unsafe = check.unsafe(texts)
        for path, text in texts.items():
            if path in unsafe or (selection.whole and not check.stays_within(path, text, selection.paths)):
                self._refuse(path, f"it links to {text[:200]!r}")
            else:
                self._write(path, self._links[path], None)
        self._archive.close()

    def has_file(self, path: str) -> bool:
        """Return whether a plain file has been written at this path, so that a hard link may point to it."""
        return path in self._files

    def remove(self, path: str) -> None:
        """Record that a path was removed, if it is selected and no hidden path lies beneath it."""
        entry = tarfile.TarInfo()
        entry.type = tarfile.CHRTYPE
        if self._selection.takes(path) and not self._selection.holds_hidden(path) and is_shallow(path):
            self._entries_left -= 1
            self._write(path, entry, None)

    def add(self, path: str, found: tarfile.TarInfo, content: IO[bytes] | None = None) -> bool:
        """Add an entry at an absolute path, and return whether it was taken.

        For a symbolic link that is not final until `close`. A hard link's `linkname` is the absolute path of
        an earlier entry.
        """
        if not self._selection.takes(path):
            return False
        if problem := self._problem(path, found):
            self._refuse(path, problem)
            return False
        entry = tarfile.TarInfo()
        entry.type = tarfile.REGTYPE if found.isreg() else found.type
        entry.size = found.size if found.isreg() else 0
        entry.mode, entry.uid, entry.gid = found.mode & 0o7777, found.uid, found.gid
        entry.linkname = found.linkname.lstrip("/") if found.islnk() else found.linkname
        describe(entry, nanoseconds_of(found), self._attributes(path, found))
        self._bytes_left -= entry.size
        self._entries_left -= 1
        if found.issym():
            if self._selection.movable and found.linkname not in DEVICES:
                entry.linkname = posixpath.relpath(target_of(path, found.linkname), posixpath.dirname(path))
            self._links[path] = entry
            return True
        if not found.islnk():
            (self._folders if found.isdir() else self._files).add(path)
        self._write(path, entry, content)
        return True

    def _attributes(self, path: str, entry: tarfile.TarInfo) -> Mapping[str, bytes]:
        if not (attributes := attributes_of(entry)):
            return attributes
        size = sum(len(name) + len(value) + 24 for name, value in attributes.items())  # with its header
        if size > min(MAX_ATTRIBUTE_BYTES, self._attribute_bytes_left):
            self._note(f"the extended attributes of {path[:200]!r} were not handed over: they are too large")
            return {}
        self._attribute_bytes_left -= size
        return attributes

    def _refuse(self, path: str, problem: str) -> None:
        if is_shallow(posixpath.dirname(path)):  # or its folder has been named already
            self._note(f"{path[:200]!r} was not handed over: {problem}")
        self.remove(path)  # or the image's own file would stand in for it

    def _note(self, note: str) -> None:
        if len(self.notes) < MAX_NOTES:
            self.notes.append(note)

    def _write(self, path: str, entry: tarfile.TarInfo, content: IO[bytes] | None) -> None:
        entry.name = path.lstrip("/") or "."
        self._archive.add(entry, content)

    def _problem(self, path: str, entry: tarfile.TarInfo) -> str | None:
        """Return why an entry cannot be taken, or None if it can."""
        if not is_shallow(path):
            return "it lies too deep"
        available = self._bytes_left + (self._reserve if entry.size <= SMALL_BYTES else 0)
        if self._entries_left <= 0 or (entry.isreg() and entry.size > available):
            return "it does not fit in the disk limit"
        if self._selection.holds_hidden(path) and not entry.isdir():
            return "the grader needs a folder there"
        if entry.issym():
            return None if len(entry.linkname) <= MAX_PATH_BYTES else "it links to too long a path"
        if entry.islnk():
            return None if entry.linkname in self._files else "it is a hard link to a file that was not"
        return None if entry.isreg() or entry.isdir() else "it is a device, FIFO or socket"


def is_removal(entry: tarfile.TarInfo) -> bool:
    """Return whether an entry of a snapshot stands for the removal of its path."""
    return entry.ischr() and entry.devmajor == entry.devminor == 0


def open_checked(descriptor: int, owner: object = None) -> tarfile.TarFile:
    """Open a snapshot's file, and check every header before any entry is used. Raises `BadSnapshot`."""
    is_file: dict[str, bool] = {}
    try:
        archive = Archive(descriptor, owner)
        for entry in archive.read_headers():
            if defect := _defect(entry, archive.offset - entry.offset_data, is_file):
                raise ValueError(f"{entry.name[:200]!r} {defect}")
            is_file[posixpath.normpath(entry.name)] = entry.isreg()
    except (tarfile.TarError, ValueError, IndexError, OverflowError, MemoryError, RecursionError) as error:
        raise BadSnapshot(f"the snapshot is damaged: {str(error) or type(error).__name__}") from error
    return archive


def _defect(entry: tarfile.TarInfo, available: int, is_file: Mapping[str, bool]) -> str | None:
    """Describe what is wrong with an entry that none of our writers could have made, or return None.

    `available` is the number of bytes up to the next header.
    """
    if entry.type not in _KINDS or entry.issparse():
        return "is of an unknown kind"
    if not 0 <= entry.size <= available:  # with a negative one, tarfile reads the same header for ever
        return "has an impossible size"
    if entry.name.startswith("/") or ".." in entry.name.split("/") or "\0" in entry.name + entry.linkname:
        return "has an unsafe name"
    if not (abs(entry.mtime) < 2**63 and 0 <= entry.uid < 2**32 and 0 <= entry.gid < 2**32):
        return "has an impossible time or owner"
    if entry.islnk() and not is_file.get(posixpath.normpath(entry.linkname)):
        return "is a hard link to no earlier file"
    return None


def is_shallow(path: str) -> bool:
    """Return whether a path is within the limits on depth and length."""
    return path.count("/") <= MAX_DEPTH and len(path.encode(errors="surrogateescape")) <= MAX_PATH_BYTES


DEVICES = frozenset(
    [
        "/dev/null",
        "/dev/stdout",
        "/dev/stderr",
        "/dev/fd/1",
        "/dev/fd/2",
        "/proc/self/fd/1",
        "/proc/self/fd/2",
    ]
)
"""The kernel's paths to which a link may lead."""


class _Location(Enum):
    """Where a walk is, when its real path is not known."""

    ORDINARY = auto()
    ANYWHERE = auto()
    HIDDEN = auto()


class LinkCheck:
    """Decides which of a snapshot's symbolic links could lead a grader to a path that must stay hidden.

    A link is followed in the grader, through the image's links, which are not known here. So its text is
    walked with what is certain: the snapshot's own folders are real, and any other name may be a link. Such a
    name leads to an ordinary place, unless one of the snapshot's links reaches a folder above a hidden path.
    Then, as after a `..`, the walk may be anywhere, and the next name must not be that of a hidden path.
    """

    def __init__(self, hidden: Sequence[str], folders: Collection[str]) -> None:
        """`folders` are those that the snapshot has."""
        self._hidden, self._folders = hidden, folders
        self._above = {str(folder) for path in hidden for folder in PurePosixPath(path).parents}
        self._hidden_names = {posixpath.basename(path) for path in hidden}
        self._above_names = {posixpath.basename(path) for path in self._above}

    def unsafe(self, links: Mapping[str, str]) -> set[str]:
        """Return the paths of those links, given with their texts, that may lead into a hidden path."""
        ends = {path: self._walk(path, text, _Location.ORDINARY) for path, text in links.items()}
        if any(end is _Location.ANYWHERE or end in self._above for end in ends.values()):
            ends = {path: self._walk(path, text, _Location.ANYWHERE) for path, text in links.items()}
        return {path for path, end in ends.items() if end is _Location.HIDDEN}

    def stays_within(self, path: str, text: str, folders: Sequence[str]) -> bool:
        """Return whether a link surely leads into `folders`, given that every other link does."""
        target, parts = target_of(path, text), text.split("/")
        climbed_from = (
            target_of(path, "/".join(parts[:index]))
            for index, part in enumerate(parts)
            if part == ".." and set(parts[:index]) - {"", ".", ".."}
        )
        return target in DEVICES or (
            within(target, *folders) and all(folder in self._folders for folder in climbed_from)
        )

    def _walk(self, path: str, text: str, unknown: _Location) -> str | _Location:
        """Return where a link ends. `unknown` is where a name that may be a link leads."""

        def arrive(path: str) -> str | _Location:
            return path if path in self._folders or path in self._above else unknown

        names = [name for name in text.split("/") if name not in ("", ".")]
        location = arrive("/" if text.startswith("/") else posixpath.dirname(path))
        for index, name in enumerate(names):
            if name == "..":
                location = (
                    arrive(posixpath.dirname(location)) if isinstance(location, str) else _Location.ANYWHERE
                )
            elif isinstance(location, str):
                if within(inner := posixpath.join(location, name), *self._hidden):
                    is_device = posixpath.join(location, *names[index:]) in DEVICES
                    return _Location.ORDINARY if is_device else _Location.HIDDEN
                location = arrive(inner)
            elif location is _Location.ANYWHERE and name in self._hidden_names:
                return _Location.HIDDEN
            elif not (location is _Location.ANYWHERE and name in self._above_names):
                location = unknown
        return location


def target_of(path: str, text: str) -> str:
    """Return where a link leads if nothing on its way is a link."""
    return posixpath.normpath("/" + posixpath.join(posixpath.dirname(path), text).lstrip("/"))


DEFAULT_ACL = "system.posix_acl_default"
ACLS = ("system.posix_acl_access", DEFAULT_ACL)

_PREFIX = "SCHILY.xattr."
# The three families that are left out tell an overlay file system what a file is.
_USERS_OWN = re.compile(r"user\.(?!overlay\.|fuseoverlayfs\.|containers\.)[ -<>-~]{1,250}")
_TIME = re.compile(r"(\d{1,10})\.(\d{1,20})", re.ASCII)
_BILLION = 10**9


def is_kept(name: str) -> bool:
    """Return whether an attribute is a POSIX ACL or a user's own. No other kind crosses between sandboxes."""
    return name in ACLS or bool(_USERS_OWN.fullmatch(name))


def attributes_of(entry: tarfile.TarInfo) -> dict[str, bytes]:
    """Return the attributes of a file or folder that are to be kept."""
    return {
        name: value.encode(errors="surrogateescape")
        for key, value in entry.pax_headers.items()
        if key.startswith(_PREFIX) and is_kept(name := key.removeprefix(_PREFIX))
        if entry.isdir() or (entry.isreg() and name != DEFAULT_ACL)
    }


def nanoseconds_of(entry: tarfile.TarInfo) -> int:
    """Return the modification time, which `entry.mtime` has only as a float."""
    if exact := _TIME.fullmatch(entry.pax_headers.get("mtime", "")):
        return int(exact[1]) * _BILLION + int(exact[2][:9].ljust(9, "0"))
    return int(entry.mtime * _BILLION)


def describe(entry: tarfile.TarInfo, nanoseconds: int, attributes: Mapping[str, bytes]) -> None:
    """Give an entry this time and these attributes, in place of all of its pax headers."""
    entry.mtime, fraction = divmod(min(max(nanoseconds, 0), (2**33 - 1) * _BILLION), _BILLION)
    headers = {"mtime": f"{entry.mtime}.{fraction:09}"} if fraction else {}
    for name in sorted(filter(is_kept, attributes)):
        headers[_PREFIX + name] = attributes[name].decode(errors="surrogateescape")
    entry.pax_headers = headers
