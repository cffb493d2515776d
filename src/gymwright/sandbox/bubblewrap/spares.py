"""Sandboxes that are started ahead, on an idle core, for a task that is being played again and again."""

import os
import threading
import time

from gymwright.sandbox.bubblewrap.connection import (
    SPARE_SECONDS,
    LaunchOptions,
    Supervisor,
    SupervisorConnection,
)
from gymwright.utils import machine

MAX_SPARES = 4
_MAX_REMEMBERED = 256


class Spares:
    """Connections to sandboxes in which nothing has run yet. The supervisor frees one that is not claimed."""

    def __init__(self) -> None:
        self._waiting: dict[str, SupervisorConnection] = {}
        self._last_used: dict[str, float] = {}
        self._lock = threading.Lock()

    def take(self, options: LaunchOptions) -> SupervisorConnection | None:
        """Return the connection to a spare with these options, which may have been lost meanwhile."""
        if not self._waiting:
            return None
        with self._lock:
            return self._waiting.pop(_key(options), None)

    def replenish(self, supervisor: Supervisor, options: LaunchOptions) -> None:
        """Note that a sandbox was started, and start a spare if it is not the first of its kind lately."""
        key, now = _key(options), time.monotonic()
        with self._lock:
            is_repeated = now < self._last_used.pop(key, -SPARE_SECONDS) + SPARE_SECONDS
            self._last_used[key] = now
            if is_repeated and key not in self._waiting and has_idle_core():
                self._waiting[key] = SupervisorConnection(supervisor)
                self._waiting[key].tell("start_spare", vars(options))
            if len(self._waiting) > MAX_SPARES:
                self._waiting.pop(next(iter(self._waiting))).abandon()
            if len(self._last_used) > _MAX_REMEMBERED:
                del self._last_used[next(iter(self._last_used))]


def has_idle_core() -> bool:
    """Return whether a spare would take no time from other work."""
    return machine.runnable_threads() <= machine.cores()


def _key(options: LaunchOptions) -> str:
    """Identify the options and the very folders that they name, as a cache may be cleared and refilled."""
    folders = [*options.folders, *(source for source, _ in options.mounts if source)]
    return repr([os.getpid(), options, [(each.st_ino, each.st_ctime_ns) for each in map(os.stat, folders)]])
