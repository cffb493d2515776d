"""The order in which one episode's steps run."""

import asyncio
from collections.abc import Awaitable, Callable
from enum import Enum, auto
from typing import Any, TypeVar

T = TypeVar("T")


class Access(Enum):
    """Which earlier steps a step waits for."""

    CONCURRENT = auto()  # exclusive ones
    ORDERED = auto()  # exclusive and ordered ones
    EXCLUSIVE = auto()  # all

    def waits_for(self, earlier: "Access") -> bool:
        return Access.EXCLUSIVE in (self, earlier) or self is earlier is Access.ORDERED


class StepQueue:
    """Runs each step in a task of its own, so a caller who gives up never leaves one half done."""

    def __init__(self) -> None:
        self._pending: dict[asyncio.Task[Any], Access] = {}
        self._running: set[asyncio.Task[Any]] = set()

    @property
    def is_idle(self) -> bool:
        return not self._pending

    def submit(self, access: Access, step: Callable[[], Awaitable[T]]) -> asyncio.Task[T]:
        earlier = [task for task, theirs in self._pending.items() if access.waits_for(theirs)]

        async def run() -> T:
            try:
                if earlier:
                    await asyncio.wait(earlier)
                self._running.add(task)
                return await step()
            finally:
                self._running.discard(task)
                del self._pending[task]

        task = asyncio.create_task(run())
        self._pending[task] = access
        return task

    async def drain(self, grace: float) -> None:
        """Wait until no step is left. One that outlasts `grace` seconds is cancelled, and still awaited."""
        if not self._pending:
            return
        _, late = await asyncio.wait(self._pending, timeout=grace)
        for task in late & self._running:
            task.cancel()
        if late:
            await asyncio.wait(late)
