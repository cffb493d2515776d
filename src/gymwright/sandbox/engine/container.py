"""Drives one container through the command line of Docker or Podman, and runs commands in it."""

import asyncio
import atexit
import json
import os
import re
import shutil
import subprocess
import threading
import uuid
from abc import ABC, abstractmethod
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from shlex import quote
from typing import IO, Any

from gymwright.core.errors import one_line
from gymwright.sandbox.clock import Threads, parse_threads
from gymwright.sandbox.command import KILLED, RESIDENT_SHELLS, CommandRequest, Output, Result
from gymwright.sandbox.errors import SandboxError, SandboxWrecked
from gymwright.sandbox.protocol import PreparedImage
from gymwright.sandbox.spec import MIB
from gymwright.utils.cache import cache_folder

ENGINE_TIMEOUT = 600.0
OWNER_LABEL = "gymwright.owner"

# It waits for its input to close. The second sweep is for a container that was still being made.
_CLEANUP_SCRIPT = """read -r _
for pause in 0 2; do
  sleep $pause
  found=$("$0" ps --all --quiet --filter "label=$1") && [ -n "$found" ] && "$0" rm --force --volumes $found
done
rm -rf -- "$2"
"""


class CommandLine:
    """Runs an engine's program, and makes sure that this process's containers end when it does."""

    def __init__(self, program: str) -> None:
        self.program = program
        self.live: set[str] = set()
        """The containers that may still exist."""
        self._label = ""
        self._cleaner: tuple[int, subprocess.Popen[bytes]] | None = None
        self._lock = threading.Lock()

    @property
    def label(self) -> str:
        """The label for new containers.

        Those that have it are removed when this process ends, even by SIGKILL.
        """
        with self._lock:
            if not self._cleaner or self._cleaner[0] != os.getpid():
                self._label = f"{OWNER_LABEL}={uuid.uuid4().hex}"
                self._folder = cache_folder("containers", self._label.partition("=")[2])
                command = ["sh", "-c", _CLEANUP_SCRIPT, self.program, self._label, str(self._folder)]
                cleaner = subprocess.Popen(
                    command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, cwd="/", start_new_session=True
                )
                self._cleaner = os.getpid(), cleaner
                atexit.register(self._stop_cleaner, *self._cleaner)
            return self._label

    def folder_for(self, container: str) -> Path:
        """Return a place for a container's files on this machine, which goes when this process does."""
        assert self.label
        return self._folder / container

    async def spawn(self, *words: str, stdin: Any = PIPE, limit: int = 65536) -> Process:
        """Start the engine's program with pipes, and return its process."""
        return await asyncio.create_subprocess_exec(
            self.program, *words, stdin=stdin, stdout=PIPE, stderr=PIPE, limit=limit, start_new_session=True
        )

    async def __call__(self, *words: str, stdin: bytes | IO[bytes] = b"") -> bytes:
        """Run the engine's program and return its output. Raises `SandboxError` if it fails or hangs."""
        process = await self.spawn(*words, stdin=PIPE if isinstance(stdin, bytes) else stdin)
        try:
            async with asyncio.timeout(ENGINE_TIMEOUT):
                output, errors = await process.communicate(stdin if isinstance(stdin, bytes) else None)
        except TimeoutError:
            raise SandboxError(f"{self.program} {words[0]} did not answer") from None
        finally:
            await end_process(process)
        if process.returncode:
            raise self.failure(words[0], errors)
        return output

    def _stop_cleaner(self, owner: int, cleaner: subprocess.Popen[bytes]) -> None:
        """At exit, end the clean-up process at once if no container is left for it to remove."""
        if owner == os.getpid() and not self.live:
            with cleaner:
                cleaner.kill()
            shutil.rmtree(self._folder, ignore_errors=True)

    def failure(self, what: str, errors: bytes) -> SandboxError:
        """Return the error for a sub-command that failed, with the end of what it printed."""
        return SandboxError(
            f"{self.program} {what} failed: {one_line(errors.decode(errors='replace'))[-500:]}"
        )


async def end_process(process: Process) -> None:
    """Kill a process, drain its pipes and wait for it."""
    with suppress(ProcessLookupError):
        process.kill()
    if process.stdin:
        process.stdin.close()
    for stream in (process.stdout, process.stderr):  # `wait` also waits for the pipes to be read
        with suppress(RuntimeError):  # by someone else
            while stream and await stream.read(65536):
                pass
    await process.wait()


# `cp` will not put a file where a folder is, or the reverse.
_IS_IN_THE_WAY = """path=${entry#?}
case $entry in
  -*) [ -e "$path" ] || [ -L "$path" ] ;;
  d*) [ -L "$path" ] || { [ -e "$path" ] && [ ! -d "$path" ]; } ;;
  *) [ -d "$path" ] ;;
esac"""
_LINGER = "while read -r _; do :; done"


