"""Tells the agent's mistakes from breakage. Classic Verifiers catches both, and treats them alike."""

import dis
import json
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

from gymwright.core.errors import EnvironmentFailure, one_line
from gymwright.core.tools import ToolSpec
from gymwright.formats.turns import WrittenCall
from gymwright.interop.worlds import ArgumentCheck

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


def failure(what: str, error: BaseException, remedy: str = "") -> EnvironmentFailure:
    """Return the failure for an exception. Its cause leaves out the text, which may hold the answer."""
    cause = f"{what} raised {type(error).__name__}"
    return EnvironmentFailure(f"{cause}: {one_line(error):.500}{remedy and f' ({remedy})'}", cause)


@dataclass
class ModelRequests:
    """The requests that some of the environment's code made of other models, such as a judge."""

    count: int = 0
    failed: dict[str, BaseException] = field(default_factory=dict)
    """The errors of those that have not succeeded since, by their prompt."""


MODEL_REQUESTS: ContextVar[ModelRequests | None] = ContextVar("model_requests", default=None)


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


@dataclass(frozen=True)
class Turn:
    """One turn of the agent's."""

    text: str = ""
    calls: Sequence[WrittenCall] = ()

    @property
    def is_silent(self) -> bool:
        """Whether it has neither text nor calls."""
        return not (self.text.strip() or self.calls)

    def caused(self, error: BaseException, tools: Sequence[ToolSpec]) -> bool:
        """Return whether an exception is due to this turn: it is empty or malformed, or is quoted."""
        if not isinstance(error, INPUT_ERRORS):
            return False
        if self.is_silent or any(_is_malformed(call, tools, error) for call in self.calls):
            return True
        written = [self.text, *(value for call in self.calls for value in (call.input or {}).values())]
        return any(is_about(error, value) for value in written) or _is_in_evaluated_text(error)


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


def is_feedback(error: BaseException, packages: set[str]) -> bool:
    """Return whether code in one of these packages rejected its input with a `raise` of its own.

    That is how a classic tool tells the model of a mistake, as in `raise ValueError("No such page")`.
    """
    earlier = error.__cause__ or error.__context__
    if not isinstance(error, INPUT_ERRORS) or (earlier and not isinstance(earlier, INPUT_ERRORS)):
        return False
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if not last or last.tb_frame.f_globals.get("__name__", "").partition(".")[0] not in packages:
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _is_malformed(call: WrittenCall, tools: Sequence[ToolSpec], error: BaseException) -> bool:
    tool = next((tool for tool in tools if tool.name == call.name), None)
    if tool is None or (arguments := call.input) is None:
        return True
    if not (isinstance(error, TypeError) and "argument" in str(error)):
        # Verifiers lists even the parameters that have defaults as required.
        tool = tool.model_copy(update={"input_schema": {**tool.object_schema, "required": []}})
    return ArgumentCheck(tool).refusal(arguments) is not None


def _is_in_evaluated_text(error: BaseException) -> bool:
    """Return whether it arose in an expression that was given to `eval`, as by a calculator."""
    if isinstance(error, SyntaxError):
        return error.filename in ("<string>", "<unknown>")
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any((code.co_filename, code.co_name) == ("<string>", "<module>") for code in codes)
