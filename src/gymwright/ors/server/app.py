"""The ORS server, and its routes that open, play and close an episode."""

import asyncio
import logging
import math
import os
import re
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property

from starlette.requests import Request
from starlette.responses import Response

from gymwright.core.episode import BROKEN, Episode
from gymwright.core.errors import Unsupported
from gymwright.core.messages import SUPPORTED_MESSAGE_BLOCK_TYPES, JSONObject, flatten
from gymwright.core.outcome import Invalid
from gymwright.core.tools import ListToolsOutput, ToolOutput, with_say
from gymwright.core.world import EpisodeRequest, TaskRef
from gymwright.ors import sse, wire
from gymwright.ors.secrets import decode_secrets
from gymwright.ors.server.base import GymServer
from gymwright.ors.server.discovery import DiscoveryRoutes, GymDirectory
from gymwright.ors.server.http import (
    ANY_ENVIRONMENT,
    JSON_HEADERS,
    AccessRules,
    HTTPError,
    Limits,
    RawResponse,
    Routes,
    read_body,
    reply,
    routes_by_name,
)
from gymwright.ors.server.sessions import JobResult, JobStream, ServerSession, SessionTable, events, events_of
from gymwright.utils.concurrency import done_within

logger = logging.getLogger(__name__)

_IDEMPOTENCY_KEY = re.compile(r"[\w-]{1,128}", re.ASCII)
_INLINE_SECONDS = 0.05
"""A result that is ready this soon is sent in one piece, which is much cheaper than a stream."""


class Server(GymServer):
    """Serves environments over ORS. `GymServer` explains the arguments."""

    _expiry: asyncio.Task[None] | None = None

    @property
    def live_sessions(self) -> int:
        return len(self._sessions)

    @cached_property
    def _sessions(self) -> SessionTable:
        return SessionTable(self.limits, self._metrics.count_episode, lambda: self._is_draining)

    def _routes(self) -> Routes:
        discovery = DiscoveryRoutes(self._directory, self._access, self.limits)
        episodes = EpisodeRoutes(self._directory, self._sessions, self._access, self.limits)
        root, both = [""], [ANY_ENVIRONMENT, ""]
        return {
            **routes_by_name("POST", both, episodes.call, episodes.finish, episodes.say),
            **routes_by_name("POST", both, episodes.score_group, episodes.reference),
            **routes_by_name("GET", both, episodes.messages, episodes.prompt, episodes.task_tools),
            **routes_by_name("POST", root, episodes.create, episodes.create_session),
            **routes_by_name("POST", root, episodes.ping, episodes.delete),
            ("POST", "/delete_session"): episodes.delete,
            **discovery.routes(both),
            **routes_by_name("GET", root, discovery.version),
        }

    def _on_start(self) -> None:
        self._expiry = asyncio.create_task(self._sessions.expire_forever())

    async def _close_sessions(self) -> None:
        if self._expiry:
            self._expiry.cancel()
        await self._sessions.close()


