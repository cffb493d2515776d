"""Reading commits out of a git repository. Nothing is checked out, so none of its hooks or filters runs."""

import io
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from gymwright.core.errors import GymwrightError


class Blob(NamedTuple):
    mode: str
    id: str


class Repository:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def commit(self, name: str) -> str | None:
        try:
            return (
                self._git("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}").decode().strip()
            )
        except GymwrightError:
            return None

    def message(self, commit: str) -> str:
        return self._git("show", "--no-patch", "--no-show-signature", "--format=%B", commit).decode(
            errors="replace"
        )

    def files(self, commit: str) -> dict[str, Blob]:
        """Submodules are left out."""
        found = {}
        for line in filter(
            None, os.fsdecode(self._git("ls-tree", "-r", "-z", "--full-tree", commit)).split("\0")
        ):
            details, _, name = line.partition("\t")
            mode, kind, blob = details.split()
            if kind == "blob" and not {"", ".", "..", ".git"} & set(name.split("/")):
                found[name] = Blob(mode, blob)
        return found

    def write(self, files: Mapping[str, Blob], folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        names = sorted(
            files, key=lambda name: files[name].mode == "120000"
        )  # nothing is written through a link
        contents = io.BytesIO(
            self._git("cat-file", "--batch", stdin="".join(f"{files[n].id}\n" for n in names))
        )
        for name in names:
            content = contents.read(int(contents.readline().split()[2]) + 1)[:-1]
            if not (path := folder / name).parent.resolve().is_relative_to(folder.resolve()):
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            if files[name].mode == "120000":
                path.symlink_to(os.fsdecode(content))
            else:
                path.write_bytes(content)
                path.chmod(0o755 if files[name].mode == "100755" else 0o644)

    def _git(self, *words: str, stdin: str = "") -> bytes:
        try:
            done = subprocess.run(
                ["git", "-C", self._folder, *words], input=stdin.encode(), capture_output=True
            )
        except FileNotFoundError:
            raise GymwrightError("git is not installed; install it, or put it on the PATH") from None
        if done.returncode:
            raise GymwrightError(
                f"git {words[0]} failed: {' '.join(done.stderr.decode(errors='replace').split())}"
            )
        return done.stdout


@contextmanager
def open_repository(place: str) -> Iterator[Repository]:
    """A folder, or a URL to clone."""
    if Path(place).is_dir():
        (repository := Repository(place))._git("rev-parse", "--git-dir")
        yield repository
        return
    if ":" not in place:
        raise GymwrightError(f"{place} is not a folder or a URL")
    with tempfile.TemporaryDirectory() as scratch:
        (repository := Repository(scratch))._git("clone", "--quiet", "--bare", "--", place, ".")
        yield repository
