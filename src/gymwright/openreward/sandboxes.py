"""The SDK's sandbox API, async and sync, on our own sandboxes."""

import asyncio
import functools
import hashlib
import os
import re
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from shlex import quote
from typing import Any, Self

from gymwright.core.errors import EnvironmentFailure, GymwrightError, ToolError, Unsupported
from gymwright.openreward.settings import Hosting, SandboxNetworkPolicy, SandboxSettings
from gymwright.sandbox import Network, Result, Sandbox, SandboxError, get_backend
from gymwright.sandbox.protocol import MAX_COMMAND_BYTES
from gymwright.sandbox.proxy import Proxy
from gymwright.sandbox.routing import route
from gymwright.sandbox.spec import MIB
from gymwright.sandbox.workspace import MAIN
from gymwright.tasks.dependencies import RUNNER
from gymwright.tasks.services import NotReady, add_hosts, launch, wait_for_sidecar
from gymwright.utils.background import Background

LocalPath = str | os.PathLike[str]

MAX_BYTES = 256 * MIB
"""The most output, or the largest file, that is held in memory."""
TIMED_OUT = 124

_PIECE_BYTES = 16 * MIB
_FOREVER = 1e7
_HOSTED_ONLY = ("environments", "rollout", "client")
_NOT_TEXT = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[@-Z\\-_])|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_TESTER = re.compile(rf"\b(?:python[\d.]*|{RUNNER.pattern})\b")
_NO_TESTER = re.compile(
    rf"sh: (?:line )?\d+: (?:(?:/usr|/usr/local)?/bin/)?({_TESTER.pattern}): "
    rf"(?:(?:command )?not found|No such file or directory)$|: No module named ({RUNNER.pattern})$"
)


class CommandFailed(RuntimeError):
    """A command of `check_run` did not succeed."""


class FileTransferError(RuntimeError):
    """A file in the sandbox could not be read or written."""


class FileTooLargeError(FileTransferError):
    """A file is too large to download into memory."""


@dataclass
class RunResult:
    """How a command ended. It also unpacks as `output, return_code`."""

    output: str
    return_code: int
    truncated: bool = False
    timed_out: bool = False
    sanitised: bool = True

    def __iter__(self) -> Iterator[Any]:
        return iter((self.output, self.return_code))

    def __getitem__(self, index: int) -> Any:
        return (self.output, self.return_code)[index]


@dataclass(frozen=True)
class FileTransferResult:
    """The size and digest of a file that was copied."""

    size: int
    sha256: str


@dataclass
class Lease:
    """The sandboxes of one episode, and what has gone wrong with them."""

    hosting: Hosting = field(default_factory=Hosting)
    sandboxes: list["AsyncSandboxesAPI"] = field(default_factory=list)
    """In the order in which they were started."""
    failure: GymwrightError | None = None
    """Kept, since many environments catch every exception and go on to give 0."""
    requests: int = 0
    """How many times a sandbox was asked for anything."""
    changes: int = 0
    """How many commands and uploads there were, any of which may have left something in a sandbox."""
    missing: str | None = None
    """The Python or test runner that the latest command to name one did not find."""

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        """Keep any failure in the block that is not the agent's."""
        try:
            yield
        except ToolError:
            raise
        except GymwrightError as failure:
            self.failure = self.failure or failure
            raise

    @property
    def blocked(self) -> int:
        """How many requests were turned away only because no network rule was stated."""
        return sum(each.proxy.connections for each in self.sandboxes if each.proxy and not each.has_rule)


LEASE: ContextVar[Lease] = ContextVar("lease")
"""That of the episode whose code is running."""


