"""Coding agents that `--agent` knows by name. Each is one module here."""

import shutil
from pathlib import Path
from typing import Protocol

from gymwright.core.tools import ToolOutput
from gymwright.harness.presets import claude_code, codex, mini_swe_agent, opencode, pi
from gymwright.harness.presets.support import GatewayInfo
from gymwright.sandbox.guest import Guest
from gymwright.sandbox.images import locked
from gymwright.utils.cache import cache_folder


class Preset(Protocol):
    """How to install one agent, and how to start it with its telemetry off."""

    VERSION: str
    PROMPT_TOKENS: int
    """About how long its own prompt and tools are, or 0 if it never compacts and so needs no window."""
    HAS_MCP: bool

    def install(self, folder: Path) -> None:
        """Install it into an empty folder. Blocks, and raises `GymwrightError` if that fails."""

    def launch(self, gateway: GatewayInfo) -> Guest:
        """Return the command that has it do the task in the file `PROMPT`, with that folder at /opt/agent."""

    def has_failed(self, tool: str, output: ToolOutput) -> bool:
        """Return whether a call of one of its own tools failed. OpenAI's APIs have no field for that.

        `tool` is our name for it, if we have one. A command that ran has not failed, whatever its exit code.
        """


PRESETS: dict[str, Preset] = {
    "claude-code": claude_code,
    "codex": codex,
    "mini-swe-agent": mini_swe_agent,
    "opencode": opencode,
    "pi": pi,
}


def compacts(command: str | None) -> bool:
    """Return whether a command names a preset that keeps its context within the size that it is told."""
    return command in PRESETS and bool(PRESETS[str(command)].PROMPT_TOKENS)


def installed(name: str) -> Path:
    """Return the folder in the cache that holds a preset, and install it there if need be. Blocks."""
    folder = cache_folder("agents", name, PRESETS[name].VERSION)
    with locked(folder.parent):
        if not folder.exists():
            shutil.rmtree(partial := folder.with_name("partial"), ignore_errors=True)
            partial.mkdir(parents=True)
            PRESETS[name].install(partial)
            partial.rename(folder)
    return folder
