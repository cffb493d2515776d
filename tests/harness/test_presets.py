"""Real coding agents, installed afresh, with a scripted model."""

import itertools
from dataclasses import replace

import pytest

from gymwright import Gate, Item, ToolCall, ToolOutput, load, tool
from gymwright.core.errors import GymwrightError
from gymwright.formats.openai_chat import write_messages, write_tools
from gymwright.grading.verifiers import File, Forbidden
from gymwright.harness import CommandAgent
from gymwright.models import ContextFull, Scripted
from gymwright.models.policy import reply_of
from gymwright.sandbox import start_sandbox
from tests.support.grading import workshop

pytestmark = [pytest.mark.agents, pytest.mark.usefixtures("sandboxed"), pytest.mark.timeout(600)]

PROMPT = "--help @missing $(touch injected) 'é\""
WITH_MCP = ["codex", "opencode", "pi"]


class Plain(workshop(Gate("offline", Forbidden("curl")), Item("made", File("plum")))):
    async def setup(self):
        self.sandbox = await start_sandbox()

    def get_prompt(self):
        return PROMPT


class Workshop(Plain):
    @tool
    async def rename(self, old: str) -> ToolOutput:
        """Give a file its proper name."""
        return ToolOutput.of("Renamed.", is_error=not (await self.sandbox.run(f"mv {old} plum")).ok)


def shell(request, command):
    [own] = [each for each in request.tools if each.name in ("bash", "exec_command")]
    values = {"cmd": command, "command": command, "description": "Work"}
    return ToolCall(name=own.name, input={name: values[name] for name in own.object_schema["required"]})


def ending_in(request, suffix, **arguments):
    return ToolCall(
        name=next(each.name for each in request.tools if each.name.endswith(suffix)), input=arguments
    )


def in_order(*turns):
    """Return a policy that takes these turns, and answers any request with no tools with a summary."""
    remaining = itertools.chain(turns, itertools.repeat(lambda _: "Done."))
    return Scripted(lambda request: next(remaining)(request) if request.tools else "The gist.")


async def play(name, policy, target=Workshop, **settings):
    async with load(target) as gym:
        return await CommandAgent(policy, name, max_seconds=300, **settings).play(gym.open("train", 0))


@pytest.mark.parametrize("name", WITH_MCP)
async def test_it_solves_a_task_with_its_own_tools_and_the_tasks(name):
    policy = in_order(
        lambda r: shell(r, '[ -z "$XDG_CONFIG_HOME" ] && touch made'),
        lambda r: ending_in(r, "rename", old="made"),
    )
    rollout = await play(name, policy)
    assert (rollout.reward, rollout.stop, rollout.final_message) == (1, "agent", "Done.")
    assert [(step.outside, step.is_error) for step in rollout.steps] == [(True, False), (False, False)]
    assert PROMPT in [message.text for message in rollout.messages]
    assert len(rollout.contexts) == 1 + (name == "opencode") and not rollout.rewritten  # it asks for a title


OWN_CALLS = {
    "codex": [
        ("exec_command", {"cmd": "false"}, False),
        ("exec_command", {}, True),
        ("exec_command", {"cmd": "ls", "workdir": "/missing"}, True),
    ],
    "opencode": [
        ("bash", {"command": "false", "description": "Fail"}, False),
        ("bash", {}, True),
        ("read", {"filePath": "a"}, True),
        ("write", {"filePath": "/proc/a/b", "content": "x"}, True),
        ("write", {"filePath": "a", "content": "x"}, False),
        ("read", {"filePath": "a"}, False),
        ("edit", {"filePath": "a", "oldString": "q", "newString": "y"}, True),
        ("edit", {"filePath": "a", "oldString": "x", "newString": "y"}, False),
    ],
    "pi": [
        ("bash", {"command": "false"}, False),
        ("bash", {}, True),
        ("read", {"path": "a"}, True),
        ("write", {"path": "/proc/a/b", "content": "x"}, True),
        ("write", {"path": "a", "content": "x"}, False),
        ("read", {"path": "a"}, False),
        ("edit", {"path": "a", "edits": [{"oldText": "q", "newText": "y"}]}, True),
        ("edit", {"path": "a", "edits": [{"oldText": "x", "newText": "y"}]}, False),
    ],
}


