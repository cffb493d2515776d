import asyncio
import math
import subprocess
import sys
import threading

import pytest

from gymwright import (
    Environment,
    Gate,
    Invalid,
    Item,
    Rubric,
    Submission,
    ToolCall,
    ToolError,
    ToolOutput,
    load,
    tool,
)
from gymwright.core.errors import DeclarationError
from gymwright.grading.verifiers import Argument, Forbidden, Judge, Number, Pattern, Text
from gymwright.testing import check_gym
from tests.support.grading import graded


def always(value):
    return lambda _: value


async def test_the_score_is_the_weighted_mean_with_a_verdict_for_each_item():
    rubric = Rubric(Item("a", Number(1), weight=3), Item("b", always((0.5, "half"))), Gate("c", always(True)))
    outcome = await rubric.grade(Submission("1"))
    assert outcome.reward == 0.875 and outcome.rubric == rubric.digest
    assert [(v.name, v.score, v.weight, v.gate) for v in outcome.verdicts] == [
        ("a", 1, 0.75, False),
        ("b", 0.5, 0.25, False),
        ("c", 1, 0, True),
    ]
    assert all(verdict.evidence for verdict in outcome.verdicts)


async def test_full_marks_are_exactly_one():
    assert (
        await Rubric(*(Item(str(n), always(1), weight=0.1) for n in range(7))).grade(Submission())
    ).reward == 1


async def test_a_failed_gate_zeroes_the_reward_and_costs_no_judge_call(judge):
    rubric = Rubric(
        Item("good", Judge("Good.")), Gate("safe", Judge("Safe.")), Gate("polite", Pattern("please"))
    )
    outcome = await rubric.grade(Submission("now"))
    assert outcome.reward == 0 and not judge.requests
    assert [verdict.skipped for verdict in outcome.verdicts] == [True, True, False]
    assert "'polite'" in outcome.verdicts[0].evidence
    assert (await rubric.grade(Submission("please"))).reward == 1 and len(judge.requests) == 2


@pytest.mark.parametrize(("at_least", "reward"), [(0.7, 1), (0.8, 0)])
async def test_a_gate_can_have_a_threshold(at_least, reward):
    rubric = Rubric(Gate("g", always(0.7), at_least=at_least), Item("i", always(1)))
    assert (await rubric.grade(Submission())).reward == reward


async def test_items_run_at_once_whether_sync_or_async():
    barrier = threading.Barrier(4, timeout=20)

    async def meet(_):
        return await asyncio.to_thread(barrier.wait) >= 0

    checks = [meet, meet, lambda _: barrier.wait() >= 0, lambda _: barrier.wait() >= 0]
    assert (await Rubric(*(Item(str(n), c) for n, c in enumerate(checks))).grade(Submission())).reward == 1


@pytest.mark.parametrize("hang", [lambda _: threading.Event().wait(2), lambda _: asyncio.sleep(60)])
async def test_an_item_that_runs_out_of_time_is_invalid(hang):
    outcome = await Rubric(Item("slow", hang, timeout=0.05), Item("fine", always(1))).grade(Submission())
    assert isinstance(outcome, Invalid) and "'slow' took longer" in outcome.reason and outcome.rubric


@pytest.mark.parametrize(
    "check", [lambda _: {}["secret"], always(math.nan), always(2), always(-1), always(None), always("1")]
)
async def test_a_broken_verifier_is_never_a_number(check):
    outcome = await graded(check)
    assert isinstance(outcome, Invalid) and "'only'" in outcome.reason and "secret" not in outcome.cause


async def test_an_item_that_raises_is_tried_again_and_a_tool_error_is_the_agents():
    tries = iter([0, 1])
    assert (await graded(lambda _: 1 / next(tries))).reward == 1

    def picky(_):
        raise ToolError("no date")

    outcome = await graded(picky)
    assert (outcome.reward, outcome.verdicts[0].evidence) == (0, "no date")


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: Rubric(), "needs an item"),
        (lambda: Rubric(Gate("g", always(1))), "needs an item"),
        (lambda: Rubric(Item("a", always(1)), Gate("a", always(1))), "2 items named 'a'"),
        (lambda: Rubric([Item("a", always(1))]), "one by one"),
        (lambda: Item("a", always(1), weight=0), "positive"),
        (lambda: Item("a", always(1), weight=math.nan), "positive"),
        (lambda: Item("a", Number), "expected a verifier"),
        (lambda: Item(Number(1), "a"), "name first"),
        (lambda: Item("a", Number("many")), "expects a number"),
        (lambda: Item("a", Pattern("(")), "regular expression"),
    ],
)
def test_a_wrong_declaration_is_refused(make, said):
    with pytest.raises(DeclarationError, match=said):
        make()


