"""Training through a harness, by TRL's `rollout_func`."""

import asyncio
import json
import os
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from gymwright.core.errors import GymwrightError
from gymwright.core.outcome import Graded, GroupCandidate, Invalid
from gymwright.core.threads import all_of
from gymwright.core.world import TaskRef
from gymwright.harness import HarnessSettings, Rollout, Segment, agent_for
from gymwright.trl.background import background
from gymwright.trl.dataset import Row, dataset_of
from gymwright.trl.lockstep import Lockstep, Seat, TrainersPolicy, generate
from gymwright.trl.mix import Mix
from gymwright.trl.rewards import Rewards, report_flags, report_invalid
from gymwright.trl.source import Source
from gymwright.trl.spec import OpenRewardSpec


class RewrittenPrefix(GymwrightError):
    """A rollout has several segments, and TRL takes one row for each prompt."""


_Scored = tuple[float | None, float]
"""A reward, and the part of it that is from `score_group`."""


class _Asked(NamedTuple):
    source: Source
    task: TaskRef


class Harnessed:
    """A spec or a mix, in the pieces that GRPOTrainer takes with a `rollout_func`.

    Args:
        tasks: What to train on. It also plays the rows of another spec or mix with the same names.
        agent: A command-line agent to run in each sandbox, in place of our loop.
        agent_files: A folder to show it at /opt/agent.
        settings: `HarnessSettings`. Compaction is off, since it would start a second segment.
    """

    def __init__(
        self,
        tasks: OpenRewardSpec | Mix,
        *,
        agent: str | None = None,
        agent_files: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        if HarnessSettings.of({"compaction": "off", **settings}).compaction != "off":
            raise GymwrightError(
                "compaction starts a second segment, which TRL cannot train on; leave it off"
            )
        self._tasks, self._agent = tasks, (agent, agent_files)
        self._settings = settings if agent else {**settings, "compaction": "off"}
        self._specs = tasks.specs if isinstance(tasks, Mix) else {None: tasks}

    @property
    def rows(self) -> list[Row]:
        return self.rows_of(self._tasks)

    @property
    def train_dataset(self) -> Any:
        return dataset_of(self.rows)

    @staticmethod
    def rows_of(tasks: OpenRewardSpec | Mix) -> list[Row]:
        """A `rollout_func` gets no columns, so each prompt is the name of its task."""
        names = ("environment", "task_split", "task_index")
        return [row | {"prompt": json.dumps([row.get(name) for name in names])} for row in tasks.rows]

    def rollout_func(self, prompts: Sequence[str], trainer: Any) -> dict[str, Any]:
        asked, lockstep = [self._read(prompt) for prompt in prompts], Lockstep(len(prompts))
        size = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
        playing = background().start(self._play(asked, lockstep, trainer, size))
        try:
            batch = background().run(lockstep.next_batch([]))
            while batch:
                batch = background().run(lockstep.next_batch(generate(trainer, batch)))
            rollouts, rewards = background().run(_result(playing))
        finally:
            playing.cancel()
        # One with no tokens is invalid. It needs a row all the same, with nothing in it to learn from.
        blank = Segment(ids=trainer.eos_token_ids[:1] * 2, mask=[0, 0], logprobs=[0, 0])
        rows = [
            (each.segments[0], each.segments[0].prompt_length) if each.segments else (blank, 1)
            for each in rollouts
        ]
        has_logprobs = (
            all(each.segments[0].logprobs for each in rollouts if each.segments) and trainer.use_vllm
        )
        return {
            "prompt_ids": [segment.ids[:start] for segment, start in rows],
            "completion_ids": [segment.ids[start:] for segment, start in rows],
            "env_mask": [segment.mask[start:] for segment, start in rows],
            "logprobs": [(segment.logprobs or [])[start:] for segment, start in rows]
            if has_logprobs
            else None,
            "harness_reward": [reward for reward, _ in rewards],
            "group_score": [score for _, score in rewards],
            "rollout": rollouts,
        }

    @staticmethod
    def reward_funcs(harness_reward: Rewards, **batch: Any) -> Rewards:
        """None for an invalid rollout. Any other reward function must give None for those too."""
        if rollouts := batch.get("rollout"):
            report_flags(rollouts, batch.get("log_metric"))
        return harness_reward

    def _read(self, prompt: object) -> _Asked:
        try:
            name, split, index = json.loads(str(prompt))
            source = self._specs[name].source
        except (ValueError, TypeError, KeyError):
            raise GymwrightError(
                f"the prompt {prompt!r:.80} names no task; train on this `train_dataset`"
            ) from None
        return _Asked(source, TaskRef(split or "train", index))

    async def _play(
        self, asked: Sequence[_Asked], lockstep: Lockstep, trainer: Any, size: int
    ) -> tuple[list[Rollout], list[_Scored]]:
        async def play(number: int, source: Source, task: TaskRef) -> Rollout:
            agent = agent_for(TrainersPolicy(Seat(lockstep, number), trainer), self._settings, *self._agent)
            episode = await source.episode(task)
            try:
                rollout = await agent.play(episode, keep_state=source.settings.log is not None)
            finally:
                source.discard(episode)
            if rollout.segments[1:]:
                raise RewrittenPrefix(
                    "the agent rewrote its conversation, so its rollout has several segments, and TRL takes "
                    "one. Turn that off in the agent, or use gymwright eval and export the tokens."
                )
            return rollout

        rollouts = await all_of(lockstep.counting(play(number, *each)) for number, each in enumerate(asked))
        rewards: list[_Scored] = []
        for each, run in groupby(zip(asked, rollouts, strict=True), key=lambda pair: pair[0]):
            members = [rollout for _, rollout in run]
            for first in range(0, len(members), size):
                rewards += await _settle(
                    each.source, each.task, members[first : first + size], trainer.state.global_step
                )
        report_invalid([rollout.outcome for rollout in rollouts], {each.source for each in asked}, None)
        return rollouts, rewards


async def _result(playing: Any) -> Any:
    return await asyncio.wrap_future(playing)


async def _settle(source: Source, task: TaskRef, group: Sequence[Rollout], step: int) -> list[_Scored]:
    """Score one group, count it and store it."""
    ledger, graded = source.ledger, [rollout for rollout in group if rollout.reward is not None]
    extra: Mapping[int, float] = {}
    scores = await source.score_group(task, [GroupCandidate(messages=each.answer) for each in graded])
    if isinstance(scores, Invalid):
        for rollout in graded:
            rollout.outcome = scores
    elif scores:
        extra = dict(zip(map(id, graded), scores, strict=True))
    ledger.cover(len(group))
    for rollout in group:
        ledger.count(rollout.outcome)
        if rollout.reward is not None:
            ledger.lower_floor_to(rollout.reward)
    if log := source.settings.log:
        await log.add(source, task, step, group, [extra.get(id(rollout)) for rollout in group])
    scored: list[_Scored] = []
    for rollout in group:
        outcome, score = rollout.outcome, extra.get(id(rollout), 0.0)
        if isinstance(outcome, Graded):
            scored.append(((ledger.floor if outcome.floored else outcome.reward) + score, score))
        else:
            scored.append((None, score))
    return scored
