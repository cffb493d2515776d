"""The task's own tools as an MCP server for a command-line agent, and the record of that agent's calls."""

import asyncio
import re
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from gymwright.authoring.sandbox_tools import SandboxTools
from gymwright.authoring.tools import collect_tools
from gymwright.core.messages import Block, ImageBlock, JSONObject, encodable
from gymwright.core.tools import ToolOutput, ToolSpec, with_say
from gymwright.harness.history import ModelCall
from gymwright.harness.recorder import SUBMIT, Recorder
from gymwright.version import __version__

SERVER = "task"
"""The name under which agents know the server. They show it to the model, before each tool's name."""

_VERSIONS = ("2025-03-26", "2025-06-18", "2025-11-25")
_SANDBOX_TOOLS = {name: tool.spec.input_schema for name, tool in collect_tools([SandboxTools]).items()}
_OUR_TOOLS = {
    **dict.fromkeys(("bash", "shell", "shellcommand", "execcommand", "writestdin"), "bash"),
    **{"read": "view_file", "write": "write_file", "edit": "edit_file"},
}
_OUR_ARGUMENTS = {
    **dict.fromkeys(("cmd", "chars"), "command"),
    **{"filepath": "path", "oldstring": "old", "newstring": "new"},
}


def is_sandbox_tool(tool: ToolSpec) -> bool:
    """Return whether a tool is one of `SandboxTools`, for which a coding agent has tools of its own."""
    return tool.name in _SANDBOX_TOOLS and tool.input_schema == _SANDBOX_TOOLS[tool.name]


def as_sandbox_call(name: str, arguments: JSONObject) -> tuple[str, JSONObject]:
    """Return a call of an agent's shell or editor under the names of `SandboxTools`, which rubrics use."""
    if not (ours := _OUR_TOOLS.get(_letters(name).lower())):
        return name, arguments
    return ours, {_OUR_ARGUMENTS.get(_letters(key).lower(), key): value for key, value in arguments.items()}


HasFailed = Callable[[str, ToolOutput], bool]


def reports_error(tool: str, output: ToolOutput) -> bool:
    """Return whether a call failed, for an agent with no preset. A command's output could begin anyhow."""
    return output.is_error or (tool != "bash" and bool(re.match(r"(?i)\W*error\b", output.text)))


class TaskTools:
    """Answers MCP's messages, with no session, and passes its calls to the episode.

    The episode is also told of the calls that the agent ran itself, in their order, so that a rubric's
    checks on actions see both kinds.
    """

    def __init__(self, recorder: Recorder, model_calls: deque[ModelCall], has_failed: HasFailed) -> None:
        self._recorder, self._model_calls, self._has_failed = recorder, model_calls, has_failed
        episode = recorder.episode
        self.specs = [tool for tool in episode.tools if not is_sandbox_tool(tool)]
        self.specs = with_say(self.specs) if episode.info.converses else self.specs
        self._names = {
            _letters(f"{start}{SERVER}{tool.name}") for tool in self.specs for start in ("", "mcp")
        }
        self._turn = asyncio.Lock()

    async def answer(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """Return the reply to a JSON-RPC request."""
        parameters, reply = message.get("params") or {}, {"jsonrpc": "2.0", "id": message["id"]}
        match message["method"]:
            case "initialize":
                asked = parameters.get("protocolVersion")
                result: dict[str, Any] = {
                    "protocolVersion": asked if asked in _VERSIONS else _VERSIONS[-1],
                    "capabilities": {"tools": {}},
                    "serverInfo": {"name": SERVER, "version": __version__},
                }
            case "ping":
                result = {}
            case "tools/list":
                tools = [
                    {**t.model_dump(exclude={"input_schema"}), "inputSchema": t.object_schema}
                    for t in self.specs
                ]
                result = {"tools": tools}
            case "tools/call":
                output = await self._call(parameters["name"], parameters.get("arguments") or {})
                result = {"content": list(map(_content, output.blocks)), "isError": output.is_error}
            case _:
                return reply | {"error": {"code": -32601, "message": "Method not found"}}
        return reply | {"result": result}

    async def record_own_calls(self) -> None:
        """Tell the episode of the calls that the agent has run itself, once any call of ours has ended."""
        async with self._turn:
            await self._record_own_calls(has_ended=True)

    async def _call(self, name: str, arguments: JSONObject) -> ToolOutput:
        if name not in [tool.name for tool in self.specs]:
            return ToolOutput.of(f"There is no tool {name!r}.", is_error=True)
        async with self._turn:
            await self._record_own_calls(has_ended=False)  # first, since this call may end the episode
            self._recorder.has_unsaved_work = True  # an agent may also run commands that are no calls
            return await self._recorder.call(name, arguments)

    async def _record_own_calls(self, *, has_ended: bool) -> None:
        """Record the calls that the agent knew. If it has ended with no result for one, that one failed."""
        while self._model_calls:
            call, episode = self._model_calls.popleft(), self._recorder.episode
            if not (episode.workspace and call.is_known) or _letters(call.block.name) in self._names:
                continue
            name, arguments = as_sandbox_call(call.block.name, call.block.input)
            if name in [SUBMIT, *(tool.name for tool in self.specs)]:  # it must not pass for the task's
                name = f"agent_{name}"
            output = ToolOutput(blocks=[], is_error=has_ended)
            if call.result:
                output = ToolOutput(blocks=call.result.blocks, is_error=call.result.is_error)
                output.is_error = self._has_failed(name, output)
            await self._recorder.call(name, arguments, outside=output)


def _letters(name: str) -> str:
    """Return a name without its separators. Agents join a server's name to a tool's in various ways."""
    return re.sub(r"[\W_]", "", name)


def _content(block: Block) -> dict[str, str]:
    if isinstance(block, ImageBlock):
        return {"type": "image", "data": block.data, "mimeType": block.mimeType}
    return {"type": "text", "text": encodable(block.text)}
