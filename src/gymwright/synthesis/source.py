"""Finds the functions of a Python file, and changes parts of its text without reformatting the rest."""

import ast
import warnings
from collections.abc import Collection, Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

Function = ast.FunctionDef | ast.AsyncFunctionDef


class Replacement(NamedTuple):
    """New text for a range of a file's bytes."""

    start: int
    end: int
    text: bytes


class Source:
    """A parsed file. One that this Python cannot parse, or that is not UTF-8, has no statements."""

    def __init__(self, text: bytes) -> None:
        self.text = text
        self._starts = [0, *accumulate(map(len, text.splitlines(keepends=True)))]
        try:
            with warnings.catch_warnings(action="ignore"):
                self.tree = ast.parse(text.decode())
        except (SyntaxError, ValueError, RecursionError):
            self.tree = ast.Module([], [])

    def functions(self, scope: ast.AST | None = None, prefix: str = "") -> Iterator[tuple[str, Function]]:
        """Yield each function and method with its qualified name. A nested function is part of its own."""
        for node in ast.iter_child_nodes(scope or self.tree):
            if isinstance(node, Function):
                yield prefix + node.name, node
            elif isinstance(node, ast.stmt | ast.excepthandler):
                yield from self.functions(
                    node, f"{prefix}{node.name}." if isinstance(node, ast.ClassDef) else prefix
                )

    def span(self, node: ast.expr | ast.stmt) -> tuple[int, int]:
        """Return where a node starts and ends."""
        end = self._starts[(node.end_lineno or 1) - 1] + (node.end_col_offset or 0)
        return self._starts[node.lineno - 1] + node.col_offset, end

    def lines(self, node: ast.stmt) -> tuple[int, int]:
        """Return where a statement's first line starts, with its decorators, and where its last ends."""
        first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        return self._starts[first - 1], self._starts[node.end_lineno or first]

    def of(self, node: ast.expr | ast.stmt) -> bytes:
        """Return a node's text."""
        return self.text[slice(*self.span(node))]

    def replaced(self, replacements: Iterable[Replacement]) -> bytes:
        """Return the text with these replacements, which must not overlap."""
        text = self.text
        for start, end, new in sorted(replacements, reverse=True):
            text = text[:start] + new + text[end:]
        return text

    def without(self, names: Collection[str]) -> bytes:
        """Return the text without the functions and methods that have these bare names."""
        replacements = []
        for scope in (node for node in ast.walk(self.tree) if isinstance(node, ast.Module | ast.ClassDef)):
            gone = [node for node in scope.body if isinstance(node, Function) and node.name in names]
            for node in gone:
                start, end = self.lines(node)
                blank = len(before := self.text[:start]) - len(before.rstrip(b"\r\n"))
                ending = len(b"\r\n" if before.endswith(b"\r\n") else b"\n")
                is_last = node is gone[-1] and gone == scope.body
                filler = b" " * node.col_offset + b"pass\n" if is_last else b""
                replacements.append(Replacement(start - max(blank - ending, 0), end, filler))
        return self.replaced(replacements)


def edited_functions(before: bytes, after: bytes) -> set[str]:
    """Return the qualified names of the functions that differ between two versions of a file."""
    old, new = (
        {(name, ast.dump(node)) for name, node in Source(text).functions()} for text in (before, after)
    )
    return {name for name, _ in old ^ new}
