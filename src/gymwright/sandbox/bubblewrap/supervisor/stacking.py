"""Reads and extends a stack of folders through an overlay, so the kernel says what they mean together."""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from gymwright.sandbox.bubblewrap.stacks import FILES, HIDDEN
from gymwright.sandbox.bubblewrap.supervisor import linux
from gymwright.sandbox.bubblewrap.supervisor.tree import FOLDER, opened

WORK = "work"


@contextmanager
def merged(mount_point: str, folders: Sequence[str]) -> Iterator[int]:
    """Yield a descriptor of the read-only tree that folders, listed from the bottom up, make together."""
    with _overlay(mount_point, folders) if len(folders) > 1 else opened(folders[0], FOLDER) as root:
        yield root


@contextmanager
def extending(mount_point: str, folders: Sequence[str], part: str) -> Iterator[int]:
    """Yield a descriptor of the tree that folders make together. Its changes go into `part`, an empty folder.

    Raises `OSError` if the file system cannot hold an overlay's changes, as NFS and overlays cannot.
    """
    os.mkdir(files := f"{part}/{FILES}")
    if not folders:
        with opened(files, FOLDER) as root:
            yield root
        return
    os.mkdir(work := f"{part}/{WORK}")
    # Without `volatile`, the unmount would wait for all that anyone has written to the disk.
    writing = f",upperdir={_escaped(files)},workdir={_escaped(work)},volatile"
    with _overlay(mount_point, folders, writing) as root:
        yield root
    # Some readers of a sandbox's folders go without the kernel, and they know only whiteouts.
    for path in _replaced_folders(files, ""):
        (mark := Path(f"{part}/{HIDDEN}{path}")).parent.mkdir(parents=True, exist_ok=True)
        os.mknod(mark, stat.S_IFCHR)


@contextmanager
def _overlay(mount_point: str, folders: Sequence[str], options: str = "") -> Iterator[int]:
    """Yield a descriptor of an overlay that is out of sight, as a sandbox's start copies every mount."""
    lower = ":".join(map(_escaped, reversed(folders)))
    os.mkdir(mount_point)
    try:
        linux.mount("overlay", mount_point, f"lowerdir={lower},userxattr{options}")
        try:
            root = os.open(mount_point, FOLDER)
        finally:
            linux.detach(mount_point)
    finally:
        os.rmdir(mount_point)
    try:
        yield root
    finally:
        os.close(root)


def _escaped(folder: str) -> str:
    return re.sub(r"[\\:,]", r"\\\g<0>", folder)


def _replaced_folders(top: str, path: str) -> Iterator[str]:
    """Yield the outermost folders of an overlay's changes that hide what lies beneath them."""
    for entry in os.scandir(top + path):
        if entry.is_dir(follow_symlinks=False):
            is_opaque = False
            with suppress(OSError):
                is_opaque = os.getxattr(entry.path, "user.overlay.opaque") == b"y"
            inner = f"{path}/{entry.name}"
            yield from [inner] if is_opaque else _replaced_folders(top, inner)
