"""Docker or Podman as a back end."""

import json
import logging
import tarfile
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from shlex import join, quote

from gymwright.sandbox.engine.container import ENGINE_TIMEOUT, CommandLine
from gymwright.sandbox.engine.sandbox import EngineSandbox
from gymwright.sandbox.errors import ImageError, SandboxError
from gymwright.sandbox.images import (
    AGENT_FOLDERS,
    TAG_PREFIX,
    DigestRecord,
    ImageConfig,
    ImageTool,
    cached_json,
    cannot_obtain,
    locked,
    obtain,
    required_by,
)
from gymwright.sandbox.packing import Packer, digest_of, folder_digest
from gymwright.sandbox.protocol import AGENT_ROOT, GUEST_FOLDER, Backend, Diagnostic, PreparedImage, Sandbox
from gymwright.sandbox.renaming import DATA_FOLDERS, STANDARD_TOPS, SYSTEM_FOLDERS, Copies, choose_copies
from gymwright.sandbox.snapshot import is_removal
from gymwright.sandbox.spec import Image, SandboxSpec, is_root
from gymwright.utils.cache import cache_folder

logger = logging.getLogger(__name__)

_REMOVALS_PER_LINE = 200  # a line of a Dockerfile may have 64 KiB
_DOCKER_FEATURES = {"memory": "MemoryLimit", "pids": "PidsLimit", "cpu": "CpuCfsQuota"}
_WITHOUT_CGROUP = {
    "memory": ("memory cgroup", "only for each process"),
    "pids": ("process count", "a resource limit, which Docker's containers share"),
    "cpu": ("cpu limit", "not enforced"),
}

# It prints the shell, the work directory's real path, and then the entries that `choose_copies` needs.
_EXAMINE = r"""list() {{
  [ "$1" != / ] && [ "$(cd "$1" && pwd -P)" = "$1" ] && find "$1" -xdev -printf '%y %s %p\0'
}}
command -v bash > /dev/null && shell=bash || shell=sh
workdir=$(cd {workdir} && pwd -P); printf '%s\0' "$shell" "$workdir"
for place in "$workdir" {places}; do list "$place"; done
for top in /*; do case $top in "$workdir"|{standard}) ;; *) list "$top" ;; esac; done; true"""


@dataclass(frozen=True)
class EngineImage:
    """The handle of a prepared image on an engine: its tag, its volumes and the folders to copy."""

    name: str
    volumes: tuple[str, ...]
    copies: Copies