@dataclass(frozen=True)
class EpisodeRoutes:
    """The routes of an episode. Each has the name of its method, and finds its session by a header."""

    directory: GymDirectory
    sessions: SessionTable
    access: AccessRules
    limits: Limits

    async def create_session(self, request: Request) -> Response:
        """Answer with a new session id. Nothing is allocated until `/create`."""
        sid, accepted = str(uuid.uuid4()), request.headers.get("accept", "")
        if "application/json" in accepted and "text/event-stream" not in accepted:
            return reply({"sid": sid})
        return events(sse.event("task_id", sid.encode()), sse.event("end"))

    async def create(self, request: Request) -> Response:
        """Open an episode and begin its set-up.

        A client that sends `X-Episode-Eager` also gets the prompt and tools in the reply, if set-up ends in
        time.
        """
        sid, body = _session_id(request), await read_body(request, wire.CreateBody, self.limits)
        gym = self.directory.chosen_by(request, body.env_name)
        if body.toolset_name not in (None, *gym.info.toolsets):
            known = ", ".join(gym.info.toolsets) or "none"
            raise HTTPError(400, f"unknown toolset {body.toolset_name!r}: {gym.info.name} has {known}")
        task: TaskRef | JSONObject = body.task_spec or {}
        if body.split is not None and body.index is not None:
            task = TaskRef(body.split, await gym.locate(body.split, body.index))
        for ended in request.headers.get(wire.RELEASE_HEADER, "").split():
            self.sessions.release(ended)
        known_tools = request.headers.get(wire.EAGER_HEADER)
        session = self.sessions.create(
            sid,
            gym.episode(_episode_request(request, task, body)),
            key=_idempotency_key(request),
            by_default=self.directory.named_by(request, body.env_name) is None,
            eager=known_tools is not None,
        )
        episode = session.episode
        if not (session.eager and await session.is_set_up() and episode.messages):
            return reply({"sid": sid})
        shared, tag = await self.directory.listing(gym)
        has_shared_tools = episode.tools == shared.tools and episode.terminal == shared.terminal_tool
        tools = None if known_tools == tag and has_shared_tools else _tools(episode)
        return reply({"sid": sid, "messages": episode.messages, "tools": tools})

    async def ping(self, request: Request) -> Response:
        """Keep a session from expiring."""
        self.sessions.get(_session_id(request))
        return reply({"status": "ok"})

    async def delete(self, request: Request) -> Response:
        """Tear a session down.

        This also answers `/delete_session`, since a client whose `/create` reply was lost sends only that.
        """
        await self.sessions.delete(sid := _session_id(request))
        return reply({"sid": sid})

    async def prompt(self, request: Request) -> Response:
        """Answer with the prompt as one list of blocks."""
        return reply(flatten((await self._playable_session(request)).episode.messages))

    async def messages(self, request: Request) -> Response:
        """Answer with the prompt as messages."""
        return reply((await self._playable_session(request)).episode.messages)

    async def task_tools(self, request: Request) -> Response:
        """Answer with the tools of this episode's task."""
        listing = _tools(episode := (await self._playable_session(request)).episode)
        listing.tools = with_say(listing.tools) if episode.info.offers_say else listing.tools
        return reply(listing)

    async def call(self, request: Request) -> Response:
        """Run a tool call, and stream its result."""
        body = await read_body(request, wire.CallBody, self.limits)
        session = await self._playable_session(request)

        async def work(episode: Episode) -> object:
            return await self._result(request, session, await episode.call(body.name, body.input))

        return await self._stream(request, session, body, work)

    async def score_group(self, request: Request) -> Response:
        """Score a group of rollouts of this episode's task, and stream the scores."""
        body = await read_body(request, wire.ScoreGroupBody, self.limits)
        session = await self._playable_session(request)
        _require(session.episode.info.scores_groups, "score_group")

        async def work(episode: Episode) -> object:
            scores = await episode.score_group(body.candidates)
            return scores if isinstance(scores, Invalid) else {"scores": scores}

        return await self._stream(request, session, body, work)

    # Extensions

    async def finish(self, request: Request) -> Response:
        """End the episode with the agent's final message, and stream its outcome."""
        body = await read_body(request, wire.MessageBody, self.limits)
        session = await self._session_after_setup(request)

        async def work(episode: Episode) -> object:
            await episode.finish(body.message)
            return await self._ending(request, session)

        return await self._stream(request, session, body, work)

    async def say(self, request: Request) -> Response:
        """Take a plain text turn, and stream the environment's reply."""
        body = await read_body(request, wire.MessageBody, self.limits)
        session = await self._playable_session(request)
        _require(session.episode.info.converses, "text turns")

        async def work(episode: Episode) -> object:
            return await self._result(request, session, await episode.say(body.message or ""))

        return await self._stream(request, session, body, work)

    async def reference(self, request: Request) -> Response:
        """Stream the reference's next step. This needs the author's key."""
        if not self.access.is_author(request):
            raise HTTPError(403, f"the reference needs the author's key in {wire.AUTHOR_KEY_HEADER}")
        body = await read_body(request, wire.StreamBody, self.limits)
        session = await self._playable_session(request)
        _require(session.episode.info.has_reference, "a reference")

        async def work(episode: Episode) -> object:
            try:
                step = await episode.next_reference_step()
            except Unsupported as error:  # other tasks have one
                return {"step": None, "unsupported": str(error)}
            return episode.outcome if isinstance(episode.outcome, Invalid) else {"step": step}

        return await self._stream(request, session, body, work)

    async def _session_after_setup(self, request: Request) -> ServerSession:
        """Return the request's session once its set-up has ended, whether or not that worked."""
        session = self.sessions.get(_session_id(request))
        playing, asked = session.episode.info.name.lower(), request.path_params.get("env", "").lower()
        if session.by_default and asked != playing and asked in self.directory.by_name:
            raise HTTPError(
                400, f"this session plays {playing!r}; to play {asked!r}, give /create its env_name"
            )
        await session.wait_for_setup()
        return session

    async def _playable_session(self, request: Request) -> ServerSession:
        """Return the request's session once it is set up, or raise `HTTPError` with 500 if that failed."""
        session = await self._session_after_setup(request)
        outcome = session.episode.outcome
        if isinstance(outcome, Invalid) and not session.episode.messages:
            # TRL's own adapter shows the model the text of any error from /call.
            detail = BROKEN if request.method == "POST" else outcome.cause
            raise HTTPError(500, detail, outcome=self.access.visible(outcome, request))
        return session

    async def _result(self, request: Request, session: ServerSession, output: ToolOutput) -> object:
        """Return a step's ORS result, with the outcome if it ended the episode, or else the `Invalid`."""
        if isinstance(outcome := session.episode.outcome, Invalid):
            return outcome
        result = wire.result_of(output)
        return result | await self._ending(request, session) if output.finished and outcome else result

    async def _ending(self, request: Request, session: ServerSession) -> dict[str, object]:
        """Return the fields that report a graded episode, and begin the teardown of an eager session.

        `closed` saves an eager client its `/delete`. A slow teardown does not hold up the reward.
        """
        episode = session.episode
        assert episode.outcome
        ending: dict[str, object] = {"outcome": self.access.visible(episode.outcome, request)}
        if session.eager and not episode.info.scores_groups:
            ending["closed"] = await done_within(self.sessions.end(session), _INLINE_SECONDS)
        return ending

    async def _stream(
        self,
        request: Request,
        session: ServerSession,
        body: wire.StreamBody,
        work: Callable[[Episode], Awaitable[object]],
    ) -> Response:
        """Run `work` as a job, and answer with its result at once or as a stream.

        A request that resumes or repeats an earlier one gets that job's result, so nothing runs twice.
        """

        async def run() -> JobResult:
            try:
                result = await work(session.episode)
                if not isinstance(result, Invalid):
                    return JobResult(wire.encode(result))
            except Exception as error:
                logger.exception("%s: a result could not be sent", session.episode.info.name)
                result = Invalid(f"a result could not be sent as JSON: {type(error).__name__}")
            return JobResult(wire.encode(self.access.visible(result, request)), is_invalid=True)

        job_id = body.task_id or _idempotency_key(request) or os.urandom(16).hex()
        session.forget(request.headers.get(wire.RECEIVED_HEADER, ""))
        if not body.task_id:
            session.run_once(job_id, run)
        job = session.job(job_id)
        if job is None:
            return events(sse.event("error", b"unknown task_id"))
        if await done_within(job, _INLINE_SECONDS):
            if session.eager and not job.result().is_invalid:
                return RawResponse(job.result().payload, JSON_HEADERS)
            return events(sse.event("task_id", job_id.encode()), events_of(job.result()))
        patience = min(self.limits.idle_timeout, session.episode.timeout or math.inf)
        return JobStream(session, job_id, job, heartbeat=max(min(10.0, patience / 3), 0.05))


