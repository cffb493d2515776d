"""Log records as text or JSON with secrets masked, and warnings that are given once."""

import json
import logging
import re
from collections.abc import Iterable
from datetime import UTC, datetime

from gymwright.core.secrets import masked


class TextFormatter(logging.Formatter):
    """Formats records as text, masking the running episode's secrets and the values in `keys`."""

    def __init__(self, keys: Iterable[str | None] = ()) -> None:
        super().__init__()
        self._keys = [key for key in keys if key]

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return prefix + self.masked_text_of(record)

    def masked_text_of(self, record: logging.LogRecord) -> str:
        """Return a record's message and traceback, with secrets masked."""
        return masked(super().format(record), self._keys)


class JSONFormatter(TextFormatter):
    """Formats records as one JSON object to a line. A record's `fields`, given in `extra`, become keys."""

    def format(self, record: logging.LogRecord) -> str:
        fields = {"message": record.getMessage(), **getattr(record, "fields", {})}
        if trace := self.formatException(record.exc_info) if record.exc_info else record.exc_text:
            fields["traceback"] = trace
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        clean = {
            key: masked(value, self._keys) if isinstance(value, str) else value
            for key, value in fields.items()
        }
        return json.dumps({"time": time, "level": record.levelname.lower(), "logger": record.name, **clean})


_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_CONTROL = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class WarnOnce:
    """Logs each message the first time only. Its arguments may differ between calls."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._said: set[str] = set()

    def __call__(self, message: str, *arguments: object) -> None:
        if self.is_first(message):
            self._logger.warning(message, *arguments)

    def is_first(self, key: str) -> bool:
        """Return whether this key is new, and remember it."""
        first = key not in self._said
        self._said.add(key)
        return first


def without_colours(text: str) -> str:
    """Remove the codes with which a program colours its output and moves the cursor."""
    return _COLOUR.sub("", text)


def for_terminal(text: str) -> str:
    """Remove colours and escape other control characters, so that untrusted text cannot steer a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], without_colours(text))
