"""The rules that plant a bug. Each changes one place in a function, and leaves the rest of its text alone."""

import ast
import re
from collections.abc import Callable, Collection, Iterator
from itertools import pairwise
from typing import NamedTuple

from gymwright.synthesis.source import Function, Replacement, Source

Rule = Callable[[Source, ast.AST], Iterator[Replacement]]

_OPERATORS = {
    b"+": b"-", b"-": b"+", b"*": b"+", b"/": b"*", b"//": b"/", b"%": b"//", b"**": b"*",
    b"|": b"&", b"&": b"|", b"<<": b">>", b">>": b"<<", b"+=": b"=", b"-=": b"+=", b"*=": b"+=", b"|=": b"=",
    b"<": b"<=", b"<=": b"<", b">": b">=", b">=": b">", b"==": b"!=", b"!=": b"==",
    b"and": b"or", b"or": b"and", b"in": b"not in", b"not in": b"in", b"is": b"is not", b"is not": b"is",
}  # fmt: skip
_BETWEEN_OPERANDS = re.compile(rb"[\s)]*(.*?)[\s(]*", re.DOTALL)
_REMOVABLE = (ast.Assign, ast.AugAssign, ast.Delete, ast.Expr, ast.For, ast.If, ast.Raise, ast.While)
_SIMPLE = (ast.Assign, ast.AugAssign, ast.Expr, ast.If)


class Mutation(NamedTuple):
    """One edit of one function."""

    path: str
    function: str
    rule: str
    lines: range
    """The lines of the statement that it is in."""
    replacement: Replacement


def change_operator(source: Source, node: ast.AST) -> Iterator[Replacement]:
    """`a < b` becomes `a <= b`."""
    for left, right in pairwise(_operands(node)):
        found = _BETWEEN_OPERANDS.fullmatch(source.text, source.span(left)[1], source.span(right)[0])
        if found and found[1] in _OPERATORS:
            yield Replacement(*found.span(1), _OPERATORS[found[1]])


def change_constant(source: Source, node: ast.AST) -> Iterator[Replacement]:
    """A whole number goes up or down by one, and a Boolean flips."""
    if isinstance(node, ast.Constant) and isinstance(value := node.value, int):
        other = not value if isinstance(value, bool) else value + 1 if value != 1 else 0
        yield Replacement(*source.span(node), repr(other).encode())


def negate_condition(source: Source, node: ast.AST) -> Iterator[Replacement]:
    """`if a` becomes `if not a`, and the reverse."""
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not | ast.USub):
        yield Replacement(*source.span(node), re.sub(rb"^(not|-)\s*", b"", source.of(node)))
    elif isinstance(node, ast.If | ast.IfExp) and isinstance(node.test, ast.Attribute | ast.Call | ast.Name):
        yield Replacement(*source.span(node.test), b"not " + source.of(node.test))


def drop_condition(source: Source, node: ast.AST) -> Iterator[Replacement]:
    """`a and b`, or `a if c else b`, becomes one of its parts."""
    if isinstance(node, ast.BoolOp | ast.IfExp):
        for part in node.values if isinstance(node, ast.BoolOp) else (node.body, node.orelse):
            yield Replacement(*source.span(node), source.of(part))


def swap_operands(source: Source, node: ast.AST) -> Iterator[Replacement]:
    """`a - b` becomes `b - a`, and `f(a, b)` becomes `f(b, a)`."""
    is_ordered = isinstance(node, ast.BinOp | ast.Compare)
    parts = _operands(node) if is_ordered else node.args if isinstance(node, ast.Call) else []
    if len(parts) > 1 and not any(isinstance(part, ast.Starred) for part in parts[:2]):
        (start, gap), (gap_end, end) = map(source.span, parts[:2])
        yield Replacement(start, end, source.of(parts[1]) + source.text[gap:gap_end] + source.of(parts[0]))


