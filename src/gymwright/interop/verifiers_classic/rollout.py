"""Runs one rollout in a classic environment's own loop, which pauses whenever it asks the model.

Everything here runs on the main thread's event loop.
"""

import asyncio
import copy
import inspect
import json
import time
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from gymwright.core.errors import EnvironmentFailure, ToolError
from gymwright.core.outcome import Graded
from gymwright.core.tools import ToolSpec
from gymwright.formats.openai_chat import read_tools
from gymwright.grading.blame import MODEL_REQUESTS, ModelRequests
from gymwright.interop.verifiers_classic.failures import Turn, failure, is_feedback
from gymwright.interop.verifiers_classic.rewards import IS_GRADING, SCORING, Control, Scoring, copy_of

MODEL = "gymwright"
CLEANUP_SECONDS = 30.0
"""How long an abandoned rollout may take to run its environment's cleanup."""

_CONTEXT_FULL = """{"error":{"message":"This model's maximum context length is reached."}}"""
_ROLLOUT: ContextVar["Rollout | None"] = ContextVar("rollout", default=None)


@dataclass(frozen=True)
class Options:
    """What the rollouts of one environment share."""

    release: tuple[int, ...]
    package: str
    """The top-level module that holds `load_environment`."""
    converses: bool
    show_errors: bool
    zero_on_error: bool


class Abandoned(Exception):
    """Raised into the environment's loop as a model's error, so that it stops and cleans up."""


