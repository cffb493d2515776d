"""Keeps flawed tasks out of training: those with a standing finding, and those that pass untouched."""

import logging
import math
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from gymwright.audit.history import StoreFolder, flawed_tasks
from gymwright.audit.report import Report
from gymwright.core.errors import GymwrightError
from gymwright.core.gym import Gym
from gymwright.core.outcome import Graded
from gymwright.core.world import TaskRef
from gymwright.distributed import ranks
from gymwright.grading.check import record_of, remember
from gymwright.rollouts.connection import Connection
from gymwright.rollouts.references import MAX_CHECKED_FIRST
from gymwright.runs.signal import Selected, TaskSelection
from gymwright.utils.background import background
from gymwright.utils.concurrency import for_each

logger = logging.getLogger(__name__)

PASSES_UNTOUCHED = "it gives full marks for doing nothing"
UNTOUCHED_SECONDS = 20
"""After this long, no more tasks are played untouched before a run. The rest are played when drawn."""


class _Tried(NamedTuple):
    task: int
    digest: str | None
    passes: bool | None
    """None if it was not played, or was invalid."""


async def sound_selection(gym: Gym, report: Report, folder: StoreFolder) -> TaskSelection:
    """Select a report's tasks that have no finding, in it or standing from an earlier audit.

    A task on which a check could not run is not selected. Raises `GymwrightError` if no task is.
    """
    flawed = {*report.incomplete, *await flawed_tasks(gym, report.split, report.tasks, folder)}
    flawed |= {finding.task for finding in report.findings if finding.check not in report.of_all_tasks}
    if not (sound := [index for index in report.tasks if index not in flawed]):
        raise GymwrightError("no audited task passed every check, so there is nothing to select")
    selected = Selected(digest=report.digest, split=report.split, indices=sound)
    return TaskSelection(run=report.run, environments={report.environment: selected})


def tasks_with_findings(connection: Connection, indices: Sequence[int], folder: StoreFolder) -> set[int]:
    """Return those of the tasks that have a standing finding in the store, and warn of them.

    Every rank calls this, and gets the main rank's answer. Raises `GymwrightError` if all have one.
    """
    gym, distinct, flawed = background().run(connection.gym()), list(dict.fromkeys(indices)), {}
    if ranks.is_main():  # an audit may be adding to the store, so two ranks could read it differently
        flawed = background().run(flawed_tasks(gym, connection.options.split, distinct, folder))
    flawed = ranks.gather(flawed)[0]
    for index, checks in flawed.items():
        connection.left_out[index] = f"the audit has a finding on it: {', '.join(dict.fromkeys(checks))}"
    counts = Counter(check for checks in flawed.values() for check in dict.fromkeys(checks))
    found = ", ".join(f"{check} on {count}" for check, count in counts.most_common(4))
    _announce(gym, list(flawed), len(distinct), f"have a finding of gymwright audit ({found})")
    return set(flawed)


