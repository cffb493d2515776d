"""Keeps an image as a stack of folders for an overlay, so that images share the layers that they begin with.

A folder holds what a run of layers changes. An overlay takes only so many, so small layers share a folder.
Hard links to one copy of a base would take no overlay, but programs such as gzip notice a file's link count.
"""

import hashlib
import json
import os
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple

from gymwright.sandbox.bubblewrap.connection import Supervisor
from gymwright.sandbox.cache import Hold
from gymwright.sandbox.images import locked
from gymwright.sandbox.packing import digest_of

MAX_PARTS = 16
FILES, HIDDEN = "files", "hidden"
"""A part's folders. The second, if it has one, lies lower, and hides the folders that the part replaces."""

_OPTION_BYTES = 3900  # a mount's options must fit in a page
_FOLDERS_ABOVE = 9  # the task's files, and two for each of a project's four layers


class SavedLayer(NamedTuple):
    """A layer in an archive from `docker save`."""

    member: str
    size: int
    key: str
    """Identifies this layer together with all those beneath it."""


def layers_in(archive: Path) -> list[SavedLayer]:
    """Return an archive's layers, from the bottom up. Raises `TarError`, `LookupError` or `ValueError`.

    Their keys come from their bytes. By the digests that it claims, one image could plant files in others.
    """
    layers, key = [], ""
    with tarfile.open(archive) as saved:
        for name in json.load(member_of(saved, "manifest.json"))[0]["Layers"]:
            content: Any = member_of(saved, name)
            key = digest_of([key, hashlib.file_digest(content, "sha256").hexdigest()])[:24]
            layers.append(SavedLayer(name, content.tell(), key))
    return layers


def member_of(archive: tarfile.TarFile, name: str) -> IO[bytes]:
    """Open a file in an image's archive. Raises `KeyError` or `ValueError` if there is no such file."""
    if (content := archive.extractfile(name)) is None:
        raise ValueError(f"{name} is not a file in the image's archive")
    return content


class HeldParts(Hold):
    """The parts that make up an image's lowest `count` layers, held in the cache."""

    def __init__(self, parts: Sequence[Path], count: int) -> None:
        super().__init__(parts)
        self.parts, self.count = parts, count

    @property
    def folders(self) -> list[str]:
        """The folders of an overlay that shows those layers, from the bottom up."""
        return _folders_of(self.parts)


@dataclass(frozen=True)
class Stack:
    """An image's layers in the cache. Which parts hold them depends on the images that came before."""

    digest: str
    keys: Sequence[str] = field(repr=False)
    folder: Path = field(repr=False)
    overlay: bool = field(repr=False)
    """Without an overlay, an image must be one part."""
    _found: list[Path] = field(default_factory=list, init=False, repr=False, compare=False)
    """The parts that `hold` last found. To search at each sandbox's start would take a millisecond."""

    def hold(self) -> HeldParts | None:
        """Hold and return the parts of the whole image, or return None if some are not in the cache."""
        if self._found and (held := _hold_all(self._found[:], len(self.keys))):
            return held
        held = self._hold_most(self._most_parts)
        if held.count == len(self.keys):
            self._found[:] = held.parts
            return held
        held.release()
        return None

    def unpack(self, supervisor: Supervisor, archive: IO[bytes], layers: Sequence[SavedLayer]) -> HeldParts:
        """Unpack those of an archive's layers that the cache lacks, and hold the whole image."""
        # Two images that came at once would each unpack their base.
        with locked(first := self.folder / self.keys[0]):
            most = self._most_parts
            if most > 1 and not supervisor.ask("can_stack", str(first)):
                most = 1
            with self._hold_most(most) as below:
                ends = self._ends(layers, below.count, most - len(below.parts))
                runs = {self._part(*run): run for run in pairwise([below.count, *ends])}
                held = HeldParts(parts := [*below.parts, *runs], len(self.keys))
            try:
                for part, (start, end) in runs.items():
                    if not part.exists():  # it may have outlasted a part beneath it
                        lower = _folders_of(parts[: parts.index(part)])
                        names = [layer.member for layer in layers[start:end]]
                        supervisor.ask("unpack", str(part), lower, names, descriptors=[archive.fileno()])
                for key in self.keys:
                    self._seen(key).touch()
            except BaseException:
                held.release()
                raise
        return held

    def adopt(self, supervisor: Supervisor, exported: IO[bytes]) -> HeldParts:
        """Unpack the whole image as one part, from what `export` wrote on another machine, and hold it."""
        with Hold([part := self._part(0, len(self.keys))]), locked(self.folder / self.keys[0]):
            if not part.exists():
                supervisor.ask("adopt", str(part), descriptors=[exported.fileno()])
            return HeldParts([part], len(self.keys))

    @property
    def _most_parts(self) -> int:
        folders = _OPTION_BYTES // (len(os.fsencode(self.folder)) + 42) - _FOLDERS_ABOVE
        return max(1, min(MAX_PARTS, folders // 2)) if self.overlay else 1

    def _hold_most(self, most: int) -> HeldParts:
        """Hold the parts that cover the most layers, and that leave room for the rest within `most`."""
        last = len(self.keys)
        while True:
            routes: dict[int, list[Path]] = {0: []}
            for start in range(last):
                if start in routes and (room := most - len(routes[start])):
                    for end in range(start + 1 if room > 1 else last, last + 1):
                        is_shorter = end not in routes or len(routes[end]) > len(routes[start]) + 1
                        if is_shorter and (part := self._part(start, end)).exists():
                            routes[end] = [*routes[start], part]
            if held := _hold_all(routes[max(routes)], max(routes)):  # or one was removed meanwhile
                return held

    def _ends(self, layers: Sequence[SavedLayer], start: int, room: int) -> list[int]:
        """Choose where the parts end that are to hold the layers from `start` on.

        One ends where this image branches off from the earlier ones, and the others after the largest layers.
        Half of the room is left for the images that will branch off from this one.
        """
        if start == len(layers):
            return []
        inner = range(start + 1, len(layers))
        branch = max((end for end in inner if self._seen(self.keys[end - 1]).exists()), default=None)
        best = sorted(inner, key=lambda end: (end == branch, layers[end - 1].size), reverse=True)
        return [*sorted(best[: room // 2]), len(layers)]

    def _part(self, start: int, end: int) -> Path:
        return self.folder / f"{self.keys[end - 1]}-{start}"

    def _seen(self, key: str) -> Path:
        return self.folder / f"{key}.seen"


def _hold_all(parts: Sequence[Path], count: int) -> HeldParts | None:
    held = HeldParts(parts, count)
    if all(map(Path.exists, parts)):
        return held
    held.release()
    return None


def _folders_of(parts: Sequence[Path]) -> list[str]:
    return list(filter(os.path.exists, (f"{part}/{name}" for part in parts for name in (HIDDEN, FILES))))
