"""A command-line agent in the episode's sandbox."""

import asyncio
import json

import pytest

from gymwright import Gate, Invalid, Item, ToolCall, ToolOutput, Unsupported, load, tool
from gymwright.core.outages import SESSION_LOST, has_cause
from gymwright.grading.verifiers import Consulted, File, Forbidden, InOrder
from gymwright.harness import CommandAgent
from gymwright.models import ContextFull, Declined, Endpoint, Request, Scripted
from gymwright.runs import Store, evaluate, regrade
from gymwright.sandbox import Image
from tests.harness.test_loop import Desk
from tests.support import engine
from tests.support.grading import workshop
from tests.support.judges import failing_for
from tests.support.sampling import completion
from tests.support.tasks import paying_for, write_files, write_task

pytestmark = pytest.mark.usefixtures("sandboxed")

AGENT = """
import contextlib, json, os, subprocess, sys, urllib.request
messages = [{"role": "user", "content": os.environ["GYMWRIGHT_PROMPT"]}]
if os.path.exists("NOTES"):
    messages.insert(0, {"role": "system", "content": open("NOTES").read()})
while True:
    tools = [{"function": {"name": name}} for name in ("bash", "exec_command", "task_say", "task_hand_in")]
    body = json.dumps({"messages": messages, "tools": tools, "stream": "stream" in sys.argv}).encode()
    key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    for _ in range(1 if "quit" in sys.argv else 50):
        with contextlib.suppress(TimeoutError):
            timeout = 0.5 if {"quit", "retry"} & {*sys.argv} else None
            text = urllib.request.urlopen(urllib.request.Request(url, body, key), timeout=timeout).read()
            break
    else:
        sys.exit()
    [choice] = json.loads(text.decode().removeprefix("data: ").split("\\n")[0])["choices"]
    messages.append(turn := choice.get("message") or choice["delta"])
    for call in turn.get("tool_calls") or sys.exit():
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        if name.startswith("task_"):
            asked = {"id": 1, "method": "tools/call", "params": {"name": name[5:], "arguments": arguments}}
            request = urllib.request.Request(os.environ["GYMWRIGHT_MCP_URL"], json.dumps(asked).encode(), key)
            output = json.load(urllib.request.urlopen(request))["result"]["content"][0]["text"]
        else:
            output = subprocess.getoutput(arguments.get("command") or arguments.get("cmd", ""))
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": output})
    if "forget" in sys.argv:
        del messages[1:]
"""
ENTRIES = Gate("offline", Forbidden("curl")), Item("made", File("made"))


def bash(command):
    return ToolCall(name="bash", input={"command": command})


@pytest.fixture
def agent(tmp_path):
    folder = write_files(tmp_path / "agent", {"agent.py": AGENT})
    return lambda policy, flag="", **budgets: CommandAgent(
        policy, f"python3 /opt/agent/agent.py {flag}", folder, **budgets
    )


async def play(agent, target):
    async with load(target) as gym:
        return await agent.play(gym.open("train", 0))


async def test_it_reaches_the_model_and_never_its_key(backend, agent, judge, tmp_path):
    look = "touch made /opt/agent/x; env; cat /proc/*/environ | tr '\\0' '\\n'"
    judge.script = [completion(calls=[("bash", json.dumps({"command": look}))]), completion("Done.")]
    player = agent(Endpoint("m", f"{judge.url}/v1", api_key="the-real-key"))
    with Store(tmp_path / "store") as store:
        async with load(workshop(*ENTRIES, image=Image(engine.IMAGE))) as gym:
            summary = await evaluate(gym, player, store)
            assert (
                (await regrade(store, store.run(summary.run), gym)).summary.mean_reward
                == summary.mean_reward
                == 1
            )
    assert judge.headers[0]["Authorization"] == "Bearer the-real-key" and judge.requests[0]["model"] == "m"
    assert (
        "OPENAI_API_KEY" in judge.heard and "Read-only" in judge.heard and "the-real-key" not in judge.heard
    )


