"""Reads a git repository's commits. There is no checkout, so none of its hooks or filters runs."""

import io
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import NamedTuple

from gymwright.core.errors import GymwrightError, one_line
from gymwright.sandbox.cache import kept
from gymwright.sandbox.images import locked
from gymwright.utils.cache import cache_folder

_LINK, _EXECUTABLE = "120000", "100755"
_CHANGED_LINES = re.compile(r"^(\d+)\t(\d+)\t(.+)$", re.MULTILINE)


class Blob(NamedTuple):
    """A file in a commit: its mode and its object's id."""

    mode: str
    id: str

    @property
    def is_link(self) -> bool:
        """Whether it is a symbolic link, whose content is its target."""
        return self.mode == _LINK


class GitRepository:
    """A repository on this machine. A git command that fails raises `GymwrightError`."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def commit(self, name: str) -> str | None:
        """Return the id of the commit that a name stands for, or None if there is none."""
        try:
            found = self._git("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
        except GymwrightError:
            return None
        return found.decode().strip()

    def message(self, commit: str) -> str:
        """Return a commit's whole message."""
        shown = self._git("show", "--no-patch", "--no-show-signature", "--format=%B", commit)
        return shown.decode(errors="replace")

    def date(self, commit: str) -> date:
        """Return the day on which a commit was made."""
        return date.fromisoformat(
            self._git("log", "-1", "--no-show-signature", "--format=%cs", commit).decode()[:10]
        )

    def version(self, commit: str) -> str:
        """Return a commit's version, from the last tag before it, as setuptools-scm would guess it."""
        try:
            described = self._git("describe", "--tags", "--long", "--match=*[0-9].[0-9]*", commit).decode()
        except GymwrightError:
            return "0.1.dev0"
        tag, distance, _ = described.rsplit("-", 2)
        *first, last = max(re.findall(r"\d+(?:\.\d+)+", tag), key=len).split(".")
        return ".".join([*first, last if distance == "0" else f"{int(last) + 1}.dev{distance}"])

    def history(self, commit: str, most: int) -> dict[str, dict[str, int]]:
        """Return the latest commits up to one, without merges. Each has its changed lines, by file."""
        flags = [
            "--no-merges",
            "--no-renames",
            "--no-show-signature",
            "--numstat",
            "--format=%x00%H",
            f"-{most}",
        ]
        entries = os.fsdecode(self._git("log", *flags, commit)).split("\0")[1:]
        return {
            entry.split()[0]: {
                path: int(added) + int(removed) for added, removed, path in _CHANGED_LINES.findall(entry)
            }
            for entry in entries
        }

    def files(self, commit: str) -> dict[str, Blob]:
        """Return a commit's files by path. Submodules and unsafe paths are left out."""
        found = {}
        listing = os.fsdecode(self._git("ls-tree", "-r", "-z", "--full-tree", commit))
        for line in filter(None, listing.split("\0")):
            details, _, name = line.partition("\t")
            mode, kind, blob = details.split()
            if kind == "blob" and not {"", ".", "..", ".git"} & set(name.split("/")):
                found[name] = Blob(mode, blob)
        return found

    def read(self, files: Mapping[str, Blob]) -> dict[str, bytes]:
        """Return the content of each file."""
        wanted = "".join(f"{blob.id}\n" for blob in files.values())
        output, contents = io.BytesIO(self._git("cat-file", "--batch", stdin=wanted)), {}
        for name in files:
            if not (size := output.readline().split()[-1]).isdigit():
                raise GymwrightError(f"the repository lacks the content of {name}; make a full clone of it")
            contents[name] = output.read(int(size) + 1)[:-1]
        return contents

    def write(self, files: Mapping[str, Blob], folder: Path) -> None:
        """Write files into a folder, with their modes. Nothing is written outside it."""
        folder.mkdir(parents=True, exist_ok=True)
        contents, top = self.read(files), folder.resolve()
        for name in sorted(files, key=lambda name: files[name].is_link):  # so none goes through a link
            if not (path := folder / name).parent.resolve().is_relative_to(top):
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            if files[name].is_link:
                path.symlink_to(os.fsdecode(contents[name]))
            else:
                path.write_bytes(contents[name])
                path.chmod(0o755 if files[name].mode == _EXECUTABLE else 0o644)

    def _git(self, *words: str, stdin: str = "") -> bytes:
        try:
            done = subprocess.run(
                ["git", "-C", self._folder, *words],
                input=stdin.encode(),
                capture_output=True,
                env={"GIT_TERMINAL_PROMPT": "0", **os.environ},
            )
        except FileNotFoundError:
            raise GymwrightError("git is not installed; install it, or put it on the PATH") from None
        if done.returncode:
            raise GymwrightError(f"git {words[0]} failed: {one_line(done.stderr.decode(errors='replace'))}")
        return done.stdout


@contextmanager
def open_repository(place: str) -> Iterator[GitRepository]:
    """Open the repository in a folder, or clone a URL for as long as the block lasts."""
    if Path(place).is_dir():
        (repository := GitRepository(place))._git("rev-parse", "--git-dir")
        yield repository
        return
    if ":" not in place:
        raise GymwrightError(f"{place} is not a folder or a URL")
    with tempfile.TemporaryDirectory() as scratch:
        (repository := GitRepository(scratch))._git("clone", "--quiet", "--bare", "--", place, ".")
        yield repository


def cloned(url: str, name: str, commit: str) -> GitRepository:
    """Return the cache's clone of a URL, which is kept under `name`, and updated if it lacks a commit."""
    with locked(folder := kept(cache_folder("repositories", f"{name}.git"))):
        folder.mkdir(exist_ok=True)
        (repository := GitRepository(str(folder)))._git("init", "--quiet", "--bare")
        if not repository.commit(commit):
            repository._git("fetch", "--quiet", "--tags", "--force", "--", url, "+refs/heads/*:refs/heads/*")
        if not repository.commit(commit):  # no branch leads to it any more
            repository._git("fetch", "--quiet", "--", url, commit.rstrip("^"))
    return repository
