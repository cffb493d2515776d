"""Untrusted text as HTML in which nothing is hidden, reordered or mistaken for something else."""

import re
import unicodedata

from markupsafe import Markup, escape

# Controls, bytes that are not UTF-8, and characters that have no width or that change the text's direction.
_HIDDEN = (
    "\0-\x08\x0b-\x1f\x7f-\x9f\xad\u061c\u180e\u200b\u200e\u200f\u2028-\u202e\u2060-\u206f\ud800-\udfff"
    "\ufeff\ufff9-\ufffb\U000e0000-\U000e007f"
)
_IN_PROSE = re.compile(f"[{_HIDDEN}]")
_IN_CODE = re.compile(f"[{_HIDDEN}\n\xa0\u2000-\u200d\u202f\u205f\u3000\u3164]")
_ACCENT = re.compile("[\u0300-\u036f\u3099\u309a]")
_TERMINAL_CODE = re.compile(r"\x1b\[([\d;]{0,60})m|\x1b\[\??[\d;]{0,60}[A-Za-z]|\x1b\(B")
_NAMES = {"\r": "CR", "\n": "LF", "\t": "TAB", "\x1b": "ESC", "\0": "NUL"}


def plain(value: object) -> object:
    """Return a string without terminal codes and with hidden characters named, or another value as it is.

    Every value in a template passes through this, unless it is already HTML.
    """
    if isinstance(value, Markup) or not isinstance(value, str) or value.isprintable():
        return value
    return _IN_PROSE.sub(lambda found: f"⟨{_name(found[0])}⟩", _TERMINAL_CODE.sub("", value))


def output(text: str) -> Markup:
    """Return a message or a program's output, in the colours that a terminal would give it."""
    pieces, position, colour, is_bold = [], 0, "", False
    text = text.replace("\r\n", "\n")

    def add(piece: str) -> None:
        shown, classes = _marked(piece, _IN_PROSE), f"{colour}{' bold' * is_bold}".strip()
        pieces.append(f'<span class="{classes}">{shown}</span>' if classes and piece else shown)

    for code in _TERMINAL_CODE.finditer(text):
        add(text[position : code.start()])
        position = code.end()
        if code[1] is not None:
            colour, is_bold = _styled(code[1], colour, is_bold)
    add(text[position:])
    return Markup("".join(pieces))


def ends(text: str, limit: int) -> tuple[str, str]:
    """Return the start and the end of a text, of about `limit` characters, with no terminal code cut."""

    def before_code(place: int) -> int:
        start = text.rfind("\x1b", max(place - 64, 0), place)
        found = _TERMINAL_CODE.match(text, start) if start >= 0 else None
        return start if found and found.end() > place else place

    return text[: before_code(limit // 2)], text[before_code(len(text) - limit // 2) :]


def code(text: str) -> Markup:
    """Return a path or a line of a file, with a mark for whatever would make it look like another."""
    body = text.rstrip(" \t")
    shown = _marked(body, _IN_CODE)
    if not unicodedata.is_normalized("NFC", body):
        shown = _ACCENT.sub(lambda found: _mark(found[0]), shown)
    if blank := text[len(body) :]:
        shown += f'<span class="blank">{blank}</span>'
    return Markup(shown)


def path(text: str) -> Markup:
    """Return a path as `code` does, with its tabs named too."""
    return Markup(_mark("\t")).join(map(code, text.split("\t")))


def _styled(parameters: str, colour: str, is_bold: bool) -> tuple[str, bool]:
    """Apply a terminal's style code. Only boldness and six colours are kept, so no text can be concealed."""
    numbers = iter(int(each or 0) for each in parameters.split(";"))
    for number in numbers:
        if number in (38, 48):
            for _ in range(1 if next(numbers, 0) == 5 else 3):
                next(numbers, 0)
        if number in (0, 30, 37, 38, 39, 90, 97):
            colour = ""
        elif number // 10 in (3, 9) and number % 10 < 7:
            colour = f"c{number % 10}"
        is_bold = number == 1 or (is_bold and number not in (0, 22))
    return colour, is_bold


def _marked(text: str, hidden: re.Pattern[str]) -> str:
    return hidden.sub(lambda found: _mark(found[0]), str(escape(text)))


def _mark(character: str) -> str:
    return f'<span class="control">{_name(character)}</span>'


def _name(character: str) -> str:
    if "\udc80" <= character <= "\udcff":
        return f"0x{ord(character) - 0xDC00:02X}"
    return _NAMES.get(character, f"U+{ord(character):04X}")
