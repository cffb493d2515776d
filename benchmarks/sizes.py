"""What it costs to store large end states, open large sets of tasks, keep many images and export a run.

python -m benchmarks.sizes [store] [rows] [folders] [images] [export] [--scale 10]
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import mean
from unittest.mock import patch

from benchmarks.large_work import TASK, write_task
from gymwright import ToolCall, load
from gymwright.core.secrets import Redactor
from gymwright.harness import Harness
from gymwright.models import Scripted
from gymwright.runs import Evaluation, Store, evaluate
from gymwright.tasks.index_cache import SETTLED_NS
from gymwright.tasks.scaffold import new_task

ROLLOUTS, ROWS, FOLDERS, IMAGES, EXPORTED = 8, 1_000_000, 10_000, 100, 100_000
INSTALL = """set -e; python3 -m venv --without-pip .venv
cp -r "$(python3 -c 'import os; print(os.path.dirname(os.__file__))')" .venv/lib/copied
echo $RANDOM$RANDOM > .venv/lib/own; du -sm .venv"""


def store(folder: Path, scale: float) -> None:
    """Store one rollout that fills a virtual environment, and then a group of them."""

    async def stored_bytes(group: int) -> tuple[int, str]:
        agent = Harness(Scripted([ToolCall(name="bash", input={"command": INSTALL})]))
        with Store(folder / str(group)) as kept:
            async with load(folder / "task") as gym:
                await evaluate(gym, agent, kept, Evaluation(group=group, concurrency=1))
            written = kept.read(1)[1].steps[0].output.split()[0]
        return sum(path.stat().st_size for path in kept.folder.rglob("*") if path.is_file()), written

    new_task(folder / "task")
    count = round(ROLLOUTS * scale)
    (one, written), (group, _) = (asyncio.run(stored_bytes(each)) for each in (1, count))
    print(
        f"{written} MB written: one rollout takes {one / 1e6:.1f} MB, and {count} take {group / 1e6:.1f}, "
        f"which is {group / one:.2f} times that"
    )


def measure_command(folder: Path, *arguments: str | Path) -> str:
    """Run one of our commands, with its cache and store in `folder`, and describe its time and memory."""
    variables = {**os.environ, "XDG_CACHE_HOME": str(folder), "GYMWRIGHT_STORE": str(folder / "runs")}
    command = [sys.executable, "-m", "gymwright", *arguments]
    with subprocess.Popen(
        command, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as run:
        _, status, usage = os.wait4(run.pid, 0)
    assert not status, arguments
    return f"{usage.ru_utime + usage.ru_stime:.1f} CPU s and {usage.ru_maxrss >> 10} MiB"


def first_task(folder: Path, target: Path) -> str:
    """Play the first task of a target twice, and describe what each time cost."""
    time.sleep(SETTLED_NS / 1e9)
    command = ["eval", str(target), "--policy", "reference", "--num-tasks", "1"]
    first, second = (measure_command(folder, *command) for _ in range(2))
    return f"{first} the first time, and {second} the second"


def rows(folder: Path, scale: float) -> None:
    """Play one task of a large data file."""
    count = round(ROWS * scale)
    with (file := folder / "sums.jsonl").open("w") as out:
        out.writelines(
            f'{{"question": "What is {n} plus one?", "answer": "{n + 1}"}}\n' for n in range(count)
        )
    began = time.process_time()
    with file.open() as lines:
        assert sum(bool(json.loads(line)) for line in lines) == count
    parsing = time.process_time() - began
    print(f"{count:,} rows: {first_task(folder, file)}; json.loads of each takes {parsing:.2f}")


def folders(folder: Path, scale: float) -> None:
    """Play one of many task folders, which all differ."""
    for number in range(count := round(FOLDERS * scale)):
        own = {"task.toml": f"[verifier]\ntimeout_sec = {60 + number}", "environment/number": str(number)}
        write_task(folder / f"tasks/{number}", TASK | own)
    print(f"{count:,} task folders: {first_task(folder, folder / 'tasks')}")


def export(folder: Path, scale: float) -> None:
    """Export a run of many short rollouts, which are copies of a real one."""
    measure_command(folder, "eval", "example:echo", "--policy", "reference", "--num-tasks", "1")
    with Store(folder / "runs") as kept:
        run, (task, rollout) = kept.run("last"), kept.read(1)
        [row], redactor = kept.rows(run), Redactor()
        for number in range(1, count := round(EXPORTED * scale)):
            kept.add(run, replace(row.place, group=number // 8, sample=number % 8), task, rollout, redactor)
    cost = measure_command(folder, "export", "--format", "chat", "--output", folder / "chat.jsonl")
    with (folder / "chat.jsonl").open() as lines:
        assert sum(1 for _ in lines) == count
    print(f"Exporting {count:,} rollouts: {cost}")


def images(folder: Path, scale: float) -> None:
    """Prepare images that have Python's library as their base, and each a megabyte of its own."""
    from gymwright.sandbox import Image, get_backend
    from gymwright.sandbox.cache import disk_usage
    from gymwright.utils.cache import cache_folder
    from tests.support.images import Registry, layer, system_layer

    def cpu_seconds() -> float:
        """Return the time of this process and of its supervisor, without the stand-in that pulls."""
        children = (file.read_text().split() for file in Path("/proc/self/task").glob("*/children"))
        stats = [Path(f"/proc/{pid}/stat").read_text().split() for each in children for pid in each]
        ticks = sum(int(fields[13]) + int(fields[14]) for fields in stats)
        return time.process_time() + ticks / os.sysconf("SC_CLK_TCK")

    library, left_out = Path(os.__file__).parent, {"site-packages", "test", "__pycache__"}
    names = [path.relative_to(library) for path in sorted(library.rglob("*")) if path.is_file()]
    base = layer(
        {f"opt/{name}": (library / name).read_bytes() for name in names if left_out.isdisjoint(name.parts)}
    )
    registry, backend = Registry(folder / "registry"), get_backend("bubblewrap")
    distinct, seconds = len(system_layer()) + len(base), []
    with patch.dict(os.environ, registry.variables, XDG_CACHE_HOME=str(folder)):
        try:
            backend.check()
            for number in range(count := round(IMAGES * scale)):
                own = layer({f"app/{part % 8}/{part}": os.urandom(16_000) for part in range(64)})
                distinct, image = distinct + len(own), Image(registry.publish(f"task-{number}", base, own))
                began = cpu_seconds()
                asyncio.run(backend.prepare(image))
                seconds.append(cpu_seconds() - began)
                (folder / f"registry/{image.name}.tar").unlink()
            [taken] = disk_usage([str(cache_folder())]).values()
        finally:
            backend.clear_cache()
    print(
        f"{count:,} images on a base of {len(base) / 1e6:.0f} MB take {taken / 1e6:.0f} MB, "
        f"{taken / distinct:.2f} times their {distinct / 1e6:.0f} distinct; "
        f"the first takes {seconds[0]:.2f} CPU s, and a later one {mean(seconds[1:]):.2f}"
    )


if __name__ == "__main__":
    cases = {case.__name__: case for case in (store, rows, folders, images, export)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases))
    parser.add_argument("--scale", type=float, default=1, help="multiply each size by this")
    options = parser.parse_args()
    for case in options.cases:
        with tempfile.TemporaryDirectory() as name:
            cases[case](Path(name), options.scale)
