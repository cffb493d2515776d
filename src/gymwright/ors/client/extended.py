"""A session on a gymwright server, whose extensions carry outcomes and make every retry safe."""

import uuid
from collections.abc import AsyncIterator
from typing import Any

from gymwright.core.blocks import JSONObject
from gymwright.core.errors import Unsupported
from gymwright.core.outcome import Outcome
from gymwright.core.tools import Refusal, ToolCall, ToolOutput
from gymwright.core.world import EpisodeRequest
from gymwright.ors import wire
from gymwright.ors.client.link import Link
from gymwright.ors.client.transport import ErrorReply
from gymwright.ors.client.world import PING_INTERVAL, RemoteWorld

_RESUME_BYTES = 64  # room for the task id that a resumed request adds


class ExtendedWorld(RemoteWorld):
    calls_terminal = True

    def __init__(self, link: Link, request: EpisodeRequest) -> None:
        super().__init__(link, request)
        assert link.extension is not None
        self._extension = link.extension
        self._outcome: Outcome | None = None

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
        return wire.read_outcome(result["outcome"])

    async def reference(self) -> AsyncIterator[ToolCall | str]:
        while (step := (reply := await self._stream("/reference", {}))["step"]) is not None:
            yield step if isinstance(step, str) else ToolCall.model_validate(step)
        if "unsupported" in reply:
            raise Unsupported(reply["unsupported"])

    @property
    def _ping_interval(self) -> float:
        return min(PING_INTERVAL, self._extension.idle_timeout / 4)

    async def _create(self) -> None:
        headers = self._secret_headers()
        hosted = self._link.endpoint.deployment
        self._session_ids.append(await self._link.new_session_id(headers) if hosted else str(uuid.uuid4()))
        if self._request.seed is not None:
            headers[wire.SEED_HEADER] = str(self._request.seed)
        if self._request.dense is not None:
            headers[wire.REWARD_HEADER] = "sum" if self._request.dense else "last"
        await self._link.transport.request("POST", "/create", self._create_body(), self._once() | headers)

    async def _delete(self, sid: str) -> None:
        await self._link.release("/delete", sid)
        if self._link.endpoint.deployment:
            await self._link.release("/delete_session", sid)

    async def _act(self, route: str, body: JSONObject) -> ToolOutput:
        if self._too_large(body):
            limit = self._extension.max_body_bytes
            return Refusal.of(
                f"The call is larger than the limit of {limit:,} bytes.", reason="input_validation"
            )
        return await super()._act(route, body)

    def _read(self, result: JSONObject) -> ToolOutput:
        if "outcome" in result:
            self._outcome = wire.read_outcome(result["outcome"])
        return super()._read(result)

    async def _stream(self, route: str, body: JSONObject) -> Any:
        path = self._link.path(route)
        return (await self._link.transport.stream(path, body, self._once(), repeatable=True)).result

    def _once(self) -> dict[str, str]:
        return {**self._headers, wire.IDEMPOTENCY_HEADER: uuid.uuid4().hex}

    def _too_large(self, value: object) -> bool:
        return len(wire.encode(value)) + _RESUME_BYTES > self._extension.max_body_bytes
