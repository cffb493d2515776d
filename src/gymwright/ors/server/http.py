"""Reading requests within limits, and writing replies."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gymwright.core.tools import nests_deeper
from gymwright.ors import wire
from gymwright.ors.server.limits import Limits

B = TypeVar("B", bound=wire.Body)

JSON_HEADERS = ((b"content-type", b"application/json"),)


class Rejected(Exception):
    """Ends a request with an HTTP error."""

    def __init__(
        self, status: int, detail: object, headers: Mapping[str, str] | None = None, **extra: object
    ) -> None:
        self.detail = detail
        self.response = reply({"detail": detail, **extra}, status, headers)


class Prepared(Response):
    """A reply whose headers are already bytes."""

    def __init__(self, body: bytes, headers: Sequence[tuple[bytes, bytes]], status: int = 200) -> None:
        self.body, self.status_code, self.background = body, status, None
        self.raw_headers = [*headers, (b"content-length", b"%d" % len(body))]


class _Lingering(Response):
    """Answers at once, then discards the upload for a while: a client cut off mid-send reads no answer."""

    def __init__(self, answer: Response, *, unread: bool) -> None:
        self._answer, self._unread, self.status_code = answer, unread, answer.status_code

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._answer
        await send(
            {"type": "http.response.start", "status": answer.status_code, "headers": answer.raw_headers}
        )
        await send({"type": "http.response.body", "body": answer.body, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(5):
                while self._unread:
                    self._unread = (await receive()).get("more_body", False)
        await send({"type": "http.response.body"})


def reply(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    more = [(name.lower().encode(), text.encode()) for name, text in headers.items()] if headers else ()
    return Prepared(wire.encode(value), [*JSON_HEADERS, *more], status)


async def read_body(request: Request, shape: type[B], limits: Limits) -> B:
    raw = await _read_bytes(request, limits.max_body_bytes)
    try:
        value = json.loads(raw or b"{}")
        containers = raw.count(b"{") + raw.count(b"[")  # far cheaper than a walk, and mostly enough
        too_deep = containers > limits.max_depth and nests_deeper(value, limits.max_depth)
    except RecursionError:
        too_deep = True
    except ValueError as error:
        raise _unprocessable([{"type": "json_invalid", "loc": (), "msg": f"not JSON: {error}"}]) from None
    if too_deep:
        message = f"the body nests more than {limits.max_depth} levels deep"
        raise _unprocessable([{"type": "too_deep", "loc": (), "msg": message}])
    try:
        return shape.model_validate(value)
    except ValidationError as error:
        raise _unprocessable(error.errors()[:20]) from None


async def _read_bytes(request: Request, limit: int) -> bytes:
    # Not `int`, which refuses thousands of leading zeros.
    declared = float(request.headers.get("content-length", 0))
    size, pieces, more = 0, [], True
    while more and max(declared, size) <= limit:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        pieces.append(message.get("body", b""))
        size, more = size + len(pieces[-1]), message.get("more_body", False)
    if max(declared, size) > limit:
        rejected = Rejected(413, f"the body is larger than this server's limit of {limit:,} bytes")
        rejected.response = _Lingering(rejected.response, unread=more)
        raise rejected
    return b"".join(pieces)


def _unprocessable(problems: list[Any]) -> Rejected:
    # The input is not echoed: it may be huge, or hold secrets.
    return Rejected(
        422,
        [{"type": p["type"], "loc": ["body", *p["loc"]], "msg": p["msg"], "input": None} for p in problems],
    )
