"""Reads JSON lines, a JSON array, or an object that holds arrays, one record at a time.

The standard library parses each record. A streaming parser such as ijson would report no line numbers, change
how numbers are spelt, and refuse the NaN that Python writes.
"""

import json
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, TextIO

from gymwright.tasks.data.columns import Columns, key_of
from gymwright.tasks.data.records import BadData, Numeral, Record
from gymwright.tasks.text import open_text

CHUNK = 2**16
MAX_RECORD = 2**26

_DECODER = json.JSONDecoder(parse_float=Numeral, parse_int=Numeral, parse_constant=lambda _: None)
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep each one's mark
_QUESTIONS = ("question", "problem", "prompt")
_PARTS = (*_QUESTIONS, "messages", "choices", "options", "answer", "answers")
_SPLITS = ("train", "validation", "valid", "val", "dev", "test")


def read(file: Path, columns: Columns) -> Iterator[Record]:
    """Yield a file's records, with numbers as text. Raises `BadData` for anything malformed.

    The arrays in an object are splits with their keys as names, except a lone one with a key such as "data".
    """

    @cache
    def has_one_array() -> bool:  # which only a pass of its own can tell
        return len({record.split for record in _records(file, columns)}) == 1

    for record in _records(file, columns):
        is_only_wrapped = record.split and key_of(record.split) not in _SPLITS and has_one_array()
        yield record._replace(split=None) if is_only_wrapped else record


def rows(file: Path) -> Iterator[Record]:
    """Yield objects of any shape, from lines or from an array, with their numbers as numbers."""
    with open_text(file) as text:
        scanner = _Scanner(text, json.JSONDecoder(), "an object")
        while first := scanner.peek():
            yield from _array(scanner, None) if first == "[" else [_record(scanner, None)]


def _records(file: Path, columns: Columns) -> Iterator[Record]:
    with open_text(file) as text:
        scanner = _Scanner(text, _DECODER, "an object with a question and an answer")
        while first := scanner.peek():
            if first == "[":
                yield from _array(scanner, None)
            elif first == "{" and file.suffix.lower() == ".json":
                yield from _object(scanner, columns)
            else:
                yield _record(scanner, None)
                yield from scanner.lines()


def _record(scanner: "_Scanner", split: str | None) -> Record:
    place = scanner.place()
    if not isinstance(value := scanner.value(), dict):
        raise BadData(f"{place}: expected {scanner.wanted}, not {value!r:.40}")
    return Record(place, value, split)


def _array(scanner: "_Scanner", split: str | None) -> Iterator[Record]:
    for _ in scanner.each("[", "]"):
        yield _record(scanner, split)


def _object(scanner: "_Scanner", columns: Columns) -> Iterator[Record]:
    """Yield an object as one record, or the records in it if it wraps arrays, as `{"data": [...]}` does."""
    place, cells, wraps = scanner.place(), dict[str, Any](), False
    for _ in scanner.each("{", "}"):
        key = str(scanner.value())
        scanner.expect(":")
        has_question = any(key_of(each) in _QUESTIONS or columns.names(each) for each in cells)
        is_cell = has_question or key_of(key) in _PARTS or columns.names(key)
        if not is_cell and scanner.opens_records():
            yield from _array(scanner, key)
            wraps = True
        else:
            cells[key] = scanner.value()
    if not wraps:
        yield Record(place, cells)


class _Scanner:
    """Reads JSON from a stream with one value in memory at a time, and counts lines for errors."""

    def __init__(self, text: TextIO, decoder: json.JSONDecoder, wanted: str) -> None:
        self._decoder, self.wanted = decoder, wanted
        self._text, self._buffer, self._at = text, "", 0
        self._line, self._counted = 1, 0

    def peek(self) -> str:
        """Return the next character that is not white space, or "" at the end."""
        while True:
            self._at = _SPACE.match(self._buffer, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._fill():
                return self._buffer[self._at : self._at + 1]

    def place(self) -> str:
        """Return the line of the next value, for a message."""
        self.peek()
        self._count()
        return f"line {self._line}"

    def opens_records(self) -> bool:
        """Return whether the next value is an array that starts with an object."""
        if self.peek() == "[" and len(self._buffer) - self._at < 1024:
            self._fill()
        return bool(re.match(r"\[\s*\{", self._buffer[self._at : self._at + 1024]))

    def expect(self, *symbols: str) -> str:
        """Consume and return the next character. Raises `BadData` unless it is one of `symbols`."""
        if (found := self.peek()) not in symbols:
            wanted = " or ".join(map(repr, symbols))
            raise BadData(f"{self.place()}: not JSON: expected {wanted}, and found {found or 'the end'!r}")
        self._at += 1
        return found

    def each(self, opening: str, closing: str) -> Iterator[None]:
        """Step through an array or object, and yield before each member, which the caller must read."""
        self.expect(opening)
        while self.peek() != closing:
            yield
            if self.expect(",", closing) == closing:
                return
        self.expect(closing)

    def value(self) -> Any:
        """Consume and return the next value. Raises `BadData` if it is not JSON."""
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
                if end < len(self._buffer) - 2 or not self._fill():  # a number may go on
                    self._at = end
                    return value
            except json.JSONDecodeError as error:
                cut_short = self._buffer.find("\n", error.pos) < 0
                if not (cut_short and len(self._buffer) - self._at < MAX_RECORD and self._fill()):
                    raise self._failure(error) from None
            except ValueError:
                raise BadData(f"{self.place()}: a number has too many digits") from None
            except RecursionError:
                raise BadData(f"{self.place()}: it nests too deep") from None

    def lines(self) -> Iterator[Record]:
        """Consume and yield the objects that follow, while each starts the next line and is in the buffer.

        That is nearly all of a file of JSON lines. Whatever else comes, errors too, is left for `value`.
        """
        self._count()
        buffer, at, decode = self._buffer, self._at, self._decoder.raw_decode
        while buffer.startswith("\n{", at):
            try:
                cells, end = decode(buffer, at + 1)
            except (ValueError, RecursionError):
                break
            yield Record(f"line {self._line + 1}", cells)
            self._line += buffer.count("\n", at, end)
            at = end
        self._at = self._counted = at

    def _failure(self, error: json.JSONDecodeError) -> BadData:
        began = self.place()
        line = self._line + self._buffer.count("\n", self._at, error.pos)
        within = f", in the record from {began}" if line > self._line else ""
        return BadData(f"line {line}: not JSON: {error.msg.removesuffix(' at')}{within}")

    def _count(self) -> None:
        self._line += self._buffer.count("\n", self._counted, self._at)
        self._counted = self._at

    def _fill(self) -> bool:
        """Read more, and return whether there was any.

        The buffer doubles, so a long value takes linear time.
        """
        if not (more := self._text.read(max(CHUNK, len(self._buffer) - self._at))):
            return False
        self._count()
        self._buffer, self._at, self._counted = self._buffer[self._at :] + more, 0, 0
        return True
