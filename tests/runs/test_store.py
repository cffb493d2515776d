import asyncio
import gzip
import json
import random
import sqlite3
import time

import pytest

from gymwright import Environment, GymwrightError, Item, ToolCall, load, tool
from gymwright.core.secrets import Redactor
from gymwright.grading.verifiers import File, Pattern
from gymwright.harness import Harness
from gymwright.models import Endpoint, Noop, Reference, Scripted
from gymwright.rollouts.monitor import TooManyInvalid
from gymwright.runs import Evaluation, Store, evaluate, regrade
from gymwright.runs.store import NotStored, StoreError
from tests.support.commands import run, started
from tests.support.grading import workshop
from tests.support.tasks import eventually, write_task

SLOW = """
import asyncio
from gymwright import Environment

class Slow(Environment):
    @classmethod
    def list_tasks(cls, split):
        return [{"n": n} for n in range(250)]
    def get_prompt(self):
        return "Wait."
    async def grade(self, message):
        await asyncio.sleep(0.02)
        return self.task_spec["n"] / 1000
"""


@pytest.mark.scale
def test_a_run_killed_twenty_times_ends_with_each_result_once(tmp_path, store):
    (tmp_path / "slow.py").write_text(SLOW)
    command = [
        "eval",
        tmp_path / "slow.py",
        "--policy",
        "noop",
        "--group",
        4,
        "--concurrency",
        4,
        "--resume",
        "--json",
    ]
    draw, seen = random.Random(0), []

    def rows():
        return [row for each in store.runs() for row in store.rows(each, attempts=True)]

    for kill in range(20):
        with started(*command) as process:
            if kill % 5:  # the others die while they start, or open the store
                eventually(lambda: len(rows()) > len(seen))  # noqa: B023
            time.sleep(draw.uniform(0, 0.1 if kill % 5 else 0.8))
            assert process.poll() is None
        assert set(seen) <= set(rows())
        seen = rows()
    assert 0 < len(seen) < 1000
    report = json.loads(run(*command).stdout)
    assert (report["rollouts"], report["invalid"], len(store.runs())) == (1000, 0, 1) and set(seen) <= set(
        rows()
    )
    assert [(row.place.task, row.place.sample, row.reward) for row in rows()] == [
        (task, sample, task / 1000) for task in range(250) for sample in range(4)
    ]
    assert all(store.read(row.id)[0] == {"n": row.place.task} for row in rows())


def flaky(failures):
    left = dict(failures)

    class Flaky(Environment):
        @classmethod
        def list_tasks(cls, split):
            return [{"n": n} for n in range(100)]

        def get_prompt(self):
            left[self.task_spec["n"]] = left.get(self.task_spec["n"], 0) - 1
            return "Go." if left[self.task_spec["n"]] < 0 else 1 / 0

        def grade(self, message):
            return 1

    return load(Flaky)


async def test_invalid_rollouts_are_retried_and_their_attempts_kept(store):
    gym, plan = flaky({0: 1, 1: 3}), {"num_tasks": 3}
    summary = await evaluate(gym, Harness(Noop()), store, Evaluation(**plan))
    assert (summary.mean_reward, summary.invalid, summary.retried) == (1, 1, 3)
    attempts = store.rows(store.run("last"), attempts=True)
    assert [(row.place.task, row.reward) for row in attempts] == [(0, None), (0, 1), *[(1, None)] * 3, (2, 1)]
    assert "ZeroDivisionError" in attempts[0].cause
    more = await evaluate(gym, Harness(Noop()), store, Evaluation(retries=3, **plan), resume=True)
    assert (more.run, more.invalid, more.rollouts) == (summary.run, 0, 3)


async def test_a_run_of_breakage_stops_and_resumes_only_as_it_was(store):
    gym = flaky(dict.fromkeys(range(100), 9))
    with pytest.raises(TooManyInvalid, match="ZeroDivisionError"):
        await evaluate(gym, Harness(Noop()), store)
    with pytest.raises(GymwrightError, match="another group, max_turns"):
        await evaluate(gym, Harness(Noop(), max_turns=1), store, Evaluation(group=2), resume=True)
    with store.writing(store.run("last")), pytest.raises(GymwrightError, match="still running"):
        await evaluate(gym, Harness(Noop()), store, resume=True)


async def test_a_run_that_is_stopped_waits_for_every_teardown(store):
    waiting, torn_down = asyncio.Barrier(3), []

    class Untidy(flaky({}).classes[0]):
        async def teardown(self):
            await asyncio.sleep(self.task_spec["n"] / 10)
            torn_down.append(self.task_spec["n"])

    async def never_answer(request):
        await waiting.wait()
        await asyncio.Event().wait()

    plan = Evaluation(num_tasks=2)
    running = asyncio.create_task(evaluate(load(Untidy), Harness(Scripted(never_answer)), store, plan))
    await waiting.wait()
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert (torn_down, store.runs()) == ([0, 1], [])


async def test_resume_notices_another_max_tokens_for_the_sampler(store, judge, caplog):
    async def run_with(max_tokens):
        agent = Harness(Endpoint("m", f"{judge.url}/v1", max_tokens=max_tokens))
        return (await evaluate(flaky({}), agent, store, Evaluation(indices=(1, 0)), resume=True)).run

    assert await run_with(100) == await run_with(100) != await run_with(200)
    assert "had another max_tokens, so" in caplog.text


