"""verl's agent loop, and the manager that keeps the run's tasks and store on the trainer's machine."""

import asyncio
import logging
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gymwright.core.errors import GymwrightError, needs_extra
from gymwright.harness import Rollout, Segment
from gymwright.models import ChatError, Tokens
from gymwright.rollouts import RolloutGroup
from gymwright.trainers import Collector, Task, TaskPool
from gymwright.utils.concurrency import attempt_once
from gymwright.verl.dataset import AGENT_NAME, setup_of, task_of

with needs_extra("verl"):
    import ray
    from omegaconf import OmegaConf
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
    from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopMetrics, AgentLoopOutput
    from verl.trainer.ppo.v1 import AgentLoopManagerTQ

logger = logging.getLogger(__name__)

_POOL_ACTOR = "gymwright-pool"


class GroupDropped(Exception):
    """A group has fewer than two valid rollouts. verl marks its prompt as failed, and may draw another."""


class _PoolHost:
    """The Ray actor that holds the run's `TaskPool`, and the first error that must stop the run."""

    def __init__(self) -> None:
        self._pool: TaskPool | None = None
        self._failure: str | None = None

    def start(self, config: Mapping[str, Any], model: str) -> None:
        self._pool = TaskPool(setup_of(config), model)

    def call(self, method: str, *arguments: object) -> Any:
        return getattr(self._pool, method)(*arguments)

    def fail(self, why: str | None) -> str | None:
        """Note an error, if one is given, and return the first."""
        self._failure = self._failure or why
        return self._failure


class _RemotePool:
    """A worker's view of the run's `TaskPool`."""

    def __init__(self) -> None:
        try:
            self.host = ray.get_actor(_POOL_ACTOR)
        except ValueError:
            raise GymwrightError("set agent_loop_manager_class to gymwright.verl.loop.Manager") from None

    def choose(self, task: Task) -> Task:
        return Task(*ray.get(self.host.call.remote("choose", task)))

    def record(self, task: Task, group: RolloutGroup, step: int | None) -> float:
        return float(ray.get(self.host.call.remote("record", task, group, step)))


class Manager(AgentLoopManagerTQ):  # type: ignore[misc]
    """Checks the tasks before the first step, and stops the run for an error that verl would only log."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if self.config.algorithm.adv_estimator != "grpo":
            logger.warning("only with adv_estimator=grpo does verl count a rollout of several segments once")
        loops = OmegaConf.load(self.config.actor_rollout_ref.rollout.agent.agent_loop_config_path)
        [setup] = [_plain(loop.setup) for loop in loops if loop.name == AGENT_NAME]
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        placement = {"name": _POOL_ACTOR, "num_cpus": 0, "scheduling_strategy": here}
        self._host = ray.remote(_PoolHost).options(**placement).remote()
        ray.get(self._host.start.remote(setup, self.config.actor_rollout_ref.model.path))

    def generate_sequences(self, prompts: Any) -> None:
        if failure := ray.get(self._host.fail.remote(None)):
            raise GymwrightError(failure)
        super().generate_sequences(prompts)


@dataclass
class _Sampler:
    """One rollout's requests. They share an id, so that verl sends them to one server's cache."""

    client: Any
    parameters: Mapping[str, Any]
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    versions: list[int] = field(default_factory=list)
    """The steps whose weights sampled it, by which verl judges how stale it is."""

    async def __call__(self, prompt: Sequence[int], max_tokens: int, *, ends: list[int]) -> Tokens:
        parameters = {**self.parameters, "max_tokens": max_tokens, "stop_token_ids": ends}
        output = await self.client.generate(self.name, prompt_ids=list(prompt), sampling_params=parameters)
        if output.stop_reason in ("aborted", "abort"):
            raise ChatError("verl's server aborted the reply")
        known = (output.extra_fields.get(f"{end}_global_steps") for end in ("min", "max"))
        self.versions += [step for step in known if step is not None]
        return Tokens(prompt, output.token_ids, output.log_probs or None)


_collectors: dict[str, asyncio.Task[Collector]] = {}
_forming: dict[str, tuple[list[_Sampler], asyncio.Task[RolloutGroup]]] = {}
"""The groups whose rollouts verl is starting, by their prompt's id."""


class AgentLoop(AgentLoopBase):  # type: ignore[misc]
    """Plays one of verl's rollouts, as part of its group. verl makes an instance for each."""

    def __init__(self, *arguments: Any, setup: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._setup = setup

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> list[Any]:
        """Return an output for each segment, or none for an invalid rollout, so no baseline has it."""
        if "session_id" not in row:
            raise GymwrightError("verl's older trainer cannot leave a rollout out; set trainer.use_v1=true")
        task, uid, step = task_of(row["extra_info"]), row["uid"], row["global_steps"]
        # verl starts a prompt's rollouts together, so all of them get here before the new task first runs.
        if uid not in _forming:
            _forming[uid] = [], asyncio.create_task(self._play(uid, task, step))
        samplers, playing = _forming[uid]
        place = len(samplers)
        samplers.append(sampler := _Sampler(self.server_manager, sampling_params))
        group = await asyncio.shield(playing)
        rewards = group.valid if task.is_held_out else group.trainable
        if not (rewards or place or task.is_held_out):
            raise GroupDropped(f"{len(group.valid)} of its {len(samplers)} rollouts are valid")
        if place not in rewards:
            return []
        rollout, versions = group.rollouts[place], sampler.versions or [step]
        return [_output(segment, rollout, rewards[place], versions) for segment in rollout.segments]

    async def _play(self, uid: str, task: Task, step: int) -> RolloutGroup:
        samplers = _forming.pop(uid)[0]
        pool = await asyncio.to_thread(_RemotePool)
        try:
            collector = await attempt_once(
                _collectors, AGENT_NAME, lambda: asyncio.to_thread(self._collector, pool)
            )
            return await collector.play(task, [partial(each, ends=collector.ends) for each in samplers], step)
        except Exception as error:
            await pool.host.fail.remote(str(getattr(error, "cause", None) or error))
            raise

    def _collector(self, pool: _RemotePool) -> Collector:
        rollout = self.rollout_config
        return Collector(
            setup_of(_plain(self._setup)),
            self.tokenizer,
            max_tokens=rollout.response_length,
            context_tokens=rollout.max_model_len or rollout.prompt_length + rollout.response_length,
            template_options=dict(self.apply_chat_template_kwargs),
            pool=pool,
        )


def _output(segment: Segment, rollout: Rollout, reward: float, versions: Sequence[int]) -> Any:
    columns = segment.columns()
    return AgentLoopOutput(
        prompt_ids=columns["prompt_ids"],
        response_ids=columns["completion_ids"],
        response_mask=columns["env_mask"],
        response_logprobs=columns["logprobs"],
        reward_score=reward,
        num_turns=len(rollout.messages),
        metrics=AgentLoopMetrics(
            generate_sequences=rollout.seconds.get("model", 0),
            tool_calls=rollout.seconds.get("tools", 0),
            compute_score=rollout.seconds.get("grading", 0),
        ),
        extra_fields={
            "reward_extra_info": {"score": reward, "acc": reward},
            "min_global_steps": min(versions),
            "max_global_steps": max(versions),
        },
    )


def _plain(config: Any) -> Any:
    return OmegaConf.to_container(config, resolve=True)
