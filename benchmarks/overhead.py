"""What gymwright adds to a task's own commands, in a rollout that is played, graded, protected and stored.

    python -m benchmarks.overhead 'rows.jsonl#repos=clones' --image host --num-tasks 3

Each task's reference is played once to build and check it, and then timed.
"""

import argparse
import asyncio
import logging
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from benchmarks.harbor import timed_trials
from gymwright import load
from gymwright.core.gym import Gym
from gymwright.harness import Harness
from gymwright.models import Reference
from gymwright.runs import Evaluation, Store, evaluate
from gymwright.tasks.grader import Grader
from gymwright.tasks.world import TaskWorld


async def timed_rollout(gym: Gym, index: int, store: Store) -> tuple[float, float]:
    """Return the seconds of the solution's and the tests' commands, and of all else. Both are NaN unless
    the rollout earns full marks.
    """
    commands: list[float] = []

    def timing(run: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
        async def timed(*arguments: Any) -> Any:
            began = time.perf_counter()
            result = await run(*arguments)
            commands.append(time.perf_counter() - began)
            return result

        return timed

    with (
        patch.object(TaskWorld, "run", timing(TaskWorld.run)),
        patch.object(Grader, "_run_script", timing(Grader._run_script)),
    ):
        began = time.perf_counter()
        plan = Evaluation(indices=[index], retries=0, max_invalid_share=1)
        summary = await evaluate(gym, Harness(Reference()), store, plan)
        seconds = time.perf_counter() - began
    if summary.mean_reward != gym.info.maximum:
        return float("nan"), float("nan")
    return sum(commands), seconds - sum(commands)


def report(task: str, runner: str, times: Sequence[tuple[float, float]]) -> None:
    commands, overhead = (median(each) * 1000 for each in zip(*times, strict=True))
    print(
        f"| {task} | {runner} | {commands:,.0f} | {overhead:,.0f} | {overhead / commands:.0%} |", flush=True
    )


async def main(options: argparse.Namespace, store: Store) -> None:
    print("| Task | Played by | Its commands, ms | Overhead, ms | Share |\n|---|---|---|---|---|")
    names = set()
    for sandbox in options.sandbox:
        async with load(options.target, image=options.image, sandbox=sandbox) as gym:
            for index in range(min(options.num_tasks, await gym.num_tasks("train"))):
                times = [await timed_rollout(gym, index, store) for _ in range(options.rounds + 1)]
                names.add(name := (await gym.task("train", index))["name"])
                report(name, sandbox, times[1:])
    for name in sorted(names) if options.harbor else ():
        report(name, "Harbor", timed_trials(options.harbor, Path(options.target, name), options.rounds))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", help="a folder of tasks, or a file of software-engineering rows")
    parser.add_argument("--image")
    parser.add_argument("--sandbox", nargs="+", default=["bubblewrap"])
    parser.add_argument("--harbor", help="Harbor's command, to play a folder of tasks with it too")
    parser.add_argument("--num-tasks", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=5)
    logging.getLogger("gymwright").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder, Store(folder) as kept:
        asyncio.run(main(parser.parse_args(), kept))
