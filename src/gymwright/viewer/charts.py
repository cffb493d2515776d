"""Where things go in a chart. The templates draw them as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

WIDTH, HEIGHT = 520, 190
LEFT, RIGHT, TOP, BOTTOM = 44, 508, 14, 166


class Mark(NamedTuple):
    x: float
    y: float
    at: float
    value: float


@dataclass(frozen=True)
class Chart:
    series: Mapping[str, Sequence[Mark]]
    x_ticks: Sequence[tuple[float, float]]
    y_ticks: Sequence[tuple[float, float]]
    """Each a position and its value."""


def line_chart(series: Mapping[str, Sequence[tuple[float, float | None]]], low: float, high: float) -> Chart:
    """The axis covers at least `low` to `high`."""
    known = {name: [(x, y) for x, y in points if y is not None] for name, points in series.items()}
    xs, ys = ([point[axis] for points in known.values() for point in points] for axis in (0, 1))
    across = _Axis(min([0, *xs]), max([1, *xs]), LEFT, RIGHT)
    up = _Axis(min([low, *ys]), max([high, *ys]), BOTTOM, TOP)
    marks = {
        name: [Mark(across.place(x), up.place(y), x, y) for x, y in points] for name, points in known.items()
    }
    return Chart(marks, across.ticks(8, least=1), up.ticks(5))


def bar_chart(bars: Sequence[tuple[float, int]]) -> Chart:
    half = (RIGHT - LEFT) / len(bars) / 2
    across = _Axis(0, len(bars) - 1, LEFT + half, RIGHT - half)
    up = _Axis(0, max(count for _, count in bars) or 1, BOTTOM, TOP)
    marks = [Mark(across.place(place), up.place(count), at, count) for place, (at, count) in enumerate(bars)]
    return Chart({"": marks}, [(mark.x, mark.at) for mark in marks[::2]], up.ticks(5, least=1))


class _Axis(NamedTuple):
    low: float
    high: float
    start: float
    end: float

    def place(self, value: float) -> float:
        share = (value - self.low) / ((self.high - self.low) or 1)
        return round(self.start + (self.end - self.start) * share, 1)

    def ticks(self, most: int, least: float = 0) -> list[tuple[float, float]]:
        """At round values, about `most` of them, and at least `least` apart."""
        rough = (self.high - self.low or 1) / most
        unit = 10.0 ** math.floor(math.log10(rough))
        step = max(next(unit * size for size in (1, 2, 5, 10) if unit * size >= rough * 0.999), least)
        counts = range(math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9) + 1)
        return [(self.place(count * step), count * step) for count in counts]
