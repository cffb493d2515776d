"""Warnings that would otherwise repeat for every episode."""

import logging


class WarnOnce:
    """Logs each message the first time only. Its arguments may differ between calls."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._said: set[str] = set()

    def __call__(self, message: str, *arguments: object) -> None:
        if self.is_first(message):
            self._logger.warning(message, *arguments)

    def is_first(self, key: str) -> bool:
        first = key not in self._said
        self._said.add(key)
        return first
