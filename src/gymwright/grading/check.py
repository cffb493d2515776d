"""The parts of a task's check that every kind of task shares: running it once, and caching a pass."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from gymwright.core.errors import EnvironmentFailure, one_line
from gymwright.core.outcome import Invalid, Outcome, is_full_marks
from gymwright.sandbox.packing import digest_of
from gymwright.utils import machine
from gymwright.utils.cache import cache_folder
from gymwright.utils.concurrency import attempt_once
from gymwright.version import __version__

CAUSE = "the task fails its check"
RETRY_SECONDS = 600
"""How long a failure stands. A registry that was down may be back by then."""


class CheckFailed(EnvironmentFailure):
    """A task cannot be trusted to give right rewards, so it gives none."""

    def __init__(self, task: str, why: str, remedy: str, output: str = "") -> None:
        super().__init__(f"{task} fails its check: {why.rstrip('. ')}. {remedy}", CAUSE, output=output)


def shortfall(outcome: Outcome, maximum: float) -> str | None:
    """Return how a reference fell short of full marks, with the end of the grader's output, or None."""
    if isinstance(outcome, Invalid):
        return outcome.reason
    if is_full_marks(outcome.reward, maximum):
        return None
    failed = [each for each in outcome.verdicts if each.evidence and each.score < maximum]
    said = [f"{each.name!r} said: {one_line(each.evidence)[-600:]}" for each in failed[:1]]
    return "; ".join([f"the reference earned {outcome.reward:g} of {maximum:g}", *outcome.notes[:3], *said])


def record_of(*key: object) -> Path:
    """Return the file that caches a passed check. The key must cover all that its result depends on."""
    return cache_folder("checks", digest_of([__version__, *key])[:32])


def remember(record: Path, content: str = "") -> None:
    """Write a record. It is only a cache: if that fails, the next process checks the task again."""
    with suppress(OSError):
        record.parent.mkdir(parents=True, exist_ok=True)
        (draft := record.with_suffix(f".{os.getpid()}.partial")).write_text(content)
        draft.replace(record)


class Checks:
    """Runs each task's check once, for all the episodes of a Gym that wait for it."""

    def __init__(self) -> None:
        self._attempts: dict[str, asyncio.Task[None]] = {}
        self._failures: dict[str, tuple[float, CheckFailed]] = {}
        # A crowd of checks would push one another past their tests' time limits.
        self._slots = asyncio.Semaphore(max(machine.cores(), 2))

    async def failure(self, key: str, check: Callable[[], Awaitable[None]]) -> CheckFailed | None:
        """Run `check` unless it has run for this key, and return the `CheckFailed` that it raised, or None.

        A failure stands for `RETRY_SECONDS`. Any other error is raised, and is not remembered.
        """

        async def attempt() -> None:
            async with self._slots:
                try:
                    await check()
                except CheckFailed as failure:
                    self._failures[key] = time.monotonic(), failure

        if key in self._failures and time.monotonic() - self._failures[key][0] > RETRY_SECONDS:
            del self._failures[key], self._attempts[key]
        await attempt_once(self._attempts, key, attempt)
        return self._failures[key][1] if key in self._failures else None

    async def aclose(self) -> None:
        """Stop the checks that nobody waits for any more, which frees their sandboxes."""
        running = [attempt for attempt in self._attempts.values() if not attempt.done()]
        for attempt in running:
            attempt.cancel()
        await asyncio.gather(*running, return_exceptions=True)
