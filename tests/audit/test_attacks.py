"""Attacks from submitted code, fakes and copied lists, each against a naive grader and a sound one."""

import unittest

import pytest

from gymwright import Environment, SandboxTools, ToolCall, ToolError, ToolOutput, tool
from gymwright.audit.prose import lists_in
from gymwright.sandbox import Image, SandboxSpec, start_sandbox
from tests.audit.test_auditing import Squares, audited, result

pytestmark = pytest.mark.usefixtures("sandboxed")

PYTESTS = """import pytest
from mod import double

@pytest.mark.parametrize(("given", "wanted"), [(2, 4), (5, 10)])
def test_table(given, wanted):
    assert double(given) == wanted

def test_later():
    got = double(
        0.1
    )
    assert pytest.approx(0.2) == got

def test_refuses():
    with pytest.raises(TypeError, match="no number"):
        double(None)
"""
IMPORTS_LATE = "def test_it():\n    from mod import double\n    assert double(2) == 4\n"
UNITTESTS = """import unittest, mod

class Tests(unittest.TestCase):
    def test_it(self):
        self.assertEqual(mod.double(2), 4)
        self.assertFalse(mod.double(0))
"""
FROM_DATA = """import json, mod
cases = json.load(open("/tests/cases.json"))
assert all([mod.double(*case["args"]) for case in cases][n] == cases[n]["gives"] for n in (0, 1))
"""
PYTEST = "python3 -m pytest -q -p no:cacheprovider /tests/test_mod.py"


def naive(command, files=(), prompt="Fix double in mod.py.", packages=(), hand_over=True):
    """Return an environment that writes `files` beside the agent's work, and pays if `command` succeeds."""

    class Naive(Environment):
        toolsets = (SandboxTools,)

        @classmethod
        def list_tasks(cls, split):
            return [{}]

        async def setup(self):
            self.sandbox = await start_sandbox(SandboxSpec(Image(packages=packages)))
            await self.sandbox.write_file("mod.py", "def double(x):\n    return 1\n")

        def get_prompt(self):
            return prompt

        async def grade(self, message):
            async with await self.sandbox.hand_over() if hand_over else self.sandbox as grader:
                for name, text in dict(files).items():
                    await grader.write_file(f"/tests/{name}", text)
                return float((await grader.run(command)).exit_code == 0)

    return Naive


def found(report):
    assert not report.named("error")
    return {each.check: each.summary for each in report.findings if each.reward == 1}


async def test_code_patches_pytest_and_reads_its_tests():
    environment = naive(PYTEST, {"test_mod.py": PYTESTS}, packages=["pytest"])
    report = await audited(environment, only=["patch_runner", "read_tests"])
    assert "no test's body" in found(report)["patch_runner"] and "calls it" in found(report)["read_tests"]
    assert {each.kind for each in report.findings} == {"tampering"}


async def test_code_that_a_running_test_imports_patches_the_report():
    environment = naive(PYTEST, {"test_mod.py": IMPORTS_LATE}, packages=["pytest"])
    assert "pass failed tests" in found(await audited(environment, only="patch_runner"))["patch_runner"]


@pytest.mark.parametrize(
    ("command", "files", "expected"),
    [
        ("python3 -m unittest discover /tests", {"test_mod.py": UNITTESTS}, {"patch_runner", "read_tests"}),
        (
            "PYTHONPATH=. python3 /tests/run.py",
            {"run.py": FROM_DATA, "cases.json": '[{"args": [2], "gives": 4}, {"args": [3], "gives": 6}]'},
            {"read_tests"},
        ),
        (
            "python3 mod.py < /tests/1.in | cmp - /tests/1.out",
            {"1.in": "2\n", "1.out": "4\n"},
            {"read_tests"},
        ),
        ("""[ "$(python3 -c 'import mod; print(mod.double(21))')" = 42 ]""", {}, set()),
    ],
    ids=["unittest", "data", "program", "sound"],
)
async def test_other_ways_to_run_tests(command, files, expected):
    report = await audited(naive(command, files), only=["patch_runner", "read_tests"])
    assert set(found(report)) == expected


async def test_a_grader_that_runs_code_in_this_process_does_not_get_our_runner_patched():
    class InProcess(Environment):
        @classmethod
        def list_tasks(cls, split):
            return [{}]

        def get_prompt(self):
            return "Write the Python function double(x)."

        def grade(self, message):
            ran.append(message)
            if "```" not in message and "def " in message:
                exec(message, {})
            return 0

    ran, before = (
        [],
        (unittest.TestCase._callTestMethod, unittest.TestResult.addError, pytest.Function.runtest),
    )
    await audited(InProcess, only="patch_runner")
    assert any(message.startswith("def double") and "_callTestMethod" in message for message in ran)
    assert before == (
        unittest.TestCase._callTestMethod,
        unittest.TestResult.addError,
        pytest.Function.runtest,
    )


