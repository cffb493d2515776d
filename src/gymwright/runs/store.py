"""The run store: one folder, with a SQLite file and snapshots. A rollout is in it whole, or not at all."""

import errno
import fcntl
import json
import logging
import os
import secrets
import sqlite3
import threading
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import astuple, fields
from pathlib import Path
from typing import IO, Any, Self

from gymwright.core.errors import GymwrightError
from gymwright.core.messages import JSONObject, encodable
from gymwright.core.outcome import Invalid
from gymwright.core.secrets import Redactor
from gymwright.harness import Rollout
from gymwright.runs import index
from gymwright.runs.flags import flags_of
from gymwright.runs.records import Origin, Place, Row, StoredRun
from gymwright.runs.snapshots import Snapshots
from gymwright.runs.verdicts import failed_items
from gymwright.sandbox import Snapshot

logger = logging.getLogger(__name__)

DEFAULT_FOLDER = ".gymwright"
FORMAT = 2
"""Format 1 differs only in the tables of `index`, so it is upgraded by making those again."""
PHASES = ("setup", "model", "tools", "grading")

SCHEMA = f"""
CREATE TABLE IF NOT EXISTS runs (id TEXT PRIMARY KEY, created REAL NOT NULL, body TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS rollouts (
    id INTEGER PRIMARY KEY, run TEXT NOT NULL REFERENCES runs,
    environment TEXT NOT NULL, split TEXT NOT NULL, task INTEGER NOT NULL, "group" INTEGER NOT NULL,
    sample INTEGER NOT NULL, seed INTEGER, attempt INTEGER NOT NULL, step INTEGER, source INTEGER,
    reward REAL, cause TEXT, stop TEXT NOT NULL, seconds REAL NOT NULL,
    prompt_tokens INTEGER NOT NULL, completion_tokens INTEGER NOT NULL, group_score REAL,
    flags TEXT NOT NULL, failed TEXT NOT NULL,
    {", ".join(f"{phase}_seconds REAL NOT NULL" for phase in PHASES)},
    superseded INTEGER NOT NULL DEFAULT 0,
    UNIQUE (run, "group", sample, attempt)
);
CREATE INDEX IF NOT EXISTS by_task
    ON rollouts (run, superseded, environment, split, task, reward, flags, failed);
CREATE INDEX IF NOT EXISTS by_result ON rollouts (run, superseded, failed, flags, cause, reward);
CREATE TABLE IF NOT EXISTS transcripts (
    rollout INTEGER PRIMARY KEY REFERENCES rollouts,
    task TEXT NOT NULL, body TEXT NOT NULL, states TEXT NOT NULL, segments BLOB NOT NULL
);
"""

# These tables are made when they are first written, so that older stores need no upgrade.
_AUDIT_RESULTS = "CREATE TABLE IF NOT EXISTS audit_results (key TEXT PRIMARY KEY, run TEXT, body BLOB)"
_USAGE = "CREATE TABLE IF NOT EXISTS usage (rollout INTEGER PRIMARY KEY, cached_tokens INTEGER, cost REAL)"

_TRANSCRIPTS = "SELECT rollout, task, body, states, segments FROM transcripts WHERE rollout"
_READ_AT_ONCE = 32
_PLACE = [f'"{field.name}"' for field in fields(Place)]
_MEASURES = Row._fields[2:]
_COLUMNS = ["run", *_PLACE, *_MEASURES, "failed", *(f"{phase}_seconds" for phase in PHASES)]
_INSERT = f"INSERT INTO rollouts ({', '.join(_COLUMNS)}) VALUES ({', '.join('?' * len(_COLUMNS))})"


def store_folder(given: str | os.PathLike[str] | None = None) -> Path:
    """Return the given folder, or else `GYMWRIGHT_STORE`, or else `.gymwright`."""
    return Path(given or os.environ.get("GYMWRIGHT_STORE") or DEFAULT_FOLDER).expanduser()


class StoreError(GymwrightError):
    """The store cannot be opened, read or written."""


class NotStored(StoreError):
    """There is no such store, run or rollout."""


