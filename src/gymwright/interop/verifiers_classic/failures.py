"""Tells the agent's mistakes from breakage. Classic Verifiers catches both, and treats them alike."""

import dis
import traceback
from collections.abc import Sequence
from dataclasses import dataclass

from gymwright.core.errors import EnvironmentFailure, one_line
from gymwright.core.tools import ToolSpec
from gymwright.formats.turns import WrittenCall
from gymwright.grading.blame import INPUT_ERRORS, is_about
from gymwright.interop.worlds import ArgumentCheck


def failure(what: str, error: BaseException, remedy: str = "") -> EnvironmentFailure:
    """Return the failure for an exception. Its cause leaves out the text, which may hold the answer."""
    cause = f"{what} raised {type(error).__name__}"
    return EnvironmentFailure(f"{cause}: {one_line(error):.500}{remedy and f' ({remedy})'}", cause)


@dataclass(frozen=True)
class Turn:
    """One turn of the agent's."""

    text: str = ""
    calls: Sequence[WrittenCall] = ()

    @property
    def is_silent(self) -> bool:
        """Whether it has neither text nor calls."""
        return not (self.text.strip() or self.calls)

    def caused(self, error: BaseException, tools: Sequence[ToolSpec]) -> bool:
        """Return whether an exception is due to this turn: it is empty or malformed, or is quoted."""
        if not isinstance(error, INPUT_ERRORS):
            return False
        if self.is_silent or any(_is_malformed(call, tools, error) for call in self.calls):
            return True
        written = [self.text, *(value for call in self.calls for value in (call.input or {}).values())]
        return any(is_about(error, value) for value in written) or _is_in_evaluated_text(error)


def is_feedback(error: BaseException, packages: set[str]) -> bool:
    """Return whether code in one of these packages rejected its input with a `raise` of its own.

    That is how a classic tool tells the model of a mistake, as in `raise ValueError("No such page")`.
    """
    earlier = error.__cause__ or error.__context__
    if not isinstance(error, INPUT_ERRORS) or (earlier and not isinstance(earlier, INPUT_ERRORS)):
        return False
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if not last or last.tb_frame.f_globals.get("__name__", "").partition(".")[0] not in packages:
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _is_malformed(call: WrittenCall, tools: Sequence[ToolSpec], error: BaseException) -> bool:
    tool = next((tool for tool in tools if tool.name == call.name), None)
    if tool is None or (arguments := call.input) is None:
        return True
    if not (isinstance(error, TypeError) and "argument" in str(error)):
        # Verifiers lists even the parameters that have defaults as required.
        tool = tool.model_copy(update={"input_schema": {**tool.object_schema, "required": []}})
    return ArgumentCheck(tool).refusal(arguments) is not None


def _is_in_evaluated_text(error: BaseException) -> bool:
    """Return whether it arose in an expression that was given to `eval`, as by a calculator."""
    if isinstance(error, SyntaxError):
        return error.filename in ("<string>", "<unknown>")
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any((code.co_filename, code.co_name) == ("<string>", "<module>") for code in codes)
