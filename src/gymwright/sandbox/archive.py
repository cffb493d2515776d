"""Writes and reads the tar files that snapshots are, with short cuts for ordinary files and folders.

`tarfile` takes longer over one header than a sandbox does to write the file. The short cuts give exactly what
it would, and every other kind of entry is left to it.
"""

import io
import os
import re
import tarfile
import zlib
from collections.abc import Iterator
from functools import lru_cache
from tarfile import BLOCKSIZE, DIRTYPE, REGTYPE, TarInfo
from typing import IO

PIECE_BYTES = 2**20

_END = bytes(2 * BLOCKSIZE)
_NUMBERS = b"%07o\0%07o\0%07o\0%011o\0%011o\0"
_REST = {kind: (kind + bytes(100) + tarfile.POSIX_MAGIC).ljust(356, b"\0") for kind in (b"0", b"5", b"x")}
_HEADER = re.compile(
    rb"(?:\./\./@PaxHeader.{142}x.{355}(?=(?:\d+ mtime=(\d+\.\d+)\n)?(?:\d+ path=([ -~]+)\n)?).{512})?"
    rb"([ -~]{1,100})\0*([0-7]{7})\0([0-7]{7})\0([0-7]{7})\0([0-7]{11})\0([0-7]{11})\0.{8}([05])",
    re.DOTALL,
)


class ArchiveWriter:
    """Writes entries to a file in the pax format. Use it in a `with` block, or `close` it."""

    def __init__(self, out: IO[bytes]) -> None:
        self._out, self._position = out, 0

    def __enter__(self) -> "ArchiveWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def add(self, entry: TarInfo, content: IO[bytes] | None = None) -> int:
        """Write an entry and `entry.size` bytes of its content, and return the offset of that content.

        Raises `OSError` if the content is shorter.
        """
        header = _plain_header(entry) or entry.tobuf(tarfile.PAX_FORMAT)
        self._out.write(header)
        offset, size = self._position + len(header), entry.size if content else 0
        left = size
        while content and left:
            if not (piece := content.read(min(left, PIECE_BYTES))):
                raise OSError(f"{entry.name} is shorter than it was")
            left -= self._out.write(piece)
        self._position = offset + size + self._out.write(bytes(-size % BLOCKSIZE))
        return offset

    def close(self) -> None:
        """End the archive, and flush its file."""
        self._out.write(_END + bytes(-(self._position + len(_END)) % tarfile.RECORDSIZE))
        self._out.flush()


class Archive(tarfile.TarFile):
    """An archive that is open for reading. Many may read one file at once.

    Iterate over `read_headers` before anything else. It keeps `owner` alive, since a descriptor that was
    closed with its owner could come to name another file.
    """

    members: list[TarInfo]

    def __init__(self, descriptor: int, owner: object = None) -> None:
        self._descriptor, self._owner = descriptor, owner
        super().__init__(fileobj=reader_of(descriptor))

    def read_headers(self) -> Iterator[TarInfo]:
        """Yield each entry, with `offset` at the next one. Raises `TarError` if the archive is damaged."""
        self.members, self.firstmember, self.offset = [], None, 0
        while not (data := os.pread(self._descriptor, 3 * BLOCKSIZE, self.offset)).startswith(_END):
            if entry := _plain_entry(data, self.offset):
                self.offset = entry.offset_data + entry.size + -entry.size % BLOCKSIZE
            else:
                self.fileobj.seek(offset := self.offset)
                try:
                    entry = TarInfo.fromtarfile(self)
                except tarfile.HeaderError as error:
                    raise tarfile.ReadError(f"it breaks off at byte {offset}") from error
            self.members.append(entry)
            yield entry
        self._loaded = True

    def __iter__(self) -> Iterator[TarInfo]:
        return iter(self.members)

    def extractfile(self, member: str | TarInfo) -> IO[bytes] | None:
        if isinstance(member, TarInfo) and member.type == REGTYPE and member.size <= io.DEFAULT_BUFFER_SIZE:
            return io.BytesIO(os.pread(self._descriptor, member.size, member.offset_data))
        return super().extractfile(member)


def _plain_header(entry: TarInfo) -> bytes | None:
    """Return the header of a file or folder with an ASCII name and no attributes, and None for any other."""
    name, kind, records = entry.name, entry.type, entry.pax_headers
    if kind == DIRTYPE and not name.endswith("/"):
        name += "/"
    if not (kind in (REGTYPE, DIRTYPE) and name.isascii() and isinstance(entry.mtime, int)):
        return None
    if entry.linkname or entry.uname or entry.gname or len(records) > ("mtime" in records):
        return None
    numbers = _NUMBERS % (entry.mode & 0o7777, entry.uid, entry.gid, entry.size, entry.mtime)
    if len(numbers) > 48 or b"-" in numbers:
        return None
    text = _record("mtime", records["mtime"]) if records else ""
    if len(name) > tarfile.LENGTH_NAME:
        text += _record("path", name)
    header = _block(name.encode(), numbers, kind)
    return _pax_block(len(text)) + text.encode() + bytes(-len(text) % BLOCKSIZE) + header if text else header


def _record(key: str, value: str) -> str:
    """Return a pax record, which starts with its own length."""
    size = len(key) + len(value) + 3
    return f"{size + len(str(size + len(str(size))))} {key}={value}\n"


@lru_cache(maxsize=1024)
def _pax_block(size: int) -> bytes:
    return _block(b"././@PaxHeader", _NUMBERS % (0, 0, 0, size, 0), tarfile.XHDTYPE)


def _block(name: bytes, numbers: bytes, kind: bytes) -> bytes:
    start, rest = name[:100].ljust(100, b"\0") + numbers, _REST[kind]
    checksum = zlib.adler32(start + rest, 8 * ord(" ")) & 0xFFFF  # its low half is the sum of the bytes
    return b"%b%06o\0 %b" % (start, checksum, rest)


def _plain_entry(data: bytes, offset: int) -> TarInfo | None:
    """Return the entry that `data` starts with, if `_plain_header` makes these very bytes of it."""
    if not (found := _HEADER.match(data)):
        return None
    time, path, name, mode, uid, gid, size, seconds, kind = found.groups()
    entry = TarInfo((path or name).decode().rstrip("/"))
    entry.type, entry.mode, entry.uid, entry.gid = kind, int(mode, 8), int(uid, 8), int(gid, 8)
    entry.size, entry.mtime = int(size, 8), int(seconds, 8)
    if time:
        entry.pax_headers = {"mtime": time.decode()}
    if not ((header := _plain_header(entry)) and data.startswith(header)) or (kind == DIRTYPE and entry.size):
        return None
    if time:
        entry.mtime = float(time)
    if path:
        entry.pax_headers = {**entry.pax_headers, "path": path.decode()}
    entry.offset, entry.offset_data = offset, offset + len(header)
    return entry


def reader_of(descriptor: int) -> IO[bytes]:
    """Return a reader with its own position at the file's start, since many may use one snapshot at once."""
    return io.BufferedReader(_Cursor(descriptor), 64 * 1024)


class _Cursor(io.RawIOBase):
    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._position = descriptor, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position}[whence]
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = os.pread(self._descriptor, len(buffer), self._position)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