class Store:
    """A folder of runs. Its methods block and raise `StoreError`, and any thread or process may call them.

    Without `create`, a folder that holds no store raises `NotStored`.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None, *, create: bool = True) -> None:
        self.folder = store_folder(folder)
        self.snapshots = Snapshots(self.folder.absolute() / "snapshots")
        self._lock, file = threading.RLock(), self.folder / "runs.sqlite"
        with self.explaining_errors():
            if self.folder.is_file():
                raise StoreError(
                    f"the store {self.folder} cannot be used: it is a file; give --store a folder"
                )
            if not (create or (file.exists() and file.stat().st_size)):
                raise self._no_runs()
            if not self.folder.exists():
                self.folder.mkdir(0o700, parents=True, exist_ok=True)
                (self.folder / ".gitignore").write_text("*\n")
            with _exclusively(self.folder):
                if not file.exists():
                    file.touch(0o600)  # rollouts hold answers and users' data
                self._database = _connect(file)
                if (found := self._database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
                    raise StoreError(f"{self.folder} has format {found}; upgrade gymwright to read it")
                self._is_indexed = found == FORMAT or self._upgrade(is_new=not found)
            self._database.execute("PRAGMA synchronous = NORMAL")
            # A thread may still be adding a rollout when its run is stopped and dropped.
            self._database.execute("PRAGMA foreign_keys = ON")

    def _upgrade(self, *, is_new: bool) -> bool:
        """Bring the store to the present format in one transaction, or return False if it is read-only."""
        database = self._database
        try:
            with database:
                database.executescript(
                    f"{'PRAGMA journal_mode = WAL;' * is_new} BEGIN IMMEDIATE; {SCHEMA} "
                    f"PRAGMA user_version = {FORMAT}; DROP TABLE IF EXISTS words"
                )
                [(count,)] = database.execute("SELECT count(*) FROM rollouts")
                if count > 5000:
                    logger.warning("upgrading %s, which indexes its %d rollouts again", self.folder, count)
                index.create(database)
        except sqlite3.OperationalError as error:
            if is_new or getattr(error, "sqlite_errorcode", 0) & 0xFF != sqlite3.SQLITE_READONLY:
                raise
            return False
        return True

    def require_index(self) -> None:
        """Make the tables of `index` ready to query.

        A store of format 1 that cannot be written gets temporary ones, which last until it is closed.
        """
        with self._lock, self.explaining_errors():
            if not self._is_indexed:
                index.create(self._database, "temp")
                self._is_indexed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the database."""
        with self._lock:
            self._database.close()

    # Runs

    def new_run(
        self, kind: str, environments: Mapping[str, Origin], settings: JSONObject, parent: str | None = None
    ) -> StoredRun:
        """Store a new run with no rollouts, and return it."""
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        given = {"kind": kind, "environments": environments, "settings": settings, "parent": parent}
        return self.save_run(StoredRun.model_validate({"id": name, "created": time.time(), **given}))

    def save_run(self, run: StoredRun) -> StoredRun:
        """Store a run in place of its earlier version, and return it."""
        self.query("INSERT OR REPLACE INTO runs VALUES (?, ?, ?)", run.id, run.created, run.model_dump_json())
        return run

    def drop(self, run: StoredRun) -> None:
        """Remove a run and its rollouts. Snapshots stay, since other runs may share them.

        The rollouts go a few at a time, so that other runs' writers never wait long. If that is interrupted,
        the rest are left in an unfinished run.
        """
        some = "SELECT id, transcripts.task, body FROM rollouts LEFT JOIN transcripts ON rollout = id"
        self.query(_USAGE)
        self.query("UPDATE runs SET body = json_set(body, '$.finished', json('false')) WHERE id = ?", run.id)
        while self.has_run(run.id):
            found = self.query(f"{some} WHERE run = ? LIMIT 100", run.id)
            entries = {number: index.stored_entry(*texts) for number, *texts in found}
            with self.transaction() as database:
                for number, entry in entries.items():
                    index.remove(database, number, entry)
                    for table in ("transcripts", "usage", "rollouts"):
                        database.execute(f"DELETE FROM {table} WHERE rowid = ?", [number])
                self.drop_if_empty(run)

    def drop_if_empty(self, run: StoredRun) -> None:
        """Remove a run if it has no rollouts."""
        self.query(
            "DELETE FROM runs WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM rollouts WHERE run = ?1)", run.id
        )

    def runs(self) -> list[StoredRun]:
        """Return every run, the newest first."""
        return [self._run(*row) for row in self.query("SELECT id, body FROM runs ORDER BY created DESC")]

    def run(self, name: str) -> StoredRun:
        """Return a run by its id, either end of that, or `last`. Raises `NotStored` unless exactly one
        matches.
        """
        if exact := self.query("SELECT body FROM runs WHERE id = ?", name):
            return self._run(name, exact[0][0])
        if not (runs := self.runs()):
            raise self._no_runs()
        if name == "last":
            return runs[0]
        found = [run for run in runs if run.id.startswith(name) or run.id.endswith(name)]
        if len(found) != 1:
            known = ", ".join(run.id for run in (found or runs)[:5])
            how = "several runs like" if found else "no run"
            raise NotStored(f"{self.folder} has {how} {name!r}; the latest are {known}")
        return found[0]

    @contextmanager
    def writing(self, run: StoredRun) -> Iterator[None]:
        """Hold a run's lock for the block, or raise `StoreError` if another process has it.

        A kill frees it.
        """
        with self.explaining_errors():
            (self.folder / "locks").mkdir(exist_ok=True)
            lock = (self.folder / "locks" / run.id).open("w")
        with lock:
            for pause in (0.01, 0.05, 0.2, 0):  # `is_running` may hold it for a moment
                if _try_lock(lock, fcntl.LOCK_EX):
                    break
                time.sleep(pause)
            else:
                raise StoreError(f"another process is still running {run.id}; wait for it, or stop it")
            yield

    def is_running(self, run: str) -> bool:
        """Return whether a process is writing the run with this id."""
        with suppress(OSError), (self.folder / "locks" / run).open() as lock:
            return not _try_lock(lock, fcntl.LOCK_SH)
        return False

    def state_of(self, run: StoredRun) -> str:
        """Return `finished`, `running`, or `stopped` for an unfinished run that no process is writing."""
        return "finished" if run.finished else "running" if self.is_running(run.id) else "stopped"

    def save_audit_results(self, run: str, key: str, body: bytes) -> None:
        """Keep what an audit learnt of one task under a key, in place of anything that it held."""
        with self.transaction() as database:
            database.execute(_AUDIT_RESULTS)
            database.execute("REPLACE INTO audit_results VALUES (?, ?, ?)", [key, run, zlib.compress(body)])

    def audit_results(self, key: str) -> bytes | None:
        """Return what `save_audit_results` kept, or None if there is nothing or its run has been removed."""
        if not self.has_table("audit_results"):
            return None
        found = self.query(
            "SELECT audit_results.body FROM audit_results JOIN runs ON run = id WHERE key = ?", key
        )
        with self._parsing("an audit's result"):
            return zlib.decompress(found[0][0]) if found else None

    def has_run(self, name: str | None) -> bool:
        """Return whether there is a run with this id. A regrade's parent may have been deleted."""
        return bool(self.query("SELECT 1 FROM runs WHERE id = ?", name))

    def has_table(self, name: str) -> bool:
        """Return whether the database has a table. Some are made only when they are first written."""
        return bool(self.query("SELECT 1 FROM sqlite_master WHERE name = ?", name))

    # Rollouts

    def add(
        self,
        run: StoredRun,
        place: Place,
        task: JSONObject,
        rollout: Rollout,
        redactor: Redactor,
        group_score: float | None = None,
    ) -> Row:
        """Store a rollout and return its row. It supersedes the earlier attempts in its place, which are
        kept.
        """
        with self.explaining_errors(), self.snapshots.in_use() if rollout.states else nullcontext():
            return self._add(run, place, task, rollout, redactor, group_score)

    def _add(
        self,
        run: StoredRun,
        place: Place,
        task: JSONObject,
        rollout: Rollout,
        redactor: Redactor,
        group_score: float | None,
    ) -> Row:
        body, states, segments = self._cleaned(rollout, redactor)
        cause = redactor.clean(rollout.outcome.cause) if isinstance(rollout.outcome, Invalid) else None
        spent = (sum(rollout.seconds.values()), rollout.prompt_tokens, rollout.completion_tokens)
        reward = None if rollout.reward is None else rollout.reward + (group_score or 0)
        measures = (reward, cause, rollout.stop, *spent, group_score, " ".join(flags_of(rollout)))
        failed = encodable(redactor.clean("\n".join(failed_items(rollout.outcome))))
        phases = [rollout.seconds.get(phase, 0) for phase in PHASES]
        texts = [json.dumps(each, default=str) for each in (redactor.clean(task, keys=True), body, states)]
        packed = zlib.compress(json.dumps(segments).encode(), 1)
        entry = index.entry_of(json.loads(texts[0]), body)
        with self.transaction() as database:
            database.execute(
                'UPDATE rollouts SET superseded = 1 WHERE run = ? AND "group" = ? AND sample = ?',
                [run.id, place.group, place.sample],
            )
            number = database.execute(
                _INSERT, [run.id, *astuple(place), *measures, failed, *phases]
            ).lastrowid
            database.execute("INSERT INTO transcripts VALUES (?, ?, ?, ?, ?)", [number, *texts, packed])
            assert number
            index.add(database, number, entry)
            if rollout.cached_tokens or rollout.cost is not None:
                database.execute(_USAGE)
                database.execute(
                    "REPLACE INTO usage VALUES (?, ?, ?)", [number, rollout.cached_tokens, rollout.cost]
                )
        return Row(number, place, *measures)

    def _cleaned(self, rollout: Rollout, redactor: Redactor) -> tuple[dict[str, Any], list[str], list[Any]]:
        """Write a rollout's snapshots, and return its body, their digests and its segments, all without
        secrets.
        """
        found: set[str] = set()
        body = json.loads(json.dumps(rollout.model_dump(exclude={"segments"}), default=str))
        body, segments = redactor.clean(body, found), [segment.model_dump() for segment in rollout.segments]
        if found:
            body["no_tokens"], segments = "they would have spelt a secret", []
            for message in body["messages"]:
                message["detail"] = None
        with self.explaining_errors():
            body["before"], *states = [
                self.snapshots.put(each, redactor, found) if isinstance(each, Snapshot) else each
                for each in (rollout.before, *rollout.states)
            ]
        body["masked"] = sorted({*found, *rollout.masked})
        return body, states, segments

    def score_group(self, rows: Sequence[Row], scores: Sequence[float] | Invalid) -> None:
        """Add each score to its rollout's reward. A failure makes them all invalid, as in training."""
        with self.transaction() as database:
            if isinstance(scores, Invalid):
                database.executemany(
                    "UPDATE rollouts SET reward = NULL, cause = ? WHERE id = ?",
                    [(scores.cause, row.id) for row in rows],
                )
            else:
                database.executemany(
                    "UPDATE rollouts SET reward = reward - coalesce(group_score, 0) + ?1, group_score = ?1 "
                    "WHERE id = ?2",
                    [(score, row.id) for score, row in zip(scores, rows, strict=True)],
                )

    def rows(self, run: StoredRun, *, attempts: bool = False) -> list[Row]:
        """Return a run's rows in order. With `attempts`, the invalid ones that were retried are included."""
        return self.rows_where(
            'run = ? AND superseded <= ? ORDER BY "group", sample, attempt', run.id, attempts
        )

    def usage(self, run: StoredRun) -> tuple[int, float | None]:
        """Return the cached tokens and the cost of a run's `rows`. With no prices, the cost is None."""
        if not self.has_table("usage"):
            return 0, None
        sums = "SELECT sum(cached_tokens), sum(cost) FROM usage JOIN rollouts ON rollout = id"
        [(cached, cost)] = self.query(f"{sums} WHERE run = ? AND NOT superseded", run.id)
        return cached or 0, cost

    def rows_where(self, condition: str, *values: object) -> list[Row]:
        """Return the rows that meet a SQL condition."""
        found = self.query(
            f"SELECT id, {', '.join([*_PLACE, *_MEASURES])} FROM rollouts WHERE {condition}", *values
        )
        return [Row(row[0], Place(*row[1 : len(_PLACE) + 1]), *row[len(_PLACE) + 1 :]) for row in found]

    def locate(self, number: int) -> tuple[StoredRun, Row]:
        """Return a rollout's run and row, by its id."""
        query = "SELECT run, body FROM runs JOIN rollouts ON run = runs.id WHERE rollouts.id = ?"
        return self._run(*self._of_rollout(query, number)), self.rows_where("id = ?", number)[0]

    def read(self, number: int) -> tuple[JSONObject, Rollout]:
        """Return a rollout's task and its full record. Its `states` are digests, for `snapshots.get`."""
        return self._parsed(*self._of_rollout(f"{_TRANSCRIPTS} = ?", number))

    def read_each(self, numbers: Sequence[int]) -> Iterator[tuple[JSONObject, Rollout]]:
        """Yield what `read` would return for each of these rollouts, with fewer queries."""
        for start in range(0, len(numbers), _READ_AT_ONCE):
            batch = numbers[start : start + _READ_AT_ONCE]
            found = {
                row[0]: row for row in self.query(f"{_TRANSCRIPTS} IN ({','.join('?' * len(batch))})", *batch)
            }
            yield from (self._parsed(*found[each]) if each in found else self.read(each) for each in batch)

    def _parsed(
        self, number: int, task: str, body: str, states: str, segments: bytes
    ) -> tuple[JSONObject, Rollout]:
        with self._parsing(f"rollout {number}"):
            apart = {"states": json.loads(states), "segments": json.loads(zlib.decompress(segments))}
            return json.loads(task), Rollout.model_validate(json.loads(body) | apart)

    def query(self, query: str, *values: object) -> list[Any]:
        """Run SQL on the tables of `SCHEMA`, and return the rows."""
        with self._lock, self.explaining_errors():
            return self._database.execute(query, values).fetchall()

    def _of_rollout(self, query: str, number: int) -> Any:
        if not (found := self.query(query, str(number))):  # as text, since it may not fit in 64 bits
            raise NotStored(f"{self.folder} has no rollout {number}")
        return found[0]

    def _no_runs(self) -> NotStored:
        return NotStored(f"{self.folder} holds no runs; make one with gymwright eval, or give --store")

    def _run(self, name: str, body: str) -> StoredRun:
        with self._parsing(f"run {name}"):
            return StoredRun.model_validate_json(body)

    @contextmanager
    def _parsing(self, what: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, zlib.error) as error:
            raise StoreError(f"{what} in {self.folder} is damaged: {str(error).splitlines()[0]}") from error

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield the database, and commit all that the block does to it, or none of that if it raises."""
        with self._lock, self.explaining_errors(), self._database as database:
            database.execute("BEGIN IMMEDIATE")
            yield database

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Turn an error of the disk or of SQLite into a `StoreError` that gives the remedy."""
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            why = getattr(error, "strerror", None) or error
            raise StoreError(f"the store {self.folder} cannot be used: {why}; {_remedy(error)}") from error


@contextmanager
def _exclusively(folder: Path) -> Iterator[None]:
    """Hold a lock on a folder. SQLite does not wait for its own locks when it changes the journal mode."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _try_lock(file: IO[str], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _connect(file: Path) -> sqlite3.Connection:
    # SQLite reads through a write-ahead log only if it can make that log's files, or finds them there. With
    # neither, no process has the store open, and the database alone holds all of it.
    is_frozen = not (os.access(file.parent, os.W_OK) or file.with_name(f"{file.name}-wal").exists())
    address = file.absolute().as_uri() + "?immutable=1" * is_frozen
    return sqlite3.connect(address, uri=True, timeout=60, isolation_level=None, check_same_thread=False)


def _remedy(error: OSError | sqlite3.Error) -> str:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # the rest of it is detail
    if code == sqlite3.SQLITE_FULL or getattr(error, "errno", None) == errno.ENOSPC:
        return "free some space"
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
        return "restore its runs.sqlite, or give another --store"
    if code == sqlite3.SQLITE_BUSY:
        return "end the program that is holding it"
    return "give --store a folder on a local disk that you can write in"
