"""What an agent did to its workspace, from the two snapshots that its rollout keeps.

The result is plain data. Its paths and lines are the agent's own text, so escape them before showing them:
they may hold control characters, and a lone surrogate for each byte that is not UTF-8.
"""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from gymwright.harness import Rollout
from gymwright.runs.snapshots import Snapshots
from gymwright.sandbox import Snapshot
from gymwright.sandbox.originals import Contents, Entry, by_interest, folders_of, is_generated
from gymwright.sandbox.spec import within
from gymwright.sandbox.workspace import is_in_tool_cache
from gymwright.viewer.lines import compare_lines

PAGE = 200
MAX_LINES = 1500
"""The most lines of one file's diff that are shown beside other files'."""
MAX_ALL_LINES = 10_000
MAX_LINES_ALONE = 50_000
MAX_UNFOLDED = 10
"""A generated folder with more new or removed files than this is shown as one line."""
MAX_RENAME_CANDIDATES = 100

_GIT_RECORDS = re.compile(r"(objects|logs|refs)/.*|index|packed-refs|[A-Z_]+|description|hooks/.*\.sample")
"""What git writes for a commit or a mere `git status`. Hooks and settings may be the agent's own doing."""

How = Literal["added", "changed", "removed", "renamed", "written"]


@dataclass(frozen=True)
class FileChange:
    """How one path changed, with its diff or a note on why there is none."""

    path: str
    how: How
    """`written` is either added or changed, where what the path held before was not stored."""
    old_path: str | None = None
    """The path that a renamed file had."""
    lines: list[str] = field(default_factory=list)
    """The lines of a unified diff. One that begins with a backslash is a remark."""
    added: int = 0
    removed: int = 0
    """`added` and `removed` count the lines of the whole diff, shown or not."""
    is_cut: bool = False
    note: str = ""


class Diff(NamedTuple):
    """One page of a rollout's changes."""

    changes: list[FileChange]
    more: int
    """How many changes are on later pages."""
    folded: dict[str, Counter[How]]
    """The folders that tools filled, such as `.venv`, with counts of the changes that are not listed."""


def diff_of(rollout: Rollout, snapshots: Snapshots, under: str | None = None, page: int | None = 1) -> Diff:
    """Compare the workspace of a stored rollout, which must have `states`, with what the agent was given.

    `under` selects one file or folder, in which nothing is folded. With no `page`, every change that is not
    folded is returned whole. Raises `EnvironmentFailure` if a snapshot is lost or damaged.
    """
    after = Contents(snapshots.get(rollout.states[-1]))
    before = Contents(snapshots.get(rollout.before) if rollout.before else Snapshot.empty())
    every = _with_renames(list(_changes(before, after, is_known=bool(rollout.before))), before, after)
    if under:
        every = [each for each in every if within(each.path, under)]
    listed, folded = (every, {}) if under else _fold(every, after)
    if page is None:
        return Diff([_compared(change, before, after, sys.maxsize) for change in listed], 0, folded)
    if len(listed) > PAGE:  # edits are the likeliest to be the agent's own work
        listed.sort(
            key=lambda each: (by_interest(each.path)[0], each.how != "changed", by_interest(each.path))
        )
    shown, lines_left = [], MAX_ALL_LINES
    for change in listed[(page - 1) * PAGE : page * PAGE]:
        limit = MAX_LINES_ALONE if change.path == under else max(min(MAX_LINES, lines_left), 0)
        shown.append(_compared(change, before, after, limit))
        lines_left -= len(shown[-1].lines)
    return Diff(sorted(shown, key=lambda each: each.path), len(listed[page * PAGE :]), folded)


def _changes(before: Contents, after: Contents, *, is_known: bool) -> Iterator[FileChange]:
    """Yield a change, without its lines, for each path that is not as the agent found it."""
    holders = {folder for path in before.entries for folder in folders_of(path)}
    for path in sorted({*before.entries, *after.entries, *after.removed - before.removed}):
        old, new = before.entries.get(path), after.entries.get(path)
        if old and (old.kind == "untouched" or old == new):
            continue
        if new and new.kind != "folder":
            is_new = (is_known and not old) or (old and old.kind == "folder")
            yield FileChange(path, "added" if is_new else "changed" if old and old.digest else "written")
        elif old and old.kind == "unknown" and path in holders:
            yield FileChange(path, "removed", note="a folder, of which only some files are listed")
        elif old and old.kind == "folder":
            if path not in holders:
                yield FileChange(path, "removed", note="an empty folder")
        elif old or (path in after.removed and path not in holders):
            was_emptied = new and not (old and old.digest)
            yield FileChange(path, "removed", note="and made again, as a folder" if was_emptied else "")


