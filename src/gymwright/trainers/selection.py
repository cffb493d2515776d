"""Choosing a run's tasks: those that are fit to train on, and those that are held out."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial

from gymwright.audit.history import StoreFolder, audit_doubt
from gymwright.audit.screening import UntouchedScreen, tasks_with_findings
from gymwright.core.errors import GymwrightError
from gymwright.core.gym import Gym
from gymwright.rollouts.connection import Connection
from gymwright.rollouts.references import failing_tasks
from gymwright.runs import TaskSelection

logger = logging.getLogger(__name__)


def check_weights(weights: Sequence[float], count: int) -> None:
    """Raise `GymwrightError` unless there is one positive weight for each of `count` targets."""
    if len(weights) != count or not all(0 < weight < math.inf for weight in weights):
        raise GymwrightError(f"give one positive --weight for each of the {count} targets")


def warn_if_unaudited(gym: Gym, store: StoreFolder) -> None:
    """Warn unless the store has a clean audit of this grader."""
    if doubt := audit_doubt(gym.info, store):
        logger.warning("%s may pay for hacks: %s; see gymwright audit", gym.info.name, doubt)


async def chosen_tasks(
    gym: Gym, split: str, selection: TaskSelection | None, most: int | None
) -> Sequence[int]:
    """Return the first `most` tasks of a split, or of a selection from it. Raises `GymwrightError`."""
    if not selection:
        indices: Sequence[int] = range(await gym.num_tasks(split))[:most]
    elif (selected := selection.of(gym.info)).split == split:
        indices = [await gym.locate(split, index) for index in selected.indices[:most]]
    else:
        raise GymwrightError(f"the selection is from the split {selected.split!r}, and not from {split!r}")
    if not indices:
        raise GymwrightError(f"no task of {gym.info.name} is selected from its split {split!r}")
    return indices


def fit_tasks(
    connection: Connection, indices: Sequence[int], screen: UntouchedScreen | None, store: StoreFolder
) -> list[int]:
    """Return the tasks that pass their check. With a screen, flawed tasks are left out too. Blocks."""
    finders: list[Callable[[Sequence[int]], set[int]]] = [partial(failing_tasks, connection)]
    if screen:
        finders = [partial(tasks_with_findings, connection, folder=store), *finders, screen.before_run]
    for find in finders:
        unfit = find(indices)
        indices = [index for index in indices if index not in unfit]
    return list(indices)


async def held_out_tasks(
    gym: Gym, training_split: str, split: str | None, most: int
) -> tuple[str, list[int]] | None:
    """Return the held-out split and up to `most` of its tasks, or None if there are none.

    By default the split is the first of type test, or else of type validation.
    """
    if not most:
        return None
    if split == training_split:
        logger.warning("%s is measured on %r, which it trains on: that is not held out", gym.info.name, split)
    others = [each for each in await gym.splits() if each.name != training_split]
    by_kind = [each.name for kind in ("test", "validation") for each in others if each.type == kind]
    for name in [split] if split else by_kind:
        if count := await gym.num_tasks(name):
            # Spread over the split, since tasks are often listed by kind or difficulty.
            return name, sorted({number * count // most for number in range(most)})
    logger.warning("%s has no held-out tasks, so its reward before and after is not measured", gym.info.name)
    return None
