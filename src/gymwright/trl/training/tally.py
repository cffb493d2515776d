"""The reward function of `gymwright train`."""

from collections.abc import Callable
from typing import Any

from gymwright.core.outcome import Graded, Outcome
from gymwright.trl import ranks
from gymwright.trl.background import background
from gymwright.trl.curriculum import SignalSampler
from gymwright.trl.harnessed import Harnessed
from gymwright.trl.rewards import Rewards, environment_reward


class Tally:
    """The environment's reward, logging what the report needs. Metrics are kept in checkpoints."""

    __name__ = "environment"

    def __init__(
        self,
        held_out_samples: int,
        transform: Callable[[Rewards], Rewards] | None,
        sampler: SignalSampler | None,
    ) -> None:
        self.rollouts = self.invalid = 0
        self._held_out_samples, self._transform, self._sampler = held_out_samples, transform, sampler
        self._waited = background().waited

    def __call__(self, log_metric: Callable[[str, float], None], **batch: Any) -> Rewards:
        if is_harnessed := "harness_reward" in batch:
            rewards = Harnessed.reward_funcs(log_metric=log_metric, **batch)
            outcomes, group_scores = [each.outcome for each in batch["rollout"]], batch["group_score"]
        else:
            rewards = environment_reward(log_metric=log_metric, **batch)
            outcomes = [adapter.outcome for adapter in batch["environments"]]
            group_scores = [adapter._current.group_score for adapter in batch["environments"]]
        if self._sampler:
            self._sampler.observe(batch, rewards)
        whole = ranks.gather_batch(list(map(_at_declared_floor, rewards, outcomes, group_scores)))
        if is_harnessed:  # `environment_reward` logs this itself
            log_metric("environment/invalid_share", whole.count(None) / len(whole))
        self._count(whole, log_metric)
        return self._transform(rewards) if self._transform else rewards

    def _count(self, rewards: Rewards, log_metric: Callable[[str, float], None]) -> None:
        graded = [reward for reward in rewards if reward is not None]
        self.rollouts += len(rewards)
        self.invalid += len(rewards) - len(graded)
        earlier, self._waited = self._waited, background().waited
        log_metric("environment/total", sum(graded))
        log_metric("environment/graded", len(graded))
        log_metric("environment/rollouts", len(rewards))
        log_metric("environment/held_out_samples", self._held_out_samples)
        log_metric("environment/wait_seconds", self._waited - earlier)


def _at_declared_floor(reward: float | None, outcome: Outcome, group_score: float) -> float | None:
    """Training may lower the floor, and "before" and "after" must share one scale."""
    return outcome.reward if isinstance(outcome, Graded) and outcome.floored and not group_score else reward
