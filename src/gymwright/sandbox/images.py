"""Builds and pulls images with whichever of Docker, Podman, buildah and skopeo is here, and reads them."""

import fcntl
import hashlib
import json
import logging
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Self

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from gymwright.core.errors import one_line
from gymwright.sandbox.errors import ImageError
from gymwright.sandbox.packing import digest_of, fingerprint, folder_digest
from gymwright.sandbox.protocol import Diagnostic, PreparedImage
from gymwright.sandbox.spec import DEFAULT_WORKDIR, Image, absolute, is_variable
from gymwright.utils.cache import cache_folder

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
AGENT_FOLDERS = ("/logs/agent", "/logs/artifacts")
"""Every sandbox has these, open to every user."""


@dataclass(frozen=True)
class ImageConfig:
    """The parts of an OCI image's configuration that a sandbox uses."""

    env: Mapping[str, str]
    workdir: str = ""
    user: str = ""
    entrypoint: Sequence[str] = ()
    volumes: Sequence[str] = ()
    command: Sequence[str] = ()
    ports: Sequence[int] = ()

    @classmethod
    def read(cls, config: Mapping[str, Any] | None) -> Self:
        """Read the `config` object of an OCI image."""
        config = config or {}
        pairs = (entry.partition("=") for entry in config.get("Env") or ())
        env = {"PATH": DEFAULT_PATH} | {name: value for name, _, value in pairs if is_variable(name)}
        volumes = [absolute(f"/{path}") for path in config.get("Volumes") or ()]
        exposed = (port.removesuffix("/tcp") for port in config.get("ExposedPorts") or ())
        return cls(
            env,
            workdir=config.get("WorkingDir") or "",
            user=config.get("User") or "",
            entrypoint=tuple(config.get("Entrypoint") or ()),
            volumes=volumes,
            command=tuple(config.get("Cmd") or ()),
            ports=tuple(sorted({int(port) for port in exposed if port.isdecimal()})),
        )

    @staticmethod
    def in_archive(path: Path) -> tuple[str, bytes]:
        """Return the digest and the configuration file of the image in an archive from `docker save`."""
        with tarfile.open(path) as archive:

            def read(name: str) -> bytes:
                return content.read() if (content := archive.extractfile(name)) else b""

            config = read(json.loads(read("manifest.json"))[0]["Config"])
        return f"sha256:{hashlib.sha256(config).hexdigest()}", config

    def workdir_for(self, image: Image) -> str:
        """Return the work directory. It is `/` only on request, because a grader is handed its content."""
        return image.workdir or (absolute(self.workdir) if self.workdir.strip("/") else DEFAULT_WORKDIR)

    def user_for(self, image: Image) -> str:
        """Return the user who runs commands: the one asked for, or else the image's own, or else root."""
        return image.user or self.user or "root"

    def prepared(self, image: Image, digest: str | None, handle: object, shell: str) -> PreparedImage:
        """Describe an image with this configuration, which its back end finds by `handle`."""
        return PreparedImage(
            digest,
            workdir=self.workdir_for(image),
            user=self.user_for(image),
            own_user=self.user or "root",
            env=self.env,
            entrypoint=self.entrypoint,
            handle=handle,
            command=self.command,
            ports=self.ports,
            own_workdir=self.workdir or "/",
            shell=shell,
        )


logger = logging.getLogger(__name__)

TAG_PREFIX = "localhost/gymwright"
_QUICK_TIMEOUT = 60.0
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_BUILDER_CHATTER = (
    "--->",
    "Removing intermediate",
    "DEPRECATED",
    "BuildKit is currently",
    "environment-variable",
)
_LOOPBACK_REGISTRY = re.compile(r"(localhost|127\.\d+\.\d+\.\d+|\[::1\])(:\d+)?/")


