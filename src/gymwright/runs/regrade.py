"""Grading a run again. The result is a new run, so the old verdicts stay."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

from gymwright.core.episode import Episode
from gymwright.core.errors import GymwrightError, UnknownTask
from gymwright.core.gym import Gym
from gymwright.core.outcome import Graded, Invalid, Outcome
from gymwright.runs.groups import each, score_groups
from gymwright.runs.origin import origin_of
from gymwright.runs.records import Place, Played, Row, Run
from gymwright.runs.replay import DIVERGED, Replay, diverged
from gymwright.runs.runner import Evaluation, Watcher
from gymwright.runs.secrets import Redactor
from gymwright.runs.store import Store
from gymwright.runs.summary import Summary, mean_reward


class Change(NamedTuple):
    rollout: int
    """In the run that was regraded."""
    task: int
    sample: int
    before: float | None
    after: float | None
    verdicts: dict[str, tuple[float | None, float | None]]
    """Those that changed. None stands for one that is missing, or was skipped."""
    reason: str | None
    """Why it is now invalid."""


@dataclass(frozen=True)
class Regraded:
    summary: Summary
    parent: str
    mean_before: float | None
    changes: Sequence[Change]
    diverged: int


async def regrade(
    store: Store,
    run: Run,
    gyms: Gym | Mapping[str, Gym],
    plan: Evaluation | None = None,
    *,
    origins: Mapping[str, Played] | None = None,
    watch: Watcher = lambda *_: None,
) -> Regraded:
    """`gyms` are connected, by their names in the run. Of `plan`, what the run has fixed is not used.

    One that is stopped leaves no run: it could not be resumed, and the next would take it for `last`.
    """
    if not (rows := store.rows(run)):
        raise GymwrightError(f"the {run.kind} run {run.id} has no rollouts to regrade; name another run")
    plan = plan or Evaluation()
    by_name = dict.fromkeys(run.environments, gyms) if isinstance(gyms, Gym) else gyms
    origins = origins or {name: origin_of(gym) for name, gym in by_name.items()}
    new = store.new_run("regrade", origins, run.settings, run.id)
    shown = [name for origin in origins.values() for name in origin.options.get("allow_env", ())]
    redactor = Redactor(plan.secrets, {"allow_env": shown}, plan.keys)
    found: dict[int | None, Change] = {}

    def open(place: Place) -> Episode:
        gym, dense = by_name[place.environment], run.settings.get("dense")
        return gym.open(
            place.split, place.task, seed=place.seed, secrets=plan.secrets, dense=dense, timeout=plan.timeout
        )

    async def again(row: Row) -> None:
        task, rollout = await asyncio.to_thread(store.read, row.id)
        outcome = rollout.outcome
        if rollout.stop != "broken":  # or there is nothing to grade
            try:
                outcome = await Replay(rollout, store.snapshots, redactor).grade(open(row.place))
            except UnknownTask as error:
                outcome = diverged(str(error))
        graded = rollout.model_copy(update={"outcome": outcome})
        place = replace(row.place, attempt=0, source=row.id)
        watch(new, len(rows), [await asyncio.to_thread(store.add, new, place, task, graded, redactor)])
        reason = redactor.clean(outcome.reason) if isinstance(outcome, Invalid) else None
        verdicts = {} if reason else _changed_verdicts(rollout.outcome, outcome)
        found[row.id] = Change(row.id, place.task, place.sample, row.reward, None, verdicts, reason)

    with store.writing(new), ExitStack() as unless_finished:
        unless_finished.callback(store.drop, new)
        watch(new, len(rows), [])
        await each(rows, again, plan.concurrency)
        await score_groups(store, new, open, plan.concurrency)
        store.save_run(new.model_copy(update={"finished": True}))
        unless_finished.pop_all()
    summary = Summary.of(store, new)
    # The new rewards are known only now, with their group scores.
    changes = [found[row.place.source]._replace(after=row.reward) for row in store.rows(new)]
    changes = [change for change in changes if change.verdicts or change.before != change.after]
    return Regraded(summary, run.id, mean_reward(rows), changes, summary.causes.get(DIVERGED, 0))


def _changed_verdicts(before: Outcome, after: Outcome) -> dict[str, tuple[float | None, float | None]]:
    old, new = _scores(before), _scores(after)
    return {name: (old.get(name), new.get(name)) for name in old | new if old.get(name) != new.get(name)}


def _scores(outcome: Outcome) -> dict[str, float]:
    verdicts = outcome.verdicts if isinstance(outcome, Graded) else ()
    return {verdict.name: verdict.score for verdict in verdicts if not verdict.skipped}
