"""verl and tinker-cookbook, each in its own virtual environment, drive the adapters."""

from collections import Counter

import pytest

from gymwright.runs import Store
from tests.support.cluster import PRIVATE
from tests.support.peers import ROOT, run_peer
from tests.support.tiny import save_qwen_like_model

pytestmark = [pytest.mark.trainers, pytest.mark.usefixtures("sandboxed"), pytest.mark.timeout(600)]

QUIET = {**PRIVATE, "TINKER_TELEMETRY": "0", "HF_HUB_OFFLINE": "1"}
VALID, SEGMENTS = 3 + 3 + 1 + 3, 3 + 4 + 4


def run(name, *arguments):
    python = ROOT / ".tools/trainers" / name / "bin/python"
    return run_peer(f"{name}_trainer.py", *arguments, variables=QUIET, python=python, seconds=550)


async def test_verl(tmp_path):
    report = await run(
        "verl", save_qwen_like_model(tmp_path / "model"), tmp_path, ROOT / "recipes/verl/overrides.txt"
    )
    assert (report["rows"], report["versions"]) == (SEGMENTS, [6])
    assert "rollouts of conformance were invalid" in report["stopped"]
    with Store(tmp_path / "store") as store:
        [run_of_both_workers] = store.runs()
        rows = [row for row in store.rows(run_of_both_workers) if row.place.group < 4]
        assert (len(rows), sum(row.reward is not None for row in rows), rows[0].place.step) == (16, VALID, 7)
        assert sum(bool(store.read(row.id)[1].states) for row in rows) >= VALID


async def test_tinker(tmp_path):
    report = await run("tinker", save_qwen_like_model(tmp_path / "model"), tmp_path / "store")
    assert (report["rows"], report["reward"], report["held_out"]) == (SEGMENTS, pytest.approx(6 / 9), 3)
    assert "not-for-logs" not in report["config"]
    with Store(tmp_path / "store") as store:
        reviews, conformance = store.runs()
        assert sum(row.reward is not None for row in store.rows(conformance)) == VALID and reviews.finished
        places = Counter((row.place.split, row.place.step) for row in store.rows(reviews))
    assert places == {("train", 0): 4, ("test", 1): 3}
