"""OpenAI's Codex, which speaks Responses."""

import re
from pathlib import Path

from gymwright.core.tools import ToolOutput
from gymwright.harness.presets.support import (
    CPU,
    MODEL,
    NODE_MODULES,
    PATIENCE_MS,
    PROMPT,
    GatewayInfo,
    npm_install,
)
from gymwright.harness.task_tools import SERVER
from gymwright.sandbox.guest import HOME, Guest

VERSION = "0.177.4"
PROMPT_TOKENS = 10_000
HAS_MCP = True

_PACKAGE = f"@openai/codex-linux-{CPU}"


def install(folder: Path) -> None:
    npm_install(folder, f"{_PACKAGE}@npm:@openai/codex@{VERSION}-linux-{CPU}")


def launch(gateway: GatewayInfo) -> Guest:
    config = f"""
model = "{MODEL}"
model_provider = "gateway"
model_context_window = {gateway.context_tokens}
check_for_update_on_startup = false
web_search = "disabled"
analytics.enabled = false
feedback.enabled = false

[model_providers.gateway]
name = "gateway"
base_url = "{gateway.openai_url}"
experimental_bearer_token = "{gateway.key}"
wire_api = "responses"
stream_idle_timeout_ms = {PATIENCE_MS}
"""
    tools = f"""
[mcp_servers.{SERVER}]
url = "{gateway.mcp_url}"
http_headers.Authorization = "Bearer {gateway.key}"
required = true
startup_timeout_sec = 600
tool_timeout_sec = {PATIENCE_MS // 1000}
"""
    flags = "--skip-git-repo-check --dangerously-bypass-approvals-and-sandbox"
    command = f"{NODE_MODULES}/{_PACKAGE}/vendor/*/bin/codex exec {flags} - < {PROMPT}"
    return Guest(command, {"CODEX_HOME": HOME}, {"config.toml": config + tools * gateway.has_tools})


def has_failed(tool: str, output: ToolOutput) -> bool:
    return bool(re.match(r"failed to parse function arguments|\w+ failed: |unable to ", output.text))