def _with_renames(changes: list[FileChange], before: Contents, after: Contents) -> list[FileChange]:
    """Join each removed file to an added one that is the same, or that has half of its lines."""

    def files(how: How, side: Contents) -> list[str]:
        paths = (each.path for each in changes if each.how == how)
        return [path for path in paths if (entry := side.entries.get(path)) and entry.size]

    gone, come = files("removed", before), files("added", after)
    by_digest, sources = defaultdict(list), {}
    for path in gone:
        by_digest[before.entries[path].digest].append(path)
    for path in come:
        if same := by_digest[after.entries[path].digest]:
            name = path.rpartition("/")[2]
            sources[path] = next((each for each in same[:100] if each.endswith(f"/{name}")), same[0])
            same.remove(sources[path])
    sources |= _similar({*gone} - {*sources.values()}, {*come} - {*sources}, before, after)
    moved = set(sources.values())
    return [
        FileChange(each.path, "renamed", sources[each.path]) if each.path in sources else each
        for each in changes
        if each.path not in moved
    ]


def _similar(gone: set[str], come: set[str], before: Contents, after: Contents) -> dict[str, str]:
    """Return the old path of each added file that shares at least half of its lines with a removed one."""

    def lines_of(paths: set[str], side: Contents) -> dict[str, set[bytes]]:
        chosen = sorted(paths, key=by_interest)[:MAX_RENAME_CANDIDATES] if gone and come else []
        return {path: set(text.splitlines()) - {b""} for path in chosen if (text := side.read(path))}

    old, new = lines_of(gone, before), lines_of(come, after)
    shares = [
        (len(old[source] & lines) / max(len(old[source]), len(lines), 1), source, path)
        for source in old
        for path, lines in new.items()
    ]
    sources: dict[str, str] = {}
    for share, source, path in sorted(shares, reverse=True):
        if share >= 0.5 and path not in sources and source not in sources.values():
            sources[path] = source
    return sources


def _fold(changes: Sequence[FileChange], after: Contents) -> tuple[list[FileChange], dict[str, Counter[How]]]:
    """Return the changes to list, and counts of the rest by their generated folder.

    An edit of an installed file is always listed, since it may be how the tests were made to pass.
    """

    def folder_of(change: FileChange) -> str | None:
        folders = folders_of(change.path)
        found = next((f for f in folders if is_generated(f) or f"{f}/pyvenv.cfg" in after.entries), None)
        if found and found.endswith("/.git"):
            return found if _GIT_RECORDS.fullmatch(change.path, len(found) + 1) else None
        return None if change.how == "changed" and not is_in_tool_cache(change.path) else found

    folders, counts = list(map(folder_of, changes)), defaultdict[str, Counter[How]](Counter)
    for folder, change in zip(folders, changes, strict=True):
        if folder:
            counts[folder][change.how] += 1
    folded = {
        f: each
        for f, each in counts.items()
        if each.total() > MAX_UNFOLDED or is_in_tool_cache(f) or f.endswith("/.git")
    }
    return [change for folder, change in zip(folders, changes, strict=True) if folder not in folded], folded


def _compared(change: FileChange, before: Contents, after: Contents, limit: int) -> FileChange:
    """Return a change with its lines, and with notes on what lines cannot show."""
    source = change.old_path or change.path
    old = None if change.how in ("added", "written") else before.entries.get(source, Entry("unknown"))
    new = None if change.how == "removed" else after.entries[change.path]
    notes = [change.note] if change.note else list(_notes(change, old, new))
    sides = [(old, before, source), (new, after, change.path)]
    was, now = (side.read(path) if entry and entry.kind == "file" else b"" for entry, side, path in sides)
    sizes = " to ".join(f"{entry.size:,}" for entry in (old, new) if entry and entry.kind == "file")
    if old and new and old.digest == new.digest:
        was = now = b""
    if was is None or now is None:
        notes.append(f"{sizes} bytes, too large to compare")
    elif b"\0" in was or b"\0" in now:
        notes.append(f"binary, {sizes} bytes")
    elif was != now:
        notes += _invisible_change(was, now)
        texts = [each.decode(errors="surrogateescape") for each in (was, now)]
        change = replace(change, **compare_lines(texts[0], texts[1], limit)._asdict())
    return replace(change, note="; ".join(notes))


def _notes(change: FileChange, old: Entry | None, new: Entry | None) -> Iterator[str]:
    """Yield notes on a change's links, mode and empty files, and on what was not stored."""
    if change.how == "written" or (old and old.kind == "unknown"):
        yield "what it held before was not stored"
    if old and old.kind == "link":
        yield f"was a link to {old.digest}"
    if new and new.kind == "link":
        yield f"{'now ' * bool(old)}a link to {new.digest}"
    files = [entry for entry in (old, new) if entry and entry.kind == "file"]
    if files and not any(entry.size for entry in files):
        yield "empty"
    if new and new.kind == "file" and new.is_executable != bool(old and old.is_executable):
        yield f"{'now ' * bool(old)}executable" if new.is_executable else "no longer executable"


def _invisible_change(old: bytes, new: bytes) -> list[str]:
    """Return a note if the two differ only in ways that are hard to see."""
    if not (old and new):
        return []
    if old.replace(b"\r\n", b"\n") == new.replace(b"\r\n", b"\n"):
        return [f"only its line endings, to {'CRLF' if len(new) > len(old) else 'LF'}"]
    return ["only its white space"] * (old.split() == new.split())
