"""Tidy file paths without looking at the disk."""


def normalise(path: str) -> str:
    """Resolve `.`, `..` and repeated slashes. Above the root there is only the root."""
    absolute = path.startswith("/")
    kept: list[str] = []
    for part in path.split("/"):
        if part == ".." and kept and kept[-1] != "..":
            kept.pop()
        elif part not in ("", ".") and not (part == ".." and absolute):
            kept.append(part)
    return "/" * absolute + "/".join(kept) or "."