def _tools(episode: Episode) -> ListToolsOutput:
    return ListToolsOutput(
        tools=episode.tools,
        terminal_tool=episode.terminal,
        supports_score_group=episode.info.scores_groups,
        message_block_types=SUPPORTED_MESSAGE_BLOCK_TYPES,
    )


def _session_id(request: Request) -> str:
    sid = request.headers.get(wire.SESSION_HEADER, "").strip()
    if not 0 < len(sid) <= 256:
        raise HTTPError(400, f"{wire.SESSION_HEADER} header is required, of at most 256 characters")
    return sid


def _idempotency_key(request: Request) -> str | None:
    key = request.headers.get(wire.IDEMPOTENCY_HEADER)
    if key is not None and not _IDEMPOTENCY_KEY.fullmatch(key):
        raise HTTPError(400, f"{wire.IDEMPOTENCY_HEADER} takes up to 128 letters, digits, - and _")
    return key


def _episode_request(request: Request, task: TaskRef | JSONObject, body: wire.CreateBody) -> EpisodeRequest:
    """Read an episode's seed and options from a request, or raise `HTTPError` with 400."""
    secrets, seed, reward, timeout = map(
        request.headers.get, (wire.SECRETS_HEADER, wire.SEED_HEADER, wire.REWARD_HEADER, wire.TIMEOUT_HEADER)
    )
    if timeout is not None and not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?", timeout):
        raise HTTPError(400, f"{wire.TIMEOUT_HEADER} must be a number of seconds")
    if reward not in (None, "last", "sum"):
        raise HTTPError(400, f"{wire.REWARD_HEADER} must be last or sum")
    if seed is not None and not re.fullmatch(r"-?[0-9]{1,100}", seed):
        raise HTTPError(400, f"{wire.SEED_HEADER} must be an integer")
    try:
        given = {**(body.secrets or {}), **(decode_secrets(secrets) if secrets else {})}
    except ValueError as error:
        raise HTTPError(400, str(error)) from None
    dense = None if reward is None else reward == "sum"
    seconds = None if timeout is None else float(timeout)
    return EpisodeRequest(
        task,
        None if seed is None else int(seed),
        secrets=given,
        dense=dense,
        timeout=seconds,
        toolset=body.toolset_name,
    )


def _require(capable: bool, what: str) -> None:
    if not capable:
        raise HTTPError(404, f"this environment does not implement {what}")
