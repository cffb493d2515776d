"""Moves files between a layer and a snapshot.

The supervisor's threads take turns at one interpreter, so a transfer of many files would slow every other
sandbox. Such a transfer runs in a child process instead, which is this module.
"""

import io
import math
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from gymwright.sandbox.bubblewrap.supervisor.layers import Layer, LayerCapture, TooManyEntries
from gymwright.sandbox.bubblewrap.supervisor.processes import start_child, wait_for_starting_children
from gymwright.sandbox.bubblewrap.supervisor.tree import Tree
from gymwright.sandbox.errors import BadSnapshot, SandboxError
from gymwright.sandbox.snapshot import ENTRY_BYTES, Selection, SnapshotFile, SnapshotWriter, open_checked

T = TypeVar("T")

MANY_ENTRIES = 5000
"""Fewer take less time than a child does to start."""


def capture(layer: Layer, selection: Selection, max_bytes: int, out: int) -> list[str]:
    """Write a layer's selected changes to a snapshot's file, and return the snapshot's notes."""
    work = partial(_capture, layer, selection, max_bytes, out)
    try:
        return work(MANY_ENTRIES)
    except TooManyEntries:
        os.ftruncate(out, os.lseek(out, 0, os.SEEK_SET))
    return _in_child(partial(work, math.inf), [layer.root, layer.written, out])


def apply(layer: Layer, users: int, snapshot: int) -> None:
    """Apply a snapshot to a layer. Raises `BadSnapshot` if it does not go in."""
    work = partial(_apply, layer.root, users, snapshot)
    is_large = os.fstat(snapshot).st_size > MANY_ENTRIES * ENTRY_BYTES
    _in_child(work, [layer.root, snapshot]) if is_large else work()
    wait_for_starting_children()


def _capture(layer: Layer, selection: Selection, max_bytes: int, out: int, max_entries: float) -> list[str]:
    with io.BufferedWriter(SnapshotFile(out, "w", closefd=False), 2**16) as file:
        writer = SnapshotWriter(file, selection, max_bytes)
        LayerCapture(layer, selection, writer, max_entries).run()
        writer.close()
    return writer.notes


def _apply(root: int, users: int, snapshot: int) -> None:
    try:
        with open_checked(snapshot) as archive:
            Tree(root, users).apply(archive)
    except (OSError, RecursionError) as error:
        raise BadSnapshot(f"the files could not be put into the sandbox: {error}") from error


def _in_child(work: Callable[[], T], descriptors: Sequence[int]) -> T:
    """Return or raise what `work` does in a child that inherits these descriptors."""
    command = [sys.executable, "-P", "-m", __name__]
    with start_child(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=descriptors) as child:
        reply = child.communicate(pickle.dumps(work))[0]
    if child.returncode:
        raise SandboxError(f"the process that moved a sandbox's files ended with status {child.returncode}")
    result: T | Exception = pickle.loads(reply)
    if isinstance(result, Exception):
        raise result
    return result


if __name__ == "__main__":
    try:
        answer = pickle.load(sys.stdin.buffer)()
    except Exception as failure:
        answer = failure
    pickle.dump(answer, sys.stdout.buffer)
