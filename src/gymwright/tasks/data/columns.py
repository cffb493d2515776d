"""Finds the question, and the answer or the tests, among the columns of a data set."""

import json
import re
from ast import literal_eval
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import chain, islice
from string import ascii_uppercase
from typing import Any

from gymwright.grading.verifiers.choice import key_letters, options_in
from gymwright.tasks.data.code_tests import has_tests
from gymwright.tasks.data.options import DataOptions
from gymwright.tasks.data.records import BadData, LeftOut, Record, Row

MAX_ROWS_SCANNED = 10_000

# A plain name wins over a vague one. Two plain ones, or two vague ones with no plain one, are a tie.
_PLAIN = {
    "question": "question questions problem prompt".split(),
    "answer": (
        "answer answers finalanswer correctanswer expectedanswer groundtruth gold goldanswer answerkey"
    ).split(),
}
_VAGUE = {
    "question": "query input instruction".split(),
    "answer": "target expected expectedoutput label reference solution output response completion".split(),
}
_ALL_USUAL = {name for names in (*_PLAIN.values(), *_VAGUE.values(), ["q", "a"]) for name in names}
_PART_OF_THE_QUESTION = re.compile(r"context|passage|article|story|body|text|input|(choice|option)s?\w?|[ab]")
_CODE_QUESTION = ("questioncontent", "description", "text")
_OTHER_KINDS = {
    "instructionidlist": "instructions to follow",
    "failtopass": "changes to a repository",
    "rejected": "preferences between replies",
}
# The values of `data_source` that verl has a scorer for. Any other row is graded by the form of its answer.
_VERL_FAMILIES = {
    "code": re.compile(r"codecontests|apps|codeforces|taco"),
    "math": re.compile(r"(?i).*math.*|aime.*|numina_.*|hiyouga/geometry3k"),
    "text": re.compile(r"searchR1_.*"),
}
_FIELD = re.compile(r"\{([^{}]+)\}")


@lru_cache(maxsize=4096)
def key_of(name: str) -> str:
    """Return a column's name without case, spaces, hyphens or underscores, for comparing names."""
    return re.sub(r"[\s_\-\ufeff]", "", name).casefold()


def is_usual(name: str) -> bool:
    """Return whether a column's name is a common one for a question or an answer."""
    return key_of(name) in _ALL_USUAL