class Rollout:
    """One rollout of one row. Call `start`, then `take` until it returns None, and then `grade`."""

    def __init__(self, environment: Any, row: dict[str, Any], options: Options) -> None:
        self._environment, self._row, self._options = environment, row, options
        self.tools: list[ToolSpec] = []
        self.turns: list[Turn] = []
        self.errors_shown: list[Any] = []
        """The tools' errors in the latest turn, as the environment words them for the model."""
        self.state: Any = None
        self.reward = 0.0
        self.scoring = Scoring()
        self._prompt = ""
        self._shown: list[dict[str, Any]] = []
        """The conversation as of the latest request."""
        self._requests = ModelRequests()
        self._failure: EnvironmentFailure | None = None
        self._is_abandoned = self._is_forfeited = False
        self._task: asyncio.Task[None] | None = None
        self._asked: asyncio.Future[list[dict[str, Any]]] | None = None
        self._reply: asyncio.Future[Turn] | None = None

    async def start(self) -> list[dict[str, Any]]:
        """Run the loop until it first asks the model, and return that prompt as chat turns."""
        self._asked = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._run())
        if (prompt := await self._next_messages()) is None:
            raise EnvironmentFailure("the environment ended before it asked the model")
        self._prompt = "\n".join(str(message.get("content")) for message in prompt)
        return prompt

    async def take(self, turn: Turn) -> list[dict[str, Any]] | None:
        """Give the loop a turn, and return the environment's answer, or None if the rollout has ended."""
        assert self._reply
        self._asked = asyncio.get_running_loop().create_future()
        if turn.is_silent and self._options.converses and self._options.release == (0, 1, 10):
            turn = Turn(" ")  # it has no other way to accept an empty reply; see `_run_with_state`
        if not self._reply.done():  # or the environment's own time limit has passed
            self.turns.append(turn)
            self.errors_shown.clear()
            self._reply.set_result(turn)
        return await self._next_messages()

    async def grade(self) -> Graded:
        """Return what the rubric gave. Raises `ToolError` if the agent's turn crashed the loop."""
        if self._is_forfeited:
            raise ToolError("The environment could not read this turn.")
        is_silent = bool(self.turns) and self.turns[-1].is_silent
        control = Control(self.state, self._prompt, [turn.text for turn in self.turns], is_silent)
        await self.scoring.check(control, zero_on_error=self._options.zero_on_error)
        return Graded(self.reward, self.scoring.verdicts)

    async def cut_off(self) -> None:
        """End a rollout that the environment would never end, as its loop does when the context is full."""
        from openai import BadRequestError

        assert self._reply
        error: Any = BadRequestError.__new__(
            BadRequestError, _CONTEXT_FULL
        )  # `__init__` wants an HTTP response
        error.response = SimpleNamespace(text=_CONTEXT_FULL)
        self._asked = asyncio.get_running_loop().create_future()
        if not self._reply.done():
            self._reply.set_exception(error)
        self._is_forfeited |= await self._next_messages() is not None

    async def close(self) -> None:
        """Stop the loop if it is still running, and let it clean up."""
        self._is_abandoned = True
        if self._task and not self._task.done():
            if self._reply and not self._reply.done():
                self._reply.set_exception(Abandoned("the episode was closed"))
                await asyncio.wait([self._task], timeout=CLEANUP_SECONDS)
            self._task.cancel()

    async def score_with(self, group: Sequence["Rollout"]) -> list[float]:
        """Score graded rollouts of this row together, and return how much each one's reward changes."""
        states = [copy_of(each.state, reward=None, metrics=None) for each in group]
        earlier = {id(state): each.scoring for state, each in zip(states, group, strict=True)}
        SCORING.set(scoring := Scoring(len(group), earlier))
        await _score_group(self._environment.rubric, states)
        await scoring.check(None, zero_on_error=self._options.zero_on_error)
        return [float(state["reward"]) - each.reward for state, each in zip(states, group, strict=True)]

    def note_tool_error(self, error: Exception, text: Any) -> None:
        """Fail the rollout unless the model may be shown this text of a tool's exception."""
        if self._may_be_shown(error):
            self.errors_shown.append(text)
        else:
            self._fail(failure("a tool", error, "to show the model such errors, set show_errors=true"))

    async def _next_messages(self) -> list[dict[str, Any]] | None:
        assert self._task and self._asked
        events: list[asyncio.Future[Any]] = [self._task, self._asked]
        await asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED)
        if self._failure:
            raise self._failure
        for error in self._requests.failed.values():
            if getattr(error, "status_code", None) != 400:  # which the agent's arguments may have caused
                raise failure("a model that the environment asked", error)
        if self._task.done():
            self._task.result()
            return None
        return self._asked.result()

    async def _run(self) -> None:
        _ROLLOUT.set(self)
        SCORING.set(self.scoring)
        MODEL_REQUESTS.set(self._requests)
        try:
            await (self._run_with_state() if self._options.release >= (0, 1, 8) else self._run_as_batch())
        except (Exception, SystemExit) as error:
            # Before 0.1.5, a full context is an error like any other.
            if self._is_agents(error) or error.args == (_CONTEXT_FULL,):
                self._is_forfeited = True
            else:
                self._fail(failure("the environment", error))

    async def _run_with_state(self) -> None:
        """Play and score the row as `run_group` does, in releases whose rollouts are `State` objects."""
        import verifiers as vf

        environment, row = self._environment, self._row
        while hasattr(environment, "_route_child_input"):  # an `EnvGroup` hands its rows on in this way
            name, row, _ = environment._route_child_input(row)
            environment = self._environment = environment.get_env_for_name(name)
        client = self._client()
        if self._options.release >= (0, 1, 11):
            client = vf.OpenAIChatCompletionsClient(client)
            if self._options.converses:  # to end at an empty reply would let the agent skip a loss
                _accept_empty_replies(client)
        sampling = copy.deepcopy(environment.sampling_args)
        self.state = state = await environment.rollout(row, client, MODEL, sampling)
        try:
            if (error := state.get("error")) and not self._is_agents(error):
                self._fail(failure("the environment", getattr(error, "__cause__", None) or error))
            if not (self._failure or self._is_abandoned):
                await _score_group(environment.rubric, [state])
                self.reward = float(state["reward"])
        finally:
            if hasattr(environment.rubric, "cleanup"):
                await environment.rubric.cleanup(state)

    async def _run_as_batch(self) -> None:
        """Play and score the row as a batch of one, in earlier releases."""
        row = dict(self._row)
        if isinstance(row.get("info"), str):
            row["info"] = json.loads(row["info"])
        columns = {name: [value] for name, value in row.items()}
        results = await self._environment.a_generate(columns, client=self._client(), model=MODEL)
        self.reward = float(results.reward[0])
        self.state = copy_of(results.state[0], completion=results.completion[0], answer=results.answer[0])

    def _client(self) -> Any:
        """Return what stands for an `AsyncOpenAI`."""
        chat = SimpleNamespace(completions=SimpleNamespace(create=self._complete))
        return SimpleNamespace(chat=chat, post=self._post, base_url="", api_key="")

    async def _post(self, path: str, *, body: dict[str, Any], **_: Any) -> Any:
        """Answer as `_complete` does, in the raw form that 0.2 and later ask for."""
        return SimpleNamespace(content=(await self._complete(**body)).model_dump_json().encode())

    async def _complete(self, *, messages: Sequence[Any], tools: Any = None, **_: Any) -> Any:
        """Pass a request's new messages on to the agent, and return its turn as a chat completion."""
        assert self._asked
        conversation = [_as_dict(message) for message in messages]
        if problem := self._problem_with(conversation):
            self._fail(EnvironmentFailure(f"the environment {problem}, which cannot be played here"))
        if self._failure or self._is_abandoned:
            raise Abandoned("the episode is over")
        if not self.turns:
            self.tools = read_tools(map(_as_dict, tools or ()))
        self._asked.set_result(conversation[len(self._shown) + 1 :] if self.turns else conversation)
        self._shown, self._reply = conversation, asyncio.get_running_loop().create_future()
        return _completion(await self._reply, len(self.turns))

    def _problem_with(self, conversation: list[dict[str, Any]]) -> str | None:
        """Return why a request is not the next turn of the agent's one conversation, or None if it is."""
        if IS_GRADING.get():
            return "uses the agent's own model as a judge"
        if self._asked and self._asked.done():
            return "asks the model several things at once"
        if not self.turns:
            return None
        count = len(self._shown)
        before, now = (
            [(m["role"], m.get("content") or "") for m in each] for each in (self._shown, conversation)
        )
        if now[:count] != before or [role for role, _ in now[count : count + 1]] != ["assistant"]:
            return "rewrites the conversation or starts another"
        return None

    def _is_agents(self, error: Any) -> bool:
        """Return whether an exception, or the one that Verifiers wrapped in it, is the agent's doing."""
        kinds = {kind.__name__ for kind in type(error).__mro__ if kind.__module__.startswith("verifiers")}
        if not self.turns:
            return False
        if "EmptyModelResponseError" in kinds:
            return self.turns[-1].is_silent
        if "ToolError" in kinds:
            return error.__cause__ is None or self._may_be_shown(error.__cause__)
        return self.turns[-1].caused(error, self.tools)

    def _may_be_shown(self, error: BaseException) -> bool:
        options = self._options
        return options.show_errors or self._is_agents(error) or is_feedback(error, {options.package})

    def _fail(self, failed: EnvironmentFailure) -> None:
        self._failure = self._failure or failed


