"""Comparing values that hold no code."""

import math
from typing import Any


def same(got: Any, expected: Any, tolerance: float) -> bool:
    """A tuple equals a list, and 1 equals 1.0, but True is not 1. The tolerance is absolute and relative."""
    if isinstance(expected, list | tuple):
        return (
            isinstance(got, list | tuple)
            and len(got) == len(expected)
            and all(same(*pair, tolerance) for pair in zip(got, expected, strict=True))
        )
    if isinstance(expected, dict):
        return (
            isinstance(got, dict)
            and got.keys() == expected.keys()
            and all(same(got[key], value, tolerance) for key, value in expected.items())
        )
    if isinstance(got, bool) != isinstance(expected, bool):
        return False
    numbers = [each for each in (got, expected) if isinstance(each, int | float) and not abs(each) > 1e308]
    if len(numbers) == 2 and any(isinstance(each, float) for each in numbers):
        close = math.isclose(got, expected, rel_tol=tolerance, abs_tol=tolerance)
        return close or (math.isnan(got) and math.isnan(expected))
    return bool(got == expected)
