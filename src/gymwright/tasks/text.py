"""Text as people write it: reading their files, and making it fit for a message or a name."""

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from gymwright.core.errors import DeclarationError


@contextmanager
def open_text(file: Path) -> Iterator[TextIO]:
    """UTF-8 with or without a mark, or UTF-16 with one. Every kind of line ending is read as a line feed."""
    if file.is_fifo():  # opening it would wait for a writer
        raise DeclarationError(f"{file.name} must be a file")
    with file.open("rb") as raw:
        wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    encoding = "utf-16" if wide else "utf-8-sig"
    try:
        with file.open(encoding=encoding) as text:
            yield text
    except UnicodeDecodeError:
        with file.open(encoding=encoding, errors="replace") as text:
            line = next((number for number, line in enumerate(text, 1) if "\ufffd" in line), 1)
        kind = "UTF-16" if wide else "UTF-8"
        raise DeclarationError(f"{file.name} is not {kind}, at line {line}; save it as UTF-8") from None


def read_text(file: Path) -> str:
    with open_text(file) as text:
        return text.read()


def printable(message: str) -> str:
    """For a message that quotes a file, which may hold line breaks and a terminal's escapes."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in message)


def gym_name(text: str) -> str:
    """Fit for a URL. It is empty if nothing of the text is."""
    return re.sub(r"[^\w.-]+", "-", text.lower()).strip("-.")