def watch_tool_errors(environment: Any) -> None:
    """Make a tool's crash fail its rollout. A `ToolEnv` would show the model its text, and go on."""
    if not (format_error := getattr(environment, "error_formatter", None)):
        return

    def watched(error: Exception) -> Any:
        text = format_error(error)
        if rollout := _ROLLOUT.get():
            rollout.note_tool_error(error, text)
        return text

    environment.error_formatter = watched


def call_id(turn: int, place: int) -> str:
    """Return the id of a call, from the number of its turn, counted from 1, and its place in that turn."""
    return f"call_{turn}_{place}"


def _accept_empty_replies(client: Any) -> None:
    """Make one of Verifiers' clients pass an empty reply on as a turn, and not raise."""
    convert = client.from_native_response

    async def check(_: Any) -> None:
        pass

    async def read(native: Any) -> Any:
        response = await convert(native)
        response.message.content = native.choices[0].message.content  # 0.2 and later would make it None
        return response

    client.raise_from_native_response, client.from_native_response = check, read


async def _score_group(rubric: Any, states: list[Any]) -> None:
    takes_limit = "score_sem" in inspect.signature(rubric.score_group).parameters
    await rubric.score_group(states, **{"score_sem": asyncio.Semaphore(len(states))} if takes_limit else {})


def _as_dict(value: Any) -> dict[str, Any]:
    """Return a copy of a message or a tool as plain data, since the loop may go on to change it."""
    plain: dict[str, Any] = json.loads(json.dumps(value, default=lambda each: each.model_dump()))
    return plain


def _completion(turn: Turn, number: int) -> Any:
    from openai.types.chat import ChatCompletion

    calls = [
        {"id": call_id(number, place), "type": "function", "function": call.model_dump()}
        for place, call in enumerate(turn.calls)
    ]
    message = {
        "role": "assistant",
        "content": turn.text or (None if calls else ""),
        "tool_calls": calls or None,
    }
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
    heading = {"id": f"turn_{number}", "object": "chat.completion", "created": int(time.time())}
    return ChatCompletion.model_validate({**heading, "model": MODEL, "choices": [choice]})
