"""From a container with no network to the proxy outside it. Every Debian and Ubuntu image has Perl."""

import asyncio
import socket
import struct
from asyncio.subprocess import Process
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from gymwright.sandbox.engine.cli import CommandLine, end
from gymwright.sandbox.errors import SandboxError
from gymwright.sandbox.network import PROXY_PORT

_HEAD = struct.Struct("!II")
_MAX_FRAME = 65536


class Relay:
    def __init__(self, accept: Callable[[socket.socket], None], port: int = PROXY_PORT) -> None:
        self._accept, self._port = accept, port
        self._process: Process | None = None
        self._writers: dict[int, asyncio.StreamWriter] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def is_up(self) -> bool:
        return self._process is not None and self._process.returncode is None

    async def start(self, engine: CommandLine, container: str) -> None:
        await self.close()
        script = Path(__file__).with_suffix(".pl").read_text()
        self._process = await engine.spawn(
            "exec", "--interactive", container, "perl", "-e", script, str(self._port)
        )
        assert self._process.stdout
        with suppress(EOFError, TimeoutError):
            if await asyncio.wait_for(self._process.stdout.readexactly(_HEAD.size), 60) == _HEAD.pack(0, 0):
                self._keep(asyncio.create_task(self._outward(self._process.stdout)))
                return
        raise SandboxError(
            f"an allow-list or an agent's own harness on {engine.program} needs perl in the image"
        )

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if process := self._process:
            self._process = None
            await end(process)

    async def _outward(self, frames: asyncio.StreamReader) -> None:
        with suppress(EOFError):
            while True:
                number, size = _HEAD.unpack(await frames.readexactly(_HEAD.size))
                if size > _MAX_FRAME:  # the container can write here too
                    return
                data = await frames.readexactly(size)
                if data and number not in self._writers:
                    ours, theirs = socket.socketpair()
                    self._accept(theirs)
                    reader, self._writers[number] = await asyncio.open_connection(sock=ours)
                    self._keep(asyncio.create_task(self._inward(number, reader)))
                with suppress(KeyError, OSError, RuntimeError):
                    writer = self._writers[number]
                    if data:
                        writer.write(data)
                    else:
                        writer.write_eof()
                    await writer.drain()

    async def _inward(self, number: int, reader: asyncio.StreamReader) -> None:
        assert self._process and self._process.stdin
        frames = self._process.stdin
        try:
            with closing(self._writers[number]), suppress(OSError, RuntimeError):
                while data := await reader.read(_MAX_FRAME):
                    frames.write(_HEAD.pack(number, len(data)) + data)
                    await frames.drain()
            with suppress(OSError, RuntimeError):
                frames.write(_HEAD.pack(number, 0))
        finally:
            del self._writers[number]

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
