import subprocess
import sys

from gymwright.runs import Store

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


INTERRUPTED_WHILE_STORING = """
import signal, threading, time
from gymwright.runs import Store
from gymwright.trl import OpenRewardSpec

def add(*arguments, add=Store.add):
    Store.add = add
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    time.sleep(0.2)
    return add(*arguments)

Store.add = add
signal.signal(signal.SIGINT, signal.default_int_handler)
spec = OpenRewardSpec("example:echo", store="store")
group = [spec.environment_factory() for _ in range(4)]
for adapter in group:
    adapter.reset()
spec.reward_funcs(environments=group)
"""


def test_ctrl_c_leaves_no_half_of_a_group_in_the_store(tmp_path):
    command = [sys.executable, "-c", INTERRUPTED_WHILE_STORING]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.stderr.endswith("KeyboardInterrupt\n")
    with Store(tmp_path / "store") as store:
        assert [row.place.sample for row in store.rows(store.run("last"))] == [0, 1, 2, 3]
