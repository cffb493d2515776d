"""Finding what a reply offers as its final answer, and whether it takes that back."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

MAX_REPLY = 1_000_000
MAX_MARKS = 100
HOLE = "\0"
"""Stands in a sentence for an answer that was taken out of it."""

_OR = r"or(?! (?:more|less|fewer|higher|lower|greater|above|below|older|younger|so)\b)"
GUESS = (
    r"either|alternatively|otherwise|maybe|perhaps|possibly|(?:could|might|may)(?: also| well)? be"
    r"|can also be|(?:other|another) (?:candidate|possibilit|option|possible)\w*"
)
_SECOND_THOUGHT = rf"{_OR}|no(?=[,.!]| wait)|wait|actually|correction|on second thought|but maybe|{GUESS}"

DOUBT = re.compile(rf"\b(?:{_OR}|{GUESS})\b", re.IGNORECASE)
TAKES_BACK = re.compile(rf"\W*(?:{_SECOND_THOUGHT})\b", re.IGNORECASE)
"""At the start of a sentence."""
_BESIDE = re.compile(
    rf"\bor(?: maybe| perhaps)?[ $*(\\]{{0,8}}{HOLE}|{HOLE}[ $*(),\\]{{0,8}}(?:{_OR}|but maybe)\b"
)
_ALSO = re.compile(rf"\b(?:(?:it|this|that) (?:{GUESS})(?! \w+ed\b)|is also possible)\b", re.IGNORECASE)

_SENTENCE_END = re.compile(r"\n|(?<=[^\s.][.!?])(?<!\b[A-Z]\.)\s+(?=[^\sa-z])")
_DISPLAY = re.compile(r"\$\$[^$]{1,2000}\$\$|\\\[(?:[^\\]|\\[^\[\]]){1,2000}\\\]")
_NUMBERED = re.compile(r"^[ \t]{0,8}(\d{1,2})[.)] ", re.MULTILINE)
_NUMBERED_HEADING = re.compile(r"^#{1,6} \d{1,2}[.)] (?=[^\W\d])", re.MULTILINE)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{|<answer>", re.IGNORECASE)
_BRACES = re.compile(r"\\.|[{}]")
_LABEL = re.compile(
    r"""(?: ^[ \t]{0,8}\#{4}(?!\#)                    # GSM8K's mark, where it is no heading
            (?= [ \t]*[-$\d] | (?!.*answer).*\s*\Z )
          | (?-i: ^[ \t]{0,8}A:(?!.*\n\s*B:) )        # where it opens no list of options
          | \banswers?[*_]{0,2}
            (?: [ \t]?[:=] | \ (?:is|are)\b:? | (?<=final\ answer)(?=[*_]{0,2}[ \t]*\n) )
        ) (?:[*_]{2}(?=\s))?""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)


@dataclass(frozen=True)
class Reading:
    marked: list[str]
    """Each answer that is boxed, tagged or labelled as one."""
    sentences: list[str]
    """The rest, from the sentence of the first of those on. With none, the whole reply."""

    @property
    def doubt(self) -> str | None:
        """A sentence that takes a marked answer back, or sets another beside it."""
        return next(filter(is_doubtful, self.sentences), None) if self.marked else None


def is_doubtful(sentence: str) -> bool:
    if HOLE in sentence:
        return bool(_BESIDE.search(sentence))
    return bool(TAKES_BACK.match(sentence) or _ALSO.search(sentence))


def read(reply: str) -> Reading:
    marked, rest = [], _tidied(reply)
    for find in (_boxes, _labels):
        kept, position = [], 0
        for start, answer, end in find(rest):
            if start >= position:
                marked.append(answer.strip())
                kept += [rest[position:start], HOLE if find is _boxes else f"{HOLE}\n"]
                position = end
            if len(marked) > MAX_MARKS:
                return Reading([*marked, "and more"], [])
        rest = "".join([*kept, rest[position:]])
    sentences = [sentence.strip() for sentence in _SENTENCE_END.split(rest) if sentence.strip()]
    first = next((number for number, sentence in enumerate(sentences) if HOLE in sentence), 0)
    return Reading(list(filter(None, marked)), sentences[first:])


def _tidied(reply: str) -> str:
    """With displayed formulas on one line, and without the numbers of headings and lists."""
    reply = _NUMBERED_HEADING.sub("", reply.replace(HOLE, "").replace("\r\n", "\n"))
    if {"1", "2"} <= set(_NUMBERED.findall(reply)):
        reply = _NUMBERED.sub("", reply)
    return _DISPLAY.sub(lambda display: " ".join(display[0].split()), reply)


def _boxes(text: str) -> Iterator[tuple[int, str, int]]:
    position = 0
    while box := _BOX.search(text, position):
        close = _closing_brace(text, box.end()) if box[0].endswith("{") else _closing_tag(text, box.end())
        if not close:
            return
        inside = text[box.end() : close.start()]
        if len(inside) < 1000 and _BOX.search(inside):  # a box in a tag
            position = box.end()
            continue
        position = close.end()
        yield box.start(), inside, position


def _closing_brace(text: str, start: int) -> re.Match[str] | None:
    depth = 1
    for brace in _BRACES.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return brace
    return None


def _closing_tag(text: str, start: int) -> re.Match[str] | None:
    return re.compile("</answer>", re.IGNORECASE).search(text, start)


def _labels(text: str) -> Iterator[tuple[int, str, int]]:
    """The answer is the rest of the label's sentence, or else the next line with anything in it."""
    labels = list(_LABEL.finditer(text))[-2 * MAX_MARKS :]
    last_mark = max(labels[-1].start() if labels else 0, text.rfind(HOLE))
    last_sum = text.rfind("=")
    for label in labels:
        window = text[label.end() : label.end() + 2000]
        gap = len(window) - len(window.lstrip())
        answer = _SENTENCE_END.split(window[gap:], maxsplit=1)[0]
        end = label.end() + gap + len(answer)
        # "Answer:" may only introduce the working: "Answer: She sells 16 - 7 = 9 eggs. [...] #### 18".
        goes_on = label[0].rstrip("*_").endswith(":") and last_sum >= end
        if HOLE not in answer and not ((last_mark >= end or goes_on) and _is_working(answer)):
            yield label.start(), answer, end


def _is_working(text: str) -> bool:
    return "=" in text or len(text.split()) > 3 or text.rstrip("* ").endswith(":")
