"""An episode that a person plays, in its sandbox's shell or by typing calls."""

import asyncio
import json
import re
import secrets
import shlex
import socket
import sys
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, closing, suppress
from typing import Any, TextIO

from gymwright.audit.schemas import hand_in_tools, parameters, required
from gymwright.cli.output import grading_lines
from gymwright.core.episode import Episode
from gymwright.core.errors import GymwrightError, one_line
from gymwright.core.logs import for_terminal
from gymwright.core.messages import flatten, text_of
from gymwright.core.outcome import Outcome
from gymwright.core.secrets import masked
from gymwright.core.tools import ToolOutput, ToolSpec, with_say
from gymwright.sandbox import Snapshot
from gymwright.sandbox.terminal import attached
from gymwright.sandbox.workspace import Workspace

Opener = Callable[[], AbstractAsyncContextManager[Episode]]
"""Gives a started episode, as the person first found theirs."""

IN_SANDBOX = """This is the task's sandbox. `grade` grades a copy of it, and `exit` the original.
`prompt` shows the task, `tools` lists its tools, and `call TOOL name=value` calls one."""
WITH_TOOLS = """Call a tool as `TOOL name=value`. `tools` lists them, and `prompt` shows the task.
`grade [MESSAGE]` or the end of the input ends the episode, and grades it."""

_FUNCTIONS = """unset BASH_ENV
[[ $- == *i* ]] && {{ [[ -f ~/.bashrc ]] && . ~/.bashrc; PS1='task:\\w\\$ '; }}
_gymwright() {{
  local link status
  exec {{link}}<> /dev/tcp/127.0.0.1/{port} || return
  printf '%s\\0' {key} "$#" "$@" >&$link
  read -r status <&$link; cat <&$link; exec {{link}}>&-
  return "${{status:-1}}"
}}
grade() {{ _gymwright grade "$@"; }}
prompt() {{ _gymwright prompt; }}
tools() {{ _gymwright tools; }}
call() {{ _gymwright call "$@"; }}
"""


