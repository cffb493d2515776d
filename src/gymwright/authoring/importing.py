"""Imports an author's file, with its neighbours importable as they are when it runs as a script."""

import difflib
import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from gymwright.core.errors import GymwrightError, one_line

IMPORTING: ContextVar[Path | None] = ContextVar("importing", default=None)
"""The file whose top level is being run."""

_added_folders: set[Path] = set()


class _SdkImporter(MetaPathFinder, Loader):
    """Gives a file that imports `openreward` our stand-in, whether or not that SDK is installed.

    Once a file has it, the whole process keeps it, so that an import inside a method gets it too.
    """

    def __init__(self) -> None:
        self.is_used = False

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """Hide the real SDK in the block, and put it back unless the block has imported ours."""
        if self.is_used or self in sys.meta_path:
            yield
            return
        real = {
            name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "openreward"
        }
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            if not self.is_used:
                sys.meta_path.remove(self)
                sys.modules.update(real)

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.split(".")[0] == "openreward" else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        self.is_used = True
        sdk = importlib.import_module("gymwright.openreward.sdk")  # by name, since it is built on this layer
        module: ModuleType = sdk.stand_in(spec.name)
        return module

    def exec_module(self, module: ModuleType) -> None:
        """Do nothing, since the module is made whole."""


_SDK = _SdkImporter()


def uses_sdk(environment: type) -> bool:
    """Return whether a module that defines the class or one of its bases has a name from the stand-in."""
    modules = [sys.modules.get(base.__module__) for base in environment.__mro__] if _SDK.is_used else []
    homes = (
        value.__name__ if inspect.ismodule(value) else value.__module__
        for module in filter(None, modules)
        for value in vars(module).values()
        if inspect.ismodule(value) or inspect.isclass(value)
    )
    return any(home.removeprefix("gymwright.").split(".")[0] == "openreward" for home in homes)


def import_file(path: Path) -> ModuleType:
    """Run a Python file as a new module, and return that module.

    Raises `GymwrightError`, with the line and a remedy, if the file is missing or raises.
    """
    if not path.is_file():
        raise GymwrightError(no_such_file(path))
    file = path.resolve()
    root = root_of(file)
    _put_first(root, file.parent)
    # A name of its own, since half the world's environments live in an `env.py`.
    unique = f"{file.stem.replace('.', '_')}_{hashlib.sha256(bytes(file)).hexdigest()[:8]}"
    name = ".".join([*file.parent.relative_to(root).parts, unique])
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    earlier = IMPORTING.set(path)
    try:
        # Compiled here, since cached bytecode misses an edit made within the same second.
        with _SDK.standing_in():
            exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(file)]
        where = f"{path}, line {lines[-1]}" if lines else str(path)
        raise GymwrightError(f"{where}: {_explained(error)}") from error
    finally:
        IMPORTING.reset(earlier)
    return module


def root_of(file: Path) -> Path:
    """Return the folder that holds the file's outermost package, or else the file's own folder."""
    root = file.parent
    while (root / "__init__.py").is_file():
        root = root.parent
    return root


def _explained(error: BaseException) -> str:
    if isinstance(error, GymwrightError):
        return str(error)
    text = f"{type(error).__name__}: {one_line(error)}"
    if isinstance(error, ModuleNotFoundError):
        return f"{text}; install it for {sys.executable}, or put it beside the file"
    return text


def _put_first(*folders: Path) -> None:
    """Move these folders to the front of `sys.path`."""
    for folder in folders:
        _unload_shadowed_modules(folder)
        _added_folders.add(folder)
        sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    importlib.invalidate_caches()


def _unload_shadowed_modules(folder: Path) -> None:
    """Unload other targets' modules that have the name of one in this folder, such as `models.py`."""
    others = _added_folders - {folder}
    tops = {name.partition(".")[0] for name in list(sys.modules)} if others else ()
    shadowed = {top for top in tops if (folder / f"{top}.py").is_file() or (folder / top).is_dir()}
    for name, module in list(sys.modules.items()):
        if (top := name.partition(".")[0]) in shadowed:
            file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
            if any(file == other / f"{top}.py" or file.is_relative_to(other / top) for other in others):
                del sys.modules[name]


def no_such_file(path: Path) -> str:
    """Return the message for a missing file, which suggests a similar name if there is one."""
    near: list[str] = []
    with suppress(OSError):
        near = difflib.get_close_matches(path.name, os.listdir(path.parent), n=1, cutoff=0.8)  # noqa: PTH208
    remedy = (
        f"did you mean {path.with_name(near[0])}?" if near else f"check the path, which is {path.absolute()}"
    )
    return f"{path}: no such file; {remedy}"
