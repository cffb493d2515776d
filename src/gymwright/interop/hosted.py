"""A Gym in another Python, behind an ORS server that lives as long as this Gym is connected."""

import asyncio
import json
import logging
import os
import secrets
import signal
import site
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gymwright.core.errors import GymwrightError
from gymwright.core.gym import AuditHints
from gymwright.interop.target import FileTarget, ForeignTarget
from gymwright.ors.client import RemoteEndpoint, RemoteGym
from gymwright.ors.server.listener import bind

logger = logging.getLogger(__name__)

STOP_GRACE = 15.0

_BOOTSTRAP = Path(__file__).with_name("bootstrap.py")
_OUR_VARIABLES = ("PYTHONHOME", "VIRTUAL_ENV", "__PYVENV_LAUNCHER__")


class HostedGym(RemoteGym):
    """Starts `bootstrap.py` under another Python, and plays the ORS server that it runs.

    If that process dies, its open episodes are lost and another is started at the same address.
    """

    def __init__(self, target: ForeignTarget | FileTarget, python: str) -> None:
        super().__init__(RemoteEndpoint(""))
        self.target = target
        self.python = Path(python, "bin/python") if Path(python).is_dir() else Path(python)
        self._host: subprocess.Popen[bytes] | None = None
        self._socket: socket.socket | None = None
        self._supervisor: asyncio.Task[None] | None = None
        self._connecting = asyncio.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return HostedGym, (self.target, str(self.python))

    async def connect(self) -> None:
        async with self._connecting:
            if self._socket is None:
                # Ours, so that requests wait at the same address while a host that has died is replaced.
                self._socket = bind("127.0.0.1", 0)
                url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
                self._endpoint = RemoteEndpoint(
                    url, api_key=secrets.token_urlsafe(), author_key=secrets.token_urlsafe()
                )
                ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
                self._supervisor = asyncio.create_task(self._supervise(ready))
                try:
                    await ready
                except BaseException:
                    await self._stop(grace=0)
                    raise
            await super().connect()

    async def close(self) -> None:
        try:
            await super().close()
        finally:
            await self._stop(STOP_GRACE)

    async def audit_hints(self, split: str, index: int) -> AuditHints:
        return AuditHints(is_local=True)

    async def _supervise(self, ready: "asyncio.Future[None]") -> None:
        """Start the host process, and restart it whenever it ends. `ready` reports the first start."""
        try:
            while True:
                await self._host_once(ready)
                status = await self._end_host(grace=0)
                logger.warning("%s ended with status %s; its open episodes are lost", self.python, status)
        except GymwrightError as error:
            if not ready.done():
                ready.set_exception(error)
            elif self._socket:
                logger.error("cannot start %s again: %s", self.target, error)
                self._socket.close()
                if self._connected:
                    self._connected.transport.waits = False

    async def _host_once(self, ready: "asyncio.Future[None]") -> None:
        """Start the host process and wait until it ends. Raises `GymwrightError` if it never serves.

        Keys go by a pipe, since any user can read a command line. The answer comes by a pipe of its own,
        since frameworks print to standard output.
        """
        assert self._socket
        reading, writing = os.pipe()
        async with _lines_from(reading) as answers:
            try:
                self._host = host = self._spawn([writing, self._socket.fileno()])
            finally:
                os.close(writing)
            target = {name: value for name, value in asdict(self.target).items() if "_key" not in name}
            config = {
                "file" if isinstance(self.target, FileTarget) else "target": target,
                "keys": {"api_key": self._endpoint.api_key, "author_key": self._endpoint.author_key},
                "answer_to": writing,
                "socket": self._socket.fileno(),
                "python": [sys.executable, [str(Path(path).absolute()) for path in sys.path]],
                "packages": [
                    *site.getsitepackages(),
                    *(path for path in sys.path if path.endswith("-packages")),
                ],
            }
            assert host.stdin
            with suppress(BrokenPipeError):
                host.stdin.write(json.dumps(config).encode() + b"\n")
            answer = json.loads(await answers.readline() or b"{}")
            if "ready" not in answer:
                raise GymwrightError(
                    answer.get("error") or f"{self.python} ended before it served {self.target}"
                )
            if not ready.done():
                ready.set_result(None)
            await answers.read()  # which ends when the host does

    def _spawn(self, descriptors: list[int]) -> "subprocess.Popen[bytes]":
        variables = {name: value for name, value in os.environ.items() if name not in _OUR_VARIABLES}
        variables["PATH"] = os.pathsep.join([str(self.python.parent), os.environ.get("PATH", os.defpath)])
        try:
            return subprocess.Popen(
                [self.python, _BOOTSTRAP],
                stdin=subprocess.PIPE,
                stdout=2,  # standard output is the report's
                bufsize=0,
                env=variables,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is ours to handle: the episodes must close first
            )
        except OSError as error:
            raise GymwrightError(
                f"cannot run {self.python}: {error.strerror}; name a Python or a virtual environment"
            ) from None

    async def _stop(self, grace: float) -> None:
        if self._supervisor:
            self._supervisor.cancel()
        bound, self._socket = self._socket, None
        with bound or nullcontext():
            await self._end_host(grace)

    async def _end_host(self, grace: float) -> int | None:
        """Tell the host to stop, kill it after `grace` seconds, and return its exit status."""
        host, self._host = self._host, None
        if not (host and host.stdin):
            return None
        with suppress(BrokenPipeError), host.stdin:
            host.stdin.write(b"stop\n")  # closing is not enough where a fork of ours holds the pipe too
        try:
            if grace:
                await asyncio.to_thread(host.wait, grace)
        except subprocess.TimeoutExpired:
            logger.warning("%s did not stop, and is killed", self.python)
        if host.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(host.pid, signal.SIGKILL)
        return host.wait()


@asynccontextmanager
async def _lines_from(descriptor: int) -> AsyncIterator[asyncio.StreamReader]:
    reader = asyncio.StreamReader()
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(descriptor, "rb")
    )
    try:
        yield reader
    finally:
        transport.close()
