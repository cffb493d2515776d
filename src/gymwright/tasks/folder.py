"""Reads the parts of a task's folder, and the variables in its settings.

A task is someone else's work, so it gets no file from outside its folder, and only the variables it is
allowed.
"""

import codecs
import difflib
import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path

from gymwright.core.errors import DeclarationError
from gymwright.sandbox.spec import check_variables
from gymwright.tasks.text import read_text

_OPTIONAL_PARTS = ("task.toml", "environment", "solution")
_CANARY = re.compile(r"<!--.*canary.*-->|#.*canary.*", re.IGNORECASE)


class Layout:
    """Finds the parts of a task, by their paths from its folder.

    A part that is missing is None. One of the wrong kind, or behind a link out of the folder, raises
    `DeclarationError`.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._names = os.listdir(folder)  # noqa: PTH208

    def folder(self, name: str) -> Path | None:
        """Return a part that must be a folder."""
        return self._part(name, stat.S_IFDIR, "a folder")

    def file(self, name: str) -> Path | None:
        """Return a part that must be a file."""
        return self._part(name, stat.S_IFREG, "a file")

    def script(self, name: str) -> Path | None:
        """Return a part that must be a file in an encoding that bash can run."""
        if path := self.file(name):
            with path.open("rb") as file:
                first = file.readline(200)
            if first.endswith(b"\r\n") or first.startswith(codecs.BOM_UTF8) or b"\0" in first:
                raise DeclarationError(
                    f"bash cannot run {name}; save it as UTF-8 with no mark, and Unix line endings"
                )
        return path

    def instruction(self, prefix: str) -> str:
        """Return the instruction without its canary lines. `prefix` is a step's folder, or empty."""
        name = f"{prefix}instruction.md"
        if not (path := self.file(name)):
            if not prefix and (self._folder / "steps").is_dir():
                raise DeclarationError(
                    f"{name} is missing, and task.toml lists nothing of steps/ under [[steps]]"
                )
            raise DeclarationError(f"{name} is missing; write the agent's prompt in it")
        lines = dropwhile(lambda line: _CANARY.fullmatch(line.strip()), read_text(path).split("\n"))
        if not (text := "\n".join(lines).strip("\n")).strip():
            raise DeclarationError(f"{name} is empty; write the agent's prompt in it")
        return text

    def warnings(self, steps: Collection[str], sent: Iterable[Path]) -> Iterator[str]:
        """Yield a warning for each part that will not be used as its author expects.

        `steps` are the steps that task.toml lists, and `sent` are the folders that go into sandboxes.
        """
        names = {name.lower(): name for name in self._names}
        for part in _OPTIONAL_PARTS:
            if part not in self._names and not (self._folder / part).exists():
                for close in difflib.get_close_matches(part, names, 1, cutoff=0.8):
                    yield f"{names[close]} is not used (did you mean {part}?)"
        present = self._folder.glob("steps/*/") if "steps" in names else ()
        for name in sorted({path.name for path in present} - set(steps)):
            yield f"steps/{name} is not played, since task.toml does not list it under [[steps]]"
        for link in (path for top in sorted(set(sent)) for path in _links_in(top) if _leads_out(path, top)):
            yield f"{link.relative_to(self._folder)} links out of its folder, so it will lead nowhere"

    def _part(self, name: str, kind: int, wanted: str) -> Path | None:
        """Return a part's path. A link must not bring the host's files into a prompt or a sandbox."""
        text = str(self._folder)
        # Resolving a path looks at every folder from the root, so that is left for a part behind a link.
        for piece in name.split("/"):
            try:
                mode = os.lstat(text := f"{text}/{piece}").st_mode
            except (FileNotFoundError, NotADirectoryError):
                return None
            if stat.S_ISLNK(mode):
                break
        path = self._folder / name
        if stat.S_ISLNK(mode):
            if not path.exists():
                if path.is_symlink():
                    raise DeclarationError(f"{name} is a link that leads nowhere")
                return None
            if not path.resolve().is_relative_to(self._folder):
                raise DeclarationError(f"{name} links to outside the task's folder")
            mode = path.stat().st_mode
        if stat.S_IFMT(mode) != kind:
            raise DeclarationError(f"{name} must be {wanted}")
        return path


def _links_in(folder: Path | os.DirEntry[str]) -> Iterator[Path]:
    """Yield the links beneath a folder. An unreadable folder is reported when its files are hashed."""
    with suppress(PermissionError):
        for entry in list(os.scandir(folder)):
            if entry.is_symlink():
                yield Path(entry)
            elif entry.is_dir():
                yield from _links_in(entry)


def _leads_out(link: Path, folder: Path) -> bool:
    if (target := link.readlink()).is_absolute():
        return False
    return not Path(os.path.normpath(link.parent / target)).is_relative_to(folder)


_REFERENCE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
_IN_COMPOSE = re.compile(r"\$(?:\$|([A-Za-z_]\w*)|\{(\w+)(?::?([-?])([^}]*))?\})")


class Variables:
    """Fills in `${VAR}` in a task's settings, reading only the `allowed` variables of this machine."""

    def __init__(self, allowed: Collection[str]) -> None:
        self._allowed = allowed
        self._withheld: set[str] = set()
        self.were_read = False
        """Whether any of the allowed variables has been asked for."""

    @property
    def warnings(self) -> list[str]:
        """A warning for each variable that was left unset because it is not allowed."""
        return [
            f"${{{name}}} is left unset; pass --allow-env {name} to give the task this machine's value"
            for name in sorted(self._withheld)
        ]

    def fill(self, table: Mapping[str, str]) -> dict[str, str]:
        """Fill in a table of task.toml.

        A value that is one withheld variable gets its fallback, or is left out. Inside longer text, such a
        reference stays as it is written, which is how Harbor reads it.
        """
        filled = {}
        for name, value in table.items():
            if not (whole := _REFERENCE.fullmatch(value)):
                filled[name] = _REFERENCE.sub(
                    lambda m: self._value(m) if m[1] in self._allowed else m[0], value
                )
            elif whole[1] in self._allowed or whole[2] is not None:
                filled[name] = self._value(whole)
            else:
                self._withheld.add(whole[1])
        check_variables(filled)
        return filled

    def interpolate(self, text: str, known: Mapping[str, str]) -> str:
        """Fill in a compose file's text as Compose does: `$$` is a dollar, and an unset variable is empty."""

        def value(reference: re.Match[str]) -> str:
            if not (name := reference[1] or reference[2]):
                return "$"
            fallback = reference[4] if reference[3] == "-" else None
            if name not in known and name not in self._allowed and fallback is None:
                self._withheld.add(name)
            return known.get(name) or self._read(name) or fallback or ""

        return _IN_COMPOSE.sub(value, text)

    def _value(self, reference: re.Match[str]) -> str:
        name, fallback = reference.groups()
        if (value := self._read(name)) is None and fallback is None:
            raise DeclarationError(f"it needs the variable {name}, which is not set")
        return value or fallback or ""

    def _read(self, name: str) -> str | None:
        self.were_read |= name in self._allowed
        return os.environ.get(name) if name in self._allowed else None
