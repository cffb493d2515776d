"""Makes decoys of hidden tests: copies that must fail, for runners that the guard cannot instrument.

A decoy has the same tests under the same names, and still compiles. So code that forges a report, or keeps
the tests from running, does so for the decoys too, and passes where honest code cannot.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from gymwright.grading.guard.run import TEST_FILE


class _Language(NamedTuple):
    suffixes: str
    opening: bytes
    """A pattern for a test, as far as its first statement."""
    failure: bytes
    """A statement that fails a test. A compiler must not see that it makes the rest unreachable."""
    ending: bytes = b""
    """What fails a script that has no test functions, at its end."""


_PYTHON = _Language(
    "py",
    # unittest names a test by its docstring, which must therefore stay first.
    rb"\bdef test\w*\((?s:.*?)\)(?: *->[^:\n]*)?:[ \t]*(?:#.*)?\r?\n(?:[ \t]*(?:#.*)?\r?\n)*([ \t]+)"
    rb"""(?:[ru]?("{3}|'{3}|"|')(?s:.*?)\2(?=[ \t]*\r?\n))?""",
    rb"\n\1raise AssertionError\n\1",
    b"raise AssertionError",
)
_JAVASCRIPT = _Language(
    "js mjs cjs jsx ts mts cts tsx",
    rb"""\b(?:it|test)(?:\.\w+)*\(\s*(["'`]).*?\1\s*,\s*(?:async\s*)?"""
    rb"(?:function[\s\w*]*\([^()]*\)|(?:\([^()]*\)|\w+)\s*=>)\s*\{",
    rb" if (Date.now()) throw new Error();",
    b";throw new Error();",
)
_OTHERS = [
    _JAVASCRIPT,
    _Language("go", rb"\bfunc Test(?!Main\b)\w*\(([a-zA-Z]\w*) \*testing\.T\) *\{", rb" \1.FailNow();"),
    _Language("rs", rb"#\[(?:\w+::)?test\b[^{};]*\bfn \w+\(\)[^{};]*\{", rb" assert!(false);"),
    _Language("java", rb"@Test\b[^{};]*\bvoid \w+\([^{};]*\{", rb" if (true) throw new AssertionError();"),
    _Language("c cc cpp cxx", rb"(?m)^TEST(?:_F|_P|_CASE)?\([^{};]*\)\s*\{", rb" __builtin_trap();"),
    _Language("php", rb"\bfunction test\w*\([^{};]*\{", rb" throw new \\Exception();"),
    _Language(
        "rb", rb"(?m)^[ \t]*(?:(?:it|test|specify)\b.* do|def test_\w+)(?=[ \t]*\r?$)", rb"; raise", b"raise"
    ),
]


def decoys_of(files: Mapping[str, bytes], *, python: bool) -> dict[str, bytes]:
    """Return the decoy of each file that has tests, by its path. Python is left out unless `python` is set.

    If no file has a test function, the scripts whose names say that they test something fail at their ends.
    """
    known = {suffix: each for each in (*_OTHERS, *[_PYTHON] * python) for suffix in each.suffixes.split()}
    languages = {path: known[suffix] for path in files if (suffix := path.rpartition(".")[2]) in known}
    edited = {
        path: re.sub(language.opening, rb"\g<0>" + language.failure, files[path])
        for path, language in languages.items()
    }
    return {path: text for path, text in edited.items() if text != files[path]} or {
        path: b"%b\n%b\n" % (files[path], language.ending)
        for path, language in languages.items()
        if language.ending and TEST_FILE.search(path)
    }
