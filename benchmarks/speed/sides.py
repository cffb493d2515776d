"""The two sides of a comparison, and running something as either."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tests.support import peers

FOLDER = Path(__file__).parent


class Side(NamedTuple):
    library: str
    python: Path

    @property
    def variables(self) -> dict[str, str]:
        quiet = {"OPENREWARD_LOG_LEVEL": "ERROR", "TRL_EXPERIMENTAL_SILENCE": "1", **peers.QUIET}
        return {**os.environ, **quiet, "SPEED_LIBRARY": self.library}

    def run(self, module: str, *arguments: object) -> Any:
        """The JSON that a module of this package prints last."""
        command = [str(self.python), "-m", f"{__package__}.{module}", *map(str, arguments)]
        done = subprocess.run(command, env=self.variables, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])


OURS, PEER = Side("gymwright", Path(sys.executable)), Side("openreward.environments", peers.PYTHON)


class Served(NamedTuple):
    url: str
    process: int

    @property
    def cpu_seconds(self) -> float:
        """Of all its threads, in the kernel and out of it."""
        fields = Path(f"/proc/{self.process}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@contextmanager
def serving(side: Side, environment: str) -> Iterator[Served]:
    """Ours as `gymwright serve` runs it, with no flag but the port. The peer's is tuned."""
    ours = ["gymwright", "serve", f"{FOLDER / 'environments.py'}:{environment}", "--port", "0"]
    words = ours if side is OURS and environment else [f"{__package__}.tuned_server", environment]
    with subprocess.Popen([side.python, "-m", *words], env=side.variables, stdout=subprocess.PIPE) as server:
        assert server.stdout
        try:
            yield Served(server.stdout.readline().split()[-1].decode(), server.pid)
        finally:
            server.kill()


class Row(NamedTuple):
    work: str
    unit: str
    ours: float
    theirs: float
    goal: float
    more_is_better: bool = False
    note: str = ""

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs if self.more_is_better else self.theirs / self.ours
