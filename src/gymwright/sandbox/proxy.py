"""The only way out of a browser, or of a sandbox with an allow-list: an HTTP proxy that runs outside it."""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from urllib.parse import urlsplit

from gymwright.sandbox.network import Network

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 64
MAX_LOGGED = 100
PATIENCE = 30.0

_HOP_HEADERS = (b"host:", b"connection:", b"proxy-", b"keep-alive:")


class _Refused(Exception):
    pass


class Proxy:
    def __init__(self, network: Network, sites: Mapping[str, int] | None = None) -> None:
        """`sites` gives names to ports on this machine's loopback, which can then be reached by name only."""
        self.refused: list[str] = []
        """Each `host:port` that the rule turned away, once."""
        self._network, self._sites = network, sites or {}
        self._connections: set[asyncio.Task[None]] = set()

    @property
    def notes(self) -> list[str]:
        return [f"the network rule refused {target}" for target in self.refused]

    def accept(self, connection: socket.socket) -> None:
        if len(self._connections) >= MAX_CONNECTIONS:
            connection.close()
            return
        task = asyncio.create_task(self._serve(connection))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)

    async def close(self) -> None:
        for task in self._connections:
            task.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    async def _serve(self, connection: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=connection)
        with closing(writer):
            try:
                async with asyncio.timeout(PATIENCE):
                    host, port, request = _read_request(await reader.readuntil(b"\r\n\r\n"))
                    far_reader, far_writer = await self._connect(host, port)
            except _Refused:
                writer.write(_reply("403 Forbidden", "That host is not on this sandbox's allow-list."))
            except (ValueError, EOFError, asyncio.LimitOverrunError):
                writer.write(_reply("400 Bad Request", "Expected CONNECT, or a request for an http:// URL."))
            except OSError:
                writer.write(_reply("502 Bad Gateway", "The host did not answer."))
            else:
                with closing(far_writer):
                    if request is None:
                        writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
                    else:
                        far_writer.write(request)
                    await asyncio.gather(_pump(reader, far_writer), _pump(far_reader, writer))

    async def _connect(self, host: str, port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        if host in self._sites:
            return await asyncio.open_connection("127.0.0.1", self._sites[host])
        addresses, is_open = [], self._network.mode == "open"
        if is_open or self._network.allows(host):  # before any look-up, since a name can carry data out
            found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
            addresses = [str(entry[4][0]) for entry in found if self._may_be(host, str(entry[4][0]))]
        if not addresses:
            self._log(f"{host[:255]}:{port}")
            raise _Refused
        for address in addresses[:-1]:
            with suppress(OSError):
                return await asyncio.open_connection(address, port)
        return await asyncio.open_connection(addresses[-1], port)

    def _may_be(self, host: str, address: str) -> bool:
        """Whoever owns an allowed name could point it at this machine, or at its cloud's metadata."""
        parsed = ipaddress.ip_address(address)
        parsed = getattr(parsed, "ipv4_mapped", None) or parsed
        local = parsed.is_loopback or parsed.is_link_local or parsed.is_unspecified
        listed_by_name = host == "localhost" and self._network.allows(host)
        return not local or listed_by_name or self._network.allows(address)

    def _log(self, target: str) -> None:
        if target not in self.refused and len(self.refused) < MAX_LOGGED:
            self.refused.append(target)
            logger.info("the sandbox's network rule refused %r", target)


def serve(listener: socket.socket, accept: Callable[[socket.socket], None]) -> int:
    """Hand each connection to `accept`, until `stop_serving`. Gives the port."""

    def take() -> None:
        with suppress(OSError):
            accept(listener.accept()[0])

    listener.setblocking(False)
    asyncio.get_running_loop().add_reader(listener.fileno(), take)
    return int(listener.getsockname()[1])


def stop_serving(listener: socket.socket) -> None:
    asyncio.get_running_loop().remove_reader(listener.fileno())
    listener.close()


def _read_request(head: bytes) -> tuple[str, int, bytes | None]:
    """Where to connect, and what to send there first. Nothing, for a tunnel."""
    first, *headers = head.removesuffix(b"\r\n\r\n").split(b"\r\n")
    method, target, version = first.decode("ascii").split(" ")
    url = urlsplit(f"//{target}" if method == "CONNECT" else target)
    if not url.hostname or (method != "CONNECT" and url.scheme != "http"):
        raise ValueError(target)
    if method == "CONNECT":
        return url.hostname, url.port or 443, None
    path = (url.path or "/") + (f"?{url.query}" if url.query else "")
    # One request to a connection: the next might be meant for another host.
    opening = f"{method} {path} {version}\r\nHost: {url.netloc.rpartition('@')[2]}\r\nConnection: close"
    kept = [header for header in headers if not header.lower().startswith(_HOP_HEADERS)]
    return url.hostname, url.port or 80, b"\r\n".join([opening.encode(), *kept, b"", b""])


def _reply(status: str, text: str) -> bytes:
    return (
        f"HTTP/1.1 {status}\r\nContent-Length: {len(text) + 1}\r\nConnection: close\r\n\r\n{text}\n".encode()
    )


async def _pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()
        writer.write_eof()
    except (OSError, RuntimeError):  # uvloop raises the latter for a closed connection
        writer.close()
