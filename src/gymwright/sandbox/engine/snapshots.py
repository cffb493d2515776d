"""Takes snapshots of a container, and applies them to one, with the engine's `diff` and `cp`."""

import asyncio
import copy
import io
import os
import posixpath
import re
import subprocess
import tarfile
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from shlex import join, quote
from typing import IO, NamedTuple

from gymwright.core.errors import one_line
from gymwright.sandbox.clock import CommandClock
from gymwright.sandbox.command import CommandRequest
from gymwright.sandbox.engine.container import (
    ENGINE_TIMEOUT,
    MAX_NETWORK_FILE_BYTES,
    NETWORK_FILES,
    Container,
    Execution,
    end_process,
)
from gymwright.sandbox.errors import SandboxError, SandboxWrecked
from gymwright.sandbox.snapshot import (
    ACLS,
    DEFAULT_ACL,
    ENTRY_BYTES,
    Selection,
    Snapshot,
    SnapshotWriter,
    attributes_of,
    describe,
    is_removal,
    is_shallow,
    nanoseconds_of,
)
from gymwright.sandbox.spec import MIB, within

STAMP = "/dev/.started"
"""A file that is made once the container is set up. What has changed since is surveyed."""

_SURVEY_TIMEOUT = 60
_MAX_BYTES = 64 * MIB
_HEX = rb"(?:[0-9a-f]{2})*+"
_RECORD = re.compile(
    rb"(\d{1,10})\.(\d{9})\d? (\d{1,10}) (\d{1,10}) ,((?:%s=%s,)*+) (/[^/].*)" % (_HEX, _HEX), re.DOTALL
)


class FileMetadata(NamedTuple):
    """What `cp` leaves out about a file: its exact time, its attributes and, on Podman, its owner."""

    nanoseconds: int
    uid: int
    gid: int
    attributes: Mapping[str, bytes]


Survey = Mapping[str, FileMetadata]


async def survey(container: Container, paths: Sequence[str]) -> Survey:
    """Ask a container for the metadata of each changed entry beneath `paths`. It is empty if that fails.

    Root in the container can forge the answer. It could also make the same changes for real, so the answer
    only has to be bounded and well formed.
    """
    find = rf"find {join(paths)} -xdev -cnewer {STAMP} -printf '%T@ %U %G , %p\0'"
    script = Path(__file__).with_name("survey.pl").read_text()
    text = f'exec 2> /dev/null; {find} | {{ perl -e {quote(script)} "$HOSTTYPE" || cat; }}'
    clock = CommandClock(_SURVEY_TIMEOUT, container.read_threads)
    async with aclosing(Execution(container)) as execution:
        if not await execution.start(CommandRequest(text, clock, "0", {}, b"", _MAX_BYTES), "cd /"):
            return {}
        return await asyncio.to_thread(read_survey, (await execution.result()).output)


def read_survey(answer: bytes) -> Survey:
    """Parse an untrusted answer, and pass over each record that is malformed."""
    found = {}
    for record in filter(None, map(_RECORD.fullmatch, answer.split(b"\0"))):
        seconds, fraction, uid, gid, pairs, path = map(os.fsdecode, record.groups())
        if posixpath.normpath(path) == path and is_shallow(path):
            attributes = {
                os.fsdecode(bytes.fromhex(name)): bytes.fromhex(value)
                for name, _, value in (pair.partition("=") for pair in pairs.split(",")[:-1])
            }
            found[path] = FileMetadata(
                int(seconds + fraction), min(int(uid), 65535), min(int(gid), 65535), attributes
            )
    return found


_MISSING = (
    "no such container:path",
    "could not find the file",
    "no such file or directory",
    "not a directory",
)
_ENGINES_OWN = (*NETWORK_FILES, "/etc/mtab", "/run/.containerenv")
# What a call and an entry cost, as the bytes that could be sent in the same time.
_CALL_COST, _ENTRY_COST = 16 * MIB, 32 * 1024
_MAX_EXTRA_CALLS = 500


@dataclass(frozen=True)
class CaptureSource:
    """A container, with what its engine's `diff` and `cp` do not tell."""

    program: str
    name: str
    volumes: Sequence[str]
    shown: Sequence[str]
    """Where this machine's folders are mounted."""
    survey: Survey
    network_files: Mapping[str, bytes]
    """The content of those of `NETWORK_FILES` that have changed."""
    diff: bytes
    """What the engine's `diff` printed. A selection of whole files does not need it."""


