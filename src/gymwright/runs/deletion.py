"""Deletes runs from a store, and gives back the space that no other run needs."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack

from gymwright.runs.records import StoredRun
from gymwright.runs.store import Store, StoreError

logger = logging.getLogger(__name__)


def delete_runs(store: Store, runs: Sequence[StoredRun]) -> int:
    """Remove runs, and all that no other run needs, and return how many bytes that freed.

    Raises `StoreError`, and removes none, if a process is writing one of them or a run that draws on one.
    """
    before, names = _size(store), {run.id for run in runs}
    has_audit = any(run.kind == "audit" for run in runs)
    with ExitStack() as locks:
        for run in store.runs():
            if run.id in names or run.parent in names or (has_audit and run.kind == "audit"):
                locks.enter_context(store.writing(run))
        others = [run for run in store.runs() if run.id not in names]
        for run in runs:
            _keep_for(store, others, store.run(run.id))  # read again, since it may have a new parent
            store.drop(run)
            (store.folder / "locks" / run.id).unlink()
    if store.has_table("audit_results"):
        store.query("DELETE FROM audit_results WHERE run NOT IN (SELECT id FROM runs)")
    in_use = (
        "SELECT value FROM transcripts, json_each(states) "
        "UNION SELECT json_extract(body, '$.before') FROM transcripts"
    )
    with store.explaining_errors():
        store.snapshots.keep_only(lambda: [digest for (digest,) in store.query(in_use) if digest])
    _shrink(store)
    return max(before - _size(store), 0)


def _keep_for(store: Store, others: Sequence[StoredRun], run: StoredRun) -> None:
    """Leave other runs what they need of one that is about to be dropped.

    Its regrades become regrades of its own parent, if it has one. An audit that reused its findings gets
    the rollouts that they name.
    """
    with store.transaction() as database:
        if run.parent:
            database.execute(
                """UPDATE rollouts
                SET source = (SELECT source FROM rollouts AS old WHERE old.id = rollouts.source)
                WHERE source IN (SELECT id FROM rollouts WHERE run = ?)""",
                [run.id],
            )
            database.execute(
                """UPDATE runs SET body = json_set(body, '$.parent', ?)
                WHERE json_extract(body, '$.parent') = ?""",
                [run.parent, run.id],
            )
        for other in others:
            report = other.report or {}
            for finding in (*report.get("findings", ()), *report.get("warnings", ())):
                database.execute(
                    """UPDATE rollouts SET run = ?1,
                    "group" = (SELECT coalesce(max("group"), -1) + 1 FROM rollouts WHERE run = ?1)
                    WHERE id = ?2 AND run = ?3""",
                    [other.id, finding.get("rollout"), run.id],
                )


def _shrink(store: Store) -> None:
    """Give the database's free pages back to the disk, unless a run is being written and can use them.

    It locks the whole database, and for a large one that lasts longer than a writer would wait.
    """
    if not any(store.is_running(run.id) for run in store.runs()):
        for statement in ("INSERT INTO words (words) VALUES ('optimize')", "VACUUM"):
            try:
                store.query(statement)
            except StoreError as error:  # each needs room for a copy, and the disk may be full
                logger.warning("the runs are deleted, but their database did not shrink: %s", error)
        store.query("PRAGMA wal_checkpoint(TRUNCATE)")


def _size(store: Store) -> int:
    return sum(path.stat().st_size for path in store.folder.rglob("*") if path.suffix != ".partial")
