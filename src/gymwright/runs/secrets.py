"""Keeping secrets out of a store, wherever an environment or an agent has repeated them."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

MASK = "[secret]"
SHORTEST = 4
"""Anything shorter would be found everywhere."""

_OUR_KEYS = (
    "GYMWRIGHT_JUDGE_KEY",
    "GYMWRIGHT_MODEL_KEY",
    "OPENAI_API_KEY",
    "ANTHROPIC_API_KEY",
    "OPENREWARD_API_KEY",
)


class Redactor:
    def __init__(self, secrets: Iterable[object] = ()) -> None:
        values = [
            each[0] if isinstance(each, tuple) else each
            for each in (*secrets, *map(os.environ.get, _OUR_KEYS))
        ]
        kept = {value for value in values if isinstance(value, str) and len(value) >= SHORTEST}
        self.values = sorted(kept, key=len, reverse=True)

    def finds(self, value: Any) -> bool:
        text = json.dumps(value, default=str) if self.values else ""
        return any(json.dumps(secret)[1:-1] in text for secret in self.values)

    def clean(self, value: Any) -> Any:
        """Of JSON data."""
        if isinstance(value, str):
            for secret in self.values:
                value = value.replace(secret, MASK)
            return value
        if isinstance(value, Mapping):
            return {self.clean(key): self.clean(item) for key, item in value.items()}
        return [self.clean(item) for item in value] if isinstance(value, list | tuple) else value

    def clean_bytes(self, data: bytes) -> bytes:
        """Each becomes as many stars, so an archive stays whole."""
        for secret in (value.encode(errors="replace") for value in self.values):
            data = data.replace(secret, b"*" * len(secret))
        return data
