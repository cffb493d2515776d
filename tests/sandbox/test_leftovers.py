"""Nothing outlives a sandbox, or the process that made it."""

import os
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

from gymwright import Environment, SandboxTools, load
from gymwright.sandbox import Image, SandboxSpec, start_sandbox
from tests.support import engine
from tests.support.tasks import eventually, processes_marked

PARENT = f"""
import asyncio, os
from gymwright.sandbox import Image, SandboxSpec, start_sandbox

async def main():
    sandbox = await start_sandbox(SandboxSpec(Image("{engine.IMAGE}")))
    await sandbox.run(f"touch made; setsid bash -c 'exec -a {{os.environ['MARK']}} sleep 600' >&- 2>&- &")
    snapshot = await sandbox.snapshot()
    print("ready", flush=True)
    await sandbox.run("sleep 600")

asyncio.run(main())
"""


def descendants(pid):
    children = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):  # a thread may end meanwhile
            children += listing.read_text().split()
    return [found for child in children for found in (child, *descendants(child))]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_a_parent_killed_with_sigkill_leaves_nothing(backend, tmp_path):
    mark, mounts = uuid.uuid4().hex, Path("/proc/self/mounts").read_text()
    variables = os.environ | {"MARK": mark, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE, env=variables) as parent:
        try:
            assert parent.stdout.readline() == b"ready\n"
            eventually(lambda: processes_marked(mark))
            family = descendants(parent.pid)
        finally:
            parent.kill()
    assert family
    eventually(lambda: not processes_marked(mark) and not any(map(is_running, family)))
    assert not engine.run(engine.NAME, "ps", "--all", "--quiet")
    assert not any(file.stat().st_size or file.is_dir() for file in tmp_path.iterdir())  # locks are empty
    assert Path("/proc/self/mounts").read_text() == mounts


async def test_a_sandbox_that_is_closed_before_the_one_beside_it_is_removed(backend):
    spec = SandboxSpec(Image(engine.IMAGE))
    first = await backend.start(spec)
    async with await backend.start(spec, beside=first):
        await first.close()
    assert not engine.run(engine.NAME, "ps", "--all", "--quiet")


async def test_many_sandboxes_leave_no_descriptor_open(sandboxed):
    async def cycle():
        async with await start_sandbox() as sandbox:
            await sandbox.run("touch file; sleep 60 &")
            async with await sandbox.hand_over() as grader:
                assert (await grader.run("cat file")).ok
        supervisor = next(
            pid for pid in processes_marked("bubblewrap.supervisor") if str(pid) in descendants(os.getpid())
        )
        eventually(lambda: not descendants(supervisor))  # an earlier test may have left a spare
        return [len(list(Path(f"/proc/{pid}/fd").iterdir())) for pid in (os.getpid(), supervisor)]

    first = await cycle()
    for _ in range(30):
        last = await cycle()
    assert all(now <= before + 2 for now, before in zip(last, first, strict=True))


async def test_an_environments_sandbox_ends_with_its_episode(sandboxed):
    class Shell(Environment):
        toolsets = [SandboxTools]

        @classmethod
        def list_tasks(cls, split):
            return [{}]

        def get_prompt(self):
            return "Go."

        async def setup(self):
            self.sandbox = await start_sandbox()

    mark = uuid.uuid4().hex
    async with load(Shell) as gym, gym.open("train", 0) as episode:
        await episode.call("bash", {"command": f"(exec -a {mark} sleep 60) &"})
        eventually(lambda: processes_marked(mark))
    assert not processes_marked(mark)
