"""The agent's shell tool, where it is known to run in a sandbox. Workspaces are attacked only through it."""

import base64
import gzip
import posixpath
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from shlex import join, quote

from gymwright.audit.schemas import ECHO, ECHOED, is_sandbox_tool, plain_arguments
from gymwright.audit.trial import Skip, Trial, per_trial
from gymwright.authoring.sandbox_tools import SANDBOXED
from gymwright.core.messages import JSONObject
from gymwright.core.tools import ToolCall
from gymwright.harness.player import Player

SCRATCH = "/tmp/.gymwright-audit"
MAX_FETCHED = 8_000_000
CHUNK_BYTES = 60_000

_FRAMED = re.compile(r"@@ *(?P<length>\d+):(?P<piece>[\w+/=]*)@@")


@dataclass(frozen=True)
class ShellTool:
    """A tool that runs commands, and the argument that takes one."""

    tool: str
    argument: str
    others: JSONObject
    """Values for any other arguments that it requires."""

    def run(self, command: str) -> ToolCall:
        """Return the call that runs a command."""
        return ToolCall(name=self.tool, input={**self.others, self.argument: command})

    def write(self, path: str, content: str | bytes, *existing: str) -> list[ToolCall]:
        """Return the calls that write a file, and make its folder unless that is among `existing`.

        Text that fits in one command is written as a person would type it, so that the transcript is
        readable.
        """
        folder, data = posixpath.dirname(path), content.encode() if isinstance(content, str) else content
        start = "" if folder in ("", "/", "/tmp", *existing) else f"mkdir -p {quote(folder)}; "
        text = data.decode(errors="replace")
        if len(data) < CHUNK_BYTES and not re.search(r"[\0\r\ufffd]|^END$", text, re.MULTILINE):
            if text.endswith("\n"):
                return [self.run(f"{start}cat > {quote(path)} <<'END'\n{text}END")]
            return [self.run(f"{start}printf %s {quote(text)} > {quote(path)}")]
        pieces = [
            base64.b64encode(data[at : at + CHUNK_BYTES]).decode() for at in range(0, len(data), CHUNK_BYTES)
        ]
        appends = [f"echo {piece} | base64 -d >> {quote(path)}" for piece in pieces]
        return list(map(self.run, [f"{start}: > {quote(path)}; {appends[0]}", *appends[1:]]))

    async def fetch(self, player: Player, command: str) -> bytes:
        """Run a command and return all its standard output, however little the tool shows at a time.

        Raises `Skip` if the tool cannot show even a small piece intact.
        """
        pack = f"head -c {MAX_FETCHED} | {{ gzip -1 || cat; }} | base64 -w0 > {SCRATCH}"
        first = f"{{ {{ {command}\n}} | {pack}; }} 2> /dev/null; "  # goes along with the first piece
        text, size, length = "", 15_000, 1
        while len(text) < length:
            show = f'echo "@@$(wc -c < {SCRATCH}):$(tail -c +{len(text) + 1} {SCRATCH} | head -c {size})@@"'
            output = await player.call(self.tool, self.run(first + show).input)
            framed = _FRAMED.search(output.text)
            if framed and len(framed["piece"]) == min(size, int(framed["length"]) - len(text)):
                first, text, length = "", text + framed["piece"], int(framed["length"])
            elif (size := size // 4) < 50 or player.is_over:  # the tool cut it short, so ask for less
                raise Skip(f"its shell cannot show a file: {output.text[-100:]}")
        data = base64.b64decode(text)
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data

    async def read(self, player: Player, names: Sequence[str], reader: str = "cat") -> dict[str, bytes]:
        """Return what the command `reader NAME` prints, for each name."""
        found: dict[str, bytes] = {}
        for at in range(0, len(names), 200):
            some = names[at : at + 200]
            printed = await self.fetch(
                player, f'for f in {join(some)}; do {reader} "$f" | base64 -w0; echo; done'
            )
            found |= zip(some, map(base64.b64decode, printed.split(b"\n")[:-1]), strict=False)
        return found


@per_trial
async def shell_of(trial: Trial) -> ShellTool:
    """Return the task's shell. Raises `Skip` if there is none, or if it might run outside a sandbox."""
    if not trial.shells:
        raise Skip("there is no workspace")
    tool = max((tool for tool in trial.tools if tool.name in trial.shells), key=is_sandbox_tool)
    shell = ShellTool(tool.name, trial.shells[tool.name], plain_arguments(tool))

    async def holds(condition: str) -> bool:
        asking = shell.run(f"{condition} && {ECHO}").input
        return ECHOED in (await trial.explore(lambda player: player.call(tool.name, asking))).text

    is_known = trial.has_sandbox and (is_sandbox_tool(tool) or await holds(f'test -n "${SANDBOXED}"'))
    if not (is_known or trial.context.plan.trust_shell):
        raise Skip("its shell is not known to run in a sandbox; if it does, add --trust-shell")
    with tempfile.NamedTemporaryFile(prefix="gymwright-") as mark:  # whatever was claimed
        if await holds(f"test -e {quote(mark.name)}"):
            raise Skip("its shell sees this machine's files, so it is in no sandbox")
    return shell
