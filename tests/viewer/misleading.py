"""Runs that a careless viewer would misreport. They are played for real, into the store that tests share."""

import shutil
import unicodedata

from gymwright import (
    Environment,
    Item,
    Message,
    Rubric,
    TextBlock,
    ToolCall,
    ToolCallBlock,
    load,
    tool,
)
from gymwright.audit import AuditPlan, audit, check
from gymwright.formats.openai_chat import read_message
from gymwright.grading.verifier import Mark, Tampered, Verifier
from gymwright.harness import Harness
from gymwright.models import Reply, Scripted
from gymwright.runs import Evaluation, evaluate, regrade
from tests.support.tasks import ANSWERED, SOLVE, write_files

ARABIC = "مرحبا بالعالم!"
VERBOSE_TESTS = f"""
echo 'collected 60 items'
for n in $(seq 60); do printf 'test_%s \\033[32mPASSED\\033[0m %0200d\\n' $n 0; done
if {ANSWERED}; then
  echo '{{"reward": 1, "failed": 0, "errors": 0}}' > /logs/verifier/reward.json
else
  echo '{{"reward": 0, "failed": 1, "errors": 2}}' > /logs/verifier/reward.json
  echo 'AssertionError: no answer'; for n in $(seq 60); do printf '%0200d\\n' 0; done
  echo '1 failed, 59 passed'
fi"""
BROKEN_TESTS = "echo 'Traceback: the first line'; for n in $(seq 99); do echo frame $n; done; exit 3"
SET_UP = "echo given > given; ln -s given link; ln given hard; seq 400000 > large; rm obsolete"
IMAGE = {
    "rewritten": "".join(f"old {number}\n" for number in range(2000)),
    "moved": "the same\n",
    "edited and moved": "".join(f"line {number}\n" for number in range(10)),
    "gone": "what it held\n",
    "folder/kept": "kept\n",
    "folder/lost": "lost\n",
    "endings": "a\nb\n",
    "last": "x\n",
    "latin": b"caf\xe9\n",
    "run": "x\n",
    "obsolete": "x\n",
    "zz.py": "a\nb\n",
}
EDITS = [
    "ls",
    "mkdir -p env/lib __pycache__; touch env/pyvenv.cfg env/lib/{1..300}.py __pycache__/x\n"
    "mkdir -p .git/objects .git/hooks; touch .git/index .git/objects/1 .git/hooks/pre-commit\n"
    "sed -i s/b/B/ zz.py",
    r"""sed -i s/old/new/ rewritten; mv moved there; sed s/3/three/ 'edited and moved' > both
    rm -r 'edited and moved' gone folder; mkdir folder; echo kept > folder/kept; echo fresh > folder/new
    sed -i 's/$/\r/' endings; printf x > last; printf 'caf\xe8\n' > latin; chmod +x run; ln -sf run link
    echo 1 >> large; echo 1 > $'a\nb'; echo 2 > $'\xff'; echo 3 > $'cafe\xcc\x81'; echo 4 > $'caf\xc3\xa9'""",
    SOLVE,
]
"""What each rollout of the task `messy` runs."""


class Graders(Environment):
    """Two items, whose scores a regrade swaps on the even tasks. Only the first 4 of 10 tasks are easy."""

    swapped = False

    @classmethod
    def list_tasks(cls, split):
        return [{"number": number} for number in range(10)]

    @classmethod
    def rubric(cls, task):
        def score(given, item):
            shares = (0.25, 0.75) if cls.swapped and given.task["number"] % 2 == 0 else (0.75, 0.25)
            return shares[item] * (given.task["number"] < 4) * {"good": 1, "worse": 0.5}[given.message]

        return Rubric(
            Item("first", lambda given: score(given, 0)), Item("second", lambda given: score(given, 1))
        )

    def get_prompt(self):
        return "Go."


class Swapped(Graders):
    swapped = True


class Guarded(Verifier):
    async def check(self, submission):
        return Tampered.of(["it patched pytest"], "") if submission.message == "cheat" else Mark(0)


class Odd(Environment):
    """One task for each of `ODD_TURNS`."""

    @classmethod
    def list_tasks(cls, split):
        return [{"name": name} for name in ODD_TURNS]

    rubric = Rubric(Item("tests", Guarded()))

    def get_prompt(self):
        return self.task_spec["name"]

    @tool
    def echo(self, text: str, line_count: int = 0) -> str:
        """Repeat it."""
        return text


