"""Bounds what sandboxes keep in the cache, by removing the entries that were used longest ago.

An entry is a file or folder that matches one of `_BOUNDED`. Whoever uses or makes one holds it first, with a
shared lock on one byte of a file. So the kernel frees a dead process's holds, and a hold costs no descriptor.
Entries whose names are the same up to the first dot, such as a draft and its result, are held together.
"""

import fcntl
import hashlib
import json
import logging
import os
import shutil
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from gymwright.sandbox.bubblewrap.connection import Supervisor
from gymwright.sandbox.errors import SandboxError
from gymwright.utils.cache import cache_folder

logger = logging.getLogger(__name__)

BOUND_VARIABLE = "GYMWRIGHT_CACHE_GB"
DEFAULT_GB = 200
RECENT_SECONDS = 600
"""An entry stays this long after a use. Otherwise a full cache would lose images prepared ahead."""

_ROOTS = "roots/*/*/"
_OF_TASKS = ("layers/*", "trees/*", "rows/*", "repositories/*", "downloads/*", "checks/*.tar", "sent/*")
_BOUNDED = (_ROOTS, "images/*.tar", *_OF_TASKS)
_REMOVED = ".removed~"
_MEASURED_AT_ONCE = 200
_PAUSE_PER_SCAN = 20
"""After reading the cache's listing, wait this many times as long as it took before reading it again."""


class Hold:
    """Keeps entries in the cache until `release`, or the end of a `with` block. They need not exist yet."""

    def __init__(self, entries: Iterable[Path]) -> None:
        self._entries = list(entries)
        if self._entries:
            self._holds = _holds()
            for entry in self._entries:
                self._holds.take(entry)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        """Let the entries go, as just used. The first one counts as the most recent."""
        while self._entries:
            self._holds.free(self._entries.pop())


def kept(entry: Path) -> Path:
    """Hold an entry for as long as this process lives, and return it."""
    _holds().take(entry, for_good=True)
    return entry


def trim_cache() -> None:
    """If this process has added to the cache, remove entries until it is within its bound. Blocks.

    Entries that are held or were just used stay, even if the cache is then larger. Raises `SandboxError` only
    if the bound's variable is not a number.
    """
    holds, bound = _holds(), _chosen_bound()
    if not holds.has_added or time.monotonic() < holds.next_trim:
        return
    with suppress(OSError), cache_folder("sizes.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # or another is trimming it
        holds.has_added, began = False, time.thread_time()
        entries = _entries()
        holds.next_trim = time.monotonic() + _PAUSE_PER_SCAN * (time.thread_time() - began)
        sizes = _sizes(entries)
        total = sum(sizes.values())
        if bound is None:
            bound = min(DEFAULT_GB * 1e9, (total + shutil.disk_usage(cache_folder()).free) / 2)
        for entry in sorted(entries):
            if total <= bound or not _is_old(entry.used):
                break
            if removed := holds.set_aside(entry.path):
                logger.debug("removing %s from the cache", entry.path)
                _delete(removed, entry.is_root)
                total -= sizes[entry]


def disk_usage(paths: Sequence[str], start: Callable[..., Any] = subprocess.Popen) -> dict[str, int]:
    """Return the bytes that each file or folder takes on disk. What cannot be read is not counted."""
    with start(["du", "-sk", "--", *paths], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as counter:
        output = counter.communicate()[0]
    lines = (os.fsdecode(line).partition("\t") for line in output.splitlines())
    return {path: int(size) * 1024 for size, _, path in lines if size.isdecimal()}


class _Holds:
    """One process's holds on one cache. Any thread may use it."""

    def __init__(self, file: Path) -> None:
        self.has_added, self.next_trim = False, 0.0
        self._descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o600)
        self._counts, self._for_good, self._lock = Counter[int](), set[int](), threading.Lock()

    def take(self, entry: Path, *, for_good: bool = False) -> None:
        with self._lock:
            if not self._is_held(byte := _byte_of(entry)):
                fcntl.lockf(self._descriptor, fcntl.LOCK_SH, 1, byte)  # it waits for one rename at most
            if for_good:
                self._for_good.add(byte)
            else:
                self._counts[byte] += 1
            self.has_added |= not _touch(entry)

    def free(self, entry: Path) -> None:
        with self._lock:
            _touch(entry)
            self._counts[byte := _byte_of(entry)] -= 1
            if not self._is_held(byte):
                del self._counts[byte]
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, byte)

    def set_aside(self, entry: Path) -> Path | None:
        """Rename an entry that no process holds or has just used, and return its new path; or else None.

        Deleting takes long, and what a killed process left of the entry must never be taken for all of it.
        """
        with self._lock, suppress(OSError):
            if not self._is_held(byte := _byte_of(entry)):
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
                try:
                    if _is_old(entry.lstat().st_mtime):
                        # The suffix comes again, so that the pattern which found it still does.
                        return entry.rename(entry.with_name(entry.name + _REMOVED + entry.suffix))
                finally:
                    fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, byte)
        return None

    def _is_held(self, byte: int) -> bool:
        return self._counts[byte] > 0 or byte in self._for_good


