"""What a back end implements, and what every sandbox offers its user."""

import asyncio
import socket
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from shlex import quote
from typing import Any, NamedTuple, Self

from gymwright.core.errors import ToolError
from gymwright.core.stopwatch import leave_out
from gymwright.sandbox.admission import GRADER_RUN, admit_episode
from gymwright.sandbox.cache import trim_cache
from gymwright.sandbox.clock import CommandClock, Threads
from gymwright.sandbox.command import CommandRequest, Result
from gymwright.sandbox.errors import ImageError, SandboxError, SandboxWrecked
from gymwright.sandbox.network import Network
from gymwright.sandbox.proxy import Proxy
from gymwright.sandbox.routing import route
from gymwright.sandbox.snapshot import Selection, Snapshot
from gymwright.sandbox.spec import MIB, Image, SandboxSpec, check_user, check_variables
from gymwright.utils.cache import cache_folder

AGENT_ROOT = "/agent"
GUEST_FOLDER = "/opt/agent"
MAX_COMMAND_BYTES = 120_000  # Linux passes no longer argument
MAX_FILE_BYTES = 16 * MIB

Accept = Callable[[socket.socket], None]
"""Takes over a connection that was made from inside a sandbox."""

guest_files: ContextVar[str | None] = ContextVar("guest_files", default=None)
"""The folder that new sandboxes mount at `GUEST_FOLDER`. A harness cannot pass it, as worlds start them."""


@dataclass(frozen=True)
class PreparedImage:
    """An image that a back end has built or pulled, with what its configuration says."""

    digest: str | None
    """The digest of the image before `files` are added. It is None for `host`, which is not pinned."""
    workdir: str
    user: str
    own_user: str
    """The user that the image itself names, even where `user` overrides it."""
    env: Mapping[str, str]
    entrypoint: Sequence[str]
    handle: Any
    """Whatever the back end needs to start a sandbox on the image. Its `repr` must be stable."""
    command: Sequence[str] = ()
    """The image's CMD."""
    ports: Sequence[int] = ()
    """The TCP ports that the image exposes."""
    own_workdir: str = "/"
    """The image's WORKDIR, whatever `workdir` is."""
    shell: str = "bash"
    """What runs commands: `bash`, or `sh` if the image has no bash."""


class Diagnostic(NamedTuple):
    """One line of `gymwright doctor`: what was examined, the result, and how to fix a failure."""

    subject: str
    ok: bool
    detail: str
    remedy: str = ""


