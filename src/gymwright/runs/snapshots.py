"""Snapshots by the digest of their content, so that equal end states and equal files are kept once.

A small snapshot is one compressed tar file. A large one is a manifest, which has the tar file's headers and
names the packs that hold its files' contents. A large file is a pack of its own, and small ones share a pack
with their neighbours. Contents alone decide where a pack ends, so one changed file changes one pack.
"""

import fcntl
import gzip
import hashlib
import io
import json
import os
import shutil
import tarfile
import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO

from gymwright.core.secrets import Redactor
from gymwright.sandbox import Snapshot
from gymwright.sandbox.archive import PIECE_BYTES, ArchiveWriter, reader_of
from gymwright.sandbox.errors import BadSnapshot
from gymwright.sandbox.snapshot import attributes_of, describe, nanoseconds_of

SPLIT_BYTES = 256 * 1024
"""A snapshot of this size is split into packs, and a file of this size has a pack to itself."""
PACK_BYTES = 64 * 1024
"""About what a pack of smaller files holds, counting a header for each."""

_UNREADABLE = "its end state cannot be read"

Span = tuple[int, int]
"""The offset and size of one file's content in a tar file."""


class Snapshots:
    """A store's folder of snapshots. Every method blocks."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def put(self, snapshot: Snapshot, redactor: Redactor, found: set[str]) -> str:
        """Store a snapshot without its secrets, adding their names to `found`, and return its digest."""
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self._folder) as plain:  # so that only the store needs room
            clean = partial(redactor.clean_bytes, found=found) if redactor.secrets else None
            spans = _rewrite(snapshot, plain, clean)
            digest, size = _digest(plain), plain.tell()
            if size < SPLIT_BYTES:
                self._write(self._file(digest, ".tar.gz"), _read(plain, [(0, size)]))
            elif not (manifest := self._file(digest, ".manifest.gz")).exists():
                packs = [(self._put_pack(plain, pack), pack) for pack in _packs_of(plain, spans)]
                listing = json.dumps({"size": size, "packs": packs}).encode() + b"\n"
                self._write(manifest, chain([listing], _read(plain, _gaps(spans.values(), size))))
        return digest

    def get(self, digest: str, redactor: Redactor | None = None) -> Snapshot:
        """Return a snapshot, with the redactor's secrets put back. Raises `BadSnapshot` if it is lost or
        damaged.
        """
        snapshot = Snapshot()
        try:
            if (manifest := self._file(digest, ".manifest.gz")).exists():
                self._assemble(manifest, snapshot.file)
            else:
                with gzip.open(self._file(digest, ".tar.gz")) as packed:
                    shutil.copyfileobj(packed, snapshot.file)
        except (OSError, EOFError, zlib.error, ValueError, LookupError, TypeError) as error:
            raise BadSnapshot(f"{_UNREADABLE}: {error}", _UNREADABLE) from error
        snapshot.file.flush()
        if _digest(snapshot.file) != digest:
            raise BadSnapshot(f"{_UNREADABLE}: {self._file(digest, '*')} is not what was stored", _UNREADABLE)
        if not (redactor and redactor.secrets):
            return snapshot
        _rewrite(snapshot, (restored := Snapshot()).file, redactor.restore_bytes)
        return restored

    def in_use(self) -> AbstractContextManager[None]:
        """Keep `keep_only` waiting, from a `put` until whatever names its digest is stored."""
        return self._locked(fcntl.LOCK_SH)

    def keep_only(self, named: Callable[[], Iterable[str]]) -> None:
        """Remove every snapshot but those that `named` returns, which is called while none is being added."""
        with self._locked(fcntl.LOCK_EX):
            kept = set(named())
            for manifest in (self._file(digest, ".manifest.gz") for digest in list(kept)):
                with suppress(FileNotFoundError), gzip.open(manifest) as packed:
                    kept.update(digest for digest, _ in json.loads(packed.readline())["packs"])
            for file in [*self._folder.glob("*/*.gz"), *self._folder.glob("*.partial")]:
                if file.name.partition(".")[0] not in kept:
                    file.unlink()

    @contextmanager
    def _locked(self, kind: int) -> Iterator[None]:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        with (self._folder / "lock").open("a") as lock:
            fcntl.flock(lock, kind)
            yield

    def _put_pack(self, plain: IO[bytes], spans: list[Span]) -> str:
        content = hashlib.sha256()
        for piece in _read(plain, spans):
            content.update(piece)
        self._write(self._file(digest := content.hexdigest(), ".pack.gz"), _read(plain, spans))
        return digest

    def _assemble(self, manifest: Path, out: IO[bytes]) -> None:
        with gzip.open(manifest) as headers:
            listing = json.loads(headers.readline())
            _fill(
                out, headers, _gaps((span for _, pack in listing["packs"] for span in pack), listing["size"])
            )
        for digest, spans in listing["packs"]:
            with gzip.open(self._file(digest, ".pack.gz")) as pack:
                _fill(out, pack, spans)

    def _write(self, file: Path, pieces: Iterable[bytes]) -> None:
        """Compress content into a file, which appears whole, unless that is there already."""
        if file.exists():
            return
        file.parent.mkdir(exist_ok=True)
        draft = self._folder / f"{uuid.uuid4().hex}.partial"
        try:
            with draft.open("wb") as out:
                with gzip.GzipFile("", "wb", 1, out, mtime=0) as packed:
                    packed.writelines(pieces)
                out.flush()
                os.fsync(out.fileno())
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)  # or a full disk would stay full

    def _file(self, digest: str, suffix: str) -> Path:
        return self._folder / digest[:2] / f"{digest}{suffix}"


def _packs_of(plain: IO[bytes], spans: Mapping[str, Span]) -> Iterator[list[Span]]:
    """Group a tar file's contents into packs, in the order of their names."""
    pack: list[Span] = []
    for _, span in sorted(spans.items()):
        if span[1] >= SPLIT_BYTES:
            yield [span]
            continue
        pack.append(span)
        if zlib.crc32(next(_read(plain, [span]))) % PACK_BYTES < span[1] + tarfile.BLOCKSIZE:
            yield pack
            pack = []
    yield from [pack] * bool(pack)


def _gaps(spans: Iterable[Span], size: int) -> Iterator[Span]:
    """Yield the spans of a file that lie between these."""
    position = 0
    for offset, length in [*sorted(spans), (size, 0)]:
        yield position, offset - position
        position = offset + length


def _read(file: IO[bytes], spans: Iterable[Span]) -> Iterator[bytes]:
    for offset, size in spans:
        for start in range(0, size, PIECE_BYTES):
            yield os.pread(file.fileno(), min(PIECE_BYTES, size - start), offset + start)


def _fill(out: IO[bytes], source: io.BufferedIOBase, spans: Iterable[Span]) -> None:
    for offset, size in spans:
        out.seek(offset)
        for start in range(0, size, PIECE_BYTES):
            out.write(source.read(min(PIECE_BYTES, size - start)))


def _digest(file: IO[bytes]) -> str:
    return str(hashlib.file_digest(reader_of(file.fileno()), "sha256").hexdigest())  # type: ignore[call-overload]


def _rewrite(snapshot: Snapshot, out: IO[bytes], change: Callable[[bytes], bytes] | None) -> dict[str, Span]:
    """Copy an archive, applying `change` to names and contents, and return where each file's content is.

    Only files keep their times, which `make` reads.
    """
    spans = {}
    with snapshot.open() as archive, ArchiveWriter(out) as copy:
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
            offset = copy.add(entry, content)
            if content and entry.size:
                spans[entry.name] = offset, entry.size
    return spans
