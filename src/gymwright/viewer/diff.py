"""What an agent did to its workspace, from the two snapshots that its rollout keeps."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from gymwright.harness import Rollout
from gymwright.runs.snapshots import Snapshots
from gymwright.sandbox.originals import MAX_FILES, small_files
from gymwright.sandbox.packing import is_litter
from gymwright.sandbox.snapshot import is_removal

MAX_LINES = 1500
"""Of one file."""
MAX_ALL_LINES = 10_000


@dataclass
class Change:
    path: str
    how: str
    lines: list[str] = field(default_factory=list)
    """Of a unified diff."""
    note: str = ""

    def count(self, sign: str) -> int:
        return sum(line.startswith(sign) for line in self.lines)


def changes_of(rollout: Rollout, snapshots: Snapshots) -> tuple[list[Change], int]:
    """And how many more there are. Raises `Breakage` if a snapshot is gone."""
    end = snapshots.get(rollout.states[-1])
    before, after = small_files(snapshots.get(rollout.before)) if rollout.before else {}, small_files(end)
    with end.open() as archive:
        entries = {f"/{entry.name}": entry for entry in archive if not entry.isdir()}
    paths = [
        path
        for path in sorted(before.keys() | entries.keys())
        if not any(map(is_litter, path.split("/"))) and (path not in after or before.get(path) != after[path])
    ]
    changes, room = [], MAX_ALL_LINES
    for path in paths[:MAX_FILES]:
        entry, how = (
            entries.get(path),
            "changed" if path in before else "added" if rollout.before else "written",
        )
        if entry is None or is_removal(entry):
            change = _compared(path, "removed", before.get(path, b""), b"", room)
        elif entry.issym() or entry.islnk():
            change = Change(path, "linked", note=f"to {entry.linkname}")
        elif path in after:
            change = _compared(path, how, before.get(path, b""), after[path], room)
        else:
            change = Change(path, "written", note=f"{entry.size:,} bytes, too large to compare")
        room -= len(change.lines)
        changes.append(change)
    return changes, len(paths[MAX_FILES:])


def _compared(path: str, how: str, old: bytes, new: bytes, room: int) -> Change:
    if b"\0" in old or b"\0" in new:
        return Change(path, how, note=f"binary, {len(new or old):,} bytes")
    limit = max(min(MAX_LINES, room), 0)
    lines = list(islice(_unified(old, new), limit + 1))
    return Change(path, how, lines[:limit], "the rest is left out" * (len(lines) > limit))


def _unified(old: bytes, new: bytes) -> Iterator[str]:
    texts = (each.decode(errors="replace").removesuffix("\n") for each in (old, new))
    before, after = (text.split("\n") if text else [] for text in texts)
    return (line[:2000] for line in islice(difflib.unified_diff(before, after, lineterm=""), 2, None))
