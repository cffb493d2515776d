"""The `host` image: this system's programs and a Python, read-only, with no installed package in sight."""

import os
import re
from importlib import metadata
from pathlib import Path

from gymwright.sandbox.bubblewrap.connection import Mount
from gymwright.sandbox.errors import ImageError
from gymwright.sandbox.images import DEFAULT_PATH, ImageConfig, required_by
from gymwright.sandbox.interpreters import interpreter
from gymwright.sandbox.packing import Packer, digest_of, is_tool_cache, walk
from gymwright.sandbox.spec import Image, is_root, within

VENV, PYTHON = "/opt/venv", "/opt/python"

_TOP_FOLDERS = ("/bin", "/sbin", "/lib", "/lib32", "/lib64")
_OWN_FOLDERS = {"/usr": 0o755, "/root": 0o700, "/tmp": 0o1777, "/var/tmp": 0o1777, "/run": 0o755}
_NOT_THE_SYSTEMS = ("/usr/local", "/usr/src")
_PACKAGE_FOLDERS = ("lib*/python*/*-packages", "lib*/pypy*/*-packages", "lib/node_modules")
# All that is taken from /etc: what programs need to find libraries, alternatives, certificates and Java.
_SETTINGS = """ld.so.cache alternatives os-release protocols services ssl/certs ssl/openssl.cnf pki/tls/certs
pki/ca-trust/extracted java*""".split()
_NPM = "/usr/lib/node_modules/npm"


class HostImage:
    """Describes the `host` image for this machine. Most of it is mounted, and the rest is copied once."""

    def __init__(self, image: Image) -> None:
        if image.workdir and within(image.workdir, "/usr", PYTHON, *_TOP_FOLDERS):
            raise ImageError(
                f"the work directory {image.workdir} is read-only in the host image; choose another"
            )
        self._user = (image.user or "root").partition(":")[0]
        self._packages = required_by(image.packages)
        self._interpreter = interpreter(image.python)
        self._python, self._prefix = self._interpreter.program, self._interpreter.prefix
        self._moved = self._prefix != Path("/usr")
        """Whether this Python is not the system's, so that a sandbox sees it under /opt."""
        self._version = f"python{self._interpreter.version}"

    @property
    def key(self) -> str:
        """A digest that changes whenever what `pack` copies may have changed."""
        watched = [self._python, *_settings()]
        times = [path.stat().st_mtime for path in watched if path.exists()]
        packages = [f"{package.name} {package.version}" for package in self._packages]
        return digest_of([str(self._python), times, packages, self._user])[:32]

    @property
    def config(self) -> ImageConfig:
        """The image's variables, which put its virtual environment first on `PATH`."""
        variables = {"PATH": f"{VENV}/bin:{DEFAULT_PATH}", "LANG": "C.UTF-8"}
        return ImageConfig(
            variables | ({"LD_LIBRARY_PATH": f"{PYTHON}/shared"} if self._shared_library else {})
        )

    @property
    def mounts(self) -> list[Mount]:
        """The system's folders to mount, and the folders of installed packages to cover with empty ones."""
        folders = [path for path in _TOP_FOLDERS if Path(path).is_dir() and not Path(path).is_symlink()]
        shown = {Path(path): path for path in ("/usr", *folders)}
        if self._moved:  # these alone: the prefix may hold other environments
            parts = [self._prefix / name for name in sorted({"include", "lib", self._interpreter.platlibdir})]
            shown |= {part: f"{PYTHON}/{part.name}" for part in parts if part.is_dir()}
        mounts: list[Mount] = [(str(source), target) for source, target in shown.items()]
        hidden = {path for path in _NOT_THE_SYSTEMS if Path(path).is_dir()}
        for prefix, place in {Path("/usr"): "/usr", self._prefix: PYTHON if self._moved else "/usr"}.items():
            found = {path.resolve() for pattern in _PACKAGE_FOLDERS for path in prefix.glob(pattern)}
            hidden |= {
                f"{place}/{p.relative_to(prefix)}"
                for p in found
                if p.is_relative_to(prefix) and any(p.iterdir())
            }
        mounts += [(None, path) for path in sorted(hidden)]
        has_npm = Path(_NPM).is_dir() and os.path.realpath(_NPM) == _NPM
        return [*mounts, (_NPM, _NPM)] if has_npm else mounts

    def pack(self) -> Packer:
        """Return the files to copy: settings, the virtual environment, its packages and the accounts."""
        with Packer() as packer:
            for path, mode in _OWN_FOLDERS.items():
                packer.folder(path, mode)
            for top in map(Path, _TOP_FOLDERS):
                if top.exists():
                    packer.copy(top, str(top))
            self._pack_settings(packer)
            self._pack_python(packer)
            for package in self._packages:
                self._pack_package(packer, package)
            self._pack_accounts(packer)
        return packer

    @property
    def _shared_library(self) -> Path | None:
        """The libpython of a moved Python, which would look in the old place and then take the system's."""
        library = self._prefix / "lib" / self._interpreter.library
        return library if self._moved and ".so" in library.name and library.exists() else None

    def _pack_settings(self, packer: Packer) -> None:
        for source in _settings():
            inside = [path for _, path in walk(source)] if source.is_dir() and not source.is_symlink() else []
            for path in [source, *inside]:
                if path.is_symlink() or (path.exists() and path.stat().st_mode & 0o004):
                    packer.copy(path, str(path))

    def _pack_python(self, packer: Packer) -> None:
        program = f"{PYTHON}/bin/{self._version}" if self._moved else str(self._python)
        if self._moved:
            packer.copy(self._python, program)
            packer.folder(f"{PYTHON}/lib")
        if library := self._shared_library:
            packer.link(f"{PYTHON}/shared/{library.name}", f"../lib/{library.name}")
        packer.files(
            {f"{VENV}/pyvenv.cfg": f"home = {Path(program).parent}\ninclude-system-site-packages = false\n"}
        )
        packer.folder(f"{VENV}/lib/{self._version}/site-packages")
        for name in ("python", "python3", self._version):
            packer.link(f"{VENV}/bin/{name}", program)

    def _pack_package(self, packer: Packer, package: metadata.Distribution) -> None:
        for file in package.files or ():
            source = Path(str(package.locate_file(file)))
            if ".." not in file.parts and source.is_file() and not is_tool_cache(file.name):
                packer.copy(source.resolve(), f"{VENV}/lib/{self._version}/site-packages/{file}")
        for script in package.entry_points.select(group="console_scripts"):
            module = script.module
            text = f"#!{VENV}/bin/python\nimport sys, {module}\nsys.exit({module}.{script.attr}())\n"
            packer.files({f"{VENV}/bin/{script.name}": text}, 0o755)

    def _pack_accounts(self, packer: Packer) -> None:
        accounts = {"root": (0, "/root"), "nobody": (65534, "/")}
        if not is_root(self._user) and not re.fullmatch(r"\d+|nobody", self._user):
            accounts[self._user] = (1000, home := f"/home/{self._user}")
            packer.owner = (1000, 1000)
            packer.folder(home)
            packer.owner = (0, 0)
        passwd = "".join(
            f"{name}:x:{uid}:{uid}::{home}:/bin/bash\n" for name, (uid, home) in accounts.items()
        )
        group = "".join(f"{name}:x:{uid}:\n" for name, (uid, _) in accounts.items())
        packer.files({"/etc/passwd": passwd, "/etc/group": group})


def _settings() -> list[Path]:
    return [path for pattern in _SETTINGS for path in sorted(Path("/etc").glob(pattern))]
