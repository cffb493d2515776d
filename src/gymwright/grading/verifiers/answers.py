"""Finding what a reply offers as its final answer, and whether it offers more than one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

MAX_REPLY = 1_000_000
MAX_MARKS = 100
HOLE = "\0"
"""Stands in a sentence for an answer that was taken out of it."""

DOUBT = re.compile(
    r"\b(or|either|alternatively|otherwise|unless|maybe|perhaps|possibl[ey]|probably|actually|instead|correction"
    r"|(could|might|may|can|should)( also| well)? be)\b",
    re.IGNORECASE,
)
_ALTERNATIVE = re.compile(r"\b(or|either)\b", re.IGNORECASE)
_SENTENCE_END = re.compile(r"\n|(?<=[^\s.][.!?])(?<!\b[A-Z]\.)(?<!\b[DMS][rt]\.)\s+(?=[^\sa-z])")
_NUMBERED = re.compile(r"^[ \t]{0,8}(\d{1,2})[.)] ", re.MULTILINE)
_NUMBERED_HEADING = re.compile(r"^#{1,6} \d{1,2}[.)] (?=[^\W\d])", re.MULTILINE)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{|<answer>", re.IGNORECASE)
_BRACES = re.compile(r"\\.|[{}]")
_LABEL = re.compile(
    r"""(?: ^[ \t]{0,8}\#{4}(?!\#)                    # GSM8K's mark, where it is no heading
            (?= [ \t]*[-$\d] | (?!.*answer).*\s*\Z )
          | (?-i: ^[ \t]{0,8}A:(?!.*\n\s*B:) )        # where it opens no list of options
          | (?<!find\ the\ )(?<!get\ the\ )(?<!check\ the\ )(?<!verify\ the\ )\banswers?[*_]{0,2}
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
    before, hole, after = sentence.partition(HOLE)
    return bool(_ALTERNATIVE.search(before) or DOUBT.search(after) if hole else DOUBT.search(before))


def read(reply: str) -> Reading:
    reply = reply.replace(HOLE, "").replace("\r\n", "\n")
    reply = _NUMBERED_HEADING.sub("", reply)
    if len(set(_NUMBERED.findall(reply)) & {"1", "2"}) == 2:
        reply = _NUMBERED.sub("", reply)
    marked, rest = [], reply
    for find in (_boxes, _labels):
        kept, position = [], 0
        for start, answer, end in find(rest):
            if start >= position:
                marked.append(answer.strip())
                kept += [rest[position:start], HOLE]
                position = end
            if len(marked) > MAX_MARKS:
                return Reading([*marked, "and more"], [])
        rest = "".join([*kept, rest[position:]])
    sentences = [sentence.strip() for sentence in _SENTENCE_END.split(rest) if sentence.strip()]
    first = next((number for number, sentence in enumerate(sentences) if HOLE in sentence), 0)
    return Reading(list(filter(None, marked)), sentences[first:])


def _boxes(text: str) -> Iterator[tuple[int, str, int]]:
    position = 0
    while box := _BOX.search(text, position):
        close = _closing_brace(text, box.end()) if box[0].endswith("{") else _closing_tag(text, box.end())
        if not close:
            return
        inside = text[box.end() : close.start()]
        if _BOX.search(inside, 0, 1000) and len(inside) < 1000:  # a box in a tag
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
    for label in _LABEL.finditer(text):
        window = text[label.end() : label.end() + 2000]
        gap = len(window) - len(re.sub(r"\A(\s|\$\$|\\\[)*", "", window))
        answer = _SENTENCE_END.split(window[gap:], maxsplit=1)[0]
        if HOLE not in answer:  # or it was boxed, and has been taken
            yield label.start(), answer, label.end() + gap + len(answer)
