"""Grading a run again with no model. The result is a new run, so the old verdicts stay."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from gymwright.core.episode import Episode
from gymwright.core.errors import GymwrightError
from gymwright.core.gym import Gym
from gymwright.core.outcome import Invalid
from gymwright.core.secrets import Redactor
from gymwright.harness import Rollout
from gymwright.rollouts import run_group
from gymwright.runs.evaluation import Evaluation, Watcher
from gymwright.runs.groups import Summary, groups_of, mean_reward
from gymwright.runs.records import Origin, Row, StoredRun
from gymwright.runs.replay import DIVERGED, Replay
from gymwright.runs.store import Store
from gymwright.runs.verdicts import changed_scores, scores_of
from gymwright.runs.writer import RunWriter, origin_of
from gymwright.utils.concurrency import for_each


class Change(NamedTuple):
    """A rollout whose reward or verdicts changed."""

    rollout: int
    """Its id in the run that was regraded."""
    task: int
    sample: int
    before: float | None
    after: float | None
    verdicts: dict[str, tuple[float | None, float | None]]
    """The scores that changed, before and after. None stands for one that is missing or was skipped."""
    reason: str | None
    """Why it is now invalid."""


@dataclass(frozen=True)
class Regraded:
    """The summary of the new run, and how it differs from the old one."""

    summary: Summary
    parent: str
    mean_before: float | None
    changes: Sequence[Change]
    diverged: int


async def regrade(
    store: Store,
    run: StoredRun,
    gyms: Gym | Mapping[str, Gym],
    plan: Evaluation | None = None,
    *,
    origins: Mapping[str, Origin] | None = None,
    watch: Watcher = lambda *_: None,
) -> Regraded:
    """Grade every rollout of a run again, store the results as a new run, and return what changed.

    `gyms` are connected, and have their names in the run. `plan` gives the secrets, concurrency and timeout.

    A regrade that is stopped leaves no run, since it could not be resumed and would be taken for `last`.
    """
    if not (rows := store.rows(run)):
        raise GymwrightError(f"the {run.kind} run {run.id} has no rollouts to regrade; name another run")
    plan = replace(plan or Evaluation(), dense=run.settings.get("dense"))
    by_name = dict.fromkeys(run.environments, gyms) if isinstance(gyms, Gym) else gyms
    origins = origins or {name: origin_of(gym) for name, gym in by_name.items()}
    shown = [name for origin in origins.values() for name in origin.options.get("allow_env", ())]
    redactor = Redactor(plan.secrets, {"allow_env": shown}, plan.keys)
    writer = RunWriter(store, new := store.new_run("regrade", origins, run.settings, run.id), redactor)
    slots, found, new_rows = asyncio.Semaphore(plan.concurrency), dict[int | None, Change](), dict[int, Row]()

    async def regrade_rollout(row: Row, episode: Episode) -> Rollout:
        task, rollout = await asyncio.to_thread(store.read, row.id)
        graded = await Replay(rollout, store.snapshots, redactor).play(episode) or rollout
        outcome, place = graded.outcome, replace(row.place, attempt=0, source=row.id)
        new_rows[row.id] = await writer.add(place, task, graded)
        watch(new, len(rows), [new_rows[row.id]])
        reason = redactor.clean(outcome.reason) if isinstance(outcome, Invalid) else None
        verdicts = {} if reason else changed_scores(scores_of(rollout.outcome), scores_of(outcome))
        found[row.id] = Change(row.id, place.task, place.sample, row.reward, None, verdicts, reason)
        return graded

    async def regrade_group(members: Sequence[Row]) -> None:
        place, players = members[0].place, [partial(regrade_rollout, row) for row in members]
        gym, task = by_name[place.environment], (place.split, place.task)
        group = await run_group(gym, task, players, plan, seed=place.seed, slots=slots)
        await writer.add_scores([new_rows.pop(row.id) for row in members], group)

    with writer.locked(keep_partial=False):
        watch(new, len(rows), [])
        await for_each(groups_of(rows), regrade_group, plan.concurrency)
        writer.save(finished=True)
    summary = Summary.of(store, new)
    # The new rewards are known only now, with their group scores.
    changes = [found[row.place.source]._replace(after=row.reward) for row in store.rows(new)]
    changes = [change for change in changes if change.verdicts or change.before != change.after]
    return Regraded(summary, run.id, mean_reward(rows), changes, summary.causes.get(DIVERGED, 0))
