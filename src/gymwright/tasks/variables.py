"""`${VAR}` in a task's settings. A task is someone else's text, so it reads only what it is allowed."""

import os
import re
from collections.abc import Collection, Mapping

from gymwright.core.errors import DeclarationError
from gymwright.sandbox.spec import check_variables

_REFERENCE = re.compile(r"\$\{(\w+)(?::-(.*?))?\}", re.DOTALL)


class Variables:
    def __init__(self, allowed: Collection[str]) -> None:
        self.withheld: set[str] = set()
        self._allowed = allowed

    def fill(self, table: Mapping[str, str]) -> dict[str, str]:
        """An entry that needs a withheld variable, and has no fallback, is left out."""
        filled = {}
        for name, value in table.items():
            needed = {found[1] for found in _REFERENCE.finditer(value) if found[2] is None}
            if missing := {variable for variable in needed if variable not in self._allowed}:
                self.withheld |= missing
            else:
                filled[name] = _REFERENCE.sub(self._value, value)
        check_variables(filled)
        return filled

    def _value(self, reference: re.Match[str]) -> str:
        name, fallback = reference.groups()
        value = os.environ.get(name) if name in self._allowed else None
        if value is None and fallback is None:
            raise DeclarationError(f"it needs the variable {name}, which is not set")
        return value or fallback or ""
