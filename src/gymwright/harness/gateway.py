"""The model, as a command-line agent sees it: OpenAI's and Anthropic's APIs, with every turn recorded."""

import asyncio
import json
import math
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from gymwright.core.messages import Message, user_turn
from gymwright.core.tools import ToolSpec
from gymwright.formats import anthropic_messages, openai_chat, openai_responses
from gymwright.formats.exchange import Event, RawTurn, Reply
from gymwright.formats.exchange import Request as PolicyRequest
from gymwright.harness.conversation import Conversation, prompt_too_long
from gymwright.harness.history import History
from gymwright.harness.presets.support import MODEL
from gymwright.harness.recorder import Recorder
from gymwright.harness.rollout import Stop
from gymwright.harness.task_tools import HasFailed, TaskTools, reports_error
from gymwright.models.policy import ContextFull, Declined, Filtered
from gymwright.ors.server.connections import AcceptedConnections
from gymwright.ors.server.http import HTTPError, Limits, parse_json, read_bytes

MAX_CHARACTERS = 256 * 2**20
"""How much an agent may add to a rollout. A request that is refused uses up no turn."""
MAX_STEPS = 10_000

_LIMITS = Limits(max_body_bytes=32 * 2**20)
_LIMIT_NAMES = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_BAD_REQUEST = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
# Agents compact when they see their own provider's words for this.
_TOO_LONG = "prompt is too long: this model's maximum context length is exceeded", "context_length_exceeded"
_OVER = "This rollout is over."
_CHARACTERS_PER_TOKEN = 4
_COMPARED_CHARACTERS = 400
_CONTROL = PolicyRequest([user_turn("Hello.")], max_tokens=1)


class Api(Protocol):
    """The server's side of a module in `formats`."""

    def split_turns(self, body: Mapping[str, Any]) -> list[RawTurn]: ...
    def read_turn(self, turn: RawTurn) -> Message: ...
    def read_tools(self, declared: Iterable[Mapping[str, Any]]) -> list[ToolSpec]: ...
    def write_reply(self, reply: Reply, asked: Mapping[str, Any]) -> dict[str, Any]: ...
    def write_events(self, reply: Mapping[str, Any], /) -> Iterable[Event]: ...
    def write_error(self, message: str, code: str | None = None) -> dict[str, Any]: ...


APIS: dict[str, Api] = {
    "/v1/chat/completions": openai_chat,
    "/v1/responses": openai_responses,
    "/v1/messages": anthropic_messages,
}


