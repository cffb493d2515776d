"""Masking secrets. Logs, outcomes and stores all do it here, wherever an environment or agent repeats one."""

import functools
import hashlib
import json
import logging
import os
import re
import threading
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any
from urllib.parse import quote, unquote

from gymwright.core.world import Secrets, secret_values

SHORTEST = 4
"""A shorter secret would be found everywhere."""
SHORTEST_PART = 8
"""A shorter line of a secret, such as a JSON file's `}`, gives nothing away by itself."""
SHORTEST_KEY = 12
"""A shorter key with no digit is a placeholder, such as vLLM's EMPTY."""

EPISODE_SECRETS: ContextVar[Mapping[str, str] | None] = ContextVar("episode_secrets", default=None)
"""The secrets of the episode whose step is running. A server's clients each bring their own."""

_KEY_VARIABLES = """GYMWRIGHT_JUDGE_KEY GYMWRIGHT_USER_KEY GYMWRIGHT_MODEL_KEY
    OPENAI_API_KEY ANTHROPIC_API_KEY OPENREWARD_API_KEY""".split()
_CREDENTIAL = re.compile(r"KEY|TOKEN|SECRET|PASS|PWD", re.IGNORECASE)
_CUT = re.compile(r"(\n\[[\d,]+ \w+ left out\]\n)")
_URL_PASSWORD = re.compile(r"://[^/@:]*:([^/@]+)@")
_SPELLED = re.compile(r" as (?:repr|json|url|url part)\]")
_FREE_FORM = ("input", "detail")

_keys: set[str] = set()
_variables: set[str] = set()
_installing = threading.Lock()


def keep_secret(
    *, keys: Iterable[str | None] = (), variables: Iterable[str] = (), url: object = None
) -> None:
    """Mask these keys, these environment variables' values and a URL's password, for the whole process."""
    passwords = _URL_PASSWORD.findall(url) if isinstance(url, str) else []
    _keys.update(filter(None, [*keys, *passwords, *map(unquote, passwords)]))
    _variables.update(variables)
    if _keys or _variables:
        mask_log_records()


def masked(text: str, more: Iterable[str | None] = ()) -> str:
    """Return text for people to read, with `[secret]` for the process's and the running episode's secrets."""
    # A short variable is a setting such as STAGE=test, and masking it would garble every message.
    variables = [
        value
        for name in list(_variables)
        if (value := os.environ.get(name)) and (len(value) >= SHORTEST_PART or _CREDENTIAL.search(name))
    ]
    keys = [*_keys, *map(os.environ.get, _KEY_VARIABLES)]
    values = [*(EPISODE_SECRETS.get() or {}).values(), *variables, *filter(None, more)]
    return _redactor_of(frozenset(values), frozenset(keys)).mask(text, label="[secret]")


@functools.lru_cache(maxsize=16)
def _redactor_of(values: frozenset[str], keys: frozenset[str | None]) -> "Redactor":
    return Redactor({str(number): value for number, value in enumerate(values)}, keys=keys)


def mask_log_records() -> None:
    """Mask secrets in each log record as it is made, so that no handler or formatter ever sees one."""
    with _installing:
        if not isinstance(make := logging.getLogRecordFactory(), _MaskingFactory):
            logging.setLogRecordFactory(_MaskingFactory(make))


class _MaskingFactory:
    def __init__(self, make: Callable[..., logging.LogRecord]) -> None:
        self._make = make

    def __call__(self, *args: Any, **kwargs: Any) -> logging.LogRecord:
        record = self._make(*args, **kwargs)
        try:
            message = record.getMessage()
        except Exception:  # a bad format is the handler's to report
            return record
        if (clean := masked(message)) != message:
            if isinstance(record.args, tuple):  # some formatters, such as uvicorn's, unpack them
                record.args = tuple(masked(each) if isinstance(each, str) else each for each in record.args)
            if record.getMessage() != clean:
                record.msg, record.args = clean, ()
        if record.exc_info:
            text = "".join(traceback.format_exception(*record.exc_info)).rstrip()
            if (clean := masked(text)) != text:
                record.exc_info, record.exc_text = None, clean
        return record


