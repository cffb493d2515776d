"""The folder in which the supervisor prepares what its sandboxes mount."""

import itertools
import os
import threading
from contextlib import suppress
from pathlib import Path

from gymwright.sandbox.bubblewrap.supervisor import linux

# Only the supervisor sees the mount, so any folder would do. This one hides none of the user's files.
_FOLDER = "/sys"
_CGROUP, _CGROUP_FOR_JVM, _CONTROLLER_LIST = "/sys/fs/cgroup", "/sys/fs/cgroup-limits", "/proc/cgroups"
_CONTROLLERS = ("cpuset", "cpu", "cpuacct", "blkio", "memory", "pids")


class MountArea:
    """A file system that only the supervisor sees, where bubblewrap finds what it is to mount."""

    def __init__(self, users: int) -> None:
        self.users = users
        self._numbers = itertools.count()
        self._shown: dict[tuple[str, int], str] = {}
        self._lock = threading.Lock()
        linux.make_mounts_private()
        linux.mount("tmpfs", _FOLDER, "mode=700")
        self.empty = self.new_path()
        os.mkdir(self.empty)
        self._limits: dict[int, list[str]] = {}
        self._cgroup: str | None = None
        # From inside the namespace that the mount needs, no process could be moved to a sandbox's cgroup.
        (mounting := threading.Thread(target=self._mount_cgroup)).start()
        mounting.join()

    def _mount_cgroup(self) -> None:
        with suppress(OSError):
            os.mkdir(cgroup := self.new_path())
            linux.unshare(linux.NEW_CGROUPS)
            linux.mount("cgroup2", cgroup, "")
            self._cgroup = cgroup

    def memory_limit(self, size: int) -> list[str]:
        """Return bubblewrap's flags to show a memory limit where a container has it. They enforce nothing.

        A JVM sizes its heap from that. It wants a real cgroup at the usual place, which may have no file for
        a memory limit to cover. But it reads the limit from the first cgroup in the table of mounts, so a
        second one comes before it, and is covered whole.
        """
        if not self._cgroup:
            return []
        with self._lock:
            if size not in self._limits:
                self._limits[size] = self._write_limit(self._cgroup, size)
        return self._limits[size]

    def _write_limit(self, cgroup: str, size: int) -> list[str]:
        (folder := Path(self.new_path())).mkdir()
        mounts = [(cgroup, _CGROUP_FOR_JVM), (str(folder), _CGROUP_FOR_JVM), (cgroup, _CGROUP)]
        shown = {"memory.max": size, "memory.current": 0, "cgroup.controllers": "cpuset cpu io memory pids"}
        for name, value in (shown | {"memory.swap.max": 0, "cpu.max": "max 100000"}).items():
            (folder / name).write_text(f"{value}\n")
        mounts += [(f"{folder}/{name}", f"{_CGROUP}/{name}") for name in shown if Path(cgroup, name).exists()]
        if os.path.exists(_CONTROLLER_LIST):  # the machine's own may speak of version 1
            rows = "".join(f"{name}\t0\t1\t1\n" for name in _CONTROLLERS)
            Path(table := self.new_path()).write_text(
                f"#subsys_name\thierarchy\tnum_cgroups\tenabled\n{rows}"
            )
            mounts.append((table, _CONTROLLER_LIST))
        return [word for mount in mounts for word in ("--ro-bind", *mount)]

    def new_path(self) -> str:
        """Return a path in the area that has not been used."""
        return f"{_FOLDER}/{next(self._numbers)}"

    def show(self, path: str) -> str:
        """Mount a file or folder of the host in the area, once, and return its path there.

        Bubblewrap can then reach it even if the folders above it are closed to the sandbox's root.
        """
        key = (path, os.stat(path).st_ino)
        with self._lock:
            if key not in self._shown:
                target = self.new_path()
                if os.path.isdir(path):
                    os.mkdir(target)
                else:
                    os.mknod(target)
                linux.bind(path, target)
                self._shown[key] = target
            return self._shown[key]
