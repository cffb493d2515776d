"""Admits episodes and graders as the machine has room for them: in number, in memory and in cores."""

import asyncio
import logging
import math
import os
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar

from gymwright.core.logs import WarnOnce
from gymwright.sandbox.errors import SandboxError
from gymwright.sandbox.slots import Kind, slots
from gymwright.sandbox.spec import MIB
from gymwright.utils import machine
from gymwright.utils.admission import SET_UP

LIMIT_VARIABLE, BUDGET_VARIABLE = "GYMWRIGHT_MAX_SANDBOXES", "GYMWRIGHT_SANDBOX_MEMORY_MB"
DEFAULT_LIMIT = 1024
RESERVE_SHARE = 0.05
"""The part of the machine's memory that sandboxes must leave free."""
MEMORY_PATIENCE = 60.0
"""How long an episode waits for memory. Those that hold it may be waiting for this one, as in a batch."""
CORE_PATIENCE = 5.0
LARGE_BYTES = 32 * MIB
"""Less than this is not worth waiting for, or evicting."""

STARVED_SPEED, STARVED_SECONDS = 0.5, 0.4
SLOW_SPEED = 0.75

_PROBE = f"""import time
end = time.monotonic() + 1
while time.monotonic() < end: pass
raise SystemExit(time.process_time() < {STARVED_SPEED})"""
_WARN_AFTER = 10.0
_warn = WarnOnce(logging.getLogger(__name__))


def sandbox_limit() -> int:
    """Return how many episodes may have sandboxes at once. Raises `SandboxError` if the setting is wrong."""
    return _setting(LIMIT_VARIABLE) or DEFAULT_LIMIT


def sandboxed_episodes() -> int:
    """Return how many of this process's episodes have sandboxes."""
    return len(slots("episodes").held)


def memory_budget() -> float:
    """Return the bytes that the user allows this process's sandboxes. Raises `SandboxError` if misspelt."""
    return _setting(BUDGET_VARIABLE) * MIB or math.inf


def has_memory_for(size: int) -> bool:
    """Return whether this much fits, with a second reserve in which what is already running can grow."""
    available, total = machine.memory()
    return available - size >= 2 * RESERVE_SHARE * total


def _setting(variable: str) -> int:
    """Return a variable's value, or 0 if it is not set."""
    if (text := os.environ.get(variable)) and not (text.isdecimal() and int(text)):
        raise SandboxError(f"{variable} must be a whole number from 1 up, and not {text!r}")
    return int(text or 0)


async def admit_episode() -> Callable[[], None] | None:
    """Wait until there is room for the episode that is being set up, and return the function that frees it.

    An episode is admitted once for all of its sandboxes, so for any later one this returns None at once.
    """
    if not (set_up := SET_UP.get()) or set_up.is_over or set_up.has_place or set_up.is_queued:
        return None
    episodes, began = slots("episodes"), time.monotonic()

    def limit() -> int:
        waited = time.monotonic() - began
        if waited < MEMORY_PATIENCE and episodes.held and not has_memory_for(0):
            if waited > _WARN_AFTER:
                _warn("episodes are waiting for memory, which holds %d at once", len(episodes.held))
            return 0
        if waited > _WARN_AFTER:
            _warn(f"episodes are waiting for one of this host's %d sandboxes; see {LIMIT_VARIABLE}", most)
        return most

    most = sandbox_limit()
    if (slot := episodes.take(limit())) is None:
        with set_up.queueing():
            slot = await episodes.wait(limit)
    set_up.has_place = True

    def free() -> None:
        set_up.has_place = False
        episodes.free(slot)

    return free


class GraderRun:
    """One run of a grader, which has a core to itself while it is busy, and knows if it was starved anyway.

    A run that sleeps gives its core up, unless it is `quiet`: that keeps others from starting meanwhile.
    """

    def __init__(self, *, quiet: bool = False) -> None:
        self._is_quiet = quiet
        self._held: dict[Kind, int] = {}
        self._ran = self._waited = self._slept = 0.0

    @property
    def was_starved(self) -> bool:
        """Whether it waited so long for a processor that a time limit inside the tests may have expired."""
        return self._waited >= STARVED_SECONDS and self.speed <= STARVED_SPEED

    @property
    def speed(self) -> float:
        """Its mean speed while it had work to do, from 0 to 1."""
        return self._ran / (self._ran + self._waited) if self._waited else 1

    @property
    def has_core(self) -> bool:
        """Whether it has a core now, and so comes before the sandboxes that have none."""
        return "cores" in self._held

    @asynccontextmanager
    async def admitted(self) -> AsyncIterator[None]:
        """Wait for a core, and make this the current run for the block."""
        cores, began = slots("cores"), time.monotonic()

        def limit() -> int:
            # Another process may have all the cores for long, or be suspended. This one still gets one.
            return machine.cores() if cores.held or time.monotonic() - began < CORE_PATIENCE else sys.maxsize

        if not ((outer := GRADER_RUN.get()) and outer.has_core):  # or the two would wait for each other
            self._held["cores"] = await cores.wait(limit)
        token = GRADER_RUN.set(self)
        try:
            yield
        finally:
            GRADER_RUN.reset(token)
            for kind in list(self._held):
                self._hold(kind, 0)

    def note_speed(self, speed: float | None, seconds: float) -> None:
        """Take a sample of a command's clock. While the run is slow, it asks other sandboxes to yield."""
        if speed is None:
            self._slept += seconds
        else:
            self._ran, self._waited = self._ran + speed * seconds, self._waited + (1 - speed) * seconds
            self._slept = 0
        self._hold("cores", machine.cores() if self._is_quiet or self._slept < 0.3 else 0)
        is_slow = self.has_core and speed is not None and speed < SLOW_SPEED
        self._hold("starved", machine.cores() if is_slow else 0)

    async def wait_for_memory(self, size: int) -> None:
        """Wait until a copy of the agent's work fits in memory.

        One run at a time goes ahead even if it does not, since only grading frees what episodes hold.
        """
        deadline = time.monotonic() + MEMORY_PATIENCE
        while size > LARGE_BYTES and not has_memory_for(size):
            is_overdue = time.monotonic() > deadline and not slots("overdraft").held
            if self._hold("overdraft", sys.maxsize if is_overdue else 1):
                return
            await asyncio.sleep(0.1)

    def _hold(self, kind: Kind, limit: int) -> bool:
        """Take a slot below `limit` if one is free, or with 0 give it back. Returns whether one is held."""
        if kind in self._held and not limit:
            slots(kind).free(self._held.pop(kind))
        elif kind not in self._held and limit and (slot := slots(kind).take(limit)) is not None:
            self._held[kind] = slot
        return kind in self._held


GRADER_RUN: ContextVar[GraderRun | None] = ContextVar("grader_run", default=None)


async def is_overloaded() -> bool:
    """Return whether a new process gets under half of a core, even while sandboxes are asked to yield."""
    async with (run := GraderRun(quiet=True)).admitted():
        run.note_speed(0, 0)
        probe = await asyncio.create_subprocess_exec(sys.executable, "-ISc", _PROBE, start_new_session=True)
        return await probe.wait() == 1