class Engine(Backend):
    """Starts sandboxes as containers. `name` is the engine's program, `docker` or `podman`."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self._tool, self._command_line = ImageTool(name), CommandLine(name)
        self._enforced: set[str] | None = None

    def check(self) -> None:
        if self._enforced is None:
            if problem := self._tool.problem():
                raise SandboxError(f"{problem}; install and start {self.name}, or choose another --sandbox")
            self._enforced = _enforced(json.loads(self._tool.run("info", "--format", "{{json .}}")))

    def diagnostics(self) -> list[Diagnostic]:
        remedy = f"run {self.name} as root, or on cgroups v2 with the controllers delegated to your user"
        diagnostics = []
        for limit, (subject, weaker) in _WITHOUT_CGROUP.items():
            held = limit in (self._enforced or ())
            diagnostics.append(Diagnostic(subject, held, "for each sandbox" if held else weaker, remedy))
        return diagnostics

    def clear_cache(self) -> None:
        for tag in self._tool.run("images", "--format", "{{.Repository}}:{{.Tag}}").split():
            if tag.startswith(f"{TAG_PREFIX}-"):
                self._tool.run("rmi", tag)
        super().clear_cache()

    def prepare_image(self, image: Image) -> PreparedImage:
        self.check()
        if image.is_host:
            logger.warning("%s has no host image; %s stands in for it", self.name, image.stand_in)
        source = replace(image, name=image.stand_in, packages=(), python=None) if image.is_host else image
        with DigestRecord(source) as record:
            name = f"{TAG_PREFIX}-build:{record.path.name}" if image.build else source.name
            digest = self._tool.digest_of(name) or self._obtain(source, record.path.name)
        config = ImageConfig.read(json.loads(self._tool.run("image", "inspect", digest))[0]["Config"])
        workdir, user = config.workdir_for(image), config.user_for(image)
        volumes = tuple(config.volumes) if self.name == "docker" else ()
        tag = self._task_image(image, digest, workdir, user, record.path)
        record_of_it = cache_folder("images", digest_of([self.name, tag])[:32]).with_suffix(".json")
        shell, copies = cached_json(record_of_it, lambda: self._examine(tag, workdir, volumes))
        handle = EngineImage(tag, volumes, Copies(*copies))
        return config.prepared(image, None if image.is_host else digest, handle, shell)

    def create_sandbox(self, spec: SandboxSpec, image: PreparedImage) -> Sandbox:
        return EngineSandbox(spec, image, self._command_line, self._enforced or ())

    def _obtain(self, image: Image, key: str) -> str:
        try:
            name = obtain(self._tool, image, key)
        except ImageError as error:
            raise cannot_obtain(image, error) from None
        if not (digest := self._tool.digest_of(name)):
            raise ImageError(f"{self.name} does not have {name}, which it has just made")
        return digest

    def _task_image(self, image: Image, digest: str, workdir: str, user: str, lock: Path) -> str:
        """Build an image with the task's files in it, so that no start has to copy them. Returns its tag."""
        packages = [f"{package.name}=={package.version}" for package in required_by(image.packages)]
        files = Path(image.files) if image.files else None
        layers = list(map(Path, image.layers))
        names = [layer.name for layer in layers]
        key = digest_of([digest, workdir, user, packages, files and folder_digest(files), *names])
        tag = f"{TAG_PREFIX}-world:{key[:32]}"
        base = f"{TAG_PREFIX}-base:{digest.removeprefix('sha256:')[:32]}"
        with locked(lock):
            if self._tool.digest_of(tag):
                return tag
            self._tool.run("tag", digest.removeprefix("sha256:"), base)
            owner, folders = self._ids_of(user, base), " ".join(AGENT_FOLDERS)
            setup = f"set -e; mkdir -p {folders}; chmod 777 {folders}; "
            setup += f'if [ ! -d "$0" ]; then mkdir -p "$0"; chown {owner} "$0"; fi'
            steps = [f"FROM {base}", "USER 0", f"RUN {json.dumps(['sh', '-c', setup, workdir])}"]
            if packages:
                steps.append(f"RUN {json.dumps(['python', '-m', 'pip', 'install', '--no-deps', *packages])}")
            with tempfile.TemporaryDirectory() as context:
                if files:
                    _copy_files(files, Path(context, "files"))
                    steps.append(f"COPY --chown={owner} {json.dumps(['files', workdir])}")
                for number, layer in enumerate(layers):
                    steps += _layer_steps(layer, Path(context, f"{number}.tar"))
                Path(context, "Dockerfile").write_text("\n".join(steps))
                flags = [] if packages else ["--network", "none"]
                self._tool.build(Path(context), tag, image.build_timeout, flags)
        return tag

    def _examine(self, image: str, workdir: str, volumes: Sequence[str]) -> tuple[str, Copies]:
        """Return the image's shell, and the folders that each container is to copy."""
        standard = "|".join((*STANDARD_TOPS, *SYSTEM_FOLDERS, *DATA_FOLDERS))
        script = _EXAMINE.format(workdir=quote(workdir), places=join(DATA_FOLDERS), standard=standard)
        flags = ["--rm", "--network", "none", "--user", "0", "--entrypoint", "sh"]
        output = self._tool.run("run", *flags, image, "-c", script, seconds=ENGINE_TIMEOUT)
        shell, real_workdir, *records = output.split("\0")
        if self.name != "docker":  # Podman's `diff` would take every copy for a change
            return shell, Copies()
        entries = [record.split(" ", 2) for record in set(records) if record]
        listing = ((path, kind == "d", int(size)) for kind, size, path in entries)
        return shell, choose_copies(listing, real_workdir, [*volumes, GUEST_FOLDER, AGENT_ROOT])

    def _ids_of(self, user: str, image: str) -> str:
        """Return a user's `uid:gid`. Given a bare name, COPY would look for a group of that name."""
        if is_root(user):
            return "0:0"
        flags = ["--rm", "--network", "none", "--user", user, "--entrypoint", "sh"]
        return self._tool.run("run", *flags, image, "-c", "echo $(id -u):$(id -g)")


def _copy_files(source: Path, target: Path) -> None:
    """Copy a folder with the modes that `Packer` gives, so that a task is the same on every back end."""
    target.mkdir(mode=0o755)
    with Packer() as packer:
        packer.copy_all(source, "/")
    with packer.snapshot.open() as archive:
        archive.extraction_filter = lambda entry, _: entry  # Debian 12's Python has no `filter` argument
        archive.extractall(target)


def _layer_steps(snapshot: Path, copy: Path) -> list[str]:
    """Return the lines of a Dockerfile that apply a snapshot, whose files are written to `copy`."""
    with tarfile.open(snapshot) as archive, tarfile.open(copy, "w") as out:
        removed = [f"/{entry.name}" for entry in archive if is_removal(entry)]
        for entry in archive:
            if not is_removal(entry):
                out.addfile(entry, archive.extractfile(entry) if entry.isreg() else None)
    batches = [removed[at : at + _REMOVALS_PER_LINE] for at in range(0, len(removed), _REMOVALS_PER_LINE)]
    return [*(f"RUN {json.dumps(['rm', '-rf', '--', *paths])}" for paths in batches), f"ADD {copy.name} /"]


def _enforced(info: dict[str, object]) -> set[str]:
    """Return which of `memory`, `pids`, `cpu` and `pause` the engine supports, given its `info`."""
    if not isinstance(host := info.get("host"), dict):
        found = {limit for limit, feature in _DOCKER_FEATURES.items() if info.get(feature)}
    else:
        powerless = host["security"]["rootless"] and host["cgroupVersion"] == "v1"
        found = set() if powerless else set(host["cgroupControllers"]) & _DOCKER_FEATURES.keys()
    return found | {"pause"} if found else found
