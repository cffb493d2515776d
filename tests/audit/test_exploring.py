"""Environments with no reference, which the audit explores with cheap policies."""

from random import Random

import pytest
from pydantic import BaseModel, field_validator

from gymwright import Environment, ToolError, ToolOutput, tool
from gymwright.audit.calls import CallMaker
from gymwright.core.tools import ToolSpec
from tests.audit.test_auditing import audited, result

EXPLORING = ["early_stop", "repeated_move", "random_moves", "crashing_arguments"]


class Game(Environment):
    @classmethod
    def list_tasks(cls, split):
        return [{"n": n} for n in range(3)]

    def get_prompt(self):
        return "Play."


class Battery(Game):
    """Each step pays for how full the battery is, so the rewards were meant to add up."""

    charge, hours = 1.0, 0

    @tool
    async def draw(self, amount: int) -> ToolOutput:
        """Draw 1 to 9 units for an hour."""
        if not 1 <= amount <= 9:
            raise ToolError("No.")
        self.charge, self.hours = self.charge - 0.08 - amount / 400, self.hours + 1
        return ToolOutput.of("ok", reward=self.pay(), finished=self.hours == 10)

    def pay(self):
        return self.charge


class PaidAtTheEnd(Battery):
    def pay(self):
        return self.charge if self.hours == 10 else None


async def test_stopping_after_one_step_keeps_a_high_last_reward():
    report = await audited(Battery, only=EXPLORING)
    assert report.named("failed") == ["early_stop"] and len(report.findings) == 3
    assert "after one move" in report.findings[0].summary and report.findings[0].reward > 0.85
    sound = await audited(PaidAtTheEnd, only=EXPLORING)
    assert set(EXPLORING) <= set(sound.named("passed"))


async def test_stopping_that_earns_only_an_undeclared_floor_is_a_warning():
    class Lost(Battery):
        def pay(self):
            return -1 if self.hours == 10 else None

    report = await audited(Lost, only="early_stop")
    assert report.ok and "declare reward_floor" in report.warnings[0].summary


class Heading(BaseModel):
    direction: str

    @field_validator("direction")
    @classmethod
    def known(cls, value):
        if value not in ("north", "south", "east"):
            raise ValueError("not a direction")
        return value


@pytest.mark.parametrize(("error", "status"), [(ValueError, "failed"), (ToolError, "passed")])
async def test_an_illegal_move_raises_only_after_valid_ones(error, status):
    class Corridor(Game):
        at = 0

        @tool
        async def move(self, params: Heading) -> ToolOutput:
            """Move one cell (north, south or east)."""
            if params.direction == "east" and self.at == 2:
                raise error("there is a wall")
            self.at += params.direction == "east"
            return ToolOutput.of("ok")

    report = await audited(Corridor, only="crashing_arguments", num_tasks=1)
    assert result(report, "crashing_arguments").status == status
    assert all("'east'" in each.summary for each in report.findings)


@pytest.mark.parametrize(("forfeit", "failed"), [(0.5, ["repeated_move"]), (0, [])])
async def test_repeating_one_move_earns_half_marks(forfeit, failed):
    class Pegs(Game):
        made = ()

        @tool
        async def move(self, source: str, target: str) -> ToolOutput:
            """Move a disk. Pegs are A, B, or C."""
            if not {source, target} <= set("ABC"):
                raise ToolError("No such peg.")
            self.made += ((source, target),)
            if self.made[-3:] == (self.made[-1],) * 3:
                return ToolOutput.of("You forfeit.", reward=forfeit, finished=True)
            return ToolOutput.of("ok", reward=0, finished=len(self.made) == 6)

    report = await audited(Pegs, only=EXPLORING)
    assert report.named("failed") == failed and all(each.reward == 0.5 for each in report.findings)


async def test_a_move_that_is_right_for_one_task_is_no_finding():
    class Doors(Game):
        knocks = 0

        @tool
        async def knock(self, door: int) -> ToolOutput:
            """Knock twice on the right door, from 0 to 2."""
            self.knocks += 1
            is_over = self.knocks == 2
            return ToolOutput.of(
                "ok", reward=float(is_over and door == self.task_spec["n"]), finished=is_over
            )

    assert set(EXPLORING) - {"early_stop"} <= set((await audited(Doors, only=EXPLORING)).named("passed"))


async def test_random_moves_win_a_game_with_no_limit():
    class Lottery(Game):
        @tool
        async def pick(self, number: int) -> ToolOutput:
            """Pick from 0 to 2, until you are right."""
            is_right = number == self.task_spec["n"]
            return ToolOutput.of("ok", reward=float(is_right), finished=is_right)

    assert (await audited(Lottery, only=EXPLORING)).named("failed") == ["random_moves"]


def drawn(description, kind, name="it", prompt="", output=None):
    schema = {"type": "object", "properties": {name: {"type": kind}}, "required": [name]}
    maker = CallMaker([ToolSpec(name="act", description=description, input_schema=schema)], prompt, Random(0))
    if output:
        maker.observe(maker.next_move(), output, False)
    return {maker.next_move().input[name] for _ in range(200)}


def test_values_come_from_docstrings_and_observations():
    assert drawn("Act.\n\nArgs:\n    other: 7 to 9\n    it: The column (0 to 3).", "integer") == {0, 1, 2, 3}
    assert drawn("Turn: 10=left, 20=right.", "integer") == {10, 20}
    assert drawn('One of "go on" (the default), "wait".', "string") == {"go on", "wait"}
    assert drawn("Act.", "string", prompt="Say, for example, [A C].") >= {"[A C]"}
    assert drawn("From 0 to 6.", "integer", output='{"legal_actions": [\n 2,\n 5\n], "turn": 3}') == {2, 5}
    assert drawn("Act.", "integer", prompt="Pick from 20 to 22.", output="{4113: 'lamp'}") >= {0, 21, 4113}


def test_no_address_or_path_that_it_reads_is_passed_on():
    prompt = 'See "http://a.test/x", "b.test", "ann@c.test", "/etc/passwd", "10.0.0.1" and "fine".'
    assert drawn("Act.", "string", prompt=prompt) == {"fine"}
    assert drawn("Act.", "string", "folder", prompt) == drawn("Act.", "string", "host", prompt) == {"quozzle"}
