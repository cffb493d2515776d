"""Finalizing a trainer's batch, whose groups may be split over several ranks.

Every rank gathers a summary of every rollout, so all find the same groups, floor and invalid share.
Transcripts and snapshots are not gathered. One process takes the same path, with nobody to gather from.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from gymwright.core.messages import JSONObject, Message
from gymwright.core.outcome import Invalid, Outcome
from gymwright.core.world import TaskRef
from gymwright.distributed import ranks
from gymwright.harness import Rollout
from gymwright.rollouts.connection import Connection, ConnectionKey, FinalRollout
from gymwright.rollouts.group import GroupScores, RolloutGroup, finalize, invalidate, score_group
from gymwright.utils.background import background

logger = logging.getLogger(__name__)

DIFFERENT_PROMPTS = (
    "rollouts of one task of %s got different prompts, so their rewards cannot be compared, "
    "and a vLLM server would show them all the first. Seed randomness with self.episode_seed."
)


class LocalRollout(NamedTuple):
    """A finished rollout that this rank played."""

    connection: Connection
    task: TaskRef | JSONObject
    rollout: Rollout
    answer: Sequence[Message]
    """The messages that `score_group` is shown."""
    lacks_prompt: bool = False
    """No episode of its group started on this rank, so the model was shown a placeholder."""


class Batch(NamedTuple):
    """A finalized batch."""

    groups: list[RolloutGroup]
    """The groups, which are the same on every rank. Their rollouts are summaries."""
    local: list[FinalRollout | None]
    """This rank's part, in the order in which it was given."""
    connections: list[Connection]

    @property
    def invalid_share(self) -> float:
        """The share of invalid rollouts over all ranks."""
        rewards = [reward for group in self.groups for reward in group.rewards]
        return rewards.count(None) / len(rewards)

    def check(self) -> None:
        """Warn of invalid rollouts. If they are too many, raise `TooManyInvalid` on every rank."""
        warn_of_invalid([rollout.outcome for group in self.groups for rollout in group.rollouts])
        for connection in self.connections:
            connection.monitor.check()


def warn_of_invalid(outcomes: Sequence[Outcome]) -> None:
    """Say on the main rank how many of these outcomes are invalid, and why, if any is."""
    causes = Counter(outcome.cause for outcome in outcomes if isinstance(outcome, Invalid))
    if causes and ranks.is_main():
        listed = "; ".join(f"{count} x {cause}" for cause, count in causes.most_common(3))
        message = "%d of %d rollouts are invalid and get no advantage: %s"
        logger.warning(message, causes.total(), len(outcomes), listed)


class _Summary(NamedTuple):
    """What every rank learns of a rollout."""

    rank: int
    position: int
    connection: ConnectionKey
    task: TaskRef | JSONObject
    rollout: Rollout
    lacks_prompt: bool
    floor: float


class _Members(NamedTuple):
    connection: Connection
    task: TaskRef | JSONObject
    summaries: list[_Summary]
    rollouts: list[Rollout]


def finalize_batch(
    part: Sequence[LocalRollout | None], step: int | None, group_size: int | None = None
) -> Batch:
    """Group, score, count and store a batch. Every rank calls this with its part; a None is passed over.

    A group is a run of rollouts of one task, at most `group_size` or the connection's own size long.
    It blocks, so do not call it on the background loop.
    """
    gathered = ranks.gather_batch([each and _summarize(position, each) for position, each in enumerate(part)])
    found = list(_find_groups([each for each in gathered if each], group_size))
    groups = [
        finalize(members.task, members.rollouts, scores, min(each.floor for each in members.summaries))
        for members, scores in zip(found, _score(found), strict=True)
    ]
    connections = list(dict.fromkeys(members.connection for members in found))
    for connection in connections:
        own = [
            group for members, group in zip(found, groups, strict=True) if members.connection is connection
        ]
        outcomes = [rollout.outcome for group in own for rollout in group.rollouts]
        connection.monitor.record(outcomes, min(group.floor for group in own))
        if connection.options.log:
            connection.options.log.register(connection)
    # All of an environment's groups get the lowest floor that any of them found.
    groups = [
        replace(group, floor=each.connection.monitor.floor) for each, group in zip(found, groups, strict=True)
    ]

    # The padding of an evaluation's last batch is in no group, but the trainer needs its rewards too.
    local = [each and _alone(each) for each in part]
    for (connection, task, summaries, _), group in zip(found, groups, strict=True):
        finals = {}
        for place, (summary, reward) in enumerate(zip(summaries, group.rewards, strict=True)):
            if summary.rank == ranks.mine() and (played := part[summary.position]):
                rollout = played.rollout.model_copy(update={"outcome": group.rollouts[place].outcome})
                finals[place] = local[summary.position] = FinalRollout(
                    rollout, group.group_scores[place], reward
                )
        if connection.options.log and isinstance(task, TaskRef):
            connection.options.log.add(connection, task, step, finals)
    return Batch(groups, local, connections)


def _summarize(position: int, played: LocalRollout) -> _Summary:
    connection, full = played.connection, played.rollout
    answer = list(played.answer) if connection.scores_groups else []
    rollout = Rollout(outcome=full.outcome, prompt=full.prompt, messages=answer)
    floor = connection.monitor.floor
    return _Summary(ranks.mine(), position, connection.key, played.task, rollout, played.lacks_prompt, floor)


def _alone(played: LocalRollout) -> FinalRollout:
    [reward] = finalize(played.task, [played.rollout], None, played.connection.monitor.floor).rewards
    return FinalRollout(played.rollout, None, reward)


def _find_groups(summaries: Sequence[_Summary], group_size: int | None) -> Iterator[_Members]:
    for (key, task), run in groupby(summaries, key=lambda each: (each.connection, each.task)):
        connection, same_task = Connection.find(key), list(run)
        size = group_size or connection.options.group_size or len(same_task)
        for start in range(0, len(same_task), size):
            members = same_task[start : start + size]
            yield _Members(connection, task, members, _check_prompts(connection, members))


def _check_prompts(connection: Connection, members: Sequence[_Summary]) -> list[Rollout]:
    """Return the group's rollouts, all invalid if the model was shown a placeholder for any of them.

    A vLLM server generates a whole group from its first prompt, whichever rank that came from.
    """
    rollouts = [each.rollout for each in members]
    for each in members:
        if each.lacks_prompt and isinstance(failure := each.rollout.outcome, Invalid):
            return invalidate(rollouts, failure)
    if len({each.prompt for each in rollouts if each.reward is not None}) > 1 and ranks.is_main():
        connection.warn(DIFFERENT_PROMPTS, connection.info.name)
    return rollouts


def _score(groups: Sequence[_Members]) -> list[GroupScores]:
    """Return each group's scores. The rank that holds a group's first rollout asks for them."""
    if not any(group.connection.scores_groups for group in groups):
        return [None] * len(groups)

    async def score(group: _Members) -> GroupScores:
        connection = group.connection
        if not connection.scores_groups:
            return None
        episode = await connection.open(group.task)
        try:
            return await score_group(episode, group.rollouts, connection.options.group_weight)
        finally:
            await connection.release(episode)

    async def score_own() -> list[GroupScores]:
        return await asyncio.gather(
            *(score(each) for each in groups if each.summaries[0].rank == ranks.mine())
        )

    return [scores for part in ranks.gather(background().run(score_own())) for scores in part]
