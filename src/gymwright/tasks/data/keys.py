"""Answer keys: which verifier suits one, and whether it can be graded at all."""

import re
from functools import lru_cache

from gymwright.grading import Submission
from gymwright.grading.verifiers import Choice, Exact, Math, Number, Text
from gymwright.grading.verifiers.answers import final_answer
from gymwright.grading.verifiers.choice import key_letters, options_in
from gymwright.grading.verifiers.formulas import FUNCTIONS
from gymwright.grading.verifiers.quantities import quantity_in
from gymwright.grading.verifiers.text import TextVerifier, normalised

MAX_TEXT = 200
"""Nobody could be expected to match a longer text word for word."""

_SYNONYMS = {"true": "yes", "false": "no", "yes": "true", "no": "false"}
_PLAIN_NUMBER = re.compile(r"-?(?:[1-9][0-9]{0,99}|0)(?:\.[0-9]{1,99})?")
_SECOND_OPTION, _BRACKETED = re.compile(r"B[.):]"), re.compile(r"\([A-Z]\)")
_LATEX = re.compile(r"\\[a-zA-Z{,;(\[]|\^|_\{|\$.+\$(?!\d)", re.DOTALL)
_WORDS_IN_LATEX = re.compile(r"\$*\\text\w{0,2} ?\{+[^{}\\\d]+\}+\$*")
_SYMBOL = r"[\d\s+\-*/=<>().,;:!%|_\[\]{}π∞√≠≤≥±²³°·\u00d7\u2212\u222a]"
_FORMULA = re.compile(
    rf"(?:{_SYMBOL}|(?<![a-z])(?:{FUNCTIONS}|and|or|[a-z]{{1,2}})(?![a-z])|[A-Z](?![A-Za-z]))+"
)
_OPERATION = re.compile(
    r"[π∞√≠≤≥±²³=<>]|\bpi\b|\d[a-z!_]|\b[a-z]!|, ?-?\d"
    r"|(?:\d|\b[a-z]|[)\]]) ?[-+*/,;:(·\u00d7] ?[-\w(]|sqrt|\d and \d"
    rf"|\b(?:{FUNCTIONS}) ?\d|\.\d+ ?[A-Z]"
)
_CODE_OR_DATE = re.compile(r"0\d{3,}|\d+(?:-\d+)+|\d+(?:[/.:]\d+){2,}")
_TIME = re.compile(r"[012]?\d:[0-5]\d(?: ?[ap]\.?m\.?)?", re.IGNORECASE)
_SOURCE_CODE = re.compile(
    r"^\s*(?:def \w+\(|class \w+.*[:{]$|(?:from \S+ )?import [\w.*]+$|#include|function \w+\(|diff --git|```)"
    r"|\bprint\(.*\)|\n\s+return\b|\Alambda [\w, ]+:|\bSELECT\b.+\bFROM\b|\A\s*\[?\{\s*[\"']\w+[\"']:",
    re.MULTILINE,
)


def key_in(solution: str) -> str:
    """Return the answer that a worked solution marks, or else the whole text."""
    if "####" in solution:
        return solution.rpartition("####")[2].strip()
    may_be_worked = "\n" in solution or "\\boxed" in solution or "answer" in solution.lower()
    # A box outranks a later remark, such as "The answer is positive, as it should be".
    if may_be_worked and (answer := final_answer(solution, lambda _: "\\boxed" not in solution)).mark:
        parts = answer.parts if len(set(answer.parts)) > 1 else answer.parts[:1]
        return ", ".join(parts).removesuffix(".")
    return solution


