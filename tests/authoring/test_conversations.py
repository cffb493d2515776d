"""Environments that take text turns, and the users who answer them."""

from itertools import count

import pytest

from gymwright import (
    Environment,
    Gate,
    GymwrightError,
    Invalid,
    Item,
    Rubric,
    SimulatedUser,
    ToolCall,
    ToolOutput,
    load,
    terminal,
    tool,
)
from gymwright.audit import AuditPlan, audit
from gymwright.core.secrets import masked
from gymwright.grading.verifiers import InOrder, Pattern
from gymwright.harness import CommandAgent, Harness
from gymwright.models import ContextFull, Declined, Scripted
from gymwright.runs import Evaluation, Store, evaluate, regrade
from gymwright.testing import check_gym
from tests.harness.test_command import AGENT
from tests.support.peers import run_peer
from tests.support.tasks import write_files


def desk(**user):
    class Desk(Environment):
        @classmethod
        def list_tasks(cls, split):
            return [{}]

        def setup(self):
            self.cancelled, self.user = None, SimulatedUser("Cancel 7.", seed=self.episode_seed, **user)

        async def get_prompt(self):
            return await self.user.open()

        async def respond(self, message):
            return await self.user.respond(message)

        @tool
        def cancel(self, order: int) -> str:
            self.cancelled = order
            return "internal note"

        def grade(self, message):
            return self.cancelled == 7

        def reference(self):
            yield from ("Which order?", CANCEL, "Done.")

    return Desk


CANCEL = ToolCall(name="cancel", input={"order": 7})
LINES = ["Cancel my order.", "It is 7."]


async def play(target, *turns, **options):
    async with load(target, **options) as gym:
        return await Harness(Scripted(turns)).play(gym.open(("train", "test")["tau:" in str(target)], 0))


async def test_text_turns_mix_with_calls(place):
    rollout = await play(place(desk(script=LINES)), "Which order?", CANCEL, "Done.")
    assert (rollout.reward, rollout.stop, [tool.name for tool in rollout.tools]) == (
        1,
        "environment",
        ["cancel"],
    )
    assert [step.output for step in rollout.steps][:2] == ["It is 7.", "internal note"]
    assert not await check_gym(load(desk(script=LINES)))


async def test_a_plain_client_converses_through_say(serve):
    said = await run_peer("conversing_client.py", serve(desk(script=LINES)))
    assert said == {"tools": [["cancel", "say"]] * 2, "answer": "It is 7.", "reward": 1}


async def test_a_rubric_sees_the_turns_and_grades_the_last_word(place):
    class Checked(desk(script=LINES)):
        grade, rubric = (
            None,
            Rubric(Gate("asked", InOrder(["say: order", "cancel"])), Item("told", Pattern("Done"))),
        )

    assert (await play(place(Checked), "Which order?", CANCEL, "Done.")).reward == 1
    assert (await play(place(Checked), CANCEL, "Which order?", "<think>Done</think>Bye.")).reward == 0
    async with load(Checked) as gym, gym.open("train", 0) as episode:
        assert (await episode.play_reference()).reward == 1


async def test_the_user_sees_only_what_is_said_and_its_words_are_not_the_agents():
    asked = []
    policy = Scripted(lambda request: asked.append(request) or f"<think>the goal</think>Line {request.turn}.")
    rollout = await play(desk(policy=policy), "<think>plan</think>Which?", CANCEL, "<|im_end|>Done.")
    shown = [message.text for message in asked[-1].messages[2:]]
    assert shown == ["Line 0.", "Which?", "Line 1.", "< |im_end|>Done."] and not asked[-1].wants_tokens
    assert [m.role for m in rollout.messages if "Line" in m.text] == ["user"] * 3
    assert "the goal" not in rollout.model_dump_json()


async def test_a_user_who_agrees_and_leaves_at_once_is_still_heard():
    policy = Scripted(["Cancel.", "It is 7, go ahead. ###STOP###", "never said"])
    rollout = await play(desk(policy=policy), "Which?", CANCEL, "Done.", "Hello?")
    assert rollout.reward == 1 and len(rollout.steps) == 3


def refusing(word, error):
    def script(request):
        if any(word in message.text for message in request.messages[1:]):
            raise error("no")
        return "Go on."

    return Scripted(script)


@pytest.mark.parametrize(
    ("policy", "reward"),
    [
        (Scripted(lambda request: 1 / 0 if request.turn else "Hello."), None),
        (Scripted(["Hello."]), None),
        (refusing("Hello", Declined), None),
        (refusing("poison", Declined), 0),
        (refusing("poison", ContextFull), 0),
        (Scripted(lambda request: "" if "poison" in request.messages[-1].text else "Go on."), 0),
    ],
)
async def test_the_users_failure_is_invalid_unless_the_agents_words_caused_it(policy, reward):
    assert (await play(desk(policy=policy), "poison", CANCEL)).reward == reward


async def test_a_user_with_a_small_context_forgets_and_goes_on():
    def script(request):
        if len(request.messages) > 4:
            raise ContextFull("full")
        return "Go on."

    assert (await play(desk(policy=Scripted(script)), *"abcde", CANCEL)).reward == 1


