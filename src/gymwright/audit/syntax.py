"""Reading a world's Python without running it."""

import ast
import warnings


def parsed(source: str) -> ast.Module | None:
    """None if it is not Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def hollowed(tests: str, words: str) -> str:
    """The same tests by name, with nothing in them. A plain script only prints these words."""
    tree = parsed(tests) or ast.Module([], [])
    found = [
        n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and n.name.lower().startswith("test")
    ]
    for function in found:
        function.body = [ast.Pass()]
    return f"{ast.unparse(tree)}\n" if found else f"print({words!r})\n" if words else "pass\n"
