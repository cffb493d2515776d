"""A conformance check for a trainer's adapter: its update must get what was sampled and earned."""

import itertools
import math
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from gymwright.authoring.environment import Environment
from gymwright.authoring.tools import tool
from gymwright.core.messages import JSONObject
from gymwright.harness import Segment
from gymwright.harness.conversation import ASK_FOR_SUMMARY
from gymwright.models import Tokens
from gymwright.models.templated import Sample, turn_ends
from gymwright.sandbox import start_sandbox
from gymwright.trainers import TrainingSetup

GROUP_SIZE = 4
CONTEXT_TOKENS = 16_384
"""The trainer must take sequences of this length, and let a rollout sample 2,048 tokens."""

_GROUPS = (
    ("pass", "pass", "pass", "crash"),
    ("compact", "fail", "crash", "pass"),
    ("crash", "pass", "outage", "crash"),
    ("compact", "fail", "fail", "outage"),
)
_COMMANDS = {
    "pass": ["ls", "touch made"],
    "fail": ["ls"],
    "compact": ["seq 10000 10999", "ls", "touch made"],
    "crash": ["touch made", "crash"],
    "outage": ["touch made"],
}
_REWARDS = {"pass": 1, "compact": 1, "fail": 0}
_COMPACT_AT = 3000


class TrainingRow(NamedTuple):
    """One sequence as it enters a trainer's update. `mask` and `logprobs` are as long as `ids`."""

    ids: Sequence[int]
    mask: Sequence[int]
    logprobs: Sequence[float]
    advantage: float


class Conformance(Environment):
    """Pays for a file that is made in a sandbox. The command `crash` breaks it."""

    @classmethod
    def list_splits(cls) -> list[str]:
        return ["train"]

    @classmethod
    def list_tasks(cls, split: str) -> list[JSONObject]:
        return [{"number": number} for number in range(len(_GROUPS))]

    async def setup(self) -> None:
        self.sandbox = await start_sandbox()

    def get_prompt(self) -> str:
        return f"Make the file `made`. This is task {self.task_spec['number']}."

    @tool
    async def run(self, command: str) -> str:
        """Run a command."""
        if command.startswith("crash"):
            raise OSError("a planted failure")
        return (await self.sandbox.run(command)).text

    async def grade(self, message: str) -> float:
        return (await self.sandbox.run("test -e made")).ok


async def check_trainer(
    adapter: Callable[[TrainingSetup, Sample], Awaitable[Iterable[TrainingRow]]], tokenizer: Any
) -> None:
    """Play scripted groups through an adapter, and raise `AssertionError` if its rows are not the right ones.

    The groups have crashes, a sampler that fails, a lone survivor, and rollouts of several segments.

    Args:
        adapter: Plays each of the setup's tasks once, in groups of `GROUP_SIZE` and with this sampler for a
            model, and returns what the trainer would train on. Advantages may be scaled within each group.
        tokenizer: The one that the adapter uses. Its chat template must be able to call tools.
    """
    harness = {"context_tokens": _COMPACT_AT}
    setup = TrainingSetup(
        targets=[f"{__file__}:Conformance"], harness=harness, eval_tasks=0, keep_flawed=True
    )
    model = _ScriptedModel(tokenizer)
    rows = list(await adapter(setup, model.sample))
    assert len(model.turns) == len(_GROUPS) * GROUP_SIZE, f"{len(model.turns)} rollouts were played"
    found: dict[tuple[int, int], list[tuple[Tokens, float]]] = {}
    for row in rows:
        segment = Segment(ids=list(row.ids), mask=list(map(int, row.mask)))
        for start, end in segment.turns:
            logprobs = [round(value, 4) for value in row.logprobs[start:end]]
            turn = Tokens(segment.ids[:start], segment.ids[start:end], logprobs)
            rollout = next((name for name, turns in model.turns.items() if turn in turns), None)
            assert rollout, (
                "a trained turn was not sampled with these ids and log-probabilities, in this context"
            )
            found.setdefault(rollout, []).append((turn, row.advantage))
    for number, plans in enumerate(_GROUPS):
        _check_group(number, plans, model, found)


def _check_group(
    number: int,
    plans: Sequence[str],
    model: "_ScriptedModel",
    found: dict[tuple[int, int], list[tuple[Tokens, float]]],
) -> None:
    rewards = {place: _REWARDS[plan] for place, plan in enumerate(plans) if plan in _REWARDS}
    expected = {
        place: reward - fmean(rewards.values()) for place, reward in rewards.items() if len(rewards) > 1
    }
    scales = []
    for place, plan in enumerate(plans):
        trained, what = found.get((number, place), []), f"the rollout {plan!r} of the group {plans}"
        if place not in expected:
            assert not trained, f"{what} must be left out, and is trained on"
            continue
        assert sorted(turn for turn, _ in trained) == sorted(model.turns[number, place]), (
            f"{what} does not have each of its turns trained on once"
        )
        for _, advantage in trained:
            is_right = advantage * expected[place] > 0 if expected[place] else abs(advantage) < 1e-3
            assert is_right, f"{what} has the advantage {advantage:g}, and should have {expected[place]:g}"
            scales += [advantage / expected[place]] if expected[place] else []
    assert all(math.isclose(scale, scales[0], rel_tol=1e-3) for scale in scales), (
        f"the baseline of the group {plans} is not the mean of its valid rollouts, each counted once"
    )


class _ScriptedModel:
    """Gives each rollout of a task its own plan. Every turn names its rollout, for the next to find."""

    def __init__(self, tokenizer: Any) -> None:
        self.turns: dict[tuple[int, int], list[Tokens]] = {}
        self._tokenizer, self._ends, self._serial = tokenizer, turn_ends(tokenizer), itertools.count(1)
        self._done: dict[tuple[int, int], int] = {}

    async def sample(self, prompt: Sequence[int], max_tokens: int) -> Tokens:
        text = self._tokenizer.decode(prompt)
        number, places = int(re.findall(r"This is task (\d)", text)[0]), re.findall(r"rollout (\d)", text)
        place = int(places[0]) if places else sum(task == number for task, _ in self.turns)
        turns, plan = self.turns.setdefault((number, place), []), _GROUPS[number][place]
        commands = _COMMANDS[plan][self._done.setdefault((number, place), 0) :]
        if plan == "outage" and not commands:
            raise ConnectionError("a planted failure")
        turn: dict[str, Any] = {"role": "assistant", "content": f"That was rollout {place}."}
        if commands and ASK_FOR_SUMMARY not in text:
            self._done[number, place] += 1
            function = {"name": "run", "arguments": {"command": f"{commands[0]} # rollout {place}"}}
            turn |= {"content": "", "tool_calls": [{"type": "function", "function": function}]}
        ids = self._spelt(turn)
        turns.append(Tokens(list(prompt), ids, [-next(self._serial) / 16] * len(ids)))
        return turns[-1]

    def _spelt(self, turn: dict[str, Any]) -> list[int]:
        """Return a turn's ids as the chat template would have the model write it."""
        render, asked = self._tokenizer.apply_chat_template, [{"role": "user", "content": "x"}]
        opening = render(asked, tokenize=False, add_generation_prompt=True)
        text = render([*asked, turn], tokenize=False).removeprefix(opening)
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False)
        return ids[: next(n for n, token in enumerate(ids, 1) if token in self._ends)]
