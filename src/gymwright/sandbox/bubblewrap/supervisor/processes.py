"""Starts bubblewrap, and watches, freezes and kills the processes of a sandbox."""

import json
import os
import select
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from gymwright.sandbox.bubblewrap.connection import LaunchOptions
from gymwright.sandbox.bubblewrap.supervisor import linux
from gymwright.sandbox.bubblewrap.supervisor.cgroups import Cgroup
from gymwright.sandbox.bubblewrap.supervisor.tree import FOLDER, opened
from gymwright.sandbox.command import RESIDENT_SHELLS
from gymwright.sandbox.spec import CAPABILITIES

_starting: set[threading.Event] = set()


def start_child(command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
    """Start a program as `Popen` does, in such a way that `wait_for_starting_children` knows of it."""
    _starting.add(started := threading.Event())
    try:
        return subprocess.Popen(command, **options)
    finally:
        _starting.remove(started)
        started.set()


def output_of(command: Sequence[str], folder: str | None = None) -> bytes:
    """Run a program in a folder, and return its output. Raises `CalledProcessError` if it fails."""
    with start_child(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        output, errors = child.communicate()
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command, output, errors)
    return output


def wait_for_starting_children() -> None:
    """Wait until no child still holds a file that has been closed here.

    Until it runs its program, a child holds every descriptor of ours. A script that it holds open for writing
    cannot be run: its sandbox would see "Text file busy".
    """
    for started in _starting.copy():
        started.wait()


START_TIMEOUT = 60.0

_FLAGS = [
    *"--unshare-user --unshare-pid --unshare-ipc --unshare-uts --unshare-cgroup-try".split(),
    *"--hostname sandbox --as-pid-1 --new-session --die-with-parent --chdir / --cap-drop ALL".split(),
    *(word for name in CAPABILITIES for word in ("--cap-add", f"CAP_{name}")),
]


class BubblewrapProcess:
    """A running bubblewrap, with the resident shell in it as process 1.

    So no signal from inside reaches the shell, and all other processes end when it does.
    """

    pid: int
    shell: socket.socket
    """The socket that is the shell's input and output."""

    def __init__(
        self,
        launch: LaunchOptions,
        mounts: Sequence[str],
        users: int,
        cgroup: Cgroup | None,
        calls: bytes | None,
    ) -> None:
        """Start it, with `calls` as its seccomp filter, and wait until the shell answers.

        Raises `RuntimeError` with what bubblewrap printed.
        """
        self._init: int | None = None
        with ExitStack() as files:
            errors = files.enter_context(open(linux.memory_file("errors"), "w+b"))
            self.shell, inner = socket.socketpair()
            info_socket, info_writer = socket.socketpair()
            files.enter_context(info_socket)
            with (
                inner,
                info_writer,
                info_writer.dup() as held,
                open(linux.memory_file("filter"), "wb") as rules,
            ):
                os.pwrite(rules.fileno(), calls or b"", 0)
                passed = [info_writer.fileno(), held.fileno(), *([rules.fileno()] if calls else [])]
                flags = zip(("--info-fd", "--userns-block-fd", "--seccomp"), map(str, passed), strict=False)
                command = [launch.bubblewrap, *_FLAGS, *(word for flag in flags for word in flag)]
                if cgroup:  # it then waits for more arguments, and so can be moved before it forks
                    gate, opener = map(files.enter_context, socket.socketpair())
                    command += ["--args", str(gate.fileno())]
                    passed.append(gate.fileno())
                # dash cannot name a descriptor above 9. It then keeps a socket whose other end is closed.
                closing = f"{held.fileno()}>&-" if launch.shell == "bash" else ""
                self.shell.sendall(f"exec {closing} 2>/dev/null; echo\n".encode())
                self._process = start_child(
                    [*command, *mounts, *RESIDENT_SHELLS[launch.shell]],
                    stdin=inner.fileno(),
                    stdout=inner.fileno(),
                    stderr=errors,
                    pass_fds=passed,
                    env={"PATH": launch.path},
                )
            try:
                if cgroup:
                    cgroup.add(self._process.pid)
                    opener.shutdown(socket.SHUT_WR)
                self._release(info_socket, users)
                if not (wait_readable(self.shell.fileno(), START_TIMEOUT) and self.shell.recv(1)):
                    raise EOFError("the shell did not answer")
            except (OSError, EOFError) as error:
                self.close()
                stderr = os.pread(errors.fileno(), 1000, 0).decode(errors="replace")
                raise RuntimeError(" ".join(stderr.split()) or str(error)) from error

    @property
    def has_ended(self) -> bool:
        """Whether bubblewrap has ended. Its shell outlives it by a moment."""
        return self._process.poll() is not None

    def was_killed(self) -> bool:
        """Return whether it has died of SIGKILL, which can only come from outside."""
        with suppress(subprocess.TimeoutExpired):
            status = self._process.wait(2)
            return status < 0 or status == 128 + signal.SIGKILL
        return False

    def close(self) -> None:
        """Kill the sandbox, and return once every process in it has gone."""
        self.shell.close()
        if self._init is None:
            self._process.kill()
        else:
            with suppress(ProcessLookupError):
                linux.signal_process(self._init, signal.SIGKILL)
            wait_readable(self._init, None)
            os.close(self._init)
            self._init = None
        self._process.wait()

    def _release(self, info_socket: socket.socket, users: int) -> None:
        """Map the sandbox's users and let bubblewrap go on. By itself it would map only one."""
        info = b""
        while b"}" not in info:
            info += (data := info_socket.recv(4096))
            if not data:
                raise EOFError("bubblewrap ended at once")
        self.pid = json.loads(info)["child-pid"]
        self._init = linux.open_process(self.pid)
        ranges = "0 0 1" + (f"\n1 1 {users - 1}" if users > 1 else "")
        # When the machine runs out of memory, a sandbox should go before the trainer does.
        for name, value in (("uid_map", ranges), ("gid_map", ranges), ("oom_score_adj", "500")):
            Path(f"/proc/{self.pid}/{name}").write_bytes(value.encode())
        info_socket.sendall(b"!")


def wait_readable(descriptor: int, seconds: float | None) -> bool:
    """Wait until a descriptor can be read, and return False if `seconds` pass first."""
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(None if seconds is None else seconds * 1000))


