"""Which columns hold the question and the answer. Where that is not plain, the error asks."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from gymwright.tasks.data.options import DataOptions
from gymwright.tasks.data.records import BadData, Record

# The first group that a file has decides. Two names of one group are a tie.
_USUAL = {
    "question": ["question questions problem prompt", "query input instruction q task"],
    "answer": [
        "answer answers finalanswer correctanswer expectedanswer groundtruth gold goldanswer",
        "target expected expectedoutput label reference a",
        "solution output response completion",
    ],
}
_ALL_USUAL = {name for groups in _USUAL.values() for group in groups for name in group.split()}
_PART_OF_THE_QUESTION = {"context", "passage", "article", "story", "choices", "options", "input"}
_FIELD = re.compile(r"\{([^{}]+)\}")


@lru_cache(maxsize=4096)
def key_of(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff]", "", name).casefold()


def is_usual(name: str) -> bool:
    return key_of(name) in _ALL_USUAL


class Columns:
    """The first record decides for the whole file."""

    def __init__(self, options: DataOptions) -> None:
        self._question, self._answer = options.question, options.answer
        named = [self._answer or "", *(_FIELD.findall(self._question or "") or [self._question or ""])]
        self._named = {key_of(name) for name in named if name}
        self._chosen = False

    def names(self, name: str) -> bool:
        """Whether the caller asked for this column."""
        return key_of(name) in self._named

    def read(self, record: Record) -> tuple[Any, Any, Any]:
        """Its question, its answer, and its split if it has one."""
        cells = {key_of(str(name)): value for name, value in record.cells.items()}
        if not self._chosen:
            self._choose(record, cells)
        assert self._question and self._answer

        def cell(name: str) -> Any:
            value: Any = record.cells.get(name, cells.get(key_of(name), _MISSING))
            if value is _MISSING and "." in name:
                outer, _, inner = name.rpartition(".")
                value = (
                    holder.get(inner, _MISSING) if isinstance(holder := cell(outer), Mapping) else _MISSING
                )
            if value is _MISSING:
                raise BadData(f"{record.place}: there is no column {name!r}; it has {_listed(record)}")
            return value

        if _FIELD.search(self._question):
            question = _FIELD.sub(lambda field: _shown(cell(field[1])), self._question.replace("\\n", "\n"))
        else:
            question = cell(self._question)
        return question, cell(self._answer), record.split or cells.get("split")

    def _choose(self, record: Record, cells: Mapping[str, Any]) -> None:
        self._chosen = True
        self._answer = self._answer or _usual("answer", record)
        if not self._question:
            self._question = _usual("question", record)
            taken = {key_of(self._question), key_of(self._answer)}
            for name in record.cells:
                if key_of(name) in _PART_OF_THE_QUESTION - taken:
                    raise BadData(
                        f"{record.place}: is {name!r} part of the question? If so, add to the target "
                        f"'#question={{{self._question}}}\\n{{{name}}}'; if not, '#question={self._question}'"
                    )


_MISSING = object()


def _usual(role: str, record: Record) -> str:
    for group in _USUAL[role]:
        if found := [name for name in record.cells if key_of(name) in group.split()]:
            if {*map(key_of, found)} == {"instruction", "input"}:  # Alpaca's form
                return min(found, key=lambda name: key_of(name) == "input")
            if not found[1:]:
                return found[0]
            break
    among = ", ".join(map(repr, found)) if found else _listed(record)
    raise BadData(f"{record.place}: which column is the {role}: {among}? Add '#{role}=NAME' to the target")


def _listed(record: Record) -> str:
    return ", ".join(f"{name!r:.40}" for name in list(record.cells)[:20] if name) or "none"


def _shown(value: Any) -> str:
    """A list is one of choices."""
    if isinstance(value, Sequence) and not isinstance(value, str) and len(value) <= 26:
        return "\n".join(f"{chr(ord('A') + number)}. {_shown(choice)}" for number, choice in enumerate(value))
    return (
        json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, Mapping) else str(value or "")
    )