class ShellDialect(ABC):
    """The scripts that run in a container, for bash or for an image that has only a POSIX shell."""

    take_script: str
    """Prints its process id, and runs a script from standard input, as any user can read a command line."""
    clear: str
    """Removes what is in a snapshot's way. It reads each of its paths after a mark for its kind."""

    @abstractmethod
    def script(self, command: CommandRequest, preamble: str, mark: str) -> bytes:
        """Return what `take_script` is to read: run the command, and then print `mark` and its status."""

    @abstractmethod
    def read_file(self, path: str, size: int) -> str:
        """Return shell text that prints the start of a file."""


class Bash(ShellDialect):
    """The scripts for bash. They use its builtins where they can, since the agent may replace programs."""

    take_script = """echo "$$"; IFS= read -r -d '' script; eval "$script" """
    # Only builtins run until the one `rm`, which may be about to remove itself.
    clear = f"""gone=()
while IFS= read -r -d '' entry; do {_IS_IN_THE_WAY} && gone+=("$path"); done
(( ${{#gone[@]}} )) && printf '%s\\0' "${{gone[@]}}" | xargs -0 rm -rf --; true"""

    def script(self, command: CommandRequest, preamble: str, mark: str) -> bytes:
        stdin = f"<(head -c {len(command.stdin)})" if command.stdin else "/dev/null"
        run = f"( {preamble}; exec bash -c {quote(command.text)} ) < {stdin} 2>&1"
        check = f"[[ ${{PIPESTATUS[*]}} = '0 0' ]] || exit {KILLED}"
        return f"{_marked(run, mark)}; {check}; {_LINGER}\0".encode(errors="replace")

    def read_file(self, path: str, size: int) -> str:
        return f"""{{ text=; IFS= read -r -d '' -n {size} text < {path}; printf %s "$text"; }}"""  # no fork


class Posix(ShellDialect):
    """The scripts for an image without bash."""

    take_script = """echo "$$"; IFS= read -r script; eval "$(printf %b "$script")" """
    clear = (
        "xargs -0 sh -c " + quote(f'for entry; do {_IS_IN_THE_WAY} && rm -rf -- "$path"; done; true') + " sh"
    )

    def script(self, command: CommandRequest, preamble: str, mark: str) -> bytes:
        stdin = f"head -c {len(command.stdin)}" if command.stdin else ":"
        run = f"{stdin} | ( {preamble}; exec sh -c {quote(command.text)} ) 2>&1"
        line = f"{_marked(run, mark)}; {_LINGER}".replace("\\", r"\\").replace("\n", r"\n")
        return f"{line}\n".encode(errors="replace")

    def read_file(self, path: str, size: int) -> str:
        return f"head -c {size} {path}"


SHELLS = {"bash": Bash(), "sh": Posix()}


def _marked(run: str, mark: str) -> str:
    """Return shell text that runs `run`, and then prints the mark and a three-digit exit status."""
    return f"{{ {run}; printf '{mark}%03d' $?; }} | cat"


NETWORK_FILES = ("/etc/hosts", "/etc/hostname", "/etc/resolv.conf")
"""The engine mounts these from outside the container's layer."""
MAX_NETWORK_FILE_BYTES = MIB

_LOADING_VARIABLES = ("BASH_ENV", "LD_LIBRARY_PATH", "LD_PRELOAD", "PERL5LIB", "PERL5OPT")
# Version 2 of cgroups, and then version 1.
_MEMORY_EVENTS = """for file in /sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control; do
  while read -r line; do echo "$line"; done < $file
done"""
_THREAD_TIMES = """for thread in /proc/[0-9]*/task/*; do
  [ "${thread##*/}" != 1 ] && read -r state < "$thread/stat" && read -r times < "$thread/schedstat" &&
    set -- ${state##*) } && echo "${thread##*/} $1 ${37} $times"
done"""


