"""A writable root over an image's folders, in memory and of a fixed size."""

import os
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from gymwright.sandbox.bubblewrap.keeper import children, linux
from gymwright.sandbox.bubblewrap.keeper.tree import FOLDER, mode_of, opened
from gymwright.sandbox.snapshot import ENTRY_BYTES


class Layer(ABC):
    """Mounted at `place` until `detach`, and then reached only through its open folders."""

    root: int
    written: int
    """A tree that holds at least every change."""

    def __init__(self, place: str, image: Sequence[str], size: int, cleanup: ExitStack) -> None:
        """`image` lists folders from the bottom up. `cleanup` frees the layer."""
        self._place, self._cleanup, self._attached = place, cleanup, False
        self.root_path, self.shared_memory_path = f"{place}/root", f"{place}/shm"
        os.mkdir(place)
        cleanup.callback(self.detach)
        self._attached = True
        extra_bytes, extra_entries = self._overhead(image)
        entries = size // ENTRY_BYTES + extra_entries + 64
        linux.mount("tmpfs", place, f"size={size + extra_bytes},nr_inodes={entries},mode=755")
        os.mkdir(self.root_path)
        os.mkdir(self.shared_memory_path)
        os.chmod(self.shared_memory_path, 0o1777)
        self._fill(image)

    def detach(self) -> None:
        """Starting a sandbox copies every mount in sight, so none stays there for longer than it must."""
        if self._attached:
            self._attached = False
            with suppress(OSError):  # the mount may be what failed
                linux.detach(self._place)
            os.rmdir(self._place)

    def _keep_open(self, path: str) -> int:
        return self._cleanup.enter_context(opened(path, FOLDER))

    def _overhead(self, image: Sequence[str]) -> tuple[int, int]:
        return 0, 0

    @abstractmethod
    def _fill(self, image: Sequence[str]) -> None: ...

    @abstractmethod
    def is_unchanged(self, status: os.stat_result) -> bool:
        """Of an entry in `written`."""

    @abstractmethod
    def was_moved(self, status: os.stat_result, path: str) -> bool:
        """Whether a folder in `written` came from elsewhere, so that all its files are new here."""

    @abstractmethod
    def is_replaced(self, folder: int) -> bool:
        """Whether a folder in `written` hides what the image has in it."""

    @abstractmethod
    def removed(self, folder: int, path: str) -> list[str]:
        """The names that the image has in a folder, and this layer has not."""


class Overlay(Layer):
    """Copy-on-write: it starts in constant time."""

    def _fill(self, image: Sequence[str]) -> None:
        upper, work = f"{self._place}/upper", f"{self._place}/work"
        os.mkdir(upper)
        os.mkdir(work)
        lower = ":".join(re.sub(r"[\\:,]", r"\\\g<0>", folder) for folder in reversed(image))
        linux.mount("overlay", self.root_path, f"lowerdir={lower},upperdir={upper},workdir={work},userxattr")
        self.root, self.written = self._keep_open(self.root_path), self._keep_open(upper)

    def is_unchanged(self, status: os.stat_result) -> bool:
        return _is_whiteout(status)  # `removed` reports it

    def was_moved(self, status: os.stat_result, path: str) -> bool:
        return False  # an overlay makes a program copy the image's folders to move them

    def is_replaced(self, folder: int) -> bool:
        with suppress(OSError):
            return os.getxattr(folder, "user.overlay.opaque") == b"y"
        return False

    def removed(self, folder: int, path: str) -> list[str]:
        return [name for name in os.listdir(folder) if _is_whiteout(os.lstat(name, dir_fd=folder))]


class Copy(Layer):
    """For a kernel that gives ordinary users no overlay. Start time and memory grow with the image."""

    def _overhead(self, image: Sequence[str]) -> tuple[int, int]:
        listing = children.output_of(["find", *image, "-printf", r"%s\n"])
        sizes = [int(size) for size in listing.split()]
        return sum(-(-size // ENTRY_BYTES) * ENTRY_BYTES for size in sizes), len(sizes)

    def _fill(self, image: Sequence[str]) -> None:
        self._image = image
        for folder in image:
            copy = ["cp", "-a", "--remove-destination", f"{folder}/.", self.root_path]
            children.output_of(copy)
        self.root = self.written = self._keep_open(self.root_path)
        self._folders = {
            os.stat(folder).st_ino: folder.removeprefix(self.root_path)
            for folder, _, _ in os.walk(self.root_path)
        }
        # No process can set a change time, so whatever has a later one than this was written.
        os.utime(self._place)
        self._copied = os.stat(self._place).st_ctime_ns
        while os.stat(self._place).st_ctime_ns == self._copied:  # until the kernel's coarse clock has ticked
            os.utime(self._place)

    def is_unchanged(self, status: os.stat_result) -> bool:
        return status.st_ctime_ns <= self._copied

    def was_moved(self, status: os.stat_result, path: str) -> bool:
        return self._folders.get(status.st_ino, path) != path

    def is_replaced(self, folder: int) -> bool:
        return False

    def removed(self, folder: int, path: str) -> list[str]:
        names: set[str] = set()
        for lower in self._image:
            if os.path.realpath(original := (lower + path).rstrip("/")) == original:
                with suppress(OSError):
                    names.update(os.listdir(original))
        return sorted(name for name in names if not mode_of(folder, name))


def has_overlay(place: str, image: str) -> bool:
    """An ordinary user's overlay marks folders with attributes, which tmpfs has from Linux 6.6 on."""
    with suppress(OSError), ExitStack() as cleanup:
        os.setxattr(Overlay(place, [image], 2**20, cleanup).written, "user.probe", b"y")
        return True
    return False


def _is_whiteout(status: os.stat_result) -> bool:
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == 0
