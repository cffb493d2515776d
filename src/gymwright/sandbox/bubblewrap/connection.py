"""The connection between a process and its supervisor: JSON packets with file descriptors attached."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gymwright.sandbox.errors import BadSnapshot, DiskFull, Evicted, NoTemporarySpace, SandboxError
from gymwright.sandbox.renaming import Copies
from gymwright.utils.own_python import OwnPython

CONTROL = "/dev/.control"
"""A folder through which commands get their input and output. The sandbox cannot write to it."""

SPARE_SECONDS = 5.0
"""How long a sandbox that was started ahead waits to be claimed."""

Mount = tuple[str | None, str]
"""A path of the host, and where it is mounted read-only. With None, an empty folder is mounted there."""

_MAX_PACKET = 200_000


@dataclass(frozen=True)
class LaunchOptions:
    """What the supervisor needs to start one sandbox."""

    bubblewrap: str
    overlay: bool
    folders: Sequence[str]
    """The image's layers, from the bottom up."""
    copies: Copies
    mounts: Sequence[Mount]
    shell: str
    path: str
    disk_bytes: int
    layer_memory_bytes: int
    """The most of `disk_bytes` that may be kept in memory."""
    work_bytes: int
    """The size of the work that a grader is about to be given."""
    disk_folder: str
    """Where a layer goes that does not fit in memory."""
    memory_bytes: int
    cpus: float | None
    processes: int
    budget_bytes: float
    """The memory that all of the supervisor's sandboxes may hold together."""
    is_grader: bool
    new_network: bool
    """Whether it gets its own network. Otherwise it has the machine's, or the one from `join_network`."""


def send(link: socket.socket, message: object, descriptors: Sequence[int] = ()) -> None:
    """Send one message as JSON, with copies of the descriptors."""
    socket.send_fds(link, [json.dumps(message).encode()], descriptors)


def receive(link: socket.socket) -> tuple[Any, list[int]]:
    """Return the next message and its descriptors. The message is None once the other end has closed."""
    data, attached, _, _ = link.recvmsg(_MAX_PACKET, socket.CMSG_SPACE(64), socket.MSG_CMSG_CLOEXEC)
    descriptors = [number for _, _, packed in attached for number in memoryview(packed).cast("i")]
    return json.loads(data or "null"), descriptors


def namespace_remedy() -> str:
    """Return how to let bubblewrap make its namespaces and mounts, where this process seems to run."""
    on_host = (
        "sysctl user.max_user_namespaces=65536 user.max_net_namespaces=65536, "
        "and on Ubuntu kernel.apparmor_restrict_unprivileged_userns=0"
    )
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        return (
            "give the pod `hostUsers: false`, and the container's securityContext `procMount: Unmasked`, "
            "`seccompProfile: {type: Unconfined}` and `appArmorProfile: {type: Unconfined}`"
        )
    if os.environ.keys() & {"SLURM_JOB_ID", "APPTAINER_CONTAINER", "SINGULARITY_CONTAINER"}:
        return (
            "Apptainer, enroot and pyxis need no flag, but the node must let users make namespaces, "
            f"so ask its administrator for {on_host}"
        )
    if any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv"))):
        return (
            "start the container with --security-opt seccomp=unconfined --security-opt apparmor=unconfined "
            "--security-opt systempaths=unconfined (in Podman, the last is unmask=ALL)"
        )
    return f"let ordinary programs make namespaces, with sudo {on_host}"


_LOST = "the sandboxes' supervisor process was killed"


