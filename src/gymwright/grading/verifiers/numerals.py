"""Reading the numbers that a reply offers as its answer."""

import re
from collections.abc import Iterator, Sequence
from fractions import Fraction

from gymwright.grading.verifiers.answers import DOUBT, HOLE, is_doubtful, read

Offer = Fraction | str
"""A number, or the text of something that has digits and is no plain number."""

MAX_DIGITS = 1000

_SCALES = {"thousand": 10**3, "k": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])-)?[$€£¥]?(?P<late_sign>(?<=[$€£¥])-)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?P<power>[eE][+-]?\d{1,3}\b)?"
    rf"(?: ?/ ?(?P<divisor>\d+(?:\.\d+)?))?(?: ?(?P<scale>{'|'.join(_SCALES)})\b)?"
)
_SPELLINGS = [
    (r"<<[^<>]{0,200}>>", ""),  # GSM8K's calculator
    (r"\\(?:text\w{0,2}|math[rb][mf]|mbox)\{([^{}]{0,200})\}", r" \1"),
    (r"\{,\}|(?<=\d)(?:,\\!|\\,|[\u202f\u2009])(?=\d{3})", ","),
    (r"\\[dt]?frac\{(-?[\d.,]+)\}\{([\d.]+)\}", r"\1/\2"),
    (r"\\[dt]?frac(\d)(\d)", r"\1/\2"),
    (r"[\u2212\u2013]", "-"),
    (r"\^\{?\\circ\}?|(?<=[a-z]{2})\^\{?[23]\}?|(?<=\bm)\^\{?[23]\}?", " "),  # units
    (
        r"\*\*|\\[,;! ()\[\]]|\\(?:left|right|q?quad)\b",
        " ",
    ),
    (r"\\(?=[$%])", ""),
]
_ARITHMETIC = re.compile(
    r"\d ?[-+*\u00d7\u00f7^] ?[$({]?\d|\d[²³]|[√π∞]|\\[a-z]|\b(?:sqrt|log|ln|sin|cos|tan|pi)\b|\d[xyz]\b"
)
_DENIED = re.compile(r"(?:\bnot|n't|\bthan|\bat least|\bat most|[<>≤≥≠]|!=) ?\Z")
_EXPLAINS = re.compile(
    r"\b(?:because|since|as|for|from|per|in|over|after|with|which|when|every|each|out of)\b"
)
_JOINS = re.compile(r"[\s)%]*(?:[^\W\d]+\s*(?=[,;]|and|to))?[\s,;(/|-]*(?:and|to)?\s*")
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
    first = _NUMBER.search(answer)
    why = _EXPLAINS.search(answer, first.end()) if first else None
    stated, explanation = (answer[: why.start()], answer[why.start() :]) if why else (answer, "")
    if "=" in explanation and not re.search(r"because|since|\bas\b|which|\(", answer):
        stated, explanation = answer, ""  # units within a calculation
    yield from _results(stated)
    if doubt := DOUBT.search(explanation):
        yield from _results(explanation[doubt.start() :])


def _afterthoughts(sentences: Sequence[str]) -> Iterator[Offer]:
    """What stands beside or after a marked answer, and is not an explanation of it."""
    last = next((each for each in reversed(sentences) if HOLE in each or _NUMBER.search(each)), "")
    for sentence in sentences:
        before, hole, after = sentence.partition(HOLE)
        if is_doubtful(sentence) or (not hole and _is_bare(sentence)):
            yield from _results(sentence)
        elif hole:
            yield from _results(_joined(f"{before}0")[:-1] + " " + _joined_after(after))
        elif sentence is last and "=" not in sentence and len(_NUMBER.findall(sentence)) == 1:
            yield from _results(sentence)


def _in_conclusion(sentences: Sequence[str]) -> Iterator[Offer]:
    """With nothing marked: the last number, and any that are listed or guessed along with it."""
    if not sentences:
        return
    *earlier, last = sentences
    yield from _results(last if DOUBT.search(last) else _joined(last))
    takes_back = bool(DOUBT.match(last))
    while earlier and (takes_back or _is_bare(earlier[-1]) or DOUBT.search(earlier[-1])):
        takes_back = bool(DOUBT.match(earlier[-1]))
        yield from _results(_joined(earlier.pop()))


def _joined(sentence: str) -> str:
    """The end of a sentence, from the first number of the list or calculation that it ends with."""
    matches = list(_NUMBER.finditer(sentence))
    while len(matches) > 1:
        between = sentence[matches[-2].end() : matches[-1].start()]
        if len(between) > 40 or not (_JOINS.fullmatch(between) or between.strip() in "+*\u00d7\u00f7^"):
            break
        matches.pop()
    after = matches[-2].end() if len(matches) > 1 else 0
    return sentence[after:] if not _NUMBER.search(sentence, after, matches[-1].start()) else sentence


def _joined_after(rest: str) -> str:
    match = _NUMBER.search(rest)
    gap = rest[: match.start()].replace("$", "") if match else ""
    return rest if match and len(gap) <= 40 and _JOINS.fullmatch(gap) else ""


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
    value = Fraction(match["digits"].replace(",", "") + (match["power"] or "")) * _SCALES.get(
        match["scale"], 1
    )
    return (-value if match["sign"] or match["late_sign"] else value) / divisor


def _is_bare(sentence: str) -> bool:
    return len(_NUMBER.findall(sentence)) == 1 and not re.search(r"[^\W\d]", sentence)


def _plain(text: str) -> str:
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    return text
