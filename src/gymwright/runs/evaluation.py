"""Playing every rollout of an evaluation, once each, however often it is stopped."""

import asyncio
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from gymwright.core.episode import Episode
from gymwright.core.errors import EnvironmentFailure, GymwrightError
from gymwright.core.gym import Gym
from gymwright.core.messages import JSONObject
from gymwright.core.outages import SESSION_LOST, STAYED_AWAY, has_cause
from gymwright.core.outcome import Invalid
from gymwright.core.secrets import Redactor
from gymwright.core.world import EpisodeOptions, TaskRef
from gymwright.harness import Agent, Rollout
from gymwright.rollouts import RewardMonitor, run_group
from gymwright.rollouts.group import MAX_REPLAYS, invalidate
from gymwright.rollouts.prefetch import MAX_AHEAD, Prefetcher
from gymwright.runs.groups import Summary
from gymwright.runs.records import Origin, Place, Row, StoredRun
from gymwright.runs.replay import Replay
from gymwright.runs.store import Store
from gymwright.runs.writer import RunWriter, origin_of
from gymwright.sandbox.errors import EVICTED
from gymwright.utils.concurrency import for_each

logger = logging.getLogger(__name__)

Watcher = Callable[[StoredRun, int, Sequence[Row]], None]
"""Is given the run, how many results it will have, and the new results: at first, those already stored."""


@dataclass(frozen=True)
class Evaluation(EpisodeOptions):
    """What `evaluate` plays. It also takes the keywords of `EpisodeOptions`."""

    split: str = "train"
    num_tasks: int | None = None
    """Play only the split's first tasks."""
    indices: Sequence[int] | None = None
    group: int = 1
    """How many rollouts each task gets."""
    seed: int = 0
    retries: int = 2
    """How many more times an invalid rollout is graded, or played anew if it never got that far."""
    concurrency: int = 16
    timeout: float | None = field(default=3600, kw_only=True)
    max_invalid_share: float = 0.5
    keys: Sequence[str | None] = field(default=(), repr=False)
    """More values to keep out of the store."""

    def __post_init__(self) -> None:
        if min(self.group, self.concurrency) < 1 or min(self.retries, self.num_tasks or 0) < 0:
            raise GymwrightError("group and concurrency are at least 1, and retries and num_tasks at least 0")


async def evaluate(
    gym: Gym,
    agent: Agent,
    store: Store,
    plan: Evaluation | None = None,
    *,
    origin: Origin | None = None,
    resume: bool = False,
    watch: Watcher = lambda *_: None,
) -> Summary:
    """Play an agent through a connected Gym, store each rollout as it ends, and return the run's summary.

    `resume` goes on with the latest run that has the same settings, or starts one if there is none.
    Raises `TooManyInvalid` if most of the recent attempts were invalid.
    """
    plan, origin, name = plan or Evaluation(), origin or origin_of(gym), gym.info.name
    count = await gym.num_tasks(plan.split)
    indices = (
        range(count) if plan.indices is None else [await gym.locate(plan.split, i) for i in plan.indices]
    )
    if not (indices := indices[: plan.num_tasks]):
        raise GymwrightError(f"no task of {name} is selected from its split {plan.split!r}")
    keys = [*plan.keys, getattr(getattr(agent, "policy", None), "api_key", None)]
    redactor = Redactor(plan.secrets, origin.options, keys)
    fixed = {key: getattr(plan, key) for key in ("split", "num_tasks", "indices", "group", "seed", "dense")}
    fixed["indices"] = plan.indices and list(plan.indices)  # as it reads back, for `resume` to compare
    settings = redactor.clean({**fixed, **agent.settings})
    run = _run_to_resume(store, origin, settings) if resume else None
    writer = RunWriter(store, run or store.new_run("eval", {name: origin}, settings), redactor)
    with writer.locked():
        progress = partial(watch, writer.run, len(indices) * plan.group)
        await _Evaluator(gym, agent, writer, plan, indices, progress).run()
        writer.save(finished=True)
    return Summary.of(store, writer.run)


