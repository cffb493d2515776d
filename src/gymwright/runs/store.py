"""The run store: one folder, with a SQLite file and snapshots. A rollout is in it whole, or not at all."""

import fcntl
import json
import os
import secrets
import sqlite3
import threading
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, fields
from pathlib import Path
from typing import Any, Self

from gymwright.core.blocks import JSONObject
from gymwright.core.errors import GymwrightError
from gymwright.core.outcome import Invalid
from gymwright.harness import Rollout
from gymwright.runs.flags import flags_of
from gymwright.runs.records import Place, Played, Row, Run
from gymwright.runs.schema import FORMAT, PHASES, SCHEMA, failed_items, searchable, storable
from gymwright.runs.secrets import Redactor
from gymwright.runs.snapshots import Snapshots
from gymwright.sandbox import Snapshot

DEFAULT_FOLDER = ".gymwright"

_PLACE = [f'"{field.name}"' for field in fields(Place)]
_MEASURES = Row._fields[2:]


def store_folder(given: str | os.PathLike[str] | None = None) -> Path:
    return Path(given or os.environ.get("GYMWRIGHT_STORE") or DEFAULT_FOLDER).expanduser()


class StoreError(GymwrightError):
    """The store cannot be opened, read or written."""


class NotStored(StoreError):
    """There is no such store, run or rollout."""


