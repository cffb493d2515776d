"""The part of a run that only one process holds: its tasks, their signal, the floor and the store."""

import os
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from random import Random
from typing import Any, Literal, NamedTuple, Protocol

from gymwright.audit.screening import UntouchedScreen
from gymwright.core.errors import GymwrightError
from gymwright.core.gym import Gym
from gymwright.core.world import TaskRef
from gymwright.distributed import ranks
from gymwright.harness import Agent, agent_for
from gymwright.models import Noop, Policy
from gymwright.rollouts import RolloutGroup
from gymwright.rollouts.batch import warn_of_invalid
from gymwright.rollouts.connection import Connection, FinalRollout, TrainingOptions
from gymwright.rollouts.sampling import SignalWeights, mix
from gymwright.runs import Store, TaskSelection
from gymwright.runs.writer import TrainingLog
from gymwright.targets import Target, load
from gymwright.trainers.selection import (
    check_weights,
    chosen_tasks,
    fit_tasks,
    held_out_tasks,
    warn_if_unaudited,
)
from gymwright.utils.background import background


class Task(NamedTuple):
    """A task of a run."""

    target: int
    """The place of its environment among the run's targets."""
    split: str
    position: int
    is_held_out: bool = False


@dataclass(frozen=True, kw_only=True)
class TrainingSetup:
    """What a trainer plays, and how. It is plain data, so every process of a run can be given it.

    The fields mean what the flags of those names do in `gymwright train`.
    """

    targets: Sequence[Target]
    weights: Sequence[float] | None = None
    load_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """Keywords of `load`, such as `ray`."""
    split: str = "train"
    num_tasks: int | None = None
    selection: str | os.PathLike[str] | None = None
    eval_split: str | None = None
    eval_tasks: int = 256
    harness: Mapping[str, Any] = field(default_factory=dict)
    agent: str | None = None
    agent_files: str | os.PathLike[str] | None = None
    favour_signal: bool = False
    keep_flawed: bool = False
    store: str | os.PathLike[str] | None = None
    """A folder in which to keep the rollouts. With None, they are not kept."""
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    reward: Literal["last", "sum"] | None = None
    timeout: float | None = 3600
    seed: int = 0
    max_invalid_share: float = 0.5

    def __post_init__(self) -> None:
        if isinstance(self.targets, str) or not isinstance(self.targets, Sequence) or not self.targets:
            raise GymwrightError(f'targets is a list, such as ["example:math"], and not {self.targets!r}')
        if self.weights:
            check_weights(self.weights, len(self.targets))
        self.agent_with(Noop())  # so that a bad setting is an error now

    def agent_with(self, policy: Policy, **defaults: Any) -> Agent:
        """Return the harness or the coding agent, on this policy. `harness` overrules `defaults`."""
        return agent_for(policy, {**defaults, **self.harness}, self.agent, self.agent_files)


class Environments:
    """A process's connections to a run's targets. Each target is loaded once, for all of its splits."""

    def __init__(self, setup: TrainingSetup) -> None:
        self.gyms = [load(target, **setup.load_options) for target in setup.targets]
        self._setup, self._connections = setup, dict[tuple[int, str], Connection]()

    def connection(self, target: int, split: str) -> Connection:
        """Return the connection for one split of a target. It connects when it is first used."""
        setup = self._setup
        options = TrainingOptions(
            target=self.gyms[target],
            load_options={},
            split=split,
            seed=setup.seed,
            group_size=None,
            group_weight=1,
            max_invalid_share=setup.max_invalid_share,
            log=None,
            secrets=dict(setup.secrets),
            dense=setup.reward == "sum" if setup.reward else None,
            timeout=setup.timeout,
        )
        return self._connections.setdefault((target, split), Connection(options))

    def close(self) -> None:
        """Close every connection. Blocks."""
        for connection in self._connections.values():
            background().run(connection.close())


class Pool(Protocol):
    """What a process that plays asks of the run's `TaskPool`, which may be elsewhere. Both methods block."""

    def choose(self, task: Task) -> Task: ...
    def record(self, task: Task, group: RolloutGroup, step: int | None) -> float: ...


