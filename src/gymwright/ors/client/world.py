"""A session on an ORS server as the world of an episode, in plain ORS or with our extensions."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from gymwright.core.errors import EnvironmentFailure, UnknownTask, Unsupported
from gymwright.core.messages import JSONObject, Message
from gymwright.core.outages import SessionLost
from gymwright.core.outcome import GroupCandidate, GroupScore, Outcome
from gymwright.core.tools import SAY, ListToolsOutput, Refusal, ToolCall, ToolOutput
from gymwright.core.world import EpisodeRequest, Opening, TaskRef, World, secret_values
from gymwright.ors import wire
from gymwright.ors.client.connection import ServerConnection
from gymwright.ors.client.transport import STARTUP_TIMEOUT, ErrorReply, ServerLost
from gymwright.ors.secrets import encode_secrets

PING_INTERVAL = 10.0
_CREATE_ATTEMPTS = 3

_RESUME_BYTES = 64  # room for the task id that a resumed request adds
_SLOW_PING_INTERVAL = 60.0  # we know when a session expires, and 10,000 of them should not keep a server busy
_RELEASED_AT_ONCE = 32


@contextmanager
def _in_session() -> Iterator[None]:
    """Raise `SessionLost` if the server answers a request in the block as if it had no such session."""
    try:
        yield
    except ErrorReply as error:
        if error.status not in (404, 410):
            raise
        how = (
            f"the server answered {error.status}; it restarted, let the session expire, or is another replica"
        )
        raise SessionLost(how, error.detail) from error


class RemoteWorld(World):
    """A session that uses plain ORS only. Where it cannot tell whether a call ran, the episode is invalid."""

    def __init__(self, connection: ServerConnection, request: EpisodeRequest) -> None:
        self._connection = connection
        self._request = request
        self._session_ids: list[str] = []
        """The last id is in use. Any before it were abandoned, but may yet be created on the server."""
        self._pinging: asyncio.Task[None] | asyncio.TimerHandle | None = None

    async def start(self) -> Opening:
        self._connection.worlds.add(self)
        try:
            await self._create()
        except ErrorReply as error:
            about_the_task = error.status == 400 and re.search("(?i)split|index|task", error.detail)
            if about_the_task and isinstance(task := self._request.task, TaskRef):
                raise UnknownTask(f"no task {task.position} in {task.split!r}: {error.detail}") from error
            raise
        self._pinging = asyncio.get_running_loop().call_later(self._ping_interval, self._start_pinging)
        with _in_session():
            return await self._opening()

    async def _opening(self) -> Opening:
        messages = await self._messages()
        listing = await self._optional("/task_tools")
        tools = (
            ListToolsOutput.model_validate(listing, extra="ignore") if listing else self._connection.listing
        )
        return Opening(messages, tools.tools, tools.terminal_tool)

    async def call(self, name: str, arguments: JSONObject) -> ToolOutput:
        return await self._act("/call", {"name": name, "input": arguments})

    async def grade(self, message: str, last_call: ToolOutput | None) -> float | Outcome | None:
        if last_call is None:  # rewards from a session that has since been lost are not to be trusted
            with _in_session():
                await self._connection.transport.request("POST", "/ping", None, self._headers)
        return None

    async def score_group(self, candidates: Sequence[GroupCandidate]) -> Sequence[GroupScore]:
        result = await self._stream("/score_group", {"candidates": candidates})
        return [GroupScore.model_validate(score, extra="ignore") for score in result["scores"]]

    async def close(self) -> None:
        if self not in self._connection.worlds:  # the Gym closed first, and closed this
            return
        self._connection.worlds.remove(self)
        if self._pinging:
            self._pinging.cancel()
        for sid in self._session_ids:
            await self._delete(sid)

    @property
    def _headers(self) -> dict[str, str]:
        return self._connection.headers(self._session_ids[-1])

    @property
    def _ping_interval(self) -> float:
        return PING_INTERVAL

    def _secret_headers(self) -> dict[str, str]:
        secrets = self._request.secrets
        return {wire.SECRETS_HEADER: encode_secrets(secrets)} if secrets else {}

    def _create_body(self) -> dict[str, Any]:
        task = self._request.task
        body = (
            {"split": task.split, "index": task.position}
            if isinstance(task, TaskRef)
            else {"task_spec": task}
        )
        named = {"env_name": self._connection.name, "toolset_name": self._request.toolset}
        return {**body, **{key: name for key, name in named.items() if name}}

    async def _create(self) -> None:
        """Create the session, and retry under a new id if it is unknown whether that worked."""
        for attempts_left in reversed(range(_CREATE_ATTEMPTS)):
            self._session_ids.append(await self._connection.new_session_id(self._secret_headers()))
            try:
                await self._post_create()
                return
            except (ServerLost, ErrorReply) as error:
                # Sent again under the same id, /create would race its first copy; so take a new id.
                in_doubt = isinstance(error, ServerLost) or (error.status > 501 and error.retry_after is None)
                if not (attempts_left and in_doubt):
                    raise

    async def _post_create(self) -> None:
        async def post(body: JSONObject) -> None:
            headers = self._headers | self._secret_headers()
            await self._connection.transport.request(
                "POST", "/create", body, headers, repeatable=False, read_timeout=STARTUP_TIMEOUT
            )

        body, secrets = self._create_body(), self._request.secrets
        # ors-sdk, known by its bare tool list, reads secrets from the body alone. Other servers refuse that.
        if (
            secrets
            and not self._connection.endpoint.deployment
            and self._connection.listing.supports_score_group is None
        ):
            try:
                await post({**body, "secrets": secret_values(secrets)})
                return
            except ErrorReply as error:
                if error.status != 422:
                    raise
        await post(body)

    async def _delete(self, sid: str) -> None:
        await self._connection.release("/delete", sid)
        await self._connection.release("/delete_session", sid)

    def _start_pinging(self) -> None:
        """Start the keep-alive task. A timer calls this, since most episodes end before they need one."""
        self._pinging = asyncio.create_task(self._keep_alive())

    async def _keep_alive(self) -> None:
        while True:
            with suppress(EnvironmentFailure):  # a session that is really lost fails the next call
                await self._connection.transport.request(
                    "POST", "/ping", None, self._headers, read_timeout=10, patient=False
                )
            await asyncio.sleep(self._ping_interval)

    async def _get(self, route: str) -> Any:
        path = self._connection.path(route)
        return await self._connection.transport.request(
            "GET", path, None, self._headers, read_timeout=STARTUP_TIMEOUT
        )

    async def _optional(self, route: str) -> Any:
        """GET a route and return its JSON, or None if the server is too old to have the route."""
        if route in self._connection.missing_routes:
            return None
        try:
            return await self._get(route)
        except ErrorReply as error:
            if error.status != 404:
                raise
        await self._connection.transport.request(
            "POST", "/ping", None, self._headers
        )  # a lost session is 404 too
        self._connection.missing_routes.add(route)
        return None

    async def _messages(self) -> list[Message]:
        """Fetch the prompt from one of its two routes. Other servers run the prompt again for each."""
        if not (messages := await self._optional("/messages")):
            messages = [{"role": "user", "blocks": await self._get("/prompt")}]
        return [wire.read_message(message) for message in messages]

    async def _act(self, route: str, body: JSONObject) -> ToolOutput:
        """Take a step and return its output. A body that the server rejects gives a `Refusal`."""
        try:
            return self._read(await self._stream(route, body))
        except ErrorReply as error:
            if error.status not in (413, 422):
                raise
            return Refusal.of(f"The call was refused: {error.detail}", reason="input_validation")

    def _read(self, result: JSONObject) -> ToolOutput:
        return wire.read_result(result)

    async def _stream(self, route: str, body: JSONObject) -> Any:
        path = self._connection.path(route)
        with _in_session():
            stream = await self._connection.transport.stream(path, body, self._headers, repeatable=False)
        return stream.result


class ExtendedWorld(RemoteWorld):
    """A session on a gymwright server, whose extensions carry outcomes and make every retry safe."""

    calls_terminal = True

    def __init__(self, connection: ServerConnection, request: EpisodeRequest) -> None:
        super().__init__(connection, request)
        assert connection.extension is not None
        self._extension = connection.extension
        self._outcome: Outcome | None = None
        self._created: JSONObject = {}
        self._received = ""
        """The key of the last call whose result came, which the server need keep no longer."""
        self._is_closed_on_server = False

    async def reply(self, text: str) -> ToolOutput:
        return await self._act("/say", {"message": text})

    async def grade(self, message: str, last_call: ToolOutput | None) -> Outcome:
        if self._outcome:
            return self._outcome
        try:
            result = await self._stream("/finish", {} if self._too_large(message) else {"message": message})
        except ErrorReply as error:
            if error.status != 413:
                raise
            result = await self._stream("/finish", {})  # an oversize answer is graded as none
        self._note_ending(result)
        assert self._outcome
        return self._outcome

    async def reference(self) -> AsyncIterator[ToolCall | str]:
        reply = await self._stream("/reference", {})
        while (step := reply["step"]) is not None:
            yield step if isinstance(step, str) else ToolCall.model_validate(step)
            reply = await self._stream("/reference", {})
        if "unsupported" in reply:
            raise Unsupported(reply["unsupported"])

    @property
    def _ping_interval(self) -> float:
        usual = PING_INTERVAL if self._connection.endpoint.deployment else _SLOW_PING_INTERVAL
        return min(usual, self._extension.idle_timeout / 4)

    async def _create(self) -> None:
        """Create the session, and get its prompt and tools in the same request.

        The request also confirms the last replies of earlier sessions. If the server is busy, it is retried
        under a new id, which a load balancer may send to another replica.
        """
        headers = self._secret_headers()
        hosted = self._connection.endpoint.deployment
        self._session_ids.append(
            await self._connection.new_session_id(headers) if hosted else os.urandom(16).hex()
        )
        if self._request.seed is not None:
            headers[wire.SEED_HEADER] = str(self._request.seed)
        if self._request.dense is not None:
            headers[wire.REWARD_HEADER] = "sum" if self._request.dense else "last"
        if self._request.timeout is not None:
            headers[wire.TIMEOUT_HEADER] = f"{min(max(self._request.timeout, 0), 1e8):.3f}"
        headers[wire.EAGER_HEADER] = self._extension.tools_tag
        if ended := self._connection.ended:
            released = [ended.popleft() for _ in range(min(len(ended), _RELEASED_AT_ONCE))]
            headers[wire.RELEASE_HEADER] = " ".join(released)
        headers |= self._idempotent_headers()

        def try_another_replica(may_have_been_created: bool) -> None:
            if not may_have_been_created:
                self._session_ids.pop()
            self._session_ids.append(os.urandom(16).hex())
            headers.update(self._headers)

        self._created = await self._connection.transport.request(
            "POST",
            "/create",
            self._create_body(),
            headers,
            on_busy=None if hosted else try_another_replica,
        )

    async def _opening(self) -> Opening:
        if "messages" not in self._created:
            opening = await super()._opening()
            return replace(opening, tools=[tool for tool in opening.tools if tool != SAY])
        listing = self._created["tools"]
        tools = (
            ListToolsOutput.model_validate(listing, extra="ignore") if listing else self._connection.listing
        )
        return Opening(
            list(map(wire.read_message, self._created["messages"])), tools.tools, tools.terminal_tool
        )

    async def _delete(self, sid: str) -> None:
        """Delete a session, or leave one that the server has closed for a later `/create` to confirm."""
        if (
            self._is_closed_on_server
            and sid == self._session_ids[-1]
            and not self._connection.endpoint.deployment
        ):
            self._connection.ended.append(sid)
            return
        await self._connection.release("/delete", sid)
        if self._connection.endpoint.deployment:
            await self._connection.release("/delete_session", sid)

    async def _act(self, route: str, body: JSONObject) -> ToolOutput:
        if self._too_large(body):
            limit = self._extension.max_body_bytes
            return Refusal.of(
                f"The call is larger than the limit of {limit:,} bytes.", reason="input_validation"
            )
        return await super()._act(route, body)

    def _read(self, result: JSONObject) -> ToolOutput:
        self._note_ending(result)
        return super()._read(result)

    def _note_ending(self, result: JSONObject) -> None:
        """Keep the outcome, if this result ended the episode."""
        if "outcome" in result:
            self._outcome = wire.read_outcome(result["outcome"])
            self._is_closed_on_server = result.get("closed", False)

    async def _stream(self, route: str, body: JSONObject) -> Any:
        headers = self._idempotent_headers() | (
            {wire.RECEIVED_HEADER: self._received} if self._received else {}
        )
        with _in_session():
            stream = await self._connection.transport.stream(
                self._connection.path(route),
                body,
                headers,
                repeatable=True,
                is_timed=self._extension.takes_timeout,
            )
        self._received = headers[wire.IDEMPOTENCY_HEADER]
        return stream.result

    def _idempotent_headers(self) -> dict[str, str]:
        return {**self._headers, wire.IDEMPOTENCY_HEADER: os.urandom(16).hex()}

    def _too_large(self, value: object) -> bool:
        return len(wire.encode(value)) + _RESUME_BYTES > self._extension.max_body_bytes
