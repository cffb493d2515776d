"""What every format's reader gives."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gymwright.core.errors import DeclarationError
from gymwright.tasks.text import one_line


class Record(NamedTuple):
    place: str
    """Such as `line 12`."""
    cells: Mapping[str, Any]
    split: str | None = None
    """Where the file's layout gives one."""
    separator: str | None = None
    """In a table. It hints at what a comma in a number means."""


class BadData(DeclarationError):
    """Its message starts with the place. Whoever catches it adds the file's name."""

    def __init__(self, message: str) -> None:
        super().__init__(one_line(message))
