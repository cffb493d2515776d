"""A sandbox's writable root, and the reading of its changes."""

import os
import re
import stat
import tarfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from io import FileIO
from pathlib import PurePosixPath
from typing import IO, Any

from gymwright.sandbox.bubblewrap.supervisor import linux
from gymwright.sandbox.bubblewrap.supervisor.processes import output_of
from gymwright.sandbox.bubblewrap.supervisor.tree import FOLDER, mode_of, opened, read_attributes
from gymwright.sandbox.renaming import Copies
from gymwright.sandbox.snapshot import ENTRY_BYTES, Selection, SnapshotWriter, describe
from gymwright.sandbox.spec import within

_OPAQUE = "user.overlay.opaque"


class Layer(ABC):
    """A writable root over an image.

    It is mounted until `detach`, and then reached only by its descriptors.
    """

    root: int
    written: int
    """A descriptor of a tree that holds at least every change."""

    def __init__(
        self,
        mount_point: str,
        image: Sequence[str],
        copies: Copies,
        size: int,
        cleanup: ExitStack,
        folder: str | None = None,
    ) -> None:
        """`image` lists folders from the bottom up. `cleanup` frees the layer.

        It takes at most `size` bytes of memory. An overlay keeps its changes in `folder` if that is given,
        and then only its shared memory is bounded.
        """
        self._mount_point, self._cleanup, self._attached = mount_point, cleanup, False
        self._image, self._copies = image, copies
        self._copied_at = 0
        self._copied_folders: dict[int, str] = {}
        """Where each was at the start, by its inode."""
        self.root_path, self.shared_memory_path = f"{mount_point}/root", f"{mount_point}/shm"
        os.mkdir(mount_point)
        cleanup.callback(self.detach)
        self._attached = True
        extra_bytes, extra_entries = self._overhead()
        entries = size // ENTRY_BYTES + extra_entries + 64
        linux.mount("tmpfs", mount_point, f"size={size + extra_bytes},nr_inodes={entries},mode=755")
        os.mkdir(self.root_path)
        os.mkdir(self.shared_memory_path)
        os.chmod(self.shared_memory_path, 0o1777)
        self._memory = self._keep_open(mount_point)
        os.mkdir(changes := f"{mount_point}/changes")
        if folder:
            linux.bind(folder, changes)
        self._changes = changes
        self._fill()

    def __getstate__(self) -> dict[str, Any]:
        """Pickle it for a child process that inherits its descriptors, and does not free it."""
        return {name: value for name, value in vars(self).items() if name != "_cleanup"}

    @property
    def used_bytes(self) -> int:
        """The memory that the layer's files take."""
        usage = os.fstatvfs(self._memory)
        return (usage.f_blocks - usage.f_bfree) * usage.f_frsize

    def detach(self) -> None:
        """Remove the mount from sight. Each sandbox's start copies every visible mount, so few must stay."""
        if self._attached:
            self._attached = False
            with suppress(OSError):  # the mount may be what failed
                linux.detach(self._mount_point)
            os.rmdir(self._mount_point)

    def _keep_open(self, path: str) -> int:
        return self._cleanup.enter_context(opened(path, FOLDER))

    def is_unchanged(self, status: os.stat_result) -> bool:
        """Return whether an entry in `written` is an untouched copy."""
        return status.st_ctime_ns <= self._copied_at

    def was_moved(self, status: os.stat_result, path: str) -> bool:
        """Return whether a folder in `written` came from elsewhere, so that all of its files are new here.

        A disk may give a new folder the inode of a removed one. All of that folder's files are new too.
        """
        return self._copied_folders.get(status.st_ino, path) != path

    def _note_copies(self, top: str) -> None:
        """Take all that is now in `top` for copies of the image's files."""
        self._copied_folders = {
            os.stat(folder).st_ino: folder.removeprefix(top) for folder, _, _ in os.walk(top)
        }
        # No process can set a change time, so whatever has a later one than this was written.
        os.utime(self._changes)
        self._copied_at = os.stat(self._changes).st_ctime_ns
        while os.stat(self._changes).st_ctime_ns == self._copied_at:  # until the coarse clock has ticked
            os.utime(self._changes)

    def _missing(self, folder: int, path: str) -> list[str]:
        """Return the names that the image has in a folder, and its copy has not."""
        names: set[str] = set()
        for lower in self._image:
            if os.path.realpath(original := (lower + path).rstrip("/")) == original:
                try:
                    with os.scandir(original) as listing:
                        found = {entry.name: _is_hidden(entry) for entry in listing}
                except NotADirectoryError:
                    names.clear()
                except OSError:
                    continue
                else:
                    names = {name for name in {*names, *found} if not found.get(name)}
        return sorted(name for name in names if not mode_of(folder, name))

    @abstractmethod
    def _overhead(self) -> tuple[int, int]:
        """Return the bytes and the entries that copies of the image's files will take."""

    @abstractmethod
    def _fill(self) -> None:
        """Make the image's files appear at `root_path`, and open `root` and `written`."""

    @abstractmethod
    def is_replaced(self, folder: int, path: str) -> bool:
        """Return whether a folder in `written` hides what the image has in it."""

    @abstractmethod
    def removed(self, folder: int, path: str) -> list[str]:
        """Return the names that the image has in a folder, and this layer has not."""


