"""The templates, and how they spell numbers. Everything that they are given is escaped."""

import json
import math
import time
from collections.abc import Mapping
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined

from gymwright.viewer import charts


def number(value: float | None, digits: int = 3) -> str:
    if value is None:
        return "\N{EN DASH}"
    if digits > 2 and 1e-9 < abs(value - round(value)) < 10**-digits:  # or it would pass for a whole number
        digits = 1 - math.floor(math.log10(abs(value - round(value))))
    text = (
        f"{value:,.{digits}f}".rstrip("0").removesuffix(".")
        if digits and abs(value) < 1e9
        else f"{value:,.9g}"
    )
    return "0" if text == "-0" else text.replace("-", "\N{MINUS SIGN}")


def signed(value: float) -> str:
    return "+" * (round(value, 2) > 0) + number(value, 2)


def percent(part: float, whole: float = 1) -> str:
    if not whole:
        return number(None)
    share = part / whole
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}" if 0 < share < 0.1 else f"{share:.0%}"


def duration(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds * 1000:.0f} ms"


def with_query(query: Mapping[str, str], **changes: object) -> str:
    return f"?{urlencode({**query, **changes})}"


TEMPLATES = Environment(
    loader=PackageLoader("gymwright.viewer"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
TEMPLATES.filters |= {
    "number": number,
    "signed": signed,
    "percent": percent,
    "duration": duration,
    "with_query": with_query,
    "count": lambda value: f"{int(value):,}",
    "named": lambda counts: [(name, name) for name, _ in counts.most_common(100)],
    "date": lambda moment: time.strftime("%Y-%m-%d %H:%M", time.localtime(moment)),
    "pretty": lambda value: json.dumps(value, indent=2, ensure_ascii=False, default=str),
}
TEMPLATES.globals["charts"] = charts
