"""How an episode runs its steps: in order, within a time limit, and with a failure turned into `Invalid`."""

import asyncio
import logging
import traceback
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any, TypeVar

from gymwright.core.errors import EnvironmentFailure, GymwrightError
from gymwright.core.logs import WarnOnce
from gymwright.core.messages import without_middle
from gymwright.core.outcome import MAX_OUTPUT, Invalid
from gymwright.core.secrets import EPISODE_SECRETS
from gymwright.core.stopwatch import Stopwatch
from gymwright.core.world import Access

T = TypeVar("T")


class StepQueue:
    """Runs each step in a task of its own, so a caller who gives up never leaves one half done."""

    def __init__(self) -> None:
        self._pending: dict[asyncio.Task[Any], Access] = {}
        self._running: set[asyncio.Task[Any]] = set()

    @property
    def is_idle(self) -> bool:
        """Whether no step is waiting or running."""
        return not self._pending

    def submit(self, access: Access, step: Callable[[], Awaitable[T]]) -> asyncio.Task[T]:
        """Start a task that runs the step once the earlier steps that it must wait for have ended."""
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


logger = logging.getLogger(__name__)

_LIBRARIES = (f"{PurePath(traceback.__file__).parent}/", f"{PurePath(__file__).parents[1]}/", "<")


class StepGuard:
    """The one boundary at which a world's exception or timeout becomes `Invalid`."""

    def __init__(
        self, name: str, limit: float | None, warn: WarnOnce, secrets: Mapping[str, str] | None = None
    ) -> None:
        self.overdue: set[asyncio.Task[Any]] = set()
        """Steps that ran out of time and were cancelled, but have not stopped yet."""
        self._name, self._limit, self._warn, self._secrets = name, limit, warn, secrets

    async def __call__(
        self, what: str, step: Callable[[], Awaitable[T]], expected: type[BaseException] = KeyboardInterrupt
    ) -> T | Invalid:
        """Return the step's result, or `Invalid` if it fails. Only an `expected` exception is raised."""
        if self._secrets:
            EPISODE_SECRETS.set(self._secrets)  # for this step's task alone
        if self._limit is None:
            return await self._attempt(what, step, expected)
        with (stopwatch := Stopwatch()).watching():
            attempt = asyncio.create_task(self._attempt(what, step, expected))
        try:
            if await stopwatch.done_within(attempt, self._limit):
                return attempt.result()
            failure = Invalid(f"{what} took longer than {self._limit:g} s")
            logger.warning("%s: %s", self._name, failure.reason)
        except asyncio.CancelledError:
            failure = Invalid(f"{what} was cut short when the episode closed")
        attempt.cancel()
        self.overdue.add(attempt)
        attempt.add_done_callback(self.overdue.discard)
        return failure

    async def _attempt(
        self, what: str, step: Callable[[], Awaitable[T]], expected: type[BaseException]
    ) -> T | Invalid:
        try:
            return await step()
        except (expected, KeyboardInterrupt, GeneratorExit):
            raise
        except EnvironmentFailure as failure:
            logger.warning("%s: %s failed: %s", self._name, what, failure)
            return failure.invalid
        except BaseException as error:  # SystemExit and CancelledError too: the step has a task of its own
            reason = cause = f"{what} raised {type(error).__name__}"
            with suppress(Exception):  # even `str` runs the author's code
                reason = f"{cause}: {error}".removesuffix(": ")
            is_unforeseen = not isinstance(error, GymwrightError)
            reason += _authors_line(error) if is_unforeseen else ""
            task = asyncio.current_task()
            if not (task and task.cancelling()):
                needs_traceback = is_unforeseen and self._warn.is_first(cause)
                logger.warning("%s: %s", self._name, reason, exc_info=needs_traceback)
            return Invalid(reason, cause, output=traceback_of(error))


def traceback_of(error: BaseException) -> str:
    """Return an exception's traceback as Python prints it, for the `output` of an invalid outcome."""
    with suppress(Exception):  # formatting it runs the author's code
        return without_middle("".join(traceback.format_exception(error)), MAX_OUTPUT)
    return ""


def _authors_line(error: BaseException) -> str:
    """Return the last line in a traceback that is outside Python, its packages and ours, for a message."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        code = frame.f_code
        if not (code.co_filename.startswith(_LIBRARIES) or "-packages/" in code.co_filename):
            return f" ({PurePath(code.co_filename).name}, line {line}, in {code.co_name})"
    return ""