class ImageTool:
    """Builds, pulls and saves images with Docker or Podman, which share a command line.

    Every method blocks. Those that change something raise `ImageError` if the program fails.
    """

    builds = True

    def __init__(self, name: str) -> None:
        self.name = name

    def problem(self) -> str | None:
        """Return why the tool cannot be used here, or None if it can."""
        if not shutil.which(self.name):
            return f"{self.name} is not installed"
        try:
            self.run("info")
        except ImageError as error:
            return str(error)
        return None

    def digest_of(self, name: str) -> str | None:
        """Return the digest of an image that the tool already has, or None."""
        with suppress(ImageError):
            return _digest(self.run("image", "inspect", "--format", "{{.Id}}", name))
        return None

    def build(self, folder: Path, tag: str, seconds: float, flags: Sequence[str] = ()) -> str:
        """Build and tag the image in a folder, and return its digest."""
        with tempfile.TemporaryDirectory() as scratch:
            written = Path(scratch, "id")
            naming = ["--iidfile", str(written), "--tag", tag]
            self.run(*self._build_words, *naming, *flags, str(folder), seconds=seconds)
            return _digest(written.read_text())

    def pull(self, name: str, seconds: float) -> str:
        """Pull an image, and return the name by which the tool now knows it."""
        self.run("pull", *self._plain_http("--tls-verify=false", name), name, seconds=seconds)
        return name

    def save(self, name: str, archive: Path, seconds: float) -> None:
        """Write an image to a file in the format of `docker save`."""
        self.run("save", "--output", str(archive), name, seconds=seconds)

    def run(self, *words: str, seconds: float = _QUICK_TIMEOUT) -> str:
        """Run the tool and return its output. Raises `ImageError` if it fails or times out."""
        what = f"{self.name} {words[0]}"
        try:
            done = subprocess.run(
                [self.name, *words],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=seconds,
                text=True,
                errors="replace",
            )
        except subprocess.TimeoutExpired:
            raise ImageError(f"{what} took longer than {seconds:g} s") from None
        if done.returncode:
            printed = (
                [] if words[0] == "info" else _last_lines(done.stdout)
            )  # info's is a report, not a cause
            raise ImageError(f"{what} failed: {' | '.join([*printed, *_last_lines(done.stderr)])}")
        return done.stdout.strip()

    @property
    def _build_words(self) -> Sequence[str]:
        return ["build", "--force-rm"]

    def _plain_http(self, flag: str, name: str) -> list[str]:
        """Return the flag that allows HTTP to a registry on loopback, if needed. Docker allows it anyway."""
        return [flag] if self.name != "docker" and _LOOPBACK_REGISTRY.match(name) else []


class Buildah(ImageTool):
    """Builds and pulls images with buildah, which needs no daemon."""

    def digest_of(self, name: str) -> str | None:
        with suppress(ImageError):
            return _digest(self.run("inspect", "--type", "image", "--format", "{{.FromImageID}}", name))
        return None

    def save(self, name: str, archive: Path, seconds: float) -> None:
        self.run("push", name.removeprefix("sha256:"), f"docker-archive:{archive}", seconds=seconds)

    @property
    def _build_words(self) -> Sequence[str]:
        return ["bud", "--isolation", os.environ.get("BUILDAH_ISOLATION", "chroot")]


class Skopeo(ImageTool):
    """Copies an image straight from its registry with skopeo, which keeps no images and cannot build."""

    builds = False

    def problem(self) -> str | None:
        return None if shutil.which(self.name) else f"{self.name} is not installed"

    def digest_of(self, name: str) -> str | None:
        return None

    def pull(self, name: str, seconds: float) -> str:
        return name

    def save(self, name: str, archive: Path, seconds: float) -> None:
        flags = self._plain_http("--src-tls-verify=false", name)
        source = re.sub(r":[\w.-]+@", "@", name)  # it refuses a tag beside a digest
        self.run("copy", *flags, f"docker://{source}", f"docker-archive:{archive}", seconds=seconds)


def working_tools() -> list[ImageTool]:
    """Return the tools that work here. `GYMWRIGHT_IMAGE_TOOL` limits the choice to one."""
    tools = [ImageTool("docker"), ImageTool("podman"), Buildah("buildah"), Skopeo("skopeo")]
    if chosen := os.environ.get("GYMWRIGHT_IMAGE_TOOL"):
        if chosen not in (names := [tool.name for tool in tools]):
            raise ImageError(f"GYMWRIGHT_IMAGE_TOOL is {chosen!r}; it can be {', '.join(names)}")
        tools = [tool for tool in tools if tool.name == chosen]
    return [tool for tool in tools if not tool.problem()]


def fetch(image: Image, known: str | None, is_unpacked: Callable[[str], bool], archive: Path) -> str | None:
    """Return the image's digest if it is already unpacked. Otherwise write it to `archive` and return None.

    `known` is the digest that it had last time, which stands unless a tool now has another image under that
    name. Raises `ImageError` if no tool can build or pull it.
    """
    was_built = bool(known and image.build)
    known = known if known and is_unpacked(known) else None
    if known and (image.build or "@" in image.name):
        return known
    archive.unlink(missing_ok=True)
    tools = working_tools()
    # To build it again would give another digest, which a lock or a running task may depend on.
    name = _build_tag(archive.stem) if image.build else image.name
    for tool in tools if was_built or not image.build else []:
        if digest := tool.digest_of(name):
            if is_unpacked(digest):
                return digest
            tool.save(name, archive, image.build_timeout)
            return None
    if known:
        return known
    _save_new(image, tools, archive)
    return None


def _save_new(image: Image, tools: Sequence[ImageTool], archive: Path) -> None:
    """Build or pull an image into `archive`.

    Every tool is tried, as only one may have the base or a login.
    """
    able = [tool for tool in tools if tool.builds] if image.build else tools[::-1]
    if not able and image.build:
        raise ImageError(
            f"cannot build {image.build}/{image.dockerfile}: "
            "install Docker, Podman or buildah, or pass --image host"
        )
    if not able:
        raise ImageError(f"cannot pull {image.name}: install skopeo, Docker or Podman, or pass --image host")
    failures = []
    for tool in able:
        try:
            tool.save(obtain(tool, image, archive.stem), archive, image.build_timeout)
            return
        except ImageError as error:
            archive.unlink(missing_ok=True)
            failures.append(error)
    raise cannot_obtain(image, failures[0])


