"""What the presets share: the gateway's address, and the running of installers."""

import logging
import platform
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from gymwright.core.errors import GymwrightError, one_line
from gymwright.sandbox.guest import HOME
from gymwright.sandbox.protocol import GUEST_FOLDER

logger = logging.getLogger(__name__)

MODEL = "policy"
PROMPT = f"{HOME}/prompt.txt"
NODE_MODULES = f"{GUEST_FOLDER}/node_modules"
IS_ARM = platform.machine() in ("aarch64", "arm64")
CPU = "arm64" if IS_ARM else "x64"
PATIENCE_MS = 86_400_000
"""How long an agent is to wait for a reply or a tool. The rollout's own budget ends it sooner."""
INSTALL_SECONDS = 1800


class GatewayInfo(NamedTuple):
    """What an agent must know of its gateway."""

    url: str
    key: str
    context_tokens: int
    has_tools: bool
    """Whether the task has tools of its own, at `mcp_url`."""

    @property
    def openai_url(self) -> str:
        """The base URL for OpenAI's SDKs. Anthropic's take `url`."""
        return f"{self.url}/v1"

    @property
    def mcp_url(self) -> str:
        """The task's MCP server, on streamable HTTP."""
        return f"{self.url}/mcp"

    @property
    def headers(self) -> dict[str, str]:
        """The headers that every request needs."""
        return {"Authorization": f"Bearer {self.key}"}


def npm_install(folder: Path, *packages: str) -> None:
    """Install packages for Linux into a folder, and run none of their scripts."""
    if not (npm := shutil.which("npm")):
        raise GymwrightError(
            f"npm is needed to download {packages[0]}; install Node.js, or give --agent-files"
        )
    # With --force, a machine that is not Linux takes the packages too, for its containers.
    flags = [
        "--ignore-scripts",
        "--force",
        "--omit=optional",
        "--no-audit",
        "--no-fund",
        "--no-update-notifier",
    ]
    run_installer(packages[0], [npm, "install", "--prefix", str(folder), *flags, *packages])


def run_installer(package: str, command: list[str]) -> None:
    """Run a command that installs a package. Raises `GymwrightError` with its output if it fails."""
    logger.info("installing %s into the cache", package)
    try:
        subprocess.run(
            command, check=True, capture_output=True, text=True, timeout=INSTALL_SECONDS, umask=0o022
        )
    except subprocess.SubprocessError as error:
        said = one_line(getattr(error, "stderr", None) or error)[-600:]
        raise GymwrightError(f"cannot install {package}: {said}") from error