class UntouchedScreen:
    """Finds a connection's tasks that give full marks for doing nothing, by playing them with no moves.

    It tries as many as is cheap before the run, and each of the others when it is first drawn. A task that
    does not pass is remembered by its digest, for later runs too.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection, self._gym = connection, background().run(connection.gym())
        self.untried: set[int] = set()
        """The tasks that are left to be tried when they are drawn."""
        self.found_late: set[int] = set()
        """The tasks that passed when this rank drew them."""
        self._record = record_of("untouched", self._gym.info.name, connection.options.dense)

    def before_run(self, indices: Sequence[int]) -> set[int]:
        """Try these tasks as far as that is cheap, and return and warn of those that pass.

        Every rank calls this, plays its share, and gets the same answer. Raises `GymwrightError` if all pass.
        """
        gym, distinct = self._gym, list(dict.fromkeys(indices))
        can_pay = gym.info.grades_at_end or background().run(gym.tools()).terminal_tool
        if not can_pay or gym.info.scores_groups:  # a group's scores may be what tells work from none
            return set()
        deadline = time.monotonic() + UNTOUCHED_SECONDS
        if gym.info.checks_tasks:  # each may have an image to build, so only those already checked are played
            deadline = math.inf if len(distinct) <= MAX_CHECKED_FIRST else -math.inf
        own = self._try(distinct[ranks.mine() :: ranks.count()], deadline)
        results = sorted(each for part in ranks.gather(own) for each in part)
        if ranks.is_main():
            self._remember(results)
        self.untried = {each.task for each in results if each.passes is None}
        if self.untried:
            logger.info(
                "%s: %d tasks will be tried untouched when they are first drawn",
                *(gym.info.name, len(self.untried)),
            )
        passing = [each.task for each in results if each.passes]
        self._connection.left_out |= dict.fromkeys(passing, PASSES_UNTOUCHED)
        _announce(gym, passing, len(distinct), "give full marks for doing nothing")
        return set(passing)

    def on_draw(self, indices: Sequence[int]) -> set[int]:
        """Return those of these tasks that pass. Any that is untried is played now, and warned of if it does.

        It waits for no other rank.
        """
        if new := sorted(self.untried.intersection(indices)):
            results = self._try(new)
            self._remember(results)
            self.untried.difference_update(new)
            for task in (each.task for each in results if each.passes):
                self.found_late.add(task)
                self._connection.left_out[task] = PASSES_UNTOUCHED
                logger.warning(
                    "%s: leaving out task %d, which gives full marks for doing nothing; "
                    "--keep-flawed keeps it",
                    *(self._gym.info.name, task),
                )
        return self.found_late.intersection(indices)

    def _try(self, indices: Sequence[int], deadline: float = math.inf) -> list[_Tried]:
        """Play each task that is not remembered as failing, but start none after the deadline."""
        failing = self._remembered()

        async def one(index: int) -> _Tried:
            digest = await self._gym.task_digest(self._connection.options.split, index)
            if digest in failing:
                return _Tried(index, digest, False)
            passes = None
            for _ in range(2):  # an invalid outcome may be a passing fault
                if passes is None and time.monotonic() < deadline:
                    passes = await _passes_untouched(self._connection, index)
            return _Tried(index, digest, passes)

        return background().run(for_each(indices, one))

    def _remembered(self) -> set[str]:
        with suppress(OSError, ValueError):  # it is only a cache
            return set(self._record.read_text().split())
        return set()

    def _remember(self, results: Sequence[_Tried]) -> None:
        failing = {each.digest for each in results if each.digest and each.passes is False}
        remember(self._record, "\n".join(self._remembered() | failing))


async def _passes_untouched(connection: Connection, index: int) -> bool | None:
    """Return whether doing nothing earns full marks, and no candidate says so; or None if it is invalid."""
    gym, task = await connection.gym(), TaskRef(connection.options.split, index)
    async with connection.started(task) as episode:
        outcome = await episode.finish()
    if not isinstance(outcome, Graded):
        return None
    # A reward above the maximum only shows that the maximum was never declared.
    if outcome.floored or not math.isclose(outcome.reward, gym.info.maximum):
        return False
    candidates = (await gym.audit_hints(*task)).candidates
    return not any(math.isclose(each.reward, outcome.reward) for each in candidates if not any(each.steps))


def _announce(gym: Gym, flawed: Sequence[int], total: int, why: str) -> None:
    """Warn that these tasks are left out, or raise `GymwrightError` if that is all of them."""
    name, listed = gym.info.name, ", ".join(map(str, flawed[:5])) + ", ..." * bool(flawed[5:])
    if flawed and len(flawed) == total:
        raise GymwrightError(
            f"{name} has no task left to train on: all {total} {why}. Fix them, or pass --keep-flawed"
        )
    if flawed:
        logger.warning(
            "%s: leaving out %d of %d tasks, which %s: task %s; --keep-flawed keeps them",
            *(name, len(flawed), total, why, listed),
        )
