"""Time and memory at the usual size and at ten times that. Exits with 1 where either grows much faster."""

import asyncio
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from gymwright import Environment, JSONObject, Server, ToolCall, load, tool
from gymwright.harness import Harness
from gymwright.models import Scripted
from gymwright.runs import Evaluation, Store, evaluate
from gymwright.trl import OpenRewardSpec

MOST = 15
"""Ten, and room for noise."""
SMALLEST_MIB = 4


class Sized(Environment):
    count = 1

    @classmethod
    def list_tasks(cls, split: str) -> list[JSONObject]:
        return [{"question": f"What is {number} + 1?"} for number in range(cls.count)]

    def get_prompt(self) -> str:
        return str(self.task_spec["question"])

    @tool
    async def read(self, size: int) -> str:
        """Give this many characters."""
        return "some words " * (size // 11)


async def played(turns: list[ToolCall], folder: Path) -> None:
    """Over HTTP, through the harness, and into a store."""
    agent = Harness(Scripted(turns), max_turns=len(turns) + 1)
    with Server([Sized]).listen() as url, Store(folder) as store:
        async with load(url) as gym:
            summary = await evaluate(gym, agent, store, Evaluation(group=4, concurrency=1))
    assert (summary.rollouts, summary.invalid) == (4, 0)


async def served_tasks(size: int, folder: Path) -> None:
    sized = type("Sized", (Sized,), {"count": size})  # a class lists its tasks once
    with Server([sized]).listen() as url, OpenRewardSpec(url) as spec:
        assert len(spec.rows) == size
        assert str(size - 1) in spec.environment_factory().reset(**spec.rows[-1])


async def file_tasks(size: int, folder: Path) -> None:
    with (folder / "sums.jsonl").open("w") as file:
        file.writelines(f'{{"question": "What is {n} + 1?", "answer": {n + 1}}}\n' for n in range(size))
    async with load(folder / "sums.jsonl") as gym, gym.open("train", -1) as episode:
        assert getattr(await episode.finish(str(size)), "reward", None) == 1


async def result(size: int, folder: Path) -> None:
    await played([ToolCall(name="read", input={"size": size})], folder)


async def turns(size: int, folder: Path) -> None:
    await played([ToolCall(name="read", input={"size": 1000})] * size, folder)


CASES: dict[str, tuple[Callable[[int, Path], Awaitable[None]], int]] = {
    "Served tasks, as TRL's rows": (served_tasks, 100_000),
    "Tasks in a data file": (file_tasks, 100_000),
    "Bytes in a tool's result": (result, 1_000_000),
    "Turns in an episode": (turns, 100),
}


def measure(case: str, size: int) -> list[float]:
    """CPU seconds and MiB, over and above what a tiny run of the same takes first."""
    work = CASES[case][0]

    async def run(size: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            await work(size, Path(folder))

    asyncio.run(run(1))
    began, peak = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    asyncio.run(run(size))
    return [time.process_time() - began, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) / 1024]


def main() -> None:
    print("| What grows | From | To | CPU seconds | Times | MiB | Times |\n" + "|---" * 7 + "|")
    ratios = []
    for case, (_, size) in CASES.items():
        (time_1, memory_1), (time_10, memory_10) = (
            json.loads(subprocess.check_output([sys.executable, "-m", __spec__.name, case, str(each)]))
            for each in (size, 10 * size)
        )
        ratios += [slower := time_10 / time_1, larger := memory_10 / max(memory_1, SMALLEST_MIB)]
        print(
            f"| {case} | {size:,} | {10 * size:,} | {time_1:.2f} to {time_10:.2f} | {slower:.1f} "
            f"| {memory_1:.0f} to {memory_10:.0f} | {larger:.1f} |",
            flush=True,
        )
    sys.exit(max(ratios) > MOST)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(measure(sys.argv[1], int(sys.argv[2])))
    else:
        main()
