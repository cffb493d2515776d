"""`format-1` is a store as the first release wrote it. Never write it again: it must always open."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from gymwright.audit.report import Report
from gymwright.core.secrets import Redactor
from gymwright.runs import Store, signal_of
from gymwright.runs.index import phrase
from gymwright.runs.store import StoreError
from tests.support import commands


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "old")


def test_a_store_of_format_1_opens_whole(old):
    with Store(old, create=False) as store:
        audit, echoes, regrade, repair = store.runs()
        assert [run.kind for run in store.runs()] == ["audit", "eval", "regrade", "eval"]
        assert (regrade.parent, repair.environments["repair"].target) == (repair.id, "example:repair")
        assert Report.model_validate(audit.report).ok
        assert [row.reward for run in (echoes, regrade, repair) for row in store.rows(run)] == [1] * 4
        assert signal_of(store, echoes)

        _, rollout = store.read(store.rows(repair)[0].id)
        assert rollout.steps[-1].finished and rollout.messages[0].role == "user" and rollout.outcome.verdicts
        assert store.snapshots.get(rollout.states[-1], Redactor({})).changes()


def test_upgrading_it_indexes_every_rollout_and_a_failed_upgrade_changes_nothing(old, monkeypatch):
    def fail(*_):
        raise sqlite3.OperationalError("database or disk is full")

    with monkeypatch.context() as patch, pytest.raises(StoreError, match="full"):
        patch.setattr("gymwright.runs.index.add", fail)
        Store(old)
    with closing(sqlite3.connect(old / "runs.sqlite")) as database:
        assert database.execute("PRAGMA user_version").fetchall() == [(1,)]
        assert database.execute("SELECT count(*) FROM words WHERE words MATCH 'tests'").fetchall() == [(2,)]
    with Store(old) as store:
        assert store.query("SELECT count(*) FROM scores") == store.query("SELECT count(*) FROM rollouts")
        for run, left in zip(store.runs()[2:], (1, 0), strict=True):
            store.drop(run)
            assert store.query("SELECT count(*) FROM words WHERE words MATCH ?", phrase("<=")) == [(left,)]


def test_it_can_be_exported_and_added_to(old, tmp_path):
    with Store(old) as store:
        run = store.runs()[1].id
    assert commands.run("export", run, "--store", old, "--output", tmp_path / "out.jsonl").returncode == 0
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 2
    assert (
        commands.run("eval", "example:echo", "--policy", "noop", "--num-tasks", 1, "--store", old).returncode
        == 0
    )
