"""Folders on disk, for the layers that do not fit in memory.

Only root could give such a folder a quota, so its size is watched instead.
"""

import fcntl
import os
import subprocess
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache

from gymwright.sandbox.bubblewrap.supervisor.processes import start_child
from gymwright.sandbox.bubblewrap.supervisor.store import ImageStore
from gymwright.sandbox.bubblewrap.supervisor.tree import FOLDER, opened
from gymwright.sandbox.snapshot import ENTRY_BYTES

RESERVE_BYTES = 2**30
"""The space that sandboxes must leave free on the disk."""

# It waits for its input to close. The second try is for a sandbox that was still dying.
_REMOVE = 'read -r _; rm -rf -- "$0" || { sleep 1; rm -rf -- "$0"; }'
_UNLOCKED_SECONDS = 60
_MIN_PAUSE, _PAUSE_PER_MEASURE = 3.0, 50


def has_room(place: str, size: int, store: ImageStore) -> bool:
    """Return whether a folder, which need not exist, can hold an overlay's changes of this size."""
    with suppress(OSError):
        os.makedirs(place, 0o700, exist_ok=True)
        return _free_bytes(os.statvfs(place)) - size >= RESERVE_BYTES and _is_usable(place, store)
    return False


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

    def __init__(self, place: str, max_bytes: int, cleanup: ExitStack) -> None:
        self.path = f"{place}/{uuid.uuid4().hex}"
        remove = ["sh", "-c", _REMOVE, self.path]
        cleanup.enter_context(
            start_child(remove, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True)
        )
        os.mkdir(self.path, 0o755)
        self._descriptor = cleanup.enter_context(opened(self.path, FOLDER))
        fcntl.flock(self._descriptor, fcntl.LOCK_SH)
        self._max_bytes = self._bytes_to_go = max_bytes
        self._disk_used = _used_bytes(os.fstatvfs(self._descriptor))
        self._due = time.monotonic() + _MIN_PAUSE

    @property
    def is_disk_full(self) -> bool:
        """Whether less than the reserve is free, whoever took the rest."""
        return _free_bytes(os.fstatvfs(self._descriptor)) < RESERVE_BYTES

    def is_overfull(self, unnamed_bytes: Callable[[], int], *, is_busy: bool) -> bool:
        """Return whether it holds more than `max_bytes`, with the removed files that are still open.

        To measure it takes long, so that is done once the whole disk has grown by enough. What others free
        can hide that growth, so a busy sandbox is also measured now and then.
        """
        before, self._disk_used = self._disk_used, _used_bytes(os.fstatvfs(self._descriptor))
        self._bytes_to_go -= max(self._disk_used - before, 0)
        began = time.monotonic()
        if self._bytes_to_go > 0 and not (is_busy and began > self._due):
            return False
        size = max(self._count("--block-size=1"), self._count("--inodes") * ENTRY_BYTES) + unnamed_bytes()
        self._bytes_to_go = max(self._max_bytes - size, self._max_bytes // 16)
        self._due = began + max(_PAUSE_PER_MEASURE * (time.monotonic() - began), _MIN_PAUSE)
        return size > self._max_bytes

    def _count(self, unit: str) -> int:
        command = ["du", "--summarize", unit, "--", self.path]
        with start_child(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as counter:
            return int(counter.communicate()[0].partition(b"\t")[0] or 0)


def _free_bytes(disk: os.statvfs_result) -> int:
    space = disk.f_bavail * disk.f_frsize
    return min(space, disk.f_favail * ENTRY_BYTES) if disk.f_files else space  # btrfs counts no inodes


def _used_bytes(disk: os.statvfs_result) -> int:
    return (disk.f_blocks - disk.f_bfree) * disk.f_frsize + (disk.f_files - disk.f_ffree) * ENTRY_BYTES
