"""A badly declared tool or environment is an error, never silently missing."""

import functools
import textwrap

import pytest

from gymwright import Environment, GymwrightError, Server, load

HEADER = """
import functools, socket
from pydantic import BaseModel
from gymwright import *

def hiding(function):
    def wrapper(self, *args, **kwargs):
        return function(self, *args, **kwargs)
    return wrapper

class Base(Environment):
    @classmethod
    def list_tasks(cls, split): return [{}]
    def get_prompt(self): return "Go."
    @tool
    def inherited(self) -> str: return ""

class Kit(Toolset):
    @tool
    def inherited(self) -> str: return ""

class Subject(Base):
"""


def define(body):
    exec(HEADER + textwrap.indent(body, "    "), {})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("@tool\ndef f(self, x) -> str: ...", "'x' has no type annotation"),
        ("@tool\ndef f(self, *x: int) -> str: ...", "name each argument"),
        ("@tool\ndef f(self, **x: int) -> str: ...", "name each argument"),
        ("@tool\ndef f(x: int) -> str: ...", "must be self"),
        ("@tool\ndef f(self) -> int: ...", "must return str or ToolOutput"),
        ("@tool\ndef f(self) -> None: ...", "must return str or ToolOutput"),
        ("@tool\ndef f(self, x: socket.socket) -> str: ...", "no JSON schema"),
        ("@tool\ndef f(self, x: 'Missing') -> str: ...", "Missing"),
        ("@tool\ndef f(self): yield", "yields"),
        ("@tool('f')\ndef f(self) -> str: ...", "options are keywords"),
        ("@tool\n@staticmethod\ndef f() -> str: ...", "plain method"),
        ("@classmethod\n@tool\ndef f(cls) -> str: ...", "hides @tool"),
        ("@property\n@tool\ndef f(self) -> str: ...", "hides @tool"),
        ("@hiding\n@tool\ndef f(self) -> str: ...", "hides @tool"),
        ("@hiding\n@hiding\n@tool\ndef f(self) -> str: ...", "hides @tool"),
        ("@tool\ndef f(self): ...\n@tool\ndef f(self): ...", "defined twice"),
        ("@tool(name='two words')\ndef f(self): ...", "one word"),
        ("@tool\ndef setup(self) -> str: ...", "Environment uses that name"),
        ("def inherited(self) -> str: ...", "overrides a tool"),
        ("@tool(name='inherited')\ndef f(self) -> str: ...", "both define"),
        ("toolsets = [Kit]", "both define"),
        ("toolsets = Kit", "list of classes"),
        ("@terminal\ndef f(self) -> str: ...", "needs @tool"),
        ("@terminal\n@tool\ndef f(self, a: str, b: str) -> str: ...", "at most one argument"),
        ("@terminal\n@tool(concurrent=True)\ndef f(self) -> str: ...", "cannot be concurrent"),
        ("@terminal\n@tool\ndef f(self): ...\n@tool\n@terminal\ndef g(self): ...", "several @terminal"),
    ],
)
def test_a_bad_tool_fails_at_class_definition(body, message):
    with pytest.raises(TypeError, match=message):
        define(body)


def test_a_model_may_be_defined_after_the_class_that_uses_it(tmp_path):
    body = "    @tool\n    def f(self, x: 'Later') -> str: ...\n    inherited = None\n"
    (tmp_path / "env.py").write_text(f"{HEADER}{body}class Later(BaseModel):\n    y: int\n")
    [found] = load(f"{tmp_path}/env.py:Subject")._environment.list_tools().tools
    assert list(found.input_schema["properties"]) == ["y"]


TASKS = {"list_tasks": classmethod(lambda cls, split: [{}])}
PROMPT = {"get_prompt": lambda self: "Go."}
GRADE = {"grade": lambda self, message: 1}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (PROMPT | GRADE, "has no tasks"),
        (TASKS | PROMPT | GRADE | {"reward_maximum": float("inf")}, "finite number"),
        (TASKS | PROMPT | GRADE | {"list_splits": classmethod(lambda cls: 1 / 0)}, "ZeroDivisionError"),
        (TASKS | GRADE, "has no prompt"),
        (TASKS | PROMPT, "can give no reward"),
        (PROMPT | GRADE | {"list_tasks": lambda self, split: []}, "must be a @classmethod"),
        (TASKS | PROMPT | GRADE | {"list_splits": classmethod(lambda cls: "train")}, "list of at least one"),
        (TASKS | PROMPT | GRADE | {"__init__": lambda self: None}, "task_spec and secrets"),
        (TASKS | GRADE | {"get_prompt": lambda self, task: ""}, r"write it as get_prompt\(self\)"),
        (PROMPT | GRADE | {"list_tasks": classmethod(lambda cls: [])}, r"as list_tasks\(cls, split\)"),
        (TASKS | PROMPT | GRADE | {"name": classmethod(lambda cls: None)}, "name must return a string"),
        (TASKS | PROMPT | GRADE | {"reward_floor": 1}, "must be below its reward_maximum"),
        (TASKS | PROMPT | GRADE | {"dense_rewards": "false"}, "True or False"),
    ],
)
def test_an_incomplete_environment_is_refused_before_it_is_served(members, message):
    with pytest.raises(GymwrightError, match=message):
        Server([type("Incomplete", (Environment,), members)])


def gym_with(**members):
    return load(type("Mistaken", (Environment,), TASKS | PROMPT | GRADE | members))


async def test_a_decorator_may_supply_a_hooks_arguments():
    def get_prompt(self, word):
        return word

    decorated = functools.wraps(get_prompt)(lambda self: get_prompt(self, "Hi."))
    async with gym_with(get_prompt=decorated).open("train", 0) as episode:
        assert episode.messages[0].text == "Hi."


@pytest.mark.parametrize(
    ("hook", "returned", "message"),
    [
        ("list_tasks", None, "a list of dicts, not NoneType"),
        ("list_tasks", {"a": 1}, "a list of dicts, not dict"),
        ("list_tasks", ["a"], "a list of dicts, not of str"),
        ("num_tasks", None, "a number from 0 up, not None"),
        ("num_tasks", -1, "a number from 0 up, not -1"),
        ("get_task", "abc", "a dict, not str"),
    ],
)
async def test_tasks_of_the_wrong_type_are_named(hook, returned, message):
    with pytest.raises(GymwrightError, match=f"Mistaken.{hook} must return {message}"):
        await gym_with(**{hook: classmethod(lambda cls, *_: returned)}).task("train", 0)


@pytest.mark.parametrize(
    ("hook", "returned", "message"),
    [
        ("get_prompt", None, "get_prompt must return a string"),
        ("get_prompt", ["Go."], "get_prompt must return a string"),
        ("get_messages", [{"role": "user", "content": "Go."}], "get_messages must return a list of Message"),
        ("reference", None, "reference returned NoneType; yield"),
    ],
)
async def test_a_hook_that_returns_the_wrong_type_is_named_in_one_line(hook, returned, message, caplog):
    members = {"reference": lambda self: "Done.", hook: lambda self: returned}
    async with gym_with(**members).open("train", 0) as episode:
        outcome = await episode.play_reference()
    assert message in outcome.cause and "Go." not in outcome.cause
    assert len(caplog.text.splitlines()) == 1
