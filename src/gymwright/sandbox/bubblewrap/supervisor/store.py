"""Writes the cache's folders. The supervisor does this, since only there can files have an image's owners."""

import json
import os
import stat
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from gymwright.sandbox.archive import reader_of
from gymwright.sandbox.bubblewrap.supervisor.tree import FOLDER, Tree, mode_of, opened, split
from gymwright.sandbox.renaming import DATA_FOLDERS, STANDARD_TOPS, SYSTEM_FOLDERS, Copies, choose_copies
from gymwright.sandbox.snapshot import is_removal, open_checked
from gymwright.sandbox.spec import within

_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"


class ImageStore:
    """The requests that need no sandbox. Each names a method, as with `SandboxState`."""

    def __init__(self, users: int) -> None:
        self._users = users

    def unpack(self, folder: str, archive: int) -> None:
        """Unpack an archive from `docker save` into a new folder, layer by layer."""
        with tarfile.open(fileobj=reader_of(archive), mode="r:") as image, self._making(folder) as tree:
            for name in json.load(_member(image, "manifest.json"))[0]["Layers"]:
                with tarfile.open(fileobj=_member(image, name)) as layer:
                    _apply_layer(tree, layer)

    def export(self, folder: str, out: int) -> None:
        """Write a folder as one layer, which `adopt` makes into the same folder on another machine."""
        with open(out, "wb", closefd=False) as file, tarfile.open(fileobj=file, mode="w") as layer:
            for name in sorted(os.listdir(folder)):
                layer.add(f"{folder}/{name}", name)

    def adopt(self, folder: str, archive: int) -> None:
        """Unpack what `export` wrote into a new folder."""
        with tarfile.open(fileobj=reader_of(archive), mode="r:") as layer, self._making(folder) as tree:
            _apply_layer(tree, layer)

    def extend(self, folder: str, base: str, snapshot: int) -> None:
        """Make a layer to lay over `base` from a snapshot.

        It repeats the folders above its files as `base` has them, or it would hide their owners and modes.
        """
        with (
            open_checked(snapshot) as archive,
            self._making(folder) as tree,
            opened(base, FOLDER) as root,
        ):
            below, known = Tree(root, self._users), {"": ""}
            for entry in (each for each in archive if not is_removal(each)):
                parent, name = split(entry.name)
                entry.name = f"{_repeat(below, tree, parent, known)}/{name}"
                with suppress(OSError), below.folder(entry.name) as (_, real):
                    entry.name = real if entry.isdir() else entry.name
                tree.add(entry, archive.extractfile(entry) if entry.isreg() else None)

    def hide(self, folder: str, base: str, snapshot: int) -> None:
        """Make a layer that hides what a snapshot removes, with an overlay's whiteouts."""
        with open_checked(snapshot) as archive, self._making(folder) as tree, opened(base, FOLDER) as root:
            below, known = Tree(root, self._users), {"": ""}
            for parent, name in dict.fromkeys(split(each.name) for each in archive if is_removal(each)):
                with (
                    suppress(NotADirectoryError),  # a folder above it is hidden already
                    tree.folder(_repeat(below, tree, parent, known), create=True) as (here, real),
                ):
                    tree.remove(f"{real}/{name}")
                    os.mknod(name, stat.S_IFCHR, dir_fd=here)

    def inspect(self, base: str, paths: list[str]) -> list[str]:
        """Return the start of each of an image's files, or "" for one that is missing."""
        with opened(base, FOLDER) as root:
            return [Tree(root, self._users).read(path, 30_000) for path in paths]

    def has_folder(self, base: str, path: str) -> bool:
        """Return whether an image has a folder at this path."""
        with opened(base, FOLDER) as root:
            return Tree(root, self._users).has_folder(path)

    def has_program(self, base: str, name: str, search_path: str) -> bool:
        """Return whether an image has a file of this name in a folder of `search_path`."""
        with opened(base, FOLDER) as root:
            for path in search_path.split(":"):
                with suppress(OSError), Tree(root, self._users).folder(path) as (folder, _):
                    if mode_of(folder, name):
                        return True
        return False

    def copies(self, image: list[str], workdir: str) -> Copies:
        """Choose the folders to copy, for an image whose folders are listed from the bottom up."""
        with (
            opened(image[0], FOLDER) as root,
            suppress(OSError),
            Tree(root, self._users).folder(workdir) as found,
        ):
            workdir = found[1] or "/"
        wanted = [*DATA_FOLDERS, *([workdir] if workdir != "/" else [])]
        entries: dict[str, tuple[bool, int]] = {}
        for folder in image:
            for path, status in _listing(folder, "", wanted):
                if entries.get(path, (False,))[0] and not stat.S_ISDIR(status.st_mode):
                    entries = {inner: entry for inner, entry in entries.items() if not within(inner, path)}
                entries[path] = stat.S_ISDIR(status.st_mode), status.st_size
        return choose_copies(((path, *entry) for path, entry in entries.items()), workdir)

    def remove(self, path: str) -> None:
        """Remove a folder of the cache, whoever owns its files."""
        with opened(str(Path(path).parent), FOLDER) as parent:
            Tree(parent, self._users).remove(Path(path).name)

    @contextmanager
    def _making(self, folder: str) -> Iterator[Tree]:
        """Yield a tree that becomes `folder` if the block succeeds.

        The caller holds a lock, so a partial folder can only be what a killed process left.
        """
        self.remove(partial := f"{folder}.partial")
        os.mkdir(partial, 0o755)
        try:
            with opened(partial, FOLDER) as root:
                yield Tree(root, self._users)
            os.rename(partial, folder)
        finally:
            self.remove(partial)


