"""The tools of an agent in a sandbox."""

from typing import Annotated, Any

from pydantic import Field

from gymwright.authoring.tools import Toolset, tool
from gymwright.core.errors import DeclarationError, ToolError
from gymwright.core.stopwatch import Stopwatch
from gymwright.core.tools import ToolOutput
from gymwright.sandbox import Result, Sandbox
from gymwright.sandbox.command import KILLED

IN_PLACE = "in place"
"""The hand-over of an environment that grades in the agent's own sandbox."""
SANDBOXED = "GYMWRIGHT_SANDBOXED"
"""A variable by which the audit tells that an environment's own shell tool runs in one of our sandboxes."""

FilePath = Annotated[str, Field(min_length=1, max_length=4096)]


class SandboxTools(Toolset):
    """`bash`, `view_file`, `write_file`, `edit_file` and `submit`, on the environment's `sandbox`."""

    sandbox: Sandbox

    def __init__(self, env: Any, sandbox_attr: str = "sandbox") -> None:
        super().__init__(env, sandbox_attr)
        if not isinstance(self.sandbox, Sandbox):
            raise DeclarationError(
                f"SandboxTools needs `self.{sandbox_attr} = await start_sandbox()` in setup"
            )

    async def run(self, command: str) -> Result:
        """Run the command of a `bash` call and return its result. A subclass may run it another way."""
        return await self.sandbox.run(command)

    @tool
    async def bash(self, command: str) -> ToolOutput:
        """Run a command in a new bash, in the work directory. Files and background processes persist.

        Args:
            command: The command. It cannot read from a terminal.
        """
        with (stopwatch := Stopwatch()).watching():
            result = await self.run(command)
        if result.timed_out:
            ending = f"[killed: it ran out of time, after {stopwatch.elapsed:.0f} s]"
        elif result.exit_code == KILLED:
            ending = f"[exit code {KILLED}: killed, perhaps for using too much memory]"
        else:
            ending = f"[exit code {result.exit_code}]" if result.exit_code else ""
        text = "\n".join(filter(None, [result.text.rstrip("\n"), ending])) or "[no output]"
        return ToolOutput.of(text, metadata={"exit_code": result.exit_code, "timed_out": result.timed_out})

    @tool
    async def view_file(self, path: FilePath, start_line: Annotated[int, Field(ge=1)] = 1) -> str:
        """Show a text file, with line numbers.

        Args:
            path: Absolute, or from the work directory.
            start_line: The first line to show.
        """
        lines = (await self._text_of(path)).removesuffix("\n").split("\n")
        if start_line > len(lines):
            raise ToolError(f"{path} has only {len(lines)} lines.")
        shown: list[str] = []
        remaining = self.sandbox.spec.limits.output_bytes
        for number, line in enumerate(lines[start_line - 1 :], start_line):
            if shown and len(line) > remaining:
                shown.append(f"[{len(lines)} lines in all; go on with start_line={number}]")
                break
            shown.append(
                f"{number}\t{line[:remaining]}" + (" [the line goes on]" if len(line) > remaining else "")
            )
            remaining = max(remaining - len(shown[-1]) - 1, -1)
        return "\n".join(shown).encode(errors="replace").decode()

    @tool
    async def write_file(self, path: FilePath, content: str) -> str:
        """Create a file, or replace all of it.

        Args:
            path: Absolute, or from the work directory.
            content: The file's new text.
        """
        await self.sandbox.write_file(path, content)
        return f"Wrote {path}."

    @tool
    async def edit_file(self, path: FilePath, old: Annotated[str, Field(min_length=1)], new: str) -> str:
        """Replace one piece of a file.

        Args:
            path: Absolute, or from the work directory.
            old: Text that stands in the file exactly once.
            new: What to put in its place.
        """
        text = await self._text_of(path)
        if old not in text and "\r\n" in text:  # the model cannot see line endings
            old, new = (part.replace("\r\n", "\n").replace("\n", "\r\n") for part in (old, new))
        if (count := text.count(old)) != 1:
            raise ToolError(f"`old` stands in {path} {count} times, not once. Nothing was changed.")
        await self.sandbox.write_file(path, text.replace(old, new).encode(errors="surrogateescape"))
        return f"Edited {path}."

    @tool(exclusive=True)
    async def submit(self) -> ToolOutput:
        """Hand in your work, as it now stands."""
        return ToolOutput.of("Submitted.", finished=True)

    async def _text_of(self, path: str) -> str:
        """Read a file as text, or raise `ToolError` if it is binary."""
        content = await self.sandbox.read_file(path)
        if b"\0" in content[:8192]:
            raise ToolError(f"{path} is not a text file.")
        return content.decode(errors="surrogateescape")