class Sandbox(ABC):
    """An isolated place that runs commands, one at a time. Close it, or use it with `async with`.

    A method raises `SandboxError` if the sandbox was killed from outside, and `SandboxWrecked` if what ran in
    it made it unusable.

    A back end implements the abstract methods. Of those, only this class and `Backend` call `launch`,
    `execute`, `capture`, `terminate` and `release`, with the checks and locks that every back end needs.
    """

    backend: "Backend"

    def __init__(self, spec: SandboxSpec, image: PreparedImage) -> None:
        self.spec, self.image = spec, image
        self.user = image.user
        """The user who runs commands, unless a command names another."""
        self.env: dict[str, str] = {}
        """Variables for every later command. A command's own `env` overrides them."""
        self.proxy = Proxy(spec.network)
        """The proxy for its outgoing requests, which is in use once `route` has pointed programs at it."""
        self._lock = asyncio.Lock()
        self.is_running = True
        self.is_grader = False
        """Whether it has an agent's changes to grade. If so, stopping it must run none of its programs."""
        self.work_bytes = 0
        """The size of those changes."""
        self._wreck: SandboxWrecked | None = None
        self.guest_files = guest_files.get()
        """A folder of this machine's to mount read-only at `GUEST_FOLDER`, or None."""
        self.mounts = {**spec.mounts, **({GUEST_FOLDER: self.guest_files} if self.guest_files else {})}
        """All the folders to mount read-only, that one among them, by their paths in the sandbox."""
        self.probed: Sequence[Sandbox] = ()
        """The sandboxes whose services its commands wait for. Their waits for a core count as its own."""
        self._free_slot: Callable[[], None] | None = None
        self._has_priority = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def refused(self) -> list[str]:
        """Each `host:port` that the allow-list has turned away."""
        return self.proxy.refused

    @property
    def refusals(self) -> list[str]:
        """A note for the outcome about each host that the network rule refused."""
        return self.proxy.notes

    async def run(
        self,
        command: str,
        *,
        timeout: float | None = None,  # noqa: ASYNC109 (running out of time is a result)
        user: str | None = None,
        env: Mapping[str, str] | None = None,
        stdin: bytes = b"",
        output_bytes: int | None = None,
    ) -> Result:
        """Run a command in the work directory with the image's shell, and return its result.

        Its background processes keep running. A timeout is reported in the result, and time spent waiting for
        a processor does not count towards it. Raises `ToolError` if the command is too long or has a NUL.
        Cancelling the call stops the sandbox.
        """
        limits, user = self.spec.limits, user or self.user
        check_user(user)
        check_variables(variables := {**self.env, **(env or {})})
        if "\0" in command or len(command.encode(errors="replace")) > MAX_COMMAND_BYTES:
            raise ToolError(f"A command may have at most {MAX_COMMAND_BYTES:,} bytes, and no NUL.")
        seconds = limits.command_seconds if timeout is None else timeout
        clock = self.clock(seconds)
        asked = CommandRequest(command, clock, user, variables, stdin, output_bytes or limits.output_bytes)
        async with self._lock:
            if self._wreck:
                raise self._wreck
            if not self.is_running:
                raise SandboxError("the sandbox has been stopped")
            try:
                return await self.execute(asked)
            except SandboxWrecked as wreck:
                self._wreck = wreck
                await self.stop()
                raise
            except asyncio.CancelledError:
                await asyncio.shield(self.stop())  # the command would go on, and answer for the next one
                raise

    def clock(self, seconds: float) -> CommandClock:
        """Return a clock for work in this sandbox, which leaves out its waits for a processor."""
        return CommandClock(seconds, self._read_all_threads, self.spec.limits.cpus, self._note_speed)

    async def _read_all_threads(self) -> Threads:
        running = [each for each in (self, *self.probed) if each.is_running]
        return {
            (sandbox, thread): times
            for sandbox in running
            for thread, times in (await sandbox.read_threads()).items()
        }

    async def _note_speed(self, speed: float | None, seconds: float) -> None:
        """Pass a sample of a command's clock on to the episode's timeout, and to the grader's run if any."""
        if speed is not None:
            leave_out((1 - speed) * seconds)
        if run := GRADER_RUN.get():
            run.note_speed(speed, seconds)
        has_priority = bool(run and run.has_core)
        for sandbox in (self, *self.probed):
            if sandbox.is_running and sandbox._has_priority != has_priority:
                sandbox._has_priority = has_priority
                await sandbox.prioritize(has_priority)

    async def read_file(self, path: str) -> bytes:
        """Return a file's content, read as the sandbox's user.

        Raises `ToolError` unless it is a readable plain file of up to 16 MiB.
        """
        file = _word(path)
        check = f"[ -f {file} ] || {{ echo 'There is no such file.'; exit 1; }}"
        result = await self.run(
            f"{check}; head -c {MAX_FILE_BYTES + 1} < {file}", output_bytes=MAX_FILE_BYTES
        )
        if result.cut or not result.ok:
            why = "It is larger than 16 MiB." if result.cut else result.text[-300:].strip()
            raise ToolError(f"Cannot read {path}: {why}")
        return result.output

    async def write_file(self, path: str, content: bytes | str) -> None:
        """Write a file as the sandbox's user, and make the folders above it.

        Raises `ToolError` on failure.
        """
        file, folder = _word(path), _word(path.rpartition("/")[0] + "/" if "/" in path else ".")
        check = f"[ -f {file} ] || [ ! -e {file} ] || {{ echo 'It is not a plain file.'; exit 1; }}"
        data = content.encode(errors="replace") if isinstance(content, str) else content
        result = await self.run(f"{check}; mkdir -p -- {folder} && cat > {file}", stdin=data)
        if not result.ok:
            raise ToolError(f"Cannot write {path}: {result.text[-300:].strip()}")

    async def snapshot(self, selection: Selection | None = None) -> Snapshot:
        """Return the changes to the image, by default in the work directory.

        Processes are frozen meanwhile.
        """
        async with self._lock:
            return await self.capture(selection or Selection([self.image.workdir]))

    async def hand_over(self, selection: Selection | None = None) -> "Sandbox":
        """Stop this sandbox, and return a fresh one for grading that has only the selected changes.

        The caller must close both.
        """
        await self.stop()
        return await self.backend.start_grader(self.spec, self.image, [await self.snapshot(selection)])

    async def stop(self) -> None:
        """Kill every process. The files stay until `close`, for snapshots."""
        if self.is_running:
            self.is_running = False
            await self.proxy.close()
            await self.terminate()

    async def close(self) -> None:
        """Kill every process, and free the files and the slot.

        It finishes even if the caller is cancelled.
        """
        self.is_running = False
        closing = asyncio.gather(self.release(), self.proxy.close())
        if free := self._free_slot:
            self._free_slot = None
            closing.add_done_callback(lambda _: free())
        await asyncio.shield(closing)

    @property
    def base_env(self) -> dict[str, str]:
        """The variables that every command starts with: the image's, and over them the spec's."""
        return {**self.image.env, **self.spec.env}

    async def connect_to_own_name(self, host: str, port: int) -> socket.socket | None:
        """Connect to a port on the sandbox's loopback, if its /etc/hosts gives `host` such an address.

        The proxy calls this while a command is running. Returns None for any other host, and always if the
        sandbox has this machine's loopback. If nothing listens, it raises `OSError` or returns a socket that
        ends at once. A back end need not implement it: the proxy then knows only the names that were in the
        file when `route` ran.
        """
        return None

    async def read_threads(self) -> Threads:
        """Return the scheduler's times for each thread, by id. It is called while a command is running.

        A back end need not implement it: a command's `clock` then shows real time.
        """
        return {}

    async def prioritize(self, has_priority: bool) -> None:  # noqa: B027
        """Give the sandbox the processors before others, or stop that. A back end need not implement it."""

    def expect_another(self) -> None:  # noqa: B027
        """Say that more sandboxes like this one may follow. A back end may then start one ahead."""

    async def free_files(self, selection: Selection) -> None:  # noqa: B027
        """Free a stopped sandbox's files, of which only `selection` can be snapshotted afterwards.

        A back end that keeps files on disk need not implement it.
        """

    @abstractmethod
    async def put(self, snapshot: Snapshot) -> None:
        """Apply a snapshot, as root. Raises `BadSnapshot` if it does not go in."""

    @abstractmethod
    async def listen(self, accept: Accept) -> int:
        """Open a free port on the sandbox's loopback, whatever its network rule, and return its number.

        `accept` is given each connection, until the sandbox stops.
        """

    @abstractmethod
    async def ran_out_of_memory(self) -> bool:
        """Return whether the memory limit has killed a process so far."""

    @abstractmethod
    async def launch(self, agent_tree: Snapshot | None, beside: Self | None) -> None:
        """Start the sandbox. `Backend.start` describes the arguments."""

    @abstractmethod
    async def execute(self, command: CommandRequest) -> Result:
        """Run one command in the work directory. One that times out is killed, with its process group."""

    @abstractmethod
    async def capture(self, selection: Selection) -> Snapshot:
        """Write the selected changes with a `SnapshotWriter`. The sandbox may be running or stopped."""

    @abstractmethod
    async def terminate(self) -> None:
        """Kill every process, and keep the files for `capture`."""

    @abstractmethod
    async def release(self) -> None:
        """Free everything. This is also called after a `launch` that failed, and may be called twice."""


