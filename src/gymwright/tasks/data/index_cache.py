"""Keeps the index of a large data file in the cache, so that only its first use reads every row."""

import importlib.util
import os
import pickle
import shutil
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

from gymwright.sandbox.packing import digest_of
from gymwright.utils.cache import cache_folder

MIN_BYTES = 2**20
KEPT_SECONDS = 14 * 86_400
"""An index that has not been used for this long is removed when another is saved."""
SETTLED_NS = 2 * 10**9
"""A file that changed this recently could change again within the same tick of its file system's clock."""

_PACKAGE = Path(__file__).parents[2]
_TRAILER_BYTES = 8


class IndexCache:
    """The cached index of one file as it is now, under these options: its problems, and then a pickle."""

    def __init__(self, source: Path, options: object) -> None:
        self._source, self._signature = source, _signature(source)
        self._file = cache_folder("data", digest_of([str(source), options]))
        status = source.stat()
        self._is_worth_saving = (
            status.st_size >= MIN_BYTES and time.time_ns() - status.st_ctime_ns > SETTLED_NS
        )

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

    def save(self, problems: IO[bytes], state: Any) -> None:
        """Save an index, unless its source has changed meanwhile or the cache cannot be written."""
        draft = self._file.with_name(uuid.uuid4().hex)
        with suppress(OSError):
            if not (self._is_worth_saving and _signature(self._source) == self._signature):
                return
            self._file.parent.mkdir(exist_ok=True)
            for other in self._file.parent.iterdir():
                if other.stat().st_mtime < time.time() - KEPT_SECONDS:
                    other.unlink()
            try:
                with draft.open("wb") as out:
                    problems.seek(0)
                    shutil.copyfileobj(problems, out)
                    out.writelines(
                        [self._signature, pickle.dumps(state), out.tell().to_bytes(_TRAILER_BYTES)]
                    )
                    out.flush()
                    os.fsync(out.fileno())
                draft.replace(self._file)
            finally:
                draft.unlink(missing_ok=True)


def _signature(source: Path) -> bytes:
    """Return a line that changes when the file does, or the code that reads it and checks its keys."""
    code = sorted(path for folder in ("tasks", "grading") for path in (_PACKAGE / folder).rglob("*.py"))
    states = [(each.st_ino, each.st_size, each.st_ctime_ns) for each in map(Path.stat, [source, *code])]
    return f"{digest_of([states, bool(importlib.util.find_spec('math_verify'))])}\n".encode()
