"""What a lock records of each problem.

Lock files of format 1 hold a digest of these lines. So the rules here are frozen, and do not follow the
choice of verifiers, which may improve.
"""

import json
import re
from json.encoder import encode_basestring_ascii as _quoted

from gymwright.tasks.data.problems import Problem

_DECORATION = re.compile(
    r"\\(?:text\w{0,2}|math[rb][mf]|mbox)\{(?=[-\d\s.,$%\\]*\})|\^\{?\\circ\}?|\*\*|\\[,;! ()\[\]]"
    r"|\\(?:left|right|q?quad)\b|\\(?=[$%])|\{(?=,\})|\}(?!\{)"
)
_NUMBER = re.compile(
    r"\+?\s*[-\u2212\u2013]?[$€£¥]?-?(?:(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)(?:[eE][+-]?\d{1,3})?"
    r"(?: ?/ ?(?!0+\b)\d+(?:\.\d+)?)?(?:M| ?(?i:thousand|k|million|billion|trillion))?|\d+ \d{1,3}/\d{1,3}"
    r"|(?:\d+ ?)?\\[dt]?frac(?:\d\d|\{-?[\d.,]+\}\{[\d.]+))\s*%?"
)
_LATEX = re.compile(r"\\[a-zA-Z{]|\^|\A\$.+\$\Z", re.DOTALL)
_FORMULA = re.compile(
    r"(?=.*\d)(?=.*[-+*=(\[,])(?!\d+(?:-\d+)+\Z)(?:[\d\s+\-*/=<>().,\[\]]|(?<![a-z])[a-z](?![a-z]))+"
)


def pinned(problem: Problem, *, is_chosen: bool) -> tuple[str, bytes]:
    """Return the kind of a problem's answer, and the line that stands for the problem in a digest.

    `is_chosen` tells whether the target's settings named the verifier.
    """
    if problem.details is not None:
        return problem.verifier, json.dumps(problem).encode() + b"\n"
    kind = problem.verifier if is_chosen else "text" if problem.answers[1:] else _kind(problem.answers[0])
    return kind, line_of(problem.question, problem.answers, kind)


def line_of(question: object, answers: list[str], kind: str) -> bytes:
    """Return the JSON of a list of the three, as a line."""
    if isinstance(question, str):  # `json.dumps` gives the same, and takes five times as long to set out
        return f'[{_quoted(question)}, [{", ".join(map(_quoted, answers))}], "{kind}"]\n'.encode()
    return json.dumps([question, answers, kind]).encode() + b"\n"


def _kind(key: str) -> str:
    # Most keys are plain numbers, and this is quicker to see.
    if key.replace(".", "", 1).isdecimal() and key[0] not in "0." and key[-1] != ".":
        return "number"
    if _NUMBER.fullmatch(_DECORATION.sub("", re.sub(r"(?<=\d)\\,(?=\d{3})", ",", key)).strip()):
        return "text" if re.fullmatch(r"0\d+", key) else "number"
    return "math" if len(key) < 500 and (_LATEX.search(key) or _FORMULA.fullmatch(key)) else "text"