class ByHand:
    """Carries out what a person types. `message` is the final message, unless they give another."""

    def __init__(self, episode: Episode, another: Opener, output: TextIO, message: str = "") -> None:
        self._episode, self._another, self._output, self._message = episode, another, output, message
        tools = with_say(episode.tools) if episode.info.converses else episode.tools
        self._tools = {tool.name: tool for tool in tools}
        self._calls: list[tuple[Snapshot, str, dict[str, Any]]] = []
        """Each call from the sandbox's shell, with the files that it found."""
        self._prompt = text_of(flatten(episode.messages))
        """The instruction of the present step."""

    async def play(self) -> Outcome:
        """Play until the input ends or the episode does, print how it was graded, and return that."""
        workspace = self._episode.workspace
        if sys.stdin.isatty():
            self._print(f"{self._prompt}\n\n{IN_SANDBOX if workspace else WITH_TOOLS}\n")
        if workspace:
            await self._play_in(workspace)
        else:
            await self._play_with_tools()
        outcome = await _hand_in(self._episode, self._message)
        self._print("\n".join(grading_lines(outcome)))
        return outcome

    def _print(self, text: str) -> None:
        print(for_terminal(masked(text)), file=self._output, flush=True)

    async def _play_with_tools(self) -> None:
        while not self._episode.outcome:
            if sys.stdin.isatty():
                print("> ", end="", file=self._output, flush=True)
            if not (line := await _read_line()):
                return
            word, _, rest = line.strip().partition(" ")
            if word in ("grade", "exit") and word not in self._tools:
                self._message = rest or self._message
                return
            if word and not word.startswith("#"):
                is_ours = word in ("prompt", "tools") and word not in self._tools
                self._print((await self._answer([word]) if is_ours else await self._call(word, rest)).text)

    async def _play_in(self, workspace: Workspace) -> None:
        key, serving = secrets.token_hex(16), set[asyncio.Task[None]]()

        async def serve(connection: socket.socket) -> None:
            reader, writer = await asyncio.open_connection(sock=connection, limit=2**22)

            async def word() -> str:
                return (await reader.readuntil(b"\0"))[:-1].decode(errors="replace")

            with closing(writer), suppress(OSError, EOFError, ValueError, asyncio.LimitOverrunError):
                if await word() == key:  # the sandbox may have this machine's loopback
                    output = await self._answer([await word() for _ in range(int(await word()))])
                    writer.write(f"{output.is_error:d}\n{for_terminal(masked(output.text))}\n".encode())
                    await writer.drain()

        port = await workspace.listen(lambda connection: serving.add(asyncio.create_task(serve(connection))))
        async with attached(workspace.sandbox, _FUNCTIONS.format(port=port, key=key)):
            for task in serving:
                task.cancel()
            await _hand_in(self._episode, self._message)  # while any service that they started is running

    async def _answer(self, words: Sequence[str]) -> ToolOutput:
        match words:
            case ["prompt"]:
                return ToolOutput.of(self._prompt)
            case ["tools"]:
                return ToolOutput.of("\n".join(map(_usage, self._tools.values())) or "There are no tools.")
            case ["grade", *message]:
                self._message = " ".join(message) or self._message
                return await self._grade_a_copy()
            case ["call", name, *given]:
                is_one_value = len(given) == 1 and not re.match(r"\w+=", given[0])
                return await self._call(name, given[0] if is_one_value else shlex.join(given))
        return ToolOutput.of("Write `call TOOL name=value`.", is_error=True)

    async def _call(self, name: str, given: str) -> ToolOutput:
        try:
            if name not in self._tools:
                raise ValueError(f"there is no tool {name}; there is {', '.join(self._tools) or 'none'}")
            arguments = _arguments(self._tools[name], given)
        except ValueError as error:
            return ToolOutput.of(f"Error: {error}", is_error=True)
        if workspace := self._episode.workspace:
            self._calls.append((await workspace.save(), name, arguments))
        steps = workspace and workspace.steps_left()
        output = await self._episode.call(name, arguments)
        if workspace and not output.finished and workspace.steps_left() != steps:
            self._prompt = output.text
        paid = "" if output.reward is None or output.finished else f"\n(reward {output.reward:g})"
        return ToolOutput.of("Error: " * output.is_error + output.text + paid, is_error=output.is_error)

    async def _grade_a_copy(self) -> ToolOutput:
        """Grade the present files in another episode, so that the person can go on. No process is copied."""
        assert self._episode.workspace
        try:
            state = await self._episode.workspace.save()
            async with self._another() as copy:
                assert copy.workspace
                for earlier, name, arguments in self._calls:
                    await copy.workspace.restore(earlier)
                    await copy.call(name, arguments)
                await copy.workspace.restore(state)
                outcome = await _hand_in(copy, self._message)
        except GymwrightError as error:
            return ToolOutput.of(f"Error: {error}", is_error=True)
        return ToolOutput.of("\n".join(grading_lines(outcome)), is_error=outcome.kind == "invalid")


async def _hand_in(episode: Episode, message: str) -> Outcome:
    if not (episode.outcome or episode.info.grades_at_end or episode.terminal):
        for tool in hand_in_tools(episode.tools)[:1]:
            await episode.call(tool.name)
    return await episode.finish(message)


def _read_line() -> Awaitable[str]:
    """Read a line on a thread that Ctrl-C need not wait for."""
    line = Future[str]()

    def read() -> None:
        with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as unbuffered:  # a buffer has a lock
            line.set_result(unbuffered.readline().decode(errors="replace"))

    threading.Thread(target=read, daemon=True).start()
    return asyncio.wrap_future(line)


def _usage(tool: ToolSpec) -> str:
    names = [f"{name}=" if name in required(tool) else f"[{name}=]" for name in parameters(tool)]
    return f"{' '.join([tool.name, *names])}\n    {one_line(tool.description)}".rstrip()


def _arguments(tool: ToolSpec, given: str) -> dict[str, Any]:
    """Read a JSON object, `name=value` pairs, or a tool's only argument. Raises `ValueError`."""
    schemas, needed = parameters(tool), required(tool) or list(parameters(tool))

    def value(name: str, text: str) -> Any:
        with suppress(ValueError):
            return text if schemas.get(name, {}).get("type") == "string" else json.loads(text)
        return text

    if re.match(r'\{\s*["}]', given):
        return dict(json.loads(given))
    if given and len(needed) == 1 and given.lstrip("'").partition("=")[0] not in schemas:
        return {needed[0]: value(needed[0], given)}
    pairs = [word.partition("=") for word in shlex.split(given)]
    if not all(equals for _, equals, _ in pairs):
        raise ValueError(f"write it as {_usage(tool).splitlines()[0]}")
    return {name: value(name, text) for name, _, text in pairs}