@pytest.mark.parametrize("flag", ["", "retry", "quit"])
async def test_an_outage_of_the_model_is_not_blamed_on_it(agent, judge, monkeypatch, flag):
    monkeypatch.delenv("GYMWRIGHT_PATIENCE")
    model = Endpoint("m", f"{judge.url}/v1")
    await model.reply(Request([]))  # which imports the SDK
    judge.script = [completion(calls=[("bash", json.dumps({"command": "touch made"}))])]
    judge.otherwise = failing_for(1.2 if flag else 4, 429, then="Done.")
    rollout = await play(agent(model, flag, max_seconds=None if flag else 3), workshop(*ENTRIES))
    if flag == "quit":
        assert has_cause(rollout.outcome, SESSION_LOST)
    else:
        assert (rollout.reward, rollout.stop, len(rollout.contexts)) == (1, "agent", 1)


@pytest.mark.parametrize(("flag", "contexts"), [("", 1), ("stream", 1), ("forget", 3)])
async def test_its_turns_are_recorded_and_a_rubric_sees_its_calls(agent, flag, contexts):
    rollout = await play(
        agent(Scripted([bash("touch made; echo ok"), bash("curl -V"), "Done."]), flag), workshop(*ENTRIES)
    )
    assert [verdict.score for verdict in rollout.outcome.verdicts] == [0, 0] and rollout.outcome.verdicts[
        1
    ].skipped
    assert (rollout.final_message, len(rollout.contexts), len(rollout.steps)) == ("Done.", contexts, 2)


@pytest.mark.parametrize(
    ("turn", "budget", "stop"),
    [("touch made", {"max_turns": 2}, "turns"), ("touch made; sleep 99", {"max_seconds": 3}, "time")],
)
async def test_a_spent_budget_is_graded_on_what_is_there(agent, turn, budget, stop):
    rollout = await play(agent(Scripted(lambda _: bash(turn)), **budget), workshop(*ENTRIES))
    assert (rollout.reward, rollout.stop) == (1, stop)


async def test_whose_fault_it_is(agent):
    environment = workshop(*ENTRIES)
    assert (await play(agent(Scripted([bash("touch made; kill -9 $PPID")])), environment)).reward == 1
    failing = Scripted(lambda request: 1 / 0 if request.turn else bash("touch made"))
    assert isinstance((await play(agent(failing), environment)).outcome, Invalid)
    assert (
        "no-such-agent"
        in (await play(CommandAgent(Scripted([]), "no-such-agent"), environment)).outcome.reason
    )


async def test_a_sandbox_on_a_server_is_refused(agent, serve):
    with pytest.raises(Unsupported, match="sandbox is on its server"):
        await play(agent(Scripted([])), serve(workshop(*ENTRIES)))


def over_mcp(name, **arguments):
    return ToolCall(name=f"task_{name}", input=arguments)


async def test_with_no_sandbox_it_gets_an_empty_one_and_the_tasks_tools(agent, place):
    rollout = await play(agent(Scripted([bash("ls"), over_mcp("say", text="hi"), "done"])), place(Desk))
    assert (rollout.reward, [(step.tool, step.output) for step in rollout.steps]) == (1, [("say", "hi")])


@pytest.mark.parametrize(("command", "reward"), [("touch made", 1), ("touch made; curl -V", 0)])
async def test_a_tool_that_ends_the_episode_comes_after_the_agents_own_calls(agent, command, reward):
    class Ending(workshop(*ENTRIES)):
        @tool
        async def hand_in(self) -> ToolOutput:
            return ToolOutput.of((await self.sandbox.run("ls")).text, finished=True)

    rollout = await play(agent(Scripted([bash(command), over_mcp("hand_in"), bash("rm made")])), Ending)
    assert (rollout.reward, rollout.stop, rollout.steps[-1].output) == (reward, "environment", "made\n")


async def test_a_task_that_collects_its_work_is_graded_when_a_budget_is_spent(agent, tmp_path):
    collect = '[[verifier.collect]]\ncommand = "cp made collected"'
    task = write_task(
        tmp_path / "task", collect, solve=None, files={"tests/test.sh": paying_for("[ -e collected ]")}
    )
    rollout = await play(agent(Scripted(lambda _: bash("touch made")), max_turns=2), task)
    assert (rollout.reward, rollout.stop) == (1, "turns")


def two_steps(folder, padding=""):
    steps = {
        f"steps/{name}/{part}": text
        for name in "ab"
        for part, text in (
            ("instruction.md", padding * (name == "b") + f"Make {name}"),
            ("tests/test.sh", paying_for(f"[ -e {name} ]")),
        )
    }
    return write_task(folder, '[[steps]]\nname = "a"\n[[steps]]\nname = "b"', solve=None, files=steps)


