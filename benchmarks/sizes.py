"""What a large end state costs to store, and a large data file to open.

python -m benchmarks.sizes [store] [rows] [images]
"""

import asyncio
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from gymwright import ToolCall, load
from gymwright.harness import Harness
from gymwright.models import Scripted
from gymwright.runs import Evaluation, Store, evaluate
from gymwright.tasks.index_cache import SETTLED_NS
from gymwright.tasks.scaffold import new_task

ROLLOUTS, ROWS = 8, 1_000_000
INSTALL = """set -e; python3 -m venv --without-pip .venv
cp -r "$(python3 -c 'import os; print(os.path.dirname(os.__file__))')" .venv/lib/copied
echo $RANDOM$RANDOM > .venv/lib/own; du -sm .venv"""


def store(folder: Path) -> None:
    """Store one rollout that fills a virtual environment, and then a group of them."""

    async def stored_bytes(group: int) -> tuple[int, str]:
        agent = Harness(Scripted([ToolCall(name="bash", input={"command": INSTALL})]))
        with Store(folder / str(group)) as kept:
            async with load(folder / "task") as gym:
                await evaluate(gym, agent, kept, Evaluation(group=group, concurrency=1))
            written = kept.read(1)[1].steps[0].output.split()[0]
        return sum(path.stat().st_size for path in kept.folder.rglob("*") if path.is_file()), written

    new_task(folder / "task")
    (one, written), (group, _) = (asyncio.run(stored_bytes(count)) for count in (1, ROLLOUTS))
    print(
        f"{written} MB written: one rollout takes {one / 1e6:.1f} MB, and {ROLLOUTS} take {group / 1e6:.1f}, "
        f"which is {group / one:.2f} times that"
    )


def rows(folder: Path) -> None:
    """Play one task of a large file twice, each time in a new process."""
    with (file := folder / "sums.jsonl").open("w") as out:
        out.writelines(f'{{"question": "What is {n} plus one?", "answer": "{n + 1}"}}\n' for n in range(ROWS))
    time.sleep(SETTLED_NS / 1e9)
    began = time.process_time()
    with file.open() as lines:
        assert sum(bool(json.loads(line)) for line in lines) == ROWS
    parsing = time.process_time() - began
    command = [
        sys.executable,
        "-m",
        "gymwright",
        "eval",
        str(file),
        "--policy",
        "reference",
        "--num-tasks",
        "1",
    ]
    variables = {**os.environ, "XDG_CACHE_HOME": str(folder), "GYMWRIGHT_STORE": str(folder / "runs")}
    for which in ("first", "second"):
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run(command, env=variables, check=True, capture_output=True)
        seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        print(f"{ROWS:,} rows, {which} time: {seconds:.1f} CPU s, {seconds / parsing:.1f} times json.loads")


def images(folder: Path) -> None:
    """Prepare 100 images that have Python's library as their base, and each a megabyte of its own."""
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
            for number in range(100):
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
        f"100 images on a base of {len(base) / 1e6:.0f} MB take {taken / 1e6:.0f} MB, "
        f"{taken / distinct:.2f} times their {distinct / 1e6:.0f} distinct; "
        f"the first takes {seconds[0]:.2f} CPU s, and a later one {sum(seconds[1:]) / 99:.2f}"
    )


if __name__ == "__main__":
    for case in (store, rows, images):
        if case.__name__ in (sys.argv[1:] or [case.__name__]):
            with tempfile.TemporaryDirectory() as name:
                case(Path(name))