class AsyncSandboxesAPI:
    """A sandbox with its sidecars. Its methods take and return what the SDK's do."""

    def __init__(self, settings: SandboxSettings, lease: Lease) -> None:
        self.settings, self._lease = settings, lease
        self.parts: dict[str, Sandbox] = {}
        """Its own sandbox under `MAIN`, and its sidecars under their names."""
        self.proxy: Proxy | None = None
        self.has_rule = False
        self._closing = AsyncExitStack()
        self._is_running = False

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    def __getattr__(self, name: str) -> Any:
        raise _no_attribute(self, name, LEASE.get(None))

    async def start(self) -> None:
        """Start the sandbox, and wait for its sidecars."""
        if self._is_running:
            return
        await self.aclose()
        self.loop = asyncio.get_running_loop()
        self._lease.sandboxes += [self] * (self not in self._lease.sandboxes)
        with self._lease.noting_failure():
            try:
                await self._start()
            except NotReady as failure:
                raise EnvironmentFailure(str(failure), "a sidecar did not start") from failure
        self._is_running = True

    async def stop(self) -> None:
        """Kill every process. The files of an episode's first sandbox stay until the episode closes."""
        self._is_running = False
        if self._lease.sandboxes[:1] != [self] or LEASE.get(None) is None:
            return await self.aclose()
        for part in reversed(self.parts.values()):
            await part.stop()
        return None

    async def aclose(self) -> None:
        """Free everything."""
        self._is_running, self.parts = False, {}
        await self._closing.aclose()

    async def run(
        self,
        cmd: str,
        timeout: float | None = 300,  # noqa: ASYNC109 (running out of time is a result)
        max_bytes: int | None = 50_000,
        sanitise: bool = True,
    ) -> RunResult:
        """Run a command, and return the start of its output, by default without control codes."""
        limit, stdin = min(max_bytes or MAX_BYTES, MAX_BYTES), b""
        if len(script := cmd.encode(errors="replace")) > MAX_COMMAND_BYTES:  # as for a file in base64
            cmd, stdin = 'eval "$(cat)" < /dev/null', script
        # Half of what is kept comes from the output's end.
        result = await self._run(cmd, timeout or _FOREVER, stdin, output_bytes=2 * limit + 2)
        text = result.output[:limit].decode(errors="backslashreplace").rstrip()
        self._lease.changes += 1
        if absent := not result.ok and _NO_TESTER.search(text[-300:]):
            self._lease.missing = absent[1] or absent[2]
        elif _TESTER.search(cmd):
            self._lease.missing = None
        return RunResult(
            output=_NOT_TEXT.sub("", text) if sanitise else text,
            return_code=TIMED_OUT if result.timed_out else result.exit_code,
            truncated=len(result.output) > limit,
            timed_out=result.timed_out,
            sanitised=sanitise,
        )

    async def check_run(self, cmd: str, *args: Any, **kwargs: Any) -> str:
        """Run a command as `run` does, and return its output. Raises `CommandFailed` unless it succeeds."""
        output, code = await self.run(cmd, *args, **kwargs)
        if code:
            raise CommandFailed(f"Command failed: {cmd[:1000]}\n{output}")
        return str(output)

    async def download(self, container_path: str, max_size: int | None = MAX_BYTES) -> bytes:
        """Return a file's content. Raises `FileTransferError` if it is missing, or over `max_size`."""
        content = bytearray()
        while piece := await self._read(container_path, len(content)):
            content += piece
            if max_size is not None and len(content) > max_size:
                raise FileTooLargeError(f"{container_path} has over {max_size} bytes")
        return bytes(content)

    async def download_to(self, container_path: str, local_path: LocalPath, **_: Any) -> FileTransferResult:
        """Copy a file of any size out of the sandbox."""
        size, digest, piece = 0, hashlib.sha256(), await self._read(container_path, 0)
        with await asyncio.to_thread(Path(local_path).open, "wb") as file:
            while piece:
                digest.update(piece)
                size += await asyncio.to_thread(file.write, piece)
                piece = await self._read(container_path, size)
        return FileTransferResult(size, digest.hexdigest())

    async def upload_from(self, local_path: LocalPath, container_path: str, **_: Any) -> FileTransferResult:
        """Copy a file of any size into the sandbox, and make the folders above it."""
        with await asyncio.to_thread(Path(local_path).open, "rb") as file:
            return await self._write(container_path, lambda _: asyncio.to_thread(file.read, _PIECE_BYTES))

    async def upload(self, local_path: LocalPath, container_path: str) -> None:
        """Copy a file into the sandbox."""
        await self.upload_from(local_path, container_path)

    async def copy_to(self, other: Self, src_path: str, dst_path: str, **_: Any) -> FileTransferResult:
        """Copy a file into another sandbox."""
        return await other._write(dst_path, functools.partial(self._read, src_path))

    async def stat_file(self, container_path: str, sha256: bool = False) -> dict[str, Any]:
        """Return a file's `size`, and if asked its `sha256`."""
        command = 'wc -c < "$f"' + '; sha256sum < "$f"' * sha256
        size, *rest = (await self._on_file(container_path, command)).decode().split()
        return {"size": int(size), **({"sha256": rest[0]} if sha256 else {})}

    async def set_network(self, network: SandboxNetworkPolicy) -> None:
        """Replace the network policy, unless whoever runs the environment has chosen a rule."""
        if not (self.settings.network and self.proxy):
            raise RuntimeError("Only a running sandbox that was made with `network` can be given another.")
        with self._lease.noting_failure():
            rule = self._lease.hosting.network(self.settings.model_copy(update={"network": network}))
        await self.proxy.change_rule(rule or Network())

    async def _start(self) -> None:
        settings, hosting = self.settings, self._lease.hosting
        backend, spec = get_backend(hosting.options.sandbox), hosting.spec(settings)
        rule = hosting.network(settings)
        self.has_rule = rule is not None
        # On the machine's own network, rollouts would compete for ports, and could reach its services.
        is_direct = rule == Network("open") and not (backend.open_shares_loopback or settings.network)
        main = await backend.start(replace(spec, network=Network("open")) if is_direct else spec)
        self.parts[MAIN] = await self._closing.enter_async_context(main)
        services = {each.name: hosting.sidecar(each) for each in settings.sidecars or ()}
        for name, service in services.items():
            sidecar = await backend.start(service.spec, beside=main)
            self.parts[name] = await self._closing.enter_async_context(sidecar)
        hosts = {name: alias.ip for alias in settings.host_aliases or () for name in alias.hostnames}
        for part in self.parts.values():
            await add_hosts(part, hosts)
        if not (is_direct or (rule == Network() and not settings.network)):
            await self._start_proxy(rule or Network())
        for name, service in services.items():
            await launch(name, self.parts[name], service)
        for name, service in services.items():
            await wait_for_sidecar(name, self.parts[name], service)

    async def _start_proxy(self, rule: Network) -> None:
        """Start a proxy. With no rule stated it allows nothing, and only shows that a network is missed."""
        self.proxy = Proxy(rule)
        try:
            variables = await route(self.parts[MAIN], self.proxy)
        except SandboxError:
            if self.has_rule:
                raise
            return
        for part in self.parts.values():
            part.env.update(variables)

    async def _run(self, command: str, seconds: float, stdin: bytes, output_bytes: int) -> Result:
        if not self._is_running:
            raise RuntimeError("Sandbox not started. Call start(), or use it as a context manager.")
        self._lease.requests += 1
        running = self.parts[MAIN].run(command, timeout=seconds, stdin=stdin, output_bytes=output_bytes)
        with self._lease.noting_failure():
            # To cancel a command would stop the sandbox, and environments use asyncio.wait_for.
            return await asyncio.shield(running)

    async def _on_file(self, path: str, command: str, stdin: bytes | None = None) -> bytes:
        """Run a command on the plain file `$f`, which need not exist if there is input for it."""
        check = '[ -f "$f" ] ||' if stdin is None else '[ -f "$f" ] || [ ! -e "$f" ] ||'
        script = f'f={quote(path)}; {check} {{ echo "it is missing, or no plain file"; exit 1; }}; {command}'
        result = await self._run(script, 900, stdin or b"", _PIECE_BYTES)
        if not result.ok or result.cut:
            raise FileTransferError(f"Cannot transfer {path}: {result.text[-300:].strip()}")
        return result.output

    async def _read(self, path: str, offset: int) -> bytes:
        piece = f'tail -c +{offset + 1} < "$f" 2> /dev/null | head -c {_PIECE_BYTES}'
        return await self._on_file(path, f': < "$f" && {piece}')

    async def _write(self, path: str, read: Callable[[int], Awaitable[bytes]]) -> FileTransferResult:
        size, digest, piece = 0, hashlib.sha256(), await read(0)
        await self._on_file(path, 'mkdir -p -- "$(dirname -- "$f")" && : > "$f"', b"")
        self._lease.changes += 1
        while piece:
            await self._on_file(path, 'cat >> "$f"', piece)
            digest.update(piece)
            piece = await read(size := size + len(piece))
        return FileTransferResult(size, digest.hexdigest())


