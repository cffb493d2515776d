"""Waiting for work without cancelling it."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Hashable, MutableMapping
from typing import Any, TypeVar

T = TypeVar("T")


async def done_within(future: "asyncio.Future[Any]", seconds: float) -> bool:
    """Like `asyncio.wait` for one future, at a third of the cost. The future is never cancelled."""
    if not future.done():
        loop = future.get_loop()
        waiter = loop.create_future()

        def wake(*_: object) -> None:
            if not waiter.done():
                waiter.set_result(None)

        future.add_done_callback(wake)
        timer = loop.call_later(seconds, wake)
        try:
            await waiter
        finally:
            timer.cancel()
            future.remove_done_callback(wake)
    return future.done()


def attempt_once(
    attempts: MutableMapping[Any, asyncio.Task[Any]],
    key: Hashable,
    work: Callable[[], Coroutine[Any, Any, T]],
) -> Awaitable[T]:
    """All who ask with one key wait for one attempt together. If it fails, the next to ask makes another."""
    attempt = attempts.get(key)
    if attempt is None or (attempt.done() and (attempt.cancelled() or attempt.exception())):
        attempt = attempts[key] = asyncio.create_task(work())
    return asyncio.shield(attempt)