def letters_of(key: str, question: str) -> str:
    """Return the letters that a key stands for, if it names options of the question, and otherwise ""."""
    if "(" not in key and "(" not in question and "B" not in question:  # most rows, and quick to see
        return ""
    options = options_in(question) if _SECOND_OPTION.search(question) else {}
    # Options need not start at A, or be set apart well enough to be read.
    is_bracketed = _BRACKETED.search(key) or (len(key) == 1 and key.isupper() and f"({key})" in question)
    if not (options or is_bracketed):
        return ""
    letters = key_letters(key)
    if letters and (letters <= options.keys() or (is_bracketed and len(letters) == 1)):
        return ", ".join(sorted(letters))
    text = normalised(re.sub(r"\A\(?[A-Z][.)] ", "", key)) if options else ""
    named = [letter for letter, option in options.items() if normalised(option) == text]
    return named[0] if len(named) == 1 else ""


def suited_verifier(key: str, question: str) -> str:
    """Return the name of the verifier that suits a key."""
    if letters_of(key, question):
        return "choice"
    if _PLAIN_NUMBER.fullmatch(key):  # most keys are, and the rest is slower
        return "number"
    is_time = _TIME.fullmatch(key) and not re.search(r"\b(?:ratio|odds)", question, re.IGNORECASE)
    if is_time or _CODE_OR_DATE.fullmatch(key) or _WORDS_IN_LATEX.fullmatch(key):
        return "text"
    # "1,3" may be a list, and a power has more spellings than Number reads.
    if quantity_in(key) and not re.search(r"\A-?\d+,\d\d?\Z|\d\^(?!\{?\\circ)|\A\$.+\$", key):
        return "number"
    has_operand = re.search(r"[\w∞]", key)  # signs alone, such as "> ]", are text
    is_formula = has_operand and (_LATEX.search(key) or (_FORMULA.fullmatch(key) and _OPERATION.search(key)))
    return "math" if is_formula and len(key) < 500 and not _SOURCE_CODE.search(key) else "text"


def unsuited_to_text(key: str) -> str | None:
    """Say why matching a key as text would be no way to grade it, or return None."""
    if _SOURCE_CODE.search(key):
        return "is code or structured data"
    return "is a long text" if len(key) > MAX_TEXT else None


def verifier_of(name: str, keys: tuple[str, ...], tolerance: float | None = None) -> TextVerifier:
    """Return the verifier with this name. Only `text` takes several keys."""
    if name == "number":
        return Number(keys[0], tolerance or 0)
    if name == "text":
        return Text([*keys, *(_SYNONYMS[key.lower()] for key in keys if key.lower() in _SYNONYMS)])
    verifier: TextVerifier = {"math": Math, "exact": Exact, "choice": Choice}[name](keys[0])
    return verifier


def as_reply(name: str, key: str) -> str:
    """Return a key in the form that the prompt asks for."""
    if name in ("number", "math"):
        return f"\\boxed{{{key.strip('$') if key.count('$') == 2 else key}}}"
    return key if name == "exact" else f"Answer: {key}"


@lru_cache(maxsize=4096)
def flaw_of(name: str, keys: tuple[str, ...]) -> str | None:
    """Say how a key fails its check, or return None. It must earn 1, and a near miss must earn 0. Blocks."""
    verifier, key = verifier_of(name, keys), keys[0]
    if (mark := verifier.read(Submission(as_reply(name, key)))).score < 1:
        return f"its own answer earns 0 ({mark.evidence})"
    misses = [miss for miss in _near_misses(name, key) if miss not in keys]
    if misses and all(verifier.read(Submission(as_reply(name, miss))).score for miss in misses):
        return f"{misses[0]!r:.60} is paid as well as its answer {key!r:.60}"
    return None


def _near_misses(name: str, key: str) -> list[str]:
    """Return the key with its first or its last digit changed. One of them may happen to be right."""
    if name == "choice":
        return ["B" if key == "A" else "A"]
    places = [digit.start() for digit in re.finditer("[0-9]", key)]
    changed = [f"{key[:at]}{int(key[at]) % 9 + 1}{key[at + 1 :]}" for at in places[:1] + places[-1:]]
    return changed or ["7" if name == "math" else f"{key}x"]
