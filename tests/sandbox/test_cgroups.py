"""Where a cgroup is delegated, the kernel bounds each sandbox."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest

from gymwright.sandbox import SandboxError, SandboxLimits, SandboxSpec, get_backend
from gymwright.sandbox.errors import SandboxWrecked
from gymwright.testing import check_backend

pytestmark = pytest.mark.cgroups

SMALL = SandboxLimits(memory_mb=64, disk_mb=128)
HOARD = """import os
file = os.memfd_create('hoard')
for _ in range({megabytes}): os.write(file, bytes(2**20))
os.dup2(file, 1)
os.execvp('cat', ['cat', '/dev/zero'])"""
SPIN = """import time
began, used = time.monotonic(), time.process_time()
while time.monotonic() < began + 2: pass
print((time.process_time() - used) / 2)"""


def start(limits=SMALL):
    return get_backend("bubblewrap").start(SandboxSpec(limits=limits))


def cgroups():
    return list(Path("/sys/fs/cgroup/delegated/sandboxes").glob("*/"))


async def test_memory_that_no_process_maps_is_bounded_and_is_the_agents_fault():
    async with await start() as sandbox:
        assert not (await sandbox.run(f'python3 -c "{HOARD.format(megabytes=400)}"')).ok
        assert await sandbox.ran_out_of_memory()
    async with await start() as sandbox:
        with pytest.raises(SandboxWrecked):  # the shell is larger than cat, so the kernel kills that
            await sandbox.run(f'python3 -c "{HOARD.format(megabytes=0)}"')
    assert not cgroups()


async def test_files_and_processes_each_have_their_own_limit():
    async with await start() as sandbox:
        assert (await sandbox.run("head -c 120M /dev/zero > big && python3 -c 'b\"x\" * 40 * 2**20'")).ok
        assert not await sandbox.ran_out_of_memory()
        hold = "rm big; python3 -c 'import time; x = b\"x\" * 100 * 2**20; time.sleep(30)'"
        assert not (await sandbox.run(hold)).ok and await sandbox.ran_out_of_memory()
        seen = await sandbox.run("cat /proc/self/cgroup /sys/fs/cgroup/memory.max")
        assert seen.text.split() == ["0::/", str(64 * 2**20)]


async def test_a_kill_from_outside_is_still_not_the_agents_fault():
    async with await start() as sandbox:
        running = asyncio.create_task(sandbox.run("sleep 30"))
        await asyncio.sleep(1)
        [cgroup] = cgroups()
        (cgroup / "cgroup.kill").write_text("1")
        with pytest.raises(SandboxError, match="from outside"):
            await running


async def test_cpus_are_enforced_and_many_processes_get_no_larger_share():
    async def share(sandbox):
        return float((await sandbox.run(f"python3 -c '{SPIN}'")).text)

    async with await start(SandboxLimits(cpus=0.2)) as limited:
        assert await share(limited) < 0.3
    async with await start() as greedy, await start() as modest:
        await greedy.run("for n in $(seq 16); do (while :; do :; done) > /dev/null 2>&1 & done")
        assert await share(modest) > 0.25


async def test_the_back_end_conforms():
    await check_backend(get_backend("bubblewrap"))


def test_a_killed_supervisors_cgroups_are_removed_by_the_next():
    ended = subprocess.Popen(["true"])
    ended.wait()
    (left := Path(f"/sys/fs/cgroup/delegated/sandboxes/{ended.pid}-0")).mkdir(parents=True)
    assert "a cgroup for each sandbox" in diagnosis() and not left.exists()


def test_a_cgroup_that_is_only_writable_is_left_alone():
    (plain := Path("/sys/fs/cgroup/plain")).mkdir()
    assert "not enforced" in diagnosis(f"echo $$ > {plain}/cgroup.procs") and not list(plain.glob("*/"))


def diagnosis(first="true"):
    code = "from gymwright.sandbox import get_backend; print(get_backend('bubblewrap').diagnostics())"
    return subprocess.check_output(
        ["sh", "-c", f'{first}; exec "$@"', "-", sys.executable, "-c", code], text=True
    )
