"""Evidence of whose fault a failure is, in code that was written for another framework."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, wraps
from typing import Any

INPUT_ERRORS = (
    ValueError,
    TypeError,
    AttributeError,
    LookupError,
    ArithmeticError,
    SyntaxError,
    RecursionError,
)
"""What code raises on input that it did not expect. Any other exception is breakage."""


def is_about(error: BaseException, written: object) -> bool:
    """Return whether an exception says that it could not read or find this value."""
    if isinstance(error, json.JSONDecodeError):
        return bool(error.doc.strip()) and error.doc.strip() in str(written)
    if isinstance(error, KeyError) and error.args == (written,):
        return True
    if not (isinstance(error, ValueError) and isinstance(written, str)):
        return False
    quoted = str(error).partition(": ")[2]  # as in "could not convert string to float: 'four'"
    return len(quoted) > 2 and quoted[0] in "'\"" and quoted[1:-1] in repr(written)


@dataclass
class ModelRequests:
    """The requests that some of the environment's code made of other models, such as a judge."""

    count: int = 0
    failed: dict[str, BaseException] = field(default_factory=dict)
    """The errors of those that have not succeeded since, by their prompt."""


MODEL_REQUESTS: ContextVar[ModelRequests | None] = ContextVar("model_requests", default=None)


@cache
def watch_model_requests() -> None:
    """Record in `MODEL_REQUESTS` what OpenAI's SDK sends, since many rewards give 0 if their judge fails."""
    from openai import AsyncOpenAI, OpenAI

    send: Any = OpenAI.request
    send_async: Any = AsyncOpenAI.request

    @wraps(send)
    def request(client: Any, cast_to: Any, options: Any, *rest: Any, **named: Any) -> Any:
        with _recording(options.json_data):
            return send(client, cast_to, options, *rest, **named)

    @wraps(send_async)
    async def request_async(client: Any, cast_to: Any, options: Any, *rest: Any, **named: Any) -> Any:
        with _recording(options.json_data):
            return await send_async(client, cast_to, options, *rest, **named)

    for kind, method in ((OpenAI, request), (AsyncOpenAI, request_async)):
        kind.request = method  # type: ignore[method-assign,assignment]


@contextmanager
def _recording(body: Any) -> Iterator[None]:
    requests = MODEL_REQUESTS.get() or ModelRequests()
    prompt = repr(body.get("messages") or body.get("input") if isinstance(body, dict) else body)
    requests.count += 1
    try:
        yield
    except BaseException as error:  # a timeout of the caller's arrives as a cancellation
        requests.failed[prompt] = error
        raise
    requests.failed.pop(prompt, None)
