"""Shares the machine's cores and memory between sandboxes, with or without cgroups."""

import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gymwright.sandbox.admission import LARGE_BYTES, RESERVE_SHARE, has_memory_for
from gymwright.sandbox.bubblewrap.supervisor.cgroups import Cgroup, Cgroups
from gymwright.sandbox.slots import slots
from gymwright.utils import machine

YIELDING = 12
"""The nice value of a sandbox that yields. At a fifteenth of the usual weight, it still gets on."""
_WEIGHT_PER_STEP = 1.25
_BALANCE_INTERVAL = 0.25


@dataclass(eq=False)
class Share:
    """What one sandbox is using, and how it ranks against the others."""

    is_grader: bool
    cgroup: Cgroup | None
    has_priority: bool = False
    """Whether it belongs to a grader that has been given a core."""
    held_bytes: int = 0
    started: float = field(default_factory=time.monotonic)
    balanced: float = field(default_factory=time.monotonic)
    has_yielded: bool = False


class Sharing:
    """The shares of one supervisor's sandboxes. Make it before the supervisor leaves its user and mounts."""

    def __init__(self) -> None:
        self.cgroups = Cgroups.if_delegated()
        self._shares: set[Share] = set()
        self._lock = threading.Lock()
        self._cores, self._starved = machine.cores(), slots("starved")
        self._memory, self._measured = machine.memory(), time.monotonic()

    def add(self, *, is_grader: bool) -> Share:
        """Count a sandbox until `remove`, and give it a cgroup if there are any."""
        share = Share(is_grader, self.cgroups.new() if self.cgroups else None)
        with self._lock:
            self._shares.add(share)
        return share

    def remove(self, share: Share) -> None:
        """Forget a sandbox whose memory has been freed."""
        if share.cgroup:
            share.cgroup.remove()
        with self._lock:
            self._shares.discard(share)
            self._measured = -math.inf

    def has_room(self, size: int, budget: float) -> bool:
        """Return whether the machine's memory and the budget both have room for this many more bytes."""
        with self._lock:
            held = sum(each.held_bytes for each in self._shares)
        return held + size <= budget and has_memory_for(size)

    def must_evict(self, share: Share, budget: float) -> bool:
        """Return whether the machine's memory or the budget is used up, and this sandbox must go.

        That is the youngest of the large ones, so that the oldest always finish. Graders go last, as they are
        about to free memory.
        """
        if share.held_bytes < LARGE_BYTES:
            return False
        with self._lock:
            if time.monotonic() - self._measured > 0.02:
                self._memory, self._measured = machine.memory(), time.monotonic()
            is_short = self._memory.available < RESERVE_SHARE * self._memory.total
            if not (is_short or sum(each.held_bytes for each in self._shares) > budget):
                return False
            large = [each for each in self._shares if each.held_bytes >= LARGE_BYTES]
            least = sum(each.held_bytes for each in large) / len(large) / 2
            ranks = {each: (not each.is_grader, each.started) for each in large if each.held_bytes >= least}
            return share is max(ranks, key=ranks.__getitem__)

    def balance(self, share: Share, first_process: int) -> None:
        """On a busy machine, lower the priority of a sandbox that takes more than its share of the cores.

        All of its threads together weigh no more than one for each core. While a grader anywhere on the
        machine is starved, they weigh far less, unless they are a grader's.
        """
        if time.monotonic() - share.balanced < _BALANCE_INTERVAL:
            return
        share.balanced = time.monotonic()
        if machine.runnable_threads() <= self._cores + 1 and not share.has_yielded:  # one is this thread
            return
        base = YIELDING if not share.has_priority and self._starved.is_used_elsewhere else 0
        if share.cgroup:
            share.cgroup.set_nice(base)
            share.has_yielded = bool(base)
            return
        running = dict(_running_threads(first_process))
        for thread in running:
            with suppress(OSError):  # it has ended, or is lower already: only root could raise it again
                os.setpriority(os.PRIO_PROCESS, thread, self._nice(base, len(running)))
        # Many kernels schedule each session as one, and then only the session's own nice value counts.
        sessions = {session: thread for thread, session in running.items()}
        for thread in sessions.values():
            wanted = str(self._nice(base, len(sessions)))
            with suppress(OSError):
                if (file := Path(f"/proc/{thread}/autogroup")).read_text().split()[-1:] != [wanted]:
                    try:
                        file.write_text(wanted)
                    except BlockingIOError:  # the kernel takes ten changes a second, so come back soon
                        share.balanced -= _BALANCE_INTERVAL - 0.1
                        break
        share.has_yielded |= bool(base)

    def _nice(self, base: int, count: int) -> int:
        """Return the nice value for each of `count` threads or sessions."""
        excess = count / (1 if base else self._cores)
        return min(base + round(math.log(max(excess, 1), _WEIGHT_PER_STEP)), 19)


def _running_threads(first_process: int) -> Iterator[tuple[int, int]]:
    """Yield the id and session of each runnable thread that descends from a sandbox's first process."""
    pending = [first_process]
    while pending:
        with suppress(OSError, IndexError):
            for thread in Path(f"/proc/{(process := pending.pop())}/task").iterdir():
                pending += map(int, (thread / "children").read_bytes().split())
                fields = (thread / "stat").read_bytes().rpartition(b")")[2].split()
                if fields[0] == b"R" and process != first_process:  # every later command would inherit it
                    yield int(thread.name), int(fields[3])
