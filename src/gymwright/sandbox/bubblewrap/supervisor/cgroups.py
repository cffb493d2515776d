"""Gives each sandbox a cgroup, where the system has delegated a part of the cgroup v2 tree to this process.

The delegated cgroup gets two children: one for our own processes, and one for the sandboxes' cgroups.
"""

import itertools
import os
from contextlib import suppress
from pathlib import Path
from typing import Self

_OWN, _SANDBOXES = "gymwright", "sandboxes"
_CONTROLLERS = "+cpu +memory"
_PERIOD_MICROSECONDS = 100_000


class Cgroup:
    """One sandbox's cgroup. Remove it once its processes have ended."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._folder = folder

    def limit(self, memory_bytes: int, cpus: float | None) -> None:
        """Bound its memory, which includes the files that it writes, and its cores."""
        self._write("memory.max", memory_bytes)
        with suppress(FileNotFoundError):  # the kernel has no swap
            self._write("memory.swap.max", 0)
        if cpus:
            quota = max(round(cpus * _PERIOD_MICROSECONDS), 1000)  # the least that the kernel takes
            self._write("cpu.max", f"{quota} {_PERIOD_MICROSECONDS}")

    def add(self, pid: int) -> None:
        """Move a process in. Those that it starts afterwards follow it."""
        self._write("cgroup.procs", pid)

    def set_nice(self, nice: int) -> None:
        """Make all of its threads together weigh as much as one with this nice value."""
        self._write("cpu.weight.nice", nice)

    def ran_out_of_memory(self) -> bool:
        """Return whether its own limit has been exceeded, as opposed to the machine's."""
        events = dict(map(str.split, (self._folder / "memory.events").read_text().splitlines()))
        return events["oom"] != "0"

    def remove(self) -> None:
        """Remove it, or leave it for the next supervisor if a process is still ending."""
        with suppress(OSError):
            self._folder.rmdir()

    def _write(self, name: str, value: object) -> None:
        _write(self._folder / name, value)


class Cgroups:
    """Makes the cgroups of one supervisor's sandboxes."""

    def __init__(self, folder: Path) -> None:
        # The supervisor will mount over /sys, and a descriptor outlasts that.
        self._folder = Path(f"/proc/self/fd/{os.open(folder, os.O_RDONLY)}")
        self._numbers = itertools.count()
        for left in folder.glob("*-*/"):
            if not Path("/proc", left.name.partition("-")[0]).exists():  # its supervisor was killed
                with suppress(OSError):
                    left.rmdir()

    @classmethod
    def if_delegated(cls) -> Self | None:
        """Divide this process's cgroup, if systemd has marked it as delegated, with the controllers for that.

        A cgroup that is only writable, as all are for root, is left alone. So is a container's own.
        """
        with suppress(OSError):
            own = Path(Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip())
            place = own.parent if own.name == _OWN else own
            top = Path(f"/sys/fs/cgroup{place}")
            has_controllers = {"cpu", "memory"} <= set((top / "cgroup.controllers").read_text().split())
            if place.name and has_controllers and os.getxattr(top, "user.delegate") == b"1":
                return cls(_divide(top))
        return None

    def new(self) -> Cgroup:
        """Make an empty cgroup with no limits."""
        return Cgroup(self._folder / f"{os.getpid()}-{next(self._numbers)}")


def _divide(top: Path) -> Path:
    """Make the two children unless they exist, and return the one for sandboxes."""
    for name in (_OWN, _SANDBOXES):
        (top / name).mkdir(exist_ok=True)
    # A cgroup cannot both hold processes and limit its children. One may fork while the others are moved.
    for _ in range(10):
        for pid in (top / "cgroup.procs").read_text().split():
            with suppress(ProcessLookupError):
                _write(top / _OWN / "cgroup.procs", pid)
    for folder in (top, top / _SANDBOXES):
        _write(folder / "cgroup.subtree_control", _CONTROLLERS)
    return top / _SANDBOXES


def _write(file: Path, value: object) -> None:
    with file.open("r+b", buffering=0) as opened:  # "w" would try to make a missing one
        opened.write(str(value).encode())
