"""Share a bill in whole cents."""


def share(cents: int, weights: list[int]) -> list[int]:
    """In proportion, rounded down. The cents left go to the largest remainders, and the first of equals."""
    total = sum(weights)
    parts = [cents * weight // total for weight in weights]
    remainders = [cents * weight % total for weight in weights]
    queue = sorted(range(len(weights)), key=lambda person: (-remainders[person], person))
    for person in queue[: cents - sum(parts)]:
        parts[person] += 1
    return parts
