"""Playing groups for any trainer, which lends a sampler from token ids to token ids."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, tee
from typing import Any, Self

from gymwright.core.errors import GymwrightError
from gymwright.core.world import TaskRef
from gymwright.models import ChatError, Tokens
from gymwright.models.templated import Sample, Templated, add_call_parser, turn_ends
from gymwright.rollouts import RolloutGroup, run_group
from gymwright.rollouts.prefetch import MAX_AHEAD
from gymwright.trainers.pool import Environments, Pool, Task, TaskPool, TrainingSetup
from gymwright.trainers.relay import PoolClient, PoolServer
from gymwright.utils.background import background
from gymwright.utils.concurrency import gather_or_cancel, run_in_thread


class Collector:
    """Plays groups of rollouts with a trainer's sampler. Close it, or use it with `with`.

    Making one loads and checks the tasks, which blocks, and may raise `GymwrightError`.

    Args:
        setup: What to play, and how.
        tokenizer: The model's, with its chat template.
        max_tokens: The most tokens to sample in a rollout, unless the setup's `harness` says.
        context_tokens: The longest sequence that the trainer takes. A context that reaches it is compacted.
        template_options: Keywords of the chat template, such as `enable_thinking`.
        pool: The run's `TaskPool`, if another process holds it. Only that process has tasks to `draw`.
    """

    def __init__(
        self,
        setup: TrainingSetup,
        tokenizer: Any,
        *,
        max_tokens: int = 4096,
        context_tokens: int = 32_768,
        template_options: Mapping[str, Any] | None = None,
        pool: Pool | None = None,
    ) -> None:
        if not tokenizer.chat_template:
            raise GymwrightError(f"the tokenizer of {tokenizer.name_or_path} has no chat template")
        add_call_parser(tokenizer)
        self.ends = turn_ends(tokenizer)
        """The ids at which a sampler should stop. It must return the one that it stopped at."""
        self._setup, self._tokenizer, self._template_options = setup, tokenizer, template_options or {}
        model = tokenizer.name_or_path
        self._settings = {"model": model, "max_tokens": max_tokens, "context_tokens": context_tokens}
        self._pool: Pool = pool or TaskPool(setup, model)
        own = self._pool if isinstance(self._pool, TaskPool) else None
        self._environments = own.environments if own else Environments(setup)
        self._close = own.close if own else self._environments.close
        self._drawn: Iterator[Task] = own.shuffled() if own else iter(())
        self._server = PoolServer(self._pool)
        self.tasks = own.tasks if own else []
        """One epoch of the tasks to train on."""
        self.held_out = own.held_out if own else []

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it for another process of this machine, which plays for this one's pool."""
        limits = {name: self._settings[name] for name in ("max_tokens", "context_tokens")}
        options = {**limits, "template_options": self._template_options}
        return _copy, (self._server.client(), self._setup, self._tokenizer, options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def name_of(self, task: Task) -> str:
        """Return the name of a task's environment."""
        return self._environments.gyms[task.target].info.name

    def draw(self, count: int) -> list[Task]:
        """Return the next tasks to train on. They come round again, shuffled, for ever.

        The images of as many more are prepared in the background.
        """
        tasks = list(islice(self._drawn, count))
        self._drawn, later = tee(self._drawn)
        coming = list(islice(later, min(count, MAX_AHEAD)))
        for target, split in {(task.target, task.split) for task in coming}:
            own = [TaskRef(split, task.position) for task in coming if task.target == target]
            background().start(self._environments.connection(target, split).expect(own))
        return tasks

    async def collect(
        self, tasks: Sequence[Task], sample: Sample, group_size: int, step: int | None = None
    ) -> list[RolloutGroup]:
        """Play a group of each task, all at once, as `play` does."""
        return await gather_or_cancel(self.play(task, [sample] * group_size, step) for task in tasks)

    async def play(self, task: Task, samplers: Sequence[Sample], step: int | None = None) -> RolloutGroup:
        """Play one rollout with each sampler, store the group under this step, and return it.

        Samplers run on the caller's event loop, and one that raises makes its rollout invalid. Another task
        may be played in this one's place, if it turns out to be unfit or to lack signal.

        Raises:
            TooManyInvalid: If training on the rollouts that are left would mislead.
        """
        task, loop = await run_in_thread(self._pool.choose, task), asyncio.get_running_loop()
        samplers = [partial(_on, loop, each, self.ends) for each in samplers]
        group = await background().run_async(self._run(task, samplers))
        return replace(group, floor=await run_in_thread(self._pool.record, task, group, step))

    def close(self) -> None:
        """Close the connections, and mark the stored run as finished. Blocks."""
        self._close()

    async def _run(self, task: Task, samplers: Sequence[Sample]) -> RolloutGroup:
        connection, setup = self._environments.connection(task.target, task.split), self._setup
        gym, place = await connection.gym(), TaskRef(task.split, task.position)
        policies = [
            Templated(each, self._tokenizer, self.ends, self._settings, **self._template_options)
            for each in samplers
        ]
        agents = [setup.agent_with(policy, max_tokens=self._settings["max_tokens"]) for policy in policies]
        players = [partial(agent.play, keep_state=setup.store is not None) for agent in agents]
        return await run_group(gym, place, players, connection.options, seed=gym.seed_for(place, setup.seed))


_copies: dict[PoolClient, Collector] = {}


def _copy(pool: PoolClient, setup: TrainingSetup, tokenizer: Any, options: Mapping[str, Any]) -> Collector:
    """Return this process's copy of a collector. It is made once, since that loads the targets."""
    if pool not in _copies:
        _copies[pool] = Collector(setup, tokenizer, pool=pool, **options)
    return _copies[pool]


async def _on(
    loop: asyncio.AbstractEventLoop, sample: Sample, ends: Sequence[int], prompt: Sequence[int], limit: int
) -> Tokens:
    """Sample one turn on the trainer's loop, and refuse a result that could not be trained on."""

    async def sampling() -> Tokens:
        return await sample(prompt, limit)

    tokens = await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(sampling(), loop))
    if not tokens.sampled or (tokens.logprobs is not None and len(tokens.logprobs) != len(tokens.sampled)):
        raise ChatError("the sampler gave no tokens, or not one log-probability for each")
    # A sampler that knows only the end of text goes on to invent the environment's answer.
    length = next((number for number, token in enumerate(tokens.sampled, 1) if token in ends), None)
    return Tokens(prompt, tokens.sampled[:length], tokens.logprobs and tokens.logprobs[:length])