class Gateway:
    """Answers one rollout's agent by asking the policy, so the real key, address and settings stay outside.

    Requests are answered one at a time, which keeps the budgets exact.
    """

    def __init__(
        self, recorder: Recorder, conversation: Conversation, has_failed: HasFailed = reports_error
    ) -> None:
        self.key = secrets.token_hex(16)
        self.over: asyncio.Future[Stop | Exception] = asyncio.get_running_loop().create_future()
        """Set when a budget is spent, a tool ends the episode, or the model fails."""
        self.is_full = False
        """Whether the last request was refused as too long."""
        self._said: list[str] = []
        self._offered: list[list[ToolSpec]] = []
        """Each set of tools with which a request has been answered."""
        self._prompts: list[str] = []
        """The task's instruction for each run of the agent so far."""
        self._opening = _CONTROL
        """The request with which the agent began the first step, before the model could change anything."""
        self._tool_seconds, self._answered_at = 0.0, math.inf
        self._recorder, self._conversation = recorder, conversation
        self._history, self._turn = History(recorder.rollout), asyncio.Lock()
        self.tools = TaskTools(recorder, self._history.calls, has_failed)
        self._declared: list[tuple[Any, list[ToolSpec]]] = []
        self._undelivered: list[tuple[list[int], list[ToolSpec], Reply]] = []
        self._paused_at_delivery = conversation.stopwatch.paused
        recorder.rollout.tools = []  # the model sees the agent's
        routes = [self._route(path, partial(self._complete, api), api) for path, api in APIS.items()]
        routes += [
            self._route("/v1/messages/count_tokens", self._count_tokens, anthropic_messages),
            self._route("/v1/models", self._list_models, openai_chat, "GET"),
            self._route("/mcp", self._use_tools, openai_chat),
        ]
        self.connections = AcceptedConnections(Starlette(routes=routes), _LIMITS)

    @property
    def is_held_up(self) -> bool:
        """Whether the model has had an outage since the agent last got a reply."""
        return self._conversation.stopwatch.paused > self._paused_at_delivery

    @property
    def tool_seconds(self) -> float:
        """The time that this run of the agent has spent between a reply and its next request."""
        return self._tool_seconds + max(time.monotonic() - self._answered_at, 0)

    def begin_run(self, prompt: str) -> None:
        """Forget what the agent's last run said and spent, before it is started for another step."""
        self._prompts.append(prompt)
        self._said, self._tool_seconds, self._answered_at = [], 0.0, math.inf

    def final_message(self, printed: str) -> str:
        """Return the reply with which the agent's output ends, or else the last but for titles and summaries.

        A sub-agent may still have been speaking when its parent answered.
        """
        output = "".join(printed.split())
        endings = ((text, "".join(text.split())[-_COMPARED_CHARACTERS:]) for text in reversed(self._said))
        last = self._said[-1] if self._said else ""
        return next((text for text, end in endings if end and output.endswith(end)), last)

    def _route(
        self, path: str, handle: Callable[[Request, Any], Awaitable[Response]], api: Api, method: str = "POST"
    ) -> Route:
        async def guarded(request: Request) -> Response:
            keys = (
                request.headers.get("authorization", "").removeprefix("Bearer "),
                request.headers.get("x-api-key"),
            )
            if self.key not in keys:
                return _json(api.write_error("Use the key in OPENAI_API_KEY or ANTHROPIC_API_KEY."), 401)
            try:
                return await handle(request, parse_json(await read_bytes(request, _LIMITS) or b"{}"))
            except HTTPError as error:
                return _json(api.write_error(str(error.detail)), 413)
            except (*_BAD_REQUEST, ClientDisconnect) as error:
                why = f"This request cannot be read: {type(error).__name__}: {error!s:.300}"
                return _json(api.write_error(why), 400)

        return Route(path, guarded, methods=[method])

    async def _complete(self, api: Api, request: Request, body: Any) -> Response:
        turns, tools = api.split_turns(body), self._read_tools(api, body.get("tools") or [])
        limit = next(filter(None, map(body.get, _LIMIT_NAMES)), None)
        if not turns or not (limit is None or (isinstance(limit, int) and limit > 0)):
            raise ValueError("it needs a message, and any limit on its tokens must be a positive number")
        async with self._turn:
            if await request.is_disconnected():
                raise ClientDisconnect
            if self.over.done():
                return _json(api.write_error(_OVER), 403)
            places = self._history.places_of(turns, api.read_turn)  # first, for the results that it brings
            if spent := self._spent_budget:
                self._end(spent)
                return _json(api.write_error(_OVER), 403)
            self._tool_seconds, self._answered_at = self.tool_seconds, math.inf
            try:
                reply = self._take_undelivered(places, tools) or await self._ask(places, tools, limit)
            except Exception as error:
                return await self._refuse(api, body, error, places, tools)
            finally:
                self._answered_at = time.monotonic()
            if await request.is_disconnected():  # by a timeout of its own, so it will ask again
                self._undelivered.append((places, tools, reply))
            else:
                self._paused_at_delivery = self._conversation.stopwatch.paused
        answer = api.write_reply(reply, body)
        return _stream(api.write_events(answer)) if body.get("stream") else _json(answer)

    @property
    def _spent_budget(self) -> Stop | None:
        if self._history.characters > MAX_CHARACTERS:
            return "context"
        return self._conversation.spent_budget

    def _read_tools(self, api: Api, declared: Any) -> list[ToolSpec]:
        """Read a request's tools, or return the same list as for a recent request that had the same."""
        known = next((tools for earlier, tools in self._declared if earlier == declared), None)
        if known is None:
            self._declared = [(declared, known := api.read_tools(declared)), *self._declared[:7]]
        return known

    def _take_undelivered(self, places: list[int], tools: list[ToolSpec]) -> Reply | None:
        for number, earlier in enumerate(self._undelivered):
            if earlier[:2] == (places, tools):
                return self._undelivered.pop(number)[2]
        return None

    async def _ask(self, places: list[int], tools: list[ToolSpec], max_tokens: int | None) -> Reply:
        self._conversation.switch_to(places, tools)
        reply = await self._conversation.ask(tools, max_tokens)
        self._history.add_reply(self._conversation.context, tools)
        if not self._offered or (tools and not any(self._offered)):
            self._said.clear()
            self._opening = PolicyRequest(list(map(self._recorder.rollout.message_at, places)), tools)
        if tools or not any(self._offered):
            self._said.append(reply.message.text)
        if tools not in self._offered:
            self._offered.append(tools)
        self.is_full = False
        return reply

    async def _is_failure(self, error: Exception, places: list[int], tools: list[ToolSpec]) -> bool:
        """Return whether a refusal makes the rollout invalid, rather than being the agent's to deal with.

        The model's commands have the key, so they could send a bad request to escape a low reward. That
        cannot be before the model has acted, though a request for a title may have been answered by then.
        """
        has_acted = any(self._offered) or self._history.has_reply_returned
        if not self._conversation.turns or (tools and not has_acted):
            return True
        if isinstance(error, ContextFull):
            return not self._said and not await self._instruction_fits()
        is_next_turn = tools in self._offered and self._history.has_reply(places)
        if is_next_turn or isinstance(error, Filtered) or not isinstance(error, Declined):
            return True
        try:
            await self._conversation.policy.reply(_CONTROL)
        except Exception:
            return True
        return False

    async def _instruction_fits(self) -> bool:
        """Return whether a later step's instruction fits in the request with which the first step began.

        If it does, the model has filled the context itself, as with a long AGENTS.md.
        """
        first, now = self._prompts[0].strip(), self._prompts[-1]
        messages = [
            user_turn(each.text.replace(first, "")) if each.role == "user" and first in each.text else each
            for each in self._opening.messages
        ]
        messages = [*(each for each in messages if each.text.strip()), user_turn(now)]
        try:
            await self._conversation.policy.reply(PolicyRequest(messages, self._opening.tools, max_tokens=1))
        except Exception:
            return False
        return True

    async def _refuse(
        self, api: Api, body: Any, error: Exception, places: list[int], tools: list[ToolSpec]
    ) -> Response:
        """Answer a request that the policy did not."""
        if await self._is_failure(error, places, tools):
            self._end(prompt_too_long(error) if isinstance(error, ContextFull) else error)
            return _json(api.write_error(_OVER), 403)
        self.is_full = isinstance(error, ContextFull)
        if not self.is_full:
            return _json(api.write_error("The model refuses this request."), 400)
        if api is openai_responses and body.get("stream"):
            return _stream(api.write_events(openai_responses.write_failure(*_TOO_LONG)))
        return _json(api.write_error(*_TOO_LONG), 400)

    async def _count_tokens(self, request: Request, body: Any) -> Response:
        """Estimate a request's size. Claude Code would otherwise sample a reply, only to read its usage."""
        return _json({"input_tokens": len(json.dumps(body, ensure_ascii=False)) // _CHARACTERS_PER_TOKEN})

    async def _list_models(self, request: Request, body: Any) -> Response:
        model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "gymwright"}
        return _json({"object": "list", "data": [model]})

    async def _use_tools(self, request: Request, body: Any) -> Response:
        if "id" not in body or "method" not in body:  # a notification, or a reply
            return Response(status_code=202)
        if len(self._recorder.rollout.steps) >= MAX_STEPS:
            self._end("turns")
        if self.over.done():
            return _json(openai_chat.write_error(_OVER), 403)
        # A call that ends the episode kills the agent, and so this request, but must still be recorded.
        answer = await asyncio.shield(self.tools.answer(body))
        if self._recorder.episode.outcome:
            self._end("environment")
        return _json(answer)

    def _end(self, why: Stop | Exception) -> None:
        if not self.over.done():
            self.over.set_result(why)


def _json(body: Mapping[str, Any], status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


def _stream(events: Iterable[Event]) -> Response:
    """Return a reply as server-sent events. They go out together, since a policy gives whole replies."""
    lines: Sequence[str] = [
        f"event: {name}\n" * bool(name) + f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"
        for name, data in events
    ]
    return Response("".join(lines), media_type="text/event-stream")
