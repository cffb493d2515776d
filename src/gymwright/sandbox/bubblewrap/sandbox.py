"""A bubblewrap sandbox, as the process that uses it sees it.

Commands go straight to a shell that stays in the sandbox. Everything else is a request to the supervisor.
"""

import asyncio
import itertools
import os
import re
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from shlex import quote
from typing import Self

from gymwright.sandbox.admission import GRADER_RUN, memory_budget
from gymwright.sandbox.bubblewrap.connection import (
    CONTROL,
    LaunchOptions,
    Mount,
    Supervisor,
    SupervisorConnection,
    SupervisorReply,
)
from gymwright.sandbox.bubblewrap.images import Accounts, RootFilesystem
from gymwright.sandbox.bubblewrap.spares import Spares
from gymwright.sandbox.bubblewrap.stacks import HeldParts
from gymwright.sandbox.clock import Threads, parse_threads
from gymwright.sandbox.command import KILLED, CommandRequest, Output, Result, exports
from gymwright.sandbox.errors import SandboxError, SandboxWrecked
from gymwright.sandbox.protocol import Accept, PreparedImage, Sandbox
from gymwright.sandbox.proxy import serve, stop_serving
from gymwright.sandbox.snapshot import Selection, Snapshot
from gymwright.sandbox.spec import MIB, SandboxSpec, is_root
from gymwright.utils import machine
from gymwright.utils.cache import cache_folder
from gymwright.utils.concurrency import done_within

KILL_TIMEOUT = 60.0
MAX_LINGERING = 16
MAX_IGNORED_BYTES = 64 * MIB

# The limits are set after the fork, so the shell itself can always start the next command. With job control
# each command is a process group. One that died of SIGINT in the foreground would end the shell too.
_SETUP = """set -m
run() {{ (
  exec < "$1" > "$2" 2>&1; ulimit -u {processes} 2> /dev/null || ulimit -p {processes}
  cd -- {workdir}
  eval "$3"; shift 3; exec "$@"
) & echo $!; wait $!; echo "=$?"; }}
"""
_spares = Spares()
_RESOLVER = "/etc/resolv.conf"
_LONE_PROGRAM = re.compile(r"/[\w./-]+", re.ASCII)
_REPLY = re.compile(rb"(?:(\d{1,9})\n)?(?:=(\d{1,3})\n)?")


