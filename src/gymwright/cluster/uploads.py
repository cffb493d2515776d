"""Packs a Gym, its files and its images for the nodes, and unpacks them into each node's cache.

Ray's `runtime_env` cannot do this. It uploads a local folder only in `ray.init`, which the user's program may
have called already, and it replaces each symbolic link by the content of its target.
"""

import hashlib
import os
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from gymwright.authoring.importing import import_file, root_of
from gymwright.core.errors import GymwrightError
from gymwright.core.gym import Gym
from gymwright.sandbox import Image
from gymwright.sandbox.bubblewrap.connection import Supervisor
from gymwright.sandbox.bubblewrap.images import ImageCache, ImageLabel
from gymwright.sandbox.cache import kept
from gymwright.sandbox.images import locked
from gymwright.utils.cache import cache_folder

CHUNK_BYTES = 16 * 2**20
MAX_CODE_BYTES = 256 * 2**20

_OURS = Path(__file__).resolve().parents[1]


class DriverPath(NamedTuple):
    """A file or folder on the driver. With `name`, it stands for that class, in `file` beneath the path."""

    path: str
    file: str = ""
    name: str = ""

    def resolve(self, paths: Mapping[str, str]) -> Any:
        """Return the path or the class on this node.

        `paths` maps the driver's paths to the uploaded copies.
        """
        path = Path(paths.get(self.path, self.path))
        return reduce(getattr, self.name.split("."), import_file(path / self.file)) if self.name else path


@dataclass(frozen=True)
class PickledGym:
    """What a node needs to make a Gym again: its pickled arguments, and the files that they refer to."""

    data: bytes
    files: tuple[DriverPath, ...]
    has_script_class: bool
    """Whether a class is from the driver's script. A node gets it without its file, so digests differ."""

    @classmethod
    def of(cls, gym: Gym) -> Self:
        """Pickle a Gym by its `__reduce__`. Paths and users' own classes among the arguments travel as files.

        Raises `GymwrightError` if it cannot be pickled.
        """
        from ray import cloudpickle

        reduced: Any = (_itself, [gym]) if type(gym).__reduce__ is object.__reduce__ else gym.__reduce__()
        make, arguments = reduced[:2]
        parts = list(map(_as_local, arguments))
        try:
            pickled = cloudpickle.dumps((make, parts))
        except Exception as error:
            raise GymwrightError(f"{type(gym).__name__} cannot be sent to Ray: {error}") from error
        files = tuple(part for part in parts if isinstance(part, DriverPath))
        return cls(
            pickled, files, any(isinstance(part, type) and part.__module__ == "__main__" for part in parts)
        )

    def make(self, paths: Mapping[str, str]) -> Gym:
        """Make the Gym on this node. `paths` maps the driver's paths to the uploaded copies."""
        from ray import cloudpickle

        make, parts = cloudpickle.loads(self.data)
        gym: Gym = make(*(part.resolve(paths) if isinstance(part, DriverPath) else part for part in parts))
        return gym


def _itself(gym: Gym) -> Gym:
    return gym


def _as_local(part: object) -> object:
    """Return a `DriverPath` for a path or a class from the user's files. Other values are unchanged."""
    if isinstance(part, Path):
        return DriverPath(str(part))
    if not isinstance(part, type) or part.__module__ == "__main__" or "<locals>" in part.__qualname__:
        return part  # cloudpickle sends such classes whole
    file = Path(getattr(sys.modules[part.__module__], "__file__", None) or _OURS).resolve()
    if file.is_relative_to(_OURS) or {"site-packages", "dist-packages"} & set(file.parts):
        return part
    return DriverPath(str(root := root_of(file)), str(file.relative_to(root)), part.__qualname__)


class UploadArchive(NamedTuple):
    """A tar file to upload, and the digest under which nodes keep it."""

    file: IO[bytes]
    digest: str

    def chunk(self, offset: int) -> bytes:
        """Return the chunk that starts at an offset, which is empty at the end of the file."""
        return os.pread(self.file.fileno(), CHUNK_BYTES, offset)


