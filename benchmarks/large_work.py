"""What a rollout costs when its agent writes many files or many bytes, and what that costs its neighbours.

python -m benchmarks.large_work [--files 50000] [--megabytes 150]
"""

import argparse
import asyncio
import os
import re
import resource
import subprocess
import tempfile
import time
from collections.abc import Awaitable
from pathlib import Path
from statistics import median

from gymwright import ToolCall, load
from gymwright.core.gym import Gym
from gymwright.harness import Harness
from gymwright.models import Scripted
from gymwright.runs import Evaluation, Store, evaluate

WRITE_FILES = """python3 -c "import os
for number in range({count}):
    folder = f'node_modules/p{{number // 100}}'
    number % 100 or os.makedirs(folder)
    open(f'{{folder}}/f{{number}}.js', 'w').write(f'x={{number}};' * 20)"
"""
TASK = {
    "instruction.md": "Write 42 to out.",
    "solution/solve.sh": "#!/bin/bash\necho 42 > out",
    "tests/test.sh": "#!/bin/bash\n[ -e slow ] && sleep 1\ngrep -cx 42 out > /logs/verifier/reward.txt",
}


def write_task(folder: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def processor_seconds(process: str = "self") -> float:
    """Return the time of a process and of all its descendants, running or not."""
    fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
    threads = Path(f"/proc/{process}/task").glob("*/children")
    children = [child for listing in threads for child in listing.read_text().split()]
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK") + sum(map(processor_seconds, children))


def shared_megabytes() -> float:
    """Return the memory that files take on this machine, which is where bubblewrap keeps a sandbox's."""
    return int(re.findall(r"Shmem: +(\d+)", Path("/proc/meminfo").read_text())[0]) / 1024


async def rollout(gym: Gym, command: str) -> float:
    """Play, grade and store a rollout that runs a command and solves the task. Returns its seconds."""
    calls = [ToolCall(name="bash", input={"command": f"{command}\necho 42 > out"}), ToolCall(name="submit")]
    with tempfile.TemporaryDirectory() as folder, Store(folder) as store:
        began = time.perf_counter()
        await evaluate(gym, Harness(Scripted(calls)), store, Evaluation())
        seconds = time.perf_counter() - began
        assert store.read(1)[1].reward == 1
    return seconds


async def many_files(gym: Gym, count: int) -> None:
    command = WRITE_FILES.format(count=count)
    with tempfile.TemporaryDirectory() as folder:
        outside = await cost_of(asyncio.to_thread(subprocess.check_call, command, shell=True, cwd=folder))
    inside = await cost_of(rollout(gym, command))
    print(f"{count:,} files: {inside:.1f} CPU s, {inside / outside:.1f} times writing them outside")
    print(f"This process has taken {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB at most")
    alone = [await rollout(gym, "") for _ in range(20)]
    large, beside = asyncio.create_task(rollout(gym, command)), []
    while not large.done():
        beside.append(await rollout(gym, ""))
    await large
    for name, times in {"alone": alone, "beside it": beside}.items():
        print(f"A small rollout {name}: {median(times) * 1000:.0f} ms, and {max(times) * 1000:.0f} at most")


async def cost_of(work: Awaitable[object]) -> float:
    before = processor_seconds()
    await work
    return processor_seconds() - before


async def many_bytes(gym: Gym, megabytes: int) -> None:
    before = peak = shared_megabytes()
    playing = asyncio.create_task(rollout(gym, f"head -c {megabytes}M /dev/zero > slow"))
    while not playing.done():
        peak = max(peak, shared_megabytes())
        await asyncio.wait([playing], timeout=0.01)
    await playing
    print(f"{megabytes} MiB written: {(peak - before) / megabytes:.2f} times that in memory at most")


async def main(folder: Path, options: argparse.Namespace) -> None:
    write_task(folder, TASK)
    async with load(folder) as gym:
        await rollout(gym, "")
        await many_files(gym, options.files)
        await many_bytes(gym, options.megabytes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=50_000)
    parser.add_argument("--megabytes", type=int, default=150)
    with tempfile.TemporaryDirectory() as name:
        asyncio.run(main(Path(name), parser.parse_args()))
