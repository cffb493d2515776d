"""What the files that an agent changed held when it began, kept as a snapshot for people to compare with.

Besides files, links, folders and removals, such a snapshot has entries that no true snapshot has. They are
FIFOs, whose link text is `untouched` or `unread SIZE SHA256`, or is empty if nothing is known of the path.
"""

import asyncio
import hashlib
import io
import os
import tarfile
import threading
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from gymwright.sandbox.archive import ArchiveWriter
from gymwright.sandbox.packing import is_tool_cache
from gymwright.sandbox.protocol import Sandbox
from gymwright.sandbox.snapshot import Selection, Snapshot, is_removal

MAX_FILE_BYTES = 1024 * 1024
MAX_ALL_BYTES = 16 * 1024 * 1024
MAX_LISTED = 5000
"""The most paths that are looked up in the image, and the most that are listed in one folder."""
MAX_READ = 500
"""The most files that are read from the image."""
MAX_CACHED = 1024

_INSTALLED = {".venv", "venv", "site-packages", "dist-packages", "node_modules", ".git", ".cache", ".npm"}
# For each path that exists, and all that is in a folder, it prints a kind, a path and a link's text.
_LIST = rf"""shopt -s dotglob nullglob
list() {{
  if [[ -L $1 ]]; then printf 'link\0%s\0%s\0' "$1" "$(readlink -- "$1" 2>/dev/null)"
  elif [[ -d $1 ]]; then
    local inner
    for inner in "$1"/*; do
      if (( left-- <= 0 )); then printf 'unknown\0%s\0\0' "$1"; return; fi
      list "$inner"
    done
    printf 'folder\0%s\0\0' "$1"
  elif [[ -e $1 ]]; then printf 'file\0%s\0\0' "$1"; fi
}}
printf '\0'
while IFS= read -r -d '' path; do left={MAX_LISTED}; list "$path"; done"""


class Entry(NamedTuple):
    """What is at one path."""

    kind: Literal["file", "link", "folder", "removed", "untouched", "unknown"]
    """`untouched` is what the task itself wrote and the agent left alone."""
    digest: str = ""
    """The SHA-256 of a file, or the text of a link."""
    size: int = 0
    is_executable: bool = False


class Contents:
    """A snapshot's entries by absolute path, whose files are read when they are asked for. It blocks."""

    def __init__(self, snapshot: Snapshot, wanted: Collection[str] | None = None) -> None:
        """With `wanted`, other files are not read, and so are of the kind `unknown`."""
        self.entries: dict[str, Entry] = {}
        self.removed: set[str] = set()
        """The paths that were removed. Some may have been made again, and so have entries too."""
        self._snapshot, self._archive = snapshot, snapshot.open()
        self._members: dict[str, tarfile.TarInfo] = {}
        read: dict[tarfile.TarInfo, Entry] = {}
        for member in self._archive:
            path = f"/{os.path.normpath(member.name)}"
            if is_removal(member):
                self.removed.add(path)
                continue
            first = self._members[f"/{os.path.normpath(member.linkname)}"] if member.islnk() else member
            if first.isreg() and wanted is not None and path not in wanted:
                entry = Entry("unknown")
            else:
                entry = read[first] = read.get(first) or self._entry(first)
            self.entries[path], self._members[path] = entry, first

    def read(self, path: str) -> bytes | None:
        """Return a file's content, or None if it is too large or was not kept."""
        member = self._members.get(path)
        is_readable = member and member.isreg() and member.size <= MAX_FILE_BYTES
        content = self._archive.extractfile(member) if member and is_readable else None
        return content.read() if content else None

    def _entry(self, member: tarfile.TarInfo) -> Entry:
        is_executable = bool(member.mode & 0o100)
        if member.issym():
            return Entry("link", member.linkname)
        if member.isdir():
            return Entry("folder")
        if content := self._archive.extractfile(member) if member.isreg() else None:
            digest = hashlib.file_digest(content, "sha256").hexdigest()  # type: ignore[call-overload]
            return Entry("file", digest, member.size, is_executable)
        match member.linkname.split(" "):
            case ["untouched"]:
                return Entry("untouched")
            case ["unread", size, digest] if size.isdecimal():
                return Entry("file", digest, int(size), is_executable)
        return Entry("unknown")


