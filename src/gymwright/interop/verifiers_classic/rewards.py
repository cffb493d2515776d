"""Watches the reward functions that a classic rubric calls, since it scores one that raises as 0."""

import inspect
import math
import re
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partialmethod, wraps
from typing import Any

from gymwright.core.outcome import Verdict
from gymwright.grading.blame import INPUT_ERRORS, MODEL_REQUESTS, ModelRequests, is_about
from gymwright.interop.verifiers_classic.failures import failure

_GROUP_CALLER = "_call_group_reward_func"
_CALLERS = ("call_reward_func", "_call_individual_reward_func", _GROUP_CALLER)
"""The methods through which a rubric calls its functions. Releases differ in which they have."""
_GROUP_ARGUMENTS = ("prompts", "completions", "answers", "states", "tasks", "infos")


@dataclass
class RewardCall:
    """One call of a reward function."""

    function: Any
    weight: float
    arguments: dict[str, Any]
    is_group: bool
    score: Any = None
    """A number, or a list of them from a group function. None if it raised."""
    error: BaseException | None = None
    requests: ModelRequests = field(default_factory=ModelRequests)

    @property
    def name(self) -> str:
        """The function's name."""
        return str(getattr(self.function, "__name__", type(self.function).__name__))

    async def run(self) -> None:
        """Call the function, and record its score or its exception."""
        token = MODEL_REQUESTS.set(self.requests)
        grading = IS_GRADING.set(True)
        try:
            result = self.function(**self.arguments)
            result = await result if inspect.isawaitable(result) else result
            self.score = list(map(float, result)) if self.is_group else float(result)
        except (Exception, SystemExit) as error:
            self.error = error
        finally:
            MODEL_REQUESTS.reset(token)
            IS_GRADING.reset(grading)

    async def again(self, **changed: Any) -> "RewardCall":
        """Call the function once more, with those of the changed arguments that it takes."""
        arguments = {name: changed.get(name, value) for name, value in self.arguments.items()}
        await (call := RewardCall(self.function, self.weight, arguments, self.is_group)).run()
        return call


@dataclass
class Scoring:
    """The reward calls of one rollout, or of one group."""

    group_size: int = 1
    earlier: Mapping[int, "Scoring"] = field(default_factory=dict)
    """Each rollout's own scoring, by the `id` of its state, so that no judge is asked twice."""
    calls: list[RewardCall] = field(default_factory=list)

    @property
    def verdicts(self) -> list[Verdict]:
        """A verdict for each function that has a weight."""
        verdicts = {}
        for call in self.calls:
            score = call.score[0] if call.is_group and call.score else call.score
            verdicts[id(call.function)] = Verdict(call.name, score or 0, weight=call.weight)
        return [verdict for verdict in verdicts.values() if verdict.weight]

    async def check(self, control: "Control | None", *, zero_on_error: bool) -> None:
        """Raise `EnvironmentFailure` if a function with a weight broke, other than by the agent's doing."""
        for call in self.calls:
            if not call.weight:
                continue
            for error in call.requests.failed.values():
                raise failure(f"the judge of the reward {call.name}", error)
            if call.error is None:
                continue
            if call.requests.count or not isinstance(call.error, INPUT_ERRORS):
                raise failure(f"the reward {call.name}", call.error)
            if not (zero_on_error or (control and await control.blames_agent(call))):
                remedy = "if that is how it rejects a reply, set zero_on_error=true"
                raise failure(f"the reward {call.name}", call.error, remedy)