class _Evaluator:
    """Plays the rollouts that a run still lacks."""

    def __init__(
        self,
        gym: Gym,
        agent: Agent,
        writer: RunWriter,
        plan: Evaluation,
        indices: Sequence[int],
        watch: Callable[[list[Row]], None],
    ) -> None:
        self._gym, self._agent, self._writer, self._plan, self._watch = gym, agent, writer, plan, watch
        self._rows = {(row.place.group, row.place.sample): row for row in writer.store.rows(writer.run)}
        self._slots, self._concurrency = asyncio.Semaphore(plan.concurrency), plan.concurrency
        self._indices, self._prefetcher = indices, Prefetcher(gym)
        self._ahead = math.ceil(plan.concurrency / plan.group)
        """How many tasks are played at once, and so how many more are prepared meanwhile."""
        self._next = 0
        """The number of the first group that has not begun."""
        self._monitor = RewardMonitor(gym.info, plan.max_invalid_share)
        self._monitor.widen_for(plan.group * (plan.retries + 1))
        watch([row for row in self._rows.values() if self._is_result(row)])

    async def run(self) -> None:
        """Complete every group."""
        try:
            await for_each(enumerate(self._indices), lambda each: self._complete(*each), self._concurrency)
        finally:
            await self._prefetcher.close()

    async def _complete(self, number: int, index: int) -> None:
        """Play the rest of one group. It is scored again only if it has gained a member."""
        gym, plan, task = self._gym, self._plan, TaskRef(self._plan.split, index)
        stored = [self._rows.get((number, sample)) for sample in range(plan.group)]
        is_unscored = any(row and row.reward is not None and row.group_score is None for row in stored)
        if all(map(self._is_result, stored)) and not (gym.info.scores_groups and is_unscored):
            return
        spec, seed = await gym.task(*task), gym.seed_for(task, plan.seed)
        places = [Place(gym.info.name, *task, number, sample, seed) for sample in range(plan.group)]
        players = [partial(self._play, place, spec) for place in places]
        group = await run_group(gym, task, players, plan, seed=seed, slots=self._slots)
        rows = [self._rows.pop((number, sample)) for sample in range(plan.group)]
        await self._writer.add_scores(rows, group)

    async def _play(self, place: Place, task: JSONObject, episode: Episode) -> Rollout:
        """Play until this place has its result, storing each attempt, or read a result that is stored."""
        row = self._rows.get(key := (place.group, place.sample))
        if row and self._is_result(row):
            _, rollout = await asyncio.to_thread(self._writer.store.read, row.id)
            return invalidate([rollout], Invalid(row.cause))[0] if row.cause else rollout
        if place.group >= self._next:
            self._prefetch_after(place.group)
        another = partial(self._gym.episode, self._plan.request(TaskRef(place.split, place.task), place.seed))
        while True:
            stored = (await asyncio.to_thread(self._writer.store.read, row.id))[1] if row else None
            rollout = await self._attempt(stored, episode, another)
            for _ in range(MAX_REPLAYS):
                if has_cause(rollout.outcome, SESSION_LOST):
                    rollout = await self._attempt(rollout, another(), another)
            place = replace(place, attempt=row.place.attempt + 1 if row else 0)
            row = self._rows[key] = await self._writer.add(place, task, rollout)
            # The retries may run out before few enough play at once, which is no reason to lose a rollout.
            if has_cause(rollout.outcome, EVICTED) and self._concurrency > 1:
                await self._play_fewer_at_once()
            elif self._count(row, rollout):
                # A snapshot is an open file, and the rest of the group may take long.
                return rollout.model_copy(update={"states": [], "before": None})
            episode = another()

    def _count(self, row: Row, rollout: Rollout) -> bool:
        """Report an attempt, and return whether it is its place's result. Raises `TooManyInvalid`."""
        if is_result := self._is_result(row):
            self._watch([row])
        self._monitor.record([rollout.outcome])
        self._monitor.check()
        return is_result

    def _prefetch_after(self, number: int) -> None:
        """Have the tasks prepared that follow a group which has just begun, unless they are stored."""
        self._next = max(number + 1, self._ahead)  # the first ones all begin at once
        coming = range(len(self._indices))[self._next : self._next + min(self._ahead, MAX_AHEAD)]
        last = self._plan.group - 1
        lacking = (each for each in coming if not self._is_result(self._rows.get((each, last))))
        self._prefetcher.expect(TaskRef(self._plan.split, self._indices[each]) for each in lacking)

    async def _attempt(
        self, failed: Rollout | None, episode: Episode, another: Callable[[], Episode]
    ) -> Rollout:
        """Return a new rollout, or one that `failed` with the outcome of a replay.

        A failure may depend on what the agent did, and drawing again until there is none would leave out
        those answers. So the model plays again only if a failure cut its work short, and does not recur.
        """
        if failed:
            if not isinstance(failure := failed.outcome, Invalid):  # it was its group's scoring that failed
                return failed
            if again := await Replay(failed, self._writer.store.snapshots, self._writer.redactor).play(
                episode
            ):
                _require_servers(again)
                is_lost_again = all(has_cause(each, SESSION_LOST) for each in (failure, again.outcome))
                if again.reward is not None or has_cause(again.outcome, failure.cause) or is_lost_again:
                    return again
            if failure.phase == "grading" and not has_cause(failure, EVICTED):
                return failed
            episode = another()
        return _require_servers(await self._agent.play(episode, keep_state=True))

    async def _play_fewer_at_once(self) -> None:
        """Give up the caller's slot for good, and wait for another.

        Episodes start empty, so free memory cannot show how many will fit. Evictions do.
        """
        self._concurrency -= 1
        await self._slots.acquire()

    def _is_result(self, row: Row | None) -> bool:
        return row is not None and (row.reward is not None or row.place.attempt >= self._plan.retries)


