"""What a training run achieved."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from gymwright.trl.background import background
from gymwright.trl.rewards import Rewards, environment_reward


@dataclass(frozen=True)
class HeldOut:
    reward: float | None
    """The mean over graded rollouts. None if all were invalid."""
    samples: int
    invalid: int

    @classmethod
    def from_metrics(cls, metrics: Mapping[str, float], samples: int) -> Self:
        """TRL's `eval_reward` is a mean of batch means, which is off when batches differ in size."""
        total, graded, rollouts = (
            metrics[f"eval_environment/{key}"] for key in ("total", "graded", "rollouts")
        )
        return cls(total / graded if graded else None, samples, round(samples * (1 - graded / rollouts)))

    def __str__(self) -> str:
        mean = "none" if self.reward is None else f"{self.reward:.3f}"
        return f"{mean}  ({self.samples} samples, {self.invalid} invalid)"


@dataclass(frozen=True)
class Report:
    before: HeldOut | None
    after: HeldOut | None
    steps: int
    seconds: float
    seconds_waiting: float
    """The part of `seconds` in which the trainer waited on environments."""
    tasks_left_out: int
    output: str

    @property
    def gain(self) -> float | None:
        if (
            self.before is None
            or self.after is None
            or self.before.reward is None
            or self.after.reward is None
        ):
            return None
        return self.after.reward - self.before.reward

    def __str__(self) -> str:
        share = self.seconds_waiting / self.seconds if self.seconds else 0.0
        lines = {
            "Held-out reward before": self.before or "not measured",
            "Held-out reward after": self.after or "not measured",
            "Steps": self.steps,
            "Time": f"{self.seconds:.0f} s",
            "Waiting on environments": f"{self.seconds_waiting:.1f} s ({share:.1%})",
            "Saved in": self.output,
        }
        return "\n".join(f"{label + ':':<26}{value}" for label, value in lines.items())


class Tally:
    """The environment's reward, logging what the report needs. Metrics are kept in checkpoints."""

    __name__ = "environment"

    def __init__(self, transform: Callable[[Rewards], Rewards] | None) -> None:
        self._transform = transform
        self._waited = background().waited

    def __call__(self, log_metric: Callable[[str, float], None], **batch: Any) -> Rewards:
        rewards = environment_reward(log_metric=log_metric, **batch)
        graded = [reward for reward in rewards if reward is not None]
        log_metric("environment/total", sum(graded))
        log_metric("environment/graded", len(graded))
        log_metric("environment/rollouts", len(rewards))
        earlier, self._waited = self._waited, background().waited
        log_metric("environment/wait_seconds", self._waited - earlier)
        return self._transform(rewards) if self._transform else rewards


def evaluation_at(step: int, history: Iterable[Mapping[str, Any]], samples: int) -> HeldOut | None:
    found = [entry for entry in history if entry["step"] == step and "eval_environment/total" in entry]
    return HeldOut.from_metrics(found[-1], samples) if found else None
