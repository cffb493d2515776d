"""Runs the jobs of `limited_worker` in other processes, each for a limited processor time."""

import json
import os
import signal
import subprocess
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from gymwright.core.errors import EnvironmentFailure
from gymwright.utils.own_python import OwnPython


class TooSlow(Exception):
    """The job ran out of time, or it twice crashed a worker that can run a harmless job."""


class WorkerPool:
    """Worker processes, which start as needed and end when this process does. Any thread may use it."""

    def __init__(self) -> None:
        self.idle: list[subprocess.Popen[str]] = []
        self._slots = threading.BoundedSemaphore(min(os.cpu_count() or 1, 8))

    def run(self, job: str, seconds: float, arguments: list[Any], *, control: list[Any]) -> Any:
        """Run a job and return its result. Blocks.

        If the job times out or crashes, it is run on `control`, which are arguments with nothing of the
        agent's in them. Raises `TooSlow` if the control works, and `EnvironmentFailure` if it does not or if
        the job raises.
        """
        with self._slots:
            for _ in range(2):
                if isinstance(reply := self._ask(seconds, job, arguments), dict):
                    break
                if reply == -signal.SIGPROF:
                    break
            if not isinstance(reply, dict) and not isinstance(self._ask(seconds, job, control), dict):
                raise EnvironmentFailure("the verifier fails on a control too")
        if not isinstance(reply, dict):
            raise TooSlow(f"checking it took more than {seconds:g} s, or crashed")
        if "error" in reply:
            raise EnvironmentFailure(reply["error"], "the verifier's own settings cannot be used")
        return reply["result"]

    def _ask(self, *question: object) -> dict[str, Any] | int:
        """Send a job to a worker. Returns its reply, or the status with which the worker ended."""
        try:
            worker = self.idle.pop()
        except IndexError:
            command = [OwnPython.program, "-P", str(Path(__file__).with_name("limited_worker.py"))]
            worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert worker.stdin and worker.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(question), file=worker.stdin, flush=True)
        if not (line := worker.stdout.readline()):
            with suppress(BrokenPipeError), worker:  # leaving it closes the pipes
                pass
            return worker.wait()
        self.idle.append(worker)
        return dict(json.loads(line))


pool = WorkerPool()
os.register_at_fork(after_in_child=pool.__init__)  # type: ignore[misc]
