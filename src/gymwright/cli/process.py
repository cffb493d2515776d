"""What a command may do to its process, and a library may not."""

import logging
import resource
import sys
from collections.abc import Iterable
from contextlib import suppress

from gymwright.core.logs import JSONFormatter, TextFormatter

_FILES = 65_536


class _ToStandardError(logging.Handler):
    """Looks standard error up for each line, since a progress bar redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a log that cannot be written must not cost an episode
            print(self.format(record), file=sys.stderr)


_handler = _ToStandardError()


def log_as_text(keys: Iterable[str | None] = ()) -> logging.Logger:
    _handler.setFormatter(TextFormatter(keys))
    logger = logging.getLogger("gymwright")
    logger.addHandler(_handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    return logger


def log_as_json(keys: Iterable[str | None]) -> None:
    """Environments' and libraries' records too, and one for each episode."""
    _handler.setFormatter(JSONFormatter(keys))
    logging.getLogger().addHandler(_handler)
    logging.getLogger("gymwright.episodes").setLevel(logging.DEBUG)
    logging.captureWarnings(True)


def allow_many_files() -> None:
    """The usual 1,024 would be used up by as many connections, or by 100 sandboxes."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _FILES if hard == resource.RLIM_INFINITY else min(_FILES, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
