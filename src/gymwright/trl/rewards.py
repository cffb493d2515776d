"""Reward functions, and the end of a batch."""

import asyncio
import functools
import inspect
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from gymwright.core.errors import GymwrightError
from gymwright.core.outcome import GroupCandidate, Invalid, Outcome
from gymwright.core.warn import WarnOnce
from gymwright.core.world import TaskRef
from gymwright.harness import Rollout as Record
from gymwright.runs.flags import flags_of
from gymwright.trl.adapter import Adapter, ScoringAdapter
from gymwright.trl.background import background
from gymwright.trl.content import Completion, final_message, messages_of, tool_results_in
from gymwright.trl.rollout import Rollout
from gymwright.trl.source import Source

logger = logging.getLogger(__name__)

Rewards = list[float | None]

_flagged = WarnOnce(logger)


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
            await _store(fresh, batch)
            outcomes = [rollout.outcome for rollout in fresh if rollout.outcome]
            report_invalid(outcomes, {rollout.source for rollout in fresh}, batch.get("log_metric"))
            report_flags(
                [rollout.record(said or "") for rollout, said in fresh.items()], batch.get("log_metric")
            )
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
    if not group[0].episode.info.scores_groups:
        return
    graded = [rollout for rollout in group if rollout.is_graded]
    candidates = [GroupCandidate(messages=list(messages_of(completions[each] or ""))) for each in graded]
    scores = await group[0].source.score_group(group[0].task, candidates)
    for number, rollout in enumerate(graded):
        if isinstance(scores, Invalid):
            rollout.invalidate(scores)
        elif scores:
            rollout.group_score = scores[number]


async def _store(completions: Mapping[Rollout, Completion | None], batch: Mapping[str, Any]) -> None:
    step = getattr(batch.get("trainer_state"), "global_step", None)
    for group in _groups(list(completions)):
        source, task = group[0].source, group[0].task
        if source.settings.log and isinstance(task, TaskRef):
            records = [rollout.record(completions[rollout] or "") for rollout in group]
            scores = [
                rollout.group_score if rollout.group_score and rollout.is_graded else None
                for rollout in group
            ]
            await source.settings.log.add(source, task, step, records, scores)


def _warn_if_cut(rollout: Rollout, completion: Completion | None, tools: set[str]) -> None:
    shown = sum(name in tools for name in tool_results_in(completion or ""))
    if completion is not None and shown < rollout.calls_answered:
        rollout.source.warn_of_length(
            "a tool ran, but its result did not fit in max_completion_length, so the model never saw it and "
            "its rollout ended there. Raise max_completion_length, or shorten the results."
        )


def report_invalid(
    outcomes: Sequence[Outcome], sources: Iterable[Source], log_metric: Callable[[str, float], None] | None
) -> None:
    causes = Counter(outcome.cause for outcome in outcomes if isinstance(outcome, Invalid))
    if log_metric:
        log_metric("environment/invalid_share", causes.total() / len(outcomes))
    if causes:
        listed = "; ".join(f"{count} x {cause}" for cause, count in causes.most_common(3))
        logger.warning(
            "%d of %d rollouts are invalid and get no advantage: %s", causes.total(), len(outcomes), listed
        )
    for source in sources:
        source.ledger.check()


def report_flags(rollouts: Sequence[Record], log_metric: Callable[[str, float], None] | None) -> None:
    """For people only. No reward depends on a flag."""
    flags = [flags_of(rollout) for rollout in rollouts]
    if log_metric:
        log_metric("environment/flagged_share", sum(map(bool, flags)) / len(flags))
    for name, evidence in (pair for each in flags for pair in each.items()):
        if _flagged.is_first(name):
            logger.warning(
                "a rollout is flagged as %s, for %r; gymwright signal lists such rollouts", name, evidence
            )
