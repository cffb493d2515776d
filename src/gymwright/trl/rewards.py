"""Reward functions, and the end of a batch."""

import asyncio
import functools
import inspect
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from gymwright.core.errors import GymwrightError, UnknownTask
from gymwright.core.outcome import GroupCandidate, Invalid
from gymwright.trl.adapter import Adapter, ScoringAdapter
from gymwright.trl.background import background
from gymwright.trl.content import Completion, final_message, messages_of, tool_results_in
from gymwright.trl.rollout import Rollout

logger = logging.getLogger(__name__)

Rewards = list[float | None]


def environment_reward(environments: Sequence[Any] | None = None, **batch: Any) -> Rewards:
    """Finish and close the batch's episodes, and give their rewards: None only for an invalid one."""
    rollouts = background().run(_end_batch(environments, batch))
    # TRL adds `get_reward` to whatever is returned here, so a rollout that has it must be left to it.
    return [
        rollout.reward if rollout and rollout.is_graded and not isinstance(adapter, ScoringAdapter) else None
        for adapter, rollout in zip(environments or (), rollouts, strict=True)
    ]


def guarded(reward_function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a reward function so that episodes are graded before it runs, and invalid ones get None.

    Wrap every one: TRL counts a rollout as scored if any function gives it a number.
    """
    is_async = any(map(inspect.iscoroutinefunction, (reward_function, type(reward_function).__call__)))
    return (_GuardedAsync if is_async else _Guarded)(reward_function)


class _Guard:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        named = function.func if isinstance(function, functools.partial) else function
        self.__name__ = getattr(named, "__name__", type(named).__name__)  # TRL logs under this name

    @staticmethod
    def _masked(rewards: Sequence[float | None], rollouts: Sequence[Rollout | None]) -> Rewards:
        pairs = zip(rewards, rollouts, strict=True)
        return [None if rollout and not rollout.is_graded else reward for reward, rollout in pairs]


class _Guarded(_Guard):
    def __call__(self, environments: Sequence[Any] | None = None, **batch: Any) -> Rewards:
        rollouts = background().run(_end_batch(environments, batch))
        return self._masked(self._function(environments=environments, **batch), rollouts)


class _GuardedAsync(_Guard):
    async def __call__(self, environments: Sequence[Any] | None = None, **batch: Any) -> Rewards:
        rollouts = await background().run_async(_end_batch(environments, batch))
        return self._masked(await self._function(environments=environments, **batch), rollouts)


# Async reward functions run together; the first to arrive ends the batch, and the others wait for it.
_ending = asyncio.Lock()


async def _end_batch(environments: Sequence[Any] | None, batch: Mapping[str, Any]) -> list[Rollout | None]:
    """Each environment's rollout, now with an outcome; None for an environment that is not ours."""
    if environments is None:
        raise GymwrightError(
            "this trainer gave the reward function no environments: pass environment_factory=, or for "
            "AsyncGRPOTrainer use spec.get_reward_factory and no reward_funcs"
        )
    rollouts = [adapter._current if isinstance(adapter, Adapter) else None for adapter in environments]
    completions = batch.get("completions") or [None] * len(rollouts)
    async with _ending:
        fresh: dict[Rollout, Completion | None] = {}
        for adapter, rollout, completion in zip(environments, rollouts, completions, strict=True):
            if rollout and not (rollout.settled and rollout.outcome):
                adapter._factory.groups.leave(rollout)
                _warn_if_cut(rollout, completion, adapter._factory.tool_names)
                fresh[rollout] = completion
        if fresh:
            await _score(fresh)
            _report(list(fresh), batch.get("log_metric"))
    return rollouts


async def _score(completions: Mapping[Rollout, Completion | None]) -> None:
    await asyncio.gather(
        *(rollout.finish(final_message(said or "")) for rollout, said in completions.items())
    )
    await asyncio.gather(*(_score_group(group, completions) for group in _groups(list(completions))))
    for source, size in Counter(rollout.source for rollout in completions).items():
        source.ledger.cover(size)
    for rollout in completions:
        rollout.settle()
    await asyncio.gather(*(source.closed_so_far() for source in {r.source for r in completions}))


def _groups(rollouts: Sequence[Rollout]) -> Iterator[list[Rollout]]:
    for (source, _), run in groupby(rollouts, key=lambda rollout: (rollout.source, rollout.task)):
        members = list(run)
        size = source.settings.group_size or len(members)
        yield from (members[first : first + size] for first in range(0, len(members), size))


async def _score_group(group: Sequence[Rollout], completions: Mapping[Rollout, Completion | None]) -> None:
    source, task, weight = group[0].source, group[0].task, group[0].source.settings.group_weight
    graded = [rollout for rollout in group if rollout.is_graded]
    if not (weight and group[0].episode.info.scores_groups and len(graded) > 1):
        return
    candidates = [
        GroupCandidate(messages=list(messages_of(completions[rollout] or ""))) for rollout in graded
    ]
    try:
        scores = await source.with_episode(task, lambda judge: judge.score_group(candidates))
    except UnknownTask as error:
        scores = Invalid(str(error))
    for number, rollout in enumerate(graded):
        if isinstance(scores, Invalid):
            rollout.invalidate(scores)
        else:
            rollout.group_score = weight * scores[number].reward


def _warn_if_cut(rollout: Rollout, completion: Completion | None, tools: set[str]) -> None:
    shown = sum(name in tools for name in tool_results_in(completion or ""))
    if completion is not None and shown < rollout.calls_answered:
        rollout.source.warn_of_length(
            "a tool ran, but its result did not fit in max_completion_length, so the model never saw it and "
            "its rollout ended there. Raise max_completion_length, or shorten the results."
        )


def _report(rollouts: Sequence[Rollout], log_metric: Callable[[str, float], None] | None) -> None:
    causes = Counter(r.outcome.cause for r in rollouts if isinstance(r.outcome, Invalid))
    if log_metric:
        log_metric("environment/invalid_share", causes.total() / len(rollouts))
    if causes:
        listed = "; ".join(f"{count} x {cause}" for cause, count in causes.most_common(3))
        logger.warning(
            "%d of %d rollouts are invalid and get no advantage: %s", causes.total(), len(rollouts), listed
        )
    for source in {rollout.source for rollout in rollouts}:
        source.ledger.check()
