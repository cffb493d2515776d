"""A sandbox that was started ahead is as good as a new one, and does not wait for ever."""

import os
import signal
from dataclasses import replace

import pytest

from gymwright.sandbox import SandboxSpec, start_sandbox
from tests.support.processes import command_of, descendants
from tests.support.tasks import eventually

MARK = "/mark-of-these-tests"


def bubblewraps():
    return [each for each in descendants(os.getpid()) if MARK in command_of(each)]


@pytest.fixture
async def spec(sandboxed, tmp_path, monkeypatch):
    """A spec of which one spare is waiting."""
    monkeypatch.setattr("gymwright.sandbox.bubblewrap.spares.has_idle_core", lambda: True)
    (tmp_path / "shown").mkdir()
    spec = SandboxSpec(mounts={MARK: str(tmp_path / "shown")}, env={"WHO": "first"})
    for _ in range(2):
        async with await start_sandbox(spec) as sandbox:
            await sandbox.run("touch used")
            sandbox.expect_another()
    eventually(
        lambda: any(
            command_of(inner).startswith("bash") for each in bubblewraps() for inner in descendants(each)
        )
    )
    return spec


async def test_a_spare_is_used_and_has_nothing_of_an_earlier_sandbox(spec):
    spare = min(bubblewraps())
    async with await start_sandbox(replace(spec, env={"WHO": "second"})) as sandbox:
        assert (await sandbox.run("ls; echo $WHO")).text == "second\n"
        assert bubblewraps() == [spare]
    assert not bubblewraps()


async def test_a_spare_that_has_died_is_replaced(spec):
    os.kill(min(bubblewraps()), signal.SIGKILL)
    eventually(lambda: not bubblewraps())
    async with await start_sandbox(spec) as sandbox:
        assert (await sandbox.run("true")).ok


async def test_a_spare_that_is_not_claimed_is_freed(spec):
    eventually(lambda: not bubblewraps())
    async with await start_sandbox(spec) as sandbox:
        assert (await sandbox.run("true")).ok