class Store:
    """Its methods block, and may be called from any thread. Several processes may use one folder."""

    def __init__(self, folder: str | os.PathLike[str] | None = None, *, create: bool = True) -> None:
        self.folder = store_folder(folder)
        self.snapshots = Snapshots(self.folder.absolute() / "snapshots")
        self._turn, file = threading.RLock(), self.folder / "runs.sqlite"
        if not (create or (file.exists() and file.stat().st_size)):
            raise NotStored(f"{self.folder} holds no runs; make one with gymwright eval, or give --store")
        with self._failing():
            if not self.folder.exists():
                self.folder.mkdir(parents=True, exist_ok=True)
                (self.folder / ".gitignore").write_text("*\n")
            self._database = sqlite3.connect(file, timeout=60, isolation_level=None, check_same_thread=False)
            if (found := self._database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
                raise StoreError(f"{self.folder} has format {found}; upgrade gymwright to read it")
            self._database.execute("PRAGMA synchronous = NORMAL")
            if not found:
                self._database.executescript(f"PRAGMA journal_mode = WAL; BEGIN IMMEDIATE; {SCHEMA} COMMIT")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._turn:
            self._database.close()

    # Runs

    def new_run(
        self, kind: str, environments: Mapping[str, Played], settings: JSONObject, parent: str | None = None
    ) -> Run:
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        given = {"kind": kind, "environments": environments, "settings": settings, "parent": parent}
        return self.save_run(Run.model_validate({"id": name, "created": time.time(), **given}))

    def save_run(self, run: Run) -> Run:
        self.query("INSERT OR REPLACE INTO runs VALUES (?, ?, ?)", run.id, run.created, run.model_dump_json())
        return run

    def drop_if_empty(self, run: Run) -> None:
        self.query(
            "DELETE FROM runs WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM rollouts WHERE run = ?1)", run.id
        )

    def runs(self) -> list[Run]:
        """The newest first."""
        return [self._run(*row) for row in self.query("SELECT id, body FROM runs ORDER BY created DESC")]

    def run(self, name: str) -> Run:
        """By its id, either end of that, or `last`."""
        if exact := self.query("SELECT body FROM runs WHERE id = ?", name):
            return self._run(name, exact[0][0])
        runs = self.runs()
        found = (
            runs[:1] if name == "last" else [r for r in runs if r.id.startswith(name) or r.id.endswith(name)]
        )
        if len(found) != 1:
            known = ", ".join(run.id for run in (found or runs)[:5]) or "none"
            how = "several runs like" if found else "no run"
            raise NotStored(f"{self.folder} has {how} {name!r}; the latest are {known}")
        return found[0]

    @contextmanager
    def writing(self, run: Run) -> Iterator[None]:
        """Only one process adds to a run. The kernel frees it if that one is killed."""
        with self._failing():
            (self.folder / "locks").mkdir(exist_ok=True)
            lock = (self.folder / "locks" / run.id).open("w")
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StoreError(f"another process is still running {run.id}") from None
            yield

    # Rollouts

    def add(self, run: Run, place: Place, task: JSONObject, rollout: Rollout, redactor: Redactor) -> Row:
        """It supersedes earlier attempts in its place, which are kept."""
        body = json.loads(json.dumps(rollout.model_dump(exclude={"segments"}), default=str))
        segments, found = [segment.model_dump() for segment in rollout.segments], set[str]()
        body, task = redactor.clean(body, found), redactor.clean(task)
        if found:
            body["no_tokens"], segments = "they would have spelt a secret", []
            for message in body["messages"]:
                message["detail"] = None
        with self._failing():
            body["before"], *states = [
                self.snapshots.put(each, redactor, found) if isinstance(each, Snapshot) else each
                for each in (rollout.before, *rollout.states)
            ]
        body["masked"] = sorted({*found, *rollout.masked})
        cause = redactor.clean(rollout.outcome.cause) if isinstance(rollout.outcome, Invalid) else None
        spent = (sum(rollout.seconds.values()), rollout.prompt_tokens, rollout.completion_tokens)
        measures = (rollout.reward, cause, rollout.stop, *spent, None, " ".join(flags_of(rollout)))
        columns = ["run", *_PLACE, *_MEASURES, "failed", *(f"{phase}_seconds" for phase in PHASES)]
        values = [run.id, *astuple(place), *measures, storable(redactor.clean(failed_items(rollout.outcome)))]
        values += [rollout.seconds.get(phase, 0) for phase in PHASES]
        with self._transaction() as database:
            where = 'run = ? AND "group" = ? AND sample = ?'
            database.execute(
                f"UPDATE rollouts SET superseded = 1 WHERE {where}", [run.id, place.group, place.sample]
            )
            insert = f"INSERT INTO rollouts ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
            number = database.execute(insert, values).lastrowid
            texts = [json.dumps(each, default=str) for each in (task, body, states)]
            packed = zlib.compress(json.dumps(segments).encode(), 1)
            database.execute("INSERT INTO transcripts VALUES (?, ?, ?, ?, ?)", [number, *texts, packed])
            database.execute("INSERT INTO words (rowid, text) VALUES (?, ?)", [number, searchable(body)])
        assert number
        return Row(number, place, *measures)

    def score_group(self, rows: Sequence[Row], scores: Sequence[float] | Invalid) -> None:
        """Add each score to its rollout's reward. A failure makes them all invalid, as in training."""
        with self._transaction() as database:
            for number, row in enumerate(rows):
                if isinstance(scores, Invalid):
                    database.execute(
                        "UPDATE rollouts SET reward = NULL, cause = ? WHERE id = ?", [scores.cause, row.id]
                    )
                else:
                    update = "UPDATE rollouts SET reward = reward - coalesce(group_score, 0) + ?, "
                    update += "group_score = ? WHERE id = ?"
                    database.execute(update, [scores[number], scores[number], row.id])

    def rows(self, run: Run, *, attempts: bool = False) -> list[Row]:
        """Each place's result, in order. With `attempts`, the invalid ones that were retried too."""
        return self.rows_where(
            'run = ? AND superseded <= ? ORDER BY "group", sample, attempt', run.id, attempts
        )

    def rows_where(self, condition: str, *values: object) -> list[Row]:
        found = self.query(
            f"SELECT id, {', '.join([*_PLACE, *_MEASURES])} FROM rollouts WHERE {condition}", *values
        )
        return [Row(row[0], Place(*row[1 : len(_PLACE) + 1]), *row[len(_PLACE) + 1 :]) for row in found]

    def locate(self, number: int) -> tuple[Run, Row]:
        """A rollout's run and row, by its id."""
        found = self.query(
            "SELECT run, body FROM runs JOIN rollouts ON run = runs.id WHERE rollouts.id = ?", str(number)
        )
        if not found:
            raise NotStored(f"{self.folder} has no rollout {number}")
        return self._run(*found[0]), self.rows_where("id = ?", number)[0]

    def read(self, number: int) -> tuple[JSONObject, Rollout]:
        """A rollout's task, and all of it. Its `states` are digests, for `snapshots.get`."""
        [(task, body, states, segments)] = self.query(
            "SELECT task, body, states, segments FROM transcripts WHERE rollout = ?", number
        )
        with self._parsing(f"rollout {number}"):
            apart = {"states": json.loads(states), "segments": json.loads(zlib.decompress(segments))}
            return json.loads(task), Rollout.model_validate(json.loads(body) | apart)

    def query(self, query: str, *values: object) -> list[Any]:
        """SQL on the tables of `gymwright.runs.schema`."""
        with self._turn, self._failing():
            return self._database.execute(query, values).fetchall()

    def _run(self, name: str, body: str) -> Run:
        with self._parsing(f"run {name}"):
            return Run.model_validate_json(body)

    @contextmanager
    def _parsing(self, what: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, zlib.error) as error:
            raise StoreError(f"{what} in {self.folder} is damaged: {str(error).splitlines()[0]}") from error

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._turn, self._failing(), self._database as database:
            database.execute("BEGIN IMMEDIATE")
            yield database

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise StoreError(
                f"the store {self.folder} cannot be used: {getattr(error, 'strerror', error)}"
            ) from error
