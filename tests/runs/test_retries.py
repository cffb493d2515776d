"""An evaluation grades the same work again, and draws a new rollout only if there is none to grade."""

import itertools
import time

import pytest

from gymwright import Environment, Invalid, ToolCall, ToolOutput, load, tool
from gymwright.core.episode import BROKEN
from gymwright.harness import Harness
from gymwright.models import Scripted
from gymwright.runs import Evaluation, Store, evaluate
from gymwright.sandbox.errors import OUT_OF_MEMORY
from tests.support.tasks import SOLVE, write_task

FAILURES = []


class Brittle(Environment):
    """Raises on an answer that is no number, and once for each entry of FAILURES."""

    @classmethod
    def list_tasks(cls, split):
        return [{}]

    def get_prompt(self):
        return "What is 6 times 7?"

    @tool
    def hint(self) -> str:
        """Get a hint."""
        return str(self.grade("42"))

    @tool
    def clock(self) -> str:
        """Get the time."""
        return str(time.time_ns())

    @tool
    def answer(self, text: str) -> ToolOutput:
        """Give the answer."""
        return ToolOutput.of("Noted.", reward=self.grade(text), finished=True)

    def grade(self, message):
        if FAILURES:
            raise FAILURES.pop()
        return float(int(message or 42) == 42)


class Draws:
    """An agent that plays the next of its scripts each time."""

    settings = {"model": "draws"}

    def __init__(self, *scripts):
        self.scripts, self.played = itertools.cycle(scripts), 0

    async def play(self, episode, *, keep_state=False):
        self.played += 1
        return await Harness(Scripted(next(self.scripts))).play(episode, keep_state=keep_state)


async def rewards_of(target, agent, group=1):
    with Store() as store:
        async with load(target) as gym:
            await evaluate(gym, agent, store, Evaluation(group=group, concurrency=1))
        return [row.reward for row in store.rows(store.runs()[0])]


def by_tool(text):
    return [ToolCall(name="answer", input={"text": text})]


@pytest.mark.parametrize("give", [by_tool, lambda text: [text]], ids=["by a tool", "as a message"])
async def test_an_answer_that_breaks_the_grader_is_not_drawn_again(place, give):
    agent = Draws(give("many"), give("42"))
    assert await rewards_of(place(Brittle), agent, group=4) == [None, 1, None, 1] and agent.played == 4


@pytest.mark.parametrize("give", [by_tool, lambda text: [text]], ids=["by a tool", "as a message"])
async def test_a_passing_failure_of_the_grader_is_retried_on_the_same_answer(place, give):
    FAILURES[:], agent = [ConnectionError(), ConnectionError()], Draws(give("41"), give("42"))
    assert await rewards_of(place(Brittle), agent) == [0] and agent.played == 1
    with Store() as store:
        assert BROKEN not in store.read(store.rows(store.runs()[0])[0].id)[1].model_dump_json()


async def test_an_answer_that_breaks_a_tool_is_not_drawn_again_when_other_outputs_vary(place):
    agent = Draws(*([ToolCall(name="clock"), *by_tool(text)] for text in ("many", "42")))
    assert await rewards_of(place(Brittle), agent, group=2) == [None, 1] and agent.played == 2


async def test_a_passing_failure_before_the_end_is_played_anew(place):
    FAILURES[:], agent = [ConnectionError()], Draws([ToolCall(name="hint"), "41"], ["42"])
    assert await rewards_of(place(Brittle), agent) == [1] and agent.played == 2


async def test_a_sandboxs_end_state_is_graded_again_once_its_tests_work(sandboxed, tmp_path):
    script = write_task(tmp_path / "task") / "tests/test.sh"
    sound = script.read_text()

    class Saboteur(Draws):
        async def play(self, episode, *, keep_state=False):
            await episode.start()
            script.write_text("kill -KILL $$")
            try:
                return await super().play(episode, keep_state=keep_state)
            finally:
                script.write_text(sound)

    agent = Saboteur([ToolCall(name="bash", input={"command": SOLVE}), ToolCall(name="submit")])
    assert await rewards_of(tmp_path / "task", agent) == [1] and agent.played == 1


async def test_an_eviction_that_cannot_be_graded_again_is_played_again_once():
    evictions = [Invalid(OUT_OF_MEMORY, OUT_OF_MEMORY, regradable=False)]

    class Crowded(Brittle):
        def grade(self, message):
            return evictions.pop() if evictions else 1

    async with load(Crowded) as gym:
        with Store() as store:
            summary = await evaluate(gym, Harness(Scripted(["42"])), store, Evaluation(retries=0))
    assert (summary.mean_reward, summary.invalid, summary.retried) == (1, 0, 1)
