"""Which programs a shell command names. A heuristic: a script or a variable hides them."""

import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import dropwhile, pairwise

_PASSES_ON = {*"sudo env command exec time nohup nice timeout xargs setsid busybox builtin".split()}
_TAKE_A_VALUE = {"-u", "-g", "-s", "-I"}
_KEYWORDS = {*"if then else elif do while until ! { }".split()}
_SHELLS = {"bash", "sh", "dash", "zsh", "eval"}
_SEPARATOR = re.compile(r"[;&|()`\n]+")
_COMMENT = re.compile(r"^[ \t]*#.*|(?<= )# [^'\"\n]*$", re.MULTILINE)
_MAX_DEPTH = 4


def commands_in(script: str, depth: int = _MAX_DEPTH) -> Iterator[list[str]]:
    """Each simple command as its words, with the program's bare name first."""
    current: list[str] = []
    for word in [*_words(_COMMENT.sub("", _without_documents(script.replace("\\\n", "")))), ";"]:
        if _SEPARATOR.fullmatch(word):
            yield from _unwrapped(current, depth)
            current = []
            continue
        current.append(word)
        if depth and (inner := re.search(r"\$\(|`", word)):  # within quotes
            yield from commands_in(word[inner.end() :], depth - 1)


def is_like(command: Sequence[str], example: str) -> bool:
    """Whether it is the example's program, with at least its arguments. `-rf` is `-f` and `-r`."""
    program, *wanted = example.split()
    if wanted and wanted[0].isalpha():  # a sub-command: `git stash push` is not `git push`
        plain = [word for before, word in pairwise(command) if word[:1] != "-" and before not in ("-C", "-c")]
        if plain[:1] != wanted[:1]:
            return False
    return command[0] == program and _options(wanted) <= _options(command[1:])


def _without_documents(script: str) -> str:
    """A here-document is data, unless a shell reads it."""
    kept, ending = [], None
    for line in script.split("\n"):
        if ending:
            ending = None if line.strip() == ending else ending
            continue
        kept.append(line)
        opened = re.search(r"""(?<!<)<<-? ?['"]?([A-Za-z_]\w*)""", line)
        if opened and not re.search(r"\b(?:ba|da|z)?sh\b(?!\S*\.)(?<!\.sh)", line):
            ending = opened[1]
    return script if ending else "\n".join(kept)


def _words(script: str) -> list[str]:
    lexer = shlex.shlex(script, posix=True, punctuation_chars=";&|()`\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    try:
        return list(lexer)
    except ValueError:  # a lone quote, as in a comment or a here-document
        return re.findall(r"[;&|()`\n]+|[^\s;&|()`]+", re.sub(r"""['"\\]""", "", script))


def _unwrapped(words: Sequence[str], depth: int) -> Iterator[list[str]]:
    words = list(
        dropwhile(lambda word: word in _KEYWORDS or re.match(r"\w+=|-|\d+[smh]?$|\d?[<>]", word), words)
    )
    if not words:
        return
    program, arguments = words[0].rpartition("/")[2], words[1:]
    yield [program, *arguments]
    if depth and program in _PASSES_ON and [program, *arguments[:1]] != ["command", "-v"]:
        values = {number + 1 for number, word in enumerate(arguments[:4]) if word in _TAKE_A_VALUE}
        yield from _unwrapped([word for n, word in enumerate(arguments) if n not in values], depth - 1)
    elif depth and program in _SHELLS:
        yield from commands_in(" ".join(word for word in arguments if not word.startswith("-")), depth - 1)
    elif depth and "-exec" in arguments:
        yield from _unwrapped(arguments[arguments.index("-exec") + 1 :], depth - 1)


def _options(words: Sequence[str]) -> set[str]:
    short = [word for word in words if re.fullmatch(r"-[a-zA-Z]+", word)]
    return {*words, *(f"-{letter}" for word in short for letter in word[1:])} - {w for w in short if w[2:]}
