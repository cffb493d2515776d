"""Which columns hold the question and the answer. Where that is not plain, the error asks."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from string import ascii_uppercase
from typing import Any

from gymwright.tasks.data.options import DataOptions
from gymwright.tasks.data.records import BadData, Record

# A plain name wins over a vague one. Two plain ones, or two vague ones with no plain one, are a tie.
_PLAIN = {
    "question": "question questions problem prompt".split(),
    "answer": "answer answers finalanswer correctanswer expectedanswer groundtruth gold goldanswer".split(),
}
_VAGUE = {
    "question": "query input instruction".split(),
    "answer": "target expected expectedoutput label reference solution output response completion".split(),
}
_ALL_USUAL = {name for names in (*_PLAIN.values(), *_VAGUE.values()) for name in names}
_PART_OF_THE_QUESTION = re.compile(r"context|passage|article|story|body|text|input|(choice|option)s?\w?|[ab]")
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
        self._lists_are_any = options.verifier == "text"
        self._first_choice, self._chosen = options.first_choice, False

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
        lists = [each for each in map(cell, _FIELD.findall(self._question)) if _is_choices(each)]
        answer = self._as_letter(record, cell(self._answer), lists[0]) if lists else cell(self._answer)
        if (
            isinstance(answer, list)
            and answer[1:]
            and key_of(self._answer) != "answers"
            and not self._lists_are_any
        ):
            raise BadData(
                f"{record.place}: its answer is a list; if any one of them is right, add '#verifier=text'"
            )
        return question, answer, record.split or cells.get("split")

    def _choose(self, record: Record, cells: Mapping[str, Any]) -> None:
        self._chosen = True
        self._answer = self._answer or _usual("answer", record)
        if not self._question:
            self._question = _usual("question", record)
            taken = {key_of(self._question), key_of(self._answer)}
            rest = [name for name in record.cells if key_of(name) not in taken]
            if parts := [name for name in rest if _PART_OF_THE_QUESTION.fullmatch(key_of(name))]:
                is_lettered = key_of(parts[0]) == "a"
                parts = [name for name in rest if len(name) == 1] if is_lettered else parts
                template = "".join(f"\\n{f'{name}. ' * is_lettered}{{{name}}}" for name in parts)
                raise BadData(
                    f"{record.place}: is {parts[0]!r} part of the question? If so, add to the target "
                    f"'#question={{{self._question}}}{template}'; if not, '#question={self._question}'"
                )

    def _as_letter(self, record: Record, answer: Any, choices: Sequence[Any]) -> str:
        """Choices are shown with letters, however the file names the right one."""
        letters, text = ascii_uppercase[: len(choices)], str(answer).strip()
        if len(text) == 1 and text.upper() in letters:
            return text.upper()
        is_number = text.isdecimal() and len(text) < 100  # `int` refuses thousands of digits
        if (
            self._first_choice is not None
            and is_number
            and 0 <= int(text) - self._first_choice < len(choices)
        ):
            return letters[int(text) - self._first_choice]
        if self._first_choice is None and is_number and int(text) <= len(choices):
            raise BadData(
                f"{record.place}: is choice {text} counted from 0? Add ',first_choice=0' or 1 to the target"
            )
        if text in (shown := [_shown(choice).strip() for choice in choices]):
            return letters[shown.index(text)]
        raise BadData(f"{record.place}: its answer {text!r:.40} is none of its choices")


_MISSING = object()


def _usual(role: str, record: Record) -> str:
    keys = {key_of(name): name for name in record.cells}
    if {"q", "a"} <= keys.keys() and "b" not in keys:
        return keys[role[0]]
    found = [name for name in record.cells if key_of(name) in _PLAIN[role]]
    found = found or [name for name in record.cells if key_of(name) in _VAGUE[role]]
    if {*map(key_of, found)} == {"instruction", "input"}:  # Alpaca's form
        return keys["instruction"]
    if len(found) == 1:
        return found[0]
    among = ", ".join(map(repr, found)) if found else _listed(record)
    raise BadData(f"{record.place}: which column is the {role}: {among}? Add '#{role}=NAME' to the target")


def _listed(record: Record) -> str:
    return ", ".join(f"{name!r:.40}" for name in list(record.cells)[:20] if name) or "none"


def _is_choices(value: Any) -> bool:
    return isinstance(value, list) and 2 <= len(value) <= len(ascii_uppercase)


def _shown(value: Any) -> str:
    if _is_choices(value):
        return "\n".join(f"{chr(ord('A') + number)}. {_shown(choice)}" for number, choice in enumerate(value))
    return (
        json.dumps(value, ensure_ascii=False, default=str)
        if isinstance(value, Mapping)
        else str("" if value is None else value)
    )
