"""Reading requests within limits, and writing replies."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import Response

from gymwright.core.tools import nests_deeper
from gymwright.ors import wire
from gymwright.ors.server.limits import Limits

B = TypeVar("B", bound=wire.Body)


class Rejected(Exception):
    """Ends a request with an HTTP error."""

    def __init__(
        self, status: int, detail: object, headers: Mapping[str, str] | None = None, **extra: object
    ) -> None:
        self.response = reply({"detail": detail, **extra}, status, headers)


def reply(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(wire.encode(value), status, headers, media_type="application/json")


async def read_body(request: Request, shape: type[B], limits: Limits) -> B:
    raw = await _read_bytes(request, limits.max_body_bytes)
    try:
        value = json.loads(raw or b"{}")
        too_deep = raw.count(b"{") + raw.count(b"[") > limits.max_depth and nests_deeper(
            value, limits.max_depth
        )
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
    size, pieces = int(request.headers.get("content-length", 0)), []
    if size <= limit:
        size = 0
        async for piece in request.stream():
            size += len(piece)
            if size > limit:
                break
            pieces.append(piece)
    if size > limit:
        raise Rejected(413, f"the body is larger than this server's limit of {limit:,} bytes")
    return b"".join(pieces)


def _unprocessable(problems: list[Any]) -> Rejected:
    # The input is not echoed: it may be huge, or hold secrets.
    return Rejected(
        422,
        [{"type": p["type"], "loc": ["body", *p["loc"]], "msg": p["msg"], "input": None} for p in problems],
    )
