"""Rank players by score. Equal scores share a rank, and the next ranks are skipped."""


def order(scores: dict[str, int]) -> list[str]:
    """The highest first, and equals by name."""
    return sorted(scores, key=lambda name: (-scores[name], name))


def table(scores: dict[str, int]) -> list[tuple[int, str]]:
    rows: list[tuple[int, str]] = []
    for place, name in enumerate(order(scores), 1):
        tied = rows and scores[rows[-1][1]] == scores[name]
        rows.append((rows[-1][0] if tied else place, name))
    return rows
