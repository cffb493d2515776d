"""A unified diff of two texts, in bounded time, with exact counts however much of it is shown."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import Match, SequenceMatcher
from typing import NamedTuple

MAX_WIDTH = 2000
MAX_PAIRS = 100_000
"""The most pairs of lines that difflib compares at once, since its time grows faster than their number."""
MAX_DEPTH = 8

NO_NEWLINE = "\\ No newline at end of file"


class LineDiff(NamedTuple):
    """The lines of a unified diff, and the counts of the whole diff.

    A line that begins with a backslash is a remark, such as how many lines were left out at that place.
    """

    lines: list[str]
    added: int
    removed: int
    is_cut: bool


def compare_lines(old: str, new: str, limit: int) -> LineDiff:
    """Return a diff of about `limit` lines at most. Carriage returns stay in the lines that have them."""
    before, after = _split(old), _split(new)
    hunks = list(_Matcher(before, after).get_grouped_opcodes())
    edits = [each for hunk in hunks for each in hunk if each[0] != "equal"]
    removed, added = sum(each[2] - each[1] for each in edits), sum(each[4] - each[3] for each in edits)
    # One long run of removals must not crowd out the lines that took their place.
    longest = limit if added + removed <= limit else max(limit // 3, 1)
    lines: list[str] = []
    is_cut = False
    for number, hunk in enumerate(hunks):
        if len(lines) >= limit:
            left = len(hunks) - number
            return LineDiff([*lines, f"\\ {left:,} more hunk{'s' * (left > 1)}"], added, removed, True)
        lines.append(f"@@ -{_span(hunk[0][1], hunk[-1][2])} +{_span(hunk[0][3], hunk[-1][4])} @@")
        for tag, i, i_end, j, j_end in hunk:
            if len(lines) >= limit:
                return LineDiff([*lines, "\\ The rest is left out"], added, removed, True)
            gone, come = before[i:i_end], after[j:j_end]
            sides = [(" ", gone, [])] if tag == "equal" else [("-", gone, come), ("+", come, gone)]
            for sign, own, other in sides:
                lines += _signed(sign, own[:longest], other)
                if tag != "equal" and (more := len(own[longest:])):
                    lines.append(f"\\ {more:,} more {'added' if sign == '+' else 'removed'}")
                    is_cut = True
    return LineDiff(lines, added, removed, is_cut)


def _split(text: str) -> list[str]:
    """Return lines with their newlines. Unlike `splitlines`, it splits at nothing else."""
    *whole, last = text.split("\n")
    return [f"{line}\n" for line in whole] + [last] * bool(last)


def _shared(a: Sequence[str], b: Sequence[str]) -> int:
    """Return the length of the start that two sequences share."""
    pairs = enumerate(zip(a, b, strict=False))
    return next((place for place, (x, y) in pairs if x != y), min(len(a), len(b)))


def _span(start: int, end: int) -> str:
    return f"{start + (end > start)},{end - start}"


def _signed(sign: str, own: Sequence[str], other: Sequence[str]) -> Iterator[str]:
    """Yield lines with their sign. A long one is cut to where it first differs from its partner."""
    for place, line in enumerate(own):
        text = line.removesuffix("\n")
        if len(text) > MAX_WIDTH:
            same = _shared(text, other[place]) if place < len(other) else 0
            start = same - MAX_WIDTH // 10 if same > MAX_WIDTH // 2 else 0
            text = "…" * bool(start) + text[start : start + MAX_WIDTH] + "…" * bool(text[start + MAX_WIDTH :])
        yield sign + text
        if not line.endswith("\n"):
            yield NO_NEWLINE


class _Matcher(SequenceMatcher[str]):
    """Matches large texts as patience diff does: first by the lines that occur once in each."""

    def __init__(self, before: Sequence[str], after: Sequence[str]) -> None:
        super().__init__()
        self._before, self._after = before, after

    def get_matching_blocks(self) -> list[Match]:
        blocks: list[Match] = []
        for i, j in _common(self._before, self._after, 0):
            if blocks and (last := blocks[-1]) and (last.a + last.size, last.b + last.size) == (i, j):
                blocks[-1] = Match(last.a, last.b, last.size + 1)
            else:
                blocks.append(Match(i, j, 1))
        return [*blocks, Match(len(self._before), len(self._after), 0)]


def _common(a: Sequence[str], b: Sequence[str], depth: int) -> list[tuple[int, int]]:
    """Return the indices of lines that both have, in the order of both."""
    head = _shared(a, b)
    tail = _shared(a[head:][::-1], b[head:][::-1])
    old, new = a[head : len(a) - tail], b[head : len(b) - tail]
    middle: list[tuple[int, int]] = []
    if len(old) * len(new) <= MAX_PAIRS:
        blocks = SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks() if old and new else []
        middle = [(i + step, j + step) for i, j, size in blocks for step in range(size)]
    elif depth < MAX_DEPTH and (anchors := _anchors(old, new)):
        i = j = 0
        for i_end, j_end in [*anchors, (len(old), len(new))]:
            middle += [(i + x, j + y) for x, y in _common(old[i:i_end], new[j:j_end], depth + 1)]
            middle.append((i_end, j_end))
            i, j = i_end + 1, j_end + 1
        middle.pop()
    elif len(old) == len(new):  # no line is unique, as in a table whose cells were edited in place
        middle = [(place, place) for place in range(len(old)) if old[place] == new[place]]
    return [
        *((place, place) for place in range(head)),
        *((head + i, head + j) for i, j in middle),
        *((len(a) - back, len(b) - back) for back in range(tail, 0, -1)),
    ]


def _anchors(a: Sequence[str], b: Sequence[str]) -> list[tuple[int, int]]:
    """Return the longest run, in the order of both, of the lines that occur once in each."""
    in_a, in_b = Counter(a), Counter(b)
    places = {line: j for j, line in enumerate(b) if in_a[line] == in_b[line] == 1}
    pairs = {places[line]: i for i, line in enumerate(a) if line in places}
    ends: list[int] = []
    previous: dict[int, int | None] = {}
    for j in pairs:
        pile = bisect_left(ends, j)
        previous[j] = ends[pile - 1] if pile else None
        ends[pile : pile + 1] = [j]
    run, last = [], ends[-1] if ends else None
    while last is not None:
        run.append((pairs[last], last))
        last = previous[last]
    return run[::-1]
