"""The SDK's CLI toolset. Its tools have the SDK's names and schemas, so a model moves between the two."""

import base64
import inspect
import posixpath
from collections.abc import Callable, Iterable
from functools import partial
from shlex import join, quote
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict

from gymwright.authoring import tools
from gymwright.authoring.tools import tool
from gymwright.core.errors import DeclarationError, ToolError
from gymwright.core.tools import ToolOutput
from gymwright.openreward.sandboxes import CommandFailed, FileTransferError
from gymwright.sandbox import Sandbox
from gymwright.utils.concurrency import run_in_thread


async def download_text(sandbox: Any, path: str, encoding: str = "utf-8") -> str:
    """Return the text of a file in a sandbox."""
    return str(await _called(sandbox.download, path), encoding)


async def upload_text(sandbox: Any, path: str, content: str, *, ensure_trailing_newline: bool = True) -> None:
    """Write text to a file in a sandbox. Raises `CommandFailed` if that fails."""
    content += "\n" * (ensure_trailing_newline and not content.endswith("\n"))
    encoded = base64.b64encode(content.encode(errors="surrogateescape")).decode()
    await _called(sandbox.check_run, f"printf %s {encoded or quote('')} | base64 -d > {quote(path)}")


async def _called(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a method of either kind of sandbox."""
    if inspect.iscoroutinefunction(method):
        return await method(*args, **kwargs)
    return await run_in_thread(partial(method, *args, **kwargs))


class Toolset(tools.Toolset):
    """The SDK's base class for tools on an environment's sandbox."""

    def __init__(self, env: Any, sandbox_attr: str = "sandbox") -> None:
        super().__init__(env, sandbox_attr)
        if self.sandbox is None:
            raise DeclarationError(f"{type(self).__name__} needs the environment to set self.{sandbox_attr}")

    @classmethod
    def name(cls) -> str:
        """Return the name by which a client asks for it."""
        return cls.__name__


class _Params(BaseModel):
    model_config = ConfigDict(
        extra="forbid", json_schema_extra=lambda schema: schema.pop("description", None)
    )


class BashParams(_Params):
    """The arguments of `bash`."""

    command: str
    timeout: float | None = None


class GlobParams(_Params):
    """The arguments of `glob`."""

    pattern: str
    path: str | None = None


class GrepParams(_Params):
    """The arguments of `grep`."""

    pattern: str
    path: str | None = None
    include: str | None = None


class LSParams(_Params):
    """The arguments of `ls`."""

    path: str = "."
    ignore: list[str] | None = None


class ReadParams(_Params):
    """The arguments of `read`."""

    file_path: str
    offset: int | None = None
    limit: int | None = None


class WriteParams(_Params):
    """The arguments of `write`."""

    file_path: str
    content: str


class EditParams(_Params):
    """The arguments of `edit`."""

    file_path: str
    old_string: str
    new_string: str
    replace_all: bool = False


class MultiEditParams(_Params):
    """The arguments of `multi_edit`."""

    file_path: str
    edits: list[dict[str, Any]]


class TodoItem(_Params):
    """One entry of the agent's list of things to do."""

    content: str
    status: Literal["pending", "in_progress", "completed"] = "pending"
    priority: Literal["low", "medium", "high"] = "medium"
    id: str | None = None


class TodoWriteParams(_Params):
    """The arguments of `todo_write`."""

    todos: list[TodoItem]


class CLIToolset(Toolset):
    """A shell, seven tools for files, and a list of things to do, on the environment's `sandbox`."""

    sandbox: Any
    root: str | None = None
    """Where commands run and relative paths start. The environment's `workspace_root` overrides it."""
    bash_timeout: ClassVar[float | None] = None
    """Seconds for a command whose call gives none. By default 300."""
    max_bash_timeout: ClassVar[float | None] = None
    bash_max_bytes: ClassVar[int | None] = None
    """How much of a command's output is shown. By default 50,000."""

    def __init__(self, env: Any = None, sandbox_attr: str = "sandbox", root: str | None = None) -> None:
        super().__init__(env, sandbox_attr)
        if isinstance(self.sandbox, Sandbox):
            raise DeclarationError(
                "CLIToolset is for the SDK's sandboxes; use SandboxTools with start_sandbox"
            )
        self.root = root or getattr(env, "workspace_root", None) or self.root
        self.todos: list[dict[str, Any]] = []

    @classmethod
    def name(cls) -> str:
        return "cli"

    @tool
    async def bash(self, params: BashParams) -> ToolOutput:
        """Run a command in a new bash. Files and background processes persist. `timeout` is in seconds."""
        asked = params.timeout if params.timeout and params.timeout > 0 else self.bash_timeout
        seconds = min(filter(None, [asked, self.max_bash_timeout]), default=None)
        limits = {"timeout": seconds, "max_bytes": self.bash_max_bytes}
        return await self._run(params.command, **{name: value for name, value in limits.items() if value})

    @tool
    async def glob(self, params: GlobParams) -> ToolOutput:
        """List the files beneath `path` whose names match a pattern, such as `*.py` or `src/**/*.py`."""
        pattern = params.pattern.removeprefix("./").replace("**/", "*")
        test = (
            ["-path", pattern if pattern[:1] == "/" else f"*/{pattern}"]
            if "/" in pattern
            else ["-name", pattern]
        )
        return await self._run(f"{join(['find', self._path(params.path), '-type', 'f', *test])} | sort")

    @tool
    async def grep(self, params: GrepParams) -> ToolOutput:
        """Show the lines that match a pattern, in the files beneath `path` whose names match `include`."""
        only = [f"--include={params.include}"] if params.include else []
        return await self._run(join(["grep", "-rnH", *only, "--", params.pattern, self._path(params.path)]))

    @tool
    async def ls(self, params: LSParams) -> ToolOutput:
        """List a folder, without the names that match a pattern in `ignore`."""
        ignored = [f"--ignore={pattern}" for pattern in params.ignore or ()]
        return await self._run(join(["ls", "-la", *ignored, self._path(params.path)]))

    @tool
    async def read(self, params: ReadParams) -> ToolOutput:
        """Show a file with line numbers: at most `limit` lines, from the line `offset`."""
        first = max(params.offset or 1, 1)
        last = first + params.limit - 1 if params.limit and params.limit > 0 else "$"
        file = quote(self._path(params.file_path))
        output = await self._run(f": < {file} && [ ! -d {file} ] && cat -n {file} | sed -n '{first},{last}p'")
        return output.model_copy(update={"is_error": bool(output.metadata and output.metadata["exit_code"])})

    @tool
    async def write(self, params: WriteParams) -> ToolOutput:
        """Create a file and the folders above it, or replace all of the file."""
        path = self._path(params.file_path)
        await _called(self.sandbox.run, f"mkdir -p {quote(posixpath.dirname(path))}")
        await self._save(path, params.content, ensure_trailing_newline=True)
        return ToolOutput.of(f"Wrote {params.file_path}.")

    @tool
    async def edit(self, params: EditParams) -> ToolOutput:
        """Replace a piece of a file. `old_string` must stand in it exactly once, unless `replace_all`."""
        return await self._edit(params.file_path, [params])

    @tool
    async def multi_edit(self, params: MultiEditParams) -> ToolOutput:
        """Make several edits of one file, in order, or none if one fails. Each has the keys of `edit`."""
        try:
            edits = [EditParams(**{**edit, "file_path": params.file_path}) for edit in params.edits]
        except ValueError:
            raise ToolError("Each edit has old_string and new_string, and perhaps replace_all.") from None
        return await self._edit(params.file_path, edits)

    @tool
    async def todo_write(self, params: TodoWriteParams) -> ToolOutput:
        """Replace your list of things to do, and show it."""
        self.todos = [todo.model_dump() for todo in params.todos]
        lines = [f"[{todo.status}, {todo.priority}] {todo.content}" for todo in params.todos]
        return ToolOutput.of("\n".join(lines) or "The list is empty.", metadata={"todos": self.todos})

    def _path(self, path: str | None) -> str:
        """Return a path from the root, in a form that no program takes for an option."""
        return posixpath.join(self.root or ".", path or "")

    async def _run(self, command: str, **limits: float) -> ToolOutput:
        start = f"cd {quote(self.root)} || exit\n" if self.root else ""
        result = await _called(self.sandbox.run, start + command, **limits)
        notes = " (the output was cut short)" * result.truncated + " (it ran out of time)" * result.timed_out
        return ToolOutput.of(
            f"{result.output}\n\n(exit {result.return_code}){notes}",
            metadata={"output": result.output, "exit_code": result.return_code},
        )

    async def _edit(self, name: str, edits: Iterable[EditParams]) -> ToolOutput:
        try:
            text = str(await _called(self.sandbox.download, self._path(name)), errors="surrogateescape")
        except FileTransferError as error:
            raise ToolError(str(error)) from None
        for edit in edits:
            count = text.count(edit.old_string) if edit.old_string else 0
            if not count or (count > 1 and not edit.replace_all):
                raise ToolError(
                    f"{edit.old_string!r:.200} stands in {name} {count} times. Nothing was changed."
                )
            text = text.replace(edit.old_string, edit.new_string)
        await self._save(self._path(name), text, ensure_trailing_newline=False)
        return ToolOutput.of(f"Edited {name}.")

    async def _save(self, path: str, text: str, *, ensure_trailing_newline: bool) -> None:
        try:
            await upload_text(self.sandbox, path, text, ensure_trailing_newline=ensure_trailing_newline)
        except CommandFailed as failure:
            raise ToolError(f"Cannot write {path}: {str(failure).splitlines()[-1]:.300}") from None


BUILTIN_TOOLSETS = {CLIToolset.name(): CLIToolset}
