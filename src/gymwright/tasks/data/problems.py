"""From a record's cells to a question, an expected answer, and the verifier that suits it."""

import json
import math
import re
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import ValidationError

from gymwright.core.messages import JSONObject, Message, TextBlock
from gymwright.grading import Mark, Submission, Verifier
from gymwright.grading.verifier import mark_of
from gymwright.grading.verifiers.choice import key_letters
from gymwright.grading.verifiers.quantities import quantity_in
from gymwright.tasks.data import keys
from gymwright.tasks.data.code import code_problem, code_request, code_verifier
from gymwright.tasks.data.generated import Scorer
from gymwright.tasks.data.options import DataOptions
from gymwright.tasks.data.prompts import answer_format
from gymwright.tasks.data.records import BadData, LeftOut, Record, Row, with_numbers
from gymwright.utils.concurrency import run_in_thread

_THOUSANDS = r"[1-9]\d{0,2}(?:[. \xa0\u202f]\d{3})+"
_EUROPEAN = re.compile(rf"-?(?:{_THOUSANDS}|\d+)(?:,\d+)?")
_COMMA_FRACTION = re.compile(rf"-?(?:{_THOUSANDS},|\d+,(?!\d{{3}}\Z))\d+")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")


class Problem(NamedTuple):
    """A question, its accepted answers, and the name of the verifier that checks a reply."""

    question: str | list[dict[str, str]]
    """The question as text, or a conversation as turns with a role and content."""
    answers: list[str]
    """The answers, of which any one is right."""
    verifier: str
    details: Any = None
    """What a verifier needs in place of a key: the tests of code, or the whole row for a function."""

    def messages(self, sentence: str | None = None) -> list[Message]:
        """Return the prompt, whose last user turn says how to answer, in `sentence` if that is given."""
        turns = _turns(self.question)
        if sentence is None:
            asked = "\n".join(turn["content"] for turn in turns)
            sentence = (
                code_request(self.details) if self.verifier == "code" else answer_format(self.verifier, asked)
            )
        last = max((number for number, turn in enumerate(turns) if turn["role"] == "user"), default=None)
        return [
            _message(turn["role"], turn["content"] + f"\n\n{sentence}" * bool(sentence and number == last))
            for number, turn in enumerate(turns)
        ]

    @property
    def reference(self) -> str | None:
        """A reply that earns full marks, if one is known."""
        if not self.answers:
            return self.details["reference"] if self.verifier == "code" else None
        if self.verifier == "reasoning-gym":
            return f"<answer>{self.answers[0]}</answer>"
        return keys.as_reply(self.verifier, self._keys[0])

    def check(self, tolerance: float | None) -> Verifier:
        """Return the verifier of a reply."""
        if self.verifier == "code":
            return code_verifier(self.details, tolerance)
        if self.verifier == "reasoning-gym":
            return Scorer(*self.details)
        return keys.verifier_of(self.verifier, self._keys, tolerance)

    def key_flaw(self) -> str | None:
        """Say how the key fails its check, or return None. Blocks, for a formula."""
        is_plain = self.details is not None or (self.verifier == "number" and self.answers[0].isdecimal())
        return None if is_plain else keys.flaw_of(self.verifier, self._keys)

    def unsuited(self, options: DataOptions) -> str | None:
        """Say why the key should not be matched as text, if nobody asked for that, or return None."""
        why = self.verifier == "text" and not options.verifier and keys.unsuited_to_text(self.answers[0])
        return f"its answer {why}" if why else None

    @property
    def _keys(self) -> tuple[str, ...]:
        if self.verifier == "choice":
            return (keys.letters_of(self.answers[0], _asked(self.question)) or self.answers[0],)
        return tuple(self.answers)


@dataclass(frozen=True)
class RowFunction(Verifier):
    """A user's function of the reply and the whole row, which gives a score or a score and its evidence."""

    function: Callable[[str, JSONObject], Any]
    row: JSONObject = field(compare=False)

    async def check(self, submission: Submission) -> Mark:
        # A copy, since it may change the row, and may be called again.
        result = await run_in_thread(self.function, submission.message, deepcopy(self.row))
        return mark_of(self.function, result)


