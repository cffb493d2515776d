import asyncio
import os
import sys
import time
from subprocess import PIPE

import pytest

from gymwright.sandbox.admission import GraderRun
from gymwright.sandbox.bubblewrap.supervisor.cgroups import Cgroups
from gymwright.sandbox.bubblewrap.supervisor.sharing import Sharing
from gymwright.sandbox.spec import MIB
from gymwright.utils import machine

GIB = 1024 * MIB


@pytest.fixture(autouse=True)
def own_slots(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(machine, "cores", lambda: 1)


async def is_waiting(task):
    await asyncio.sleep(0.3)
    return not task.done()


async def run_a_grader(size=0):
    async with (run := GraderRun()).admitted():
        await run.wait_for_memory(size)


@pytest.mark.parametrize("quiet", [False, True])
async def test_a_grader_keeps_its_core_until_it_sleeps_unless_it_is_quiet(quiet):
    admitted, done = asyncio.Event(), asyncio.Event()

    async def hold():
        async with run.admitted():
            admitted.set()
            await done.wait()

    run = GraderRun(quiet=quiet)
    first = asyncio.create_task(hold())
    await admitted.wait()
    run.note_speed(1, 5)
    second = asyncio.create_task(run_a_grader())
    assert await is_waiting(second)
    run.note_speed(None, 5)
    assert run.has_core == quiet
    done.set()
    await asyncio.gather(first, second)


async def test_another_process_that_has_every_core_does_not_stop_grading(tmp_path, monkeypatch):
    monkeypatch.setattr("gymwright.sandbox.admission.CORE_PATIENCE", 1)
    hold = "from gymwright.sandbox.slots import slots; print(slots('cores').take(1), flush=True); input()"
    options = {"stdin": PIPE, "stdout": PIPE, "env": os.environ | {"TMPDIR": str(tmp_path)}}
    other = await asyncio.create_subprocess_exec(sys.executable, "-c", hold, **options)
    assert await other.stdout.readline() == b"0\n"
    began = time.monotonic()
    await run_a_grader()
    assert time.monotonic() - began >= 1
    await other.communicate(b"\n")


async def test_work_that_does_not_fit_in_memory_is_graded_one_at_a_time(monkeypatch):
    monkeypatch.setattr(machine, "memory", lambda: machine.Memory(3 * GIB, 20 * GIB))
    async with (run := GraderRun()).admitted():
        await run.wait_for_memory(2 * GIB)
        run.note_speed(None, 5)
        await run_a_grader(GIB // 2)
        large = asyncio.create_task(run_a_grader(2 * GIB))
        assert await is_waiting(large)
    await large


@pytest.mark.parametrize(("available", "evicted"), [(2 * GIB, []), (GIB // 2, ["young"])])
def test_the_youngest_large_sandbox_goes_before_the_machine_is_exhausted(monkeypatch, available, evicted):
    monkeypatch.setattr(machine, "memory", lambda: machine.Memory(available, 20 * GIB))
    sizes = {"old": 4 * GIB, "young": 2 * GIB, "grader": 4 * GIB, "small": 100 * MIB}
    monkeypatch.setattr(Cgroups, "if_delegated", lambda: None)  # it would move the tests' own process
    sharing = Sharing()
    shares = {name: sharing.add(is_grader=name == "grader") for name in sizes}
    for name, share in shares.items():
        share.held_bytes = sizes[name]
    assert [name for name, share in shares.items() if sharing.must_evict(share, 100 * GIB)] == evicted


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": 1000, "memory.current": 900, "memory.stat": "active_file 50\ninactive_file 150"},
        {
            "memory.limit_in_bytes": 1000,
            "memory.usage_in_bytes": 900,
            "memory.stat": "total_active_file 50\ntotal_inactive_file 150",
        },
    ],
    ids=["version 2", "version 1"],
)
def test_a_containers_memory_limit_counts(tmp_path, monkeypatch, files):
    for name, content in files.items():
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(machine, "_cgroup_folders", lambda _: [tmp_path])
    monkeypatch.setattr(machine, "_cgroups", machine._cgroups.__wrapped__)
    assert machine.memory() == (300, 1000)
