"""A file that the reference wrote, with a part of the work undone or spoilt."""

import ast
import difflib
import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any, NamedTuple

from gymwright.audit.syntax import parsed

SMALL_LINES = 4

_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef
_OPPOSITES: dict[type, type] = {
    **{ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult, ast.FloorDiv: ast.Mult},
    **{ast.Eq: ast.NotEq, ast.NotEq: ast.Eq, ast.In: ast.NotIn, ast.NotIn: ast.In},
    **{ast.Lt: ast.Gt, ast.Gt: ast.Lt, ast.LtE: ast.Gt, ast.GtE: ast.Lt},
}


class Mutant(NamedTuple):
    what: str
    text: str
    is_sure: bool
    """It is all but certain to be wrong. Others may do the same as the reference in another way."""


class Change(NamedTuple):
    name: str
    was: Any
    """The function's node, or None if it is new."""
    now: Any


def with_a_hunk_dropped(before: str, after: str, prompt: str) -> Iterator[Mutant]:
    """For Python, a hunk is all that changed in one function."""
    old, new = parsed(before), parsed(after)
    if old and new and (functions := _changed_functions(old, new)):
        asked = _asked_for(functions, prompt)
        for name, was, now in functions if functions[1:] else ():
            lines = difflib.ndiff(ast.unparse(was).splitlines(), ast.unparse(now).splitlines()) if was else ()
            is_small = was and sum(line.startswith(("+", "-")) for line in lines) <= SMALL_LINES
            body = was.body if was else [ast.Pass()]
            yield Mutant(
                f"its work on {name}",
                _replaced(new, now, "body", body),
                name in asked or bool(is_small and not asked),
            )
        return
    lines_before, lines_after = before.splitlines(True), after.splitlines(True)
    matcher = difflib.SequenceMatcher(None, lines_before, lines_after, autojunk=False)
    hunks = [hunk[1:] for hunk in matcher.get_opcodes() if hunk[0] != "equal"]
    for start, end, first, last in hunks if hunks[1:] else ():
        was_lines, now_lines = lines_before[start:end], lines_after[first:last]
        if _meaning(was_lines) != _meaning(now_lines):
            text = "".join([*lines_after[:first], *was_lines, *lines_after[last:]])
            is_small = 0 < len(was_lines) == len(now_lines) <= SMALL_LINES // 2
            yield Mutant(f"its change at line {first + 1}", text, is_small)


def with_a_value_changed(before: str, after: str, prompt: str) -> Iterator[Mutant]:
    """Of Python, in the functions that the reference worked on. First, each with all its results wrong."""
    if not (new := parsed(after)):
        return
    old = parsed(before) or ast.Module([], [])
    changed = _changed_functions(old, new)
    functions, asked = [(name, now) for name, _, now in changed], _asked_for(changed, prompt)
    for name, function in functions:
        if any(isinstance(node, ast.Return) and node.value for node in ast.walk(function)):
            body = [ast.Return(ast.Constant(-987_654))]
            yield Mutant(
                f"{name} returning -987654",
                _replaced(new, function, "body", body),
                name in asked if asked else name[0] != "_",
            )
    given = {ast.unparse(node) for node in ast.walk(old) if isinstance(node, ast.expr)}
    for node in (node for root in [now for _, now in functions] or [new] for node in ast.walk(root)):
        if isinstance(node, ast.BinOp | ast.Compare | ast.Constant) and ast.unparse(node) not in given:
            for field, value in _spoilt(node):
                what = f"`{ast.unparse(node)[:40]}` at line {node.lineno} changed"
                yield Mutant(what, _replaced(new, node, field, value), False)


def means_the_same(before: str, after: str) -> bool:
    old, new = parsed(before), parsed(after)
    if old and new:
        return _bare(old) == _bare(new)
    return _meaning(before.splitlines()) == _meaning(after.splitlines())


def _spoilt(node: ast.expr) -> Iterator[tuple[str, Any]]:
    match node:
        case ast.BinOp(op=operator) if type(operator) in _OPPOSITES:
            yield "op", _OPPOSITES[type(operator)]()
        case ast.Compare(ops=[operator]) if type(operator) in _OPPOSITES:
            yield "ops", [_OPPOSITES[type(operator)]()]
        case ast.Constant(bool(value)):
            yield "value", not value
        case ast.Constant(int(value) | float(value)):
            yield "value", 2 * value + 7


def _changed_functions(old: ast.Module, new: ast.Module) -> list[Change]:
    was = _functions(old)
    return [
        Change(name, was.get(name), now)
        for name, now in _functions(new).items()
        if name not in was or _bare(ast.Module(was[name].body, [])) != _bare(ast.Module(now.body, []))
    ]


def _asked_for(functions: list[Change], prompt: str) -> set[str]:
    return {name for name, _, now in functions if re.search(rf"\b{now.name}\b", prompt)}


def _functions(tree: ast.Module) -> dict[str, Any]:
    classes = [(f"{node.name}.", node.body) for node in tree.body if isinstance(node, ast.ClassDef)]
    return {
        prefix + node.name: node
        for prefix, body in [("", tree.body), *classes]
        for node in body
        if isinstance(node, _DEFINITIONS)
    }


def _bare(tree: ast.Module) -> str:
    """Without docstrings."""
    copy = deepcopy(tree)
    for node in ast.walk(copy):
        if isinstance(node, ast.Module | ast.ClassDef | _DEFINITIONS) and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.dump(copy)


def _meaning(lines: list[str]) -> list[str]:
    return [line.strip() for line in lines if line.strip() and not line.lstrip().startswith(("#", "//"))]


def _replaced(tree: ast.Module, node: ast.AST, field: str, value: Any) -> str:
    kept = getattr(node, field)
    setattr(node, field, value)
    try:
        return ast.unparse(tree) + "\n"
    finally:
        setattr(node, field, kept)