class Columns:
    """Finds the question and the answer in each record. The first record decides for the whole file."""

    def __init__(self, options: DataOptions, records: Callable[[], Iterable[Record]] = tuple) -> None:
        """`records` reads the file afresh, to learn what one record cannot show."""
        self._options, self._records = options, records
        self._question, self._answer = options.question or "", options.answer or ""
        self._choices: str | None = None
        self._layout: str | None = None
        self._plain_names: list[str] | None = None
        """The names in a record whose question and answer are simply two of its cells."""
        self._split = ""
        in_question = _FIELD.findall(self._question) or [self._question]
        self._named = [name for name in (*in_question, self._answer) if name]
        self._named_keys = {key_of(name) for name in self._named}

    def names(self, name: str) -> bool:
        """Return whether the options name this column."""
        return key_of(name) in self._named_keys

    def read(self, record: Record) -> Row:
        """Return what a record holds.

        Raises `BadData`, with the setting to add, if the columns are missing or ambiguous.
        """
        cells = record.cells
        if list(cells) == self._plain_names and not isinstance(answer := cells[self._answer], list):
            return Row(cells[self._question], answer, record.split or (self._split and cells[self._split]))
        by_key = _by_key(record)
        cell, split = partial(_cell, record, by_key), record.split or by_key.get("split")
        if not self._layout:
            for name in self._named:  # a wrong name says more than a failed guess at the other
                cell(name)
            self._layout = self._layout_of(record, by_key)
            self._choose(record)
            self._note_if_plain(record, by_key)
        question, choices = self._question_in(record, by_key)
        if self._layout == "function":
            return Row(question, split=split)
        image = by_key.get("image") or by_key.get("images")
        if image and not isinstance(image, str) and not self._options.verifier:
            raise BadData(f"{record.place}: its question has an image, which a data set cannot show")
        if self._layout == "code":
            return Row(question, split=split, tests=by_key)
        if self._layout == "verl":
            return self._verl_row(record, by_key, Row(question, split=split))
        answer = self._answer_in(record, by_key)
        if choices and answer not in (None, ""):
            answer = self._as_letter(record, answer, choices)
        may_be_several = key_of(self._answer) == "answers" or self._options.verifier == "text"
        if isinstance(answer, list) and len(answer) > 1 and not may_be_several:
            raise BadData(
                f"{record.place}: its answer is a list; if any one of them is right, "
                f"add {self._options.as_suffix('verifier=text')} to the target"
            )
        return Row(question, answer, split, family="choice" if choices else None)

    def _note_if_plain(self, record: Record, by_key: Mapping[str, Any]) -> None:
        """Let later records with the same columns be read directly, if those need nothing worked out."""
        is_composed = self._choices or _FIELD.search(self._question) or by_key.keys() & {"image", "images"}
        has_both = {self._question, self._answer} <= {*record.cells}
        if self._layout == "answers" and has_both and not is_composed:
            self._plain_names = list(record.cells)
            self._split = {key_of(name): name for name in record.cells}.get("split", "")

    def _layout_of(self, record: Record, by_key: Mapping[str, Any]) -> str:
        """Return `function`, `verl`, `code` or `answers`. Raises `BadData` for another kind of task."""
        if self._options.function:
            return "function"
        if isinstance(by_key.get("rewardmodel"), Mapping) and not self._answer:
            return "verl"
        if self._options.verifier:
            return "answers"
        for name in by_key.keys() & _OTHER_KINDS.keys():
            raise self._needs_a_function(record, f"its rows are about {_OTHER_KINDS[name]}")
        return "code" if has_tests(by_key) else "answers"

    def _needs_a_function(self, record: Record, why: str) -> BadData:
        setting = self._options.as_suffix("verifier=file.py:function")
        return BadData(f"{record.place}: {why}, so no answer can be matched; add {setting} to the target")

    def _verl_row(self, record: Record, by_key: Mapping[str, Any], row: Row) -> Row:
        """Complete a row from verl's `reward_model`, as its `data_source` says."""
        source, reward = str(by_key.get("datasource")), by_key.get("rewardmodel")
        truth = reward.get("ground_truth") if isinstance(reward, Mapping) else None
        family = next((name for name, sources in _VERL_FAMILIES.items() if sources.fullmatch(source)), None)
        if family == "code" or (
            isinstance(truth, str) and re.match(r'[\[\s]*\{\s*"(?:inputs?|fn_name)"', truth)
        ):
            return row._replace(tests={"inputoutput": truth})
        if family == "text" and isinstance(truth, Mapping):
            truth = truth.get("target")
        is_judged = isinstance(reward, Mapping) and reward.get("style") == "model"
        is_structured = isinstance(truth, Mapping) or (isinstance(truth, list) and truth[1:])
        if is_judged or (is_structured and family != "text"):
            raise self._needs_a_function(record, f"its data_source {source!r:.60} has a scorer of its own")
        return row._replace(answer=truth, family=family)

    def _question_in(self, record: Record, by_key: Mapping[str, Any]) -> tuple[Any, Sequence[Any] | None]:
        """Return a record's question, and the choices that it shows."""
        cell = partial(_cell, record, by_key)
        if fields := _FIELD.findall(self._question):
            question = _FIELD.sub(
                lambda field: _shown(_choices_in(cell(field[1])) or cell(field[1])),
                self._question.replace("\\n", "\n"),
            )
            return question, next((found for name in fields if (found := _choices_in(cell(name)))), None)
        question = cell(self._question)
        if not (self._choices and question and cell(self._choices)):
            return question, None
        if not (isinstance(question, str) and (choices := _choices_in(cell(self._choices)))):
            raise BadData(f"{record.place}: it needs a text as its question, and a list of 2 to 26 choices")
        are_shown = len(options_in(question)) == len(choices)
        return question if are_shown else f"{question.strip()}\n{_shown(choices)}", choices

    def _answer_in(self, record: Record, by_key: Mapping[str, Any]) -> Any:
        """Return a record's answer, or its letter if the choices have labels of their own."""
        try:
            answer = _cell(record, by_key, self._answer)
        except BadData:
            raise LeftOut("has no answer") from None
        labels, _ = _labelled(_cell(record, by_key, self._choices) if self._choices else None)
        return ascii_uppercase[labels.index(answer)] if answer in labels[: len(ascii_uppercase)] else answer

    def _choose(self, record: Record) -> None:
        """Choose the columns that the options do not name. Raises `BadData` unless one fits best."""
        named = {"question": self._question} | ({"answer": self._answer} if self._layout == "answers" else {})
        found = {role: [name] if name else self._candidates(role, record) for role, name in named.items()}
        if self._layout == "code" and not found["question"]:
            found["question"] = [name for name in record.cells if key_of(name) in _CODE_QUESTION]
        if unclear := [role for role, names in found.items() if len(names) != 1]:
            tied = [name for role in unclear for name in found[role]]
            among = ", ".join(map(repr, tied)) if all(found.values()) else _listed(record)
            settings = self._options.as_suffix(",".join(f"{role}=NAME" for role in unclear))
            headless = ", or give the table a header" if record.separator and not any(found.values()) else ""
            raise BadData(
                f"{record.place}: which column is the {', and which the '.join(unclear)}: {among}? "
                f"Add {settings} to the target{headless}"
            )
        [self._question], [self._answer] = found["question"], found.get("answer", [""])
        if not self._options.question and self._layout in ("answers", "function"):
            lists = [name for name, cell in record.cells.items() if _choices_in(cell)]
            self._choices = next((name for name in lists if key_of(name) in ("choices", "options")), None)
            if isinstance(parts := record.cells[self._question], Mapping) and {"stem", "choices"} <= {*parts}:
                self._question, self._choices = f"{self._question}.stem", f"{self._question}.choices"
            self._check_question_is_whole(record)

    def _candidates(self, role: str, record: Record) -> list[str]:
        """Return the columns whose names suggest the role, without any that is empty or repeats another."""
        found = _named_like(role, record.cells)
        empty = self._empty(record, found)
        found = _named_like(role, [name for name in record.cells if name not in empty]) or found
        are_copies = found[1:] and all(
            each.cells.get(name) == each.cells.get(found[0]) for each in self._records() for name in found[1:]
        )
        return found[:1] if are_copies else found

    def _empty(self, first: Record, names: Sequence[str]) -> set[str]:
        """Return those of the columns that are empty in every row."""
        empty = set(names)
        for record in chain([first], self._records()):
            if not (empty := {name for name in empty if record.cells.get(name) in (None, "")}):
                break
        return empty

    def _check_question_is_whole(self, record: Record) -> None:
        """Raise `BadData` if another column, such as a context or choices, may be part of the question."""
        taken = {key_of(self._question), key_of(self._answer), key_of(self._choices or "")}
        rest = [name for name in record.cells if key_of(name) not in taken]
        parts = [name for name in rest if _PART_OF_THE_QUESTION.fullmatch(key_of(name))]
        empty = self._empty(record, parts)
        if not (parts := [name for name in parts if name not in empty]):
            return
        parts += filter(None, [self._choices])
        if key_of(parts[0]) == "a":
            lines = [f"{name}. {{{name}}}" for name in rest if len(name) == 1]
        else:
            lines = [f"{{{name}}}" for name in parts]
        template = "\\n".join([f"{{{self._question}}}", *lines])
        if_so, if_not = (self._options.as_suffix(f"question={each}") for each in (template, self._question))
        raise BadData(
            f"{record.place}: is {parts[0]!r} part of the question? "
            f"If so, add to the target {if_so}; if not, {if_not}"
        )

    def _as_letter(self, record: Record, answer: Any, choices: Sequence[Any]) -> str:
        """Return the right choice's letter, whether the file gives its letter, its number or its text."""
        letters, text = ascii_uppercase[: len(choices)], _as_written(answer, choices)
        shown = [_shown(choice).strip() for choice in choices]
        if text in shown and self._options.first_choice is None and self._answers_are_texts:
            return letters[shown.index(text)]
        if len(text) == 1 and text.upper() in letters:
            return text.upper()
        if text.isdecimal() and len(text) < 100:  # `int` refuses thousands of digits
            first = self._first_choice
            if first is None and int(text) <= len(choices):
                setting = self._options.as_suffix("first_choice=0")
                raise BadData(
                    f"{record.place}: is choice {text} counted from 0? Add {setting} or 1 to the target"
                )
            if first is not None and 0 <= int(text) - first < len(choices):
                return letters[int(text) - first]
        if text in shown:
            return letters[shown.index(text)]
        if (several := key_letters(text)) and several <= set(letters):
            return ", ".join(sorted(several))
        if text == "-1":  # the usual mark of a hidden answer
            raise LeftOut("has no answer")
        raise BadData(f"{record.place}: its answer {text!r:.40} is none of its choices")

    @cached_property
    def _first_choice(self) -> int | None:
        """The number of the first choice, from the options, or if only one way to count fits all the rows."""
        if self._options.first_choice is not None:
            return self._options.first_choice
        possible, may_be_texts = {0, 1}, True
        for text, choices in self._scanned():
            if re.fullmatch(r"\d{1,99}", text):
                possible = {first for first in possible if 0 <= int(text) - first < len(choices)}
                may_be_texts &= text in choices
        return possible.pop() if len(possible) == 1 and not may_be_texts else None

    @cached_property
    def _answers_are_texts(self) -> bool:
        """Whether every answer is a choice's text, and some could be no choice's letter or number."""
        is_shown = False
        for text, choices in self._scanned():
            if text not in choices:
                return False
            labels = [*ascii_uppercase[: len(choices)], *map(str, range(len(choices) + 1))]
            is_shown |= text.upper() not in labels
        return is_shown

    def _scanned(self) -> Iterator[tuple[str, list[str]]]:
        """Yield the answer and the choices of each of the first rows that has both, as text."""
        for record in islice(self._records(), MAX_ROWS_SCANNED):
            with suppress(LeftOut):
                _, choices = self._question_in(record, by_key := _by_key(record))
                if choices and (answer := self._answer_in(record, by_key)) not in (None, ""):
                    yield _as_written(answer, choices), [_shown(choice).strip() for choice in choices]


