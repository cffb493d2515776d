"""Reading the numbers that a reply offers as its answer."""

import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

from gymwright.grading.verifiers.answers import DOUBT, HOLE, TAKES_BACK, is_doubtful, read

Offer = Fraction | str
"""A number, or the text of something that has digits and is no plain number."""

MAX_DIGITS = 1000


def _improper(mixed: re.Match[str]) -> str:
    """2 1/2 as 5/2."""
    whole, above, below = mixed.groups()
    return f"{int(whole) * int(below) + int(above)}/{below}"


_SCALES = {"thousand": 10**3, "k": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])-)?[$€£¥]?(?P<late_sign>(?<=[$€£¥])-)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?P<power>[eE][+-]?\d{1,3}\b)?"
    rf"(?: ?/ ?(?P<divisor>\d+(?:\.\d+)?))?(?: ?(?P<scale>(?i:{'|'.join(_SCALES)}))\b)?"
)
_SPELLINGS: list[tuple[str, Any]] = [
    (r"<<[^<>]{0,200}>>", ""),  # GSM8K's calculator
    (r"\\(?:text\w{0,2}|math[rb][mf]|mbox)\{([^{}]{0,200})\}", r" \1"),
    (r"\{,\}|(?<=\d)(?:,\\!|\\,|[\u202f\u2009])(?=\d{3})", ","),
    (r"\\[dt]?frac(\d)(\d)", r"\\frac{\1}{\2}"),
    (r"(?<=\d) ?(?=\\[dt]?frac)", " "),
    (r"\\[dt]?frac\{(-?[\d.,]+)\}\{([\d.]+)\}", r"\1/\2"),
    (r"(?<![\d./])(\d{1,9}) (\d{1,3})/(\d{1,3})\b", _improper),
    (r"(?i)\b(?:negative|minus) (?=\$?\d)(?<!\d minus )", "-"),
    (r"(?<=\d)M\b", " million"),
    (r"[\u2212\u2013]", "-"),
    (r"\^\{?\\circ\}?|(?<=[a-z]{2})\^\{?[23]\}?|(?<=\bm)\^\{?[23]\}?", " "),  # units
    (r"\*\*|\\[,;! ()\[\]]|\\(?:left|right|q?quad)\b", " "),
    (r"\\(?=[$%])", ""),
]
_ARITHMETIC = re.compile(
    r"\d ?[-+*\u00d7\u00f7^] ?[$({]?\d|\d[²³]|[√π∞±]|\\[a-z]|\b(?:sqrt|log|ln|sin|cos|tan|pi)\b|\d[ixyz]\b"
)
_DENIED = re.compile(r"(?:\bnot|n't|\bthan|\bat least|\bat most|[<>≤≥≠]|!=) ?\Z")
_EXPLAINS = re.compile(
    r"\b(?:because|since|as|for|from|per|in|over|after|with|which|when|every|each|out of)\b|\("
)
# What stands between the numbers of a list: "17, 18", "17 dollars and 18", "17-18", "17 (18)".
_JOINS = re.compile(
    r"[\s)%]*(?:[^\W\d]+\s*(?=[,;]|and|to|or))?[\s,;(/|-]*(?:and|to|or(?: maybe| perhaps)?)?\s*"
)
_CHOICES = re.compile(r"\bor\b|;|,\s(?=\w+ ?=)", re.IGNORECASE)


def number_in(text: str) -> Fraction | None:
    """The value of text that is one number, with no words."""
    match = _NUMBER.fullmatch(_plain(text).strip().removesuffix("%").removeprefix("+").strip())
    value = _value(match) if match else None
    return value if isinstance(value, Fraction) else None


def offered_numbers(reply: str) -> list[Offer]:
    """Every number that the reply puts forward as its answer, once each. Working is not among them."""
    reading = read(reply)
    marked = [offer for answer in reading.marked for offer in _in_answer(_plain(answer))]
    sentences = [_plain(sentence) for sentence in reading.sentences]
    if reading.marked:
        return list(dict.fromkeys([*marked, *_afterthoughts(sentences)])) if marked else []
    return list(dict.fromkeys(_in_conclusion([each for each in sentences if _NUMBER.search(each)])))


