"""An actor's log records go back with its answers, so that the driver masks and formats them as its own."""

import logging
from collections import deque
from collections.abc import Iterable

from gymwright.core.logs import TextFormatter

Line = tuple[str, int, str]
"""The logger's name, the level and the text."""


class Relay(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[Line] = deque(maxlen=1000)
        self._masking = TextFormatter()
        logging.getLogger().addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        # The driver reports each failure itself, but has no traceback.
        if record.exc_info or not record.name.startswith("gymwright.core"):
            self._lines.append((record.name, record.levelno, self._masking.masked_text_of(record)))

    def take(self) -> list[Line]:
        return [self._lines.popleft() for _ in range(len(self._lines))]


def log_again(lines: Iterable[Line]) -> None:
    for name, level, text in lines:
        logging.getLogger(name).log(level, "%s", text)
