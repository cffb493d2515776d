"""Replays tau-bench's recorded conversations, and compares our rewards with the published ones.

    python -m benchmarks.tau CHECKOUT [--domain airline] [--recorded FILE]

Both sides of each conversation are scripts, played through the harness and the simulated user.
"""

import argparse
import asyncio
import json
from pathlib import Path
from typing import Any

from gymwright import ToolCall
from gymwright.harness import Harness, Rollout
from gymwright.models import Scripted
from gymwright.tasks.tau import TauGym


async def replay(checkout: Path, domain: str, record: dict[str, Any]) -> Rollout:
    """Play one recorded conversation."""
    turns = [
        ToolCall(name=calls[0]["function"]["name"], input=json.loads(calls[0]["function"]["arguments"]))
        if (calls := message.get("tool_calls"))
        else message["content"]
        for message in record["traj"]
        if message["role"] == "assistant"
    ]
    lines = [message["content"] for message in record["traj"] if message["role"] == "user"]
    async with TauGym(domain, str(checkout), Scripted(lines)) as gym:
        return await Harness(Scripted(turns)).play(gym.open("test", record["task_id"]))


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--domain", default="airline")
    parser.add_argument("--recorded", type=Path)
    given = parser.parse_args()
    file = given.recorded or given.checkout / "historical_trajectories" / f"gpt-4o-{given.domain}.json"
    records, same, passed = json.loads(file.read_bytes()), 0, 0
    for record in records:
        rollout = await replay(given.checkout, given.domain, record)
        same, passed = same + (rollout.reward == record["reward"]), passed + (rollout.reward == 1)
        if rollout.reward != record["reward"]:
            ending = "was graded" if record["info"].get("reward_info") else "ran out of steps, ungraded"
            print(
                f"task {record['task_id']}, trial {record['trial']}: published {record['reward']} ({ending})"
            )
            print(f"  here: {rollout.outcome}")
    published = sum(record["reward"] == 1 for record in records)
    print(f"{same} of {len(records)} rewards agree; {passed} pass here, and {published} as published")


if __name__ == "__main__":
    asyncio.run(main())
