"""Snapshots out of a container and into one, with `diff` and `cp`."""

import asyncio
import os
import posixpath
import re
import subprocess
import tarfile
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import IO

from gymwright.core.errors import one_line
from gymwright.sandbox.engine.cli import PATIENCE, CommandLine
from gymwright.sandbox.errors import SandboxError, SandboxWrecked
from gymwright.sandbox.snapshot import ENTRY_BYTES, Selection, Snapshot, Writer, is_removal
from gymwright.sandbox.spec import within

_MISSING = (
    "no such container:path",
    "could not find the file",
    "no such file or directory",
    "not a directory",
)
_OWN_FILES = ("/etc/hosts", "/etc/hostname", "/etc/resolv.conf", "/etc/mtab", "/run/.containerenv")

# `cp` will not put a file where a folder is, or the reverse. Only builtins run until the one `rm`, which
# may be about to remove itself.
_CLEAR = """gone=()
while IFS= read -r -d '' entry; do
  path=${entry:1}
  case $entry in
    -*) [[ -e $path || -L $path ]] ;;
    d*) [[ -L $path || ( -e $path && ! -d $path ) ]] ;;
    *) [[ -d $path ]] ;;
  esac && gone+=("$path")
done
(( ${#gone[@]} )) && printf '%s\\0' "${gone[@]}" | xargs -0 rm -rf --; true"""

Owners = Mapping[str, tuple[int, int]]
LIST_OWNERS = (
    r"find / -xdev -cnewer /etc/hostname \( ! -uid 0 -o ! -gid 0 \) -printf '%U %G %p\0' 2> /dev/null"
)


def read_owners(listing: bytes) -> Owners:
    found = re.findall(rb"(\d{1,5}) (\d{1,5}) (/[^\0]*)\0", listing)
    return {os.fsdecode(path): (min(int(uid), 65535), min(int(gid), 65535)) for uid, gid, path in found}


async def put(engine: CommandLine, container: str, snapshot: Snapshot, prefix: str) -> None:
    with tempfile.TemporaryFile() as plain:
        listing = await asyncio.to_thread(_separate, snapshot, plain, prefix)
        if listing:
            paths = os.fsencode("".join(listing))
            await engine("exec", "--interactive", container, "bash", "-c", _CLEAR, stdin=paths)
        if any(not path.startswith("-") for path in listing):  # Podman refuses an empty archive
            keep_owners = ["--archive=false"] if engine.program == "podman" else []
            await engine("cp", *keep_owners, "-", f"{container}:{prefix or '/'}", stdin=plain)


def _separate(snapshot: Snapshot, plain: IO[bytes], prefix: str) -> list[str]:
    """Write the snapshot without its removals. Returns every path, marked with its kind."""
    listing = []
    with snapshot.open() as archive, tarfile.open(fileobj=plain, mode="w") as out:
        for entry in archive:
            kind = "-" if is_removal(entry) else "d" if entry.isdir() else "f"
            listing.append(f"{kind}{prefix}/{entry.name}\0")
            if not is_removal(entry):
                out.addfile(entry, archive.extractfile(entry) if entry.isreg() else None)
    plain.seek(0)
    return listing


class Capture:
    """Blocks. The container must be stopped or paused."""

    def __init__(
        self, program: str, container: str, volumes: Sequence[str], selection: Selection, owners: Owners
    ) -> None:
        self._owners = owners
        self._program, self._container, self._selection = program, container, selection
        # `diff` does not see into a volume.
        self._whole = selection.paths if selection.whole else volumes
        self._changed: set[str] = set()

    def run(self, max_bytes: int) -> Snapshot:
        snapshot = Snapshot()
        self._writer = Writer(snapshot.file, self._selection, max_bytes)
        self._bytes_to_waste = 2 * max_bytes  # `cp` sends a sparse file in full, and none can be skipped
        removed = [] if self._selection.whole else self._compare()
        for path in (*removed, *self._whole):
            for gone in [inner for inner in self._selection.paths if within(inner, path)] or [path]:
                self._writer.remove(gone)
        for path in self._sources():
            self._copy(path)
        self._writer.close()
        snapshot.notes = self._writer.notes
        return snapshot

    def _compare(self) -> list[str]:
        """Note what was written, and return what was removed."""
        done = subprocess.run([self._program, "diff", self._container], capture_output=True, timeout=PATIENCE)
        if done.returncode:
            raise _failure(done.stderr)
        lines = [line.partition(" ") for line in os.fsdecode(done.stdout).split("\n")]
        changes = [(kind, posixpath.normpath(path)) for kind, _, path in lines if path.startswith("/")]
        written = {path for kind, path in changes if kind != "D" and path not in _OWN_FILES}
        # Podman does not list every folder above a change.
        above = {str(folder) for path in written for folder in PurePosixPath(path).parents[:-1]}
        self._changed = written | above
        return sorted(path for kind, path in changes if kind == "D")

    def _sources(self) -> list[str]:
        """The selected paths that have anything to give. For `/`, the changed ones just beneath it."""
        paths = set(self._selection.paths)
        if paths == {"/"}:
            paths = {"/" + path.split("/")[1] for path in (*self._changed, *self._whole)}
        touched = [
            p for p in paths if p in self._changed or any(within(p, w) or within(w, p) for w in self._whole)
        ]
        return sorted(filter(self._selection.takes, touched))

    def _copy(self, source: str) -> None:
        with tempfile.TemporaryFile() as errors:
            command = [self._program, "cp", f"{self._container}:{source}", "-"]
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors) as process:
                timer = threading.Timer(PATIENCE, process.kill)
                timer.start()
                try:
                    with tarfile.open(fileobj=process.stdout, mode="r|") as archive:
                        for entry in archive:
                            self._take(archive, entry, source)
                    readable = process.stdout is not None and not process.stdout.read().strip(b"\0")
                except tarfile.TarError:
                    readable = False
                except BaseException:
                    process.kill()
                    raise
                finally:
                    timer.cancel()
            said = os.pread(errors.fileno(), 4000, 0)
            is_missing = any(words in said.decode(errors="replace").lower() for words in _MISSING)
            if (process.returncode or not readable) and not is_missing:
                raise _failure(said)

    def _take(self, archive: tarfile.TarFile, entry: tarfile.TarInfo, source: str) -> None:
        def place(name: str) -> str:
            return posixpath.normpath(f"{source}/{name.lstrip('/').partition('/')[2]}")

        path = place(entry.name)
        if not (path in self._changed or within(path, *self._whole) or "\n" in path):
            return
        entry.uid, entry.gid = self._owners.get(path, (entry.uid, entry.gid))
        if entry.islnk():
            entry.linkname = place(entry.linkname)
        if not self._writer.add(path, entry, archive.extractfile(entry) if entry.isreg() else None):
            if self._selection.takes(path):
                self._bytes_to_waste -= entry.size + ENTRY_BYTES
            if self._bytes_to_waste < 0:
                raise SandboxWrecked("what was left is far larger than the disk limit")


def _failure(said: bytes) -> Exception:
    text = one_line(said.decode(errors="replace"))
    if "name too long" in text or "too many levels" in text:
        return SandboxWrecked("what was left lies too deep for the engine to read")
    return SandboxError(f"the container's files could not be read: {text[-300:]}")
