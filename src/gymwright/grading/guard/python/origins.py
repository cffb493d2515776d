"""Tells the submission's code from the tests' own, and from the libraries'."""

from __future__ import annotations

import sys
from os import stat
from os.path import basename, dirname, realpath

from . import settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

SUBMITTED_FILE = "submitted.txt"
"""Beside this file, it lists the Python files that were handed over."""

_open = open  # tests often replace the built-in one
_handed_over: set[str] = set()
_known: dict[str, bool] = {}
_copies: dict[str, bool] = {}
_UNREADABLE_NAMES = {basename(path) for path in settings.UNREADABLE}


def key_of(source: bytes) -> str:
    """Return what identifies a module by its text, wherever a script may have copied it to."""
    from binascii import crc32

    return f"{crc32(source):08x}"


def is_test_file(path: str) -> bool:
    """Return whether a file is named as pytest's and unittest's tests are, or is a hidden one."""
    name = basename(path)
    is_named = name.startswith("test") or name.endswith(("_test.py", "_tests.py")) or name == "conftest.py"
    return path.startswith("/tests/") or (is_named and not is_library(path))


def is_library(path: str) -> bool:
    """Return whether a file belongs to Python itself, to an installed package or to the guard."""
    return "-packages/" in path or path.startswith((f"{sys.base_prefix}/lib", "<frozen ", dirname(__file__)))


def is_runner(path: str) -> bool:
    """Return whether a file is part of the pytest that is running, which may be the project under repair."""
    return path.startswith(tuple(f"{each}/" for each in getattr(sys.modules.get("_pytest"), "__path__", ())))


def is_new(path: str) -> bool:
    """Return whether a file was written after the tests began. Raises `OSError` if there is none."""
    return stat(path).st_ctime_ns > stat(settings.__file__).st_ctime_ns


def is_submitted(path: str) -> bool:
    """Return whether the code with this file name was handed over, or was made while the tests ran."""
    if path not in _known:
        _known[path] = False  # reading the files below leads here again
        _known[path] = not (path.startswith("<frozen ") or is_runner(path)) and _find_out(realpath(path))
    return _known[path]


def _find_out(path: str) -> bool:
    if not _handed_over:
        with _open(f"{dirname(__file__)}/{SUBMITTED_FILE}", encoding="utf-8", errors="replace") as listing:
            _handed_over.update(listing.read().split("\n"))
    try:
        if path not in _handed_over and (is_library(path) or not is_new(path)):
            return False
        with _open(path, "rb") as file:
            return key_of(file.read()) not in settings.HIDDEN
    except OSError:  # it was compiled from a string
        return True


def is_unreadable(path: str) -> bool:
    """Return whether a file is a hidden test that submitted code may not read, or a script's copy of one."""
    if path in settings.UNREADABLE:
        return True
    if basename(path) not in _UNREADABLE_NAMES:
        return False
    if (path := realpath(path)) not in _copies:
        _copies[path] = False  # reading it below leads here again
        try:
            with _open(path, "rb") as file:
                _copies[path] = is_new(path) and key_of(file.read()) in settings.HIDDEN
        except OSError:
            del _copies[path]
    return _copies.get(path, False)


def defined_by_submission(value: object) -> bool:
    """Return whether a function or a class, or the class of any other object, is submitted code."""
    if code := getattr(getattr(value, "__func__", value), "__code__", None):
        return is_submitted(str(code.co_filename))
    module = sys.modules.get((value if isinstance(value, type) else type(value)).__module__)
    return module is None or is_submitted(getattr(module, "__file__", None) or "<frozen >")


def stack_of(frame: FrameType | None) -> list[FrameType]:
    """Return a frame and its callers, with the innermost first."""
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames


def frames_of(error: BaseException) -> list[FrameType]:
    """Return the frames that an exception has passed through, with the innermost first."""
    frames, traceback = [], error.__traceback__
    while traceback:
        frames.append(traceback.tb_frame)
        traceback = traceback.tb_next
    return frames[::-1]


def blames_submission(frames: list[FrameType]) -> bool:
    """Return whether the innermost of the frames that is not a library's is submitted code, and no test."""
    for frame in frames:
        path = frame.f_code.co_filename
        if path in ("<string>", "<stdin>") and frame.f_globals is vars(sys.modules["__main__"]):
            return False
        if is_submitted(path) or not (is_library(path) or is_runner(path)):
            return is_submitted(path) and not is_test_file(path)
    return False
