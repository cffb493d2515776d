"""Choosing a back end. There is none without isolation, so nothing can fall back on one."""

import os
import shutil
import sys
from functools import cache

from gymwright.core.errors import GymwrightError
from gymwright.sandbox.protocol import Backend, Sandbox
from gymwright.sandbox.spec import SandboxSpec

NAMES = ("bubblewrap", "docker", "podman")


def backend_name(name: str | None = None) -> str:
    """The one asked for, or else `GYMWRIGHT_SANDBOX`, or else this system's default."""
    name = name or os.environ.get("GYMWRIGHT_SANDBOX") or _default_name()
    if name not in NAMES:
        raise GymwrightError(f"there is no sandbox {name!r}; there is {', '.join(NAMES)}")
    return name


def get_backend(name: str | None = None) -> Backend:
    return _backend(backend_name(name))


async def start_sandbox(spec: SandboxSpec | None = None, *, backend: str | None = None) -> Sandbox:
    """A running sandbox: by default the `host` image, with no network. Close it when you are done."""
    return await get_backend(backend).start(spec or SandboxSpec())


def _default_name() -> str:
    if sys.platform == "linux":
        return "bubblewrap"
    return "podman" if shutil.which("podman") and not shutil.which("docker") else "docker"


@cache
def _backend(name: str) -> Backend:
    if name != "bubblewrap":
        from gymwright.sandbox.engine.backend import Engine

        return Engine(name)
    if sys.platform != "linux":
        raise GymwrightError("bubblewrap needs Linux; use --sandbox docker or --sandbox podman")
    from gymwright.sandbox.bubblewrap.backend import Bubblewrap

    return Bubblewrap()