async def test_a_rollout_that_comes_after_its_run_was_dropped_is_refused(store):
    await evaluate(flaky({}), Harness(Noop()), store, Evaluation(num_tasks=1))
    (dropped, row), (task, rollout) = store.locate(1), store.read(1)
    store.drop(dropped)
    with pytest.raises(StoreError):
        store.add(dropped, row.place, task, rollout, Redactor())
    with pytest.raises(NotStored, match="no rollout 1"):
        store.read(1)
    with pytest.raises(NotStored, match="holds no runs"):
        store.run("last")


async def test_a_groups_rollouts_share_a_seed_and_get_their_group_scores(store):
    class Ranked(Environment):
        @classmethod
        def list_tasks(cls, split):
            return [{"sound": True}, {"sound": False}]

        def get_prompt(self):
            return str(self.episode_seed)

        def score_group(self, candidates):
            return [float(len(each.messages[0].text)) for each in candidates if self.task_spec["sound"]]

    words = iter(["a", "bb"] * 2)
    await evaluate(
        load(Ranked), Harness(Scripted(lambda _: next(words))), store, Evaluation(group=2, concurrency=1)
    )
    rows = store.rows(store.run("last"))
    assert [row.reward for row in rows] == [1, 2, None, None]
    assert [store.read(row.id)[1].prompt for row in rows] == [str(row.place.seed) for row in rows]
    assert rows[0].place.seed == rows[1].place.seed != rows[2].place.seed


async def test_secrets_are_never_stored(store, sandboxed):
    class Leaky(workshop(Item("made", File("key.txt", Pattern("^(?=hunte.)"))))):
        @tool
        def tell(self) -> str:
            return f"It is {self.secrets['token']}, or {self.secrets}."

        @tool
        def ramble(self) -> str:
            return "x" * 7993 + self.secrets["token"] + "y" * 9000

    secret = 'hunter"2\\é'
    calls = [
        ToolCall(name="tell"),
        ToolCall(name="ramble"),
        ToolCall(name="write_file", input={"path": "key.txt", "content": secret}),
        secret,
    ]
    plan = Evaluation(secrets={"token": secret})
    await evaluate(load(Leaky), Harness(Scripted(calls), system_prompt=secret), store, plan)
    again = await regrade(store, store.run("last"), load(Leaky), plan)
    assert (again.summary.mean_reward, again.diverged) == (1, 0)
    assert (await regrade(store, store.run("last"), load(Leaky))).diverged == 1
    files = [file for file in store.folder.rglob("*") if file.is_file()]
    contents = [gzip.decompress(f.read_bytes()) if f.suffix == ".gz" else f.read_bytes() for f in files]
    assert any(b"[secret: token]" in each for each in contents)
    assert not any(b"hunter" in each for each in contents)


async def test_a_secret_is_masked_as_an_arguments_name_too(store):
    call = ToolCall(name="echo", input={"hunter2": {"hunter2": 1}})
    plan = Evaluation(num_tasks=1, secrets={"token": "hunter2", "part of a field's name": "tokens"})
    await evaluate(load("example:echo"), Harness(Scripted([call])), store, plan)
    [(body,)] = store.query("SELECT body FROM transcripts")
    assert "hunter2" not in body and '"prompt_tokens"' in body


async def test_a_placeholder_is_no_secret(store, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "EMPTY")
    await evaluate(flaky({}), Harness(Scripted(["EMPTY"])), store, Evaluation(num_tasks=1))
    assert store.read(1)[1].final_message == "EMPTY"


async def test_a_group_is_scored_again_when_it_gains_a_member_or_is_regraded(store):
    def scoring(score):
        members = {"score_group": lambda self, candidates: [score] * len(candidates), "grade": None}
        return load(type("Flaky", (flaky({}).classes[0],), members))

    draws = iter([1, 1, 0, 1])
    agent = Harness(Scripted(lambda _: str(1 / next(draws))))
    for retries in (0, 1):
        await evaluate(
            scoring(1), agent, store, Evaluation(num_tasks=1, group=3, retries=retries), resume=True
        )
    assert [row.reward for row in store.rows(store.run("last"))] == [1, 1, 1]
    assert [change.after for change in (await regrade(store, store.run("last"), scoring(0.25))).changes] == [
        0.25
    ] * 3


async def test_equal_end_states_are_kept_once(store, sandboxed, tmp_path):
    async with load(write_task(tmp_path / "task", solve="echo 42 > answer; touch -d @5 answer")) as gym:
        await evaluate(gym, Harness(Reference()), store, Evaluation(group=3))
    assert len(list(store.folder.glob("snapshots/*/*"))) == 2  # and what its files were before


def test_a_store_that_cannot_be_used_says_why(tmp_path, store):
    with sqlite3.connect(store.folder / "runs.sqlite") as database:
        database.execute("PRAGMA user_version = 99")
    (tmp_path / "file").touch()
    (tmp_path / "junk").mkdir()
    (tmp_path / "junk/runs.sqlite").write_text("junk " * 999)
    for name, said in [
        ("store", "format 99; upgrade"),
        ("file", "it is a file; give --store a folder"),
        ("file/inside", "that you can write in"),
        ("junk", "not a database; restore"),
    ]:
        with pytest.raises(GymwrightError, match=said):
            Store(tmp_path / name)
    with pytest.raises(GymwrightError, match="holds no runs"):
        Store(tmp_path / "nothing", create=False)
