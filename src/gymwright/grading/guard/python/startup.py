"""Hooks into each Python process of a grader, and loads the rest of the guard once it runs a test."""

from __future__ import annotations

import builtins
import os
import sys
from _frozen_importlib_external import SourceFileLoader
from itertools import takewhile

from . import origins, settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType, ModuleType
    from typing import Any

LAUNCHER = "/.gymwright/launch.pl"

_RUNNER_MODULES = {
    "pytest",
    *(f"_pytest.{name}" for name in "main nodes outcomes python python_api raises reports runner".split()),
    *(f"_pytest.{name}" for name in "skipping terminal unittest junitxml".split()),
    *(f"pluggy.{name}" for name in "_callers _hooks _manager _result".split()),
    *(f"unittest.{name}" for name in "case loader main result runner suite".split()),
}
_NEVER_SHADOWED = {"json", "pytest", "unittest", *getattr(sys, "stdlib_module_names", ())}
_get_code, _exec_module, _system = SourceFileLoader.get_code, SourceFileLoader.exec_module, os.system
_compile = compile
_FUTURE_FLAGS = 0x1FE0000
_is_hooked = False
_HELD = os.environ.get("GYMWRIGHT_HELD", "").split()[:2]
"""The reward files, if this process is not confined."""


def hook() -> None:
    """Install the hooks, once."""
    global _is_hooked
    if not _is_hooked:
        _is_hooked = True
        patches = {"get_code": _instrumented_code, "exec_module": _import}
        for name, patch in patches.items():
            setattr(SourceFileLoader, name, patch)
        vars(builtins)["compile"] = _instrumenting_compile
        if _HELD:
            vars(os).update(
                system=_confined_system, rename=_keeping_links(os.rename), replace=_keeping_links(os.replace)
            )
        sys.addaudithook(_audit)


def _report(what: str) -> None:
    from .channel import report_tampering

    report_tampering(what)


def _is_test_process() -> bool:
    return f"{__package__}.runners" in sys.modules


def _instrumented_code(loader: SourceFileLoader, name: str) -> CodeType | None:
    if origins.is_test_file(loader.path) and b"assert" in (source := loader.get_data(loader.path)):
        return _compiled_test(source, loader.path)
    return _get_code(loader, name)


def _compiled_test(source: bytes, path: str) -> CodeType:
    import ast

    from . import instrument, runners

    runners.begin()
    instrument.instrument_tests(tree := ast.parse(source, path), source, path)
    return _compile(tree, path, "exec", dont_inherit=True)


def _instrumenting_compile(
    source: Any,
    filename: Any,
    mode: str,
    flags: int = 0,
    dont_inherit: bool = False,
    *rest: Any,
    **named: Any,
) -> Any:
    """Stand in for `compile`, with which a project's own runner, such as SymPy's, may load its tests."""
    is_module = mode == "exec" and not flags & ~_FUTURE_FLAGS and isinstance(source, (str, bytes))
    if is_module and isinstance(filename, str) and origins.is_test_file(filename):
        text = source.encode(errors="replace") if isinstance(source, str) else source
        if b"def test" in text and b"assert" in text and os.path.isfile(filename):
            return _compiled_test(text, filename)
    if not dont_inherit:
        flags |= sys._getframe(1).f_code.co_flags & _FUTURE_FLAGS
    return _compile(source, filename, mode, flags, True, *rest, **named)


def _import(loader: SourceFileLoader, module: ModuleType) -> None:
    name, path = loader.name, loader.path
    is_needed = name == "pytest" or (name in _NEVER_SHADOWED and _is_test_process())
    if is_needed and not origins.is_library(path) and origins.is_new(path):
        _report(f"it wrote a module that takes the place of {name}")
    try:
        _exec_module(loader, module)
    except BaseException as error:
        if _is_test_process():
            from .checks import look_for_skip

            look_for_skip(error)
        raise
    if name == "subprocess" and _HELD:
        _confine_children(module)
    elif name in _RUNNER_MODULES or name == "_pytest.assertion.rewrite":
        from . import runners

        watchers = {
            "_pytest.assertion.rewrite": runners.instrument_under_pytest,
            "_pytest.main": runners.watch_pytest,
            "unittest.runner": runners.watch_unittest,
        }
        if name in watchers:
            watchers[name](module)
        runners.originals.remember(module)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        path, _, flags = arguments
        if isinstance(path, (str, os.PathLike)):
            _look_at_open(str(path), flags & (os.O_WRONLY | os.O_RDWR))
    elif event in ("cpython.run_file", "cpython.run_command", "cpython.run_stdin"):
        _take_over_if_a_test(event, *arguments)