def obtain(tool: ImageTool, image: Image, key: str) -> str:
    """Build or pull an image, and return the name by which the tool knows it."""
    if image.build:
        logger.info("building %s with %s", image.build, tool.name)
        flags = ["--file", str(Path(image.build, image.dockerfile))]
        flags += [f"--build-arg={name}={value}" for name, value in image.build_args]
        if image.build_args and tool.name == "podman":  # which reuses an ENV step whatever its ARG now is
            flags.append("--no-cache")
        flags += [f"--target={image.target}"] if image.target else []
        return tool.build(Path(image.build), _build_tag(key), image.build_timeout, flags)
    logger.info("pulling %s with %s", image.name, tool.name)
    return tool.pull(image.name, image.build_timeout)


def _build_tag(key: str) -> str:
    return f"{TAG_PREFIX}-build:{key}"


def cannot_obtain(image: Image, failure: ImageError) -> ImageError:
    """Return the error for a failed build or pull, with the image's name and the remedy."""
    if image.build:
        return ImageError(f"cannot build {image.build}/{image.dockerfile}: {failure}")
    remedy = "check its name and your login to its registry, or pass --image host"
    return ImageError(f"cannot pull {image.name}: {failure}; {remedy}")


def tool_diagnostics() -> list[Diagnostic]:
    """Return the lines of `gymwright doctor` that say which tools can pull and build images."""
    tools = working_tools()
    pullers = ", ".join(tool.name for tool in tools)
    builders = ", ".join(tool.name for tool in tools if tool.builds)
    return [
        Diagnostic("pull images", bool(pullers), pullers or "no tool", "sudo apt-get install skopeo"),
        Diagnostic("build images", bool(builders), builders or "no tool", "sudo apt-get install buildah"),
    ]


def _last_lines(output: str) -> list[str]:
    lines = (line.strip() for line in _COLOUR.sub("", output).splitlines())
    return [line[:300] for line in lines if line and not line.startswith(_BUILDER_CHATTER)][-3:]


def _digest(text: str) -> str:
    return f"sha256:{text.strip().removeprefix('sha256:')}"


class DigestRecord:
    """The digest that an image's name or Dockerfile last gave, so that it is pulled or built only once.

    A `with` block locks it against other processes, and saves `digest` unless the block raises.
    """

    digest: str | None = None

    def __init__(self, image: Image) -> None:
        self.path = cache_folder("images", digest_of(_source(image))[:32])
        self._lock = ExitStack()

    def __enter__(self) -> Self:
        self._lock.enter_context(locked(self.path))
        with suppress(FileNotFoundError):
            self.digest = self.path.read_text() or None
        return self

    def __exit__(self, error: object, *_: object) -> None:
        with self._lock:
            if self.digest and not error:
                self.path.write_text(self.digest)


def _source(image: Image) -> list[object]:
    """Return what identifies an image before it is built or pulled."""
    if not image.build:
        return ["pull", image.name]
    source: list[object] = ["build", folder_digest(Path(image.build))]
    if image.dockerfile != "Dockerfile" or image.build_args or image.target:
        # The Dockerfile may lie outside the folder.
        recipe = fingerprint(Path(image.build, image.dockerfile).resolve())
        source += [recipe, sorted(image.build_args), image.target]
    return source


def cached_json(path: Path, find: Callable[[], object]) -> Any:
    """Return the JSON value in a file of the cache, which `find` gives the first time."""
    with locked(path):
        with suppress(FileNotFoundError, ValueError):
            return json.loads(path.read_text())
        path.write_text(text := json.dumps(find()))
        return json.loads(text)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold an exclusive lock for a path of the cache, against other threads and processes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def required_by(names: Sequence[str]) -> list[metadata.Distribution]:
    """Return the named installed distributions and all that they require, sorted by name.

    Raises `ImageError` if one is missing, has the wrong version, or is gymwright itself.
    """
    found: dict[str, metadata.Distribution] = {}
    try:
        asked = [Requirement(name) for name in names]
        pending, seen = list(asked), set(asked)
        while pending:
            wanted = pending.pop()
            package = found[canonicalize_name(wanted.name)] = metadata.distribution(wanted.name)
            if wanted in asked and not wanted.specifier.contains(package.version, prereleases=True):
                raise ImageError(f"the image needs {wanted}, and {package.version} is installed")
            for needed in map(Requirement, package.requires or ()):
                if needed not in seen and _applies(needed, wanted.extras):
                    seen.add(needed)
                    pending.append(needed)
    except InvalidRequirement as error:
        raise ImageError(f"not the name of a package: {one_line(error)}") from error
    except metadata.PackageNotFoundError as error:
        raise ImageError(
            f"the host image copies {error.name} from this Python; run: pip install {error.name}"
        ) from error
    if "gymwright" in found:
        raise ImageError("the host image cannot have gymwright in it, which holds the examples' tests")
    return [found[name] for name in sorted(found)]


def _applies(requirement: Requirement, extras: Collection[str]) -> bool:
    marker = requirement.marker
    return not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras))
