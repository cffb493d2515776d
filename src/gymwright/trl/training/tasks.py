"""The training and held-out tasks of a plan."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from gymwright.core.gym import Gym
from gymwright.trl.background import background
from gymwright.trl.mix import Mix
from gymwright.trl.spec import OpenRewardSpec
from gymwright.trl.training.agreement import check_alike
from gymwright.trl.training.plan import Plan
from gymwright.trl.training.references import failing_tasks

logger = logging.getLogger(__name__)

_SELECTION = ("split", "num_tasks", "indices", "selection")


@dataclass(frozen=True)
class Tasks:
    train: Mix
    held_out: Mix | None
    left_out: int

    def held_out_samples(self, config: Any) -> int:
        """How many rollouts one evaluation has."""
        group: int = config.num_generations_eval or config.num_generations
        return len(self.held_out.rows) * group if self.held_out else 0


def gather_tasks(plan: Plan, closing: ExitStack, **settings: Any) -> Tasks:
    """`settings` are arguments for each spec, which the plan's own overrule."""
    settings = {"include_metadata": False, "concurrent": True, **settings, **plan.spec}
    unselected = {key: value for key, value in settings.items() if key not in _SELECTION}
    train: dict[str, OpenRewardSpec] = {}
    held_out: dict[str, OpenRewardSpec] = {}
    left_out = 0
    for target in plan.targets:
        spec = closing.enter_context(OpenRewardSpec(target, **settings))
        gym = background().run(spec.source.gym())
        name = gym.info.name if gym.info.name not in train else f"{gym.info.name}-{len(train)}"
        if split := background().run(_held_out_split(gym, spec.source.settings.split, plan)):
            count = background().run(gym.num_tasks(split))
            # Spread over the split, since tasks are often listed by kind or difficulty.
            indices = sorted({i * count // plan.eval_tasks for i in range(plan.eval_tasks)})
            held_out[name] = closing.enter_context(
                OpenRewardSpec(target, split=split, indices=indices, **unselected)
            )
        check_alike(f"tasks of {name}", (spec.rows, held_out[name].rows if split else None))
        failing = failing_tasks(spec.source, [row["task_index"] for row in spec.rows])
        spec.rows[:] = [row for row in spec.rows if row["task_index"] not in failing]
        train[name], left_out = spec, left_out + len(failing)
    weights = dict(zip(train, plan.weights, strict=True)) if plan.weights else None
    return Tasks(Mix(train, weights, seed=settings["seed"]), Mix(held_out) if held_out else None, left_out)


async def _held_out_split(gym: Gym, training_split: str, plan: Plan) -> str | None:
    if not plan.eval_tasks:
        return None
    if plan.eval_split == training_split:
        logger.warning(
            "%s is measured on %r, which it trains on: that is not held out", gym.info.name, training_split
        )
    others = [split for split in await gym.splits() if split.name != training_split]
    by_kind = [split.name for kind in ("test", "validation") for split in others if split.type == kind]
    for name in [plan.eval_split] if plan.eval_split else by_kind:
        if await gym.num_tasks(name):
            return name
    logger.warning("%s has no held-out tasks, so its reward before and after is not measured", gym.info.name)
    return None