def problem_of(record: Record, row: Row, options: DataOptions) -> Problem:
    """Return the problem in a row.

    Raises `LeftOut` if it has no answer or no usable tests, and `BadData` if it is malformed.
    """
    try:
        question = _question(row.question, options)
        if options.function:
            cells = json.loads(json.dumps(with_numbers(record.cells), default=str))
            return Problem(question, [], "function", cells)
        if row.tests is not None:
            return Problem(question, [], "code", code_problem(_asked(question), with_numbers(row.tests)))
        if isinstance(row.answer, list):
            texts = (_answer(each, record, options) for each in row.answer)
            accepted = list(dict.fromkeys(filter(None, texts)))
        else:
            accepted = [text] if (text := _answer(row.answer, record, options)) else []
        if not accepted:
            raise LeftOut("has no answer")
        verifier = _verifier(accepted, _asked(question), options.verifier, row.family)
        return Problem(question, accepted, verifier)
    except BadData as error:
        raise BadData(f"{record.place}: {error}") from None


def _verifier(accepted: list[str], question: str, chosen: str | None, family: str | None) -> str:
    """Return the name of the verifier for some keys. Raises `BadData` if the chosen one cannot take them."""
    key = accepted[0]
    if not chosen:
        if accepted[1:] or family in ("text", "choice"):
            return "choice" if family == "choice" else "text"
        if (suited := keys.suited_verifier(key, question)) != "text" or family != "math":
            return suited
        # Where the source is about mathematics, "n" and "ab" are formulas.
        is_product = key.isalpha() and len(key) < 4 and key.lower() not in ("yes", "no", "odd")
        return "math" if is_product else "text"
    if accepted[1:] and chosen != "text":
        raise BadData(f"it has several answers, and the {chosen} verifier takes one")
    if chosen == "number" and not quantity_in(key):
        raise BadData(f"its answer {key!r:.40} is not a number")
    if chosen == "choice" and not (keys.letters_of(key, question) or key_letters(key)):
        raise BadData(f"its answer {key!r:.40} is none of its choices")
    return chosen


def _turns(question: str | list[dict[str, str]]) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}] if isinstance(question, str) else question


def _asked(question: str | list[dict[str, str]]) -> str:
    return question if isinstance(question, str) else question[-1]["content"]


def _message(role: str, content: str) -> Message:
    return Message.model_validate({"role": role, "blocks": [TextBlock(text=content)]})


def _question(value: Any, options: DataOptions) -> str | list[dict[str, str]]:
    if isinstance(value, list) and value and all(isinstance(turn, Mapping) for turn in value):
        return [_turn(turn) for turn in value]
    if not (text := _text(value, "question", options)):
        raise BadData("it has no question")
    return text


def _turn(given: Mapping[str, Any]) -> dict[str, str]:
    try:
        turn = {"role": given["role"], "content": given["content"]}
        _message(**turn)
    except (ValidationError, KeyError):
        raise BadData("each turn needs text as `content`, and a `role` that is not `tool`") from None
    return turn


def _answer(value: Any, record: Record, options: DataOptions) -> str:
    """Return an answer as text. For a worked solution, that is the last answer that it marks."""
    text = _text(value, "answer", options)
    if text.isdecimal() or options.verifier == "exact":
        return text
    return key if (key := keys.key_in(text)) != text else _with_decimal_point(text, record.separator, options)


def _with_decimal_point(text: str, separator: str | None, options: DataOptions) -> str:
    """Rewrite a number that has a decimal comma. Raises `BadData` if its meaning is ambiguous.

    Tables with semicolons come from countries where a comma stands before the decimals.
    """
    unclear = _GROUPED if separator == ";" else _COMMA_FRACTION
    if separator and not options.decimal and unclear.fullmatch(text):
        comma, point = (options.as_suffix(f"decimal={mark}") for mark in ("comma", "point"))
        raise BadData(f"does {text} have decimals? Add {comma} or {point} to the target")
    by_comma = options.decimal == "comma" if options.decimal else separator == ";"
    if by_comma and _EUROPEAN.fullmatch(text):
        return re.sub(r"[.\s]", "", text).replace(",", ".")
    return text


def _text(value: Any, what: str, options: DataOptions) -> str:
    if isinstance(value, str):
        return value.replace("\r\n", "\n").strip()
    if isinstance(value, Mapping) and "0" in value:
        raise BadData('it holds whole columns; in pandas, save it with orient="records"')
    if isinstance(value, Mapping) and value:
        setting = options.as_suffix(f"{what}=NAME.{next(iter(value))}")
        raise BadData(f"its {what} is a dict, not text; choose a part of it, as in {setting}")
    if isinstance(value, Mapping | list | bytes):
        raise BadData(f"its {what} is a {type(value).__name__}, not text")
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return _text(str(value), what, options)
