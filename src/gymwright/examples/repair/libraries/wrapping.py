"""Break text into lines of a given width."""


def pieces(text: str, width: int) -> list[str]:
    """The words, with any that is too long for a line cut into parts."""
    return [word[start : start + width] for word in text.split() for start in range(0, len(word), width)]


def wrap(text: str, width: int) -> list[str]:
    """Each line takes as many words as fit."""
    lines: list[str] = []
    for word in pieces(text, width):
        if lines and len(lines[-1]) + 1 + len(word) <= width:
            lines[-1] += " " + word
        else:
            lines.append(word)
    return lines
