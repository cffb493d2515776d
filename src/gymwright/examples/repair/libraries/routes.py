"""Find the fewest hops between towns. Roads go both ways."""


def neighbours(roads: list[str], town: str) -> list[str]:
    """A road is two letters, one for each end."""
    return [road[1] for road in roads if road[0] == town] + [road[0] for road in roads if road[1] == town]


def hops(roads: list[str], start: str) -> dict[str, int]:
    """To each town that can be reached."""
    distance, waiting = {start: 0}, [start]
    while waiting:
        town = waiting.pop(0)
        for other in neighbours(roads, town):
            if other not in distance:
                distance[other] = distance[town] + 1
                waiting.append(other)
    return distance
