"""Hypothesis settings for tests/fuzz, and ways to spoil well-formed input."""

import os
from copy import deepcopy
from itertools import pairwise

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

LONG_RUN = int(os.environ.get("FUZZ_EXAMPLES") or 0)


def fuzz(examples):
    """The same few examples every time, or FUZZ_EXAMPLES random ones."""
    chosen = settings(
        max_examples=LONG_RUN or examples,
        derandomize=not LONG_RUN,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: pytest.mark.timeout(0)(chosen(test)) if LONG_RUN else chosen(test)


AWKWARD = [
    "",
    " ",
    "\n",
    "a\nb",
    "\r",
    "\0",
    "a\0b",
    "\u2028",
    "\ufeff",
    "é",
    "😀",
    "..",
    "/",
    "*",
    "[",
    "\\",
]
AWKWARD += ["{", '"', "0", "-1", "nan", "1e999", "²", "x" * 300]
EXTREMES = [0, 1, -1, 2**31, 2**63, -(2**64), 10**400, 0.5, 1e308, 5e-324, float("inf"), float("nan")]

texts = st.sampled_from(AWKWARD) | st.text(max_size=8)
broken_texts = texts | st.sampled_from(["\ud800", "a\udc80"])
numbers = st.sampled_from(EXTREMES) | st.integers(-3, 10)


def nested(leaves, keys=texts):
    def holding(inner):
        return st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3)

    return st.one_of(leaves, holding(leaves), holding(leaves | holding(leaves)))


finite = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
json_values = nested(st.none() | st.booleans() | finite | broken_texts, broken_texts)
odd_values = nested(st.none() | st.booleans() | numbers | broken_texts, broken_texts)

_SCRAPS = [bytes([byte]) for byte in b'\0\xff\x80\r\n\t ",:;={}[]\\-.e09#']
_SCRAPS += [b"\xef\xbb\xbf", b"\xff\xfe", b"\\ud800", b"NaN", b"null", b"9" * 5000, b"[" * 2000]
scraps = st.sampled_from(_SCRAPS) | st.binary(min_size=1, max_size=4)


@st.composite
def damaged(draw, originals):
    """Bytes with a few pieces put in, written over, dropped or repeated, or with their end cut off."""
    data = draw(originals)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        how = draw(st.sampled_from(["insert", "overwrite", "drop", "repeat", "cut"]))
        if how in ("insert", "overwrite"):
            scrap = draw(scraps)
            data = data[:at] + scrap + data[at + len(scrap) * (how == "overwrite") :]
        elif how == "cut":
            data = data[:at]
        else:
            end = at + draw(st.integers(1, 16))
            data = data[:at] + data[at:end] * 2 * (how == "repeat") + data[end:]
    return data


@st.composite
def altered(draw, originals, values=odd_values, keys=broken_texts):
    """Plain data with a member or two replaced, removed or added, at any depth."""
    holder = [deepcopy(draw(originals))]
    for _ in range(draw(st.integers(1, 2))):
        places = list(_places(holder))
        parent, key = places[-1 - draw(st.integers(0, len(places) - 1))]
        how = draw(st.sampled_from(["replace", "replace", "replace", "remove", "add"]))
        if how == "remove" and parent is not holder:
            del parent[key]
        else:
            parent[draw(keys) if how == "add" and isinstance(parent, dict) else key] = deepcopy(draw(values))
    return holder[0]


def _places(holder):
    for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])


cuts = st.lists(st.integers(0, 20_000), max_size=12)


def pieces(data, places):
    ends = sorted(place % (len(data) + 1) for place in places)
    return [data[start:stop] for start, stop in pairwise([0, *ends, len(data)])]


def assert_one_line(error):
    """Fit for a terminal: no line break, control character or lone surrogate."""
    assert str(error).isprintable(), repr(str(error))