class Container:
    """One container. Its process 1 is a shell that kills on request, which needs no fork."""

    def __init__(self, engine: CommandLine, image: PreparedImage) -> None:
        self.name = f"gymwright-{uuid.uuid4().hex[:16]}"
        self.network_files: dict[str, bytes] = {}
        """What each of `NETWORK_FILES` held at the start."""
        self.engine, self._image = engine, image
        self.shell = SHELLS[image.shell]
        self._attached: Process | None = None
        self._beside: Container | None = None
        self._killed_by_engine: asyncio.Task[bool] | None = None
        self._lock = asyncio.Lock()

    async def start(self, flags: Sequence[str], beside: "Container | None" = None) -> None:
        """Run the container, in the network of `beside` if that is given.

        Raises `SandboxError` on failure.
        """
        words = ["run", "--interactive", "--name", self.name, "--label", self.engine.label, *flags]
        words += "--pull never --log-driver none --no-healthcheck --stop-signal KILL".split()
        words += self._joining(beside) if beside else ["--add-host", "sandbox:127.0.0.1"]
        if not beside or self.engine.program == "podman":  # Docker gives it the other's name
            words += ["--hostname", "sandbox"]
        program, *arguments = RESIDENT_SHELLS[self._image.shell]
        words += [
            "--user",
            "0",
            "--workdir",
            "/",
            "--entrypoint",
            program,
            self._image.handle.name,
            *arguments,
        ]
        self._beside = beside
        self.engine.live.add(self.name)
        self._attached = await self.engine.spawn(*words, limit=2 * MAX_NETWORK_FILE_BYTES)
        if not await self.tell("exec 2>/dev/null; LC_ALL=C", ENGINE_TIMEOUT):
            assert self._attached.stderr
            with suppress(ProcessLookupError):
                self._attached.kill()
            raise self.engine.failure("run", await self._attached.stderr.read(4000))
        self._killed_by_engine = asyncio.create_task(self._watch_for_kill(self._attached))
        self.network_files = await self.read_network_files()

    async def _watch_for_kill(self, attached: Process) -> bool:
        """Wait for the container to end, and return whether the engine killed it. It forgets that soon."""
        await attached.wait()
        span = ["--since", "10m", "--until", datetime.now(UTC).isoformat()]
        with suppress(SandboxError):
            return bool(
                await self.engine("events", *span, f"--filter=container={self.name}", "--filter=event=kill")
            )
        return True

    def _stop_watching(self) -> None:
        watching, self._killed_by_engine = self._killed_by_engine, None
        if watching:
            watching.cancel()

    def exec_words(self, user: str = "0") -> list[str]:
        """Return the start of a command line that runs a program of the system's in the container.

        The image's variables may name folders that the agent can write to, so they do not choose the program.
        """
        variables = [f"PATH=/usr/bin:/bin:{self._image.env['PATH']}"]
        variables += [f"{name}=" for name in _LOADING_VARIABLES if name in self._image.env]
        return ["exec", "--interactive", "--user", user, *(f"--env={pair}" for pair in variables), self.name]

    def shell_words(self, script: str, user: str = "0") -> list[str]:
        """Return the engine's arguments to run a script with the image's shell."""
        return [*self.exec_words(user), self._image.shell, "-c", script]

    async def read_network_files(self) -> dict[str, bytes]:
        """Return the text of each of `NETWORK_FILES` that can be read. With bash, no program is run."""
        found = {}
        for path in NETWORK_FILES:
            if (text := await self.read_network_file(path)) is None:
                break
            found[path] = text
        return found

    async def read_network_file(self, path: str) -> bytes | None:
        """Return the text of one of `NETWORK_FILES`, or None if process 1 does not answer."""
        return await self.ask(f"[ -f {path} ] && {self.shell.read_file(path, MAX_NETWORK_FILE_BYTES)}")

    async def write_network_file(self, path: str, content: bytes) -> None:
        """Write one of `NETWORK_FILES` in place, since the engine's `cp` cannot replace a mount."""
        text = quote(os.fsdecode(content.replace(b"\0", b"")))
        await self.tell(f"[ -f {path} ] && printf %s {text} > {path}", ENGINE_TIMEOUT)

    async def tell(self, script: str, seconds: float = 10) -> bool:
        """Have process 1 run a script, and return whether it finished in time."""
        return await self.ask(script, seconds) is not None

    async def ask(self, script: str, seconds: float = 10) -> bytes | None:
        """Have process 1 run a script, and return what it prints. Returns None if it does not answer."""
        assert self._attached and self._attached.stdin and self._attached.stdout
        mark = uuid.uuid4().hex
        async with self._lock:
            with suppress(OSError, EOFError, RuntimeError, asyncio.LimitOverrunError):
                self._attached.stdin.write(os.fsencode(f"printf '<{mark}'; {script}; echo '{mark}>'\n"))
                output = await asyncio.wait_for(self._attached.stdout.readuntil(f"{mark}>".encode()), seconds)
                return output.partition(f"<{mark}".encode())[2].removesuffix(f"{mark}>".encode())
        return None

    async def read_threads(self) -> Threads:
        """Return the scheduler's times for each thread, or none if process 1 does not answer."""
        return parse_threads((await self.ask(_THREAD_TIMES) or b"").decode(errors="replace"))

    async def counts_memory_kills(self) -> bool:
        """Return whether the running container's cgroup has killed a process for want of memory."""
        return bool(re.search(rb"^oom_kill [1-9]", await self.ask(_MEMORY_EVENTS) or b"", re.MULTILINE))

    async def state(self) -> dict[str, Any]:
        """Return the `State` object of the engine's `inspect`."""
        return dict(json.loads(await self.engine("inspect", "--format", "{{json .State}}", self.name)))

    async def check_alive(self) -> None:
        """Return if process 1 answers. Otherwise raise `SandboxError` or `SandboxWrecked`, by the cause.

        Process 1 can be killed from inside, as by a limit on its CPU time, so its exit status proves nothing.
        A kill counts as coming from outside only if the engine made it.
        """
        if await self.tell(":", 30):
            return
        state = await self.state()
        if state["Running"] and self._attached and self._attached.returncode is not None:
            raise SandboxError("the engine's client was killed")
        if not state["Running"] and self._killed_by_engine and await asyncio.shield(self._killed_by_engine):
            raise SandboxError("the sandbox was killed from outside")
        raise SandboxWrecked("the container's first process was broken")

    async def stop(self) -> None:
        """Kill the container at once. Its files stay."""
        self._stop_watching()
        await self.engine("stop", "--time=0" if self.engine.program == "podman" else "-t=0", self.name)

    async def remove(self) -> None:
        """Remove the container and its volumes, if it was ever started."""
        self._stop_watching()
        if attached := self._attached:
            self._attached = None
            await self._delete()
            await end_process(attached)
        shutil.rmtree(self.engine.folder_for(self.name), ignore_errors=True)

    async def _delete(self) -> None:
        with suppress(SandboxError):  # it may never have been made; the cleaner has the last word
            await self.engine("rm", "--force", "--volumes", self.name)
            self.engine.live.discard(self.name)
            # Podman will not remove a container while another is in its network.
            if (other := self._beside) and not other._attached and other.name in self.engine.live:
                await other._delete()

    def _joining(self, other: "Container") -> list[str]:
        """Return the flags to share a network. The engine would share `NETWORK_FILES` too, writable."""
        flags = ["--network", f"container:{other.name}"]
        (folder := self.engine.folder_for(self.name)).mkdir(mode=0o700, parents=True)
        for path, content in other.network_files.items():
            (copy := folder / path.rpartition("/")[2]).write_bytes(content)
            copy.chmod(0o644)
            flags += ["--volume", f"{copy}:{path}"]
        return flags


