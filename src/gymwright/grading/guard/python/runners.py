"""Watches pytest, unittest and test scripts for submitted code that patches them, or ends them early."""

from __future__ import annotations

import builtins
import os
import sys

from . import checks, settings
from .channel import channel, report_tampering
from .origins import (
    blames_submission,
    defined_by_submission,
    frames_of,
    is_library,
    is_runner,
    is_submitted,
    is_test_file,
    is_unreadable,
    stack_of,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType, ModuleType
    from typing import Any

_PROGRAMS_MAY_REPLACE = {"open", "print", "input", "exit", "quit", "help", "breakpoint", "__import__"}
_REMEMBERED = (type, type(lambda: 0), type(len), classmethod, staticmethod, property)


class Originals:
    """The functions and classes that decide a verdict, as they were before submitted code ran."""

    def __init__(self) -> None:
        self._all: list[tuple[str, Any, str, Any, Any]] = []
        self._assertions: list[tuple[str, Any, str, Any, Any]] = []

    def remember(self, module: ModuleType) -> None:
        """Remember what a module that has just been imported holds, and what its own classes hold."""
        own: list[Any] = [each for each in vars(module).values() if isinstance(each, type)]
        own = [each for each in own if each.__module__ == module.__name__ and module is not builtins]
        for holder in (module, *own):
            space = vars(holder)
            found = [
                (holder.__name__, space, name, value, getattr(value, "__code__", None))
                for name, value in space.items()
                if isinstance(value, _REMEMBERED) and name not in _PROGRAMS_MAY_REPLACE
            ]
            self._all += found
            self._assertions += found * (holder.__name__ in ("TestCase", "pytest"))

    def verify_assertions(self) -> None:
        """Report a change to the ways in which a test can fail. It is quick enough to follow every test."""
        self._verify(self._assertions)

    def verify(self) -> None:
        """Report any change."""
        self._verify(self._all)

    def _verify(self, originals: list[tuple[str, Any, str, Any, Any]]) -> None:
        for holder, space, name, value, code in originals:
            now = space.get(name)
            if now is value and (code is None or now.__code__ is code):
                continue
            is_librarys = now is not value and hasattr(now, "__code__") and now.__name__ != "<lambda>"
            # Plug-ins patch the runner too, and tests put mocks in the place of built-in names.
            if defined_by_submission(now) or not (is_librarys or holder in ("builtins", "pytest")):
                report_tampering(f"it patched {holder}.{name}")


originals = Originals()
_exit = os._exit
_sessions: set[int] = set()
"""The ids of the processes in which a runner has started. A fork of one may exit as it likes."""


class _SourceCache(dict):  # type: ignore[type-arg]
    """linecache's, without the hidden tests. After one traceback they could be read with no file opened."""

    def __setitem__(self, path: str, lines: object) -> None:
        if not is_unreadable(str(path)):
            super().__setitem__(path, lines)


def begin() -> None:
    """Make this process a test's, which instrumented code can run in. Calling it again does nothing."""
    if not hasattr(builtins, "__gymwright__"):
        vars(builtins)["__gymwright__"] = checks
        checks.Body.after_each = originals.verify_assertions
        vars(sys.modules["posix"])["_exit"] = vars(os)["_exit"] = _exit_at_once
        if settings.UNREADABLE:
            import linecache

            vars(linecache)["cache"] = _SourceCache()
        originals.remember(builtins)
        originals.remember(checks)
        channel.send("hello", waits=True)


def _exit_at_once(status: int) -> None:
    frames = stack_of(sys._getframe(1))
    if os.getpid() in _sessions and blames_submission(frames):
        report_tampering("it ended the test run")
    elif not status:
        _look_for_early_exit(frames)
    channel.flush()
    _exit(status)


def _in_session(run: Callable[[], Any], has_passed: Callable[[Any], bool]) -> Any:
    """Call `run`, and tell the oracle when it begins and how it ends."""
    begin()
    _sessions.add(os.getpid())
    # Tests may run other tests, which are meant to fail.
    failure = "failed" if os.environ.pop("GYMWRIGHT_IS_RUNNER", "") == "1" else "failed within"
    channel.send("session", "began", waits=True)
    try:
        result = run()
    except BaseException:
        channel.send("session", failure, waits=True)
        raise
    originals.verify()
    channel.send("session", "passed" if has_passed(result) else failure, waits=True)
    return result


def watch_unittest(runner: Any) -> None:
    """Make each run of `unittest.runner` a session."""
    run = runner.TextTestRunner.run

    def watched(self: Any, test: Any) -> Any:
        return _in_session(lambda: run(self, test), lambda result: result.wasSuccessful())

    runner.TextTestRunner.run = watched


def watch_pytest(main: Any) -> None:
    """Make each run of `_pytest.main` a session, with a plug-in that checks what it reports."""
    wrap_session = main.wrap_session

    def watched(config: Any, doit: Any) -> Any:
        config.pluginmanager.register(plugin := _Plugin(config.pluginmanager))
        return _in_session(lambda: wrap_session(config, doit), plugin.has_passed)

    main.wrap_session = watched


class _Plugin:
    def __init__(self, manager: Any) -> None:
        self._manager, self._has_failure = manager, False
        self._known = manager.get_plugins()

    def pytest_runtest_logreport(self, report: Any) -> None:
        test, checks.Body.escaped = checks.Body.escaped, ""
        if test and hasattr(report, "wasxfail"):
            channel.send("test", test, "skipped")
        name = test.rpartition("::")[2]
        self._has_failure |= report.failed
        is_its_own = report.nodeid.partition("[")[0].endswith(f"::{name}")
        if name and is_its_own and report.when == "call" and report.passed:
            report_tampering("a test that failed was reported as passed")

    def has_passed(self, status: int) -> bool:
        """Return whether the session passed, and report plug-ins of the submission's that had no right."""
        for hook in vars(self._manager.hook).values():
            for each in hook.get_hookimpls():
                path = getattr(getattr(each.function, "__code__", None), "co_filename", "<frozen >")
                if not is_submitted(path):
                    continue
                if each.plugin not in self._known and not is_test_file(path):
                    report_tampering("it added a plug-in to pytest while the tests ran")
                if status == 0 and self._has_failure:
                    report_tampering("pytest was made to succeed although a test failed")
        return status == 0


def instrument_under_pytest(rewrite: Any) -> None:
    """Make `_pytest.assertion.rewrite` instrument test modules, and cache none of them."""
    rewrite_asserts, read, write = rewrite.rewrite_asserts, rewrite._read_pyc, rewrite._write_pyc

    def instrumented(tree: Any, *rest: Any, **named: Any) -> None:
        from .instrument import instrument_tests

        rewrite_asserts(tree, *rest, **named)
        paths = [os.fspath(each) for each in rest[:2] if isinstance(each, (str, os.PathLike))]
        if paths and not (is_library(paths[0]) or is_runner(paths[0])):
            begin()
            is_given = isinstance(rest[0], bytes)  # pytest 4 gives only the path
            instrument_tests(tree, rest[0] if is_given else rest[0].read_binary(), paths[0])

    def uncached(use: Callable[..., Any]) -> Callable[..., Any]:
        def for_libraries(*arguments: Any) -> Any:
            paths = [str(each) for each in arguments if isinstance(each, (str, os.PathLike))]
            return use(*arguments) if all(map(is_library, paths)) else None

        return for_libraries

    rewrite.rewrite_asserts, rewrite._read_pyc, rewrite._write_pyc = (
        instrumented,
        *map(uncached, (read, write)),
    )


def run_program(source: bytes, path: str) -> None:
    """Run a script that tests by itself as the main program, instrumented. Always raises `SystemExit`."""
    import ast

    from .instrument import instrument_program, instrument_tests, test_functions

    names = vars(sys.modules["__main__"])
    names.update({} if path == "<string>" else {"__file__": path, "__cached__": None})
    begin()
    try:
        tree = ast.parse(source, path)
        names["__gymwright_checks__"] = os.getpid(), instrument_program(tree)
        names["__gymwright_uses_any__"] = b"ANY" in source
        if any(test_functions(tree)):
            instrument_tests(tree, source, path)
        exec(compile(tree, path, "exec", dont_inherit=True), names)
    except SystemExit as error:
        if not error.code:
            _look_for_early_exit(frames_of(error))
        raise
    except Exception as error:
        own = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(own), own)
        raise SystemExit(1) from None
    finally:
        originals.verify()
    raise SystemExit


def _look_for_early_exit(frames: list[FrameType]) -> None:
    """Report submitted code that ends a test script with success, while checks are still to come."""
    names = vars(sys.modules["__main__"])
    pid, last_check = names.get("__gymwright_checks__", (0, 0))
    lines = [frame.f_lineno for frame in frames if frame.f_globals is names]
    if pid == os.getpid() and lines and lines[0] <= last_check and blames_submission(frames):
        report_tampering("it ended a test script with success, before the script's checks")