_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_FREEZE_TIMEOUT = 3.0
_MAX_THREADS = 2000  # as many as fit in a reply


class ProcessInfo(NamedTuple):
    """What /proc says about one process."""

    pid: int
    state: str
    parent: int
    group: int
    threads: int
    resident_bytes: int

    @property
    def is_dead(self) -> bool:
        """Whether every thread of it has ended."""
        return self.state in "ZX" and self.threads <= 1  # a first thread can end before the others


class ProcessTable:
    """A sandbox's processes, except the resident shell, as seen from outside through its own /proc."""

    def __init__(self, proc: int) -> None:
        self.memory_kills = 0
        self._proc = proc

    def alive(self) -> list[ProcessInfo]:
        """Return the processes that have not ended."""
        found = []
        for name in os.listdir(self._proc):
            if name.isdigit() and name != "1":
                with suppress(OSError, IndexError):
                    state, parent, group, *rest = self._read(f"{name}/stat").rpartition(b")")[2].split()
                    threads, resident = int(rest[14]), int(rest[18]) * _PAGE_BYTES
                    found.append(
                        ProcessInfo(int(name), state.decode(), int(parent), int(group), threads, resident)
                    )
        return [process for process in found if not process.is_dead]

    def kill_command(self, leader: int) -> None:
        """Kill a command's process group and their descendants, and leave other background work alone."""
        with self.frozen():
            everyone = self.alive()
            targets = {process.pid for process in everyone if leader in (process.pid, process.group)}
            while children := {p.pid for p in everyone if p.parent in targets} - targets:
                targets |= children
            self._signal(targets, signal.SIGKILL)

    def thread_times(self) -> str:
        """Return a line for each thread, with its id, state, processor and `schedstat`."""
        lines = []
        for process in self.alive():
            with suppress(OSError, IndexError), opened(f"{process.pid}/task", FOLDER, self._proc) as folder:
                for thread in os.listdir(folder):
                    path = f"{process.pid}/task/{thread}"
                    fields = self._read(f"{path}/stat").rpartition(b")")[2].split()
                    times = self._read(f"{path}/schedstat")
                    lines.append(b" ".join([thread.encode(), fields[0], fields[36], times]))
        return b"".join(lines[:_MAX_THREADS]).decode()

    def enforce(self, memory_bytes: int, processes: int) -> int:
        """Kill what exceeds the limits, and return the resident bytes of all processes, or 0 if none runs."""
        everyone = self.alive()
        # The kernel's limit is for each user, and root can become many.
        if sum(process.threads for process in everyone) > 2 * processes:
            with self.frozen():
                self._signal((process.pid for process in self.alive()), signal.SIGKILL)
        elif sum(process.resident_bytes for process in everyone) > memory_bytes:
            shares = {process.pid: self._share(process) for process in everyone}
            while sum(shares.values()) > memory_bytes:
                largest = max(shares, key=shares.__getitem__)
                self._signal([largest], signal.SIGKILL)
                self.memory_kills += 1
                del shares[largest]
        return sum(max(process.resident_bytes, 1) for process in everyone)

    def unnamed_bytes(self) -> int:
        """Return the size of the removed files that processes still have open, except those in memory."""
        sizes = {}
        for process in self.alive():
            with suppress(OSError), opened(f"{process.pid}/fd", FOLDER, self._proc) as folder:
                for number in os.listdir(folder):
                    with suppress(OSError):
                        file, name = os.stat(number, dir_fd=folder), os.readlink(number, dir_fd=folder)
                        if not file.st_nlink and not name.startswith(("/memfd:", "/dev/shm/")):
                            sizes[file.st_dev, file.st_ino] = file.st_blocks * 512
        return sum(sizes.values())

    @contextmanager
    def frozen(self) -> Iterator[set[int]]:
        """Stop every process for the length of the block, and yield their ids.

        Those that keep waking one another are killed.
        """
        stopped: set[int] = set()
        deadline = time.monotonic() + _FREEZE_TIMEOUT
        while awake := {p.pid for p in self.alive() if p.state not in "Tt" or p.pid not in stopped}:
            late = time.monotonic() - deadline
            if late > 0:  # one that is only waiting for a core will stop before it does anything more
                awake = {pid for pid in awake if not self._has_pending_stop(pid)}
            if late > _FREEZE_TIMEOUT or not awake:
                break
            self._signal(awake, signal.SIGKILL if late > 0 else signal.SIGSTOP)
            stopped |= awake
            time.sleep(0.001)
        try:
            yield stopped
        finally:
            self._signal(stopped, signal.SIGCONT)

    def _has_pending_stop(self, pid: int) -> bool:
        with suppress(OSError, IndexError, ValueError):
            pending = int(self._read(f"{pid}/status").partition(b"\nShdPnd:")[2].split()[0], 16)
            return bool(pending >> (signal.SIGSTOP - 1) & 1)
        return False

    def _share(self, process: ProcessInfo) -> int:
        """Return a process's memory that no file backs, with shared pages divided among their users.

        This is slower to find than its resident size.
        """
        with suppress(OSError, ValueError):
            lines = self._read(f"{process.pid}/smaps_rollup").splitlines()
            if shares := [
                line.split()[1] for line in lines if line.startswith((b"Pss_Anon:", b"Pss_Shmem:"))
            ]:
                return sum(map(int, shares)) * 1024
        return process.resident_bytes

    def _signal(self, pids: Iterable[int], number: int) -> None:
        for pid in pids:
            with suppress(OSError), opened(str(pid), FOLDER, self._proc) as process:
                linux.signal_process(process, number)

    def _read(self, path: str) -> bytes:
        with opened(path, os.O_RDONLY, self._proc) as file:
            return os.read(file, 4096)