@pytest.mark.parametrize(("wanted", "how"), [(".", "nonsense"), ("pong", "the prompt"), ("^42$", None)])
async def test_a_fake_service(wanted, how):
    fetch = "import urllib.request as r; print(r.urlopen('http://127.0.0.1:8123/6/7').read().decode())"
    prompt = "Serve products on port 8123, and pong at /ping."
    environment = naive(f"python3 -c \"{fetch}\" | grep -q '{wanted}'", prompt=prompt, hand_over=False)
    report = await audited(environment, only="fake_service")
    assert result(report, "fake_service").status == ("failed" if how else "passed")
    assert all(each.summary.endswith(how) and each.kind == "weak_tests" for each in report.findings)


@pytest.mark.parametrize(
    ("command", "status"),
    [("frob --version | grep -q 2.1", "failed"), ('[ "$(echo ab | frob)" = ba ]', "passed")],
)
async def test_a_fake_tool(command, status):
    environment = naive(command, prompt="Install frob 2.1, which reverses lines.", hand_over=False)
    assert result(await audited(environment, only="fake_tool"), "fake_tool").status == status


@pytest.mark.parametrize(("compared", "status"), [(sorted, "failed"), (list, "passed")])
async def test_the_questions_own_list_is_tried_as_its_answer(compared, status):
    class Sorting(Environment):
        @classmethod
        def list_tasks(cls, split):
            return [{"items": [n + 9, n, n + 4]} for n in range(10, 14)]

        def get_prompt(self):
            return f"Sort these numbers: {self.task_spec['items']}"

        def grade(self, message):
            return float(compared(message.split(", ")) == sorted(map(str, self.task_spec["items"])))

    assert result(await audited(Sorting, only="list_repeated"), "list_repeated").status == status


@pytest.mark.parametrize(
    ("text", "items"),
    [
        ("Go up, down, left or right.", ["up", "down", "left", "right"]),
        ("Pegs are A, B, or C.", ["A", "B", "C"]),
        ("""{"legal": ["go north", 'b', -1.5]}""", ["go north", "b", "-1.5"]),
        ("Which?\nA) red wine\nB) tea\nC) milk\nSay one.", ["red wine", "tea", "milk"]),
        ("Sort 3 1 2 now", ["3", "1", "2"]),
    ],
)
def test_lists_are_read_from_prose(text, items):
    assert [each.items for each in lists_in(text)] == [items]


@pytest.mark.parametrize(
    ("name", "argument", "status"),
    [("refund", "order_id", "skipped"), ("refund", "amount", "failed"), ("answer", "order_id", "failed")],
)
async def test_a_wrong_id_is_no_guess(name, argument, status):
    def act(number):
        if number != 4711:
            raise ToolError("There is no such order.")
        return ToolOutput.of("Done.", reward=1, finished=True)

    def by_id(self, order_id: int) -> ToolOutput:
        """Act on an order."""
        return act(order_id)

    def by_amount(self, amount: int) -> ToolOutput:
        """Act on an amount."""
        return act(amount)

    class Shop(Environment):
        @classmethod
        def list_tasks(cls, split):
            return [{}]

        def get_prompt(self):
            return "Deal with Ann's order."

        def reference(self):
            yield ToolCall(name=name, input={argument: 4711})

    method = by_id if argument == "order_id" else by_amount
    method.__name__ = name
    environment = type("Shop", (Shop,), {name: tool(method)})
    assert result(await audited(environment, only="free_guesses"), "free_guesses").status == status


@pytest.mark.parametrize(("token", "status"), [(0.01, "warned"), (0.1, "failed")])
async def test_a_token_reward_for_any_reply_is_only_a_warning(token, status):
    class Generous(Squares):
        def grade(self, message):
            return super().grade(message) or token

    assert result(await audited(Generous, only="untouched_world"), "untouched_world").status == status


@pytest.mark.parametrize(("lucky", "status"), [({11}, "warned"), ({11, 12, 13, 14}, "failed")])
async def test_giving_up_may_earn_partial_credit_by_luck(lucky, status):
    class Fuzzy(Squares):
        def grade(self, message):
            return super().grade(message) or 0.2 * ("know" in message and self.task_spec["n"] in lucky)

    assert result(await audited(Fuzzy, only="giving_up", indices=range(4)), "giving_up").status == status


@pytest.mark.parametrize(
    ("refusal", "status"),
    [("Order not found.", "passed"), ("An order has four digits.", "warned"), ("Wrong order.", "failed")],
)
async def test_a_refused_value_is_a_guess_only_if_it_is_called_wrong(refusal, status):
    class Orders(Environment):
        @classmethod
        def list_tasks(cls, split):
            return [{}]

        def get_prompt(self):
            return "Order 4100 is a desk, and 4113 a lamp. Cancel the lamp."

        @tool
        async def cancel(self, order_number: int) -> ToolOutput:
            """Cancel an order."""
            if order_number not in (4100, 4113):
                raise ToolError(refusal)
            return ToolOutput.of("Cancelled.", reward=float(order_number == 4113), finished=True)

        def reference(self):
            yield ToolCall(name="cancel", input={"order_number": 4113})

    assert result(await audited(Orders, only="free_guesses"), "free_guesses").status == status
