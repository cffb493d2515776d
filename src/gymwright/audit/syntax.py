"""Reading a world's Python without running it."""

import ast
import builtins
import keyword
import re
import warnings
from collections.abc import Sequence

_CALLED = re.compile(r"(?<![\w.])([A-Za-z]\w*)\((?!s\))")


def parsed(source: str) -> ast.Module | None:
    """None if it is not Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def defined_in(source: str) -> list[str]:
    """Its top-level functions and classes."""
    body = tree.body if (tree := parsed(source)) else []
    return [
        node.name for node in body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
    ]


def called_in(prompt: str) -> list[str]:
    names = dict.fromkeys(_CALLED.findall(prompt))
    return [name for name in names if not (keyword.iskeyword(name) or hasattr(builtins, name))][:10]


def stubs(names: Sequence[str]) -> str:
    return "".join(f"def {name}(*args, **kwargs):\n    pass\n\n\n" for name in names) or "pass\n"


def hollowed(tests: str, words: str) -> str:
    """The same tests by name, with nothing in them. A plain script only prints these words."""
    tree = parsed(tests) or ast.Module([], [])
    found = [
        n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and n.name.lower().startswith("test")
    ]
    for function in found:
        function.body = [ast.Pass()]
    if found:
        return f"{ast.unparse(tree)}\n"
    return f"print({words!r})\n" if words else "pass\n"