class OverlayLayer(Layer):
    """A copy-on-write layer. Only a few folders are copied at the start, so that they can be renamed."""

    def _overhead(self) -> tuple[int, int]:
        return self._copies.size, self._copies.size // ENTRY_BYTES

    def _fill(self) -> None:
        upper, work = f"{self._changes}/upper", f"{self._changes}/work"
        os.mkdir(upper)
        os.mkdir(work)
        lower = ":".join(re.sub(r"[\\:,]", r"\\\g<0>", folder) for folder in reversed(self._image))
        if folders := self._copies.folders:
            linux.mount("overlay", self.root_path, f"lowerdir={lower},userxattr")
            names = [folder.lstrip("/") for folder in folders]
            output_of(["cp", "-a", "--parents", "--", *names, upper], self.root_path)
            linux.detach(self.root_path)
            for folder in folders:
                os.setxattr(upper + folder, _OPAQUE, b"y")
        # Without `volatile`, a `sync` or the unmount would wait for all that anyone has written to the disk.
        writing = f"upperdir={upper},workdir={work},volatile"
        linux.mount("overlay", self.root_path, f"lowerdir={lower},{writing},userxattr")
        self.root, self.written = self._keep_open(self.root_path), self._keep_open(upper)
        if folders:
            self._note_copies(upper)

    def is_replaced(self, folder: int, path: str) -> bool:
        with suppress(OSError):
            is_at_start = self._copied_folders.get(os.fstat(folder).st_ino) == path
            is_our_copy = is_at_start and within(path, *self._copies.folders)
            return not is_our_copy and os.getxattr(folder, _OPAQUE) == b"y"
        return False

    def removed(self, folder: int, path: str) -> list[str]:
        if within(path, *self._copies.folders):
            return self._missing(folder, path)
        with os.scandir(folder) as listing:
            return [entry.name for entry in listing if _is_hidden(entry)]