def _listing(root: str, path: str, wanted: list[str]) -> Iterator[tuple[str, os.stat_result]]:
    """List what lies in or on the way to `wanted`, and in the top folders that are not standard."""
    for entry in os.scandir(root + path):
        inner = f"{path}/{entry.name}"
        is_near = any(within(inner, each) or within(each, inner) for each in wanted)
        if is_near or not within(inner, *STANDARD_TOPS, *SYSTEM_FOLDERS):
            yield inner, entry.stat(follow_symlinks=False)
            if entry.is_dir(follow_symlinks=False):
                yield from _listing(root, inner, wanted)


def _member(archive: tarfile.TarFile, name: str) -> IO[bytes]:
    if (content := archive.extractfile(name)) is None:
        raise ValueError(f"{name} is not a file in the image's archive")
    return content


def _apply_layer(tree: Tree, layer: tarfile.TarFile) -> None:
    """Apply a layer of an image. Its removals go first, since they concern only the layers beneath it."""
    for entry in layer:
        parent, name = split(entry.name)
        if name == _OPAQUE:
            with suppress(FileNotFoundError, NotADirectoryError), tree.folder(parent) as (folder, _):
                for child in os.listdir(folder):
                    tree.remove(f"{parent}/{child}")
        elif name.startswith(_WHITEOUT):
            tree.remove(f"{parent}/{name.removeprefix(_WHITEOUT)}")
    for entry in layer:
        if not split(entry.name)[1].startswith(_WHITEOUT):
            tree.add(entry, layer.extractfile(entry) if entry.isreg() else None)


def _repeat(below: Tree, tree: Tree, path: str, known: dict[str, str]) -> str:
    """Give `tree` the folder as `below` has it, and return its real path."""
    if path not in known:
        parent, name = split(path)
        known[path] = f"{_repeat(below, tree, parent, known)}/{name}"
        with suppress(FileNotFoundError), below.folder(path) as (folder, real):
            _repeat(below, tree, split(real)[0].lstrip("/"), known)
            known[path] = real
            status, entry = os.fstat(folder), tarfile.TarInfo(real)
            entry.type, entry.mode = tarfile.DIRTYPE, stat.S_IMODE(status.st_mode)
            entry.mtime = status.st_mtime
            entry.uid, entry.gid = status.st_uid, status.st_gid
            if not tree.has_folder(real):
                tree.add(entry, None)
    return known[path]
