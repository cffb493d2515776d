"""What a sandbox is made of, and what it may use. Plain data, the same for every back end."""

import os
import posixpath
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from gymwright.core.errors import DeclarationError
from gymwright.sandbox.network import Network

HOST = "host"
HOST_STAND_IN = f"python:{sys.version_info.major}.{sys.version_info.minor}-slim"
"""The image that an engine uses for `host`. It cannot use the host's programs, which may not be Linux's."""
DEFAULT_WORKDIR = "/app"
MIB = 1024 * 1024

CAPABILITIES = "CHOWN DAC_OVERRIDE FOWNER FSETID KILL NET_BIND_SERVICE SETGID SETUID SYS_CHROOT".split()
"""The capabilities that root keeps: enough to install packages, run a server and change user."""

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_USER = re.compile(r"\w[\w.-]*(:\w[\w.-]*)?", re.ASCII)


@dataclass(frozen=True)
class Image:
    """The files that a sandbox starts with. They are read once, and then cached."""

    name: str = HOST
    """`host` for this system's programs and a Python, or a reference such as `debian:12`."""
    build: str | os.PathLike[str] | None = None
    """A folder with a Dockerfile, to build in place of `name`."""
    files: str | os.PathLike[str] | None = None
    """A folder to copy into the work directory."""
    workdir: str | None = None
    """The image's own by default, or else /app."""
    user: str | None = None
    """Who runs commands, and owns `files`. The image's own by default."""
    packages: Sequence[str] = ()
    """For `host`: installed Python distributions to copy in, with what they require."""
    build_timeout: float = 600
    dockerfile: str = "Dockerfile"
    """The file to build, relative to `build`."""
    build_args: Sequence[tuple[str, str]] = ()
    """Names and values for the Dockerfile's ARG lines."""
    target: str | None = None
    """The stage to build. The last by default."""
    python: str | None = None
    """For `host`: a version such as `3.9`, in place of this Python."""
    layers: Sequence[str] = ()
    """Files of snapshots to apply in order, after `files`. Each one's name must identify its content."""

    def __post_init__(self) -> None:
        packages = [self.packages] if isinstance(self.packages, str) else self.packages
        object.__setattr__(self, "packages", tuple(packages))
        object.__setattr__(self, "layers", tuple(self.layers))
        object.__setattr__(self, "build_args", tuple(dict(self.build_args).items()))
        for part in ("build", "files"):
            if (folder := getattr(self, part)) is not None:
                if not os.path.isdir(folder):  # noqa: PTH112
                    raise DeclarationError(f"an image's {part} must be a folder, and {folder} is not")
                object.__setattr__(self, part, os.path.realpath(folder))
        if not re.fullmatch(r"\w[^\s]*", self.name):
            raise DeclarationError(f"{self.name!r} is not the name of an image")
        if self.workdir is not None:
            object.__setattr__(self, "workdir", absolute(self.workdir))
        if self.user is not None:
            check_user(self.user)
        if self.packages and not self.is_host:
            raise DeclarationError("packages are for the host image; install them in your own image")
        if self.python and (self.packages or not self.is_host or not re.fullmatch(r"3\.\d\d?", self.python)):
            raise DeclarationError("python is a version such as 3.12, for the host image with no packages")

    @property
    def is_host(self) -> bool:
        """Whether this is the `host` image."""
        return self.name == HOST and self.build is None

    @property
    def stand_in(self) -> str:
        """The image that an engine uses for `host`. A project's own Python comes with git and a compiler."""
        return f"python:{self.python}" if self.python else HOST_STAND_IN


@dataclass(frozen=True)
class SandboxLimits:
    """What a sandbox may use. `gymwright doctor` says how each limit is enforced on this machine."""

    command_seconds: float = 120
    memory_mb: int = 4096
    processes: int = 512
    """Threads count too."""
    disk_mb: int = 4096
    """The limit on what is written. The image does not count."""
    output_bytes: int = 16_000
    """How much of each command's output is kept, from its start and its end."""
    cpus: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not (isinstance(value, int | float) and 0 < value < 2**40):
                raise DeclarationError(f"the limit {name} must be a positive number, not {value!r}")


@dataclass(frozen=True)
class SandboxSpec:
    """All that describes a sandbox: its image, limits, network rule and variables."""

    image: Image = field(default_factory=Image)
    limits: SandboxLimits = field(default_factory=SandboxLimits)
    network: Network = field(default_factory=Network)
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Added to the image's variables. None of the host's is passed on."""
    mounts: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Folders of this machine to show read-only, by their paths in the sandbox."""

    def __post_init__(self) -> None:
        for name, kind in (("image", Image), ("limits", SandboxLimits), ("network", Network)):
            if not isinstance(value := getattr(self, name), kind):
                raise DeclarationError(f"a sandbox's {name} must be {kind.__name__}(...), not {value!r}")
        check_variables(self.env)
        object.__setattr__(self, "mounts", {absolute(path): each for path, each in self.mounts.items()})
        for path, folder in self.mounts.items():
            if path == "/" or ":" in path + folder or not (os.path.isabs(folder) and os.path.isdir(folder)):  # noqa: PTH112, PTH117
                raise DeclarationError(
                    f"cannot mount {folder} at {path}: give a folder's absolute path, with no colon"
                )


def absolute(path: str) -> str:
    """Return a sandbox's path in normal form. Raises `DeclarationError` if it is relative or has a `..`."""
    if not path.startswith("/") or ".." in path.split("/") or not path.isprintable():
        raise DeclarationError(f"{path!r} must be an absolute path without '..'")
    return posixpath.normpath("/" + path.lstrip("/"))


def within(path: str, *folders: str) -> bool:
    """Return whether a path is one of the folders or lies beneath one, by its text alone."""
    return path in folders or path.startswith(_prefixes(folders))


@lru_cache(maxsize=256)
def _prefixes(folders: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(folder.rstrip("/") + "/" for folder in folders)


def is_variable(name: str) -> bool:
    """Return whether a shell accepts the name for a variable."""
    return bool(_VARIABLE.fullmatch(name))


def check_variables(variables: Mapping[str, str]) -> None:
    """Raise `DeclarationError` unless every name is valid and every value is text with no NUL."""
    for name, value in variables.items():
        if not is_variable(name) or not isinstance(value, str) or "\0" in value:
            raise DeclarationError(f"{name!r} is not a variable's name, or its value is not text")


def check_user(user: str) -> None:
    """Raise `DeclarationError` unless this is a user's name or number, perhaps with a group after a colon."""
    if not _USER.fullmatch(user):
        raise DeclarationError(f"{user!r} is not a user's name or number")


def is_root(user: str) -> bool:
    """Return whether a user, written as in a Dockerfile, is root."""
    return user in ("root", "0", "0:0", "root:root")
