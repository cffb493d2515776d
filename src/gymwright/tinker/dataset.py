"""tinker-cookbook's dataset builder and rollout loop, on a `Collector`."""

import atexit
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gymwright.core.errors import GymwrightError, needs_extra
from gymwright.core.outcome import Invalid
from gymwright.harness import Rollout
from gymwright.models import Tokens
from gymwright.models.templated import template_text
from gymwright.rollouts import RolloutGroup
from gymwright.trainers import Collector, Task, TrainingSetup
from gymwright.utils.concurrency import run_in_thread

with needs_extra("tinker"):
    import chz
    from tinker import ModelInput
    from tinker_cookbook.exceptions import AllTrajectoriesFailedError
    from tinker_cookbook.rl import types
    from tinker_cookbook.tokenizer_utils import get_tokenizer


@chz.chz
class DatasetBuilder(types.RLDatasetBuilder):  # type: ignore[misc]
    """The `dataset_builder` of the cookbook's `rl.train.Config`. Its data set is one epoch of the tasks."""

    model_name: str
    setup: Callable[[], TrainingSetup]
    """Returns what to play. It is a function, as the cookbook logs its config and a setup has keys."""
    groups_per_batch: int = 8
    group_size: int = 8
    max_tokens: int = 4096
    """The most tokens to sample in a rollout. The config's own `max_tokens` limits one reply."""
    context_tokens: int = 32_768
    chat_template: str | None = None
    """A Jinja file or one of TRL's templates, for a model whose own cannot call tools."""
    template_options: dict[str, Any] = chz.field(default_factory=dict)

    async def __call__(self) -> tuple[Any, Any]:
        """Check the tasks, and return the data sets to train on and to measure on."""
        collector = await run_in_thread(self._collector)
        atexit.register(collector.close)  # the cookbook has no hook for the end of a run
        train = _TrainingSet(collector, self.groups_per_batch, self.group_size)
        return train, _HeldOutSet(train) if collector.held_out else None

    def _collector(self) -> Collector:
        tokenizer = get_tokenizer(self.model_name)
        if self.chat_template:
            tokenizer.chat_template = template_text(self.chat_template)
        return Collector(
            self.setup(),
            tokenizer,
            max_tokens=self.max_tokens,
            context_tokens=self.context_tokens,
            template_options=self.template_options,
        )


class _TrainingSet(types.RLDataset):  # type: ignore[misc]
    def __init__(self, collector: Collector, groups: int, group_size: int) -> None:
        self.collector, self._groups, self._group_size = collector, groups, group_size
        self.step = 0
        """The step that comes next. The cookbook numbers batches anew in each epoch."""
        self.failures: list[GymwrightError] = []
        """What should have stopped the run. With `catch_group_errors`, the cookbook only skips the group."""

    def __len__(self) -> int:
        return math.ceil(len(self.collector.tasks) / self._groups)

    def get_batch(self, index: int) -> Sequence[Any]:
        for failure in self.failures:
            raise failure
        step = max(index, self.step)
        self.collector.draw((step - self.step) * self._groups)  # what a run that is resumed has had
        self.step, tasks = step + 1, self.collector.draw(self._groups)
        return [
            GroupLoop(self.collector, task, self._group_size, partial(int, step), self.failures)
            for task in tasks
        ]


class _HeldOutSet(types.RLDataset):  # type: ignore[misc]
    def __init__(self, train: _TrainingSet) -> None:
        self._train = train

    def __len__(self) -> int:
        return 1

    def get_batch(self, index: int) -> Sequence[Any]:
        collector, step = self._train.collector, partial(getattr, self._train, "step")
        return [GroupLoop(collector, task, 1, step) for task in collector.held_out]


class _Sampler:
    """One rollout's requests. It keeps the cookbook's own record of each, which says where it came from."""

    def __init__(self, policy: Any, stop: list[int]) -> None:
        self._policy, self._stop = policy, stop
        self._turns: dict[tuple[int, int], tuple[Any, Any]] = {}

    async def __call__(self, prompt: Sequence[int], max_tokens: int) -> Tokens:
        observation = ModelInput.from_ints(list(prompt))
        action = await self._policy(observation, self._stop, max_tokens=max_tokens)
        self._turns[len(prompt), hash((*prompt, *action.tokens))] = observation, action
        return Tokens(prompt, action.tokens, action.logprobs)

    def trajectory(self, rollout: Rollout) -> Any:
        """Return the turns segment by segment, since the cookbook joins only turns that are neighbours."""
        turns = [
            self._turns[start, hash(tuple(segment.ids[:end]))]
            for segment in rollout.segments
            for start, end in segment.turns
        ]
        transitions = [
            types.Transition(*turn, 0.0, number == len(turns)) for number, turn in enumerate(turns, 1)
        ]
        return types.Trajectory(transitions, ModelInput.empty(), rollout.stop)


@dataclass(frozen=True)
class GroupLoop(types.RolloutLoop):  # type: ignore[misc]
    """Plays one group. An invalid rollout is left out of it, and so of the baseline."""

    collector: Collector
    task: Task
    size: int
    step: Callable[[], int]
    failures: list[GymwrightError] = field(default_factory=list)

    async def run(self, policy: Any) -> Any:
        """Return the group. Raises `AllTrajectoriesFailedError`, which skips it, if too few are valid."""
        samplers = [_Sampler(policy, self.collector.ends) for _ in range(self.size)]
        try:
            group = await self.collector.play(self.task, samplers, self.step())
        except GymwrightError as failure:
            self.failures.append(failure)
            raise
        if not (rewards := group.valid if self.task.is_held_out else group.trainable):
            raise AllTrajectoriesFailedError(
                f"only {len(group.valid)} of a group's {self.size} rollouts are valid"
            )
        trajectories = [samplers[place].trajectory(group.rollouts[place]) for place in rewards]
        metrics: list[Mapping[str, float]] = [
            {"segments": len(group.rollouts[place].segments)} for place in rewards
        ]
        return types.TrajectoryGroup(trajectories, [*rewards.values()], metrics, _errors(group))

    def logging_tags(self) -> list[str]:
        return [self.collector.name_of(self.task)]


def _errors(group: RolloutGroup) -> list[Any]:
    outcomes = (rollout.outcome for rollout in group.rollouts)
    return [types.RolloutError("Invalid", each.reason) for each in outcomes if isinstance(each, Invalid)]
