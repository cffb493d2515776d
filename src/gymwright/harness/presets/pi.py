"""pi, with its provider for chat completions. It runs on Bun, since an image may have no Node.js."""

import json
import re
from pathlib import Path

from gymwright.core.tools import ToolOutput
from gymwright.harness.presets.support import (
    IS_ARM,
    MODEL,
    NODE_MODULES,
    PATIENCE_MS,
    PROMPT,
    GatewayInfo,
    npm_install,
)
from gymwright.harness.task_tools import SERVER
from gymwright.sandbox.guest import HOME, Guest

VERSION = "1.11.0"
PROMPT_TOKENS = 2_000
HAS_MCP = True

_PACKAGE = "@earendil-works/pi-coding-agent"
_BUN = "@oven/bun-linux-aarch64" if IS_ARM else "@oven/bun-linux-x64"
_MARGIN = 4096
"""pi keeps replies out of this much of its window, so in a small one it would ask for a token at a time."""


def install(folder: Path) -> None:
    npm_install(folder, f"{_PACKAGE}@{VERSION}", f"{_BUN}@1.4.5")


def launch(gateway: GatewayInfo) -> Guest:
    quarter = gateway.context_tokens // 4  # pi's own figures would leave a small context no room
    model = {
        "id": MODEL,
        "contextWindow": gateway.context_tokens + _MARGIN,
        "maxTokens": min(16_384, quarter),
    }
    provider = {
        "baseUrl": gateway.openai_url,
        "apiKey": gateway.key,
        "api": "openai-completions",
        "models": [model],
    }
    compaction = {"reserveTokens": min(16_384, quarter + _MARGIN), "keepRecentTokens": min(20_000, quarter)}
    server = {
        "url": gateway.mcp_url,
        "headers": gateway.headers,
        "exposure": "direct",
        "timeout": PATIENCE_MS // 1000,
    }
    files = {
        "models.json": {"providers": {"gateway": provider}},
        "settings.json": {"compaction": compaction, "httpIdleTimeoutMs": PATIENCE_MS},
        "mcp.json": {"mcpServers": {SERVER: server} if gateway.has_tools else {}},
    }
    bun = f"{NODE_MODULES}/{_BUN}/bin/bun --no-env-file --config=/dev/null"  # it would read the task's own
    program = f"{bun} {NODE_MODULES}/{_PACKAGE}/dist/bundle/cli.js"
    return Guest(
        f"{program} --provider gateway --model {MODEL} --no-session --print < {PROMPT}",
        {
            "PI_CODING_AGENT_DIR": HOME,
            "PI_OFFLINE": "1",
            "DO_NOT_TRACK": "1",
            "BUN_RUNTIME_TRANSPILER_CACHE_PATH": "0",
        },
        {name: json.dumps(content) for name, content in files.items()},
    )


def has_failed(tool: str, output: ToolOutput) -> bool:
    if tool in ("write_file", "edit_file"):
        return not output.text.startswith("Successfully ")
    unread = tool == "view_file" and re.match(r"E[A-Z]+: |Offset \d+ is beyond end of file", output.text)
    return bool(unread) or output.text.startswith("Validation failed for tool ")