class SandboxesAPI:
    """`AsyncSandboxesAPI` with methods that block. It has its own loop, since a caller may be on any."""

    def __init__(self, settings: SandboxSettings, lease: Lease) -> None:
        self._inner = AsyncSandboxesAPI(settings, lease)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._inner, "stop" if name == "close" else name)
        if not asyncio.iscoroutinefunction(member):
            return member

        def blocking(*args: Any, **kwargs: Any) -> Any:
            work: Coroutine[Any, Any, Any] = member(*args, **kwargs)
            return _own_loop().run(work)

        return blocking


@functools.cache
def _own_loop() -> Background:
    return Background()


class AsyncOpenReward:
    """The SDK's client. It makes sandboxes here, and never uses its key or contacts the hosted service."""

    _sandbox_class: Callable[[SandboxSettings, Lease], Any] = AsyncSandboxesAPI

    def __init__(self, api_key: str | None = None, base_url: str | None = None, run_info: Any = None) -> None:
        self.api_key = api_key

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        return None

    def __getattr__(self, name: str) -> Any:
        raise _no_attribute(self, name, LEASE.get(None))

    def sandbox(
        self,
        settings: SandboxSettings,
        creation_timeout: int = 1800,
        secrets: Mapping[str, Any] | None = None,
    ) -> Any:
        """Return a sandbox that has not started. Raises `Unsupported` if it is given secrets."""
        lease = LEASE.get(None) or Lease()
        if secrets:
            with lease.noting_failure():
                raise Unsupported("gymwright has no proxy that adds a sandbox's `secrets` to its requests")
        return self._sandbox_class(settings, lease)


class OpenReward(AsyncOpenReward):
    """The SDK's client for sync code."""

    _sandbox_class = SandboxesAPI

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        return None

    def close(self) -> None:
        """Do nothing, since it holds no connection."""


def lacking(what: str) -> str:
    """Return the message for a part of the SDK that we do not have."""
    return f"gymwright stands in for the openreward SDK here, and does not have {what}"


def _no_attribute(owner: object, name: str, lease: Lease | None) -> AttributeError:
    """Return the error for a missing attribute, and fail the episode if the SDK has that attribute."""
    message = lacking(f"{type(owner).__name__}.{name}")
    if lease and name in _HOSTED_ONLY:
        lease.failure = lease.failure or Unsupported(message)
    return AttributeError(message)
