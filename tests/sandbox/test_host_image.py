import subprocess
import sys
from pathlib import Path

import pytest

from gymwright import GymwrightError
from gymwright.sandbox import (
    Image,
    ImageError,
    Network,
    SandboxLimits,
    SandboxSpec,
    get_backend,
    start_sandbox,
)
from tests.support.lab import Lab
from tests.support.tasks import write_files

pytestmark = pytest.mark.usefixtures("sandboxed")


async def test_it_has_this_python_and_no_installed_package():
    async with await start_sandbox() as sandbox:
        assert sandbox.image.digest is None
        assert (
            await sandbox.run("python -c 'import sys, ssl; print(sys.version)'")
        ).text.strip() == sys.version
        search = "find /usr/lib/python* /usr/local /opt -path '*-packages/*' -o -iname '*gymwright*'"
        assert not (await sandbox.run(f"{search} 2> /dev/null")).output
        for hidden in (sys.prefix + "/pyvenv.cfg", Path.home() / "*", "/etc/shadow"):
            assert not (await sandbox.run(f"ls -d {hidden}")).ok
        assert "Read-only" in (await sandbox.run("touch /usr/bin/new")).text


async def test_only_packages_that_are_asked_for_come_in():
    async with await start_sandbox(SandboxSpec(Image(packages=["pytest"]))) as sandbox:
        assert pytest.__version__ in (await sandbox.run("pytest --version")).text
        assert not (await sandbox.run("python -c 'import pydantic'")).ok
    with pytest.raises(GymwrightError, match="no-such-package"):
        await start_sandbox(SandboxSpec(Image(packages=["no-such-package"])))


@pytest.mark.parametrize("wanted", ["pytest<1", "pytest < 1"])
async def test_a_packages_version_must_be_the_one_asked_for(wanted):
    with pytest.raises(GymwrightError, match="the image needs pytest<1, and"):
        await start_sandbox(SandboxSpec(Image(packages=[wanted])))


async def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(write_files(tmp_path, {"file": ""}) / "file"))
    with pytest.raises(ImageError, match=r"file/gymwright writable \(XDG_CACHE_HOME"):
        await get_backend().prepare(Image(), again=True)


def test_a_limit_must_be_a_number():
    with pytest.raises(GymwrightError, match="memory_mb must be a positive number, not '2G'"):
        SandboxLimits(memory_mb="2G")


async def test_a_link_among_a_worlds_files_brings_nothing_of_the_host(tmp_path):
    write_files(tmp_path, {"secret": "key", "world/given": "fine"})
    (tmp_path / "world/link").symlink_to(tmp_path / "secret")
    async with await start_sandbox(SandboxSpec(Image(files=tmp_path / "world"))) as sandbox:
        result = await sandbox.run("cat given link")
    assert result.text.startswith("fine") and "key" not in result.text


async def test_an_open_network_reaches_this_machine(serve):
    fetch = f"python -c 'import urllib.request as r; r.urlopen(\"{serve(Lab)}/health\")'"
    for mode, reached in {"open": True, "none": False}.items():
        async with await start_sandbox(SandboxSpec(network=Network(mode))) as sandbox:
            assert (await sandbox.run(fetch)).ok == reached


def test_signals_that_the_parent_ignores_still_reach_a_command(sandboxed):
    program = """import asyncio
from gymwright.sandbox import start_sandbox

async def main():
    async with await start_sandbox() as sandbox:
        print([(await sandbox.run(f"kill -{name} $$")).exit_code for name in ("HUP", "INT")])

asyncio.run(main())"""
    in_the_background = ["bash", "-c", 'trap "" HUP INT; exec "$@"', "-", sys.executable, "-c", program]
    assert subprocess.check_output(in_the_background, text=True) == "[129, 130]\n"
