"""Bubblewrap as a back end."""

import os
import platform
import re
import shutil
import subprocess
from functools import cache

from gymwright.core.errors import one_line
from gymwright.sandbox.bubblewrap.connection import Supervisor, namespace_remedy
from gymwright.sandbox.bubblewrap.images import USERS_REMEDY, ImageCache
from gymwright.sandbox.bubblewrap.sandbox import BubblewrapSandbox
from gymwright.sandbox.bubblewrap.supervisor.linux import seccomp_filter
from gymwright.sandbox.errors import SandboxError
from gymwright.sandbox.images import tool_diagnostics
from gymwright.sandbox.protocol import Backend, Diagnostic, PreparedImage, Sandbox
from gymwright.sandbox.spec import Image, SandboxSpec

_INSTALLERS = {"apt-get": "install", "dnf": "install", "zypper": "install", "pacman": "-S", "apk": "add"}


class Bubblewrap(Backend):
    """Starts sandboxes with bubblewrap, through a supervisor process that holds their layers."""

    name = "bubblewrap"
    open_shares_loopback = True

    def __init__(self, *, overlay: bool = True) -> None:
        """Without `overlay`, each sandbox copies its image, as it does where the kernel has no overlay."""
        super().__init__()
        self._overlay = overlay
        self._program: str | None = None

    def check(self) -> None:
        program = self._find_program()
        Supervisor.get()
        _check_mounts(program)

    def diagnostics(self) -> list[Diagnostic]:
        supervisor = Supervisor.get()
        layers = "copy-on-write" if supervisor.overlay else "each sandbox copies its image into memory"
        users = (
            "any"
            if supervisor.users > 1
            else "only root; chown fails, and tasks that name a user are refused"
        )
        filtered = seccomp_filter() is not None
        per_sandbox = tuple(map(int, re.findall(r"\d+", platform.release())[:2])) >= (5, 14)
        return [
            Diagnostic("layers", supervisor.overlay, layers, "use Linux 6.6 or newer"),
            Diagnostic("users", supervisor.users > 1, users, USERS_REMEDY),
            Diagnostic("call filter", filtered, "seccomp" if filtered else f"none for {platform.machine()}"),
            Diagnostic(
                "process count",
                per_sandbox,
                "for each sandbox" if per_sandbox else "shared by all of them",
                "use Linux 5.14 or newer",
            ),
            Diagnostic(
                "cpu limit",
                supervisor.has_cgroups,
                "a cgroup for each sandbox" if supervisor.has_cgroups else "not enforced",
                "run under `systemd-run --user --scope -p Delegate=yes`, or use --sandbox docker",
            ),
            *tool_diagnostics(),
        ]

    def clear_cache(self) -> None:
        ImageCache(Supervisor.get()).clear()
        super().clear_cache()

    async def prepare(self, image: Image, *, again: bool = False) -> PreparedImage:
        if not again and (earlier := self._prepared.get(image)):
            (await earlier.handle.hold()).release()  # which makes again what the cache has lost
        return await super().prepare(image, again=again)

    def prepare_image(self, image: Image) -> PreparedImage:
        self.check()
        return ImageCache(Supervisor.get(), overlay=self._overlay).prepare(image)

    def create_sandbox(self, spec: SandboxSpec, image: PreparedImage) -> Sandbox:
        return BubblewrapSandbox(spec, image, self._program or self._find_program(), self._overlay)

    def _find_program(self) -> str:
        """Return the path of `bwrap`.

        Raises `SandboxError`, with the command to install it, if it is missing.
        """
        if not (found := shutil.which("bwrap")):
            tool = next((tool for tool in _INSTALLERS if shutil.which(tool)), "apt-get")
            raise SandboxError(
                f"bubblewrap is not installed; run: sudo {tool} {_INSTALLERS[tool]} bubblewrap"
            )
        self._program = os.path.realpath(found)
        return self._program


@cache
def _check_mounts(program: str) -> None:
    """Raise `SandboxError`, with the remedy, if the system forbids what only a sandbox's start would try.

    The kernel refuses a new /proc while parts of the old one are masked, as they are in most containers.
    """
    # The root is empty, so at best it gets as far as looking for the program.
    trial = [program, *"--unshare-user --unshare-pid --unshare-net --as-pid-1 --proc /proc /nothing".split()]
    said = subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True, text=True).stderr
    if re.search("Can't mount proc|Creating new namespace failed", said):
        raise SandboxError(f"bubblewrap cannot be used ({one_line(said)}); {namespace_remedy()}")