def _require_servers(rollout: Rollout) -> Rollout:
    """Return a rollout, or raise `EnvironmentFailure` if a server stayed away, as it would for the rest."""
    if isinstance(rollout.outcome, Invalid) and has_cause(rollout.outcome, STAYED_AWAY):
        raise EnvironmentFailure.of(rollout.outcome)
    return rollout


def _run_to_resume(store: Store, origin: Origin, settings: Mapping[str, Any]) -> StoredRun | None:
    """Return the latest evaluation of this target with these settings, if there is one.

    Raises `GymwrightError`, naming the differences, rather than pass over a run that is unfinished.
    """
    name, now = origin.info.name, _flatten(origin, settings)

    def differences(run: StoredRun) -> list[str]:
        before = _flatten(run.environments[name], run.settings)
        return [key for key in sorted(before | now) if before.get(key) != now.get(key)]

    runs = [
        run
        for run in store.runs()
        if run.kind == "eval" and name in run.environments and run.environments[name].target == origin.target
    ]
    if same := next((run for run in runs if not differences(run)), None):
        return same
    if runs:
        changed = f"run {runs[0].id} had another {', '.join(differences(runs[0]))}"
        if not runs[0].finished:
            raise GymwrightError(f"{changed}; give the same, or leave --resume out")
        logger.warning("%s, so this is a new run", changed)
    return None


def _flatten(origin: Origin, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return all that a resumed run must keep in one mapping, so that a difference can be named."""
    flat = dict(settings)
    for name, value in flat.pop("harness", {}).items():
        flat[f"harness {name}" if name in settings else name] = value  # the sampler has a max_tokens too
    return {**flat, **origin.model_dump(mode="json")["options"], "grader": origin.info.digest}