_opened: dict[tuple[int, Path], _Holds] = {}


def _holds() -> _Holds:
    """Return this process's holds. A forked child has none of its parent's locks, so it starts afresh."""
    key = os.getpid(), cache_folder("holds")
    # If two threads open the file, neither closes it, since that would free all of the process's locks.
    return _opened.get(key) or _opened.setdefault(key, _Holds(key[1]))


def _byte_of(entry: Path) -> int:
    name = f"{entry.parent.name}/{entry.name.partition('.')[0]}"
    return int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:7])


def _touch(entry: Path) -> bool:
    """Mark an entry as just used, and return whether that worked, which shows that it exists."""
    with suppress(OSError):
        os.utime(entry)
        return True
    return False


def _is_old(used: float) -> bool:
    return used <= time.time() - RECENT_SECONDS


def _chosen_bound() -> float | None:
    if not (text := os.environ.get(BOUND_VARIABLE)):
        return None
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise SandboxError(f"{BOUND_VARIABLE} must be a number from 0 up, and not {text!r}")


class _Entry(NamedTuple):
    used: float
    path: Path
    inode: int
    is_root: bool
    """Whether its files have an image's owners, so that only the supervisor can read or remove them all."""


def _entries() -> list[_Entry]:
    """List the cache's entries, and finish any removal that was cut short."""
    entries, top = [], cache_folder()
    for pattern in _BOUNDED:
        for path in top.glob(pattern):
            if _REMOVED in path.suffixes:
                _delete(path, pattern == _ROOTS)
            elif path.suffix != ".lock":
                with suppress(FileNotFoundError):
                    status = path.lstat()
                    entries.append(_Entry(status.st_mtime, path, status.st_ino, pattern == _ROOTS))
    return entries


def _sizes(entries: Sequence[_Entry]) -> dict[_Entry, int]:
    """Return each entry's size. One with no suffix never changes, so it is measured only once."""
    record, known = cache_folder("sizes"), dict[str, int]()
    with suppress(FileNotFoundError, ValueError):
        known = json.loads(record.read_text())
    keys = {entry: f"{entry.inode} {entry.path.name}" for entry in entries}
    sizes = {entry: known[key] for entry, key in keys.items() if key in known}
    for is_root in (False, True):
        new = [entry for entry in entries if entry not in sizes and entry.is_root == is_root]
        for start in range(0, len(new), _MEASURED_AT_ONCE):
            paths = {str(entry.path): entry for entry in new[start : start + _MEASURED_AT_ONCE]}
            with suppress(SandboxError):  # bubblewrap cannot be used here
                found = Supervisor.get().ask("measure", [*paths]) if is_root else disk_usage([*paths])
                sizes |= {entry: found[path] for path, entry in paths.items() if path in found}
    lasting = {keys[entry]: size for entry, size in sizes.items() if not entry.path.suffix}
    with suppress(OSError):  # a full disk is all the more reason to go on
        record.write_text(json.dumps(lasting))
    return dict.fromkeys(entries, 0) | sizes


def _delete(path: Path, is_root: bool) -> None:
    with suppress(OSError, SandboxError):
        if is_root:
            Supervisor.get().ask("remove", os.path.realpath(path))
        elif path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
