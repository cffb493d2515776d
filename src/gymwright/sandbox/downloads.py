"""What a task's tests download: recorded once while the task is checked, and replayed in every rollout.

While a task is checked, only its own code runs, so the proxy may fetch what it asks for. A rollout gets the
stored answers, so that tests can install their tools although submitted code has no network.
"""

import asyncio
import hashlib
import re
import shutil
import socket
import ssl
import tempfile
from collections.abc import AsyncIterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast
from urllib.parse import urldefrag, urljoin, urlsplit

from gymwright.core.errors import one_line
from gymwright.sandbox.cache import Hold, kept
from gymwright.sandbox.network import Network, address_of
from gymwright.utils.cache import cache_folder

if TYPE_CHECKING:
    import aiohttp
    from aiohttp.abc import AbstractResolver, ResolveResult

MAX_DOWNLOAD_BYTES = 4 * 2**30
MAX_RECORDING_BYTES = 16 * 2**30
MAX_FAILURES = 50
MAX_HEADER_BYTES = 65536
RETRY_PAUSES = (0.5, 2.0)

Headers = Sequence[tuple[str, str]]

_HOP = "connection expect host keep-alive proxy- trailer transfer-encoding upgrade".split()
_NOT_SENT = "accept-encoding content-length if- range".split()
_NOT_STORED = "accept-ranges alt-svc content-length date set-cookie".split()
_PACKAGE_MANAGER = re.compile(
    r"\b(apt-http|apt-curl|pip|uv|poetry|pdm|npm|pnpm|yarn|bun|conda|mamba|micromamba|cargo|rustup|git"
    r"|rubygems|bundler|composer|apache-maven|gradle|libdnf|apk-tools)[/ ]|^R[/ ]",
    re.IGNORECASE,
)
_PACKAGE_FILE = re.compile(
    r"\.(sh|bash|py|whl|deb|rpm|apk|conda|crate|gem|jar|zip|7z|tar|tgz|txz|gz|bz2|xz|zst)$", re.IGNORECASE
)


class PrivateAddress(Exception):
    """A host is this machine or lies in a private network, and the network rule does not list its address."""

    def __init__(self, address: str) -> None:
        super().__init__(f"{address} is not a public address; to use it, put it on the allow-list")


class _TooLarge(Exception):
    pass


@dataclass(frozen=True)
class DownloadRequest:
    """A download: a GET, or git's POST. A HEAD is answered from the GET of the same URL."""

    method: str
    url: str
    headers: Headers
    body: bytes = b""

    def header(self, name: str) -> str:
        """Return the value of the header whose lower-case name is given, or "" if there is none."""
        return next((value for key, value in self.headers if key.lower() == name), "")

    @property
    def key(self) -> str:
        """The parts of the request that must be equal for a stored response to be replayed."""
        # A client that is told 401 asks again with credentials, and must not be told the same.
        authorized = "authorized" if self.header("authorization") else ""
        body = hashlib.sha256(self.body).hexdigest() if self.body else ""
        return " ".join(filter(None, [self.method, self.url, self.header("accept"), authorized, body]))


class DownloadResponse(NamedTuple):
    """A response that the proxy gives itself: a stored one, or the report of a failure."""

    status: int
    headers: Headers
    body: Path | str
    """A stored file, or the text that explains a failure."""