@dataclass(frozen=True)
class Control:
    """Finds out whether a reward function raised because of the agent's reply, by giving it others."""

    state: Any
    prompt: str
    replies: Sequence[str]
    """The text of each of the agent's turns."""
    is_silent: bool
    """Whether its last turn was empty. Then a function is sound if it can score any other reply."""

    async def blames_agent(self, call: RewardCall) -> bool:
        """Return whether the function fails on this reply every time, and yet pays for the task's answer."""
        assert call.error
        if type((await call.again()).error) is not type(call.error):
            return False
        if call.is_group:  # which may need two rollouts to compare
            pair = {name: [*call.arguments.get(name, ())] * 2 for name in _GROUP_ARGUMENTS}
            if not (await call.again(**pair)).error:
                return True
        for text in self._right_replies():
            control = await call.again(**self._with_reply(text))
            scores = control.score if call.is_group else [control.score]
            if not control.error and (self.is_silent or any(scores)):
                return True
        return any(is_about(call.error, reply) for reply in self.replies)

    def _right_replies(self) -> list[str]:
        """Return the task's answer in the usual forms, and inside the tags that the prompt names."""
        answer = str(self.state.get("answer") or "0")
        tags = [tag for tag in dict.fromkeys(re.findall(r"<(\w+)>", self.prompt)) if tag != "think"]
        tagged = "\n".join(f"<{tag}>{answer}</{tag}>" for tag in tags or ["answer"])
        forms = [answer, tagged, f"\\boxed{{{answer}}}", f"Answer: {answer}", f"#### {answer}"]
        return [*forms, *(f"<think>\n \n</think>\n{form}" for form in forms)]

    def _with_reply(self, text: str) -> dict[str, Any]:
        """Return the arguments that change if each of the agent's text turns is this one."""
        import verifiers as vf

        reply = getattr(vf, "AssistantMessage", dict)(role="assistant", content=text)
        completion = [
            reply if message["role"] == "assistant" and not message.get("tool_calls") else message
            for message in self.state.get("completion") or ()
        ]
        if not (completion and completion[-1] is reply):
            completion.append(reply)
        state = copy_of(self.state, completion=completion)
        return {"completion": completion, "state": state, "completions": [completion], "states": [state]}


SCORING: ContextVar[Scoring | None] = ContextVar("scoring", default=None)
IS_GRADING: ContextVar[bool] = ContextVar("is_grading", default=False)
"""Whether the running code is a reward function's."""


def copy_of(state: Any, **changed: Any) -> Any:
    """Return a shallow copy of a rollout's state, with some entries changed."""
    return type(state)({**dict(dict.items(state)), **changed})


def weighted_functions(rubric: Any) -> list[tuple[Any, float]]:
    """Return a rubric's own functions with their weights. Release 0.1.8 renamed both lists."""
    names = ("funcs", "weights") if hasattr(rubric, "funcs") else ("reward_funcs", "reward_weights")
    return list(zip(*(getattr(rubric, name, ()) for name in names), strict=False))


def watch_rewards() -> None:
    """Make every rubric in this process record its calls in `SCORING`."""
    from verifiers import Rubric

    for name in _CALLERS:
        if original := getattr(Rubric, name, None):
            setattr(Rubric, name, partialmethod(_call_watched, original, name == _GROUP_CALLER))


async def _call_watched(
    rubric: Any, original: Any, is_group: bool, /, func: Any, *rest: Any, **named: Any
) -> Any:
    """Have the rubric call a stand-in for `func`, so that it still chooses the arguments itself."""
    if (scoring := SCORING.get()) is None:
        return await original(rubric, func, *rest, **named)
    if not is_group and (earlier := scoring.earlier.get(id(rest[0] if rest else named.get("state")))):
        for call in reversed(earlier.calls):
            if call.function == func:
                return call.score or 0.0
    weights = [weight for function, weight in weighted_functions(rubric) if function == func]

    @wraps(func)
    async def watched(**arguments: Any) -> Any:
        scoring.calls.append(call := RewardCall(func, sum(weights) if weights else 1.0, arguments, is_group))
        await call.run()
        if is_group and call.score is not None and not all(map(math.isfinite, call.score)):
            call.score, call.error = None, ArithmeticError("it gave a score that is not a finite number")
        if call.error or not (call.weight or is_group or math.isfinite(call.score)):
            return [0.0] * scoring.group_size if is_group else 0.0
        return call.score

    return await original(rubric, watched, *rest, **named)