def turn(*blocks):
    return Reply(Message(role="assistant", blocks=blocks))


def echo(text, **more):
    return ToolCallBlock(id="same", name="echo", input={"text": text, **more})


ODD_TURNS = {
    "chinese": "请先打开测试文件然后运行",
    "arguments": turn(echo("x", line_count=8675309)),
    "shell": "make && make install, in C++",
    "plain": "make it & install it, in C",
    "accents": unicodedata.normalize("NFD", "crème brûlée 한국어로"),
    "terminal": turn(echo(f"\x1b[1;31mFAILED\x1b[0m\x1b[K\n{ARABIC}\nsafe\u202etxt.exe\x07")),
    "reasoning": turn(TextBlock(text="Before. <reasoning>private</reasoning> After.")),
    "one id": turn(echo("first"), echo("second")),
    "malformed": Reply(
        read_message(
            {
                "role": "assistant",
                "tool_calls": [{"function": {"name": "echo", "arguments": '{"text": oops'}}],
            }
        )
    ),
    "cut off": Reply(Message(role="assistant", blocks=[echo("half a thought")]), stop="length"),
    "tampering": "cheat",
}


class Ranked(Environment):
    """Fifteen items of which only the last tells rollouts apart, and a group score."""

    rubric = Rubric(
        *(Item(f"item {number}", lambda _: 1) for number in range(14)),
        Item("the last", lambda given: given.message == "done"),
    )

    @classmethod
    def list_tasks(cls, split):
        return [{}]

    def get_prompt(self):
        return "Go."

    def score_group(self, candidates):
        return [0.5, 0]

    @tool
    def wait(self) -> str:
        """Do nothing."""
        return "Waited."


@check(mend="Nothing.")
async def raises(trial):
    raise KeyError("a bug in the check")


def write_tasks(folder):
    step = "steps/only"
    messy = {
        "task.toml": '[[steps]]\nname = "only"\n',
        f"{step}/instruction.md": "Write 42 to /app/answer.",
        f"{step}/workdir/setup.sh": SET_UP,
        f"{step}/solution/solve.sh": SOLVE,
        "tests/test.sh": VERBOSE_TESTS,
    }
    write_files(folder / "a-messy", messy | {f"environment/{name}": text for name, text in IMAGE.items()})
    write_files(
        folder / "b-broken", {"task.toml": "", "instruction.md": "Go.", "tests/test.sh": BROKEN_TESTS}
    )
    shutil.copytree(folder / "b-broken", folder / "c-unreadable")
    (folder / "c-unreadable/task.toml").write_text("not toml")
    return folder


async def add_runs(store, folder, runs):
    async def play(target, script, settings=(), options=(), **plan):
        async with load(target, **dict(options)) as gym:
            plan = Evaluation(retries=0, concurrency=1, max_invalid_share=1, **plan)
            return (await evaluate(gym, Harness(Scripted(script), **dict(settings)), store, plan)).run

    async def graded_again(run, target):
        async with load(target) as gym:
            return await regrade(store, store.run(run), gym)

    runs.whole, runs.part = await play(Graders, ["good"]), await play(Graders, ["worse"], num_tasks=4)
    swapped = await graded_again(runs.whole, Swapped)
    runs.swapped_changes = len(swapped.changes)
    runs.twice = (await graded_again(swapped.summary.run, Swapped)).summary.run
    runs.odd = await play(Odd, lambda asked: "" if asked.turn else ODD_TURNS[asked.messages[0].text])
    ends = iter(["done", ToolCall(name="wait", input={})])
    runs.ranked = await play(Ranked, lambda _: next(ends), {"max_turns": 1}, group=2)
    runs.support = await play("example:support", ["Which order is it?", "Goodbye."], num_tasks=1)
    async with load(Odd) as gym:
        runs.raised = (await audit(gym, store, AuditPlan(num_tasks=1, only=["raises"]), checks=[raises])).run
        runs.only = (await audit(gym, store, AuditPlan(num_tasks=1, only=["world_starts"]))).run
    edits, tasks, skip = iter(EDITS), write_tasks(folder / "tasks"), {"skip_unsupported": True}
    runs.messy = await play(
        tasks,
        lambda asked: "" if asked.turn else ToolCall(name="bash", input={"command": next(edits)}),
        options=skip,
        group=len(EDITS),
    )
