"""Reading a layer's changes into a snapshot. It follows no link, and opens only plain files and folders."""

import os
import stat
import tarfile

from gymwright.sandbox.bubblewrap.keeper.layers import Layer
from gymwright.sandbox.bubblewrap.keeper.tree import FOLDER, opened
from gymwright.sandbox.snapshot import Selection, Writer
from gymwright.sandbox.spec import within

_KINDS = {stat.S_IFREG: tarfile.REGTYPE, stat.S_IFDIR: tarfile.DIRTYPE, stat.S_IFLNK: tarfile.SYMTYPE}


class Capture:
    """Nothing may be running in the layer."""

    def __init__(self, layer: Layer, selection: Selection, writer: Writer) -> None:
        self._layer, self._selection, self._writer = layer, selection, writer
        self._first_paths: dict[tuple[int, int], str] = {}

    def run(self) -> None:
        if self._selection.whole:
            self._remove("/")
        self._folder(self._layer.root if self._selection.whole else self._layer.written, "", False)

    def _folder(self, folder: int, path: str, is_new: bool) -> None:
        """`is_new`: all of it is taken, since the image's own content is no longer beneath it."""
        if not self._selection.whole:
            for name in self._layer.removed(folder, path):
                self._remove(f"{path}/{name}")
        for name in sorted(os.listdir(folder)):
            child = f"{path}/{name}"
            if within(child, *self._selection.paths) or self._below(child):
                self._entry(folder, name, child, is_new or self._selection.whole)

    def _entry(self, folder: int, name: str, path: str, is_new: bool) -> None:
        status = os.lstat(name, dir_fd=folder)
        entry = tarfile.TarInfo()
        entry.type = _KINDS.get(stat.S_IFMT(status.st_mode), tarfile.FIFOTYPE)
        entry.mode, entry.size, entry.mtime = stat.S_IMODE(status.st_mode), status.st_size, status.st_mtime
        entry.uid, entry.gid = status.st_uid, status.st_gid
        unchanged = not is_new and self._layer.is_unchanged(status)
        if entry.isdir():
            with opened(name, FOLDER, folder) as inner:
                if not self._selection.whole and self._layer.is_replaced(inner):
                    self._remove(path)
                if self._below(path) or self._writer.add(path, entry):
                    self._folder(inner, path, is_new or self._layer.was_moved(status, path))
        elif unchanged:
            return
        elif self._below(path):
            self._remove(path)
        elif entry.isreg():
            self._file(folder, name, path, entry, status)
        else:
            entry.linkname = os.readlink(name, dir_fd=folder) if entry.issym() else ""
            self._writer.add(path, entry)

    def _file(
        self, folder: int, name: str, path: str, entry: tarfile.TarInfo, status: os.stat_result
    ) -> None:
        inode = (status.st_dev, status.st_ino)
        if first := self._first_paths.get(inode):
            entry.type, entry.linkname = tarfile.LNKTYPE, first
            self._writer.add(path, entry)
            return
        with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb") as content:
            if self._writer.add(path, entry, content) and status.st_nlink > 1:
                self._first_paths[inode] = path

    def _remove(self, path: str) -> None:
        for gone in self._below(path) or [path]:
            self._writer.remove(gone)

    def _below(self, path: str) -> list[str]:
        """The selected paths that this one is on the way to."""
        return [selected for selected in self._selection.paths if selected != path and within(selected, path)]
