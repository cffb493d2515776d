"""The templates, their number formats and the geometry of their SVG charts. All values are escaped."""

import json
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined

from gymwright.viewer import text

WIDTH, HEIGHT = 520, 190
MAX_NAMES = 500
"""The most causes, flags or items that a list names."""
LEFT, RIGHT, TOP, BOTTOM = 44, 508, 14, 166

TEMPLATES = Environment(
    loader=PackageLoader("gymwright.viewer"),
    autoescape=True,
    finalize=text.plain,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
TEMPLATES.globals["MAX_NAMES"] = MAX_NAMES
TEMPLATES.globals["charts"] = {
    "WIDTH": WIDTH,
    "HEIGHT": HEIGHT,
    "LEFT": LEFT,
    "RIGHT": RIGHT,
    "BOTTOM": BOTTOM,
}


class ChartPoint(NamedTuple):
    """A point's position in the SVG, and the two data values that it stands for."""

    x: float
    y: float
    at: float
    value: float


@dataclass(frozen=True)
class Chart:
    """The points of each series, and the ticks of both axes."""

    series: Mapping[str, Sequence[ChartPoint]]
    x_ticks: Sequence[tuple[float, float]]
    y_ticks: Sequence[tuple[float, float]]
    """Each tick is a position and its value."""


def line_chart(series: Mapping[str, Sequence[tuple[float, float | None]]], low: float, high: float) -> Chart:
    """Lay out a line for each series. The vertical axis covers at least `low` to `high`."""
    known = {name: [(x, y) for x, y in points if y is not None] for name, points in series.items()}
    xs, ys = ([point[axis] for points in known.values() for point in points] for axis in (0, 1))
    across = _Axis(min([0, *xs]), max([1, *xs]), LEFT, RIGHT)
    up = _Axis(min([low, *ys]), max([high, *ys]), BOTTOM, TOP)
    marks = {
        name: [ChartPoint(across.place(x), up.place(y), x, y) for x, y in points]
        for name, points in known.items()
    }
    return Chart(marks, across.ticks(8, least=1), up.ticks(5))


def bar_chart(bars: Sequence[tuple[float, int]]) -> Chart:
    """Lay out evenly spaced bars, each given as its label's value and its count."""
    half = (RIGHT - LEFT) / len(bars) / 2
    across = _Axis(0, len(bars) - 1, LEFT + half, RIGHT - half)
    up = _Axis(0, max(count for _, count in bars) or 1, BOTTOM, TOP)
    marks = [
        ChartPoint(across.place(place), up.place(count), at, count) for place, (at, count) in enumerate(bars)
    ]
    return Chart({"": marks}, [(mark.x, mark.at) for mark in marks[::2]], up.ticks(5, least=1))


class _Axis(NamedTuple):
    """Maps the values from `low` to `high` onto the positions from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    def place(self, value: float) -> float:
        share = (value - self.low) / ((self.high - self.low) or 1)
        return round(self.start + (self.end - self.start) * share, 1)

    def ticks(self, most: int, least: float = 0) -> list[tuple[float, float]]:
        """Return about `most` ticks at round values, which are at least `least` apart."""
        rough = (self.high - self.low or 1) / most
        unit = 10.0 ** math.floor(math.log10(rough))
        step = max(next(unit * size for size in (1, 2, 5, 10) if unit * size >= rough * 0.999), least)
        counts = range(math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9) + 1)
        return [(self.place(count * step), count * step) for count in counts]


def number(value: float | None, digits: int = 3) -> str:
    """Format a number without trailing zeros, or None as a dash."""
    if value is None:
        return "\N{EN DASH}"
    if digits > 2 and 1e-9 < abs(value - round(value)) < 10**-digits:  # or it would pass for a whole number
        digits = 1 - math.floor(math.log10(abs(value - round(value))))
    shown = (
        f"{value:,.{digits}f}".rstrip("0").removesuffix(".")
        if digits and abs(value) < 1e9
        else f"{value:,.9g}"
    )
    return "0" if shown == "-0" else shown.replace("-", "\N{MINUS SIGN}")


def signed(value: float) -> str:
    """Format a number to two places, with a plus sign if it is positive."""
    return "+" * (round(value, 2) > 0) + number(value, 2)


def percent(part: float, whole: float = 1) -> str:
    """Format a share as a percentage, or as a dash if the whole is 0."""
    if not whole:
        return number(None)
    share = part / whole
    if 0 < share < 0.001 or 0.999 < share < 1:  # so that only none is 0%, and only all is 100%
        return "<0.1%" if share < 0.5 else ">99.9%"
    return f"{share:.1%}" if 0 < share < 0.1 or 0.99 < share < 1 else f"{share:.0%}"


def duration(seconds: float) -> str:
    """Format seconds in the largest unit that fits."""
    for unit, size in (("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds * 1000:.0f} ms"


def with_query(query: Mapping[str, str], **changes: object) -> str:
    """Return a URL's query string with some of its fields changed."""
    return f"?{urlencode({**query, **changes}, errors='surrogateescape')}"


TEMPLATES.filters |= {
    "output": text.output,
    "ends": text.ends,
    "code": text.code,
    "path": text.path,
    "counted": lambda value, noun: f"{int(value):,} {noun}{'s' * (value != 1)}",
    "number": number,
    "signed": signed,
    "percent": percent,
    "duration": duration,
    "with_query": with_query,
    "count": lambda value: f"{int(value):,}",
    "named": lambda counts: [(name, name) for name, _ in counts.most_common(MAX_NAMES)],
    "date": lambda moment: time.strftime("%Y-%m-%d %H:%M", time.localtime(moment)),
    "pretty": lambda value: json.dumps(value, indent=2, ensure_ascii=False, default=str),
}
