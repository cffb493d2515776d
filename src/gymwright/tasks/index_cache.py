"""Keeps the index of a large data file or folder of tasks, so that only its first use reads all of it."""

import hashlib
import importlib.util
import os
import pickle
import shutil
import sys
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

from gymwright.sandbox.packing import digest_of
from gymwright.utils.cache import cache_folder

KEPT_SECONDS = 14 * 86_400
"""An index that has not been used for this long is removed when another is saved."""
SETTLED_NS = 2 * 10**9
"""A file that changed this recently could change again within the same tick of its file system's clock."""

_PACKAGE = Path(__file__).parents[1]
_TRAILER_BYTES = 8


class IndexCache:
    """The cached index of one source under these options: any bytes, and then a pickle.

    It is out of date once gymwright's code or the given `stamp` is another.
    """

    def __init__(self, source: Path, options: object, stamp: str = "") -> None:
        self._file = cache_folder("indexes", digest_of([str(source), options]))
        code = [_state(path.stat()) for path in sorted(_PACKAGE.rglob("*.py"))]
        has_math = bool(importlib.util.find_spec("math_verify"))
        self._signature = f"{digest_of([stamp, code, sys.version, has_math])}\n".encode()

    def load(self) -> tuple[IO[bytes], Any] | None:
        """Return the open file and the state that were saved, or None if they are missing or out of date."""
        with suppress(OSError, ValueError, EOFError, pickle.UnpicklingError), ExitStack() as unless_found:
            file = unless_found.enter_context(self._file.open("rb"))
            file.seek(-_TRAILER_BYTES, os.SEEK_END)
            file.seek(int.from_bytes(file.read()))
            if file.readline() == self._signature:
                state = pickle.load(file)
                self._file.touch()
                unless_found.pop_all()
                return file, state
        return None

    def save(self, state: Any, content: IO[bytes] | None = None) -> None:
        """Save an index, unless the cache cannot be written."""
        draft = self._file.with_name(uuid.uuid4().hex)
        with suppress(OSError):
            self._file.parent.mkdir(exist_ok=True)
            for other in self._file.parent.iterdir():
                if other.stat().st_mtime < time.time() - KEPT_SECONDS:
                    other.unlink()
            try:
                with draft.open("wb") as out:
                    if content:
                        content.seek(0)
                        shutil.copyfileobj(content, out)
                    out.writelines(
                        [self._signature, pickle.dumps(state), out.tell().to_bytes(_TRAILER_BYTES)]
                    )
                    out.flush()
                    os.fsync(out.fileno())
                draft.replace(self._file)
            finally:
                draft.unlink(missing_ok=True)


def file_stamp(file: Path) -> str | None:
    """Return a text that changes whenever a file does, or None if it changed too recently for that."""
    settled, status = time.time_ns() - SETTLED_NS, file.stat()
    return _state(status) if status.st_ctime_ns < settled else None


def folder_stamp(folder: str) -> str | None:
    """Return a text that changes whenever anything in a folder does, given its real path. No file is opened.

    Returns None if a file changed too recently for that, a link leads out, or a part cannot be read.
    """
    settled, pending, found = time.time_ns() - SETTLED_NS, [folder], [folder]
    try:
        while pending:
            for entry in os.scandir(pending.pop()):
                if entry.is_dir(follow_symlinks=False):
                    pending.append(state := entry.path)
                elif entry.is_symlink():
                    if not (target := os.path.realpath(entry)).startswith(f"{folder}/"):
                        return None
                    state = f"{entry.path}\0{os.readlink(entry)}\0{target}"  # noqa: PTH115
                elif (status := entry.stat()).st_ctime_ns < settled:
                    state = f"{entry.path}\0{_state(status)}"
                else:
                    return None
                found.append(state)
    except OSError:
        return None
    return hashlib.sha256(os.fsencode("\0\0".join(sorted(found)))).hexdigest()


def _state(status: os.stat_result) -> str:
    # No program can set the ctime. The rest is for file systems that do not keep one.
    return f"{status.st_ino} {status.st_mode} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
