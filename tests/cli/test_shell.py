"""Playing a task by hand."""

import fcntl
import os
import pty
import re
import select
import signal
import struct
import subprocess
import termios

import pytest

from gymwright import ToolCall, load
from gymwright.harness import Harness
from gymwright.models import Scripted
from gymwright.runs import Store, evaluate
from gymwright.runs.writer import origin_of
from tests.support import engine
from tests.support.commands import COMMAND, run
from tests.support.tasks import paying_for, write_files, write_task

pytestmark = pytest.mark.usefixtures("sandboxed")


@pytest.fixture
def task(tmp_path):
    files = {"tests/test.sh": paying_for("[ -e made ]") + "\necho 'the grader speaks'"}
    return write_task(tmp_path / "task", solve="false", files=files)  # so it fails its check


def rewards(text):
    return re.findall(r"Reward: (\d)", text)


def test_piped_commands_are_graded_on_the_way_and_at_the_end(task):
    done = run("shell", task, input="grade\ntouch made; ls /tests; sleep 99 &\ngrade\nrm made")
    assert rewards(done.stdout) == ["0", "1", "0"] and done.returncode == 0, done.stderr
    assert "the grader speaks" in done.stdout and "No such file" in done.stdout


def test_it_is_a_real_terminal(backend, task):
    ours, theirs = pty.openpty()
    command, heard = [*COMMAND, "shell", str(task), "--image", engine.IMAGE], bytearray()

    def expect(text):
        while text.encode() not in heard:
            assert select.select([ours], [], [], 100)[0], heard
            heard.extend(os.read(ours, 4096))

    def resize(rows, columns):
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    resize(30, 100)
    before = termios.tcgetattr(theirs)
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as shell:
        try:
            expect("task:")
            os.write(ours, b"echo size $(stty size); sh -c 'echo wait$((1+1)); exec sleep 99'\n")
            expect("size 30 100")
            expect("wait2")
            os.write(ours, b"\x03")
            expect("^C")
            resize(40, 90)
            shell.send_signal(signal.SIGWINCH)
            os.write(ours, b"until [[ $(stty size) == '40 90' ]]; do sleep 0.1; done; touch made; exit\n")
            expect("Reward: 1")
            assert shell.wait(60) == 0 and termios.tcgetattr(theirs) == before
        finally:
            shell.kill()
            os.close(ours)
            os.close(theirs)


async def test_a_stored_rollout_is_entered_as_it_ended(tmp_path):
    task = write_task(
        tmp_path / "task", solve="touch made", files={"tests/test.sh": paying_for("[ -e made ]")}
    )
    work = Harness(Scripted([ToolCall(name="bash", input={"command": "echo plum > mad"})]))
    with Store() as store:
        async with load(task) as gym:
            await evaluate(gym, work, store, origin=origin_of(gym, task))
    done = run("shell", "1", input="cat mad; grade; mv mad made")
    assert "plum" in done.stdout and rewards(done.stdout) == ["0", "1"], done.stderr
    assert "no rollout 7" in run("shell", "7", input="").stderr


def test_with_no_sandbox_the_tools_are_called_by_hand():
    def play(*lines):
        return run("shell", "example:support", "--task", "0", input="\n".join(lines)).stdout

    asked = play("tools", "nope", "decline_request 5", "say Which order, and why?")
    assert "decline_request order_id= reason=" in asked and "no tool nope" in asked and "write it as" in asked
    [order] = re.findall(r"The order is (\d+)", asked)
    declined = play(f'get_order {{"order_id": {order}}}', f"decline_request order_id={order} reason=shipped")
    assert (rewards(asked), rewards(declined)) == (["0"], ["1"])


def test_the_prompt_is_that_of_the_present_step(tmp_path):
    files = {"task.toml": '[[steps]]\nname = "a"\n[[steps]]\nname = "b"\n'}
    for step in "ab":
        files[f"steps/{step}/instruction.md"] = f"Make {step}."
        files[f"steps/{step}/tests/test.sh"] = paying_for(f"[ -e {step} ]")
    typed = "touch a; call submit > /dev/null; prompt"
    done = run("shell", write_files(tmp_path / "steps", files), "--image", "host", input=typed)
    assert "Make b." in done.stdout and "Make a." not in done.stdout, done.stderr
