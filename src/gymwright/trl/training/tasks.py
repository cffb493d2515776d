"""Loading and checking a plan's targets, and choosing its training and held-out tasks."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from gymwright.audit.screening import UntouchedScreen
from gymwright.cluster import RayGym
from gymwright.core.errors import GymwrightError
from gymwright.core.world import GymInfo, TaskRef
from gymwright.distributed import ranks
from gymwright.interop.target import ForeignTarget
from gymwright.rollouts.connection import Connection
from gymwright.sandbox.admission import LIMIT_VARIABLE, sandbox_limit, sandboxed_episodes
from gymwright.targets import Target, load, local_path
from gymwright.trainers.selection import check_weights, fit_tasks, held_out_tasks, warn_if_unaudited
from gymwright.trl.spec import Mix, OpenRewardSpec
from gymwright.trl.training.agreement import check_alike
from gymwright.trl.training.plan import Plan
from gymwright.utils.background import background

_SELECTION = ("split", "num_tasks", "indices", "selection")


def preload(target: Target, plan: Plan) -> Target:
    """Load a folder, a data file or another framework's tasks once, for both training and evaluation."""
    if ForeignTarget.read(target) or plan.load_options.get("ray") or plan.load_options.get("python"):
        return load(target, **plan.load_options, **_access(plan))
    path = local_path(target)
    is_slow = path.suffix != ".py" if path else str(target).startswith(("hf:", "reasoning-gym:", "tau:"))
    return load(target, **plan.load_options) if is_slow else target


def check_targets(plan: Plan) -> list[GymInfo]:
    """Return each target's description, and warn of unaudited graders.

    Raises `GymwrightError` for a bad target, split or weight.
    """

    async def reach(target: Target) -> GymInfo:
        async with load(target, **_access(plan)) as gym:
            for split in filter(None, (plan.spec.get("split", "train"), plan.eval_split)):
                await gym.check_split(split)
            warn_if_unaudited(gym, plan.store)
            return gym.info

    if plan.weights:
        check_weights(plan.weights, len(plan.targets))
    return [background().run(reach(target)) for target in plan.targets]


def _access(plan: Plan) -> dict[str, Any]:
    return {key: plan.spec.get(key) for key in ("env_name", "toolset", "api_key", "author_key")}


@dataclass(frozen=True)
class TrainingTasks:
    """The tasks to train on and to hold out."""

    train: Mix
    held_out: Mix | None
    screens: Mapping[str, UntouchedScreen]
    """What screens each environment's remaining tasks as they are drawn. Empty if flawed ones are kept."""

    def count_left_out(self) -> int:
        """Return how many tasks have been left out, before the run or since. Every rank calls this.

        Each rank's connections learn of the tasks that only another rank drew.
        """
        for spec in self.train.specs.values():
            for part in ranks.gather(dict(spec.connection.left_out)):
                spec.connection.left_out |= part
        return sum(len(spec.connection.left_out) for spec in self.train.specs.values())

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
    for target in plan.targets:
        spec = closing.enter_context(OpenRewardSpec(target, **settings))
        gym = background().run(spec.connection.gym())
        name = gym.info.name if gym.info.name not in train else f"{gym.info.name}-{len(train)}"
        training_split = spec.connection.options.split
        if found := background().run(held_out_tasks(gym, training_split, plan.eval_split, plan.eval_tasks)):
            held_out[name] = closing.enter_context(
                OpenRewardSpec(target, split=found[0], indices=found[1], **unselected)
            )
            held_out[name].connection.is_held_out = found[0] != training_split
        check_alike(f"tasks of {name}", (spec.rows, held_out[name].rows if found else None))
        if not plan.keep_flawed:
            screens[name] = UntouchedScreen(spec.connection)
        _leave_out_unfit(spec, plan, screens.get(name))
        train[name] = spec
    weights = dict(zip(train, plan.weights, strict=True)) if plan.weights else None
    return TrainingTasks(
        Mix(train, weights, seed=settings["seed"]), Mix(held_out) if held_out else None, screens
    )


def _leave_out_unfit(spec: OpenRewardSpec, plan: Plan, screen: UntouchedScreen | None) -> None:
    """Remove the rows of tasks that fail their check. With a screen, flawed tasks are removed too."""
    given = {row["task_index"]: None for row in spec.rows}
    fit = set(fit_tasks(spec.connection, list(given), screen, plan.store))
    spec.rows[:] = [row for row in spec.rows if row["task_index"] in fit]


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
