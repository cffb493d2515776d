"""Snapshots by the digest of their content, so that equal end states are kept once."""

import fcntl
import gzip
import hashlib
import io
import os
import shutil
import tarfile
import tempfile
import uuid
import zlib
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from gymwright.core.secrets import Redactor
from gymwright.sandbox import Snapshot
from gymwright.sandbox.errors import BadSnapshot
from gymwright.sandbox.snapshot import attributes_of, describe, nanoseconds_of, reader_of

_UNREADABLE = "its end state cannot be read"


class Snapshots:
    """A store's folder of snapshots. Every method blocks."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def put(self, snapshot: Snapshot, redactor: Redactor, found: set[str]) -> str:
        """Store a snapshot without its secrets, adding their names to `found`, and return its digest."""
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self._folder) as plain:  # so that only the store needs room
            clean = partial(redactor.clean_bytes, found=found) if redactor.secrets else None
            _rewrite(snapshot, plain, clean)
            digest = _digest(plain)
            if not (file := self._file(digest)).exists():
                self._pack(plain, file)
        return digest

    def get(self, digest: str, redactor: Redactor | None = None) -> Snapshot:
        """Return a snapshot, with the redactor's secrets put back. Raises `BadSnapshot` if it is lost or
        damaged.
        """
        snapshot = Snapshot()
        try:
            with gzip.open(self._file(digest)) as packed:
                shutil.copyfileobj(packed, snapshot.file)
        except (OSError, EOFError, zlib.error) as error:
            raise BadSnapshot(f"{_UNREADABLE}: {error}", _UNREADABLE) from error
        snapshot.file.flush()
        if _digest(snapshot.file) != digest:
            raise BadSnapshot(f"{_UNREADABLE}: {self._file(digest)} is not what was stored", _UNREADABLE)
        if not (redactor and redactor.secrets):
            return snapshot
        _rewrite(snapshot, (restored := Snapshot()).file, redactor.restore_bytes)
        return restored

    def in_use(self) -> AbstractContextManager[None]:
        """Keep `keep_only` waiting, from a `put` until whatever names its digest is stored."""
        return self._locked(fcntl.LOCK_SH)

    def keep_only(self, named: Callable[[], Container[str]]) -> None:
        """Remove every snapshot but those that `named` returns, which is called while none is being added."""
        with self._locked(fcntl.LOCK_EX):
            kept = named()
            for file in [*self._folder.glob("*/*.tar.gz"), *self._folder.glob("*.partial")]:
                if file.name.partition(".")[0] not in kept:
                    file.unlink()

    @contextmanager
    def _locked(self, kind: int) -> Iterator[None]:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        with (self._folder / "lock").open("a") as lock:
            fcntl.flock(lock, kind)
            yield

    def _pack(self, plain: IO[bytes], file: Path) -> None:
        file.parent.mkdir(exist_ok=True)
        draft = self._folder / f"{uuid.uuid4().hex}.partial"
        try:
            with draft.open("wb") as out:
                with gzip.GzipFile("", "wb", 1, out, mtime=0) as packed:
                    shutil.copyfileobj(reader_of(plain.fileno()), packed)
                out.flush()
                os.fsync(out.fileno())
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)  # or a full disk would stay full

    def _file(self, digest: str) -> Path:
        return self._folder / digest[:2] / f"{digest}.tar.gz"


def _digest(file: IO[bytes]) -> str:
    return str(hashlib.file_digest(reader_of(file.fileno()), "sha256").hexdigest())  # type: ignore[call-overload]


def _rewrite(snapshot: Snapshot, out: IO[bytes], change: Callable[[bytes], bytes] | None) -> None:
    """Copy an archive, applying `change` to names and contents. Only files keep their times, which `make`
    reads.
    """
    with snapshot.open() as archive, tarfile.open(fileobj=out, mode="w", format=tarfile.PAX_FORMAT) as copy:
        for entry in archive:
            content = archive.extractfile(entry) if entry.isreg() else None
            attributes = attributes_of(entry)
            if change:
                attributes = {
                    os.fsdecode(change(name.encode())): change(value) for name, value in attributes.items()
                }
                content = content and io.BytesIO(change(content.read()))
                entry.name, entry.linkname = (
                    os.fsdecode(change(os.fsencode(n))) for n in (entry.name, entry.linkname)
                )
            describe(entry, nanoseconds_of(entry) if entry.isreg() else 0, attributes)
            copy.addfile(entry, content)
    out.flush()
