"""The commands in the README and the manual run. Only their ports and their models are ours."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from gymwright.tasks.scaffold import new_task
from tests.support import manual, peers
from tests.support.tiny import call, save_tiny_model

pytestmark = pytest.mark.scale

PAGES = [page for page in manual.PAGES if "tutorials" not in page and manual.commands(page)]
NOT_RUN = {
    r"^make ": "it starts this suite, or trains for minutes",
    r"^docker |--sandbox docker": "it pulls a public image",
    r"--clear-cache": "the other tests share that cache",
    r"--ray \d": "it needs a cluster; test_ray makes one",
    r"--agent pi": "it downloads the agent; `make test-agents` runs it",
    r"^accelerate ": "tests/trl/test_ranks launches it",
    r"audit '?(openenv|nemo|gymnasium):|--python \.venv": "tests/interop has those frameworks",
    r"SETA/": "it needs that environment; tests/openreward plays others in its style",
    r" tau:": "it needs tau-bench; tests/authoring plays a domain in its form",
    r"hf:SWE-bench": "it needs the Hub; tests/repair plays such rows",
    r"--from-commit|--from-repo|--select": "it needs what a tutorial sets up, and is run there",
}


@pytest.fixture
def changes(tmp_path, monkeypatch, sandboxed, judge):
    """Lays out the files that the pages speak of. Gives what to replace in their commands."""
    monkeypatch.chdir(tmp_path)
    manual.save_files("README.md")
    manual.save_files("docs/environments.md")
    Path("puzzles.py").write_text(Path("shop.py").read_text())
    Path("agent").symlink_to(peers.AGENTS)
    new_task(Path("my-task"))
    new_task(Path("tasks/first"))
    shutil.copytree(manual.ROOT / "tests/runs/format-1", os.environ["GYMWRIGHT_STORE"])
    config = shlex.quote(json.dumps(save_tiny_model("tiny", [call("answer", total=1)])))
    for name, value in {**peers.QUIET, "KEY": "a-key", "BROWSER": "true"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PYTHONPATH", str(manual.ROOT))
    monkeypatch.setenv("OPENAI_BASE_URL", f"{judge.url}/v1")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    return {
        r"http://127.0.0.1:\d+/v1": f"{judge.url}/v1",
        r" --host 0.0.0.0": "",
        r"mypackage.sandboxes:MicroVMs": "tests.support.backend:Folders",
        r"^((\w+=\S+ )*gymwright (serve|view)\b.*)": r"\1 --port 0",
        r"^(gymwright eval .*)": r"\1 --num-tasks 2 --harness max_turns=2",
        r"^(gymwright train .*?)( --chat-template \w+)?$": rf"\1 --steps 1 --model tiny --config {config}",
        r"^pip install --target agent .*": "true",
    }


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_commands_run(page, changes):
    with ExitStack() as servers:
        for command in manual.commands(page):
            if any(re.search(pattern, command) for pattern in NOT_RUN):
                continue
            for pattern, replacement in changes.items():
                command = re.sub(pattern, replacement, command)
            if command.endswith("--port 0"):
                server = subprocess.Popen(
                    ["bash", "-c", f"exec env {command}"], stdout=subprocess.PIPE, text=True
                )
                servers.enter_context(server)
                servers.callback(server.terminate)
                url = re.search(r"http://127.0.0.1:\d+", server.stdout.readline())
                assert url, command
                changes[r"http://127.0.0.1:8000(?!/)"] = url[0]
            else:
                done = subprocess.run(["bash", "-c", command], capture_output=True, text=True)
                assert done.returncode == 0, (command, done.stdout, done.stderr)
