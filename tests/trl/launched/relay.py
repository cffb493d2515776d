"""An environment that notes what each rank does to it, in the file that $NOTES names."""

import json
import os
import uuid
from itertools import count
from pathlib import Path

from gymwright import Environment, GymwrightError, ToolCall, tool

RANK = int(os.environ["RANK"])


def note(what, value=None):
    with Path(os.environ["NOTES"]).open("a") as file:
        file.write(json.dumps({"what": what, "rank": RANK, "value": value}) + "\n")


class Relay(Environment):
    """Held-out task n earns n, or is invalid if n is 0. Training task 3's reference fails."""

    @classmethod
    def list_splits(cls):
        return ["train", "test"]

    @classmethod
    def list_tasks(cls, split):
        return [{"split": split, "n": n} for n in range(5)]

    async def setup(self):
        self.token = uuid.uuid4().hex
        note("setup", self.token)

    async def teardown(self):
        note("teardown", self.token)

    def get_prompt(self):
        return "Go."

    @tool
    def step(self) -> str:
        """Take a step."""
        return "ok"

    def grade(self, message):
        split, n = self.task_spec["split"], self.task_spec["n"]
        if message == "proof":
            note("reference", n)
            return float(n != 3)
        return (n or float("nan")) if split == "test" else RANK

    def reference(self):
        yield ToolCall(name="step", input={})
        yield "proof"

    def score_group(self, candidates):
        note("score_group", len(candidates))
        return [(place + 1) / 100 for place in range(len(candidates))]


class Broken(Relay):
    """On rank 1 always, and on rank 0 at every other rollout: never over half for rank 0 alone."""

    reference, started = None, count()

    async def setup(self):
        await super().setup()
        self.breaks = RANK or next(self.started) % 2

    def grade(self, message):
        if self.breaks:
            raise RuntimeError("no grader")
        return 1


class Lopsided(Relay):
    """Rank 0 cannot read a task once it has graded one, so cannot store the rollouts."""

    reference, graded = None, False

    @classmethod
    async def get_task(cls, split, index):
        if cls.graded:
            raise GymwrightError("the tasks are gone")
        return cls.list_tasks(split)[index]

    def grade(self, message):
        Lopsided.graded = not RANK
        return 0
