"""One store, filled by real runs, and one Chromium."""

import asyncio
import base64
import io
import os
import shutil
from types import SimpleNamespace

import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from gymwright import (
    Environment,
    ImageBlock,
    Item,
    Message,
    ReasoningBlock,
    Rubric,
    TextBlock,
    ToolCall,
    ToolCallBlock,
    ToolOutput,
    load,
    tool,
)
from gymwright.audit import AuditPlan, audit
from gymwright.harness import Harness
from gymwright.models import Reply, Scripted
from gymwright.runs import Evaluation, Store, evaluate, regrade
from gymwright.viewer import Viewer
from tests.support.tasks import write_task
from tests.viewer.misleading import add_runs

HOSTILE = (
    "<script>window.hacked = 1</script><img src=x onerror='window.hacked = 1'></pre></td></option></title>"
    '"><svg onload="window.hacked = 1"><a href=\'javascript:window.hacked=1\'>x</a>{{ 7 * 7 }}<!--'
)
# For each task, what its four rollouts say.
ANSWERS = [["right"] * 4, ["right", "half", "wrong", "crash"], ["wrong"] * 3 + ["git fsck, zebra crossing"]]


def png():
    Image.new("RGB", (40, 30), "teal").save(data := io.BytesIO(), "PNG")
    return base64.b64encode(data.getvalue()).decode()


class Quiz(Environment):
    dense_rewards = True
    lenient = False

    @classmethod
    def list_tasks(cls, split):
        return [{"name": name} for name in ("easy", "mixed", "hard")]

    @classmethod
    def rubric(cls, task):
        return Rubric(
            Item("looks", lambda given: bool(given.actions), subgoal=True),
            Item(
                "is near", lambda given: (cls.lenient or given.message in ("right", "half"), "by its words")
            ),
            Item("is right", lambda given: 1 / (given.message != "crash") * (given.message == "right"), 2),
        )

    def get_prompt(self):
        return self.task_spec["name"]

    @tool
    def look(self) -> ToolOutput:
        """Show it."""
        return ToolOutput(
            blocks=[TextBlock(text="long " * 6000), ImageBlock(data=png(), mimeType="image/png")]
        )


class Lenient(Quiz):
    lenient = True


class Nasty(Environment):
    @classmethod
    def list_tasks(cls, split):
        return [{"name": HOSTILE}]

    rubric = Rubric(Item(HOSTILE, lambda _: (0, HOSTILE)))

    def get_prompt(self):
        return HOSTILE

    @tool
    def show(self, text: str) -> ToolOutput:
        """Repeat it."""
        drawing = base64.b64encode(
            b"<svg xmlns='http://www.w3.org/2000/svg' onload='window.hacked=1'/>"
        ).decode()
        return ToolOutput(blocks=[TextBlock(text=text), ImageBlock(data=drawing, mimeType="image/svg+xml")])


def thinking(thought, name, **arguments):
    blocks = [ReasoningBlock(text=thought), ToolCallBlock(id="1", name=name, input=arguments)]
    return Reply(Message(role="assistant", blocks=blocks))


def quizzed():
    left = {name: iter(said) for name, said in zip(("easy", "mixed", "hard"), ANSWERS, strict=True)}

    def reply(request):
        return next(left[request.messages[0].text]) if request.turn else thinking("Let me see.", "look")

    return Harness(Scripted(reply), images=True, max_output_characters=50_000)


async def fill(store, folder):
    async def play(target, agent, **plan):
        async with load(target) as gym:
            return (await evaluate(gym, agent, store, Evaluation(retries=0, concurrency=1, **plan))).run

    runs = SimpleNamespace(quiz=await play(Quiz, quizzed(), group=4))
    await add_runs(store, folder, runs)
    async with load(Lenient) as gym:
        runs.regrade = (await regrade(store, store.run(runs.quiz), gym)).summary.run
    runs.silent = await play(Quiz, Harness(Scripted([])))
    runs.nasty = await play(
        Nasty,
        Harness(
            Scripted(
                [thinking(HOSTILE, "show", text=HOSTILE), thinking("", HOSTILE, **{HOSTILE: 1}), HOSTILE]
            ),
            images=True,
        ),
    )
    files = {
        "environment/notes.txt": "one\ntwo\n",
        "environment/old.txt": "x\n",
        "environment/.cache/answer": "42\n",
    }
    task = write_task(folder / "task", files=files)
    edits = [
        ToolCall(
            name="bash", input={"command": "sed -i s/two/three/ notes.txt; rm old.txt; printf '\\0' > blob"}
        ),
        ToolCall(name="write_file", input={"path": "<img src=x>", "content": HOSTILE}),
    ]
    runs.task = await play(task, Harness(Scripted(edits)))
    async with load(task) as gym:
        runs.audit = (await audit(gym, store, AuditPlan(only=["caches", "filler", "git_objects"]))).run
    return runs


@pytest.fixture(scope="package")
def site(tmp_path_factory, shared_cache):
    folder = tmp_path_factory.mktemp("viewed")
    with pytest.MonkeyPatch.context() as patch, Store(folder / "store") as store:
        patch.setenv("XDG_CACHE_HOME", str(shared_cache))
        runs = asyncio.run(fill(store, folder))
        with Viewer(store.folder).listen() as url:

            def rows(run):
                return store.rows(store.run(run))

            yield SimpleNamespace(
                url=url, folder=store.folder, runs=runs, rows=rows, first=lambda run: rows(run)[0].id
            )


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    assert program, "chromium is missing; run `make test`"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, chromium_sandbox=os.geteuid() != 0)


@pytest.fixture
def page(site, browser):
    """It fails the test if a script fails, the policy is broken, or anything is asked of another server."""
    context, problems = browser.new_context(base_url=site.url), []
    page = context.new_page()
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
    page.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or problems.append(sent.url))
    yield page
    context.close()
    assert not problems
