"""One TRL batch of 4 tasks by 8, without the model: each side's adapter is driven as GRPOTrainer does."""

import asyncio
import inspect
import os
import sys
import time
from statistics import median
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from benchmarks.speed.sides import Row

TASKS, GROUP = 4, 8


async def take_turn(environment: Any, word: str) -> None:
    """The trainer gathers async tools, and calls the others one by one."""
    if inspect.isawaitable(result := environment.say(text=word)):
        await result


def seconds_for_a_batch(spec: Any) -> float:
    async def all_turns() -> None:
        await asyncio.gather(*map(take_turn, environments, [f"word {row['task_index']}" for row in rows]))

    rows = [spec.train_dataset[index] for index in range(TASKS) for _ in range(GROUP)]
    environments = [spec.environment_factory() for _ in rows]
    began = time.perf_counter()
    for environment, row in zip(environments, rows, strict=True):
        environment.reset(**row)
    asyncio.run(all_turns())
    assert spec.reward_funcs(environments=environments) == [1] * len(rows)
    return time.perf_counter() - began


def measure(rounds: int) -> "list[Row]":
    from benchmarks.speed.sides import OURS, PEER, Row, serving

    with serving(OURS, "Slow") as ours, serving(PEER, "Slow") as theirs:
        times = [(OURS.run("batches", ours.url), PEER.run("batches", theirs.url)) for _ in range(rounds)]
    our_time, their_time = map(median, zip(*times, strict=True))
    return [
        Row(f"TRL batch of {TASKS * GROUP}, 200 ms set-up and 200 ms tool", "s", our_time, their_time, 10)
    ]


if __name__ == "__main__":
    if os.environ["SPEED_LIBRARY"] == "gymwright":
        from gymwright.trl import OpenRewardSpec

        print(
            seconds_for_a_batch(
                OpenRewardSpec(sys.argv[1], num_tasks=TASKS, concurrent=True, group_size=GROUP)
            )
        )
    else:
        from trl.experimental import openreward

        os.environ.update(OPENREWARD_API_URL=sys.argv[1], OPENREWARD_SESSION_URL=sys.argv[1])
        print(seconds_for_a_batch(openreward.OpenRewardSpec(sys.argv[1], num_tasks=TASKS, env_name="slow")))