class ContainerCapture:
    """Reads the changes of a stopped or paused container into a snapshot.

    `cp` sends all of a folder, however little of it has changed, and each call takes as long as several
    megabytes do. So a copy is broken off once it has wasted more than separate calls for the remaining
    changes would cost.
    """

    def __init__(self, source: CaptureSource, selection: Selection) -> None:
        self._source, self._selection = source, selection
        # `diff` does not see into a volume.
        self._whole = selection.paths if selection.whole else source.volumes
        self._changed: set[str] = set()
        self._changed_in: defaultdict[str, set[str]] = defaultdict(set)
        self._calls_left = _MAX_EXTRA_CALLS

    def run(self, max_bytes: int) -> Snapshot:
        """Return the snapshot. Blocks.

        Raises `SandboxWrecked` if what was left is too large or too deep to read, and otherwise
        `SandboxError`.
        """
        snapshot = Snapshot()
        self._writer = SnapshotWriter(snapshot.file, self._selection, max_bytes)
        self._bytes_to_waste = 2 * max_bytes  # `cp` sends a sparse file in full, and none can be skipped
        removed = [] if self._selection.whole else self._compare()
        for path in (*removed, *self._whole):
            for gone in [inner for inner in self._selection.paths if within(inner, path)] or [path]:
                self._writer.remove(gone)
        pending = sorted(self._tops(), reverse=True)
        while pending:
            pending += sorted(self._copy(pending.pop()), reverse=True)
        for path, content in {} if self._selection.whole else self._source.network_files.items():
            entry = tarfile.TarInfo()
            entry.size, entry.mtime = len(content), int(time.time())
            self._writer.add(path, entry, io.BytesIO(content))
        self._writer.close()
        snapshot.notes = self._writer.notes
        return snapshot

    def _compare(self) -> list[str]:
        """Note what was written, and return what was removed."""
        lines = [line.partition(" ") for line in os.fsdecode(self._source.diff).split("\n")]
        changes = [(kind, posixpath.normpath(path)) for kind, _, path in lines if path.startswith("/")]
        # `diff` overlooks a change that leaves a file's size, time, mode and owner as they were.
        for path in (*(path for kind, path in changes if kind != "D"), *self._source.survey):
            if path not in _ENGINES_OWN and not within(path, *self._source.shown):
                self._note_change(path)
        return sorted(path for kind, path in changes if kind == "D")

    def _note_change(self, path: str) -> None:
        """Mark a path and the folders above it as changed, since Podman does not list them all."""
        for changed in map(str, (PurePosixPath(path), *PurePosixPath(path).parents[:-1])):
            if changed in self._changed:
                return
            self._changed.add(changed)
            if self._selection.takes(changed):
                self._changed_in[posixpath.dirname(changed)].add(changed)

    def _tops(self) -> list[str]:
        """Return the selected paths that have anything to give. For `/`, the changed ones just beneath it."""
        paths = set(self._selection.paths)
        if paths == {"/"}:
            paths = {"/" + path.split("/")[1] for path in (*self._changed, *self._whole)}
        return [p for p in paths if (p in self._changed or self._meets_whole(p)) and self._selection.takes(p)]

    def _meets_whole(self, path: str) -> bool:
        return any(within(path, whole) or within(whole, path) for whole in self._whole)

    def _copy(self, top: str) -> set[str]:
        """Copy a path, and return the paths beneath it that are still to be copied."""
        with tempfile.TemporaryFile() as errors:
            command = [self._source.program, "cp", f"{self._source.name}:{top}", "-"]
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors) as process:
                timer = threading.Timer(ENGINE_TIMEOUT, process.kill)
                timer.start()
                try:
                    with tarfile.open(fileobj=process.stdout, mode="r|") as archive:
                        if (rest := self._read(archive, top)) is not None:
                            process.kill()
                            return rest
                    readable = process.stdout is not None and not process.stdout.read().strip(b"\0")
                except tarfile.TarError:
                    readable = False
                except BaseException:
                    process.kill()
                    raise
                finally:
                    timer.cancel()
            output = os.pread(errors.fileno(), 4000, 0)
            is_missing = any(words in output.decode(errors="replace").lower() for words in _MISSING)
            if (process.returncode or not readable) and not is_missing:
                raise _failure(output)
        return set()

    def _read(self, archive: tarfile.TarFile, top: str) -> set[str] | None:
        """Return the paths that are still to be copied if it breaks off, or None if it reads to the end."""

        def place(name: str) -> str:
            return posixpath.normpath(f"{top}/{name.lstrip('/').partition('/')[2]}")

        awaited, wasted, may_break_off = {top}, 0, not self._meets_whole(top)
        for entry in archive:
            path = place(entry.name)
            is_wanted = path in self._changed or within(path, *self._whole) or "\n" in path
            if is_wanted and self._selection.takes(path):
                entry.linkname = place(entry.linkname) if entry.islnk() else entry.linkname
                # A hard link to a file that was passed over has no content here. It has in a copy of its own.
                is_better_apart = entry.islnk() and not self._writer.has_file(entry.linkname)
            else:
                is_wanted, wasted = False, wasted + entry.size + _ENTRY_COST
                is_better_apart = wasted > _CALL_COST * len(awaited)
            if is_better_apart and may_break_off and path != top and len(awaited) <= self._calls_left:
                self._calls_left -= len(awaited)
                return awaited
            awaited.discard(path)
            if is_wanted and self._take(archive, entry, path) and entry.isdir():
                awaited |= self._changed_in[path]
        return None

    def _take(self, archive: tarfile.TarFile, entry: tarfile.TarInfo, path: str) -> bool:
        """Pass an entry to the writer with the survey's metadata, and return whether it was taken."""
        if metadata := self._source.survey.get(path):
            rounded = nanoseconds_of(entry)
            is_current = abs(metadata.nanoseconds - rounded) < 10**9  # the survey came before the pause
            describe(entry, metadata.nanoseconds if is_current else rounded, metadata.attributes)
            if self._source.program == "podman":  # whose `cp` says that root owns everything
                entry.uid, entry.gid = metadata.uid, metadata.gid
        if self._writer.add(path, entry, archive.extractfile(entry) if entry.isreg() else None):
            return True
        self._bytes_to_waste -= entry.size + ENTRY_BYTES
        if self._bytes_to_waste < 0:
            raise SandboxWrecked("what was left is far larger than the disk limit")
        return False


