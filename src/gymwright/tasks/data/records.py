"""What every format's reader gives."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from gymwright.core.errors import DeclarationError, GymwrightError
from gymwright.tasks.text import printable


class Record(NamedTuple):
    place: str
    """Such as `line 12`."""
    cells: Mapping[str, Any]
    split: str | None = None
    """Where the file's layout gives one."""
    separator: str | None = None
    """In a table. It hints at what a comma in a number means."""


class BadData(DeclarationError):
    """Its message starts with the place. `naming_file` adds the file."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


@contextmanager
def naming_file(file: Path) -> Iterator[None]:
    """Turn `BadData` or an `OSError` in the block into an error that names the file."""
    try:
        yield
    except BadData as error:
        raise DeclarationError(f"{file}, {error}") from None
    except OSError as error:
        raise GymwrightError(f"cannot read {file}: {error.strerror}") from error