class Supervisor:
    """The handle on this process's one supervisor, a child process that serves all of its sandboxes."""

    _current: "Supervisor | None" = None
    _starting = threading.Lock()

    def __init__(self) -> None:
        """Start the supervisor and wait for it. Raises `SandboxError` if it cannot make its namespaces."""
        self._parent = os.getpid()
        self._socket, theirs = _pair()
        module, path = "gymwright.sandbox.bubblewrap.supervisor", OwnPython.path or sys.path
        with theirs:
            self._process = subprocess.Popen(
                [OwnPython.program, "-P", "-m", module, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                cwd="/",
                env={**os.environ, "PYTHONPATH": os.pathsep.join(str(Path(p).absolute()) for p in path)},
                start_new_session=True,  # Ctrl-C is for the parent, which may still want to tidy up
            )
        hello = receive(self._socket)[0] or {"error": "its supervisor did not start"}
        if "error" in hello:
            self._process.wait()
            raise SandboxError(f"bubblewrap cannot be used ({hello['error']}); {namespace_remedy()}")
        self.users: int = hello["users"]
        self.overlay: bool = hello["overlay"]
        self.has_cgroups: bool = hello["cgroups"]

    @classmethod
    def running(cls) -> "Supervisor | None":
        """Return this process's supervisor if it is alive, and otherwise None."""
        supervisor = cls._current
        return (
            supervisor
            if supervisor and supervisor._parent == os.getpid() and supervisor._process.poll() is None
            else None
        )

    @classmethod
    def get(cls) -> "Supervisor":
        """Return the supervisor, and start it if it is not running. Blocks while it starts."""
        with cls._starting:
            cls._current = cls.running() or cls()
            return cls._current

    def connect(self) -> socket.socket:
        """Return a new connection, which the supervisor serves in a thread of its own."""
        ours, theirs = _pair()
        with theirs, suppress(OSError):  # the first request will say so
            send(self._socket, "connect", [theirs.fileno()])
        return ours

    def ask(self, *request: object, descriptors: Sequence[int] = ()) -> Any:
        """Call a method of `ImageStore`, given its name and then its arguments, and return its value.

        Blocks. Raises `SandboxError` if the method fails or the supervisor has died.
        """
        with self.connect() as line, suppress(ConnectionError):
            send(line, request, descriptors)
            return _value(receive(line)[0])
        raise SandboxError(_LOST)


class SupervisorReply(NamedTuple):
    """The supervisor's answer to one request. The caller must close the descriptors."""

    value: Any
    descriptors: list[int]


class SupervisorConnection:
    """One sandbox's connection to the supervisor, which frees the sandbox when it closes."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._socket = supervisor.connect()
        self._socket.setblocking(False)
        self._lock = asyncio.Lock()
        self._pending_replies = 0

    async def ask(self, *request: object, descriptors: Sequence[int] = ()) -> SupervisorReply:
        """Call a method of the sandbox's `SandboxState`, given its name and then its arguments.

        Raises `SandboxError`, or the subclass of it that the method did.
        """
        async with self._lock:
            try:
                send(self._socket, request, descriptors)
                self._pending_replies += 1
                while True:
                    await readable(self._socket.fileno())
                    reply, received = receive(self._socket)
                    self._pending_replies -= 1
                    if not self._pending_replies:
                        return SupervisorReply(_value(reply), received)
                    _close_all(received)  # this reply was for a caller that was cancelled
            except OSError as error:
                raise SandboxError(f"{_LOST}, or the sandbox is closed ({error})") from error

    def tell(self, *request: object) -> None:
        """Call a method as `ask` does, but ignore its reply."""
        with suppress(OSError):  # the next request will say so
            send(self._socket, request)
            self._pending_replies += 1

    def abandon(self) -> None:
        """Close the connection without waiting."""
        self._socket.close()

    async def close(self) -> None:
        """Close the connection, and wait until the supervisor has freed the sandbox."""
        async with self._lock:
            with self._socket, suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
                while True:
                    await readable(self._socket.fileno())
                    reply, received = receive(self._socket)
                    _close_all(received)
                    if reply is None:
                        return


def _close_all(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


async def readable(descriptor: int) -> None:
    """Wait until a descriptor can be read."""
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
    """Return the value in a reply, or raise the error that it reports."""
    if reply is None:
        raise SandboxError(_LOST)
    if "error" in reply:
        kinds = {kind.__name__: kind for kind in (BadSnapshot, DiskFull, Evicted, NoTemporarySpace)}
        raise kinds.get(reply["kind"], SandboxError)(reply["error"])
    return reply["value"]
