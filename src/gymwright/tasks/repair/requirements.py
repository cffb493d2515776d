"""Reads what a Python project declares: the versions of Python that it runs on, and what its tests need."""

import ast
import configparser
import re
import sys
import tomllib
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

OLDEST_MINOR = 8
"""uv and the guard need Python 3.8."""
YEAR_OF_MINOR_0 = 2012
"""From 3.8 on, Python 3.N comes out in the October before this year plus N."""

_REQUIRES_PYTHON = re.compile(r"""(?:requires-python|python_requires)\s*=\s*["']?([<>=!~][^"'\n]*)""")
_IMPORTED = re.compile(r"""(?:^\s*(?:import|from) +|import(?:orskip|_module)\(["'])(\w+)""", re.MULTILINE)
_NOT_TESTED = ("benchmarks", "doc", "docs", "examples", "scripts", "tools", "noxfile.py", "setup.py")
_REQUIREMENT_FILES = ("*requirements*.txt", "*requirements*.in", "requirements/*", "test*/*requirements*.txt")
_SETTINGS = ("pyproject.toml", "pytest.ini", "setup.cfg", "tox.ini")
_MODULES = {"attrs": "attr", "beautifulsoup4": "bs4", "pillow": "pil", "scikit-learn": "sklearn"}


def pythons_for(tree: Path, day: date) -> list[str]:
    """Return the versions of Python that a project allows, beginning with the usual one on that day."""
    allowed, usual = SpecifierSet(), day.year - YEAR_OF_MINOR_0 - 1
    for name in ("pyproject.toml", "setup.cfg", "setup.py"):
        with suppress(InvalidSpecifier):
            allowed &= SpecifierSet("".join(_REQUIRES_PYTHON.findall(_text(tree / name))[:1]))
    minors = range(OLDEST_MINOR, date.today().year - YEAR_OF_MINOR_0 + 1)
    nearest = sorted(minors, key=lambda minor: (minor > usual + 1, abs(minor - usual)))
    return [f"3.{minor}" for minor in nearest if f"3.{minor}.99" in allowed or f"3.{minor}" in allowed]


def first_day_of(python: str) -> date:
    """Return the first day on which most packages worked on a version of Python."""
    return date(YEAR_OF_MINOR_0 + int(python.partition(".")[2]), 1, 1)


def is_installable(tree: Path) -> bool:
    """Return whether a project has an install step. A pyproject.toml may hold only the settings of tools."""
    tables = re.search(
        r"^\[(project|build-system|tool\.poetry)\]", _text(tree / "pyproject.toml"), re.MULTILINE
    )
    return bool(tables) or (tree / "setup.py").is_file()


def requirements_of(tree: Path, own: Sequence[str]) -> list[str]:
    """Return what a project and its tests need. `own` are the `Requires-Dist` lines of its metadata.

    Of its optional and development dependencies, only those are taken that its code imports, and the pytest
    plug-ins that it mentions. Nothing is taken that it does not declare, and their versions are left open.
    """
    if not is_installable(tree):
        own = _lines(_text(tree / "requirements.txt"))
    needed = [each for each in _parsed(own) if "extra" not in str(each.marker)]
    files = [path for path in tree.rglob("*.py") if path.relative_to(tree).parts[0] not in _NOT_TESTED]
    code = "\n".join(map(_text, files))
    imported = set(map(_stem, {*_IMPORTED.findall(code)} - sys.stdlib_module_names))
    options = re.findall(r"addopts\s*=.*(?:\n[ \t].*)*", "\n".join(_text(tree / name) for name in _SETTINGS))
    said = "\n".join([code, *options]).replace("-", "_")
    for each in _parsed([*own, *_declared(tree)]):
        name = canonicalize_name(each.name)
        plugin = name.removeprefix("pytest-").replace("-", "_") if name.startswith("pytest-") else None
        is_used = re.search(rf"(?<![a-z]){plugin}", said) if plugin else _stem(name) in imported
        marker = re.sub(r"""extra == ["'][^"']*["']""", "os_name != ''", str(each.marker or ""))
        if is_used and not each.url:
            needed.append(Requirement(f"{each.name}[{','.join(each.extras)}]" + f"; {marker}" * bool(marker)))
    return sorted({str(each) for each in needed if not each.url})


def _stem(name: str) -> str:
    """Return what a distribution and its module have in common, such as `yaml` for PyYAML."""
    name = _MODULES.get(name, name).lower()
    return re.sub(r"[-_.]", "", re.sub(r"^(python-|py(?=\w{3}))|-python$", "", name))


def _declared(tree: Path) -> Iterator[str]:
    """Yield all that may be a requirement, from each place in which projects list those."""
    for path in (path for pattern in _REQUIREMENT_FILES for path in sorted(tree.glob(pattern))):
        yield from _lines(_text(path))
    with suppress(tomllib.TOMLDecodeError):
        yield from _in_table(tomllib.loads(_text(tree / "pyproject.toml")), is_listed=False)
    for name in ("setup.cfg", "tox.ini"):
        with suppress(configparser.Error):
            (parser := configparser.RawConfigParser(strict=False)).read_string(_text(tree / name))
            lists = [each.get(key, "") for each in parser.values() for key in ("deps", "tests_require")]
            yield from _lines("\n".join(lists))
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        for node in ast.walk(ast.parse(_text(tree / "setup.py"))):
            if (
                isinstance(node, ast.keyword | ast.Assign)
                and "require" in ast.unparse(node).split("=")[0].lower()
            ):
                yield from (str(each.value) for each in ast.walk(node) if isinstance(each, ast.Constant))


def _in_table(value: Any, *, is_listed: bool) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            if is_listed and isinstance(inner, str | dict) and key not in ("python", "include-group"):
                yield key  # Poetry's form
            yield from _in_table(inner, is_listed=is_listed or "dependenc" in key or key == "deps")
    elif isinstance(value, list) and is_listed:
        yield from (each for each in value if isinstance(each, str))


def _parsed(lines: Sequence[str]) -> Iterator[Requirement]:
    for line in lines:
        with suppress(InvalidRequirement):
            yield Requirement(line)


def _lines(text: str) -> list[str]:
    return [re.sub(r"\s(#|--hash|\\$).*", "", line).strip() for line in text.splitlines()]


def _text(path: Path) -> str:
    """Return a plain file's text, or "". A link could lead to any file of this machine's."""
    return path.read_text(errors="replace") if path.is_file() and not path.is_symlink() else ""
