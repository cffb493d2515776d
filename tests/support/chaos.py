"""Plays episodes with known rewards while everything fails around them, and prints what came of it.

Its arguments are a folder, with a small file system at `disk` in it, a number of episodes, and a seed.
"""

import asyncio
import itertools
import json
import logging
import os
import random
import signal
import socket
import sys
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

from gymwright import Environment, ToolCall, ToolOutput, load, tool
from gymwright.harness import Harness
from gymwright.models import Scripted
from gymwright.runs import Evaluation, Store, evaluate
from gymwright.runs.store import StoreError
from gymwright.sandbox.bubblewrap.connection import SPARE_SECONDS
from tests.support.processes import command_of, descendants, living, metrics_of
from tests.support.proxy import proxy_to
from tests.support.tasks import write_task

MENDABLE = [
    "lose request",
    "lose reply",
    "bad gateway",
    "duplicate",
    "race",
    "late copy",
    "delay",
    "cut stream",
]
SANDBOXED_SHARE = 0.1
COUNTING = "sleep 0.05; echo 0.$(cat /app/lines | wc -l) > /logs/verifier/reward.txt"


class Sums(Environment):
    @classmethod
    def list_tasks(cls, split):
        return [{}]

    def get_prompt(self):
        self.total, self.session = 0, os.urandom(8).hex()
        return "Add."

    @tool
    async def add(self, mark: str, amount: int, last: bool) -> ToolOutput:
        """Add to the total. Each run is written down first, with its session: a lost one is replayed."""
        with Path(os.environ["JOURNAL"]).open("a") as journal:
            journal.write(f"{self.session}:{mark}\n")
        self.total += amount
        await asyncio.sleep(0.08 * (amount % 10 == 0))  # long enough to be streamed
        return ToolOutput.of(f"{mark}: {self.total}", finished=last)

    def grade(self, message):
        return self.total / 1000