def folders_of(path: str) -> Iterator[str]:
    """Yield the folders above an absolute path, from the outermost to its own, without the root."""
    end = 0
    while (end := path.find("/", end + 1)) > 0:
        yield path[:end]


def is_generated(path: str) -> bool:
    """Return whether a path's last name is that of a folder which tools fill, such as `node_modules`."""
    name = path.rpartition("/")[2]
    return name in _INSTALLED or is_tool_cache(name)


def by_interest(path: str) -> tuple[bool, int, str]:
    """Return a key that sorts shallow paths first, and those in generated folders last."""
    return any(map(is_generated, folders_of(path))), path.count("/"), path


_Original = tuple[Entry, bytes | None]

_cache: OrderedDict[tuple[str, str], _Original | None] = OrderedDict()
"""Files by image and path, so that all rollouts of a task share one extra sandbox to read them."""
_cache_lock = threading.Lock()


async def originals(
    sandbox: Sandbox, set_ups: Sequence[tuple[Snapshot, Snapshot]], end: Snapshot
) -> Snapshot:
    """Return a snapshot of what the paths that `end` writes or removes held when the agent began.

    `set_ups` has the states before and after each time that the task itself wrote files. Other files are read
    from a fresh sandbox on the same image.
    """
    given, removed, others = await asyncio.to_thread(_given_by_set_up, set_ups, end)
    if len(others) > MAX_READ:
        others = await _without_new_folders(sandbox, others)
    others = await asyncio.to_thread(sorted, others, key=by_interest)
    unknown: dict[str, _Original] = dict.fromkeys(others[MAX_LISTED:], (Entry("unknown"), None))
    found = await _in_image(sandbox, others[:MAX_LISTED])
    kept = {path: each for path, each in found.items() if not _is_beneath(path, removed)}
    return await asyncio.to_thread(_packed, unknown | kept | given, removed)


def _given_by_set_up(
    set_ups: Sequence[tuple[Snapshot, Snapshot]], end: Snapshot
) -> tuple[dict[str, _Original], set[str], list[str]]:
    """Return what the task itself wrote, what it removed, and the other paths that the end state changes."""
    sources: dict[str, Contents] = {}
    removed: set[str] = set()
    for before, after in (map(Contents, pair) for pair in set_ups):
        sources |= {path: after for path, _ in after.entries.items() - before.entries.items()}
        for path in before.entries.keys() - after.entries.keys():
            sources.pop(path, None)
        removed |= after.removed - before.removed
    last, given, bytes_left = Contents(end, sources), dict[str, _Original](), MAX_ALL_BYTES
    for path in sorted(sources, key=by_interest):
        if (entry := sources[path].entries[path]).kind == "folder":
            continue
        if entry == last.entries.get(path):
            given[path] = Entry("untouched"), None
        else:
            content = sources[path].read(path) if bytes_left > 0 else None
            given[path], bytes_left = (entry, content), bytes_left - len(content or b"")
    written = {path for path, entry in last.entries.items() if entry.kind != "folder"}
    others = [path for path in (written | last.removed) - given.keys() if not _is_beneath(path, removed)]
    return given, removed, others


def _is_beneath(path: str, folders: Collection[str]) -> bool:
    """Return whether a path is one of these, or lies in one."""
    return bool(folders) and (path in folders or any(each in folders for each in folders_of(path)))


_KINDS = """while IFS= read -r -d '' path; do
  if [[ -d $path && ! -L $path ]]; then printf d
  elif [[ -e $path || -L $path ]]; then printf f
  else printf .; fi
done"""


async def kinds_of(sandbox: Sandbox, paths: Sequence[str]) -> dict[str, str]:
    """Return `d` for each path that is a real folder in the sandbox, and `f` for any other that exists."""
    if not paths:
        return {}
    listing = b"".join(os.fsencode(path) + b"\0" for path in paths)
    result = await sandbox.run(
        _KINDS, timeout=600, user="root", stdin=listing, output_bytes=len(paths) + 4096
    )
    return {path: kind for path, kind in zip(paths, result.text[-len(paths) :], strict=True) if kind != "."}