def read_diff(program: str, container: str) -> bytes:
    """Return the engine's list of a container's changes. It blocks while the engine reads the whole image."""
    done = subprocess.run([program, "diff", container], capture_output=True, timeout=ENGINE_TIMEOUT)
    if done.returncode:
        raise _failure(done.stderr)
    return done.stdout


def _failure(output: bytes) -> Exception:
    text = one_line(output.decode(errors="replace"))
    if "name too long" in text or "too many levels" in text:
        return SandboxWrecked("what was left lies too deep for the engine to read")
    return SandboxError(f"the container's files could not be read: {text[-300:]}")


class _Parts(NamedTuple):
    listing: list[str]
    """Every path that is to be written or removed, marked with its kind."""
    network_files: dict[str, bytes]
    has_attributes: bool
    acls: list[str]
    """Each ACL as a record for `acls.pl`."""


async def put_snapshot(container: Container, snapshot: Snapshot, prefix: str) -> None:
    """Apply a snapshot beneath `prefix`. Extended attributes are left out if the engine refuses them."""
    with tempfile.TemporaryFile() as plain:
        parts = await asyncio.to_thread(split_for_cp, snapshot, plain, prefix)
        is_podman = container.engine.program == "podman"
        async with _setting_acls(container, parts.acls if is_podman else []):
            if parts.listing:
                paths = os.fsencode("".join(parts.listing))
                await container.engine(*container.shell_words(container.shell.clear), stdin=paths)
            if any(not path.startswith("-") for path in parts.listing):  # Podman refuses an empty archive
                keep_owners = ["--archive=false"] if is_podman else []
                words = ["cp", *keep_owners, "-", f"{container.name}:{prefix or '/'}"]
                try:
                    await container.engine(*words, stdin=plain)
                except SandboxError:
                    if not parts.has_attributes:
                        raise
                    with tempfile.TemporaryFile() as bare:
                        await asyncio.to_thread(split_for_cp, snapshot, bare, prefix, with_attributes=False)
                        await container.engine(*words, stdin=bare)
    for path, content in parts.network_files.items():
        await container.write_network_file(path, content)


@asynccontextmanager
async def _setting_acls(container: Container, records: Sequence[str]) -> AsyncIterator[None]:
    """Set ACLs once the block has put their files in, if the image has Perl. Podman's `cp` discards them.

    Perl is started before the block, which may replace it with a program of the agent's.
    """
    if not records:
        yield
        return
    script = Path(__file__).with_name("acls.pl").read_text()
    perl = await container.engine.spawn(*container.shell_words(f'exec perl -e {quote(script)} "$HOSTTYPE"'))
    try:
        assert perl.stdout
        has_started = await asyncio.wait_for(perl.stdout.readline(), ENGINE_TIMEOUT)
        yield
        if has_started:
            await asyncio.wait_for(perl.communicate(os.fsencode("".join(records))), ENGINE_TIMEOUT)
    except TimeoutError:
        raise SandboxError(f"{container.engine.program} exec did not answer") from None
    finally:
        await end_process(perl)


def split_for_cp(
    snapshot: Snapshot, plain: IO[bytes], prefix: str, *, with_attributes: bool = True
) -> _Parts:
    """Write what `cp` can take of a snapshot to `plain`, and return the rest."""
    listing, network_files, has_attributes, again, acls = [], {}, False, [], []
    with snapshot.open() as archive, tarfile.open(fileobj=plain, mode="w") as out:
        for entry in archive:
            content = archive.extractfile(entry) if entry.isreg() else None
            if (path := posixpath.normpath(f"{prefix}/{entry.name}")) in NETWORK_FILES:
                if content:
                    network_files[path] = content.read(MAX_NETWORK_FILE_BYTES)
                continue
            listing.append(f"{'-' if is_removal(entry) else 'd' if entry.isdir() else 'f'}{path}\0")
            attributes = attributes_of(entry) if with_attributes else {}
            has_attributes |= bool(attributes)
            acls += [f"{name} {attributes[name].hex()} {path}\0" for name in ACLS if name in attributes]
            if DEFAULT_ACL in attributes:  # it comes last, or the folder's files would take it on
                again.append(copy.copy(entry))
                describe(again[-1], nanoseconds_of(entry), attributes)
                del attributes[DEFAULT_ACL]
            if not is_removal(entry):
                describe(entry, nanoseconds_of(entry), attributes)
                out.addfile(entry, content)
        for entry in again:
            out.addfile(entry)
    plain.seek(0)
    return _Parts(listing, network_files, has_attributes, acls)