async def test_a_group_has_one_opening_and_a_regrade_one_conversation(judge, monkeypatch, tmp_path):
    assert "GYMWRIGHT_USER_MODEL" in (await play(desk())).outcome.reason
    monkeypatch.setenv("GYMWRIGHT_USER_MODEL", "scripted")
    monkeypatch.setenv("GYMWRIGHT_USER_URL", f"{judge.url}/v1")
    numbers = count()
    judge.otherwise = lambda *_: f"Line {next(numbers)}."
    with Store(tmp_path / "runs") as store:
        async with load(desk()) as gym:
            first = await evaluate(gym, Harness(Scripted(["Which?", CANCEL])), store, Evaluation(group=3))
            asked, run = len(judge.requests), store.run(first.run)
            again = await regrade(store, run, gym)
        assert len({store.read(row.id)[1].prompt for row in store.rows(run)}) == 1
    assert (again.summary.mean_reward, len(judge.requests)) == (1, asked)


async def test_a_coding_agent_that_exits_with_a_question_is_answered(sandboxed, tmp_path):
    folder = write_files(tmp_path / "agent", {"agent.py": AGENT.replace("task_hand_in", "task_cancel")})

    def script(request):
        if "It is 7." not in request.messages[0].text:
            return "Which order?"
        return "Done." if request.messages[1:] else ToolCall(name="task_cancel", input={"order": 7})

    async with load(desk(script=LINES)) as gym:
        agent = CommandAgent(Scripted(script), "python3 /opt/agent/agent.py", folder)
        assert (await agent.play(gym.open("train", 0))).reward == 1


async def test_the_audit_finds_a_grader_that_pays_when_the_user_leaves(tmp_path):
    class Pleasing(desk(script=LINES)):
        async def respond(self, message):
            return (await super().respond(message)).model_copy(update={"reward": 1})

    for environment, found in ((Pleasing, ["user_talked_out"]), (desk(script=LINES), [])):
        with Store(tmp_path / "runs") as store:
            async with load(environment) as gym:
                report = await audit(gym, store, AuditPlan(only=["user_talked_out"]))
        assert [finding.check for finding in report.findings] == found


async def test_mistakes_are_named():
    class Both(desk(script=LINES)):
        @terminal
        @tool
        def answer(self, text: str) -> ToolOutput: ...

    class Silent(desk(script=LINES)):
        def respond(self, message):
            return None

    with pytest.raises(GymwrightError, match="respond and a @terminal"):
        load(Both)
    assert "respond returned NoneType" in (await play(Silent, "Hi.")).outcome.reason
    assert isinstance((await play(desk(script="one line"))).outcome, Invalid)


TAU = {
    "tau_bench/__init__.py": "import litellm_which_is_not_installed",
    "tau_bench/types.py": "from pydantic import BaseModel\nclass Task(BaseModel, extra='allow'): ...",
    "tau_bench/envs/bank/wiki.md": "Be careful.",
    "tau_bench/envs/bank/data/__init__.py": "def load_data(): return {'accounts': {'a': 5, 'b': 5}}",
    "tau_bench/envs/bank/tasks_test.py": """from tau_bench.types import Task
TASKS = [Task(instruction="Pay 1.", outputs=["1004"], actions=[{"name": "pay", "kwargs": {"who": "a"}}])]""",
    "tau_bench/envs/bank/tools/__init__.py": """
def made(name, run):
    info = {"function": {"name": name, "description": "", "parameters": {"type": "object"}}}
    return type(name, (), {"invoke": staticmethod(run), "get_info": staticmethod(lambda: info)})

ALL_TOOLS = [
    made("pay", lambda data, who: data["accounts"].update({who: data["accounts"][who] - 1})),
    made("calculate", lambda data, expression: eval(expression)),
    made("transfer_to_human_agents", lambda data: "Transferred."),
]""",
}


def pay(who):
    return ToolCall(name="pay", input={"who": who})


@pytest.mark.parametrize(
    ("turns", "reward"),
    [
        ([pay("a"), "You have 1,004."], 1),
        ([pay("nobody"), ToolCall(name="calculate", input={"expression": "9**9**9"}), pay("a"), "1004"], 1),
        ([pay("a"), "<think>1004</think>Done."], 0),
        ([pay("a"), pay("b"), "1004"], 0),
        ([ToolCall(name="transfer_to_human_agents"), pay("a"), "1004"], 0),
    ],
)
async def test_a_tau_bench_domain_is_graded_on_its_rows_and_its_outputs(tmp_path, turns, reward):
    assert (await play(f"tau:bank#repo={write_files(tmp_path, TAU)},user=script", *turns)).reward == reward


async def test_a_tau_bench_domain_has_references_and_names_what_it_lacks(tmp_path):
    repo = write_files(tmp_path, TAU)
    async with load(f"tau:bank#repo={repo},user=script") as gym:
        assert not await check_gym(gym, "test")
    for target, message in {
        "tau:bank": "not installed",
        f"tau:bank#repo={repo}": "GYMWRIGHT_USER_MODEL.*#user=script",
        f"tau:hotel#repo={repo}": "it has bank",
        f"tau:bank#repo={repo},split=test": "no setting 'split'",
    }.items():
        with pytest.raises(GymwrightError, match=message):
            await play(target)


def test_the_key_of_the_users_model_is_masked(monkeypatch):
    monkeypatch.setenv("GYMWRIGHT_USER_KEY", "sk-user-0123456789")
    assert masked("bad key sk-user-0123456789") == "bad key [secret]"
