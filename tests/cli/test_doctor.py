import json
import os

from tests.support.commands import run
from tests.support.engine import IMAGE
from tests.support.tasks import write_task

LIMITS = {"time limit", "output limit", "memory limit", "disk limit", "process limit"}


def test_it_tries_every_limit(backend):
    done = run("doctor", "--image", IMAGE, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["sandbox"]) == (0, backend.name)
    assert {finding["subject"] for finding in report["findings"] if finding["ok"]} >= LIMITS


def test_without_bubblewrap_nothing_runs_and_the_remedy_is_named(tmp_path):
    bare = os.environ | {"PATH": str(tmp_path)}
    examined = run("doctor", env=bare)
    assert examined.returncode == 1 and "sudo apt-get install bubblewrap" in examined.stdout
    served = run("serve", write_task(tmp_path / "task"), "--port", 0, env=bare)
    assert served.returncode == 2 and "sudo apt-get install bubblewrap" in served.stderr
    served = run("serve", tmp_path / "task", "--port", 0, "--sandbox", "none")
    assert served.returncode == 2 and "there is no sandbox 'none'" in served.stderr
