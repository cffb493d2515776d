"""A framework's Gym in another Python, behind an ORS server that lives as long as this Gym is connected."""

import asyncio
import json
import os
import secrets
import signal
import site
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gymwright.core.errors import GymwrightError
from gymwright.core.hints import AuditHints
from gymwright.interop.target import ForeignTarget
from gymwright.ors.client import Endpoint, RemoteGym

STOP_GRACE = 15.0

_BOOTSTRAP = Path(__file__).with_name("bootstrap.py")
_OUR_VARIABLES = ("PYTHONHOME", "VIRTUAL_ENV", "__PYVENV_LAUNCHER__")


class HostedGym(RemoteGym):
    def __init__(self, target: ForeignTarget, python: str) -> None:
        super().__init__(Endpoint(""))
        self._target = target
        self._python = Path(python, "bin/python") if Path(python).is_dir() else Path(python)
        self._host: subprocess.Popen[bytes] | None = None
        self._connecting = asyncio.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return HostedGym, (self._target, str(self._python))

    async def connect(self) -> None:
        async with self._connecting:
            if self._host is None:
                try:
                    self._endpoint = await self._start()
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

    async def _start(self) -> Endpoint:
        """Keys go by a pipe, since any user can read a command line. So does the answer: frameworks print."""
        api_key, author_key = secrets.token_urlsafe(), secrets.token_urlsafe()
        reading, writing = os.pipe()
        with open(reading, "rb") as answers:  # noqa: ASYNC230, PTH123
            try:
                self._host = host = self._spawn(writing)
            finally:
                os.close(writing)
            order = {
                "target": asdict(self._target) | {"api_key": None, "author_key": None},
                "keys": {"api_key": api_key, "author_key": author_key},
                "answer_to": writing,
                "lent": [*site.getsitepackages(), *(path for path in sys.path if path.endswith("-packages"))],
            }
            assert host.stdin
            with suppress(BrokenPipeError):
                host.stdin.write(json.dumps(order).encode() + b"\n")
            answer = json.loads(await _line_from(answers) or b"{}")
        if "url" not in answer:
            raise GymwrightError(
                answer.get("error") or f"{self._python} ended before it served {self._target}"
            )
        return Endpoint(answer["url"], api_key=api_key, author_key=author_key)

    def _spawn(self, answer_to: int) -> "subprocess.Popen[bytes]":
        variables = {name: value for name, value in os.environ.items() if name not in _OUR_VARIABLES}
        variables["PATH"] = os.pathsep.join([str(self._python.parent), os.environ.get("PATH", os.defpath)])
        try:
            return subprocess.Popen(
                [self._python, _BOOTSTRAP],
                stdin=subprocess.PIPE,
                stdout=2,  # standard output is the report's
                bufsize=0,
                env=variables,
                pass_fds=[answer_to],
                start_new_session=True,  # Ctrl-C is ours to handle: the episodes must close first
            )
        except OSError as error:
            raise GymwrightError(
                f"cannot run {self._python}: {error.strerror}; name a Python or a virtual environment"
            ) from None

    async def _stop(self, grace: float) -> None:
        host, self._host = self._host, None
        if host and host.stdin:
            with suppress(BrokenPipeError), host.stdin:
                host.stdin.write(b"stop\n")  # closing is not enough where a fork of ours holds the pipe too
            try:
                await asyncio.to_thread(host.wait, grace)
            except subprocess.TimeoutExpired:
                os.killpg(host.pid, signal.SIGKILL)
                host.wait()


async def _line_from(pipe: Any) -> bytes:
    reader = asyncio.StreamReader()
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), pipe
    )
    try:
        return await reader.readline()
    finally:
        transport.close()
