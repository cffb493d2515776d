"""Split one line of comma-separated values."""


def split_line(line: str) -> list[str]:
    """Within quotes a comma is text, and two quotes stand for one."""
    values, quoted, previous = [""], False, ""
    for character in line:
        if character == '"':
            quoted = not quoted
            if quoted and previous == '"':
                values[-1] += '"'
        elif character == "," and not quoted:
            values.append("")
        else:
            values[-1] += character
        previous = character
    return values
