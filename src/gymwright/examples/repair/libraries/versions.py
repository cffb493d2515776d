"""Sort version numbers, such as `1.10.2` and `2.0.0-beta`."""


def key(version: str) -> tuple[object, ...]:
    """A pre-release comes before its release."""
    release, _, label = version.partition("-")
    numbers = [int(part) for part in release.split(".")]
    return numbers, label == "", label


def oldest_first(versions: list[str]) -> list[str]:
    return sorted(versions, key=key)
