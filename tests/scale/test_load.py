import asyncio
import logging
import os
import subprocess
from contextlib import AsyncExitStack, contextmanager
from functools import partial

import aiohttp
import pytest

from gymwright import load
from gymwright.cli.process import allow_many_files
from gymwright.sandbox.bubblewrap.connection import SPARE_SECONDS
from gymwright.sandbox.bubblewrap.spares import MAX_SPARES
from gymwright.utils.concurrency import for_each
from tests.support import commands
from tests.support.lab import until
from tests.support.processes import holdings, metrics_of
from tests.support.tasks import SOLVE, write_task

pytestmark = pytest.mark.scale

EPISODES = 100_000 if os.environ.get("FULL") else 6_000


@pytest.fixture
def task(tmp_path, sandboxed, monkeypatch):
    """With a count of sandboxes that no other test shares."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    allow_many_files()
    return write_task(tmp_path / "task")


@contextmanager
def serving(*words):
    with commands.started("serve", *words, "--port", 0, stderr=subprocess.DEVNULL) as server:
        yield server.stdout.readline().split()[-1], server.pid


async def refusal(url):
    body, headers = {"split": "train", "index": 0}, {"X-Session-ID": "one too many"}
    async with aiohttp.request("POST", f"{url}/create", json=body, headers=headers) as reply:
        return reply.status, reply.headers.get("Retry-After"), (await reply.json()).get("detail")


async def test_ten_thousand_live_sessions_and_a_refusal_that_the_client_honours():
    with serving("tests/support/lab.py:Lab") as (url, _):
        async with load(url) as gym:
            episodes = [gym.open("train", number % 8) for number in range(10_000)]
            await for_each(episodes, lambda episode: episode.start(), 256)
            assert metrics_of(url)["live_sessions"] == 10_000
            assert await refusal(url) == (503, "1", "this server is at its limit of 10,000 live sessions")
            starting = asyncio.create_task((late := gym.open("train", 0)).start())
            await until(lambda: metrics_of(url)["request_seconds_count create 503"] > 2)

            async def finish(episode):
                await episode.call("pay", {"reward": len(episode.messages[0].text), "finished": True})
                await episode.close()

            await for_each(episodes, finish, 256)
            await starting
            await finish(late)
        assert {episode.outcome.reward for episode in [*episodes, late]} == {len("Task train-0")}
        assert [metrics_of(url)[name] for name in ("live_sessions", "episodes_total lab graded")] == [
            0,
            10_001,
        ]


async def test_two_hundred_live_sandboxes_and_a_refusal_that_the_client_honours(task, monkeypatch):
    monkeypatch.setenv("GYMWRIGHT_MAX_SANDBOXES", "200")
    with serving(task) as (url, _):
        async with load(url) as gym:
            episodes = [gym.open("train", 0) for _ in range(202)]
            await for_each(episodes[:200], lambda episode: episode.start(), 16)
            assert metrics_of(url)["sandboxed_episodes"] == 200
            late = [asyncio.create_task(episodes[200].start())]
            await until(lambda: metrics_of(url)["queued_episodes"])
            assert await refusal(url) == (503, "1", "this host is at its limit of sandboxes")
            late.append(asyncio.create_task(episodes[201].start()))

            async def solve(episode):
                async with episode:
                    await episode.call("bash", {"command": SOLVE})
                    return (await episode.finish()).reward

            assert await asyncio.gather(*map(solve, episodes), *late) == [1] * 202 + [None] * 2


async def test_one_limit_holds_for_all_processes_and_a_dead_one_frees_its_places(task, monkeypatch):
    monkeypatch.setenv("GYMWRIGHT_MAX_SANDBOXES", "2")
    with serving(task) as (first, process), serving(task) as (second, _):
        async with AsyncExitStack() as stack:
            here, there = [await stack.enter_async_context(load(url)) for url in (first, second)]
            for gym in (here, there):
                await stack.enter_async_context(gym.open("train", 0))
            starting = asyncio.create_task(stack.enter_async_context(there.open("train", 0)))
            await until(lambda: metrics_of(second)["queued_episodes"])
            os.kill(process, 9)
            assert (await (await starting).finish()).reward == 0


@pytest.mark.timeout(1800)
async def test_many_episodes_leave_memory_descriptors_processes_and_disk_flat(task, tmp_path, shared_cache):
    """One in 50 has a sandbox, one in 10 crashes, and one in 10 is abandoned."""

    async def play(lab, folder, number):
        async with (folder if number % 50 == 0 else lab).open("train", 0) as episode:
            if number % 50 == 0:
                await episode.call("bash", {"command": SOLVE})
                assert (await episode.finish()).reward == 1
            elif number % 10 == 1:
                await episode.call("crash_sync", {"how": "error"})
            elif number % 10 != 2:
                assert (await episode.call("pay", {"reward": number, "finished": True})).reward == number

    async def after(count):
        async with load(url, env_name="lab") as lab, load(url, env_name="task") as folder:
            await for_each(range(count), partial(play, lab, folder), 16)
        await asyncio.sleep(SPARE_SECONDS + 1)  # the server notices that the connections have closed
        disk = sum(1 for top in (tmp_path, shared_cache) for _ in top.rglob("*"))
        return holdings(server) | {"files": disk, "client's MiB": own_memory()}

    def own_memory():
        with open("/proc/self/statm") as statm:  # noqa: PTH123
            return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20

    logging.getLogger("gymwright").setLevel(logging.ERROR)  # or pytest would keep each record
    try:
        with serving("tests/support/lab.py:Lab", task) as (url, server):
            early, late = await after(EPISODES // 5), await after(EPISODES - EPISODES // 5)
    finally:
        logging.getLogger("gymwright").setLevel(logging.NOTSET)
    print(f"After {EPISODES // 5:,}: {early}\nAfter {EPISODES:,}: {late}")
    # The server's end of a spare's connection stays open until the next sandbox of its kind.
    slack = {"MiB": 8, "client's MiB": 8, "descriptors": MAX_SPARES}
    assert all(late[name] <= early[name] + slack.get(name, 0) for name in early), (early, late)
