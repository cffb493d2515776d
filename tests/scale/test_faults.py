import json
import os
import subprocess
import sys

import pytest

from tests.support.chaos import MENDABLE

pytestmark = pytest.mark.scale

EPISODES = 10_000 if os.environ.get("FULL") else 600
ON_A_SMALL_DISK = 'mount -t tmpfs -o size=256m none "$1/disk" && exec "$0" -m tests.support.chaos "$@"'


@pytest.mark.timeout(1800)
def test_no_fault_gives_a_wrong_reward_runs_a_tool_twice_or_leaks(tmp_path, sandboxed, monkeypatch):
    for name in ("disk", "tmp"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    apart = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    words = [sys.executable, tmp_path, str(EPISODES), os.environ.get("SEED", "0")]
    done = subprocess.run(
        [*apart, "sh", "-c", ON_A_SMALL_DISK, *words], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr[-3000:]
    print(done.stdout)
    report = json.loads(done.stdout)
    assert (report["wrong"], report["invalid without cause"], report["run twice"], report["leaked"]) == (
        [],
        [],
        [],
        {},
    )
    assert report["stored"] == EPISODES and EPISODES / 2 < report["graded"] < report["played"]
    assert report["of those, hit by network faults"] > EPISODES / 10
    killed = {f"{what} killed" for what in ("server", "sandbox", "grader")}
    assert set(report["faults"]) >= {*MENDABLE, *killed, "full disk"}
