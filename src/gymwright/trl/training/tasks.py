"""Loading and checking a plan's targets, and choosing its training and held-out tasks."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from gymwright.audit.history import audit_doubt
from gymwright.audit.screening import UntouchedScreen, tasks_with_findings
from gymwright.cluster import RayGym
from gymwright.core.errors import GymwrightError
from gymwright.core.gym import Gym
from gymwright.core.world import TaskRef
from gymwright.distributed import ranks
from gymwright.interop.target import ForeignTarget
from gymwright.rollouts.connection import Connection
from gymwright.rollouts.references import failing_tasks
from gymwright.sandbox.admission import LIMIT_VARIABLE, sandbox_limit, sandboxed_episodes
from gymwright.targets import Target, load, local_path
from gymwright.trl.spec import Mix, OpenRewardSpec
from gymwright.trl.training.agreement import check_alike
from gymwright.trl.training.plan import Plan
from gymwright.utils.background import background

logger = logging.getLogger(__name__)

_SELECTION = ("split", "num_tasks", "indices", "selection")


def preload(target: Target, plan: Plan) -> Target:
    """Load a folder, a data file or another framework's tasks once, for both training and evaluation."""
    if ForeignTarget.read(target) or plan.load_options.get("ray"):
        return load(target, **plan.load_options, **_access(plan))
    path = local_path(target)
    is_slow = path.suffix != ".py" if path else str(target).startswith(("hf:", "reasoning-gym:"))
    return load(target, **plan.load_options) if is_slow else target


def check_targets(plan: Plan) -> None:
    """Raise `GymwrightError` for a bad target, split or weight, and warn of unaudited graders."""

    async def reach(target: Target) -> None:
        async with load(target, **_access(plan)) as gym:
            for split in filter(None, (plan.spec.get("split", "train"), plan.eval_split)):
                await gym.check_split(split)
            if doubt := audit_doubt(gym.info, plan.store):
                logger.warning("%s may pay for hacks: %s; see gymwright audit", gym.info.name, doubt)

    if plan.weights:
        _check_weights(plan.weights, len(plan.targets))
    for target in plan.targets:
        background().run(reach(target))


def _check_weights(weights: Sequence[float], count: int) -> None:
    if len(weights) != count or not all(0 < weight < math.inf for weight in weights):
        raise GymwrightError(f"give one positive --weight for each of the {count} targets")


def _access(plan: Plan) -> dict[str, Any]:
    return {key: plan.spec.get(key) for key in ("env_name", "api_key", "author_key")}


@dataclass(frozen=True)
class TrainingTasks:
    """The tasks to train on and to hold out, and how many were left out."""

    train: Mix
    held_out: Mix | None
    left_out: int
    """How many were left out before the run."""
    screens: Mapping[str, UntouchedScreen]
    """What screens each environment's remaining tasks as they are drawn. Empty if flawed ones are kept."""

    def count_left_out(self) -> int:
        """Return how many tasks have been left out, before the run or since. Every rank calls this."""
        own = {(name, task) for name, screen in self.screens.items() for task in screen.found_late}
        return self.left_out + len({each for part in ranks.gather(own) for each in part})

    def held_out_samples(self, config: Any) -> int:
        """Return how many rollouts one evaluation has."""
        group: int = config.num_generations_eval or config.num_generations
        return len(self.held_out.rows) * group if self.held_out else 0


def gather_tasks(plan: Plan, closing: ExitStack, **settings: Any) -> TrainingTasks:
    """Make each target's specs, without the tasks that are flawed or fail their check.

    The plan overrules `settings`, which are for each.
    """
    settings = {"include_metadata": False, "concurrent": True, **settings, **plan.spec}
    unselected = {key: value for key, value in settings.items() if key not in _SELECTION}
    train: dict[str, OpenRewardSpec] = {}
    held_out: dict[str, OpenRewardSpec] = {}
    screens: dict[str, UntouchedScreen] = {}
    left_out = 0
    for target in plan.targets:
        spec = closing.enter_context(OpenRewardSpec(target, **settings))
        gym = background().run(spec.connection.gym())
        name = gym.info.name if gym.info.name not in train else f"{gym.info.name}-{len(train)}"
        if split := background().run(_held_out_split(gym, spec.connection.options.split, plan)):
            count = background().run(gym.num_tasks(split))
            # Spread over the split, since tasks are often listed by kind or difficulty.
            indices = sorted({i * count // plan.eval_tasks for i in range(plan.eval_tasks)})
            held_out[name] = closing.enter_context(
                OpenRewardSpec(target, split=split, indices=indices, **unselected)
            )
        check_alike(f"tasks of {name}", (spec.rows, held_out[name].rows if split else None))
        if not plan.keep_flawed:
            screens[name] = UntouchedScreen(spec.connection)
        train[name], left_out = spec, left_out + _leave_out_unfit(spec, plan, screens.get(name))
    weights = dict(zip(train, plan.weights, strict=True)) if plan.weights else None
    return TrainingTasks(
        Mix(train, weights, seed=settings["seed"]), Mix(held_out) if held_out else None, left_out, screens
    )


def _leave_out_unfit(spec: OpenRewardSpec, plan: Plan, screen: UntouchedScreen | None) -> int:
    """Remove the rows of tasks that fail their check, and return how many tasks that was.

    With a screen, flawed tasks are removed too.
    """
    finders: list[Callable[[Sequence[int]], set[int]]] = [partial(failing_tasks, spec.connection)]
    if screen:
        with_findings = partial(tasks_with_findings, spec.connection, folder=plan.store)
        finders = [with_findings, *finders, screen.before_run]
    count = 0
    for find in finders:
        unfit = find([row["task_index"] for row in spec.rows])
        spec.rows[:] = [row for row in spec.rows if row["task_index"] not in unfit]
        count += len(unfit)
    return count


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


def check_batch_fits(tasks: TrainingTasks, config: Any) -> None:
    """Raise `GymwrightError` unless a batch can be filled and kept open, since training would wait for
    itself.
    """
    needed, count = config.generation_batch_size // config.num_generations, len(tasks.train.rows)
    if count < needed:
        raise GymwrightError(f"one batch takes {needed} tasks, but there are {count}; lower the batch size")
    held_out = config.per_device_eval_batch_size * config.world_size if tasks.held_out else 0
    for spec in tasks.train.specs.values():
        task = TaskRef(spec.connection.options.split, spec.rows[0]["task_index"])
        background().run(_check_capacity(spec.connection, task, max(config.generation_batch_size, held_out)))


async def _check_capacity(connection: Connection, task: TaskRef, batch: int) -> None:
    gym, problem = await connection.gym(), f"a batch keeps {batch} episodes open, but"
    if isinstance(gym, RayGym):
        if not gym.is_local:  # each node has its own limit, and more nodes may come
            return
        if (room := gym.capacity_for((await gym.needs(task)).resources)) is not None and room < batch:
            raise GymwrightError(f"{problem} this machine has room for {room}; pass --ray-cpus 0")
    if batch > sandbox_limit():
        async with connection.started(task) as episode:
            if sandboxed_episodes() or episode.workspace:
                raise GymwrightError(
                    f"{problem} this host may have {sandbox_limit()} sandboxes; raise {LIMIT_VARIABLE}"
                )