def pack(path: Path, *, is_code: bool) -> UploadArchive:
    """Return an archive of a file or folder. Blocks.

    A folder of code may be a whole project, so its hidden and ignored files, such as `.env`, are left out.
    Raises `GymwrightError` if the code is larger than `MAX_CODE_BYTES`.
    """
    is_left_out = _not_code(path) if is_code else _not_data
    size = 0

    def plain(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        nonlocal size
        name = entry.name.partition("/")[2]
        if name and is_left_out(f"{name}/" if entry.isdir() else name):
            return None
        if is_code and (size := size + entry.size) > MAX_CODE_BYTES:
            raise GymwrightError(
                f"{path} holds over {MAX_CODE_BYTES >> 20} MiB to send to each node, by {name}; name what is "
                "not needed in its .gitignore, or move the environment to a folder of its own"
            )
        entry.mtime, entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, 0, "", ""  # for a steady digest
        return entry

    file = tempfile.TemporaryFile()  # noqa: SIM115
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.add(path.resolve(), path.name, filter=plain)
    file.seek(0)
    return UploadArchive(file, hashlib.file_digest(file, "sha256").hexdigest())


def _not_data(name: str) -> bool:
    return name.removesuffix("/") in (".git", ".gymwright")


def _not_code(root: Path) -> Callable[[str], bool]:
    """Return a test for the paths to leave out of a project: hidden, ignored or in a virtual environment."""
    from pathspec import GitIgnoreSpec

    own = (root / ".gitignore").read_text(errors="replace") if (root / ".gitignore").is_file() else ""
    ignored = GitIgnoreSpec.from_lines([".*", "__pycache__/", "checkpoints/", *own.splitlines()])
    return lambda name: ignored.match_file(name) or (root / name / "pyvenv.cfg").exists()


def label_of(image: Image) -> ImageLabel:
    """Return an image's label. Blocks while the image is built or pulled."""
    return ImageCache(Supervisor.get()).label(image)


def pack_image(label: ImageLabel) -> UploadArchive:
    """Return an archive of an unpacked image. Blocks."""
    ImageCache(Supervisor.get()).export(label, file := tempfile.TemporaryFile())  # noqa: SIM115
    return UploadArchive(file, label.digest)


class UploadReceiver:
    """A node's end of the uploads. Every method blocks."""

    def __init__(self) -> None:
        self._arriving: dict[str, IO[bytes]] = {}

    def add_chunk(self, digest: str, offset: int, chunk: bytes) -> None:
        """Append a chunk to the archive that is arriving. The offset 0 starts it afresh."""
        if not offset:
            self._arriving[digest] = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
        self._arriving[digest].write(chunk)

    def find_files(self, digest: str) -> str | None:
        """Return the path of the files with this digest, or None if the node does not have them."""
        folder = kept(cache_folder("sent", digest))
        return str(next(folder.iterdir())) if folder.exists() else None

    def keep_files(self, digest: str) -> str | None:
        """Unpack an archive of files that has arrived into the cache, and return their path."""
        with self._arrived(digest) as file, locked(folder := kept(cache_folder("sent", digest))):
            if not folder.exists():
                shutil.rmtree(partial := folder.with_suffix(".partial"), ignore_errors=True)
                with tarfile.open(fileobj=file) as archive:
                    # From the driver, which may run any code here anyway. Modes and links are part of a task.
                    archive.extraction_filter = lambda entry, _: entry
                    archive.extractall(partial)
                partial.rename(folder)
        return self.find_files(digest)

    def find_image(self, label: ImageLabel) -> bool:
        """Return whether the node has this image."""
        return ImageCache(Supervisor.get()).adopt(label, None)

    def keep_image(self, digest: str, label: ImageLabel) -> bool:
        """Unpack an image that has arrived, and return whether the node now has it."""
        with self._arrived(digest) as file:
            return ImageCache(Supervisor.get()).adopt(label, file)

    def _arrived(self, digest: str) -> IO[bytes]:
        (file := self._arriving.pop(digest)).seek(0)
        return file
