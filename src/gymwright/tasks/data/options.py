"""What the person loading a data file may say about it."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from gymwright.core.errors import DeclarationError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")

VERIFIERS = ("number", "math", "choice", "text", "exact")
FUNCTION = re.compile(r"(?P<file>.+\.py):(?P<name>\w+)")

_CHOICES = {
    "decimal": ("comma", "point"),
    "first_choice": ("0", "1"),
}


@dataclass(frozen=True)
class DataOptions:
    """How to read a data file, and how to check answers. Every field is optional."""

    question: str | None = None
    """A column, or a template of columns such as `{context} {question}`."""
    answer: str | None = None
    """The column that holds the answer."""
    verifier: str | None = None
    """The verifier for every row, or `file.py:function`. By default, the form of each answer decides."""
    answer_format: str | None = None
    """The sentence that ends each prompt, or "" for none. By default it suits the verifier."""
    tolerance: float | None = None
    decimal: str | None = None
    """`comma` or `point`: what stands before the decimals of a bare number."""
    first_choice: int | None = None
    """0 or 1, where an answer is the number of a choice."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Return the options with these values, which may be text.

        Raises `DeclarationError` for a wrong one.
        """
        for unknown in given.keys() - cls.__annotations__.keys():
            raise DeclarationError(
                f"a data file has no setting {unknown!r}; it has {', '.join(cls.__annotations__)}"
            )
        for name, choices in _CHOICES.items():
            if given.get(name) is not None and str(given[name]) not in choices:
                raise DeclarationError(f"{name} must be one of {', '.join(choices)}; not {given[name]!r}")
        verifier = given.get("verifier")
        if verifier not in (None, *VERIFIERS) and not FUNCTION.fullmatch(str(verifier)):
            raise DeclarationError(
                f"verifier must be one of {', '.join(VERIFIERS)}, or file.py:function; not {verifier!r}"
            )
        try:
            tolerance = float(given.get("tolerance") or 0)
        except (TypeError, ValueError):
            tolerance = math.nan
        if not 0 <= tolerance < math.inf:
            raise DeclarationError(f"tolerance must be a number from 0 up, and not {given['tolerance']!r}")
        first = None if given.get("first_choice") is None else int(given["first_choice"])
        parsed: dict[str, Any] = {"tolerance": tolerance or None, "first_choice": first}
        parsed |= {"answer_format": ""} if given.get("answer_format") == "none" else {}
        return cls(**{**given, **parsed, "verifier": verifier and absolute_verifier(verifier)})

    @cached_property
    def function(self) -> tuple[Path, str] | None:
        """The file and the name of the user's own verifier, if there is one."""
        named = FUNCTION.fullmatch(self.verifier or "")
        return (Path(named["file"]), named["name"]) if named else None

    def as_suffix(self, setting: str) -> str:
        """Return what to add to the target for a setting, for a message. Only the first one follows a `#`."""
        return f"'{'#' if self == DataOptions() else ','}{setting}'"


def absolute_verifier(verifier: str) -> str:
    """Return `file.py:function` with an absolute path, and the name of any other verifier as it is."""
    return str(Path(verifier).expanduser().absolute()) if FUNCTION.fullmatch(verifier) else verifier


def is_data_file(path: Path) -> bool:
    """Return whether a path has the suffix of a format that can be read."""
    return path.suffix.lower() in SUFFIXES
