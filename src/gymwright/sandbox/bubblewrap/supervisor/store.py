"""Writes the cache's folders. The supervisor does this, since only there can files have an image's owners."""

import os
import stat
import tarfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from gymwright.sandbox.archive import reader_of
from gymwright.sandbox.bubblewrap.stacks import HIDDEN, member_of
from gymwright.sandbox.bubblewrap.supervisor.processes import start_child
from gymwright.sandbox.bubblewrap.supervisor.stacking import WORK, extending, merged
from gymwright.sandbox.bubblewrap.supervisor.tree import FOLDER, Tree, mode_of, opened, split
from gymwright.sandbox.cache import disk_usage
from gymwright.sandbox.renaming import DATA_FOLDERS, STANDARD_TOPS, SYSTEM_FOLDERS, Copies, choose_copies
from gymwright.sandbox.snapshot import is_removal, open_checked
from gymwright.sandbox.spec import within

_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"


class ImageStore:
    """The requests that need no sandbox. Each names a method, as with `SandboxState`.

    A `base` is an image, as a list of folders from the bottom up.
    """

    def __init__(self, users: int, new_path: Callable[[], str]) -> None:
        """`new_path` returns an unused place to mount something."""
        self._users, self._new_path = users, new_path

    def unpack(self, part: str, base: list[str], layers: list[str], archive: int) -> None:
        """Make a part to lay over `base`, from these layers of an archive from `docker save`."""
        with (
            tarfile.open(fileobj=reader_of(archive), mode="r:") as image,
            self._making_part(part, base) as tree,
        ):
            for name in layers:
                with tarfile.open(fileobj=member_of(image, name)) as layer:
                    _apply_layer(tree, layer)

    def can_stack(self, place: str) -> bool:
        """Return whether one part can be made over another, by trying it at an unused path of the cache."""
        with suppress(OSError), self._draft(place) as draft:
            os.makedirs(f"{draft}/base/replaced")
            with extending(self._new_path(), [f"{draft}/base"], draft) as root:
                os.rmdir("replaced", dir_fd=root)
                os.mkdir("replaced", dir_fd=root)
            return os.path.lexists(f"{draft}/{HIDDEN}/replaced")
        return False

    def export(self, base: list[str], out: int) -> None:
        """Write an image as one layer, which `adopt` makes into the same tree on another machine."""
        with (
            self._merged(base) as root,
            open(out, "wb", closefd=False) as file,
            tarfile.open(fileobj=file, mode="w") as layer,
        ):
            for name in sorted(os.listdir(root)):
                layer.add(f"/proc/self/fd/{root}/{name}", name)

    def adopt(self, part: str, archive: int) -> None:
        """Unpack what `export` wrote into a new part."""
        with (
            tarfile.open(fileobj=reader_of(archive), mode="r:") as layer,
            self._making_part(part, []) as tree,
        ):
            _apply_layer(tree, layer)

    def extend(self, folder: str, base: list[str], snapshot: int) -> None:
        """Make a layer to lay over `base` from a snapshot.

        It repeats the folders above its files as `base` has them, or it would hide their owners and modes.
        """
        with (
            open_checked(snapshot) as archive,
            self._making(folder) as tree,
            self._merged(base) as root,
        ):
            below, known = Tree(root, self._users), {"": ""}
            for entry in (each for each in archive if not is_removal(each)):
                parent, name = split(entry.name)
                entry.name = f"{_repeat(below, tree, parent, known)}/{name}"
                with suppress(OSError), below.folder(entry.name) as (_, real):
                    entry.name = real if entry.isdir() else entry.name
                tree.add(entry, archive.extractfile(entry) if entry.isreg() else None)

    def hide(self, folder: str, base: list[str], snapshot: int) -> None:
        """Make a layer that hides what a snapshot removes, with an overlay's whiteouts."""
        with open_checked(snapshot) as archive, self._making(folder) as tree, self._merged(base) as root:
            below, known = Tree(root, self._users), {"": ""}
            for parent, name in dict.fromkeys(split(each.name) for each in archive if is_removal(each)):
                with (
                    suppress(NotADirectoryError),  # a folder above it is hidden already
                    tree.folder(_repeat(below, tree, parent, known), create=True) as (here, real),
                ):
                    tree.remove(f"{real}/{name}")
                    os.mknod(name, stat.S_IFCHR, dir_fd=here)

    def inspect(self, base: list[str], paths: list[str]) -> list[str]:
        """Return the start of each of an image's files, or "" for one that is missing."""
        with self._merged(base) as root:
            return [Tree(root, self._users).read(path, 30_000) for path in paths]

    def has_folder(self, base: list[str], path: str) -> bool:
        """Return whether an image has a folder at this path."""
        with self._merged(base) as root:
            return Tree(root, self._users).has_folder(path)

    def has_program(self, base: list[str], name: str, search_path: str) -> bool:
        """Return whether an image has a file of this name in a folder of `search_path`."""
        with self._merged(base) as root:
            for path in search_path.split(":"):
                with suppress(OSError), Tree(root, self._users).folder(path) as (folder, _):
                    if mode_of(folder, name):
                        return True
        return False

    def copies(self, base: list[str], above: list[str], workdir: str) -> Copies:
        """Choose the folders to copy, for an image with these folders over its base."""
        with self._merged(base) as root:
            with suppress(OSError), Tree(root, self._users).folder(workdir) as found:
                workdir = found[1] or "/"
            wanted = [*DATA_FOLDERS, *([workdir] if workdir != "/" else [])]
            entries: dict[str, tuple[bool, int]] = {}
            for folder in (f"/proc/self/fd/{root}", *above):
                for path, status in _listing(folder, "", wanted):
                    if entries.get(path, (False,))[0] and not stat.S_ISDIR(status.st_mode):
                        entries = {inner: each for inner, each in entries.items() if not within(inner, path)}
                    entries[path] = stat.S_ISDIR(status.st_mode), status.st_size
        return choose_copies(((path, *entry) for path, entry in entries.items()), workdir)

    def measure(self, paths: list[str]) -> dict[str, int]:
        """Return the bytes that folders of the cache take, whoever owns their files."""
        return disk_usage(paths, start_child)

    def remove(self, path: str) -> None:
        """Remove a folder of the cache, whoever owns its files."""
        with opened(str(Path(path).parent), FOLDER) as parent:
            Tree(parent, self._users).remove(Path(path).name)

    def _merged(self, base: list[str]) -> AbstractContextManager[int]:
        return merged(self._new_path(), base)

    @contextmanager
    def _making(self, folder: str) -> Iterator[Tree]:
        """Yield a tree that becomes `folder` if the block succeeds."""
        with self._draft(folder) as draft:
            with opened(draft, FOLDER) as root:
                yield Tree(root, self._users)
            os.rename(draft, folder)

    @contextmanager
    def _making_part(self, part: str, base: list[str]) -> Iterator[Tree]:
        """Yield a tree that shows `base`, and whose changes become `part` if the block succeeds."""
        with self._draft(part) as draft:
            with extending(self._new_path(), base, draft) as root:
                yield Tree(root, self._users)
            self.remove(f"{draft}/{WORK}")
            os.rename(draft, part)

    @contextmanager
    def _draft(self, folder: str) -> Iterator[str]:
        """Yield an empty folder beside this one, and remove it afterwards.

        The caller holds a lock, so one that is there already can only be what a killed process left.
        """
        self.remove(draft := f"{folder}.partial")
        os.mkdir(draft, 0o755)
        try:
            yield draft
        finally:
            self.remove(draft)


def _listing(root: str, path: str, wanted: list[str]) -> Iterator[tuple[str, os.stat_result]]:
    """List what lies in or on the way to `wanted`, and in the top folders that are not standard."""
    for entry in os.scandir(root + path):
        inner = f"{path}/{entry.name}"
        is_near = any(within(inner, each) or within(each, inner) for each in wanted)
        if is_near or not within(inner, *STANDARD_TOPS, *SYSTEM_FOLDERS):
            yield inner, entry.stat(follow_symlinks=False)
            if entry.is_dir(follow_symlinks=False):
                yield from _listing(root, inner, wanted)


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