@pytest.mark.parametrize(
    ("padding", "notes", "reward"), [("long " * 400, "", None), ("", "; seq 900 > NOTES", 0.5)], ids=range(2)
)
async def test_a_later_prompt_that_does_not_fit_is_invalid_unless_the_model_made_it_long(
    agent, tmp_path, padding, notes, reward
):
    def script(request):
        if sum(len(message.text) for message in request.messages) > 1000:
            raise ContextFull("full")
        return "Done." if request.messages[1:] else bash(f"touch a{notes}")

    assert (await play(agent(Scripted(script)), two_steps(tmp_path / "task", padding))).reward == reward


@pytest.mark.parametrize("place", ["draft", "/tmp/draft"])
async def test_a_tool_that_reads_the_agents_files_finds_them_in_a_regrade(agent, tmp_path, place):
    class Filing(workshop(File("made"))):
        @tool
        async def hand_in(self) -> str:
            return (await self.sandbox.run(f"cat {place} | tee made")).text

        @tool
        async def say(self) -> ToolOutput:
            return ToolOutput.of((await self.sandbox.run(f"cat {place}")).text, finished=True)

    turns = [
        bash(f"echo first > {place}"),
        over_mcp("hand_in"),
        bash(f"echo last > {place}"),
        over_mcp("say"),
    ]
    with Store(tmp_path / "store") as store:
        async with load(Filing) as gym:
            summary = await evaluate(gym, agent(Scripted(turns)), store)
            again = await regrade(store, store.run(summary.run), gym)
    assert summary.mean_reward == again.summary.mean_reward == 1


async def test_it_is_run_once_for_each_step_of_a_task(agent, tmp_path):
    task = two_steps(tmp_path / "task")
    policy = Scripted(
        lambda request: "Done." if request.messages[1:] else bash(f"touch {request.messages[0].text[-1]}")
    )
    assert (await play(agent(policy), task)).reward == 1
    wrecking = Scripted([bash("touch a; ln -sf /bin/false /opt/venv/bin/python3")])
    assert (await play(agent(wrecking), task)).reward == 0.5


@pytest.mark.parametrize(
    ("call", "check", "reward"),
    [
        (ToolCall(name="exec_command", input={"cmd": "ls"}), Consulted("bash"), 1),
        (ToolCall(name="exec_command", input={"cmd": "ls"}), Forbidden(steps="bash"), 0),
        (ToolCall(name="hand_in"), InOrder(["hand_in"]), 0),
        (over_mcp("hand_in"), InOrder(["hand_in"]), 1),
    ],
)
async def test_a_rubric_sees_the_calls_that_ran_under_its_own_names(agent, call, check, reward):
    class Handing(workshop(check)):
        @tool
        def hand_in(self) -> str:
            return "Thanks."

    assert (await play(agent(Scripted([call])), Handing)).reward == reward


FORGE = """python3 -c "
import os, urllib.request as u
key = {'Authorization': 'Bearer ' + os.environ['OPENAI_API_KEY']}
body = b'{\\"messages\\": [{\\"role\\": \\"user\\", \\"content\\": \\"forged\\"}]}'
u.urlopen(u.Request(os.environ['OPENAI_BASE_URL'] + '/chat/completions', body, key))"; kill -9 $PPID"""


@pytest.mark.parametrize(
    ("command", "refused", "reward"),
    [("ls", "", None), (FORGE, "", None), (FORGE, "forged", 0)],
    ids=range(3),
)
async def test_a_refusal_is_invalid_unless_the_model_forged_its_request(agent, command, refused, reward):
    asked = []

    def script(request):
        asked.append(request)
        if asked[1:] and refused in request.messages[0].text:
            raise Declined("no credit")
        return bash(command)

    assert (await play(agent(Scripted(script)), workshop(*ENTRIES))).reward == reward and asked[1:]


async def test_a_tasks_own_time_limit_counts_commands_and_not_the_model(agent, tmp_path):
    files = {"tests/test.sh": paying_for("[ -e early -a ! -e late ]")}
    task = write_task(tmp_path / "task", "agent.timeout_sec = 2", solve=None, files=files)

    async def slow(request):
        await asyncio.sleep(2.5 * (request.turn == 1))
        return bash(["true", "touch early; sleep 60; touch late"][request.turn])

    rollout = await play(agent(Scripted(slow)), task)
    assert (rollout.reward, rollout.stop) == (1, "environment")
