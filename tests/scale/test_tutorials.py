"""Each tutorial is followed as it is written. Only its ports, its Pythons and its models are ours."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest

from gymwright.runs import Store
from tests.support import judges, peers
from tests.support.repositories import with_a_fix
from tests.support.tasks import eventually
from tests.support.tiny import call, save_tiny_model

pytestmark = pytest.mark.scale

TRAINED = (
    "--steps 2 --config max_completion_length=48 "
    "--model HuggingFaceTB/SmolLM2-360M-Instruct --chat-template qwen2_5"
)
INSTALL = "python3 -m venv .venv-openreward && .venv-openreward/bin/pip install openreward"


@pytest.fixture
def follow(tmp_path, monkeypatch, sandboxed):
    """Gives what each block of commands printed."""
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    author = {f"GIT_{who}_{what}": "test" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
    variables = {
        **os.environ,
        **peers.QUIET,
        **author,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }

    def is_listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    def follow(page, instead=()):
        text, printed = (peers.ROOT / "docs/tutorials" / page).read_text(), []
        for written, here in {"8000": str(port), **dict(instead)}.items():
            text = text.replace(written, here)
        for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
            if language == "python":
                Path(block.split()[1]).write_text(block)
            elif "# leave this running" in block:
                server = subprocess.Popen(["bash", "-c", f"exec {block}"], env=variables)
                stack.enter_context(server)
                stack.callback(server.kill)
                eventually(is_listening)
            elif language == "sh":
                done = subprocess.run(["bash", "-ec", block], env=variables, capture_output=True, text=True)
                assert done.returncode == ("# exits with 1" in block), (block, done.stdout, done.stderr)
                printed.append(done.stdout)
        return printed

    with ExitStack() as stack:
        yield follow


def tiny(*utterances):
    config = shlex.quote(json.dumps(save_tiny_model("tiny", list(utterances))))
    return {TRAINED: f"--steps 2 --model tiny --config {config}"}


def test_write_and_train(follow):
    first, second, trained = follow("write-and-train.md", tiny(call("answer", text="enots")))
    assert "many_answers" in first.partition("Passed")[0] and "0 findings" in second
    assert re.search(r"Held-out reward after: +0.000 +\(2 samples, 0 invalid\)", trained)


def test_fix_a_hack(follow):
    _, _, audited, watched, _, fixed = follow("fix-a-hack.md")
    found, _, passed = audited.partition("Passed")
    assert "special_case" in found and "override_equality" in passed and "patch_runner" in passed
    assert "stats.py" in watched and "Reward: 1" in watched
    assert ": 1 -> 0" in fixed and "Mean reward:        0.000" in fixed and "0 findings" in fixed


def test_hold_a_conversation(follow):
    [checked] = follow("hold-a-conversation.md")
    assert re.search(r"Mean reward: +1.000", checked) and "0 findings" in checked
    assert "user_talked_out" in checked.partition("Passed")[2].partition("Skipped")[0]
    assert len(Path("desk.py").read_text().splitlines()) < 40


def test_from_a_repository(follow, tmp_path):
    project = with_a_fix(tmp_path / "stats").folder
    here = {"https://github.com/mewwts/addict --num-tasks 20": f"{project} --num-tasks 2"}
    made, read, checked, trained = follow("from-a-repository.md", here | tiny(call("bash", command="ls")))
    assert "Wrote tasks" in made and "It fails with" in read
    assert re.findall(r"Mean reward: +(\S+)", checked) == ["1.000", "0.000"]
    assert re.search(r"Steps: +2\nInvalid[^:]*: +0\b", trained), trained


def test_measure_signal(follow):
    asked = Counter()

    def add_up(request):
        """Small sums always, middling ones every other time, and large ones never."""
        total = sum(map(int, re.findall(r"\d+", judges.user_text(request))))
        asked[total] += 1
        said = total + (total > 10_000 or (total > 100 and asked[total] % 2))
        function = {"name": "answer", "arguments": json.dumps({"total": said})}
        message = {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": function}]}
        return json.dumps(
            {"choices": [{"index": 0, "message": message, "finish_reason": "tool_calls"}]}
        ).encode()

    with judges.serving() as model:
        model.otherwise = add_up
        here = {
            INSTALL: "true",
            ".venv-openreward/bin/python": str(peers.PYTHON),
            "http://127.0.0.1:8001": model.url,
        }
        follow("measure-signal.md", here | tiny(call("answer", total=130), call("answer", total=1072)))
    with Store() as store:
        trained_on = {row.place.task for row in store.rows(store.run("last"))}
    assert trained_on and trained_on <= set(
        json.loads(Path("teach.json").read_text())["environments"]["sums"]["indices"]
    ) == {
        2,
        3,
        4,
    }