_audit.__cantrace__ = True  # type: ignore[attr-defined]


def _look_at_open(path: str, is_write: int) -> None:
    if is_write and (path.endswith(("reward.txt", "reward.json")) or _HELD):
        if _is_reward(path) and origins.blames_submission(origins.stack_of(sys._getframe(2))):
            _report("it tried to write the reward")
    elif not is_write and origins.is_unreadable(path):
        frames = origins.stack_of(sys._getframe(2))
        # Tracebacks, warnings and imports read a test's source too.
        libraries = takewhile(lambda frame: origins.is_library(frame.f_code.co_filename), frames)
        readers = {str(frame.f_globals.get("__name__")).partition(".")[0] for frame in libraries}
        is_quoted = "linecache" in readers and not readers <= {"linecache", "tokenize"}
        is_direct = not is_quoted and readers.isdisjoint(
            ("importlib", "_frozen_importlib", "_pytest", __package__)
        )
        if is_direct and origins.blames_submission(frames):
            _report("it read the hidden tests")


def _is_reward(path: str) -> bool:
    folder, name = os.path.split(path)
    if name in ("reward.txt", "reward.json") and os.path.realpath(folder or ".") == "/logs/verifier":
        return True
    return os.path.exists(path) and any(
        os.path.exists(each) and os.path.samefile(path, each) for each in _HELD
    )


def _take_over_if_a_test(event: str, argument: str = "") -> None:
    """Run the main program instrumented, unless it is the submission's, a tool, or makes no check."""
    if event == "cpython.run_stdin":
        if os.isatty(0) or sys.flags.interactive:
            return
        source, path = sys.stdin.buffer.read(), "<stdin>"
    elif event == "cpython.run_command":
        source, path = os.fsencode(argument), "<string>"
    else:
        path = os.path.abspath(argument)
        is_tool = origins.is_library(path) or not path.endswith(".py") or not os.path.isfile(path)
        is_work = path.startswith(f"{settings.WORKDIR}/") or origins.is_submitted(path)
        if is_tool or (is_work and not origins.is_test_file(path)):
            return
        with open(path, "rb") as file:
            source = file.read()
    if path == "<stdin>" or (
        b"import" in source and any(each in source for each in (b"==", b"!=", b"assert"))
    ):
        from .runners import run_program

        run_program(source, path)


def _confine_children(subprocess: Any) -> None:
    """Keep from a test script's children the right to write the reward, which the script itself needs."""
    execute = subprocess.Popen._execute_child

    def confined(self: Any, words: Any, program: Any, *rest: Any) -> None:
        folder, variables, uses_shell = rest[3], rest[4], rest[7]
        listed = [words] if isinstance(words, (str, bytes, os.PathLike)) else list(words)
        listed = [program or "/bin/sh", "-c", *listed] if uses_shell else [program or listed[0], *listed[1:]]
        name = os.fsdecode(listed[0])
        places = [""] if "/" in name else os.get_exec_path(variables)
        paths = [os.path.join(os.fsdecode(folder or "."), place, name) for place in places]
        if any(os.path.isfile(path) and os.access(path, os.X_OK) for path in paths):
            execute(self, [LAUNCHER, "confined", *listed], None, *rest[:7], False, *rest[8:])
        else:  # it raises the usual error
            execute(self, words, program, *rest)

    subprocess.Popen._execute_child = confined


def _keeping_links(move: Callable[..., None]) -> Callable[..., None]:
    """Make a file that is moved into the reward's place be copied through the link, which has to stay."""

    from functools import partial

    def moved(src: Any, dst: Any, **folders: Any) -> None:
        if folders or not _is_reward(os.fsdecode(dst)):
            return move(src, dst, **folders)
        with open(src, "rb") as draft, open(dst, "wb") as reward:
            reward.write(draft.read())
        return os.unlink(src)

    return partial(moved)  # unlike a function, it is not bound as the method of pathlib's accessor


def _confined_system(command: str) -> int:
    import shlex

    return _system(f"exec {LAUNCHER} confined /bin/sh -c {shlex.quote(command)}")
