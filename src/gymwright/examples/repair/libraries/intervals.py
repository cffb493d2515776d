"""Merge ranges of whole numbers. Both ends belong to a range."""


def touches(first: list[int], second: list[int]) -> bool:
    """Whether no number lies between them. `first` does not start later."""
    return second[0] <= first[1] + 1


def merge(ranges: list[list[int]]) -> list[list[int]]:
    """The fewest ranges that cover the same numbers, in order."""
    merged: list[list[int]] = []
    for current in sorted(ranges):
        if merged and touches(merged[-1], current):
            merged[-1][1] = max(merged[-1][1], current[1])
        else:
            merged.append(list(current))
    return merged
