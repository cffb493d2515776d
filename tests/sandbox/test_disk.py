"""A layer that does not fit in memory is on disk, within bounds, and is removed however its sandbox ends."""

import os
import signal
import subprocess
import sys

import pytest

from gymwright.sandbox import (
    Image,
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


async def test_a_layer_that_fits_stays_in_memory():
    async with await start_sandbox(SandboxSpec(limits=SandboxLimits(disk_mb=40))) as sandbox:
        assert (await sandbox.run("fallocate -l 1M file")).ok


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
        assert not (await sandbox.run("echo 42 > answer; fallocate -l 1M file")).ok
        with pytest.raises(SandboxWrecked, match="disk limit"):
            await sandbox.run(f"{hog}; sleep 100")
        assert (await sandbox.snapshot()).read("/app/answer") == b"42\n"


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


ON_A_SMALL_DISK = """
import asyncio, os, pathlib
from gymwright.sandbox import SandboxError, SandboxLimits, SandboxSpec, start_sandbox

async def main(cache):
    (left := cache / "gymwright/sandboxes/from-before-a-crash").mkdir(parents=True)
    os.utime(left, (0, 0))
    spec = SandboxSpec(limits=SandboxLimits(disk_mb=64))
    async with await start_sandbox(spec) as sandbox:
        print("swept" if not left.exists() else "left")
        (cache / "filler").write_bytes(bytes(200 * 2**20))
        try:
            await sandbox.run("sleep 30")
        except SandboxError as error:
            print(error)
    async with await start_sandbox(spec) as sandbox:
        print((await sandbox.run("head -c 60M /dev/zero > large")).text)

asyncio.run(main(pathlib.Path(os.environ["XDG_CACHE_HOME"])))
"""


def test_a_disk_that_fills_is_named_and_then_not_used(tmp_path):
    script = 'mount -t tmpfs -o size=1200m none "$0" && XDG_CACHE_HOME="$0" TMPDIR="$0" exec "$@"'
    words = [*APART, "sh", "-c", script, tmp_path, sys.executable, "-c", ON_A_SMALL_DISK]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    swept, full, capped = done.stdout.strip().splitlines()
    assert swept == "swept" and f"the disk that holds {tmp_path}/gymwright is almost full" in full, done
    assert "No space left" in capped
