"""A group is several rollouts of one task. A trainer learns only from the differences between them."""

import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from statistics import fmean, stdev

from gymwright.core.episode import Episode
from gymwright.core.errors import UnknownTask
from gymwright.core.gym import Gym
from gymwright.core.messages import JSONObject
from gymwright.core.outages import SESSION_LOST, has_cause
from gymwright.core.outcome import Graded, GroupCandidate, Invalid
from gymwright.core.world import EpisodeOptions, TaskRef
from gymwright.harness import Rollout, Segment
from gymwright.rollouts.monitor import RewardMonitor
from gymwright.utils.concurrency import gather_or_cancel

MAX_REPLAYS = 3
"""How often an episode whose session was lost is played again. It may be what crashes its server."""

Play = Callable[[Episode], Awaitable[Rollout]]
"""Starts an episode, plays it, closes it and returns the rollout, as `Harness.play` does."""

GroupScores = Sequence[float] | Invalid | None
"""A score for each valid rollout, or why scoring failed, or None if the group was not scored."""


@dataclass(frozen=True)
class RolloutGroup:
    """The finished rollouts of one task, and the rewards to train on."""

    task: TaskRef | JSONObject
    rollouts: Sequence[Rollout]
    group_scores: Sequence[float | None]
    """What the environment's `score_group` added to each reward, or None where it added nothing."""
    floor: float
    """The reward of a rollout that earned none."""

    @property
    def rewards(self) -> list[float | None]:
        """Each rollout's reward with its group score. An invalid rollout has None."""
        return [
            (self.floor if rollout.outcome.floored else rollout.outcome.reward) + (score or 0)
            if isinstance(rollout.outcome, Graded)
            else None
            for rollout, score in zip(self.rollouts, self.group_scores, strict=True)
        ]

    @property
    def advantages(self) -> list[float]:
        """Each rollout's advantage; see the function `advantages`."""
        return advantages(self.rewards)

    @property
    def valid(self) -> dict[int, float]:
        """The reward of each rollout that is valid and has tokens, by its place in the group."""
        pairs = enumerate(zip(self.rollouts, self.rewards, strict=True))
        return {place: reward for place, (each, reward) in pairs if reward is not None and each.segments}

    @property
    def trainable(self) -> dict[int, float]:
        """`valid`, or nothing if that has fewer than two, since a lone rollout has no baseline."""
        return valid if len(valid := self.valid) > 1 else {}

    @property
    def segments(self) -> list[tuple[Segment, float]]:
        """Each segment of the `trainable` rollouts, with its rollout's advantage."""
        found = dict(zip(self.trainable, advantages([*self.trainable.values()]), strict=True))
        return [
            (each, advantage) for place, advantage in found.items() for each in self.rollouts[place].segments
        ]


async def run_group(
    gym: Gym,
    task: tuple[str, int],
    players: Sequence[Play],
    options: EpisodeOptions | None = None,
    *,
    seed: int | None = None,
    group_weight: float = 1.0,
    monitor: RewardMonitor | None = None,
    slots: AbstractAsyncContextManager[object] | None = None,
) -> RolloutGroup:
    """Play one task several times at once, score the rollouts against one another, and return the group.

    Args:
        gym: A connected Gym.
        task: The task's split and index.
        players: One for each rollout, such as `[harness.play] * 8`.
        options: The options of every episode.
        seed: The seed of every episode, so that all get the same world. By default it depends on the task.
        group_weight: How much of the environment's `score_group` is added to each reward.
        monitor: Carries the floor from group to group, and counts the invalid rollouts.
        slots: A semaphore that each episode holds, to limit how many are open over several groups.

    Raises:
        UnknownTask: If there is no such task.
        TooManyInvalid: If the monitor has now seen too many invalid rollouts.
    """
    task, slots = TaskRef(*task), slots or nullcontext()
    request = (options or EpisodeOptions()).request(task, gym.seed_for(task, 0) if seed is None else seed)

    async def play(player: Play) -> Rollout:
        async with slots:
            return await player(gym.episode(request))

    rollouts, scores = await gather_or_cancel(map(play, players)), None
    if group_weight and gym.info.scores_groups:
        async with slots:
            for _ in range(1 + MAX_REPLAYS):
                scores = await score_group(gym.episode(request), rollouts, group_weight)
                if not has_cause(scores, SESSION_LOST):
                    break
    group = finalize(task, rollouts, scores, monitor.floor if monitor else gym.info.floor)
    if monitor:
        monitor.record([rollout.outcome for rollout in group.rollouts], group.floor)
        monitor.check()
    return group


async def score_group(episode: Episode, rollouts: Sequence[Rollout], weight: float) -> GroupScores:
    """Have a fresh episode of the task score the valid rollouts, if there are at least two to compare."""
    candidates = [GroupCandidate(messages=each.answer) for each in rollouts if each.reward is not None]
    if len(candidates) < 2:
        return None
    try:
        async with episode:
            scores = await episode.score_group(candidates)
    except UnknownTask as error:
        return Invalid(str(error))
    return scores if isinstance(scores, Invalid) else [weight * score.reward for score in scores]


def finalize(
    task: TaskRef | JSONObject, rollouts: Sequence[Rollout], scores: GroupScores, floor: float
) -> RolloutGroup:
    """Return the group that these rollouts and scores make. It changes none of its arguments.

    If scoring failed, every rollout is invalid. The group's floor is `floor` or its lowest reward, whichever
    is lower, so that quitting never beats trying.
    """
    floor = min([floor, *(each.reward for each in rollouts if each.reward is not None)])
    if isinstance(scores, Invalid):
        rollouts, scores = invalidate(rollouts, scores), None
    remaining = iter(scores or ())
    added = [None if each.reward is None else next(remaining, None) for each in rollouts]
    return RolloutGroup(task, list(rollouts), added, floor)


def invalidate(rollouts: Sequence[Rollout], failure: Invalid) -> list[Rollout]:
    """Return copies with this outcome. A rollout that was invalid already keeps its own cause."""
    return [
        each if each.reward is None else each.model_copy(update={"outcome": failure}) for each in rollouts
    ]


def advantages(rewards: Sequence[float | None]) -> list[float]:
    """Return a group's advantages as GRPOTrainer computes them by default.

    An invalid rollout, whose reward is None, is left out of the mean and the deviation, and gets 0.
    """
    if not has_signal(rewards):
        return [0.0] * len(rewards)
    graded = [reward for reward in rewards if reward is not None]
    mean, scale = fmean(graded), stdev(graded) + 1e-4
    return [0.0 if reward is None else (reward - mean) / scale for reward in rewards]


def has_signal(rewards: Sequence[float | None]) -> bool:
    """Return whether a group's valid rollouts differ in reward, so that there is something to learn."""
    graded = [reward for reward in rewards if reward is not None]
    return bool(graded) and not math.isclose(min(graded), max(graded), abs_tol=1e-9)
