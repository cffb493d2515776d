"""A fingerprint of the code that grades."""

import hashlib
import inspect
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType


def source_digest(classes: Iterable[type]) -> str | None:
    """Covers the files that define these classes and their bases, and the modules they use from beside them.

    Data files and installed packages are not covered. None if a class has no file, as in a notebook.
    """
    bases = [base for cls in classes for base in cls.__mro__ if base.__module__ not in ("builtins", "abc")]
    files: set[Path] = set()
    for base in bases:
        module = sys.modules.get(base.__module__)
        if module is None or (file := _file_of(module)) is None:
            return None
        _gather(module, file.parent, files)
    parts = sorted(hashlib.sha256(file.read_bytes()).hexdigest() for file in files)
    return hashlib.sha256(" ".join([*(base.__qualname__ for base in bases), *parts]).encode()).hexdigest()


def _gather(module: ModuleType, folder: Path, files: set[Path]) -> None:
    file = _file_of(module)
    if file is None or file in files or not file.is_relative_to(folder):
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
