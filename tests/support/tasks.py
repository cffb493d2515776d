"""Task folders written for a test, and episodes played as a list of commands."""

import os
import time
from pathlib import Path

import pytest

from gymwright import load
from gymwright.tasks.catalog import Catalog
from gymwright.tasks.options import TaskOptions
from tests.support.engine import IMAGE

ON_DEBIAN = f'environment.docker_image = "{IMAGE}"\n'
SOLVE = "echo 42 > /app/answer"
ANSWERED = "grep -qx 42 /app/answer"
APART = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]

WITH_AND_WITHOUT_A_REFERENCE = pytest.mark.parametrize(
    "has_reference", [True, False], ids=["reference", "no reference"]
)


def paying_for(condition):
    return f"if {condition}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt"


def write_files(folder, files):
    """A file given as None is left out. Scripts are not made executable: a zip file loses that too."""
    for name, content in files.items():
        if content is not None:
            (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
            text = f"#!/bin/bash\n{content}\n" if name.endswith(".sh") else content
            path.write_bytes(content if isinstance(content, bytes) else text.encode())
    return Path(folder)


def write_task(folder, settings="", *, test=None, solve=SOLVE, files=()):
    usual = {"task.toml": settings, "instruction.md": "Write 42 to /app/answer."}
    usual |= {"tests/test.sh": test or paying_for(ANSWERED), "solution/solve.sh": solve}
    return write_files(folder, usual | dict(files))


def read_tasks(folder, **options):
    catalog = Catalog(folder, TaskOptions(**options))
    return list(map(catalog.task, catalog.listings))


async def play(target, *commands, **options):
    """Gives the outcome, and what the agent saw. `submit` is the tool; all else goes to bash."""
    seen = []
    async with load(target, **options) as gym, gym.open("train", 0) as episode:
        for command in commands:
            call = ("submit", {}) if command == "submit" else ("bash", {"command": command})
            seen.append((await episode.call(*call)).text)
        return await episode.finish(), seen


async def outcome_of(target, *commands, **options):
    return (await play(target, *commands, **options))[0]


async def reference_of(target, **options):
    async with load(target, **options) as gym, gym.open("train", 0) as episode:
        return await episode.play_reference()


def processes_marked(mark):
    """This machine's processes with the mark in their command line. Make it unique to the test."""
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [int(file.parent.name)] if mark.encode() in file.read_bytes() else []
        except OSError:
            continue
    return found


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found