EXEC_TIMEOUT = 60


class Execution:
    """One command in a container, as an `exec`.

    When an `exec` ends, Podman may drop its last output, and closes the pipe that a server in the background
    still writes to. So ours marks the command's end in the output, and lasts for as long as the pipe is in
    use.
    """

    _client: Process

    def __init__(self, container: Container) -> None:
        self._engine, self._container = container.engine, container
        self._mark = uuid.uuid4().hex
        self._leader = b""

    async def start(self, command: CommandRequest, preamble: str) -> bool:
        """Start the command, and return whether it started. `preamble` is shell text to run first."""
        self._command = command
        shell = self._container.shell
        self._client = await self._engine.spawn(*self._container.shell_words(shell.take_script, command.user))
        assert self._client.stdin and self._client.stdout
        self._client.stdin.write(shell.script(command, preamble, self._mark) + command.stdin)
        with suppress(TimeoutError, ValueError):
            self._leader = (await asyncio.wait_for(self._client.stdout.readline(), EXEC_TIMEOUT)).strip()
        return self._leader.isdigit()

    async def failure(self) -> SandboxError:
        """Return the error that says why the command did not start."""
        assert self._client.stderr
        with suppress(ProcessLookupError):
            self._client.kill()
        return self._engine.failure("exec", self._leader + await self._client.stderr.read(4000))

    async def result(self) -> Result:
        """Wait for the command, and kill it if it times out.

        Raises `SandboxError` if the client is killed.
        """
        output = Output(self._command.output_bytes)
        reading = asyncio.create_task(self._read_into(output))
        try:
            has_ended = await self._command.clock.wait(reading)
        finally:
            reading.cancel()
            await asyncio.wait([reading])
        if not has_ended:
            await self._container.tell(f"kill -KILL -{int(self._leader)}")
            return output.result(KILLED, timed_out=True)
        if (status := reading.result()) < 0:
            raise SandboxError("the engine's client was killed")
        return output.result(status)

    async def aclose(self) -> None:
        """End the engine's client. What the command left in the background keeps running."""
        if hasattr(self, "_client"):
            await end_process(self._client)

    async def _read_into(self, output: Output) -> int:
        """Read the command's output up to the mark, and return its exit status."""
        assert self._client.stdout
        mark, held = self._mark.encode(), b""
        try:
            while data := await self._client.stdout.read(65536):
                before, found, status = (held + data).partition(mark)
                if found and len(status) >= 3:
                    held = before
                    return int(status[:3]) if status[:3].isdigit() else KILLED
                held += data
                output.add(held[: -len(mark) - 3])  # the mark may come in pieces
                held = held[-len(mark) - 3 :]
        finally:
            output.add(held)
        return await self._client.wait()  # the command killed the shell around it
