"""What a training run achieved."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from gymwright.runs.records import Measurement


@dataclass(frozen=True)
class HeldOut:
    """One measurement of the reward on held-out tasks."""

    reward: float | None
    """The mean over graded rollouts. None if all were invalid."""
    samples: int
    invalid: int

    def at(self, step: int) -> Measurement:
        """Return it as a store keeps it."""
        return Measurement(step, self.reward, self.samples, self.invalid)

    def __str__(self) -> str:
        mean = "none" if self.reward is None else f"{self.reward:.3f}"
        return f"{mean}  ({self.samples} samples, {self.invalid} invalid)"


@dataclass(frozen=True)
class TrainingReport:
    """What a training run achieved, and what it cost."""

    before: HeldOut | None
    after: HeldOut | None
    steps: int
    rollouts: int
    """How many all ranks played in this launch, held-out ones included."""
    invalid: int
    seconds: float
    seconds_waiting: float
    """The part of `seconds` in which the trainer waited on environments; of the rank that waited most."""
    tasks_left_out: int
    output: str
    run: str | None = None
    """The run's id in the store."""

    @property
    def gain(self) -> float | None:
        """The held-out reward after training less that before, or None if either is missing."""
        before, after = (side.reward if side else None for side in (self.before, self.after))
        return None if before is None or after is None else after - before

    def __str__(self) -> str:
        share = self.seconds_waiting / self.seconds if self.seconds else 0.0
        lines = {
            "Held-out reward before": self.before or "not measured",
            "Held-out reward after": self.after or "not measured",
            "Steps": self.steps,
            "Invalid rollouts": f"{self.invalid} of {self.rollouts}",
            "Time": f"{self.seconds:.0f} s",
            "Waiting on environments": f"{self.seconds_waiting:.1f} s ({share:.1%})",
            "Saved in": self.output,
        } | ({"Stored as run": self.run} if self.run else {})
        return "\n".join(f"{label + ':':<26}{value}" for label, value in lines.items())


def mean_and_invalid_share(metrics: Mapping[str, float], prefix: str) -> tuple[float | None, float]:
    """Return both from logged totals.

    TRL's own `reward` averages batch means, which is off if sizes differ.
    """
    total, graded, rollouts = (
        metrics[f"{prefix}environment/{key}"] for key in ("total", "graded", "rollouts")
    )
    return total / graded if graded else None, 1 - graded / rollouts


def evaluation_at(step: int, history: Iterable[Mapping[str, Any]]) -> HeldOut | None:
    """Return the last evaluation that a trainer's log has at this step, if any."""
    found = [entry for entry in history if entry["step"] == step and "eval_environment/total" in entry]
    if not found:
        return None
    mean, invalid_share = mean_and_invalid_share(found[-1], "eval_")
    samples = round(found[-1]["eval_environment/held_out_samples"])
    return HeldOut(mean, samples, round(samples * invalid_share))