class Downloads:
    """The stored responses to one task's requests. A `Proxy` replays them, and adds more if `recording`."""

    def __init__(self, index: Mapping[str, Any] | None = None, *, recording: bool = False) -> None:
        self.index: dict[str, Any] = dict(index or {})
        """The responses as plain JSON. Each body is in the cache once, whichever tasks use it."""
        self.recording = recording
        self.failures: list[str] = []
        """`URL: why`, for each fetch that failed or gave a status of 400 or more."""
        self._redirected: set[str] = set()
        self._bytes_left = MAX_RECORDING_BYTES

    @property
    def hosts(self) -> list[str]:
        """Every host from which something is stored."""
        return sorted({urlsplit(entry["url"]).hostname for entry in self.index.values()})

    def is_complete(self) -> bool:
        """Return whether every body of the index is still on disk."""
        return all(_body(entry["body"]).is_file() for entry in self.index.values())

    def is_package(self, request: DownloadRequest) -> bool:
        """Return whether the request is for something to install, as opposed to live data."""
        return request.url in self._redirected or bool(
            _PACKAGE_MANAGER.search(request.header("user-agent"))
            or _PACKAGE_FILE.search(urlsplit(request.url).path)
        )

    def find(self, request: DownloadRequest) -> DownloadResponse | None:
        """Return the stored answer, if there is one and its body is on disk."""
        entry = self.index.get(request.key)
        return self._answer(request, entry) if entry and _body(entry["body"]).is_file() else None

    async def record(self, request: DownloadRequest, upstream: "Upstream") -> DownloadResponse:
        """Fetch and store the answer. A failure is retried twice, and then described in the answer.

        Raises `PrivateAddress` if the host may not be connected to.
        """
        import aiohttp  # slow to import

        headers = [*without_headers(request.headers, *_NOT_SENT), ("Accept-Encoding", "identity")]
        for pause in (0, *RETRY_PAUSES):
            await asyncio.sleep(pause)
            try:
                async with await upstream.send(request.method, request.url, headers, request.body) as reply:
                    status, why = reply.status, f"status {reply.status}"
                    if status < 500 and status != 429:
                        return await self._keep(request, reply)
            except PrivateAddress as error:
                self.note_failure(request.url, str(error))
                raise
            except _TooLarge:
                each, total = MAX_DOWNLOAD_BYTES / 2**30, MAX_RECORDING_BYTES / 2**30
                status, why = 502, f"a download may have {each:g} GiB, and all of a task's {total:g} GiB"
                break
            except (aiohttp.ClientError, OSError, ValueError) as error:
                status, why = 502, describe_failure(error)
        self.note_failure(request.url, why)
        return DownloadResponse(status, [], f"The download failed: {why}.")

    def note_failure(self, url: str, why: str) -> None:
        """Add a line to `failures` while recording, unless it is there already or the list is full."""
        line = f"{url[:300]}: {why[:300]}"
        if self.recording and line not in self.failures and len(self.failures) < MAX_FAILURES:
            self.failures.append(line)

    async def _keep(self, request: DownloadRequest, reply: "aiohttp.ClientResponse") -> DownloadResponse:
        """Store a response's body under its digest, and add it to the index. Raises `_TooLarge`."""
        (folder := cache_folder("downloads")).mkdir(parents=True, exist_ok=True)
        digest, size = hashlib.sha256(), 0
        with tempfile.TemporaryDirectory(dir=folder) as scratch, Hold([Path(scratch)]):
            with (partial := Path(scratch, "body")).open("wb") as file:
                async for data in reply.content.iter_any():
                    size += len(data)
                    self._bytes_left -= len(data)
                    if max(size, reply.content_length or 0) > MAX_DOWNLOAD_BYTES or self._bytes_left < 0:
                        raise _TooLarge
                    digest.update(data)
                    file.write(data)
            partial.replace(_body(digest.hexdigest()))
        if reply.status >= 400:
            self.note_failure(request.url, f"status {reply.status}")
        headers = [
            [str(name), value] for name, value in without_headers(list(reply.headers.items()), *_NOT_STORED)
        ]
        entry = {"url": request.url, "status": reply.status, "headers": headers, "body": digest.hexdigest()}
        self.index[request.key] = entry
        return self._answer(request, entry)

    def _answer(self, request: DownloadRequest, entry: Mapping[str, Any]) -> DownloadResponse:
        headers = [(name, value) for name, value in entry["headers"]]
        for name, value in headers:
            # An archive often redirects to a signed URL with no suffix, which has expired by the next day.
            if name.lower() == "location" and self.is_package(request):
                self._redirected.add(urldefrag(urljoin(request.url, value)).url)
        return DownloadResponse(entry["status"], headers, _body(entry["body"]))


