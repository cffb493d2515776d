"""Folders on disk, for the layers that do not fit in memory.

Only root could give such a folder a quota, so its size is watched instead.
"""

import fcntl
import math
import os
import subprocess
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache

from gymwright.sandbox.admission import LARGE_BYTES
from gymwright.sandbox.bubblewrap.connection import LaunchOptions
from gymwright.sandbox.bubblewrap.supervisor.processes import start_child
from gymwright.sandbox.bubblewrap.supervisor.sharing import Sharing
from gymwright.sandbox.bubblewrap.supervisor.store import ImageStore
from gymwright.sandbox.bubblewrap.supervisor.tree import FOLDER, opened, read_attributes
from gymwright.sandbox.errors import DiskFull
from gymwright.sandbox.snapshot import ENTRY_BYTES

RESERVE_BYTES = 2**30
"""The space that sandboxes must leave free on the disk."""

# It waits for its input to close. The second try is for a sandbox that was still dying.
_REMOVE = 'read -r _; rm -rf -- "$0" || { sleep 1; rm -rf -- "$0"; }'
_RESERVE_INODES = 10_000
_UNLOCKED_SECONDS = 60
_MIN_PAUSE, _PAUSE_PER_MEASURE = 3.0, 50
_EVICTION_DELAY = 0.5
"""How long the disk must be short before an eviction. By then every folder has been measured."""

_live: set["DiskFolder"] = set()


def belongs_on_disk(launch: LaunchOptions, sharing: Sharing, store: ImageStore) -> bool:
    """Return whether a new layer could outgrow the memory, and the disk is the better place for it.

    A grader needs room for the agent's work, and for the agent's limit again. Raises `DiskFull` if not even
    the work fits anywhere.
    """
    needed = launch.disk_bytes // 2 + launch.work_bytes if launch.is_grader else launch.disk_bytes
    has_room = needed <= LARGE_BYTES or sharing.has_room(needed, launch.budget_bytes)
    if (needed <= launch.layer_memory_bytes and has_room) or not launch.overlay:
        return False
    try:
        os.makedirs(launch.disk_folder, 0o700, exist_ok=True)
        if not _is_usable(launch.disk_folder, store):
            return False
        room = _free_bytes(os.statvfs(launch.disk_folder)) - RESERVE_BYTES
    except OSError:
        return False
    if launch.work_bytes <= launch.layer_memory_bytes:
        return needed <= room
    if launch.work_bytes > room:
        raise DiskFull
    return True


@cache
def _is_usable(place: str, store: ImageStore) -> bool:
    """Try an overlay there, and remove the folders that were in use when the whole machine went down."""
    for entry in os.scandir(place):
        with suppress(OSError), opened(entry.path, FOLDER) as folder:
            if os.fstat(folder).st_mtime < time.time() - _UNLOCKED_SECONDS:  # a new one is not locked yet
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                store.remove(entry.path)
    return store.can_stack(f"{place}/{uuid.uuid4().hex}")


class DiskFolder:
    """A new folder in `place`. It is removed by `cleanup`, or when the supervisor ends, even by SIGKILL."""

    def __init__(self, place: str, limit: int, cleanup: ExitStack) -> None:
        self.path = f"{place}/{uuid.uuid4().hex}"
        self._size, self._limit, self._bytes_to_go = 0, limit, 2 * limit
        _live.add(self)
        cleanup.callback(_live.remove, self)
        remove = ["sh", "-c", _REMOVE, self.path]
        cleanup.enter_context(
            start_child(remove, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True)
        )
        os.mkdir(self.path)
        self._descriptor = folder = cleanup.enter_context(opened(self.path, FOLDER))
        fcntl.flock(folder, fcntl.LOCK_SH)
        # A shared folder would pass its group and its ACLs on to the sandbox's files.
        for name in read_attributes(folder):
            os.removexattr(folder, name)
        os.fchown(folder, 0, 0)
        os.fchmod(folder, 0o755)
        self._disk = os.fstatvfs(folder)
        self._due, self._short_since = time.monotonic() + _MIN_PAUSE, math.inf

    def measure(self, unnamed_bytes: Callable[[], int], *, is_busy: bool) -> None:
        """Look at the disk, and measure the folder if that could matter, with its removed but open files.

        That takes long, so it is done once the whole disk has grown by enough, or is short of space. What
        others free can hide the growth, so a busy sandbox is also measured now and then.
        """
        before, self._disk, now = self._disk, os.fstatvfs(self._descriptor), time.monotonic()
        self._bytes_to_go -= max(_used_bytes(self._disk) - _used_bytes(before), 0)
        self._short_since = min(self._short_since, now) if self.is_disk_short else math.inf
        if self._bytes_to_go <= 0 or self._short_since == now or (is_busy and now > self._due):
            named = max(self._count("--block-size=1"), self._count("--inodes") * ENTRY_BYTES)
            self._size = named + unnamed_bytes()
            self._bytes_to_go = max(2 * self._limit - self._size, self._limit // 8)
            self._due = now + max(_PAUSE_PER_MEASURE * (time.monotonic() - now), _MIN_PAUSE)
        if self.is_disk_short:
            self._bytes_to_go = min(self._bytes_to_go, LARGE_BYTES)

    @property
    def is_disk_short(self) -> bool:
        """Whether less than the reserve is free, whoever took the rest."""
        return _free_bytes(self._disk) < RESERVE_BYTES

    @property
    def is_overfull(self) -> bool:
        """Whether it holds twice its limit, or more than its limit while the disk is short."""
        return self._size > (1 if self.is_disk_short else 2) * self._limit

    @property
    def must_be_evicted(self) -> bool:
        """Whether it is the largest on a disk that stays short, or a write to it may already have failed."""
        if _free_bytes(self._disk) < LARGE_BYTES:
            return True
        is_due = self._size >= LARGE_BYTES and time.monotonic() > self._short_since + _EVICTION_DELAY
        return is_due and self is max(_live.copy(), key=lambda each: each._size)

    def remove_large_files(self) -> None:
        """Free the space of a stopped sandbox, and leave its small files to be graded."""
        command = ["find", self.path, "-type", "f", "-size", "+1M", "-delete"]
        start_child(command, stderr=subprocess.DEVNULL).wait()
        self._short_since, self._disk = math.inf, os.fstatvfs(self._descriptor)
        self._bytes_to_go = 0

    def _count(self, unit: str) -> int:
        command = ["du", "--summarize", unit, "--", self.path]
        with start_child(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as counter:
            return int(counter.communicate()[0].partition(b"\t")[0] or 0)


def _free_bytes(disk: os.statvfs_result) -> int:
    is_out_of_inodes = disk.f_files and disk.f_favail < _RESERVE_INODES  # btrfs counts none
    return 0 if is_out_of_inodes else disk.f_bavail * disk.f_frsize


def _used_bytes(disk: os.statvfs_result) -> int:
    return (disk.f_blocks - disk.f_bfree) * disk.f_frsize + (disk.f_files - disk.f_ffree) * ENTRY_BYTES
