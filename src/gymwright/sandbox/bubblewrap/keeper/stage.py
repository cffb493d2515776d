"""The keeper's private corner of the file system, where bubblewrap finds what it mounts."""

import itertools
import os
import threading

from gymwright.sandbox.bubblewrap.keeper import linux

# Any folder that exists would do, as only the keeper sees the mount. This one hides no file of the user's.
_FOLDER = "/sys"


class Stage:
    def __init__(self, users: int) -> None:
        self.users = users
        self._numbers = itertools.count()
        self._shown: dict[tuple[str, int], str] = {}
        self._showing = threading.Lock()
        linux.make_mounts_private()
        linux.mount("tmpfs", _FOLDER, "mode=700")
        self.empty = self.new_place()
        os.mkdir(self.empty)

    def new_place(self) -> str:
        return f"{_FOLDER}/{next(self._numbers)}"

    def show(self, path: str) -> str:
        """A host's file or folder, where bubblewrap can reach it even if those above it are closed."""
        key = (path, os.stat(path).st_ino)
        with self._showing:
            if key not in self._shown:
                place = self.new_place()
                if os.path.isdir(path):
                    os.mkdir(place)
                else:
                    os.mknod(place)
                linux.bind(path, place)
                self._shown[key] = place
            return self._shown[key]
