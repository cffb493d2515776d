"""What reaches the model, read through the same function that chat templates use."""

import inspect
import json
from enum import Enum
from typing import Literal

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field
from transformers.utils import get_json_schema

from gymwright import ToolSpec, tool
from gymwright.trl.binding import tool_methods
from tests.support.lab import Lab

AWKWARD = 'Say """hi""" \\n C:\\new\\x {braces} \'single\'.\n\nReturns: nothing\nArgs:\n    x: tail'


def tools_of(adapter):
    """As GRPOTrainer finds them."""
    members = inspect.getmembers(type(adapter), inspect.isfunction)
    found = [getattr(adapter, n) for n, _ in members if n not in ("reset", "get_reward") and n[0] != "_"]
    return {method.__name__: method for method in found}


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Node(BaseModel):
    title: str = Field(description="Its label.")
    children: list["Node"] = []


class Order(BaseModel):
    path: str = Field(alias="file-path", description=AWKWARD)
    file_path: str = "other"
    sender: str = Field("me", alias="from", description="Who (choices: not json)")
    self: int = 0
    colour: Colour = Colour.RED
    mode: Literal["a", "b"] | None = None
    sizes: list[int] = []
    weights: dict[str, float] = {}
    count: int = Field(3, ge=1, le=9, description="How many.")
    code: str | None = Field(None, pattern="^[A-Z]+$")
    tree: Node | None = None
    either: int | str = 0


class Shop(Lab):
    @tool
    def order(self, order: Order) -> str:
        return order.model_dump_json(exclude_unset=True, by_alias=True)

    order.__doc__ = AWKWARD


NAMES = ["reset", "get_reward", "read-file", "read_file", "reward", "_hidden", "class", "3d.view", "工具"]
Named = type("Named", (Lab,), {f"t{n}": tool(name=name)(lambda self: "ran") for n, name in enumerate(NAMES)})


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def concurrent(request):
    return request.param


def test_the_whole_schema_reaches_the_model(place, make_spec, concurrent):
    adapter = make_spec(place(Shop), concurrent=concurrent).environment_factory()
    shown = get_json_schema(tools_of(adapter)["order"])["function"]
    fields = shown["parameters"]["properties"]
    assert shown["description"].lower() == AWKWARD.lower()
    assert fields["file_path_"]["description"].lower() == " ".join(AWKWARD.lower().split())
    assert shown["parameters"]["required"] == ["file_path_"]
    assert "(choices: not json)" in fields["from_"]["description"]
    assert (fields["colour"]["enum"], fields["mode"]["enum"]) == (["red", "blue"], ["a", "b"])
    assert fields["sizes"]["items"] == {"type": "integer"}
    assert fields["weights"]["additionalProperties"] == {"type": "number"}
    assert fields["either"]["type"] == ["integer", "string"]
    assert fields["count"]["description"] == "How many. (default: 3; maximum: 9; minimum: 1)"
    assert "^[A-Z]+$" in fields["code"]["description"]
    assert fields["tree"]["type"] == "object"
    for part in ('"title": {"description": "Its label."', 'required: ["title"]', "another Node"):
        assert part in fields["tree"]["description"]


def test_only_what_the_model_gave_is_sent_under_its_real_name(place, make_spec):
    adapter = make_spec(place(Shop)).environment_factory()
    adapter.reset()
    assert json.loads(adapter.order("a")) == {"file-path": "a"}
    sent = adapter.order(file_path_="a", file_path="b", from_="c", self_=1, count=None, code=None)
    assert json.loads(sent) == {"file-path": "a", "file_path": "b", "from": "c", "self": 1, "code": None}
    assert json.loads(adapter.order(**{"file-path": "a", "from": "c"})) == {"file-path": "a", "from": "c"}
    assert "file-path: Field required" in adapter.order()


def test_any_tool_name_is_shown_and_dispatched_as_it_is(place, make_spec):
    adapter = make_spec(place(Named)).environment_factory()
    assert adapter.reset() == "Task train-0"
    tools = tools_of(adapter)
    assert [(get_json_schema(tools[name])["function"]["name"], tools[name]()) for name in NAMES] == [
        (name, "ran") for name in NAMES
    ]
    assert adapter.reward == 0 and not hasattr(adapter, "get_reward")
    assert adapter.read_file.__name__ == "read_file"


words = st.sampled_from(
    ["Args", "Returns", "Raises", ":", "\n", "    ", "(choices: x)", "return", "self", "-", "²"]
)
texts = st.lists(words | st.text(max_size=4), max_size=6).map("".join)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(texts, st.dictionaries(texts, texts, max_size=4))
@example("", {"0Returns": ""})
def test_no_name_or_description_breaks_binding(description, arguments):
    properties = {name: {"type": "string", "description": text} for name, text in arguments.items()}
    spec = ToolSpec(name="t", description=description, input_schema={"properties": properties})
    adapter = type(
        "A", (), tool_methods([spec], (), is_async=False) | {"_call": lambda _, name, sent: sent}
    )()
    shown = get_json_schema(adapter.t)["function"]["parameters"]["properties"]
    assert adapter.t(**dict.fromkeys(shown, "v")) == dict.fromkeys(arguments, "v")


def test_rules_across_arguments_and_inner_descriptions_reach_the_model():
    properties = {
        "a": {"anyOf": [{"type": "integer", "description": "Inner."}, {"type": "null"}], "enum": None},
        "b": {"type": "string", "anyOf": [{"pattern": "^x"}, {"pattern": "y$"}]},
    }
    schema = {"properties": properties, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]}
    methods = tool_methods([ToolSpec(name="t", description="Do.", input_schema=schema)], (), is_async=False)
    shown = get_json_schema(methods["t"])["function"]
    a, b = shown["parameters"]["properties"].values()
    assert json.dumps(schema["oneOf"]) in shown["description"] and "Inner." in a["description"]
    assert b["type"] == "string" and "y$" in b["description"]
