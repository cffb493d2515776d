"""The record of every candidate that has been tried for a folder of tasks. It lets a later run go on."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from gymwright.core.errors import GymwrightError

FILE = ".journal.jsonl"
KEPT = "kept"
NOT_BUILT, NOT_AUDITED = "its world cannot be built", "its audit could not run"
"""A later run tries these again, since the cause may have passed."""
TEST_SHARE = 0.2

Kind = Literal["commit", "bug", "combined"]


class Entry(BaseModel):
    """How one candidate ended."""

    name: str
    kind: Kind
    head: str
    """The commit that the whole set is made from."""
    result: str = KEPT
    """Or why it was dropped."""
    details: str = ""
    split: str | None = None
    functions: list[str] = []
    """The qualified names of the functions that it edits."""
    failing: list[str] = []
    """Some of the tests that catch it, each with the line and the kind of its error."""


class Journal:
    """A folder's entries. Raises `GymwrightError` if the folder has something else in it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, folder / FILE
        if folder.exists() and not self._file.exists() and (folder.is_file() or any(folder.iterdir())):
            raise GymwrightError(f"{folder} is there already; choose another name")
        text = self._file.read_text() if self._file.exists() else ""
        try:  # a line with no end was being written when its run was killed
            entries = list(map(Entry.model_validate_json, text.split("\n")[:-1]))
        except ValidationError:
            raise GymwrightError(f"{self._file} is damaged; restore it, or choose another folder") from None
        self.entries = {entry.name: entry for entry in entries}
        self.kept = [entry for entry in entries if entry.result == KEPT and self.place_of(entry).is_dir()]
        self._splits = {name: entry.split for entry in entries if entry.split for name in entry.functions}
        self._whole_lines = len(text[: text.rfind("\n") + 1].encode())

    @property
    def head(self) -> str | None:
        """The commit that earlier runs worked from."""
        return next((entry.head for entry in self.entries.values()), None)

    @property
    def settled(self) -> list[str]:
        """The names of the candidates that need not be tried again."""
        return [name for name, entry in self.entries.items() if entry.result not in (NOT_BUILT, NOT_AUDITED)]

    def place_of(self, entry: Entry) -> Path:
        """Return where a kept task's folder is."""
        return self._folder / str(entry.split) / entry.name

    def split_for(self, functions: Collection[str]) -> str | None:
        """Return the split of a task that edits these functions, or None if they are in both.

        A function belongs to the split of the first task that edits it, and a fifth of them go to `test`.
        """
        if len(taken := {self._splits[name] for name in functions if name in self._splits}) > 1:
            return None
        counts = Counter(self._splits.values())
        has_room = counts["test"] + len(functions) <= TEST_SHARE * (counts.total() + len(functions)) + 0.5
        split = taken.pop() if taken else "test" if has_room and counts else "train"
        self._splits |= dict.fromkeys(functions, split)
        return split

    def add(self, entry: Entry, draft: Path | None = None) -> None:
        """Record a candidate, and move the draft of one that is kept into its place."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._file.open("ab") as file:
            file.truncate(self._whole_lines)
            self._whole_lines += file.write(entry.model_dump_json().encode() + b"\n")
        self.entries[entry.name] = entry
        if draft:
            (place := self.place_of(entry)).parent.mkdir(exist_ok=True)
            draft.rename(place)
            self.kept.append(entry)

    def summary(self) -> dict[str, object]:
        """Return the tasks by split, the yield of each kind, and why the others were dropped."""
        tried, kept = (Counter(entry.kind for entry in each) for each in (self.entries.values(), self.kept))
        splits = Counter(entry.split for entry in self.kept)
        dropped = Counter(entry.result for entry in self.entries.values() if entry.result != KEPT)
        names: dict[Kind, str] = {"commit": "from history", "bug": "single bugs", "combined": "combined bugs"}
        return {
            "tasks": f"{len(self.kept)} (train {splits['train']}, test {splits['test']})",
            **{title: f"{kept[kind]} of {tried[kind]} tried" for kind, title in names.items() if tried[kind]},
            "dropped": ", ".join(f"{why} ({count})" for why, count in dropped.most_common()) or "none",
        }
