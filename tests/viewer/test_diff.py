import random
import subprocess
import sys

import pytest

from gymwright import ToolCall, load
from gymwright.harness import Harness
from gymwright.models import Scripted
from gymwright.runs import Evaluation, Store, evaluate
from gymwright.viewer.diff import diff_of
from gymwright.viewer.lines import NO_NEWLINE, compare_lines
from tests.tasks.test_steps import two_steps


@pytest.mark.usefixtures("sandboxed")
async def test_a_later_steps_files_are_not_the_agents_work(tmp_path):
    task = two_steps(tmp_path, files={"steps/two/workdir/kept": "x\n", "steps/two/workdir/edited": "x\n"})
    calls = [
        ToolCall(name="bash", input={"command": "touch a"}),
        ToolCall(name="submit", input={}),
        ToolCall(name="bash", input={"command": "echo y >> edited"}),
    ]
    async with load(task) as gym:
        with Store() as store:
            await evaluate(gym, Harness(Scripted(calls)), store, Evaluation())
            found = diff_of(store.read(1)[1], store.snapshots)
    assert {each.path: each.how for each in found.changes} == {"/app/a": "added", "/app/edited": "changed"}


def test_a_command_can_import_the_diff_without_a_web_framework():
    code = "import sys, gymwright.viewer.diff; print({'starlette', 'jinja2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def patched(old, lines):
    """Apply a unified diff, checking each line that it says the old text has."""
    result, place = [], 0
    for line in lines:
        if line.startswith("@@"):
            start, count = map(int, line.split()[1][1:].split(","))
            result += old[place : (place := start - bool(count))]
        elif line[0] == "+":
            result.append(line[1:])
        else:
            assert old[place] == line[1:]
            result, place = result + [line[1:]] * (line[0] == " "), place + 1
    return result + old[place:]


@pytest.mark.parametrize(("size", "kinds"), [(0, 5), (20, 3), (1500, 4), (1500, 900), (1500, 10**9)])
def test_a_diff_turns_the_old_text_into_the_new(size, kinds):
    draw = random.Random(size)
    old = [str(draw.randrange(kinds)) for _ in range(size)]
    new = [*(line if draw.random() < 0.9 else "edit" for line in old if draw.random() < 0.95), "end"]
    found = compare_lines(*("".join(f"{line}\n" for line in text) for text in (old, new)), 10**6)
    assert patched(old, found.lines) == new and found.added - found.removed == len(new) - len(old)


def test_counts_are_of_the_whole_diff_and_a_long_line_shows_where_it_differs():
    old = "".join(f"{number}\n" for number in range(20_000))
    found = compare_lines(old, old.replace("0\n", "0x\n"), 100)
    assert (found.added, found.removed, found.is_cut) == (2000, 2000, True) and len(found.lines) < 120
    _, gone, first, come, second = compare_lines("x" * 5000 + "a", "x" * 5000 + "b", 100).lines
    assert (gone[-2:], come[-2:], first, second) == ("xa", "xb", NO_NEWLINE, NO_NEWLINE)