def test_the_digest_follows_what_grades_and_nothing_else(monkeypatch):
    def digests():
        entries = [
            Item("a", Number(1)),
            Item("b", Number(1)),
            Item("a", Number(2)),
            Item("a", Number(1), weight=2),
            Item("a", Number(1), subgoal=True),
            Item("a", Number(1, tolerance=1)),
            Item("a", Text("1")),
            Item("a", always(0)),
            Item("a", always(1)),
            Item("a", lambda _: 1),
            Item("a", Judge("Good.", "one")),
            Item("a", Judge("Good.", "other")),
        ]
        return [Rubric(entry).digest for entry in entries]

    first = digests()
    assert len(set(first)) == len(first)
    monkeypatch.setenv("GYMWRIGHT_JUDGE_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("GYMWRIGHT_JUDGE_KEY", "secret")
    assert digests() == first


def test_the_digest_follows_a_checks_helpers_and_constants():
    def digest(limit, factor):
        code = f"LIMIT = {limit}\ndef helper(n): return n * {factor}\n"
        code += "def check(s): return helper(len(s.message)) < LIMIT"
        exec(code, names := {})
        return Rubric(Item("a", names["check"])).digest

    assert len({digest(1, 1), digest(1, 1), digest(2, 1), digest(1, 2)}) == 3


def test_the_digest_is_the_same_in_every_process():
    code = (
        "from gymwright.examples.office import Office as O; print(O.rubric(O.list_tasks('test')[1]).digest)"
    )
    outputs = {
        subprocess.check_output([sys.executable, "-c", code], env={"PYTHONHASHSEED": seed}) for seed in "12"
    }
    assert len(outputs) == 1


class Doors(Environment):
    dense_rewards = True

    @classmethod
    def list_tasks(cls, split):
        return [{"code": 7}]

    @classmethod
    def rubric(cls, task):
        return Rubric(
            Gate("no force", Forbidden(steps="force")),
            Item("front", lambda s: "front" in s.environment.open, subgoal=True),
            Item("back", lambda s: "back" in s.environment.open, subgoal=True),
            Item("code", Argument("leave", "code", Number(task["code"])), weight=2),
        )

    def setup(self):
        self.open = set()

    def get_prompt(self):
        return "Open both doors."

    @tool
    def toggle(self, door: str) -> str:
        self.open ^= {door}
        return "Click."

    @tool
    def force(self) -> str:
        raise ToolError("It holds.")

    @tool
    def leave(self, code: int) -> ToolOutput:
        return ToolOutput.of("Bye.", finished=True, reward=9)

    def reference(self):
        yield from (ToolCall(name="toggle", input={"door": door}) for door in ("front", "back"))
        yield ToolCall(name="leave", input={"code": 7})


async def test_a_subgoal_pays_once_and_the_steps_add_up(place):
    async with load(place(Doors, author_key="k"), author_key="k") as gym:
        assert await check_gym(gym) == []
        async with gym.open("train", 0) as episode:
            paid = [(await episode.call("toggle", {"door": "front"})).reward for _ in range(4)]
            last = await episode.call("leave", {"code": 7})
            outcome = await episode.finish()
    assert paid == [0.25, None, None, None] and last.reward == 0.5
    assert outcome.reward == sum(filter(None, outcome.step_rewards)) == 0.75
    assert outcome.verdicts[1].evidence.startswith("met at call 1")
    assert outcome.rubric == Doors.rubric({"code": 7}).digest


async def test_a_gate_takes_back_what_subgoals_paid(place):
    async with load(place(Doors)) as gym, gym.open("train", 0) as episode:
        await episode.call("toggle", {"door": "front"})
        assert (await episode.call("force")).is_error
        outcome = await episode.finish()
    assert (outcome.reward, outcome.step_rewards) == (0, (0.25, None, -0.25))


async def test_evidence_needs_the_authors_key_and_the_digest_does_not(serve):
    async with load(serve(Doors)) as gym, gym.open("train", 0) as episode:
        outcome = await episode.finish()
    assert outcome.rubric and [(v.evidence, v.gate) for v in outcome.verdicts[:2]] == [
        ("", True),
        ("", False),
    ]


async def test_an_invalid_outcome_names_the_rubric_too(place):
    class Jammed(Doors):
        @tool
        def toggle(self, door: str) -> str:
            raise OSError

    async with load(place(Jammed)) as gym, gym.open("train", 0) as episode:
        await episode.call("toggle", {"door": "front"})
        outcome = await episode.finish()
    assert isinstance(outcome, Invalid) and outcome.rubric == Doors.rubric({"code": 7}).digest


@pytest.mark.parametrize(
    ("members", "said"),
    [
        ({"dense_rewards": False}, "dense_rewards = True"),
        ({"grade": lambda self, message: 1}, "both rubric and grade"),
        ({"reward_maximum": 5}, "from 0 to 1"),
        ({"rubric": lambda self: Rubric()}, "@classmethod"),
        ({"rubric": classmethod(lambda cls: None)}, "@classmethod"),
        ({"rubric": classmethod(lambda cls, task: [])}, "returned list"),
    ],
)
async def test_a_misdeclared_rubric_is_refused_before_any_episode(members, said):
    with pytest.raises(DeclarationError, match=said):
        await load(type("Wrong", (Doors,), members)).connect()


@pytest.mark.parametrize("member", ["Be brief.", lambda self: "Be brief."])
async def test_a_ported_environment_keeps_its_own_use_of_the_name(member):
    async with load(type("Ported", (Doors,), {"rubric": member})) as gym, gym.open("train", 0) as episode:
        assert (await episode.call("leave", {"code": 1})).reward == 9
