import subprocess
import sys

SCRIPT = """
import signal
from gymwright.trl import OpenRewardSpec, as_one_run
from tests.support.lab import Lab

class Tidy(Lab):
    def teardown(self):
        print("torn down")

with as_one_run():
    OpenRewardSpec(Tidy, discover_task_tools=False).environment_factory().reset()
    signal.raise_signal(signal.SIGTERM)
"""


def test_sigterm_closes_the_episodes_of_a_lone_process(pytestconfig):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=pytestconfig.rootpath, capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stdout, done.stderr) == (143, "torn down\n", "")
