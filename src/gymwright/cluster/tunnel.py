"""Carries the connections of an agent in a node's sandbox to its gateway on the driver, in Ray's calls."""

import asyncio
import itertools
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from gymwright.core.errors import EnvironmentFailure
from gymwright.sandbox.protocol import Accept

MAX_CONNECTIONS = 64

Packet = tuple[int, bytes | None]
"""A connection's number and some of its bytes. None opens it, and no bytes close it."""

_PACKET_BYTES = 2**18
_MAX_WAITING = 64


class Tunnel:
    """One end of a tunnel. What `take` returns at either end must go to `deliver` at the other.

    Connections begin at the node's end, with `add`. The driver's end gives each to `accept`.
    """

    def __init__(self, accept: Accept | None = None) -> None:
        self._accept, self._numbers = accept, itertools.count()
        self._outgoing: asyncio.Queue[Packet] = asyncio.Queue(_MAX_WAITING)
        self._closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._writers: dict[int, asyncio.StreamWriter] = {}
        self._readers: set[asyncio.Task[None]] = set()

    def add(self, connection: socket.socket) -> None:
        """Carry a connection to the other end, or close it if there are too many."""

        async def open_and_read(number: int) -> None:
            reader, self._writers[number] = await asyncio.open_connection(sock=connection)
            await self._outgoing.put((number, None))
            await self._read(number, reader)

        if self._closed.done() or len(self._readers) >= MAX_CONNECTIONS:
            connection.close()
        else:
            self._start(open_and_read(next(self._numbers)))

    async def take(self) -> list[Packet]:
        """Wait for packets, and return them. There are none once the tunnel is closed."""
        first = asyncio.ensure_future(self._outgoing.get())
        either: list[asyncio.Future[Any]] = [first, self._closed]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if first.cancel():
            return []
        return [first.result(), *(self._outgoing.get_nowait() for _ in range(self._outgoing.qsize()))]

    async def deliver(self, packets: Sequence[Packet]) -> None:
        """Write the other end's packets to their connections."""
        for number, data in packets:
            if data is None and self._accept:
                ours, theirs = socket.socketpair()
                reader, self._writers[number] = await asyncio.open_connection(sock=ours)
                self._start(self._read(number, reader))
                self._accept(theirs)
            elif (writer := self._writers.get(number)) and data:
                with suppress(OSError, RuntimeError):  # its reader reports the end
                    writer.write(data)
                    await writer.drain()
            elif writer:
                writer.close()

    async def join(
        self,
        take: Callable[[], Awaitable[list[Packet]]],
        deliver: Callable[[list[Packet]], Awaitable[object]],
    ) -> None:
        """Exchange packets with the other end's two methods, until that is closed or lost."""

        async def send() -> None:
            with suppress(EnvironmentFailure):
                while packets := await self.take():
                    await deliver(packets)

        sending = asyncio.create_task(send())
        try:
            with suppress(EnvironmentFailure):  # the episode's next call finds that its actor is lost
                while packets := await take():
                    await self.deliver(packets)
        finally:
            self.close()
            await sending

    def close(self) -> None:
        """Close every connection."""
        if not self._closed.done():
            self._closed.set_result(None)
        for writer in self._writers.values():
            writer.transport.abort()
        for reader in self._readers:
            reader.cancel()

    def _start(self, reading: Awaitable[None]) -> None:
        self._readers.add(task := asyncio.ensure_future(reading))
        task.add_done_callback(self._readers.discard)

    async def _read(self, number: int, reader: asyncio.StreamReader) -> None:
        with suppress(OSError):
            while data := await reader.read(_PACKET_BYTES):
                await self._outgoing.put((number, data))
        self._writers.pop(number).close()
        await self._outgoing.put((number, b""))