class Chaos:
    def __init__(self, folder, seed):
        self.folder, self.pick, self.numbers = folder, random.Random(seed), itertools.count()
        self.faults = Counter()
        self.cut_off, self.network_faults, self.in_a_row = set(), defaultdict(int), Counter()
        self.outages, self.kills = [], []
        self.played, self.started = [], set()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    async def start_server(self):
        words = ["serve", f"{__file__}:Sums", self.folder / "lines", "--image", "host", "--port", self.port]
        self.server = await asyncio.create_subprocess_exec(
            *map(str, [sys.executable, "-m", "gymwright", *words, "--idle-timeout", 12]),
            stdout=asyncio.subprocess.PIPE,
            stderr=(self.folder / "server.log").open("a"),
        )
        assert await self.server.stdout.readline()

    def network_fault(self, request):
        session, route = request.headers.get("x-session-id"), request.path.rpartition("/")[2]
        if session and route != "create" and self.pick.random() < 0.002 and session not in self.cut_off:
            self.cut_off.add(session)
            self.faults["cut off for good"] += 1
        if session in self.cut_off:
            return "lose request"
        # At most two in a row, which every kind of request is retried past.
        if self.in_a_row[session or route] >= 2 or self.pick.random() > 0.08:
            self.in_a_row[session or route] = 0
            return None
        fault = self.pick.choice(MENDABLE if route in ("call", "finish") else MENDABLE[:-1])
        self.in_a_row[session or route] += 1
        self.network_faults[session] += 1
        self.faults[fault] += 1
        return fault

    async def kill_server(self):
        self.started |= set(descendants(self.server.pid))
        self.outages.append(outage := [time.monotonic(), float("inf")])
        self.server.kill()
        await self.server.wait()
        await self.start_server()
        outage[1] = time.monotonic()
        self.faults["server killed"] += 1

    async def kill_one(self, what):
        """Never a command of the agent's own, which would change what the right reward is."""
        word = {"sandbox": "bwrap", "grader": "sleep 0.05", "supervisor": "supervisor"}[what]
        for _ in range(200):
            family = await asyncio.to_thread(descendants, self.server.pid)
            if victims := [each for each in family if word in command_of(each)[:200]]:
                victim, began = self.pick.choice(victims), time.monotonic()
                with suppress(OSError, StopIteration):
                    if what == "grader":  # the script that runs it
                        victim = next(parent for each, parent, _ in living() if each == victim)
                    if victim in family:
                        os.kill(victim, signal.SIGKILL)
                        self.kills.append((began, time.monotonic() + 0.5 * (what == "supervisor")))
                        self.faults[f"{what} killed"] += 1
                        return
            await asyncio.sleep(0.01)

    def fill_disk(self):
        with suppress(OSError), (self.folder / "disk/filler").open("ab", buffering=0) as filler:
            while True:
                filler.write(bytes(2**20))

    async def harm(self, count, harms, is_sandboxed):
        """Spread over the run by its progress, so that a slow machine meets as many."""
        for number, what in enumerate(harms, 1):
            while sum(each["sandboxed"] == is_sandboxed for each in self.played) < count * number / (
                len(harms) + 2
            ):
                await asyncio.sleep(0.02)
            if what == "disk":
                self.fill_disk()
            else:
                await (self.kill_server() if what == "server" else self.kill_one(what))

    # It is the agent too.

    settings = {"model": "known"}

    async def play(self, episode, *, keep_state=False):
        number, is_sandboxed = next(self.numbers), episode.info.name == "lines"
        amounts = [self.pick.randrange(1, 100) for _ in range(self.pick.randrange(1, 5))]
        if is_sandboxed:
            turns = [
                ToolCall(name="bash", input={"command": "sleep 0.02; echo >> /app/lines"}) for _ in amounts
            ]
        else:
            ends = [False] * (len(amounts) - 1) + [number % 2 == 0]
            turns = [
                ToolCall(name="add", input={"mark": f"{number}.{turn}", "amount": amount, "last": last})
                for turn, (amount, last) in enumerate(zip(amounts, ends, strict=True))
            ]
        right, began = len(amounts) / 10 if is_sandboxed else sum(amounts) / 1000, time.monotonic()
        rollout = await Harness(Scripted(turns)).play(episode)
        rollout.settings = {"right": right}
        span, [session] = (began, time.monotonic()), episode._world._session_ids
        self.played.append(
            {
                "span": span,
                "session": session,
                "sandboxed": is_sandboxed,
                "right": right,
                "outcome": rollout.outcome,
            }
        )
        return rollout

    async def run(self, url, name, count, harms):
        plan = Evaluation(
            group=count, retries=0, concurrency=4 if name == "lines" else 32, max_invalid_share=1
        )
        self.pick.shuffle(harms)
        harming = asyncio.create_task(self.harm(count, harms, name == "lines"))
        async with load(url, env_name=name) as gym:
            while True:
                try:
                    with Store(self.folder / "disk/store") as store:
                        await evaluate(gym, self, store, plan, resume=True)
                    return await harming
                except StoreError as error:
                    assert "full" in str(error) or "space" in str(error) or "I/O" in str(error), error
                    self.faults["full disk"] += 1
                    (self.folder / "disk/filler").unlink()

    def was_hit(self, episode):
        began, ended = episode["span"]
        spans = [*self.outages, *(self.kills if episode["sandboxed"] else ())]
        return episode["session"] in self.cut_off or any(
            start <= ended and began <= end for start, end in spans
        )

    def report(self):
        graded = [each for each in self.played if each["outcome"].kind == "graded"]
        spared = [each for each in self.played if not self.was_hit(each)]
        with Store(self.folder / "disk/store") as store:
            rows = [row for run in store.runs() for row in store.rows(run)]
            stored = [(row.reward, store.read(row.id)[1].settings["right"]) for row in rows]
            assert store.query("PRAGMA integrity_check") == [("ok",)]
        return {
            "played": len(self.played),
            "stored": len(stored),
            "graded": len(graded),
            "hit by nothing that lasts": len(spared),
            "of those, hit by network faults": sum(each["session"] in self.network_faults for each in spared),
            "wrong": [str(each) for each in graded if each["outcome"].reward != each["right"]]
            + [str(pair) for pair in stored if pair[0] not in (None, pair[1])],
            "invalid without cause": [str(each) for each in spared if each["outcome"].kind == "invalid"],
            "run twice": [
                mark
                for mark, runs in Counter((self.folder / "journal").read_text().split()).items()
                if runs > 1
            ],
            "faults": self.faults,
        }


async def main(folder, count, seed):
    logging.disable(logging.WARNING)
    write_task(folder / "lines", test=COUNTING, solve=None)
    os.environ["JOURNAL"] = str(folder / "journal")
    chaos, sandboxed, rounds = Chaos(folder, seed), round(count * SANDBOXED_SHARE), max(1, count // 1000)
    await chaos.start_server()
    try:
        async with proxy_to(chaos.url) as proxy:
            proxy.choose = chaos.network_fault
            await chaos.run(proxy.url, "sums", count - sandboxed, ["server", "disk"] * rounds)
            harms = ["server", "disk", "supervisor", *["sandbox", "grader"] * 3]
            await chaos.run(proxy.url, "lines", sandboxed, harms * rounds)
        deadline = time.monotonic() + 60  # a session that was cut off for good has to expire
        while (live := metrics_of(chaos.url)["live_sessions"]) and time.monotonic() < deadline:
            await asyncio.sleep(0.2)
        await asyncio.sleep(SPARE_SECONDS + 1)
        left = {
            "sessions": live,
            "sandboxes": metrics_of(chaos.url)["sandboxed_episodes"],
            "processes": [
                command_of(each)
                for each in descendants(chaos.server.pid)
                if "supervisor" not in command_of(each)
            ],
            "of killed servers": [command_of(each) for each, *_ in living() if each in chaos.started],
            "files": [
                each.name for each in Path(os.environ["TMPDIR"]).iterdir() if "sandboxes" not in each.name
            ],
        }
        print(json.dumps(chaos.report() | {"leaked": {what: some for what, some in left.items() if some}}))
    finally:
        chaos.server.kill()
        await chaos.server.wait()


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])))