def clear_downloads() -> None:
    """Remove every stored body. A recording that used one is then no longer complete."""
    shutil.rmtree(cache_folder("downloads"), ignore_errors=True)


class Upstream:
    """Makes requests for a sandbox, with this machine's proxy settings and trust store."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._sessions: dict[bool, aiohttp.ClientSession] = {}
        self._closed = False

    async def send(
        self, method: str, url: str, headers: Headers, body: bytes | AsyncIterable[bytes]
    ) -> "aiohttp.ClientResponse":
        """Send one request, and follow no redirect. Raises `PrivateAddress`, or aiohttp's errors."""
        from urllib.request import getproxies, proxy_bypass

        from yarl import URL

        target = URL(url, encoded=True)
        host = target.raw_host or ""
        # Neither an address nor a name that goes to another proxy passes through our resolver.
        address = address_of("127.0.0.1" if host.rpartition(".")[2] == "localhost" else host)
        if address and not self._network.may_connect(host, address, public_only=True):
            raise PrivateAddress(host)
        proxy = None if proxy_bypass(f"{host}:{target.port}") else getproxies().get(target.scheme)
        return await self._session(direct=not proxy).request(
            method,
            target,
            headers=without_headers(headers),
            data=body or None,
            allow_redirects=False,
            proxy=f"http://{proxy}" if proxy and "://" not in proxy else proxy,
        )

    async def close(self) -> None:
        """Close all connections. A later `send` raises `ConnectionError`."""
        self._closed = True
        while self._sessions:
            await self._sessions.popitem()[1].close()

    @cached_property
    def _trust(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    def _session(self, *, direct: bool) -> "aiohttp.ClientSession":
        import aiohttp

        if self._closed:  # a request may outlive its connection by a moment
            raise ConnectionError("the proxy was closed")
        if direct not in self._sessions:
            resolver = cast("AbstractResolver", _PublicResolver(self._network)) if direct else None
            self._sessions[direct] = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, ssl=self._trust, resolver=resolver),
                timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=120),
                cookie_jar=aiohttp.DummyCookieJar(),
                skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
                auto_decompress=False,
                max_field_size=MAX_HEADER_BYTES,
            )
        return self._sessions[direct]


class _PublicResolver:
    """Gives aiohttp only the addresses that it may connect to, so that no second look-up can differ."""

    def __init__(self, network: Network) -> None:
        self._network = network

    async def resolve(self, host: str, port: int, family: socket.AddressFamily) -> list["ResolveResult"]:
        """Return a host's permitted addresses. Raises `PrivateAddress` if it has only others."""
        from aiohttp import ThreadedResolver

        found = await ThreadedResolver().resolve(host, port, family)
        permitted = [
            entry
            for entry in found
            if (address := address_of(entry["host"]))
            and self._network.may_connect(host, address, public_only=True)
        ]
        if found and not permitted:
            raise PrivateAddress(found[0]["host"])
        return permitted


def without_headers(headers: Headers, *prefixes: str) -> list[tuple[str, str]]:
    """Drop the headers that concern only one connection, and those that start with one of `prefixes`."""
    return [(name, value) for name, value in headers if not name.lower().startswith((*_HOP, *prefixes))]


def describe_failure(error: Exception) -> str:
    """Say why a request failed. The text may reach the sandbox, so it leaves out this machine's proxy URL."""
    if status := getattr(error, "status", None):
        return f"status {status} on the way to the host"
    return re.sub(r"//[^/\s]*@", "//", one_line(error)) or type(error).__name__


def _body(digest: str) -> Path:
    """Return the file of the cache that holds the body with this digest, and keep it there."""
    return kept(cache_folder("downloads", digest))