def _in_answer(answer: str) -> Iterator[Offer]:
    """All its numbers count, but for those of a reason: "18, since she sells 9", "18 (9 times 2)"."""
    first = _NUMBER.search(answer)
    why = _EXPLAINS.search(answer, first.end()) if first else None
    if not why or ("=" in answer[why.end() :] and why[0] not in ("because", "since", "as", "which", "(")):
        yield from _results(answer)  # "9 eggs for $2 each = $18" has no reason in it
        return
    yield from _results(answer[: why.start()])
    reason = answer[why.start() :]
    yield from _results(reason) if _is_bare(reason) else _guessed(reason)


def _afterthoughts(sentences: Sequence[str]) -> Iterator[Offer]:
    """What stands beside or after a marked answer, and does not explain it."""
    last = next((each for each in reversed(sentences) if HOLE in each or _NUMBER.search(each)), "")
    for sentence in sentences:
        if HOLE in sentence:  # "17 or [18]", "17, [18]", "[18], 19"
            before, _, after = sentence.replace("$", "").partition(HOLE)
            yield from _listed_with(before.rstrip(" *\\("), after)
            yield from _guessed(after)
        elif is_doubtful(sentence) or _is_bare(sentence):  # "Wait, it is 19.", "17, 19"
            yield from _results(sentence)
        elif sentence is last and "=" not in sentence and len(_NUMBER.findall(sentence)) == 1:
            yield from _results(sentence)  # "On reflection I make it 19."
        else:
            yield from _guessed(sentence)


def _in_conclusion(sentences: Sequence[str]) -> Iterator[Offer]:
    """With nothing marked: the last number, and any that are listed or guessed along with it."""
    if not sentences:
        return
    *earlier, last = sentences
    yield from _results(_closing_list(last))
    yield from _guessed(last)
    takes_back = TAKES_BACK.match(last)  # "It is 17. Or maybe 18."
    while earlier and (takes_back or _is_bare(earlier[-1]) or any(True for _ in _guessed(earlier[-1]))):
        takes_back = TAKES_BACK.match(earlier[-1])
        yield from _results(_closing_list(earlier.pop()))


def _guessed(text: str) -> Iterator[Offer]:
    """The numbers that come soon after a word of doubt: "or 19", "it might be about 19"."""
    for doubt in DOUBT.finditer(text):
        near = text[doubt.end() : doubt.end() + 60]
        if (number := _NUMBER.search(near)) and len(near[: number.start()].split()) <= 3:
            yield from _results(near if "=" in near else near[: number.end()])


def _closing_list(sentence: str) -> str:
    """The end of a sentence, from the first number of the list or calculation that it ends with."""
    *earlier, first = _NUMBER.finditer(sentence)
    while earlier and _joins(sentence[earlier[-1].end() : first.start()]):
        first = earlier.pop()
    return sentence[earlier[-1].end() :] if earlier else sentence


def _listed_with(before: str, after: str) -> Iterator[Offer]:
    """The nearest number on either side of an answer, if only a comma or the like is between them."""
    for number in list(_NUMBER.finditer(before))[-1:]:
        if _joins(before[number.end() :]):
            yield _value(number)
    if (following := _NUMBER.search(after)) and _joins(after[: following.start()]):
        yield _value(following)


def _joins(between: str) -> bool:
    return len(between) <= 40 and bool(_JOINS.fullmatch(between) or between.strip() in "+*\u00d7\u00f7^")


def _results(text: str) -> Iterator[Offer]:
    for choice in _CHOICES.split(text):
        result = re.split(r"(?<![!<>])=|≈|\\approx", choice)[-1]
        matches = [
            m
            for m in _NUMBER.finditer(result)
            if not _DENIED.search(result[max(m.start() - 12, 0) : m.start()])
        ]
        if matches and _ARITHMETIC.search(_NUMBER.sub("0", result)):
            yield result.strip()[:200]
        else:
            yield from map(_value, matches)


def _value(match: re.Match[str]) -> Offer:
    if len(match[0]) > MAX_DIGITS or not (divisor := Fraction(match["divisor"] or 1)):
        return match[0][:200]
    scale = _SCALES.get((match["scale"] or "").lower(), 1)
    value = Fraction(match["digits"].replace(",", "") + (match["power"] or "")) * scale
    return (-value if match["sign"] or match["late_sign"] else value) / divisor


def _is_bare(sentence: str) -> bool:
    """It is numbers, with no words and no sum."""
    return bool(_NUMBER.search(sentence)) and not re.search(r"[^\W\d]|[=+*\u00d7\u00f7]| - ", sentence)


def _plain(text: str) -> str:
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    return text
