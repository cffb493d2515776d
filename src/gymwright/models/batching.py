"""Sampling for many rollouts at once, from a model that only one thread may use, such as a trainer's."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import NamedTuple, TypeVar

from gymwright.formats.exchange import Tokens

T = TypeVar("T")


class SampleRequest(NamedTuple):
    """One rollout's request for its next turn."""

    rollout: int
    prompt: Sequence[int]
    max_tokens: int
    answer: asyncio.Future[Tokens]


class BatchSampler:
    """Holds requests until every unfinished rollout has made one, and then hands them out as a batch."""

    def __init__(self, rollouts: int) -> None:
        self._unfinished, self._waiting, self._changed = rollouts, list[SampleRequest](), asyncio.Event()

    async def sample(self, rollout: int, prompt: Sequence[int], max_tokens: int) -> Tokens:
        """Queue a request from the rollout with this number, and wait for its answer."""
        request = SampleRequest(rollout, prompt, max_tokens, asyncio.get_running_loop().create_future())
        self._waiting.append(request)
        self._changed.set()
        try:
            return await request.answer
        finally:
            if request in self._waiting:  # its agent has ended without waiting for it
                self._waiting.remove(request)

    async def run(self, rollout: Awaitable[T]) -> T:
        """Await one of the rollouts. Once it has ended, batches no longer wait for it."""
        try:
            return await rollout
        finally:
            self._unfinished -= 1
            self._changed.set()

    async def next_batch(self, answered: Sequence[tuple[SampleRequest, Tokens]]) -> list[SampleRequest]:
        """Deliver the last batch's answers, and return the next batch. It is empty once all have ended."""
        for request, tokens in answered:
            if not request.answer.done():
                request.answer.set_result(tokens)
        while self._unfinished and len(self._waiting) < self._unfinished:
            self._changed.clear()
            await self._changed.wait()
        # A draw depends on its place in the batch, so the order of arrival would undo the trainer's seed.
        batch, self._waiting = sorted(self._waiting, key=lambda request: request.rollout), []
        return batch if self._unfinished else []