class TaskPool:
    """Chooses a run's tasks, and takes in every group that is played. Any thread may call it.

    Making one checks the tasks as `gymwright train` does, which blocks, and may raise `GymwrightError`.
    """

    def __init__(self, setup: TrainingSetup, model: str = "") -> None:
        self.environments, self._setup = Environments(setup), setup
        self.held_out: list[Task] = []
        self._screens: dict[int, UntouchedScreen] = {}
        self._lock, self._log = threading.Lock(), None
        self._in_play = Counter[tuple[int, str]]()
        """How many groups of each target and split have been chosen, and not yet recorded."""
        if setup.store is not None:
            Store(setup.store).close()  # so that a folder that cannot be written is found now
            loaded = zip(self.environments.gyms, setup.targets, strict=True)
            sources = {id(gym): (target, setup.load_options) for gym, target in loaded}
            self._log = TrainingLog(setup.store, {"model": model}, sources)
        try:
            with ranks.alone():
                own = {str(number): self._tasks_of(number) for number in range(len(setup.targets))}
        except BaseException:
            self.environments.close()
            raise
        weights = dict(zip(own, setup.weights, strict=True)) if setup.weights else None
        self.tasks = [task for _, task in mix(own, weights, None, setup.seed)]
        """The tasks to train on, with each environment's in its share."""
        self._places = {task: place for place, task in enumerate(self.tasks)}
        self._signal, self._spares = SignalWeights(self.tasks, setup.seed), Random(setup.seed)

    def shuffled(self) -> Iterator[Task]:
        """Yield the tasks for ever, in a new order for each epoch."""
        for epoch in count():
            yield from Random(f"{self._setup.seed}/{epoch}").sample(self.tasks, len(self.tasks))

    def choose(self, task: Task) -> Task:
        """Return the task to play when this one is drawn: itself, unless it is unfit or lacks signal."""
        with self._lock, ranks.alone():
            task = task if task.is_held_out else self._in_place_of(task)
            self._in_play[task.target, task.split] += 1
            return task

    def record(self, task: Task, group: RolloutGroup, step: int | None) -> float:
        """Count and store a group, and return its environment's floor. Raises `TooManyInvalid`."""
        connection = self.environments.connection(task.target, task.split)
        with self._lock, ranks.alone():
            background().run(connection.gym())
            outcomes = [rollout.outcome for rollout in group.rollouts]
            # Broken tasks end before the rest of their batch, and those that time out end after it.
            connection.monitor.widen_for(self._in_play[task.target, task.split] * len(outcomes))
            self._in_play[task.target, task.split] -= 1
            connection.monitor.record(outcomes, group.floor)
            rewards = replace(group, floor=connection.monitor.floor).rewards
            if not task.is_held_out:
                self._signal.update((task, reward) for reward in rewards)
            if self._log:
                finals = map(FinalRollout, group.rollouts, group.group_scores, rewards)
                self._log.register(connection)
                self._log.add(connection, TaskRef(task.split, task.position), step, dict(enumerate(finals)))
            warn_of_invalid(outcomes)
            connection.monitor.check()
            return connection.monitor.floor

    def close(self) -> None:
        """Mark the stored run as finished, and close the connections."""
        with self._lock, ranks.alone():
            if self._log:
                self._log.finish()
            self.environments.close()

    def _in_place_of(self, task: Task) -> Task:
        if self._setup.favour_signal and task in self._places:
            task = self.tasks[self._signal.draw(self._places[task])]
        if self._is_fit(task):
            return task
        own = [each for each in self.tasks if each.target == task.target]
        if spare := next(filter(self._is_fit, self._spares.sample(own, len(own))), None):
            return spare
        raise GymwrightError(f"every task of {self._setup.targets[task.target]} pays for doing nothing")

    def _is_fit(self, task: Task) -> bool:
        screen = self._screens.get(task.target)
        return task in self._places and not (screen and screen.on_draw([task.position]))

    def _tasks_of(self, target: int) -> list[Task]:
        """Return a target's fit tasks, and add its held-out ones to `held_out`."""
        setup, connection = self._setup, self.environments.connection(target, self._setup.split)
        gym = background().run(connection.gym())
        indices = background().run(self._chosen(gym))
        warn_if_unaudited(gym, setup.store)
        if found := background().run(held_out_tasks(gym, setup.split, setup.eval_split, setup.eval_tasks)):
            self.held_out += [Task(target, found[0], index, True) for index in found[1]]
            self.environments.connection(target, found[0]).is_held_out = found[0] != setup.split
        if not setup.keep_flawed:
            self._screens[target] = UntouchedScreen(connection)
        fit = fit_tasks(connection, indices, self._screens.get(target), setup.store)
        return [Task(target, setup.split, index) for index in fit]

    async def _chosen(self, gym: Gym) -> Sequence[int]:
        setup = self._setup
        for split in filter(None, (setup.split, setup.eval_split)):
            await gym.check_split(split)
        selection = TaskSelection.read(setup.selection) if setup.selection else None
        return await chosen_tasks(gym, setup.split, selection, setup.num_tasks)