class Redactor:
    """Masks secrets in data. A mask holds its secret's name, so whoever has the secret can put it back."""

    def __init__(
        self,
        secrets: Secrets | None = None,
        options: Mapping[str, Any] | None = None,
        keys: Iterable[str | None] = (),
    ) -> None:
        """`options` are keywords of `load`. The keys that the process knows of are masked too."""
        options = options or {}
        named = {name: os.environ.get(name, "") for name in options.get("allow_env") or ()}
        named |= secret_values(secrets or {})
        given = [*keys, *_keys, options.get("api_key"), options.get("author_key")]
        for key in {*given, *map(os.environ.get, _KEY_VARIABLES)} - {*named.values()}:
            if key and len(key) >= (SHORTEST_PART if re.search(r"\d", key) else SHORTEST_KEY):
                named[f"key {_tag(key)[:4]}"] = key
        # A program may number, indent or filter the lines of a secret that has several.
        for name, value in list(named.items()):
            for number, line in enumerate(map(str.strip, value.splitlines()), 1):
                if len(line) >= SHORTEST_PART and line != value:
                    named[f"{name}, line {number}"] = line
        longest_first = sorted(named.items(), key=lambda pair: -len(pair[1]))
        self.secrets = {name: value for name, value in longest_first if len(value) >= SHORTEST}
        self._masks = [
            (name, spelled, f"[secret: {name}{how}]")
            for name, secret in self.secrets.items()
            for spelled, how in _spellings(secret).items()
        ]

    def mask(self, text: str, found: set[str] | None = None, label: str | None = None) -> str:
        """Return text with each secret masked, in any usual spelling, and add their names to `found`."""
        found = set() if found is None else found
        for name, spelled, mask in self._masks:
            if spelled in text:
                text = text.replace(spelled, label or mask)
                found.add(name)
        for name, secret in self.secrets.items() if _CUT.search(text) else ():
            if (shorter := _without_stumps(text, secret)) != text:
                text = shorter
                found.add(name)
        return text

    def matches(self, text: str, stored: str) -> bool:
        """Return whether text is what a store holds, which an earlier release may have masked less of."""
        text = self.mask(text)
        return text == stored or _SPELLED.sub("]", text) == _SPELLED.sub("]", self.mask(stored))

    def clean(self, value: Any, found: set[str] | None = None, *, keys: bool = False) -> Any:
        """Return JSON data with its secrets masked, and add their names to `found`.

        The keys of objects are masked with `keys`, and otherwise only where they are not our own fields.
        """
        return _each_text(value, lambda text: self.mask(text, found), keys=keys) if self.secrets else value

    def restore(self, value: Any) -> Any:
        """Return JSON data with each mask replaced by its secret."""

        def unmask(text: str) -> str:
            for _, spelled, mask in self._masks:
                text = text.replace(mask, spelled)
            return text

        return _each_text(value, unmask)

    def clean_bytes(self, data: bytes, found: set[str]) -> bytes:
        """Replace each secret with as many other bytes, so that a database or a program stays whole."""
        for name, secret, filler in self._fillers():
            if secret in data:
                found.add(name)
                data = data.replace(secret, filler)
        return data

    def restore_bytes(self, data: bytes) -> bytes:
        """Undo `clean_bytes`."""
        for _, secret, filler in self._fillers():
            data = data.replace(filler, secret)
        return data

    def _fillers(self) -> Iterable[tuple[str, bytes, bytes]]:
        for name, value in self.secrets.items():
            secret = value.encode(errors="replace")
            yield name, secret, f"*{_tag(name)[:8]}".encode().ljust(len(secret), b"*")[: len(secret)]


def _spellings(secret: str) -> dict[str, str]:
    """Return a secret as it is, and as Python, JSON and URLs quote it, each with a suffix for its mask."""
    data, spellings = secret.encode(errors="replace"), {secret: ""}
    quoted = {
        "repr": repr(secret)[1:-1],
        "json": json.dumps(secret)[1:-1],
        "url": quote(data),
        "url part": quote(data, ""),
    }
    for how, spelled in quoted.items():
        spellings.setdefault(spelled, f" as {how}")
    return spellings


def _tag(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _without_stumps(text: str, secret: str) -> str:
    """Remove the pieces of a secret on either side of the place where a long output was cut."""
    parts, sizes = _CUT.split(text), range(len(secret) - 1, SHORTEST - 1, -1)
    for cut in range(1, len(parts), 2):
        before, after = parts[cut - 1], parts[cut + 1]
        parts[cut - 1] = next((before[:-size] for size in sizes if before.endswith(secret[:size])), before)
        parts[cut + 1] = next((after[size:] for size in sizes if after.startswith(secret[-size:])), after)
    return "".join(parts)


def _each_text(value: Any, change: Callable[[str], str], *, keys: bool = False) -> Any:
    """Return JSON data with each string changed.

    Keys are our own fields' names, except in free-form parts.
    """
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {
            _each_text(key, change) if keys else key: _each_text(item, change, keys=keys or key in _FREE_FORM)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_each_text(item, change, keys=keys) for item in value]
    return value