class CopyLayer(Layer):
    """A full copy, for a kernel that gives ordinary users no overlay. Time and memory grow with the image."""

    def _overhead(self) -> tuple[int, int]:
        listing = output_of(["find", *self._image, "-printf", r"%s\n"])
        sizes = [int(size) for size in listing.split()]
        return sum(-(-size // ENTRY_BYTES) * ENTRY_BYTES for size in sizes), len(sizes)

    def _fill(self) -> None:
        for folder in self._image:
            if hidden := output_of(["find", ".", "-type", "c", "-print0"], folder).split(b"\0")[:-1]:
                output_of(["rm", "-rf", "--", *map(os.fsdecode, hidden)], self.root_path)
            else:
                output_of(["cp", "-a", "--remove-destination", f"{folder}/.", self.root_path])
        self.root = self.written = self._keep_open(self.root_path)
        self._note_copies(self.root_path)

    def is_replaced(self, folder: int, path: str) -> bool:
        return False

    def removed(self, folder: int, path: str) -> list[str]:
        return self._missing(folder, path)


def has_overlay(mount_point: str, image: str) -> bool:
    """Return whether overlay layers work here. They need attributes that tmpfs has from Linux 6.6 on."""
    with suppress(OSError), ExitStack() as cleanup:
        os.setxattr(OverlayLayer(mount_point, [image], Copies(), 2**20, cleanup).written, "user.probe", b"y")
        return True
    return False


def _is_hidden(entry: os.DirEntry[str]) -> bool:
    is_special = not (entry.is_symlink() or entry.is_file() or entry.is_dir())  # which needs no `stat`
    return is_special and _is_whiteout(entry.stat())


def _is_whiteout(status: os.stat_result) -> bool:
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == 0


_KINDS = {stat.S_IFREG: tarfile.REGTYPE, stat.S_IFDIR: tarfile.DIRTYPE, stat.S_IFLNK: tarfile.SYMTYPE}


class TooManyEntries(Exception):
    """A capture has looked at as many entries as it was allowed to."""


class LayerCapture:
    """Reads a layer's changes into a snapshot. Nothing may be running in the layer meanwhile.

    It follows no link, and opens only plain files and folders.
    """

    def __init__(
        self, layer: Layer, selection: Selection, writer: SnapshotWriter, max_entries: float
    ) -> None:
        self._layer, self._selection, self._writer = layer, selection, writer
        self._entries_left = max_entries
        self._first_paths: dict[tuple[int, int], str] = {}
        self._below: dict[str, list[str]] = {}
        """For each folder above a selected path, the selected paths that lie beneath it."""
        for selected in selection.paths:
            for above in PurePosixPath(selected).parents:
                self._below.setdefault(str(above), []).append(selected)
        self._deferred: dict[str, tarfile.TarInfo] = {}
        """The unchanged folders above the present entry. They are written only if something in them is."""

    def run(self) -> None:
        """Pass every selected change to the writer, or raise `TooManyEntries`."""
        if self._selection.whole:
            self._remove("/")
        self._folder(self._layer.root if self._selection.whole else self._layer.written, "", False)

    def _folder(self, folder: int, path: str, is_new: bool) -> None:
        """Capture what is in a folder. With `is_new`, the image is no longer beneath it, so all is taken."""
        if not self._selection.whole:
            for name in self._layer.removed(folder, path):
                self._remove(f"{path}/{name}")
        self._entries_left -= len(names := os.listdir(folder))
        if self._entries_left < 0:
            raise TooManyEntries
        for name in sorted(names):
            child = f"{path}/{name}"
            if within(child, *self._selection.paths) or child in self._below:
                self._entry(folder, name, child, is_new or self._selection.whole)

    def _entry(self, folder: int, name: str, path: str, is_new: bool) -> None:
        status = os.lstat(name, dir_fd=folder)
        entry = tarfile.TarInfo()
        entry.type = _KINDS.get(stat.S_IFMT(status.st_mode), tarfile.FIFOTYPE)
        entry.mode, entry.size = stat.S_IMODE(status.st_mode), status.st_size
        entry.uid, entry.gid = status.st_uid, status.st_gid
        unchanged = _is_whiteout(status) or (not is_new and self._layer.is_unchanged(status))
        if entry.isdir():
            with opened(name, FOLDER, folder) as inner:
                describe(entry, status.st_mtime_ns, read_attributes(inner))
                if not self._selection.whole and self._layer.is_replaced(inner, path):
                    self._remove(path)
                    is_new = True
                is_new = is_new or self._layer.was_moved(status, path)
                if unchanged and not is_new and self._selection.takes(path):
                    self._deferred[path] = entry
                if path in self._deferred or path in self._below or self._add(path, entry):
                    self._folder(inner, path, is_new)
                self._deferred.pop(path, None)
        elif unchanged:
            return
        elif path in self._below:
            self._remove(path)
        elif entry.isreg():
            self._file(folder, name, path, entry, status)
        else:
            entry.linkname = os.readlink(name, dir_fd=folder) if entry.issym() else ""
            describe(entry, status.st_mtime_ns, {})
            self._add(path, entry)

    def _file(
        self, folder: int, name: str, path: str, entry: tarfile.TarInfo, status: os.stat_result
    ) -> None:
        inode = (status.st_dev, status.st_ino)
        if first := self._first_paths.get(inode):
            entry.type, entry.linkname = tarfile.LNKTYPE, first
            describe(entry, status.st_mtime_ns, {})
            self._add(path, entry)
            return
        with FileIO(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)) as content:
            describe(entry, status.st_mtime_ns, read_attributes(content.fileno()))
            if self._add(path, entry, content) and status.st_nlink > 1:
                self._first_paths[inode] = path

    def _add(self, path: str, entry: tarfile.TarInfo, content: IO[bytes] | None = None) -> bool:
        if self._deferred and self._selection.takes(path):
            for above in list(self._deferred):
                self._writer.add(above, self._deferred.pop(above))
        return self._writer.add(path, entry, content)

    def _remove(self, path: str) -> None:
        for gone in self._below.get(path, [path]):
            self._writer.remove(gone)