def _as_written(answer: Any, choices: Sequence[Any]) -> str:
    """Return an answer as text, without the ".0" that pandas gives a choice's number if any is missing."""
    text = str(answer).strip()
    return text if text in map(_shown, choices) else text.removesuffix(".0")


def _by_key(record: Record) -> dict[str, Any]:
    return {key_of(str(name)): value for name, value in record.cells.items()}


def _choices_in(cell: Any) -> list[Any] | None:
    """Return a cell's choices without their labels, or None if it holds none."""
    _, texts = _labelled(cell)
    return texts if _is_choices(texts) else None


def _labelled(cell: Any) -> tuple[list[Any], list[Any]]:
    """Return the labels that a cell's choices have, if any, and their texts."""
    match cell:
        case {"text": [*texts]}:
            return list(cell.get("label") or ()), texts
        case Mapping() if all(len(str(label)) == 1 for label in cell):
            filled = {
                label: text for label, text in cell.items() if text is not None
            }  # Parquet pads a struct
            return list(filled), list(filled.values())
        case [{"label": _, "text": _}, *_] if all(isinstance(each, Mapping) for each in cell):
            return [each.get("label") for each in cell], [each.get("text") for each in cell]
        case list():
            lettered = [
                re.fullmatch(rf"\(?{letter}(?:\)|[.:] )\s*(.+)", str(choice), re.DOTALL)
                for letter, choice in zip(ascii_uppercase, cell, strict=False)
            ]
            return [], [each[1] for each in lettered if each] if all(lettered) else cell
        case str() if re.match(r"\[[\"']", cell):  # a list, as a table saves it
            with suppress(ValueError, SyntaxError, TypeError, MemoryError):
                return _labelled(literal_eval(cell))
    return [], []


