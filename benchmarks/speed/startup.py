"""From starting Python to its exit, with the files in the system's cache."""

import os
import subprocess
import time
from statistics import median
from typing import Any

from benchmarks.speed.sides import OURS, PEER, Row, Side

AUTHORING = "from gymwright import Environment, ToolOutput, tool"


def cost(side: Side, *words: object) -> tuple[float, float]:
    """Milliseconds and MiB."""
    began = time.perf_counter()
    with subprocess.Popen(list(map(str, words)), env=side.variables, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, words
    return (time.perf_counter() - began) * 1000, usage.ru_maxrss / 1024


def measure(rounds: int) -> list[Row]:
    commands: dict[str, tuple[Any, ...]] = {
        "peer": (PEER, PEER.python, "-c", "import openreward.environments"),
        "`import gymwright`": (OURS, OURS.python, "-c", "import gymwright"),
        "`gymwright --help`": (OURS, OURS.python.with_name("gymwright"), "--help"),
        "authoring": (OURS, OURS.python, "-c", AUTHORING),
    }
    turns = [{name: cost(*command) for name, command in commands.items()} for _ in range(2 * rounds + 1)][1:]
    times, sizes = (
        {name: median(turn[name][part] for turn in turns) for name in commands} for part in (0, 1)
    )
    note = (
        f"Names are imported on first use: `{AUTHORING}` takes {times['authoring']:.0f} ms, "
        f"{times['peer'] / times['authoring']:.1f} times less, and {sizes['authoring']:.0f} MiB "
        f"to its {sizes['peer']:.0f}."
    )
    return [
        Row(name, "ms", times[name], times["peer"], 15, note=note if "import" in name else "")
        for name in commands
        if name.startswith("`")
    ]
