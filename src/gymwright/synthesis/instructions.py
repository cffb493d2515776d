"""Writes a task's instruction from how its tests fail. It names neither the edit nor its place."""

import ast
import copy
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gymwright.core.messages import user_turn
from gymwright.grading.guard.python.instrument import is_equality_call
from gymwright.models import Policy, Request
from gymwright.synthesis.source import Function, Source
from gymwright.tasks.repair.runs import Failure

BUG_OPENING = "The Python project in /app has a bug. Find it and fix it; hidden tests will check your work."
BUGS_OPENING = "The Python project in /app has several bugs. Fix them all; hidden tests will check your work."
MAX_ERROR_LINES = 6
MAX_ERROR_CHARACTERS = 500
MIN_TELLING_LINE = 12

_ASK = """Write the bug report that a user of a Python project would file. Say what they did, what happened
and what they expected, with a short example. Do not mention tests, and do not say where the bug is or how to
fix it. Reply with the report alone.

What goes wrong:

{report}

For your understanding only, this is the fix:

```diff
{diff}```"""


class Symptom(NamedTuple):
    """One failing test, described for the agent."""

    text: str
    is_whole: bool
    """Whether it shows the expected value."""


def symptom_of(failures: Mapping[str, Failure], tests: Mapping[str, Source]) -> Symptom | None:
    """Describe the shortest of these failing tests, or return None if none has a function of its own.

    `tests` are the project's test files. The test is shown as far as the statement that fails. If no other
    case fails, its expected value is left out, or writing that value into the code would pass.
    """
    found = [
        (name, failure, _up_to(function, failure.line))
        for name, failure in sorted(failures.items())
        if failure.path and failure.line and failure.path in tests
        for _, function in tests[failure.path].functions()
        if function.lineno <= failure.line <= (function.end_lineno or 0)
    ]
    if not found:
        return None
    name, failure, function = min(found, key=lambda each: len(ast.unparse(each[2])))
    error, parameters, line = _shortened(failure.error), dict(failure.parameters), failure.line or 0
    # Classes that inherit one test are one case.
    cases = {(each.path, shown.name, *each.parameters.items()) for _, each, shown in found}
    if hidden := (len(cases) == 1 and _hide_expected(function, line)):
        parameters.pop(ast.unparse(hidden), None)
        error = "AssertionError" if error.startswith("AssertionError") else error
    module, *classes, _ = name.partition("[")[0].split("::")
    place = f"`{module}`" + "".join(f", in the class `{each}`" for each in classes[-1:])
    given = ", ".join(f"`{key} = {value}`" for key, value in parameters.items())
    code = "\n".join([*_imports(tests[failure.path or ""], function), ast.unparse(function)])
    lines = [
        f"This test would pass beside those of {place}" + f", with {given}" * bool(given) + ":",
        f"```python\n{code}\n```",
        "`...` stands for the right value. It fails with:" if hidden else "It fails with:",
        f"```\n{error}\n```",
    ]
    return Symptom("\n\n".join(lines), not hidden)


async def reworded(report: str, diff: str, policy: Policy) -> str:
    """Return a model's version of a report, or the report itself if the reply is empty or quotes the fix."""
    reply = await policy.reply(Request([user_turn(_ASK.format(report=report, diff=diff))]))
    changed = [line[1:].strip() for line in re.findall(r"^[-+](?![-+]{2}).*", diff, re.MULTILINE)]
    text = reply.message.text.strip()
    quotes = any(len(line) >= MIN_TELLING_LINE and line in text and line not in report for line in changed)
    return text if text and reply.stop == "end" and not quotes else report


def _up_to(function: Function, line: int) -> Function:
    """Return a copy of a test without its statements after a line, and without its table of parameters."""
    shown = copy.deepcopy(function)
    shown.body = [statement for statement in shown.body if statement.lineno <= line] or shown.body
    shown.decorator_list = [each for each in shown.decorator_list if "mark." not in ast.unparse(each)]
    return shown


def _hide_expected(function: Function, line: int) -> ast.expr | None:
    """Put `...` in the place of what the equality on a line expects, and return that."""
    for node in ast.walk(function):
        if not (isinstance(node, ast.Assert | ast.Expr) and node.lineno <= line <= (node.end_lineno or 0)):
            continue
        match node:
            case ast.Assert(ast.Compare(left, [ast.Eq()], [right]) as test):
                test.left, test.comparators[0], hidden = _masked(left, right)
                node.msg = None
                return hidden
            case ast.Expr(ast.Call(_, [left, right, *_]) as call) if is_equality_call(call):
                *call.args, hidden = _masked(left, right)
                return hidden
    return None


def _masked(left: ast.expr, right: ast.expr) -> tuple[ast.expr, ast.expr, ast.expr]:
    """Return both sides with `...` for the more literal one, and then that one."""

    def computation(side: ast.expr) -> tuple[int, int]:
        kinds = [type(node) for node in ast.walk(side)]
        return kinds.count(ast.Call), kinds.count(ast.Name)

    blank = ast.Constant(...)
    return (blank, right, left) if computation(left) < computation(right) else (left, blank, right)


def _imports(source: Source, function: Function) -> Sequence[str]:
    """Return the module's imports of the names that a test uses, and an empty line after them."""
    used, lines = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}, []
    for node in map(copy.copy, source.tree.body):
        if isinstance(node, ast.Import | ast.ImportFrom):
            node.names = [each for each in node.names if (each.asname or each.name).partition(".")[0] in used]
            lines += [ast.unparse(node)] * bool(node.names)
    return [*lines, ""] if lines else []


def _shortened(error: str) -> str:
    lines = re.sub(r" at 0x[0-9a-f]+", "", error).split("\n")
    return "\n".join(lines[:MAX_ERROR_LINES])[:MAX_ERROR_CHARACTERS].rstrip()
