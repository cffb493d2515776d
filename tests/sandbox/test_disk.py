"""A layer that does not fit in memory is on disk, within bounds, and is removed however its sandbox ends."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gymwright.sandbox import (
    Image,
    SandboxError,
    SandboxLimits,
    SandboxSpec,
    SandboxWrecked,
    Selection,
    get_backend,
    start_sandbox,
)
from gymwright.sandbox.bubblewrap.connection import Supervisor
from gymwright.testing import SANDBOX_CHECKS, check_backend
from gymwright.utils.cache import cache_folder
from tests.support.tasks import APART, eventually, outcome_of, paying_for, write_task

SMALL = SandboxSpec(limits=SandboxLimits(disk_mb=64))


@pytest.fixture(autouse=True)
def little_memory(sandboxed, monkeypatch):
    """A layer in memory can then hold 47 MB."""
    monkeypatch.setenv("GYMWRIGHT_SANDBOX_MEMORY_MB", "200")


def layers():
    return set(cache_folder("sandboxes").glob("*"))


@pytest.mark.parametrize("check", SANDBOX_CHECKS, ids=lambda check: check.__name__)
async def test_it_conforms(check, monkeypatch):
    monkeypatch.setenv("GYMWRIGHT_SANDBOX_MEMORY_MB", "2000")
    await check_backend(get_backend("bubblewrap"), Image(), [check])


async def test_work_that_is_larger_than_the_memory_earns_its_reward(tmp_path):
    write, is_whole = "head -c 250M /dev/zero > large", '[ "$(stat -c %s large)" = 262144000 ]'
    task = write_task(tmp_path, "environment.storage_mb = 300", test=paying_for(is_whole), solve=write)
    assert (await outcome_of(task, write)).reward == 1


async def test_work_a_little_over_the_limit_is_handed_over_whole(tmp_path):
    """No write failed, so the agent could not know."""
    task = write_task(tmp_path, "environment.storage_mb = 64", test=paying_for("test -s z"), solve="echo > z")
    assert (await outcome_of(task, "head -c 60M /dev/zero | tee a > z")).reward == 1


async def test_a_grader_has_room_beside_work_that_fitted_in_memory(tmp_path):
    write = "head -c 35M /dev/zero > large"
    task = write_task(tmp_path, "environment.storage_mb = 45", test=paying_for("cp large copy"), solve=write)
    assert (await outcome_of(task, write)).reward == 1


async def test_a_layer_that_fits_stays_in_memory():
    before = layers()
    async with await start_sandbox(SandboxSpec(limits=SandboxLimits(disk_mb=40))):
        assert layers() <= before


async def test_space_can_be_allocated_but_not_far_beyond_the_limit():
    async with await start_sandbox(SMALL) as sandbox:
        assert (await sandbox.run("fallocate -l 1M file && fallocate --punch-hole -l 5G file")).ok
        assert "No space left" in (await sandbox.run("fallocate -l 4G file")).text


async def test_a_shared_caches_group_does_not_reach_the_sandbox(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache_folder("sandboxes").mkdir()
    cache_folder("sandboxes").chmod(0o2775)
    async with await start_sandbox(SMALL) as sandbox:
        assert (await sandbox.run("mkdir /new; stat -c %a:%g / /new")).text.split() == ["755:0"] * 2


async def test_once_memory_is_short_a_layer_that_would_fit_is_on_disk():
    spec = SandboxSpec(limits=SandboxLimits(disk_mb=45))
    sandboxes = []
    try:
        for _ in range(6):
            sandboxes.append(await start_sandbox(spec))
            assert (await sandboxes[-1].run("head -c 44M /dev/zero > large; sleep 0.3")).ok
        assert all([(await sandbox.run("test -s large")).ok for sandbox in sandboxes])
    finally:
        for sandbox in sandboxes:
            await sandbox.close()


@pytest.mark.parametrize(
    "hog",
    [
        "for n in {1..15}; do head -c 10M /dev/zero > part$n; done",
        "exec 3> gone; rm gone; head -c 150M /dev/zero >&3",
        "mkdir many; cd many; seq 34000 | xargs touch",
    ],
    ids=["bytes", "a removed file", "empty files"],
)
async def test_twice_the_limit_stops_the_sandbox_and_keeps_what_fits(hog):
    async with await start_sandbox(SMALL) as sandbox:
        await sandbox.run("echo 42 > answer")
        with pytest.raises(SandboxWrecked, match="disk limit"):
            await sandbox.run(f"{hog}; sleep 100")
        assert (await sandbox.snapshot()).read("/app/answer") == b"42\n"


async def test_removed_files_in_memory_do_not_count(monkeypatch):
    monkeypatch.setenv("GYMWRIGHT_SANDBOX_MEMORY_MB", "260")
    hold = "import os, time; os.posix_fallocate(os.memfd_create(''), 0, 130 << 20); time.sleep(100)"
    async with await start_sandbox(SMALL) as sandbox:
        await sandbox.run(f'python3 -c "{hold}" > /dev/null & sleep 0.5')
        assert (
            await sandbox.run(
                "for _ in 1 2 3 4; do head -c 50M /dev/zero > a; sleep 0.1; > a; sleep 0.1; done"
            )
        ).ok


async def test_a_neighbours_writing_does_not_count():
    async with await start_sandbox(SMALL) as small, await start_sandbox() as large:
        assert (await large.run("head -c 200M /dev/zero > large; sleep 0.3")).ok
        assert (await small.run("head -c 60M /dev/zero > mine; sleep 0.3")).ok


async def test_folders_that_are_made_again_hide_what_the_image_had(tmp_path):
    """A disk gives a new folder the inode of the one that was just removed."""
    (tmp_path / "files/old/deep").mkdir(parents=True)
    (tmp_path / "files/old/deep/file").touch()
    image = Image(files=tmp_path / "files", workdir="/var/work")
    async with await start_sandbox(SandboxSpec(image, SMALL.limits)) as sandbox:
        done = await sandbox.run("rm -r old; rm /etc/group; cd /; rm -r var; mkdir -p var/work")
        assert done.ok and not (await sandbox.snapshot(Selection(["/"]))).notes
        async with await sandbox.hand_over(Selection(["/"])) as grader:
            assert (await grader.run("find /var /etc/group 2> /dev/null")).text.split() == [
                "/var",
                "/var/work",
            ]


async def test_it_is_removed_when_it_is_closed_or_its_supervisor_is_killed():
    before = layers()
    async with await start_sandbox(SMALL) as sandbox:
        assert layers() - before
    assert layers() <= before
    async with await start_sandbox(SMALL) as sandbox:
        await sandbox.run("mkdir -m 0 closed; while :; do touch $RANDOM; done > /dev/null &")
        os.kill(Supervisor.get()._process.pid, signal.SIGKILL)
        eventually(lambda: layers() <= before)


async def on_a_small_disk(cache):
    """Runs in a process of its own, with 1,300 MiB for its cache."""
    (left := cache / "gymwright/sandboxes/from-before-a-crash").mkdir(parents=True)
    os.utime(left, (0, 0))
    spec, filler = SandboxSpec(limits=SandboxLimits(disk_mb=100)), cache / "filler"
    async with await start_sandbox(spec) as honest:
        assert not left.exists()
        async with await start_sandbox(spec) as runaway, await start_sandbox(spec) as large:
            await large.run("head -c 90M /dev/zero > work")
            work = await large.snapshot()
            with pytest.raises(SandboxWrecked):  # at under twice its limit
                await runaway.run("echo 42 > answer; head -c 150M /dev/zero > log; sleep 100")
            assert (await runaway.snapshot()).changes() == ["/app/answer"]
            filler.write_bytes(bytes(150 * 2**20))
            with pytest.raises(SandboxError, match=f"the disk that holds {cache}/gymwright is almost full"):
                await large.run("sleep 100")
        assert (await honest.run("true")).ok
    with pytest.raises(SandboxError, match="almost full"):
        await honest.backend.start_grader(spec, honest.image, [work])
    async with await start_sandbox(spec) as in_memory:
        assert "No space left" in (await in_memory.run("head -c 60M /dev/zero > large")).text


def test_on_a_disk_that_fills_only_the_large_layers_go(tmp_path):
    script = 'mount -t tmpfs -o size=1300m none "$0" && XDG_CACHE_HOME="$0" TMPDIR="$0" exec "$@"'
    main = f"from {__name__} import *; import asyncio; asyncio.run(on_a_small_disk(Path({str(tmp_path)!r})))"
    words = [*APART, "sh", "-c", script, tmp_path, sys.executable, "-c", main]
    done = subprocess.run(words, capture_output=True, text=True, check=False, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
