"""Writing a run to a store. Evaluations, regrades, audits, servers and trainers all do it here."""

import asyncio
import json
import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gymwright.core.gym import Gym
from gymwright.core.messages import JSONObject
from gymwright.core.outcome import Invalid
from gymwright.core.secrets import Redactor
from gymwright.core.world import Exclusion, TaskRef
from gymwright.distributed import ranks
from gymwright.harness import Rollout
from gymwright.rollouts import RolloutGroup
from gymwright.rollouts.connection import Connection, FinalRollout
from gymwright.runs.records import Measurements, Origin, Place, Row, StoredRun
from gymwright.runs.store import Store
from gymwright.sandbox.backends import backend_name
from gymwright.targets import Target, absolute, absolute_options, local_path, lock_file, without_credentials
from gymwright.utils.background import background

_NOT_STORED = ("api_key", "author_key", "ray", "ray_cpus")  # where a run was played is no part of it
_adding_alone = threading.Lock()
_locks: dict[str, ExitStack] = {}
"""The lock of each training that this process writes. A log does not hold its own, since logs are pickled."""


def origin_of(gym: Gym, target: Target | None = None, options: Mapping[str, Any] | None = None) -> Origin:
    """Return what a run stores of a connected Gym, so that it can be loaded again. Keys are left out."""
    kept = {name: value for name, value in (options or {}).items() if value and name not in _NOT_STORED}
    if "sandbox" in kept:
        kept["sandbox"] = backend_name(kept["sandbox"])
    clean = Redactor({}, kept).clean
    left_out = [each._replace(why=clean(each.why)) for each in gym.left_out]
    origin = partial(Origin, info=gym.info, left_out=left_out)
    if not isinstance(target, str | os.PathLike):
        return origin(options=kept)
    text, kept = absolute(os.fspath(target)), absolute_options(kept)
    if not (path := local_path(target)):
        return origin(target=without_credentials(text), options=kept)
    lock = json.loads(file.read_bytes()) if (file := lock_file(path)).exists() else None
    return origin(target=text, options=kept, lock=lock)


class RunWriter:
    """Adds rollouts to one run of a store, with secrets masked. Its methods may raise `StoreError`."""

    def __init__(self, store: Store, run: StoredRun, redactor: Redactor) -> None:
        self.store, self.run, self.redactor = store, run, redactor

    @contextmanager
    def locked(self, *, keep_partial: bool = True) -> Iterator[None]:
        """Hold the run for the block, so that no other process adds to it.

        If the block fails, the run is removed when it has no rollouts, or always without `keep_partial`.
        """
        with self.store.writing(self.run):
            try:
                yield
            except BaseException:
                (self.store.drop_if_empty if keep_partial else self.store.drop)(self.run)
                raise

    def write(
        self, place: Place, task: JSONObject, rollout: Rollout, group_score: float | None = None
    ) -> Row:
        """Store one rollout, and return its row. It blocks."""
        return self.store.add(self.run, place, task, rollout, self.redactor, group_score)

    async def add(self, place: Place, task: JSONObject, rollout: Rollout) -> Row:
        """Store one rollout as `write` does, without blocking the event loop."""
        return await asyncio.to_thread(self.write, place, task, rollout)

    async def add_scores(self, rows: Sequence[Row], group: RolloutGroup) -> None:
        """Add a group's scores to its rows, which were stored as they ended, or mark them all invalid."""
        valid = [place for place, row in enumerate(rows) if row.reward is not None]
        scores = [score for place in valid if (score := group.group_scores[place]) is not None]
        failures = [
            outcome for place in valid if isinstance(outcome := group.rollouts[place].outcome, Invalid)
        ]
        if result := failures[0] if failures else scores:
            await asyncio.to_thread(self.store.score_group, [rows[place] for place in valid], result)

    def save(self, **fields: Any) -> None:
        """Change fields of the run, such as `finished`."""
        self.run = self.store.save_run(self.run.model_copy(update=fields))


def _unlock(run: str) -> None:
    _locks.pop(run, ExitStack()).close()