@pytest.mark.parametrize("name", OWN_CALLS)
async def test_a_rubric_is_told_which_of_its_own_calls_failed(name):
    calls = [ToolCall(name=tool, input=arguments) for tool, arguments, _ in OWN_CALLS[name]]
    rollout = await play(name, in_order(*(lambda _, call=call: call for call in calls)), Plain)
    assert [step.is_error for step in rollout.steps] == [failed for *_, failed in OWN_CALLS[name]]


async def test_mini_swe_agent_solves_a_task():
    commands = ["touch plum", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"]
    policy = Scripted(lambda request: shell(request, commands[request.turn]))
    assert "no MCP client" in (await play("mini-swe-agent", policy)).outcome.cause
    rollout = await play("mini-swe-agent", policy, Plain)
    assert (rollout.reward, len(rollout.contexts)) == (1, 1) and PROMPT in rollout.messages[1].text


@pytest.mark.parametrize(("command", "reward"), [("touch plum", 1), ("touch plum; curl -V", 0)])
async def test_a_sub_agents_turns_are_a_context_of_their_own(command, reward):
    part = {"description": "Make", "prompt": "Make plum.", "subagent_type": "general"}
    policy = in_order(
        lambda _: ToolCall(name="task", input=part), lambda r: shell(r, command), lambda _: "Made."
    )
    rollout = await play("opencode", policy)
    said = [
        [m.text for m in map(rollout.message_at, each) if m.role == "assistant"] for each in rollout.contexts
    ]
    assert sorted(said) == [["", "Done."], ["", "Made."], ["The gist."]]
    assert (rollout.reward, rollout.final_message) == (reward, "Done.")


@pytest.mark.parametrize("name", WITH_MCP)
async def test_it_compacts_when_told_that_its_context_is_full(name):
    def filling(request):
        return replace(
            reply_of(shell(request, "seq 9000"), request), prompt_tokens=19_900, completion_tokens=9
        )

    policy = in_order(lambda r: shell(r, "seq 9000"), filling, lambda r: shell(r, "touch plum"))
    rollout = await play(name, policy, context_tokens=20_000)
    last = [rollout.message_at(place) for place in rollout.contexts[-1]]
    assert rollout.reward == 1 and any("The gist." in message.text for message in last[:-1])
    assert sum(block.type == "tool_call" for message in rollout.messages for block in message.blocks) == 3


@pytest.mark.parametrize("name", ["codex", "pi"])
async def test_in_training_it_compacts_when_its_context_has_grown_as_far_as_the_trainer_allows(name):
    class Counting:
        settings, done = {"model": "counting", "context_tokens": 131_072, "context_growth": 4096}, 0

        async def reply(self, request):
            self.done += bool(request.tools)
            turn = (
                shell(request, "seq 1500" if self.done < 9 else "touch plum")
                if request.tools
                else "The gist."
            )
            size = len(str([*write_messages(request.messages, wire=True), *write_tools(request.tools)])) // 4
            return replace(reply_of("Done." if self.done > 9 else turn, request), prompt_tokens=size)

    rollout = await play(name, Counting())
    assert rollout.reward == 1 and len(rollout.contexts) > 2


async def test_pi_has_room_for_a_reply_in_a_small_context():
    limits = []
    await play(
        "pi", Scripted(lambda request: limits.append(request.max_tokens) or "Done."), context_tokens=4096
    )
    assert limits == [1024]


async def test_a_title_does_not_hide_that_the_prompt_never_fits():
    def script(request):
        if request.tools:
            raise ContextFull("full")
        return "A title"

    assert (await play("opencode", Scripted(script))).outcome.cause == "the prompt alone is too long"


async def test_claude_code_is_left_to_the_user_to_install():
    with pytest.raises(GymwrightError, match=r"npm install .*--agent-files"):
        await play("claude-code", Scripted([]))
