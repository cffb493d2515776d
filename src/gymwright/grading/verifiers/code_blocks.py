"""The Python in a reply."""

import re
import textwrap

_FENCED = re.compile(
    r"```(?P<language>\w*)[ \t]*\r?\n(?P<code>.*?)(?:```(?=[ \t]*$)|\Z)", re.MULTILINE | re.DOTALL
)
_STATEMENT = re.compile(r"^(?![\s#)\]}]|$|import |from |def |async def |class |@|[A-Z_]+ = )", re.MULTILINE)


def code_in(message: str, name: str) -> str:
    """The last fenced block that defines the name, after earlier ones that only import and define."""
    blocks = [
        textwrap.dedent(block["code"])
        for block in _FENCED.finditer(message)
        if block["language"].lower() in ("", "python", "py", "python3")
    ]
    top = re.escape(name.partition(".")[0])
    defines = re.compile(rf"^(?:(?:def|class) {top}\b|{top} *=)", re.MULTILINE)
    if not (defining := [number for number, code in enumerate(blocks) if defines.search(code)]):
        # It may be a body, which goes on from a prelude.
        return found[-1]["code"] if (found := list(_FENCED.finditer(message))) else message
    earlier = [
        code for code in blocks[: defining[-1]] if not (defines.search(code) or _STATEMENT.search(code))
    ]
    return "\n".join([*earlier, blocks[defining[-1]]])