@dataclass
class TrainingLog:
    """The stored run of a training, which is made at its first rollout. Several specs may share one.

    The main rank alone writes. The others send it their rollouts, so they may be on other machines.
    """

    folder: str | os.PathLike[str] | None = None
    settings: JSONObject = field(default_factory=dict)
    loaded: Mapping[int, tuple[Target, Mapping[str, Any]]] = field(default_factory=dict, repr=False)
    """The target and options of each Gym that was loaded beforehand, by the Gym's `id`."""
    run: StoredRun | None = None
    _names: dict[Target, str] = field(default_factory=dict, init=False, repr=False)
    _groups: Iterator[int] = field(default_factory=lambda: iter(range(2**62)), init=False, repr=False)
    _unfilled: dict[tuple[Connection, TaskRef], tuple[int, int]] = field(
        default_factory=dict, init=False, repr=False
    )
    """The number and size of each group that `add_alone` has begun."""
    _noted: dict[Connection, int] = field(default_factory=dict, init=False, repr=False)
    """For each connection, how many of the tasks that it has left out are in the stored run."""

    def register(self, connection: Connection) -> None:
        """Add an environment to the run, if it is new. Every rank calls this, and the main one writes."""
        if (target := connection.options.target) not in self._names:
            name = background().run(self._add_environment(connection)) if ranks.is_main() else ""
            self.run, self._names[target] = ranks.gather((self.run, name))[0]
        if ranks.is_main():
            self._note_tasks(connection)

    def add(
        self, connection: Connection, task: TaskRef, step: int | None, own: Mapping[int, FinalRollout]
    ) -> None:
        """Store a group, of which `own` is this rank's part. Every rank calls this for each group."""
        if parts := ranks.gather_on_main(own):
            whole = {sample: final for part in parts for sample, final in part.items()}
            self._write(connection, task, step, next(self._groups), whole)

    def add_alone(self, connection: Connection, task: TaskRef, final: FinalRollout) -> None:
        """Store a rollout that was scored without its group, in a run of this process's own.

        Rollouts of one task fill a group of the connection's size. With no size, each run of them does.
        """
        size, key = connection.options.group_size, (connection, task)
        with _adding_alone, ranks.alone():
            self.register(connection)
            number, sample = self._unfilled.pop(key) if key in self._unfilled else (next(self._groups), 0)
            if not size:
                self._unfilled.clear()
            if sample + 1 != size:
                self._unfilled[key] = number, sample + 1
            self._write(connection, task, None, number, {sample: final})

    def _write(
        self,
        connection: Connection,
        task: TaskRef,
        step: int | None,
        number: int,
        finals: Mapping[int, FinalRollout],
    ) -> None:
        options = connection.options

        def write(spec: JSONObject, seed: int) -> None:
            assert self.run
            with Store(self.folder) as store:
                writer = RunWriter(store, self.run, self._redactor(connection))
                for sample, final in finals.items():
                    place = Place(self._names[options.target], *task, number, sample, seed, step=step)
                    writer.write(place, spec, final.rollout, final.group_score)

        async def add() -> None:
            gym = await connection.gym()
            # Python waits for the thread before it exits, so Ctrl-C does not leave half of a group.
            await asyncio.to_thread(write, await gym.task(*task), gym.seed_for(task, options.seed))

        background().run(add())

    def finish(self, held_out: Measurements | None = None) -> None:
        """Mark the run as finished, with the held-out rewards that its trainer reports."""
        if self.run and ranks.is_main():
            for connection in self._noted:
                self._note_tasks(connection)
            with Store(self.folder) as store:
                RunWriter(store, self.run, Redactor()).save(finished=True, held_out=held_out)
            _unlock(self.run.id)

    def _note_tasks(self, connection: Connection) -> None:
        """Store whether a connection's split is held out, and the tasks that it has newly left out."""
        new = list(connection.left_out.items())[self._noted.get(connection, 0) :]
        is_first, split = connection not in self._noted, connection.options.split
        self._noted[connection] = self._noted.get(connection, 0) + len(new)
        if self.run and (new or (is_first and connection.is_held_out)):
            origin = self.run.environments[self._names[connection.options.target]]
            clean = self._redactor(connection).clean
            origin.left_out += [Exclusion(f"task {index} of {split}", clean(why)) for index, why in new]
            origin.held_out = split if connection.is_held_out else origin.held_out
            with Store(self.folder) as store:
                store.save_run(self.run)

    async def _add_environment(self, connection: Connection) -> str:
        gym = await connection.gym()
        settings = self._redactor(connection).clean({**self.settings, "dense": connection.options.dense})
        with Store(self.folder) as store:
            if not self.run:
                self.run = store.new_run("train", {}, settings)
                _locks.setdefault(self.run.id, ExitStack()).enter_context(store.writing(self.run))
                weakref.finalize(self, _unlock, self.run.id)
            if (name := gym.info.name) in self.run.environments:
                name += f"-{len(self._names)}"
            self.run.environments[name] = origin_of(gym, *self._source(connection))
            store.save_run(self.run)
        return name

    def _redactor(self, connection: Connection) -> Redactor:
        return Redactor(connection.options.secrets, self._source(connection)[1])

    def _source(self, connection: Connection) -> tuple[Target, dict[str, Any]]:
        """Return the target as the user gave it, and the options that it was loaded with."""
        options = connection.options
        target, load_options = self.loaded.get(id(options.target), (options.target, {}))
        return target, {**load_options, **options.load_options}
