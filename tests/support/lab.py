"""An environment that does what it is told, breaks on request, and records what happened to it."""

import asyncio
import threading
import time
from collections import deque

from gymwright import Environment, ToolCall, ToolError, ToolOutput, tool
from gymwright.core.gym import Wrapper

ANSWER = "the-answer-is-42"
EVENTS = []
GATE = threading.Event()
SETUP_FAILURES = deque()  # True for each coming set-up that is to fail
FAILURES = {
    "error": RuntimeError,
    "cancelled": asyncio.CancelledError,
    "exit": SystemExit,
    "stop": StopIteration,
}


def reset():
    EVENTS.clear()
    GATE.clear()
    SETUP_FAILURES.clear()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, f"it never happened; events: {EVENTS}"
        time.sleep(0.005)


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


class Prefetching(Wrapper):
    """Notes the tasks that it is asked to prepare, and fails to."""

    def __init__(self, gym):
        super().__init__(gym)
        self.prefetched = []

    async def prefetch(self, task):
        self.prefetched.append(task.position)
        raise RuntimeError(ANSWER)


class Lab(Environment):
    @classmethod
    def list_splits(cls):
        return ["train", "test"]

    @classmethod
    def list_tasks(cls, split):
        return [{"id": f"{split}-{number}"} for number in range(8)]

    async def setup(self):
        EVENTS.append("setup")
        if SETUP_FAILURES and SETUP_FAILURES.popleft():
            raise RuntimeError(ANSWER)

    async def teardown(self):
        EVENTS.append("teardown")

    async def get_prompt(self):
        EVENTS.append("prompt")
        return f"Task {self.task_spec['id']}"

    @tool
    async def pay(self, reward: float | None = None, finished: bool = False) -> ToolOutput:
        """Give a reward."""
        EVENTS.append("pay")
        return ToolOutput.of("paid", reward=reward, finished=finished, metadata={"paid": reward})

    @tool
    async def echo(self, text: str) -> str:
        """Say it back."""
        return text

    @tool
    def hold(self) -> ToolOutput:
        """Block a thread until the gate opens."""
        EVENTS.append("hold")
        GATE.wait(60)
        EVENTS.append("held")
        return ToolOutput.of("held", reward=1.0)

    @tool
    async def crash(self, how: str = "error") -> ToolOutput:
        """Break."""
        if how in ("nan", "inf"):
            return ToolOutput.of(ANSWER, reward=float(how))
        if how == "wrong type":
            return {"answer": ANSWER}
        raise FAILURES[how](ANSWER)

    @tool
    def crash_sync(self, how: str) -> str:
        """Break in a thread."""
        raise FAILURES[how](ANSWER)

    @tool
    async def scold(self) -> str:
        """Tell the model off."""
        raise ToolError("That is not allowed.")

    def reference(self):
        yield ToolCall(name="pay", input={"reward": 1, "finished": True})


class Exam(Lab):
    """Grades the final message."""

    def grade(self, message):
        EVENTS.append("grade")
        return float(message == ANSWER)

    def reference(self):
        yield ToolCall(name="echo", input={"text": "thinking"})
        yield ANSWER
