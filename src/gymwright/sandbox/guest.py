"""Runs a command-line agent in a sandbox's background, so that the sandbox takes other commands meanwhile."""

import asyncio
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field

from gymwright.core.errors import EnvironmentFailure
from gymwright.sandbox.command import exports
from gymwright.sandbox.errors import BadSnapshot, SandboxWrecked
from gymwright.sandbox.packing import Packer
from gymwright.sandbox.protocol import Sandbox
from gymwright.sandbox.snapshot import OWN_FOLDER
from gymwright.sandbox.streams import open_process

HOME = f"{OWN_FOLDER}/guest"
"""A folder that the guest may write. No snapshot has it, so no grader sees an agent's settings or logs."""

_NO_LIMIT = 7 * 86_400
_OUTPUT_BYTES = 2000
# With job control the guest has a process group of its own, so servers that it leaves outlive this shell.
_SUPERVISOR = f"""set -m
bash {HOME}/run.sh < /dev/null &> {HOME}/output &
echo $!; wait $!; echo ended; tail -c {_OUTPUT_BYTES} {HOME}/output"""


@dataclass(frozen=True)
class Guest:
    """A program to run beside a task, and what it needs."""

    command: str
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)
    """Texts to write first, by their names in `HOME`."""


async def run_guest(sandbox: Sandbox, guest: Guest) -> str:
    """Run a guest in the work directory until it exits, and return the end of what it printed.

    Cancelling the call kills its process group, and leaves the sandbox running. Its waits for a processor are
    left out of the stopwatches that are watching. Raises `EnvironmentFailure` if the image has no bash.
    """
    if sandbox.image.shell != "bash":
        raise EnvironmentFailure("a command-line agent needs bash, which this task's image lacks")
    with Packer() as packer:
        packer.folder(OWN_FOLDER)
        packer.remove(HOME)
        packer.folder(HOME, 0o777)
        files = {**guest.files, "run.sh": exports(guest.env) + guest.command}
        packer.files({f"{HOME}/{name}": text.encode(errors="replace") for name, text in files.items()}, 0o666)
    try:
        await sandbox.put(packer.snapshot)
        reader, writer = await open_process(sandbox, _SUPERVISOR)
    except (SandboxWrecked, BadSnapshot, ConnectionError) as error:  # it may have done so in an earlier step
        return str(error)
    group, has_ended = b"", False
    with closing(writer), suppress(ConnectionError, ValueError):
        try:
            group = await reader.readline()
            has_ended = await _next_line(sandbox, reader) == b"ended\n"
            return (await reader.read(_OUTPUT_BYTES)).decode(errors="replace")
        finally:
            if not has_ended and group.strip().isdigit():
                await asyncio.shield(_kill(sandbox, int(group)))
    return ""


async def _next_line(sandbox: Sandbox, reader: asyncio.StreamReader) -> bytes:
    line = asyncio.create_task(reader.readline())
    try:
        await sandbox.clock(_NO_LIMIT).wait(line)
        return await line
    finally:
        line.cancel()


async def _kill(sandbox: Sandbox, group: int) -> None:
    with suppress(SandboxWrecked, EnvironmentFailure):  # grading will find the sandbox as it is
        await sandbox.run(f"kill -KILL -- -{group}")