def _cell(record: Record, by_key: Mapping[str, Any], name: str) -> Any:
    """Return a cell by its exact name, by its key, or as `outer.inner`. Raises `BadData` if there is none."""
    if name in record.cells:
        return record.cells[name]
    if key_of(name) in by_key:
        return by_key[key_of(name)]
    if "=" in name:
        raise BadData(f"{record.place}: there is no column {name!r}; put only a comma between settings")
    outer, dot, inner = name.rpartition(".")
    if dot and isinstance(holder := _cell(record, by_key, outer), Mapping) and inner in holder:
        return holder[inner]
    raise BadData(f"{record.place}: there is no column {name!r}; it has {_listed(record)}")


def _named_like(role: str, names: Collection[str]) -> list[str]:
    """Return the columns whose names suggest the role, which is `question` or `answer`."""
    keys = {key_of(name): name for name in names}
    if {"q", "a"} <= keys.keys() and "b" not in keys:
        return [keys[role[0]]]
    found = [name for name in names if key_of(name) in _PLAIN[role]]
    found = found or [name for name in names if key_of(name) in _VAGUE[role]]
    is_alpaca = {*map(key_of, found)} == {"instruction", "input"}
    return [keys["instruction"]] if is_alpaca else found


def _listed(record: Record) -> str:
    return ", ".join(f"{name!r:.40}" for name in list(record.cells)[:20] if name) or "none"


def _is_choices(value: Any) -> bool:
    return isinstance(value, list) and 2 <= len(value) <= len(ascii_uppercase)


def _shown(value: Any) -> str:
    """Return a cell as text for a prompt, with a list as lettered choices."""
    if _is_choices(value):
        return "\n".join(f"{ascii_uppercase[index]}. {_shown(choice)}" for index, choice in enumerate(value))
    if isinstance(value, Mapping):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)
