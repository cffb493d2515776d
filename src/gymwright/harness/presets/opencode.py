"""OpenCode, with its provider for chat completions."""

import json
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
from gymwright.sandbox.command import exports
from gymwright.sandbox.guest import HOME, Guest

VERSION = "1.19.5"
PROMPT_TOKENS = 8_000
HAS_MCP = True

_PACKAGE = f"opencode-linux-{CPU}"
_SWITCHED_OFF = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "SHARE")
_SUCCESSES = {
    "view_file": r"<path>|\w+ read successfully",
    "write_file": "Wrote file successfully",
    "edit_file": "Edit applied successfully",
}


def install(folder: Path) -> None:
    npm_install(folder, f"{_PACKAGE}@{VERSION}")


def launch(gateway: GatewayInfo) -> Guest:
    limit = {"context": gateway.context_tokens, "output": min(32_000, gateway.context_tokens // 4)}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": gateway.openai_url, "apiKey": gateway.key, "timeout": False},
        "models": {MODEL: {"limit": limit}},
    }
    server = {"type": "remote", "url": gateway.mcp_url, "headers": gateway.headers, "timeout": PATIENCE_MS}
    config = {
        "permission": "allow",
        "share": "disabled",
        "snapshot": False,
        "enabled_providers": ["gateway"],
        "provider": {"gateway": provider},
        "mcp": {SERVER: server | {"oauth": False}} if gateway.has_tools else {},
    }
    env = {f"OPENCODE_DISABLE_{name}": "1" for name in _SWITCHED_OFF}
    # Only these variables can move its own files, but the commands that it runs must see the image's.
    moved = {f"XDG_{name}_HOME": f"{HOME}/{name.lower()}" for name in ("CONFIG", "DATA", "STATE", "CACHE")}
    moved["BASH_ENV"] = restore = f"{HOME}/restore.sh"
    names = " ".join(moved)
    command = f"""echo 'unset {names}' > {restore}; declare -p {names} >> {restore} 2> /dev/null
echo '. "${{BASH_ENV:-/dev/null}}"' >> {restore}
{exports(moved)} SHELL=$BASH {NODE_MODULES}/{_PACKAGE}/bin/opencode run --model gateway/{MODEL} < {PROMPT}"""
    return Guest(command, env | {"OPENCODE_CONFIG_CONTENT": json.dumps(config)})


def has_failed(tool: str, output: ToolOutput) -> bool:
    if tool in _SUCCESSES:
        return not re.match(_SUCCESSES[tool], output.text)
    return bool(re.match(r"The \w+ tool was called with invalid arguments", output.text))
