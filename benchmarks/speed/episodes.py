"""Whole episodes each second, with each side's own client and server: open, prompt, one call, close."""

import asyncio
import os
import sys
import time
from collections.abc import Awaitable, Callable
from statistics import median
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from benchmarks.speed.sides import Row

AT_ONCE = 64
SECONDS = 4.0


async def rate_of(play: Callable[[int], Awaitable[float | None]]) -> float:
    async def player(index: int) -> int:
        played = 0
        while time.perf_counter() < deadline:
            assert await play(index) == 1
            played += 1
        return played

    await asyncio.gather(*map(play, range(AT_ONCE)))
    began = time.perf_counter()
    deadline = began + SECONDS
    return sum(await asyncio.gather(*map(player, range(AT_ONCE)))) / (time.perf_counter() - began)


async def with_our_client(url: str) -> float:
    from gymwright import load

    async def play(index: int) -> float | None:
        async with gym.open("train", index) as episode:
            assert f"word {index}" in episode.messages[0].text
            return (await episode.call("say", {"text": f"word {index}"})).reward

    async with load(url) as gym:
        return await rate_of(play)


async def with_their_client(url: str) -> float:
    from openreward import AsyncOpenReward

    async def play(index: int) -> float | None:
        async with environment.session(split="train", index=index) as session:
            assert f"word {index}" in (await session.get_prompt())[0].text
            return float((await session.call_tool("say", {"text": f"word {index}"})).reward)

    environment = AsyncOpenReward(api_key="unused").environments.get("echo", base_url=url)
    return await rate_of(play)


def measure(rounds: int) -> "list[Row]":
    from benchmarks.speed.sides import OURS, PEER, Row, serving

    with serving(OURS, "Echo") as ours, serving(PEER, "Echo") as theirs:
        rates = [(OURS.run("episodes", ours.url), PEER.run("episodes", theirs.url)) for _ in range(rounds)]
    our_rate, their_rate = map(median, zip(*rates, strict=True))
    return [Row(f"Whole episodes, {AT_ONCE} at a time", "/s", our_rate, their_rate, 15, more_is_better=True)]


if __name__ == "__main__":
    import uvloop

    client = with_our_client if os.environ["SPEED_LIBRARY"] == "gymwright" else with_their_client
    print(uvloop.run(client(sys.argv[1])))
