"""Training through a harness, by TRL's `rollout_func`."""

import asyncio
import json
import os
from collections.abc import Sequence
from typing import Any

from gymwright.core.errors import GymwrightError
from gymwright.core.world import TaskRef
from gymwright.harness import HarnessSettings, Rollout, Segment, agent_for
from gymwright.harness.presets import compacts
from gymwright.rollouts.batch import LocalRollout, finalize_batch
from gymwright.rollouts.connection import Connection
from gymwright.trl.dataset import Row, dataset_of, task_key
from gymwright.trl.packing import SegmentedForward, pack
from gymwright.trl.rewards import Rewards, report_flags
from gymwright.trl.sampling import TrainerSampler
from gymwright.trl.spec import Mix, OpenRewardSpec
from gymwright.utils.background import background
from gymwright.utils.concurrency import gather_or_cancel


class Harnessed:
    """A spec or a mix, in the pieces that GRPOTrainer takes with a `rollout_func`.

    Args:
        tasks: What to train on. It also plays the rows of another spec or mix with the same names.
        agent: A preset's name or a command, to run in each sandbox in place of our loop.
        agent_files: A folder to show it at /opt/agent.
        settings: `HarnessSettings`. By default `max_tokens` is the trainer's `max_completion_length`.
    """

    def __init__(
        self,
        tasks: OpenRewardSpec | Mix,
        *,
        agent: str | None = None,
        agent_files: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        HarnessSettings.of(settings)
        self._tasks, self._agent, self._settings = tasks, (agent, agent_files), settings
        self._specs = tasks.specs if isinstance(tasks, Mix) else {None: tasks}

    @property
    def rows(self) -> list[Row]:
        """The rows of `train_dataset`."""
        return self.rows_of(self._tasks)

    @property
    def train_dataset(self) -> Any:
        """A `datasets.Dataset` of the tasks, for the trainer."""
        return dataset_of(self.rows)

    @staticmethod
    def rows_of(tasks: OpenRewardSpec | Mix) -> list[Row]:
        """Return rows whose prompt is the name of their task, since a `rollout_func` gets no other column."""
        return [row | {"prompt": json.dumps(task_key(row))} for row in tasks.rows]

    def rollout_func(self, prompts: Sequence[str], trainer: Any) -> dict[str, Any]:
        """Play a rollout for each prompt with the trainer's model, and return their tokens and rewards."""
        size = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
        sampler = TrainerSampler(trainer, len(prompts))
        batch = finalize_batch(self._play(prompts, trainer, sampler), trainer.state.global_step, size)
        batch.check()
        finals = [final for final in batch.local if final]
        return _token_columns([final.rollout for final in finals], trainer, sampler) | {
            "harness_reward": [final.reward for final in finals],
            "group_score": [final.group_score or 0.0 for final in finals],
            "rollout": [final.rollout for final in finals],
        }

    @staticmethod
    def reward_funcs(harness_reward: Rewards, **batch: Any) -> Rewards:
        """Return the rewards, with None for an invalid rollout.

        Any other function must give None there too.
        """
        if rollouts := batch.get("rollout"):
            report_flags(rollouts, batch.get("log_metric"))
        return harness_reward

    def _read(self, prompt: object) -> tuple[Connection, TaskRef]:
        try:
            name, split, index = json.loads(str(prompt))
            return self._specs[name].connection, TaskRef(split, index)
        except (ValueError, TypeError, KeyError):
            raise GymwrightError(
                f"the prompt {prompt!r:.80} names no task; train on this `train_dataset`"
            ) from None

    def _play(self, prompts: Sequence[str], trainer: Any, sampler: TrainerSampler) -> list[LocalRollout]:
        """Play on the background loop, and generate on this thread, which alone may use the model."""
        tasks = [self._read(prompt) for prompt in prompts]
        settings = {"max_tokens": trainer.args.max_completion_length, **self._settings}

        async def play(number: int, connection: Connection, task: TaskRef) -> LocalRollout:
            policy = sampler.policy(number, limits_growth=not compacts(self._agent[0]))
            agent = agent_for(policy, settings, *self._agent)
            episode = await connection.open(task)
            try:
                rollout = await agent.play(episode, keep_state=connection.options.log is not None)
            finally:
                connection.release(episode)
            return LocalRollout(connection, task, rollout, rollout.answer)

        async def result() -> list[LocalRollout]:
            return await asyncio.wrap_future(playing)

        playing = background().start(
            gather_or_cancel(sampler.batches.run(play(n, *each)) for n, each in enumerate(tasks))
        )
        try:
            sampler.serve()
            rollouts = background().run(result())
        finally:
            playing.cancel()
        sampler.wait_for_other_ranks()
        return rollouts


def _token_columns(rollouts: Sequence[Rollout], trainer: Any, sampler: TrainerSampler) -> dict[str, Any]:
    # A rollout with no tokens is invalid. It needs a row all the same, with nothing in it to learn from.
    blank = Segment(ids=trainer.eos_token_ids[:1] * 2, mask=[0, 0], logprobs=[0, 0]).columns(1)
    rows = [pack(rollout.segments).columns() if rollout.segments else blank for rollout in rollouts]
    parts = [[(each, sampler.candidates(n, each)) for each in one.segments] for n, one in enumerate(rollouts)]
    SegmentedForward.expect(trainer, parts)
    columns: dict[str, Any] = {name: [row[name] for row in rows] for name in blank}
    return columns if trainer.use_vllm and all(columns["logprobs"]) else columns | {"logprobs": None}
