"""What a sandbox costs, beside Harbor on Docker and bare bubblewrap, in one run."""

import argparse
import asyncio
import os
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.harbor import rollout, task_and_engine, trial_spans
from gymwright import load
from gymwright.sandbox import Image, SandboxSpec, get_backend, start_sandbox
from tests.support import engine

Work = Callable[[], Awaitable[object]]

BARE = "bwrap --unshare-all --die-with-parent --ro-bind / / --proc /proc --dev /dev true".split()


async def milliseconds(rounds: int, *works: Work) -> list[float]:
    """The median of each. They take turns, so that a busy moment slows them all alike."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(rounds + 1):
        for work, taken in zip(works, times, strict=True):
            began = time.perf_counter()
            await work()
            taken.append(time.perf_counter() - began)
    return [median(taken[1:]) * 1000 for taken in times]


async def plainly(*commands: list[str]) -> None:
    for command in commands:
        subprocess.run(command, check=True)  # noqa: ASYNC221 (an event loop would only add to the baseline)


async def start(spec: SandboxSpec) -> None:
    async with await start_sandbox(spec) as sandbox:
        assert (await sandbox.run("true")).ok


def report(work: str, ours: float, against: str, theirs: float, goal: float) -> bool:
    """The goal is the most that ours may take, as a share of theirs."""
    met = ours / theirs <= goal
    ratio, bar = (
        (f"{theirs / ours:.0f} times faster", 1 / goal) if goal < 1 else (f"{ours / theirs:.2f} times", goal)
    )
    print(
        f"| {work} | {ours:.2f} | {against} | {theirs:.2f} | {ratio} | {bar:g} | {'yes' if met else 'NO'} |"
    )
    return met


async def measure(task: Path, harbor: str, rounds: int) -> bool:
    folder = task.parent
    for number in range(20_000):
        (file := folder / "large" / str(number % 200) / str(number)).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(os.urandom(10_000))
    small, large = (
        SandboxSpec(Image(engine.IMAGE, files=folder / name)) for name in ("task/environment", "large")
    )
    await get_backend().prepare(large.image)
    os.sync()

    async with load(task) as gym, load(task, image="host") as on_host, await start_sandbox(small) as sandbox:
        ours, hosted, bare = await milliseconds(
            rounds, partial(rollout, gym), partial(rollout, on_host), partial(plainly, BARE, BARE)
        )
        command, bash = await milliseconds(
            5 * rounds, partial(sandbox.run, "true"), partial(plainly, ["bash", "-c", "true"])
        )
    with_large, with_small = await milliseconds(rounds, partial(start, large), partial(start, small))
    async with load(task, sandbox=engine.NAME) as gym:
        [contained] = await milliseconds(5, partial(rollout, gym))
    theirs = median((end - began).total_seconds() for began, end in trial_spans(harbor, task, 5, 1)) * 1000

    print("| Work | Ours, ms | Against | Theirs, ms | Ratio | Goal | Met |\n" + "|---" * 7 + "|")
    met = [
        report("Two-phase rollout", ours, "Harbor, one phase", theirs, 1 / 40),
        report("Two-phase rollout", ours, "Two bare bubblewrap starts", bare, 3),
        report("Command in a live sandbox", command, "`bash -c`", bash, 2),
        report("Start with a 200 MB world", with_large, "Start with an empty one", with_small, 1.1),
    ]
    print(f"\nThe same rollout on the host image: {hosted:.1f} ms, {hosted / bare:.2f} times the bare starts")
    print(f"With --sandbox {engine.NAME}: {contained:.0f} ms")
    return all(met)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--harbor", default="harbor", help="Harbor's command")
    parser.add_argument("--rounds", type=int, default=200)
    options = parser.parse_args()
    with task_and_engine(options.harbor) as task:
        sys.exit(0 if asyncio.run(measure(task, options.harbor, options.rounds)) else 1)


if __name__ == "__main__":
    main()
