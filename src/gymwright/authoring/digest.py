"""Computes a digest of an environment's source code, which changes when its grader might have."""

import hashlib
import inspect
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

_OUR_BASES = ("gymwright.authoring.", "gymwright.openreward.")


def source_digest(classes: Sequence[type]) -> str | None:
    """Return a digest of the classes' names and source files, or None if a class has no file."""
    if (files := source_files(classes)) is None:
        return None
    parts = sorted(hashlib.sha256(file.read_bytes()).hexdigest() for file in files)
    return hashlib.sha256(" ".join([*(cls.__qualname__ for cls in classes), *parts]).encode()).hexdigest()


def source_files(classes: Sequence[type]) -> set[Path] | None:
    """Return the files that define these classes and their bases, and the neighbours that they import.

    Data files, installed packages and our own base classes are not covered. Returns None if a class has no
    file, as in a notebook.
    """
    files: set[Path] = set()
    for base in (base for cls in classes for base in cls.__mro__):
        if base.__module__ in ("builtins", "abc") or base.__module__.startswith(_OUR_BASES):
            continue
        module = sys.modules.get(base.__module__)
        if module is None or (file := _file_of(module)) is None:
            return None
        _gather(module, file.parent, files)
    return files


def _gather(module: ModuleType, folder: Path, files: set[Path]) -> None:
    """Add a module's file to `files`, and then those of the modules within `folder` that it uses."""
    file = _file_of(module)
    if file is None or file in files or not file.is_relative_to(folder):
        return
    package = module.__name__.split(".")[:2]
    if package[0] == "gymwright" and package[-1] != "examples" and files:  # it may be inside the project
        return
    if "site-packages" in file.relative_to(folder).parts:  # a virtual environment inside the project
        return
    files.add(file)
    for value in list(vars(module).values()):
        if inspect.ismodule(value):
            _gather(value, folder, files)
        elif (inspect.isclass(value) or inspect.isfunction(value)) and value.__module__ in sys.modules:
            _gather(sys.modules[value.__module__], folder, files)


def _file_of(module: ModuleType) -> Path | None:
    name = vars(module).get("__file__")
    return Path(name) if name and Path(name).is_file() else None