def drop_call(source: Source, node: ast.AST) -> Iterator[Replacement]:
    """`f(a)` becomes `a`, and so does `a.f()` where its value is used."""
    for call in (each for each in ast.iter_child_nodes(node) if isinstance(each, ast.Call)):
        if isinstance(node, ast.Expr | ast.Raise):
            continue
        if isinstance(call.func, ast.Attribute) and len(call.args) != 1:
            yield Replacement(*source.span(call), source.of(call.func.value))
        elif len(call.args) == 1:
            yield Replacement(*source.span(call), source.of(call.args[0]))


def drop_argument(source: Source, node: ast.AST) -> Iterator[Replacement]:
    """A call loses its last argument."""
    if isinstance(node, ast.Call):
        given = sorted(source.span(each) for each in (*node.args, *(each.value for each in node.keywords)))
        if len(given) > 1:
            yield Replacement(given[-2][1], given[-1][1], b"")


def drop_statement(source: Source, node: ast.AST) -> Iterator[Replacement]:
    """An assignment, a call, a `raise`, an `if` or a loop goes."""
    for block in _blocks(node):
        for statement in block if len(block) > 1 else ():
            if isinstance(statement, _REMOVABLE):
                yield Replacement(*source.lines(statement), b"")


def swap_statements(source: Source, node: ast.AST) -> Iterator[Replacement]:
    """Two neighbouring statements change places."""
    for first, second in (pair for block in _blocks(node) for pair in pairwise(block)):
        (start, gap), (gap_end, end) = source.lines(first), source.lines(second)
        if isinstance(first, _SIMPLE) and isinstance(second, _SIMPLE) and gap <= gap_end:
            text = source.text
            yield Replacement(start, end, text[gap_end:end] + text[gap:gap_end] + text[start:gap])


def unwrap_block(source: Source, node: ast.AST) -> Iterator[Replacement]:
    """The body of a `try`, a `with` or an `if` takes its place."""
    if isinstance(node, ast.Try | ast.With | ast.If) and not source.of(node).startswith(b"elif"):
        body = source.text[source.lines(node.body[0])[0] : source.lines(node.body[-1])[1]]
        indent = rb"(?m)^[ \t]{%d}" % max(node.body[0].col_offset - node.col_offset, 0)
        yield Replacement(*source.lines(node), re.sub(indent, b"", body))


RULES: tuple[Rule, ...] = (
    change_operator,
    change_constant,
    negate_condition,
    drop_condition,
    swap_operands,
    drop_call,
    drop_argument,
    drop_statement,
    swap_statements,
    unwrap_block,
)


def mutations_of(path: str, source: Source, covered: Collection[int]) -> Iterator[Mutation]:
    """Yield each edit of a statement that the tests run. An edit may leave text that is not Python."""
    for name, function in source.functions():
        for node, statement in _nodes(function, function):
            lines = range(statement.lineno, (statement.end_lineno or 0) + 1)
            if any(line in covered for line in lines):
                for rule in RULES:
                    yield from (
                        Mutation(path, name, rule.__name__, lines, each) for each in rule(source, node)
                    )


def _nodes(node: ast.AST, statement: ast.stmt) -> Iterator[tuple[ast.AST, ast.stmt]]:
    """Yield each node with its statement, except in annotations, decorators, messages and f-strings."""
    yield node, statement
    for field, value in ast.iter_fields(node):
        if field not in ("annotation", "returns", "decorator_list", "exc"):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST) and not isinstance(child, ast.JoinedStr):
                    yield from _nodes(child, child if isinstance(child, ast.stmt) else statement)


def _operands(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.BinOp(left, _, right) | ast.AugAssign(left, _, right):
            return [left, right]
        case ast.Compare(left, _, others):
            return [left, *others]
        case ast.BoolOp(_, values):
            return values
    return []


def _blocks(node: ast.AST) -> Iterator[list[ast.stmt]]:
    """Yield each of a node's lists of statements, without a docstring."""
    for field in ("body", "orelse", "finalbody"):
        if isinstance(block := getattr(node, field, None), list):
            yield (
                block[1:]
                if field == "body" and isinstance(node, Function) and ast.get_docstring(node)
                else block
            )
