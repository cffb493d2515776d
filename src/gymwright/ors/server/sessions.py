"""Live sessions: an episode each, with the results that can still be resumed."""

import asyncio
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Coroutine
from typing import Any

from gymwright.core.episode import Episode
from gymwright.ors import wire
from gymwright.ors.server.http import Rejected
from gymwright.ors.server.limits import Limits

_REMEMBERED_DELETES = 10_000


class Session:
    def __init__(self, episode: Episode, limits: Limits, *, create_key: str | None, by_default: bool) -> None:
        self.episode = episode
        self.create_key = create_key
        self.by_default = by_default
        """The client named no environment, and was given the first."""
        self.last_seen = time.monotonic()
        self._limits = limits
        self._opening = asyncio.create_task(episode.start())
        self._deleted = asyncio.get_running_loop().create_future()
        self._jobs: dict[str, asyncio.Task[bytes] | None] = {}
        self._pending = 0
        self._finished: deque[tuple[float, str]] = deque()

    def touch(self) -> None:
        self.last_seen = time.monotonic()

    async def wait_for_setup(self) -> None:
        if not self._opening.done():
            either = [self._opening, self._deleted]
            await asyncio.wait(either, timeout=self._limits.setup_wait, return_when=asyncio.FIRST_COMPLETED)
            self.touch()
        if self._deleted.done():
            raise Rejected(410, "the session was deleted")
        if not self._opening.done():
            headers = {wire.BACKEND_STATE_HEADER: "starting", "Retry-After": "2"}
            raise Rejected(503, "the environment is still starting", headers)
        self._opening.result()

    def job(self, job_id: str) -> asyncio.Task[bytes] | None:
        return self._jobs.get(job_id)

    def run_once(self, job_id: str, work: Callable[[], Coroutine[Any, Any, bytes]]) -> None:
        """Start the work, unless this id ever did. It goes on when its client disconnects."""
        if job_id in self._jobs:
            return
        if self._pending >= self._limits.max_pending_calls:
            raise Rejected(429, f"this session has {self._pending} calls waiting", {"Retry-After": "1"})
        self._pending += 1
        self._jobs[job_id] = job = asyncio.create_task(work())
        job.add_done_callback(lambda _: self._job_done(job_id))

    def forget_old_results(self, now: float) -> None:
        while self._finished and now - self._finished[0][0] > self._limits.resume_window:
            self._jobs[self._finished.popleft()[1]] = None  # the id stays, so it can never run again

    async def close(self) -> None:
        self._deleted.set_result(None)
        await self.episode.close()

    def _job_done(self, job_id: str) -> None:
        self._pending -= 1
        self._finished.append((time.monotonic(), job_id))


class Sessions:
    """No method awaits between a check and the change it guards, so requests cannot race."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._live: dict[str, Session] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._deleted: OrderedDict[str, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._live) + len(self._closing)

    def create(self, sid: str, episode: Episode, *, key: str | None, by_default: bool) -> None:
        if existing := self._live.get(sid):
            if key is None or key != existing.create_key:
                raise Rejected(400, "Session already exists")
            return
        if key is not None and sid in self._deleted:  # a copy of the request, delayed on its way
            raise Rejected(410, "the session was deleted")
        if len(self) >= self._limits.max_sessions:
            detail = f"this server is at its limit of {self._limits.max_sessions:,} live sessions"
            raise Rejected(503, detail, {"Retry-After": "1"})
        self._live[sid] = Session(episode, self._limits, create_key=key, by_default=by_default)

    def get(self, sid: str) -> Session:
        session = self._live.get(sid)
        if session is None:
            raise Rejected(404, "no such session: it was never created, has expired, or was deleted")
        session.touch()
        return session

    async def delete(self, sid: str) -> None:
        """Waits a while for teardown, which goes on if it takes longer."""
        if closing := self._remove(sid):
            await asyncio.wait([closing], timeout=self._limits.setup_wait)

    async def expire_forever(self) -> None:
        while True:
            await asyncio.sleep(min(5.0, self._limits.idle_timeout / 4, self._limits.resume_window / 4))
            now = time.monotonic()
            for sid, session in list(self._live.items()):
                session.forget_old_results(now)
                if now - session.last_seen > self._limits.idle_timeout:
                    self._remove(sid)

    async def close(self) -> None:
        for sid in list(self._live):
            self._remove(sid)
        if self._closing:
            await asyncio.wait(self._closing, timeout=self._limits.setup_wait)

    def _remove(self, sid: str) -> asyncio.Task[None] | None:
        self._deleted[sid] = None
        if len(self._deleted) > _REMEMBERED_DELETES:
            self._deleted.popitem(last=False)
        session = self._live.pop(sid, None)
        if session is None:
            return None
        closing = asyncio.create_task(session.close())
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)
        return closing
