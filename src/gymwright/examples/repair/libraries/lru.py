"""A cache that drops the key used longest ago."""


class Cache:
    def __init__(self, size: int) -> None:
        self.size = size
        self.keys: list[str] = []

    def use(self, key: str) -> bool:
        """Whether the key was there. Afterwards it is."""
        hit = key in self.keys
        self.keys = [other for other in self.keys if other != key] + [key]
        if len(self.keys) > self.size:
            del self.keys[0]
        return hit


def hits(size: int, keys: str) -> list[bool]:
    """Use each letter in turn, on an empty cache."""
    cache = Cache(size)
    return [cache.use(key) for key in keys]
