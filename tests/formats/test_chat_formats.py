import pytest

from gymwright import Message, ReasoningBlock, TextBlock, ToolCallBlock, ToolResultBlock
from gymwright.formats import anthropic_messages
from gymwright.formats.exchange import Request
from gymwright.formats.openai_chat import MALFORMED, read_messages, write_messages
from gymwright.formats.openai_responses import read_prompt

CALLS = [ToolCallBlock(id=name, name="look", input={"at": name}) for name in "ab"]
TURN = Message(role="assistant", blocks=[ReasoningBlock(text="Hm."), TextBlock(text="Looking."), *CALLS])
CONVERSATION = [
    Message(role="system", blocks=[TextBlock(text="Be brief.")]),
    TURN,
    Message(role="user", blocks=[ToolResultBlock(tool_call_id=n, blocks=[TextBlock(text=n)]) for n in "ab"]),
]


@pytest.mark.parametrize("wire", [True, False])
def test_a_conversation_reads_back_as_it_was_written(wire):
    assert read_messages(write_messages(CONVERSATION, wire=wire)) == CONVERSATION


def test_results_with_no_ids_answer_their_tools_calls_in_order():
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("x", "y", "x")]
    results = [{"role": "tool", "name": name, "content": "ok"} for name in ("y", "x", "x", "z")]
    _, answered = read_messages([{"role": "assistant", "tool_calls": calls}, *results])
    assert [block.tool_call_id for block in answered.blocks] == ["call_0_1", "call_0_0", "call_0_2", ""]


def test_what_a_model_may_get_wrong_is_refused_in_a_prompt():
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "x", "arguments": "{"}}]}
    remote = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "https://a.test/b"}}]}
    first, second = read_messages([call, remote])
    assert (first.blocks[0].detail, second.text) == ({MALFORMED: "{"}, "(image)")
    for turn, why in [(call, "not a JSON object"), (remote, "by its address")]:
        with pytest.raises(ValueError, match=why):
            read_prompt([turn])


def test_an_anthropic_turn_keeps_its_calls_and_only_signed_reasoning():
    signed = Message(role="assistant", blocks=[ReasoningBlock(text="Hm.", signature="s"), *CALLS])
    request = anthropic_messages.write_request(Request([*CONVERSATION, signed]))
    unsigned_again, _, signed_again = (anthropic_messages.read_turn([t]) for t in request["messages"])
    assert (request["system"], unsigned_again.blocks, signed_again) == ("Be brief.", TURN.blocks[1:], signed)
