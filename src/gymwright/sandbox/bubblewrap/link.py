"""This process's keeper, and a line to it."""

import asyncio
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gymwright.sandbox.bubblewrap.launch import receive, send
from gymwright.sandbox.errors import BadSnapshot, SandboxError

NAMESPACE_REMEDY = (
    "let ordinary programs make user namespaces "
    "(Ubuntu: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0; "
    "in a container: --security-opt seccomp=unconfined --security-opt systempaths=unconfined)"
)

_LOST = "the process that keeps the sandboxes was killed"


class Keeper:
    _current: "Keeper | None" = None
    _starting = threading.Lock()

    def __init__(self) -> None:
        self._parent = os.getpid()
        self._socket, theirs = _pair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "gymwright.sandbox.bubblewrap.keeper", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                cwd="/",
                env={**os.environ, "PYTHONPATH": os.pathsep.join(str(Path(p).absolute()) for p in sys.path)},
                start_new_session=True,  # Ctrl-C is for the parent, which may still want to tidy up
            )
        hello = receive(self._socket)[0] or {"error": "its keeper did not start"}
        if "error" in hello:
            self._process.wait()
            raise SandboxError(f"bubblewrap cannot be used ({hello['error']}); {NAMESPACE_REMEDY}")
        self.users: int = hello["users"]
        self.overlay: bool = hello["overlay"]

    @classmethod
    def running(cls) -> "Keeper | None":
        keeper = cls._current
        return keeper if keeper and keeper._parent == os.getpid() and keeper._process.poll() is None else None

    @classmethod
    def get(cls) -> "Keeper":
        """Started on first use, and again if it has died. Blocks while it starts."""
        with cls._starting:
            cls._current = cls.running() or cls()
            return cls._current

    def connect(self) -> socket.socket:
        ours, theirs = _pair()
        with theirs, suppress(OSError):  # the first request will say so
            send(self._socket, "connect", [theirs.fileno()])
        return ours

    def ask(self, *request: object, descriptors: Sequence[int] = ()) -> Any:
        """A request that needs no sandbox. Blocks."""
        with self.connect() as line, suppress(ConnectionError):
            send(line, request, descriptors)
            return _value(receive(line)[0])
        raise SandboxError(_LOST)


class Link:
    """One sandbox's line. The keeper frees the sandbox when it closes."""

    def __init__(self, keeper: Keeper) -> None:
        self.received: list[int] = []
        """Descriptors that came with replies. Whoever takes one closes it."""
        self._socket = keeper.connect()
        self._socket.setblocking(False)
        self._turn = asyncio.Lock()
        self._owed = 0

    async def ask(self, *request: object, descriptors: Sequence[int] = ()) -> Any:
        async with self._turn:
            try:
                send(self._socket, request, descriptors)
                self._owed += 1
                while self._owed:  # a caller who was cancelled left a reply behind
                    reply = await self._next()
                    self._owed -= 1
            except OSError as error:
                raise SandboxError(f"{_LOST}, or the sandbox is closed ({error})") from error
        return _value(reply)

    async def close(self) -> None:
        async with self._turn:
            with self._socket, suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
                while await self._next() is not None:
                    pass
            while self.received:
                os.close(self.received.pop())

    async def _next(self) -> Any:
        await readable(self._socket.fileno())
        reply, descriptors = receive(self._socket)
        self.received += descriptors
        return reply


async def readable(descriptor: int) -> None:
    loop = asyncio.get_running_loop()
    ready = loop.create_future()
    loop.add_reader(descriptor, lambda: None if ready.done() else ready.set_result(None))
    try:
        await ready
    finally:
        loop.remove_reader(descriptor)


def _pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair(type=socket.SOCK_SEQPACKET)
    for end in ends:
        end.settimeout(None)  # whatever default the program has set
    return ends


def _value(reply: dict[str, Any] | None) -> Any:
    if reply is None:
        raise SandboxError(_LOST)
    if "error" in reply:
        raise (BadSnapshot if reply["kind"] == BadSnapshot.__name__ else SandboxError)(reply["error"])
    return reply["value"]
