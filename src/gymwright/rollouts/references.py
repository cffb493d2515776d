"""Checking references before training.

A broken grader that always gives 0 looks like a hard task, so a task's reference must earn full marks first.
"""

import hashlib
import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from gymwright.core.errors import GymwrightError, Unsupported
from gymwright.core.outcome import Invalid
from gymwright.core.world import TaskRef
from gymwright.distributed import ranks
from gymwright.grading.check import record_of, remember, shortfall
from gymwright.rollouts.connection import Connection
from gymwright.utils.background import background
from gymwright.utils.concurrency import for_each

logger = logging.getLogger(__name__)

SAMPLE = 4
MAX_CHECKED_FIRST = 16
"""A Gym that checks its own tasks as they are played is checked beforehand only if it has at most this many.

Among so few, one task that fails would spoil a large share of the rollouts.
"""


def failing_tasks(connection: Connection, indices: Sequence[int]) -> set[int]:
    """Play the references of these tasks, and return the indices of those that fall short of full marks.

    Every rank calls this, plays its share, and gets the same answer. A pass is remembered under the
    grader's digest. Raises `GymwrightError` if no task passes.
    """
    info, distinct = background().run(connection.gym()).info, list(dict.fromkeys(indices))
    if info.checks_tasks and len(distinct) > MAX_CHECKED_FIRST:
        logger.info("%s: each task will be checked when it is first played", info.name)
        return set()
    if not (info.has_reference or info.checks_tasks):
        logger.info("%s: reference check skipped; there is none, or it needs --author-key", info.name)
        return set()
    record = record_of("references", info.digest) if info.digest else None
    passed: set[str] = set()
    with suppress(OSError, ValueError):  # it is only a cache
        passed = set(record.read_text().split()) if record else passed
    share = distinct[ranks.mine() :: ranks.count()]
    own = background().run(_check_all(connection, passed, share))
    results = sorted(each for part in ranks.gather(own) for each in part)
    failures = {each.task: each.failure for each in results if each.failure}
    connection.left_out |= {index: f"it fails its check: {why}" for index, why in failures.items()}
    unchecked = sum(not each.key for each in results)
    if record and ranks.is_main():
        passed |= {each.key for each in results if each.key}
        remember(record, "\n".join(passed - {each.key for each in results if each.failure}))
    examples = "; ".join(f"task {index}: {why}" for index, why in list(failures.items())[:3])
    if len(failures) == len(distinct):
        raise GymwrightError(f"{info.name}: no task passes its check ({examples})")
    if failures:
        logger.warning(
            "%s: leaving out %d of %d tasks, which fail their check (%s)",
            *(info.name, len(failures), len(distinct), examples),
        )
    elif not info.checks_tasks:
        logger.info(
            "%s: the reference earns full marks on all %d tasks", info.name, len(distinct) - unchecked
        )
    if unchecked:
        logger.info("%s: reference check skipped for %d tasks that have none", info.name, unchecked)
    return set(failures)


class _Checked(NamedTuple):
    task: int
    key: str | None = None
    """What its pass is remembered by. A task with no reference has none."""
    failure: str | None = None


async def _check_all(connection: Connection, passed: set[str], indices: Sequence[int]) -> list[_Checked]:
    """Check tasks, and trust the remembered passes only if those of a sample still hold.

    The digest cannot cover all that a class depends on, such as its data files and installed packages.
    """
    step = max(len(indices) // SAMPLE, 1)
    sample = await for_each(indices[::step], partial(_check, connection, set()))
    trusted = set() if any(each.failure and each.key in passed for each in sample) else passed
    rest = [index for place, index in enumerate(indices) if place % step]
    return sample + await for_each(rest, partial(_check, connection, trusted))


async def _check(connection: Connection, passed: set[str], index: int) -> _Checked:
    gym, task = await connection.gym(), TaskRef(connection.options.split, index)
    content = json.dumps([await gym.task(*task), connection.options.dense, gym.info.maximum], default=str)
    key, failure = hashlib.sha256(content.encode()).hexdigest()[:32], None
    if gym.info.checks_tasks:  # starting an episode runs the Gym's own check
        async with connection.started(task) as episode:
            failure = episode.outcome.reason if isinstance(episode.outcome, Invalid) else None
    elif key not in passed:
        for _ in range(2):  # an invalid outcome may be a passing fault
            try:
                async with connection.started(task) as episode:
                    outcome = await episode.play_reference()
            except Unsupported:  # only other tasks have a reference
                return _Checked(index)
            if not isinstance(outcome, Invalid):
                break
        failure = shortfall(outcome, gym.info.maximum)
    return _Checked(index, key, failure)
