"""Find where the brackets in a text go wrong."""

OPENER = {")": "(", "]": "[", "}": "{"}


def first_error(text: str) -> int:
    """The index of the first bracket that closes wrongly, or else of the first left open, or else -1."""
    opened: list[int] = []
    for index, character in enumerate(text):
        if character in OPENER.values():
            opened.append(index)
        elif character in OPENER:
            if not opened or text[opened[-1]] != OPENER[character]:
                return index
            opened.pop()
    return opened[0] if opened else -1
