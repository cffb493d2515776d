"""Expand run-length codes, such as `3a12bc`."""


def decode(code: str) -> str:
    """A letter is repeated by the number before it, or stands once if there is none."""
    text, digits = "", ""
    for character in code:
        if character.isdigit():
            digits += character
        else:
            text += character * (int(digits) if digits else 1)
            digits = ""
    return text
