"""Showing once a log line that several ranks have."""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from gymwright.trl.ranks import Board


@contextmanager
def logging_once(board: Board) -> Iterator[None]:
    """A file may be one rank's own, so it keeps every line."""
    handlers = [each for name in ("gymwright", "") for each in logging.getLogger(name).handlers]
    shared = [
        each for each in (*handlers, logging.lastResort) if each and not isinstance(each, logging.FileHandler)
    ]
    first = _FirstToSay(board)
    for handler in shared:
        handler.addFilter(first)
    try:
        yield
    finally:
        for handler in shared:
            handler.removeFilter(first)


class _FirstToSay(logging.Filter):
    """Each repeat is claimed apart, so a line is shown as often as the rank that says it most does."""

    def __init__(self, board: Board) -> None:
        super().__init__()
        self._board, self._said, self._process = board, Counter[str](), os.getpid()

    def filter(self, record: logging.LogRecord) -> bool:
        if os.getpid() != self._process:  # a forked child shares its parent's connection to the board
            return True
        if "first_to_say" not in vars(record):  # it may pass several handlers
            line = hashlib.sha256(record.getMessage().encode(errors="replace")).hexdigest()[:24]
            self._said[line] += 1
            record.first_to_say = self._board.claim(f"said/{line}/{self._said[line]}")
        return bool(vars(record)["first_to_say"])
