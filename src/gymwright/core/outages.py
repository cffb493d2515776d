"""Waiting for a server that is away or rate-limiting, with the clocks of those who wait stopped."""

import asyncio
import logging
import math
import os
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from gymwright.core.errors import DeclarationError, EnvironmentFailure
from gymwright.core.outcome import Invalid
from gymwright.core.stopwatch import clocks_stopped, leave_out

T = TypeVar("T")
logger = logging.getLogger(__name__)

PATIENCE_VARIABLE = "GYMWRIGHT_PATIENCE"
DEFAULT_PATIENCE = 600.0
ANNOUNCE_AFTER = 3.0
FIRST_WAIT, LONGEST_WAIT = 0.1, 5.0

SESSION_LOST = "the session was lost"
"""How the cause of an episode begins if an outage cut it short, so that it can be played again."""
STAYED_AWAY = "a server stayed away"
"""How the cause of an episode begins if an outage outlasted the patience."""


def has_cause(outcome: object, cause: str | tuple[str, ...]) -> bool:
    """Return whether an outcome is invalid for a cause that begins so, such as `SESSION_LOST`."""
    return isinstance(outcome, Invalid) and outcome.cause.startswith(cause)


class SessionLost(EnvironmentFailure):
    """An episode cannot go on because of an outage, as when its server restarted."""

    def __init__(self, how: str, detail: object = "") -> None:
        cause = f"{SESSION_LOST}: {how}"
        super().__init__(f"{cause}: {detail}" if detail else cause, cause)


class OutOfPatience(EnvironmentFailure):
    """A request has waited for its server as long as it may."""


def patience() -> float:
    """Return the seconds for which a request waits out an outage. Raises `DeclarationError` if misspelt."""
    text = os.environ.get(PATIENCE_VARIABLE)
    with suppress(ValueError):
        if (seconds := float(text or DEFAULT_PATIENCE)) >= 0:
            return seconds
    raise DeclarationError(f"{PATIENCE_VARIABLE} must be a number of seconds from 0 up, not {text!r}")


class Outage(NamedTuple):
    """The finding that a request failed because of its server's state, and can be sent again."""

    why: str
    is_busy: bool = False
    """The server is up, and asks for fewer requests."""
    retry_after: float | None = None


class Availability:
    """What is known of whether one server answers. All requests to that server share it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._last_answer = -math.inf
        self._is_given_up = False
        self._paused_requests, self._paused_since = 0, 0.0

    def note_answer(self) -> None:
        """Note that the server is up, so that it is worth waiting for from now on."""
        self._last_answer, self._is_given_up = time.monotonic(), False

    async def wait_out(
        self, attempt: Callable[[], Awaitable[T]], diagnose: Callable[[Exception], Awaitable[Outage | None]]
    ) -> T:
        """Return the result of `attempt`, repeating it for as long as `diagnose` finds an outage.

        Any other failure is raised, and so is that of a server which has never been up. Raises
        `OutOfPatience` after `patience()` seconds.
        """
        began, wait, is_announced = math.inf, FIRST_WAIT, False
        try:
            while True:
                sent = time.monotonic()
                try:
                    result = await attempt()
                except Exception as error:
                    outage = await diagnose(error) if patience() else None
                    if not outage and began < math.inf:  # an error of its own: the server is back
                        self.note_answer()
                    if not (outage and (outage.is_busy or self._last_answer > -math.inf)):
                        raise
                else:
                    self.note_answer()
                    return result
                now = time.monotonic()
                began = min(began, now)
                left = self._patience_left(began, outage)
                seconds = min(max(outage.retry_after or 0, wait * random.uniform(0.5, 1)), left)
                if not is_announced and now + seconds - began >= ANNOUNCE_AFTER:
                    is_announced = True
                    self._announce(began, outage)
                leave_out(now - sent)
                with clocks_stopped():
                    await asyncio.sleep(seconds)
                wait = min(2 * wait, outage.retry_after or LONGEST_WAIT)
        finally:
            self._paused_requests -= is_announced
            if self._paused_since and not self._paused_requests:
                self._announce_end()

    def _patience_left(self, began: float, outage: Outage) -> float:
        """Return the seconds for which a request may still wait, or raise `OutOfPatience`."""
        now, limit = time.monotonic(), patience()
        if (left := began + limit - now) > 0 and not self._is_given_up:
            return left
        self._is_given_up = self._is_given_up or now - self._last_answer > limit / 2
        what = STAYED_AWAY if self._is_given_up else "a server took other requests, and not this one,"
        raise OutOfPatience(f"{what} for {limit:g} s ({PATIENCE_VARIABLE}): {outage.why}")

    def _announce(self, began: float, outage: Outage) -> None:
        self._paused_requests += 1
        if not self._paused_since:
            self._paused_since = began
            logger.warning("%s; pausing for up to %g s (%s)", outage.why, patience(), PATIENCE_VARIABLE)

    def _announce_end(self) -> None:
        if self._last_answer > self._paused_since:
            logger.warning("%s is back, after %.0f s", self._name, time.monotonic() - self._paused_since)
        self._paused_since = 0.0