async def _without_new_folders(sandbox: Sandbox, paths: Sequence[str]) -> list[str]:
    """Return the paths except those in a folder that the image lacks, as most of an installation's are."""
    parents = await asyncio.to_thread(lambda: [path.rpartition("/")[0] for path in paths])
    folders = {folder for parent in set(parents) for folder in folders_of(f"{parent}/")}
    asked = sorted(folders, key=lambda folder: (folder.count("/"), folder))[:MAX_READ]
    async with await sandbox.backend.start(sandbox.spec, sandbox.image) as fresh:
        new = set(asked) - (await kinds_of(fresh, asked)).keys()
    old = {parent for parent in set(parents) if not _is_beneath(parent, new)}
    return [path for path, parent in zip(paths, parents, strict=True) if parent in old]


async def _in_image(sandbox: Sandbox, paths: Sequence[str]) -> dict[str, _Original]:
    """Return what the sandbox's image has at these paths, and in those of them that are folders."""
    image = repr(sandbox.image.handle)
    with _cache_lock:
        known = {path: _cache[image, path] for path in paths if (image, path) in _cache}
    if asked := [path for path in paths if path not in known]:
        async with await sandbox.backend.start(sandbox.spec, sandbox.image) as fresh:
            found, is_whole = await _read(fresh, asked)
        if not is_whole:
            found = dict.fromkeys(asked, (Entry("unknown"), None)) | found
        known |= dict.fromkeys(asked) | found
        with _cache_lock:
            for path in asked[:MAX_CACHED]:
                if not (each := known[path]) or each[0].kind in ("file", "link"):
                    _cache[image, path] = each
            while len(_cache) > MAX_CACHED:
                _cache.popitem(last=False)
    return {path: each for path, each in known.items() if each}


async def _read(fresh: Sandbox, paths: Sequence[str]) -> tuple[dict[str, _Original], bool]:
    """Return what a sandbox has at these paths, and whether the listing of them ran to its end."""
    names = b"".join(os.fsencode(path) + b"\0" for path in paths)
    result = await fresh.run(_LIST, timeout=600, user="root", stdin=names, output_bytes=MAX_ALL_BYTES)
    if result.cut or not result.ok:
        return {}, False
    fields = iter(os.fsdecode(result.output).split("\0")[1:])
    found: dict[str, _Original] = {}
    files = []
    for kind, path, text in zip(fields, fields, fields, strict=False):
        entry = Entry("link", text) if kind == "link" else Entry("folder" if kind == "folder" else "unknown")
        found[path] = entry, None
        files += [path] * (kind == "file" and path.isprintable())
    if chosen := sorted(files, key=by_interest)[:MAX_READ]:
        copy = await fresh.snapshot(Selection(chosen, hidden=(), whole=True))
        found |= await asyncio.to_thread(_files_in, copy, chosen)
    return found, True


def _files_in(snapshot: Snapshot, paths: Sequence[str]) -> dict[str, _Original]:
    contents, files, bytes_left = Contents(snapshot), {}, MAX_ALL_BYTES
    for path in filter(contents.entries.__contains__, paths):
        content = contents.read(path) if bytes_left > 0 else None
        files[path], bytes_left = (contents.entries[path], content), bytes_left - len(content or b"")
    return files


def _packed(found: Mapping[str, _Original], removed: Collection[str]) -> Snapshot:
    """Return the entries as a snapshot. It has no times, so that a store keeps equal snapshots once."""
    snapshot, removals = Snapshot(), [(path, (Entry("removed"), None)) for path in sorted(removed)]
    with ArchiveWriter(snapshot.file) as archive:
        for path, (entry, content) in [*removals, *sorted(found.items())]:
            member = tarfile.TarInfo(path.lstrip("/"))
            member.type, member.linkname = {
                "file": (tarfile.FIFOTYPE, f"unread {entry.size} {entry.digest}"),
                "link": (tarfile.SYMTYPE, entry.digest),
                "folder": (tarfile.DIRTYPE, ""),
                "removed": (tarfile.CHRTYPE, ""),
                "untouched": (tarfile.FIFOTYPE, "untouched"),
                "unknown": (tarfile.FIFOTYPE, ""),
            }[entry.kind]
            if content is not None:
                member.type, member.linkname, member.size = tarfile.REGTYPE, "", len(content)
            member.mode = 0o755 if entry.is_executable else 0o644
            archive.add(member, io.BytesIO(content or b""))
    return snapshot