class Backend(ABC):
    """A way to make sandboxes. One object serves every thread and event loop of a process.

    A subclass sets `name`, and implements `check`, `prepare_image` and `create_sandbox`. If it has an
    `__init__`, that must call this one.
    """

    name: str
    """Names the back end in messages, and goes into the digest of a folder of tasks."""
    open_shares_loopback: bool = False
    """Whether a sandbox with an open network has this machine's own loopback."""

    def __init__(self) -> None:
        self._prepared: dict[Image, PreparedImage] = {}
        self._preparing: defaultdict[Image, threading.Lock] = defaultdict(threading.Lock)

    async def prepare(self, image: Image, *, again: bool = False) -> PreparedImage:
        """Build, pull or unpack an image, once in this process. Raises `ImageError` if that fails.

        With `again`, it looks for changes to the image a second time.
        """

        def once() -> PreparedImage:
            with self._preparing[image]:
                if again or image not in self._prepared:
                    with explaining_file_errors():
                        self._prepared[image] = self.prepare_image(image)
                        trim_cache()
                return self._prepared[image]

        if image in self._prepared and not again:
            return self._prepared[image]
        return await asyncio.to_thread(once)

    async def start(
        self,
        spec: SandboxSpec,
        image: PreparedImage | None = None,
        changes: Sequence[Snapshot] = (),
        agent_tree: Snapshot | None = None,
        *,
        beside: Sandbox | None = None,
        grades: Sequence[Snapshot] | None = None,
    ) -> Sandbox:
        """Start a sandbox. With `agent_tree`, the image with those changes is at /agent, read-only.

        With `beside`, a running sandbox of this back end, the two share one network and nothing else, and
        `spec.network` is ignored. Close the new sandbox first. With `grades`, it is a grader for that work.
        """
        if beside:
            if beside.backend.name != self.name or not beside.is_running:
                raise SandboxError(f"a sandbox can start only beside one that is running on {self.name}")
            spec = replace(spec, network=Network())
        if agent_tree:
            spec = replace(spec, env={**spec.env, "AGENT_ROOT": AGENT_ROOT})
        sandbox = self.create_sandbox(spec, image or await self.prepare(spec.image))
        sandbox.backend, sandbox.is_grader = self, grades is not None
        sandbox.work_bytes = sum(snapshot.size for snapshot in grades or ())
        sandbox._free_slot = await admit_episode()
        try:
            await sandbox.launch(agent_tree, beside)
            if spec.network.mode == "allowlist":
                await route(sandbox, sandbox.proxy)
            for snapshot in changes:
                await sandbox.put(snapshot)
        except BaseException:
            await sandbox.close()
            raise
        return sandbox

    async def start_grader(
        self,
        spec: SandboxSpec,
        image: PreparedImage,
        changes: Sequence[Snapshot],
        agent_tree: Snapshot | None = None,
        *,
        beside: Sandbox | None = None,
        later: Sequence[Snapshot] = (),
    ) -> Sandbox:
        """Start a sandbox for grading, with twice the disk limit in case the agent filled its own.

        It has room for the work in `later` too, which the caller will put in.

        Stopping it and taking its snapshots run none of its programs, which the agent may have replaced.
        """
        spec = replace(spec, limits=replace(spec.limits, disk_mb=2 * spec.limits.disk_mb))
        return await self.start(spec, image, changes, agent_tree, beside=beside, grades=[*changes, *later])

    @abstractmethod
    def check(self) -> None:
        """Raise `SandboxError`, with the remedy, if this back end cannot work here. Blocks."""

    def diagnostics(self) -> list[Diagnostic]:
        """Return what `gymwright doctor` should add about this machine, once `check` has passed. Blocks."""
        return []

    def clear_cache(self) -> None:
        """Forget the prepared images. A back end that stores them also removes them. Blocks."""
        self._prepared.clear()

    @abstractmethod
    def prepare_image(self, image: Image) -> PreparedImage:
        """Make an image ready to start, or raise `ImageError`. It is called in a thread, and may block."""

    @abstractmethod
    def create_sandbox(self, spec: SandboxSpec, image: PreparedImage) -> Sandbox:
        """Return a sandbox that has not been launched yet."""


@contextmanager
def explaining_file_errors() -> Iterator[None]:
    """Turn an `OSError` in preparing an image into an `ImageError` that gives the remedy."""
    try:
        yield
    except OSError as error:
        raise ImageError(
            f"cannot prepare the image: {error}; its files must be readable, "
            f"and {cache_folder()} writable (XDG_CACHE_HOME moves it)"
        ) from error


def _word(path: str) -> str:
    """Quote a path for the shell, and leave a leading `~/` to be expanded."""
    return f"~/{quote(path[2:])}" if path.startswith("~/") else quote(path)
