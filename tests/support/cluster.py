"""A Ray cluster on this machine, bound to loopback, whose nodes share no cache. Run, it is that cluster."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.processes import processes_in

PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
"""The last keeps Ray on loopback, on any system."""

CORES = {"head": 1, "other": 2}


class Cluster:
    def __init__(self, folder, process):
        self.other_cache, self.process = Path(folder, "other"), process
        self.address = process.stdout.readline().strip()
        assert self.address.startswith("127.0.0.1:")

    def kill_other_node(self):
        print("kill", file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "killed\n"


@contextmanager
def cluster():
    with tempfile.TemporaryDirectory(
        prefix="ray", ignore_cleanup_errors=True
    ) as folder:  # a short path, for sockets
        # With no registry, skopeo can get no image: a node has only what it is sent.
        variables = {**os.environ, **PRIVATE, "RAY_TMPDIR": folder, "GYMWRIGHT_IMAGE_TOOL": "skopeo"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-m", __name__, folder]
        with subprocess.Popen(
            command, env=variables, cwd=Path(__file__).parents[2], start_new_session=True, **pipes
        ) as process:
            try:
                yield Cluster(folder, process)
            finally:
                for each in processes_in(process.pid):
                    with suppress(ProcessLookupError):
                        os.kill(each, signal.SIGKILL)


def main(folder):
    import ray.cluster_utils

    made = ray.cluster_utils.Cluster(enable_token_auth=False)
    for name, cores in CORES.items():
        os.environ.update(NODE=name, XDG_CACHE_HOME=f"{folder}/{name}")
        node = made.add_node(num_cpus=cores, node_ip_address="127.0.0.1", include_dashboard=False)
    print(made.address, flush=True)
    for _ in sys.stdin:
        made.remove_node(node, allow_graceful=False)
        print("killed", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
