"""The parts of `new --from-repo` that need no sandbox: edits, instructions and splits."""

import ast
from random import Random

import pytest

from gymwright.models import Scripted
from gymwright.synthesis.instructions import reworded, symptom_of
from gymwright.synthesis.journal import NOT_BUILT, Entry, Journal
from gymwright.synthesis.mutations import RULES, mutations_of
from gymwright.synthesis.source import Source, edited_functions
from gymwright.tasks.repair.commits import says_nothing
from gymwright.tasks.repair.runs import Failure

CODE = """class Basket:
    def total(self, tax: int = 2):
        "Größe."
        cost = max(self.fee, 0)  # é
        if self.items and not self.is_free:
            cost += sum(self.items)
        if self.gift:
            cost = cost - tax
        return cost

    def unused(self):
        return 1 + 2
""".encode()


def test_every_rule_makes_another_program_and_only_where_tests_reach():
    source = Source(CODE)
    mutations = list(mutations_of("basket.py", source, range(4, 10)))
    assert {each.rule for each in mutations} == {rule.__name__ for rule in RULES}
    for mutation in mutations:
        ast.parse(text := source.replaced([mutation.replacement]))
        assert edited_functions(CODE, text) == {"Basket.total"} and "Größe".encode() in text, mutation
        assert b"tax: int = " in text


def test_tests_are_taken_out_with_their_decorators():
    text = b"class A:\n\n    @skip\n    def test_a(self):\n        pass\n\n\ndef test_b():\n    pass\n"
    assert Source(text).without({"test_a"}) == b"class A:\n    pass\n\n\ndef test_b():\n    pass\n"


TESTS = {
    "test_it.py": Source(b"""import os
from stats import mean, spread

def test_half():
    assert 1.5 == mean([1, 2]), "it is 1.5"
    assert mean([7]) == 7

def test_a_longer_one_of_quarters():
    assert mean([1, 0, 0, 0]) == 0.25, "it is a quarter"
""")
}
HALF = Failure(error="AssertionError: assert 1.5 == 1", path="test_it.py", line=5, parameters={})


def test_one_failing_test_is_shown_up_to_its_failure_and_the_others_are_not():
    failures = {"test_it.py::test_half": HALF, "test_it.py::test_other": HALF.model_copy(update={"line": 9})}
    text = symptom_of(failures, TESTS).text
    assert "from stats import mean\n\ndef test_half():\n    assert 1.5 == mean([1, 2])" in text
    assert "assert 1.5 == 1" in text and "7" not in text and "0.25" not in text


def test_the_only_failing_test_keeps_its_expected_value():
    text = symptom_of({"test_it.py::test_half": HALF}, TESTS).text
    assert "assert ... == mean([1, 2])" in text and "1.5" not in text


@pytest.mark.parametrize(
    ("reply", "is_used"),
    [("Means are rounded.", True), ("Use `return sum(v) / len(v)`.", False), ("", False)],
)
async def test_a_model_may_reword_but_not_quote_the_fix(reply, is_used):
    diff = "--- a\n+++ a\n-    return sum(v) // len(v)\n+    return sum(v) / len(v)\n"
    assert await reworded("report", diff, Scripted([reply])) == (reply if is_used else "report")


def test_what_says_nothing():
    empty = [
        "Should fix #85",
        "Fixes https://example.org/1",
        "Merge pull request #3 from a/b",
        "update tests",
    ]
    assert all(map(says_nothing, empty)) and not says_nothing("Fix #85: keep fractions")


def test_splits_share_no_function_even_across_runs(tmp_path):
    random, used = Random(0), {"train": set(), "test": set(), None: set()}
    for number in range(200):
        journal, functions = (
            Journal(tmp_path),
            [f"f{each}" for each in random.sample(range(60), 1 + number % 2)],
        )
        used[split := journal.split_for(functions)].update(functions)
        journal.add(Entry(name=f"t-{number}", kind="bug", head="h", split=split, functions=functions))
        with (tmp_path / ".journal.jsonl").open("a") as file:
            file.write('{"name": "cut sh')
    assert used["train"].isdisjoint(used["test"]) and 6 <= len(used["test"]) <= 18


def test_a_candidate_that_an_outage_may_have_stopped_is_tried_again(tmp_path):
    for name, result in {"uncaught": "no test catches it", "unbuilt": NOT_BUILT}.items():
        Journal(tmp_path).add(Entry(name=name, kind="commit", head="h", result=result))
    assert Journal(tmp_path).settled == ["uncaught"]