class BubblewrapSandbox(Sandbox):
    """A sandbox whose layers and processes the supervisor holds."""

    def __init__(self, spec: SandboxSpec, image: PreparedImage, program: str, overlay: bool) -> None:
        super().__init__(spec, image)
        self._program, self._overlay = program, overlay
        self._connection: SupervisorConnection | None = None
        self._shell: ResidentShell | None = None
        self._base = HeldParts([], 0)
        self._listeners: list[socket.socket] = []
        self._on_machines_network = spec.network.mode == "open"
        self._captured: dict[Selection, Snapshot] = {}
        """The snapshots that were taken since the files could last change."""

    async def put(self, snapshot: Snapshot) -> None:
        if run := GRADER_RUN.get():
            await run.wait_for_memory(snapshot.size)
        self._captured = {}
        await self._ask("put", snapshot=snapshot)

    async def listen(self, accept: Accept) -> int:
        [descriptor] = (await self._ask("listen")).descriptors
        self._listeners.append(listener := socket.socket(fileno=descriptor))
        return serve(listener, accept)

    async def connect_to_own_name(self, host: str, port: int) -> socket.socket | None:
        if self._on_machines_network:
            return None
        address, descriptors = await self._ask("socket_for", host[:255])
        if not address:
            return None
        connection = socket.socket(fileno=descriptors[0])
        try:
            connection.setblocking(False)
            await asyncio.get_running_loop().sock_connect(connection, (address, port))
        except BaseException:
            connection.close()
            raise
        return connection

    async def ran_out_of_memory(self) -> bool:
        return bool((await self._ask("ran_out_of_memory")).value)

    async def read_threads(self) -> Threads:
        return parse_threads((await self._ask("threads")).value)

    async def prioritize(self, has_priority: bool) -> None:
        await self._ask("prioritize", has_priority)

    async def launch(self, agent_tree: Snapshot | None, beside: Self | None) -> None:
        supervisor = Supervisor.running() or await asyncio.to_thread(Supervisor.get)
        self._base = await self.image.handle.hold()
        options = self._launch_options(supervisor, new_network=not (beside or self._on_machines_network))
        self._is_plain = options.new_network and not agent_tree
        if not (self._is_plain and (descriptors := await self._claim_spare(options))):
            self._connection = SupervisorConnection(supervisor)
            if beside:
                await self._join(beside)
                options = self._launch_options(supervisor, new_network=False)
            descriptors = (await self._ask("start", vars(options), snapshot=agent_tree)).descriptors
        assert self._connection
        shell, control = descriptors
        self._options = options
        setup = _SETUP.format(processes=self.spec.limits.processes, workdir=quote(self.image.workdir))
        self._shell = ResidentShell(
            shell, control, self.image, exports(self.base_env) + setup, self._connection
        )

    async def execute(self, command: CommandRequest) -> Result:
        assert self._shell
        self._captured = {}
        try:
            return await self._shell.run(command)
        except (ShellLost, FileNotFoundError):  # an eviction removes the control folder
            if (await self._ask("is_overfull")).value:
                raise SandboxWrecked("it went over its disk limit") from None
            if (await self._ask("was_killed")).value:
                raise SandboxError("the sandbox was killed from outside") from None
            raise SandboxWrecked("the shell that runs commands was broken") from None

    async def capture(self, selection: Selection) -> Snapshot:
        if selection in (captured := self._captured):
            return captured[selection]
        snapshot = Snapshot()
        snapshot.notes, is_idle = (await self._ask("snapshot", asdict(selection), snapshot=snapshot)).value
        if is_idle:
            captured[selection] = snapshot
        return snapshot

    async def free_files(self, selection: Selection) -> None:
        assert self._connection
        await self.snapshot(selection)
        await self._connection.close()

    async def terminate(self) -> None:
        try:
            await self._ask("stop")
        finally:
            self._disconnect()

    async def release(self) -> None:
        self._captured = {}
        self._disconnect()
        with self._base:
            if self._connection:
                await self._connection.close()

    def expect_another(self) -> None:
        if self._is_plain and (supervisor := Supervisor.running()):
            _spares.replenish(supervisor, self._options)

    async def _claim_spare(self, options: LaunchOptions) -> list[int] | None:
        """Take over a sandbox that was started ahead, if there is one, and return what `start` would send."""
        if spare := _spares.take(options):
            self._connection = spare
            with suppress(SandboxError):
                return (await spare.ask("claim")).descriptors
            await spare.close()
        return None

    async def _join(self, other: Self) -> None:
        """Make the sandbox that is about to start use the network of another."""
        assert self._connection
        self._on_machines_network = other._on_machines_network
        if not self._on_machines_network:
            [network] = (await other._ask("network")).descriptors
            try:
                await self._connection.ask("join_network", descriptors=[network])
            finally:
                os.close(network)

    def _launch_options(self, supervisor: Supervisor, *, new_network: bool) -> LaunchOptions:
        root: RootFilesystem = self.image.handle
        limits = self.spec.limits
        shown: list[Mount] = [(folder, path) for path, folder in self.mounts.items()]
        if self._on_machines_network and os.path.exists(_RESOLVER):
            shown.append((_RESOLVER, _RESOLVER))
        # Two layers and a grader's processes then fit, so an agent cannot have itself evicted.
        usable = int(min(0.8 * machine.memory().total, 0.95 * memory_budget()))
        return LaunchOptions(
            bubblewrap=self._program,
            overlay=self._overlay and supervisor.overlay,
            folders=[*self._base.folders, *root.folders],
            copies=root.copies,
            mounts=[*root.mounts, *shown],
            shell=self.image.shell,
            path=self.image.env["PATH"],
            disk_bytes=limits.disk_mb * MIB,
            layer_memory_bytes=min(limits.disk_mb * MIB, usable // 4),
            work_bytes=self.work_bytes // MIB * MIB,  # small work must not keep a spare from matching
            disk_folder=str(cache_folder("sandboxes")),
            memory_bytes=min(limits.memory_mb * MIB, usable // 2),
            cpus=limits.cpus,
            processes=limits.processes,
            budget_bytes=memory_budget(),
            is_grader=self.is_grader,
            new_network=new_network,
        )

    async def _ask(self, *request: object, snapshot: Snapshot | None = None) -> SupervisorReply:
        assert self._connection
        return await self._connection.ask(*request, descriptors=[snapshot.file.fileno()] if snapshot else [])

    def _disconnect(self) -> None:
        if self._shell:
            self._shell.close()
        while self._listeners:
            stop_serving(self._listeners.pop())


class ShellLost(Exception):
    """The resident shell has ended, or its replies no longer make sense."""


class ResidentShell:
    """Runs commands through the sandbox's process 1, a shell that reads its script from a socket.

    Every image has a shell, and a command costs one fork. Each command writes to a FIFO of its own, so a
    background process cannot write into the output of a later command.
    """

    def __init__(
        self, shell: int, control: int, image: PreparedImage, setup: str, supervisor: SupervisorConnection
    ) -> None:
        """Take over the shell's socket and the control folder. `setup` is sent with the first command."""
        self._socket, self._control = socket.socket(fileno=shell), control
        self._socket.setblocking(False)
        self._image, self._script, self._supervisor = image, setup, supervisor
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._streams: dict[int, Output | int] = {}
        """For each open FIFO, its running command's output, or the bytes ignored since the command ended."""
        self._received = b""
        self._pid = 0
        self._exit_code: int | None = None
        self._ended: asyncio.Future[bool] | None = None

    async def run(self, command: CommandRequest) -> Result:
        """Run a command, and kill it if it times out.

        Raises `ShellLost` if the shell does not report on it.
        """
        words = _words(command, self._image.shell, self._image.handle.accounts)
        name, output = str(next(self._numbers)), Output(command.output_bytes)
        stream = self._open_stream(name, output)
        try:
            stdin = self._write_input(command.stdin) if command.stdin else "/dev/null"
            self._received, self._pid, self._exit_code = b"", 0, None
            script, self._script = f"{self._script}run {stdin} {CONTROL}/{name} {words}\n", ""
            finished = await self._exchange(script.encode(errors="replace"), command.clock.wait)
            if not finished:
                await self._supervisor.ask("kill_command", self._pid)
                if not await self._exchange(b"", partial(done_within, seconds=KILL_TIMEOUT)):
                    raise ShellLost
            self._read(stream)  # a FIFO holds no more than this takes
            if not finished:
                return output.result(KILLED, timed_out=True)
            return output.result(self._exit_code or 0)
        finally:
            self._finish_stream(name, stream, command)

    def close(self) -> None:
        """Close the socket and every FIFO. A command that is being awaited raises `ShellLost`."""
        if self._socket.fileno() != -1:
            for stream in list(self._streams):
                self._drop(stream)
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()
            os.close(self._control)
            self._end(has_status=False)

    async def _exchange(self, script: bytes, wait: Callable[[asyncio.Future[bool]], Awaitable[bool]]) -> bool:
        """Send shell text, and return whether the command ended before `wait` gave up on it."""
        if self._exit_code is not None:
            return True
        if self._socket.fileno() == -1:
            raise ShellLost
        self._ended = ended = self._loop.create_future()
        self._loop.add_reader(self._socket.fileno(), self._receive)
        try:
            if len(script) < 4096:  # the socket has room for it
                self._socket.sendall(script)
            else:
                await self._send_long(script)
        except OSError as error:
            raise ShellLost from error
        if await wait(ended) and not ended.result():
            raise ShellLost
        return ended.done()

    async def _send_long(self, script: bytes) -> None:
        with self._socket.dup() as copy:
            await asyncio.wait_for(self._loop.sock_sendall(copy, script), KILL_TIMEOUT)

    def _receive(self) -> None:
        """Read the shell's reply, which is the command's process id and later its exit status."""
        try:
            self._received += (data := self._socket.recv(64))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data or len(self._received) > 64:
            self._loop.remove_reader(self._socket.fileno())
            self._end(has_status=False)
        elif reply := _REPLY.match(self._received):
            self._pid = int(reply[1] or 0)
            if reply[2]:
                self._exit_code = int(reply[2])
                self._end(has_status=True)

    def _end(self, *, has_status: bool) -> None:
        if self._ended and not self._ended.done():
            self._ended.set_result(has_status)

    def _open_stream(self, name: str, output: Output) -> int:
        os.mkfifo(name, dir_fd=self._control)
        stream = os.open(name, os.O_RDONLY | os.O_NONBLOCK, dir_fd=self._control)
        os.fchmod(stream, 0o622)
        self._streams[stream] = output
        self._loop.add_reader(stream, self._read, stream)
        return stream

    def _write_input(self, data: bytes) -> str:
        with open(os.open("input", os.O_WRONLY | os.O_CREAT, dir_fd=self._control), "wb") as file:
            os.fchmod(file.fileno(), 0o644)
            file.write(data)
        return f"{CONTROL}/input"

    def _read(self, stream: int) -> None:
        """Read what a FIFO holds, into its command's output if that command is still running."""
        if (sink := self._streams.get(stream)) is None:
            return
        with suppress(BlockingIOError):
            data = os.read(stream, MIB if self._ended and self._ended.done() else 65536)
            if isinstance(sink, Output):
                sink.add(data)
            else:
                self._streams[stream] = sink + len(data)
            if not data or (isinstance(sink, int) and sink > MAX_IGNORED_BYTES):
                self._drop(stream)

    def _finish_stream(self, name: str, stream: int, command: CommandRequest) -> None:
        """Ignore a command's later output. Closing its FIFO would kill a server that it left running."""
        if self._socket.fileno() == -1:
            return
        for used in [name, "input"] if command.stdin else [name]:
            os.unlink(used, dir_fd=self._control)
        if stream in self._streams:
            self._streams[stream] = 0
        if len(self._streams) > MAX_LINGERING:
            self._drop(next(iter(self._streams)))

    def _drop(self, stream: int) -> None:
        del self._streams[stream]
        self._loop.remove_reader(stream)
        os.close(stream)


def _words(command: CommandRequest, shell: str, accounts: Accounts) -> str:
    """Return the arguments of the shell's `run` function: shell text to run first, and then the program."""
    variables, program = command.env, f"{shell} -c {quote(command.text)}"
    shortcut = ""
    if not is_root(command.user):
        account = accounts.find(command.user)
        variables = {"HOME": account.home, **variables}
        if shell == "bash":  # of the ways to change user, only this one comes with coreutils
            groups = ",".join(map(str, account.groups))
            flags = f"--userspec=+{account.uid}:+{account.gid} --groups={groups} --skip-chdir"
            program = f"/usr/sbin/chroot {flags} / {program}"
        else:  # BusyBox's chroot cannot
            program = f"/bin/su -m -s /bin/sh {quote(account.name)} -c {quote(command.text)}"
    elif _LONE_PROGRAM.fullmatch(path := command.text):  # such as test.sh; a new shell would only pass it on
        shortcut = f"[ -f {path} ] && [ -x {path} ] && exec {path}"
    return f"{quote(exports(variables) + shortcut)} {program}"
