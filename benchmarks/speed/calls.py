"""The server's CPU time for one tool call, from a client that does nothing but send and read bytes."""

import asyncio
import json
import uuid
from statistics import median
from urllib.parse import urlsplit

from benchmarks.speed.sides import OURS, PEER, Row, Served, serving

CONNECTIONS = 64


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self.writer, self._session = reader, writer, str(uuid.uuid4())

    async def post(self, path: str, body: object) -> bytes:
        data = json.dumps(body).encode()
        self.writer.write(
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            f"Accept: text/event-stream\r\nX-Session-ID: {self._session}\r\n"
            f"Content-Length: {len(data)}\r\n\r\n".encode()
            + data
        )
        headers = (await self._reader.readuntil(b"\r\n\r\n")).lower()
        assert headers.startswith(b"http/1.1 200"), headers
        if b"content-length:" in headers:
            return await self._reader.readexactly(int(headers.partition(b"content-length:")[2].split()[0]))
        return await self._reader.readuntil(b"\r\n0\r\n\r\n")


async def microseconds(server: Served, calls_each: int) -> float:
    async def call(connection: Connection, times: int) -> None:
        for _ in range(times):
            reply = await connection.post("/echo/call", {"name": "say", "input": {"text": "hello"}})
            assert reply == b"event: end" or (b"event: end" in reply and b'"hello"' in reply), reply

    address = urlsplit(server.url)
    connections = [
        Connection(*await asyncio.open_connection(address.hostname, address.port)) for _ in range(CONNECTIONS)
    ]
    for connection in connections:
        await connection.post("/create", {"env_name": "echo", "split": "train", "index": 0})
        await call(connection, 2)
    before = server.cpu_seconds
    await asyncio.gather(*(call(connection, calls_each) for connection in connections))
    spent = server.cpu_seconds - before
    for connection in connections:
        await connection.post("/delete", {})
        connection.writer.close()
    return spent / (CONNECTIONS * calls_each) * 1e6


def measure(rounds: int) -> list[Row]:
    with serving(OURS, "Echo") as ours, serving(PEER, "Echo") as theirs, serving(PEER, "") as bare:
        turns = [(ours, 150), (theirs, 30), (bare, 300)]
        figures = [[asyncio.run(microseconds(*turn)) for turn in turns] for _ in range(rounds)]
    our_time, their_time, floor = map(median, zip(*figures, strict=True))
    work = f"Server CPU for a tool call, {CONNECTIONS} connections"
    return [Row(work, "µs", our_time, their_time, 6, note=f"A bare ASGI reply takes {floor:.0f} µs.")]
