"""The policy: whatever takes the agent's turns. Three that need no model are here too."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from gymwright.core.errors import EnvironmentFailure
from gymwright.core.messages import JSONObject, Message, TextBlock, ToolCallBlock
from gymwright.core.tools import ToolCall
from gymwright.formats.exchange import Reply, Request


class ChatError(EnvironmentFailure):
    """The model could not be asked, even after retries."""


class Declined(ChatError):
    """The service works, and will not take this request: it is too long, filtered, or of a form it lacks."""


class ContextFull(Declined):
    """The conversation no longer fits."""


class Filtered(Declined):
    """A classifier of the service stopped the request or its reply, so the reply is not the model's."""


class Policy(Protocol):
    """A model, or anything else that takes the agent's turns."""

    @property
    def settings(self) -> JSONObject:
        """What is stored with its rollouts: at least `model`, and never a key."""

    async def reply(self, request: Request) -> Reply:
        """Return the next turn. Raises `ChatError` if the model cannot be asked."""


Turn = str | ToolCall | Sequence[ToolCall] | Reply


class Noop:
    """A policy that gives up at once."""

    @property
    def settings(self) -> JSONObject:
        return {"model": "noop"}

    async def reply(self, request: Request) -> Reply:
        return reply_of("", request)


class Reference:
    """A policy that plays the task's reference solution."""

    @property
    def settings(self) -> JSONObject:
        return {"model": "reference"}

    async def reply(self, request: Request) -> Reply:
        assert request.episode
        return reply_of(await request.episode.next_reference_step() or "", request)


class Scripted:
    """A policy for tests. It plays the same turns in every rollout and then stops, or calls a function."""

    def __init__(self, script: Sequence[Turn] | Callable[[Request], Turn | Awaitable[Turn]]) -> None:
        self._script = script

    @property
    def settings(self) -> JSONObject:
        return {"model": "scripted"}

    async def reply(self, request: Request) -> Reply:
        if not callable(self._script):
            return reply_of(self._script[request.turn] if request.turn < len(self._script) else "", request)
        turn = self._script(request)
        return reply_of(await turn if inspect.isawaitable(turn) else turn, request)


def reply_of(turn: Turn, request: Request) -> Reply:
    """Return a text, a call or several calls as the reply to a request."""
    if isinstance(turn, Reply):
        return turn
    if isinstance(turn, str):
        return Reply(Message(role="assistant", blocks=[TextBlock(text=turn)]))
    calls = [
        ToolCallBlock(id=f"call_{request.turn}_{number}", name=call.name, input=call.input)
        for number, call in enumerate([turn] if isinstance(turn, ToolCall) else turn)
    ]
    return Reply(Message(role="assistant", blocks=calls))
