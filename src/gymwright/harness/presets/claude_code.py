"""Anthropic's Claude Code, which speaks Messages. It may not be redistributed, so the user installs it."""

import json
from pathlib import Path

from gymwright.core.errors import GymwrightError
from gymwright.core.tools import ToolOutput
from gymwright.harness.presets.support import CPU, MODEL, NODE_MODULES, PATIENCE_MS, PROMPT, GatewayInfo
from gymwright.harness.task_tools import SERVER
from gymwright.sandbox.guest import HOME, Guest

VERSION = "2.1.358"
PROMPT_TOKENS = 21_000
HAS_MCP = True

_PACKAGE = f"@anthropic-ai/claude-code-linux-{CPU}"
_MARGIN = 13_000
"""It compacts this long before a reply would no longer fit, so in a small window it would at every turn."""


def install(folder: Path) -> None:
    raise GymwrightError(
        "Claude Code comes under Anthropic's own terms, so install it yourself with "
        f"`npm install --prefix claude --ignore-scripts {_PACKAGE}@{VERSION}`, and add `--agent-files claude`"
    )


def launch(gateway: GatewayInfo) -> Guest:
    server = {"type": "http", "url": gateway.mcp_url, "headers": gateway.headers}
    env = {
        "ANTHROPIC_BASE_URL": gateway.url,
        "ANTHROPIC_AUTH_TOKEN": gateway.key,
        "ANTHROPIC_MODEL": MODEL,
        "CLAUDE_CONFIG_DIR": HOME,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(gateway.context_tokens + _MARGIN),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(min(32_000, gateway.context_tokens // 4)),
        "API_TIMEOUT_MS": str(PATIENCE_MS),
        "ENABLE_TOOL_SEARCH": "false",  # which relies on Anthropic's server to load tools
        "IS_SANDBOX": "1",  # or it refuses to skip its prompts for permission as root
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        "DISABLE_AUTOUPDATER": "1",
    }
    flags = f"--permission-mode bypassPermissions --mcp-config {HOME}/mcp.json"
    servers = json.dumps({"mcpServers": {SERVER: server} if gateway.has_tools else {}})
    return Guest(f"{NODE_MODULES}/{_PACKAGE}/claude {flags} --print < {PROMPT}", env, {"mcp.json": servers})


def has_failed(tool: str, output: ToolOutput) -> bool:
    return output.is_error and not (tool == "bash" and output.text.startswith("Exit code "))
