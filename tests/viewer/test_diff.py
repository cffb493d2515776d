import pytest

from gymwright import ToolCall, load
from gymwright.harness import Harness
from gymwright.models import Scripted
from gymwright.runs import Evaluation, Store, evaluate
from gymwright.viewer.diff import diff_of
from tests.support.tasks import write_task
from tests.tasks.test_steps import two_steps

pytestmark = pytest.mark.usefixtures("sandboxed")


async def diff_after(task, *commands):
    calls = [
        ToolCall(name="submit", input={})
        if each == "submit"
        else ToolCall(name="bash", input={"command": each})
        for each in commands
    ]
    async with load(task) as gym:
        with Store() as store:
            await evaluate(gym, Harness(Scripted(calls)), store, Evaluation())
            found = diff_of(store.read(1)[1], store.snapshots)
    return {each.path.removeprefix("/app/"): each for each in found.changes}, found.cached


async def test_a_change_that_has_no_lines_says_what_it_is(tmp_path):
    files = {"big": "line\n" * 80_000, "run": "x\n", "end": "x\n", "same": "x\n", "zz": "a\nb\n"}
    files["rows"] = "".join(f"{number}\n" for number in range(20_000))
    task = write_task(tmp_path / "task", files={f"environment/{name}": text for name, text in files.items()})
    changes, cached = await diff_after(
        task,
        "echo short > big; chmod +x run; printf x > end; touch same",
        "sed -i s/b/B/ zz; sed -i '1~2s/^/x/' rows",
        "mkdir __pycache__; touch __pycache__/{1..2010}.pyc",
    )
    assert {name: (each.how, each.note) for name, each in changes.items()} == {
        "big": ("changed", "what it held is too large to compare"),
        "end": ("changed", "only its last newline, or bytes that are not UTF-8"),
        "rows": ("changed", "too many changes to show"),
        "run": ("changed", "now executable"),
        "zz": ("changed", ""),
    }
    assert changes["zz"].lines[1:] == [" a", "-b", "+B"] and len(cached) == 2010


async def test_a_later_steps_files_are_not_the_agents_work(tmp_path):
    given = {"steps/two/workdir/kept": "x\n", "steps/two/workdir/edited": "x\n"}
    changes, _ = await diff_after(
        two_steps(tmp_path / "task", files=given), "touch a", "submit", "echo y >> edited"
    )
    assert {name: each.how for name, each in changes.items()} == {"a": "added", "edited": "changed"}
