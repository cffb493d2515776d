"""Joins this process's standard input and output to a bash in a sandbox."""

import asyncio
import os
import secrets
import signal
import sys
import termios
import threading
import tty
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import CancelledError
from contextlib import asynccontextmanager, closing, contextmanager, nullcontext, suppress
from shlex import quote

from gymwright.core.errors import GymwrightError
from gymwright.sandbox.errors import SandboxError, SandboxWrecked
from gymwright.sandbox.packing import Packer
from gymwright.sandbox.protocol import Sandbox
from gymwright.sandbox.snapshot import OWN_FOLDER
from gymwright.sandbox.streams import open_process

_HOME = f"{OWN_FOLDER}/terminal"
_START, _DEVICE = f"{_HOME}/start.sh", f"{_HOME}/device"
_PYTHON_PTY = 'python3 -c \'import pty, sys; pty.spawn(["bash", "-c", sys.argv[1]])\''


@asynccontextmanager
async def attached(sandbox: Sandbox, start_up: str) -> AsyncIterator[None]:
    """Run a bash on our standard input until it exits, and keep what it left running for the block.

    The bash runs `start_up` first. It has a terminal of its own if our input is one. Raises `GymwrightError`
    if the image lacks what that needs.
    """
    if sandbox.image.shell != "bash":
        raise GymwrightError("a shell needs bash, which this task's image lacks")
    with Packer() as packer:
        packer.folder(OWN_FOLDER)
        packer.folder(_HOME, 0o777)
        packer.files({_START: start_up.encode()}, 0o644)
    await sandbox.put(packer.snapshot)
    is_terminal, end = sys.stdin.isatty(), f"\0{secrets.token_hex(8)}".encode()
    shell = await _on_terminal(sandbox) if is_terminal else f"BASH_ENV={_START} bash -s"
    # A job in the background may keep the output open, so the shell's end is marked.
    reader, writer = await open_process(
        sandbox, f"{shell} 2>&1; printf '\\0%s' {end[1:].decode()}; sleep infinity"
    )
    with closing(writer):
        with _raw_terminal(sandbox) if is_terminal else nullcontext():
            _forward_input(writer)
            await _forward_output(reader, end)
        yield


async def _on_terminal(sandbox: Sandbox) -> str:
    """Return a command that runs an interactive bash on a new terminal. Bash cannot open one itself."""
    found = (await sandbox.run("type -P script || type -P python3")).text.strip()
    if not found:
        raise GymwrightError(
            "a terminal needs `script` or python3 in the image; pipe the commands in instead"
        )
    kind = quote(os.environ.get("TERM", "xterm"))
    inner = f"tty > {_DEVICE}; stty {_size()}; TERM={kind} HISTFILE= exec bash --rcfile {_START} -i"
    opener = "SHELL=$BASH script -q /dev/null -c" if found.endswith("/script") else _PYTHON_PTY
    return f"{opener} {quote(inner)}"


def _size() -> str:
    size = os.get_terminal_size(sys.stdin.fileno())
    return f"rows {size.lines or 24} cols {size.columns or 80}"


@contextmanager
def _raw_terminal(sandbox: Sandbox) -> Iterator[None]:
    """Pass every key on as it is, Ctrl-C too, and tell the sandbox's terminal of a new size."""
    loop, resizing = asyncio.get_running_loop(), set[asyncio.Task[None]]()

    async def resize() -> None:
        with suppress(SandboxError, SandboxWrecked):
            await sandbox.run(f'stty {_size()} < "$(< {_DEVICE})"')

    before = termios.tcgetattr(sys.stdin)
    loop.add_signal_handler(signal.SIGWINCH, lambda: resizing.add(asyncio.create_task(resize())))
    tty.setraw(sys.stdin, termios.TCSANOW)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)
        loop.remove_signal_handler(signal.SIGWINCH)


def _forward_input(writer: asyncio.StreamWriter) -> None:
    """Copy our input to a stream from a thread, since an event loop cannot wait for a plain file."""
    loop = asyncio.get_running_loop()

    async def send(data: bytes) -> None:
        if not data:
            writer.write_eof()
            return
        writer.write(data)
        await writer.drain()

    def copy() -> None:
        with suppress(OSError, RuntimeError, CancelledError):  # the shell has ended
            while True:
                data = os.read(sys.stdin.fileno(), 65536)
                asyncio.run_coroutine_threadsafe(send(data), loop).result()
                if not data:
                    return

    threading.Thread(target=copy, daemon=True).start()


async def _forward_output(reader: asyncio.StreamReader, end: bytes) -> None:
    held = b""
    with suppress(ConnectionError):
        while data := await reader.read(65536):
            shown, is_over, _ = (held + data).partition(end)
            cut = shown.rfind(end[:1])
            is_partial = not is_over and cut >= 0 and end.startswith(shown[cut:])
            shown, held = (shown[:cut], shown[cut:]) if is_partial else (shown, b"")
            assert sys.__stdout__
            sys.__stdout__.buffer.write(shown)
            sys.__stdout__.flush()
            if is_over:
                return
