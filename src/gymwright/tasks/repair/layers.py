"""Adds layers to an image, by running a script in a sandbox and caching what it changes."""

import asyncio
import fcntl
import shutil
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from pathlib import Path

from gymwright.sandbox import (
    Backend,
    Image,
    Network,
    Sandbox,
    SandboxLimits,
    SandboxSpec,
    Selection,
    Snapshot,
)
from gymwright.sandbox.cache import kept
from gymwright.sandbox.errors import ImageError
from gymwright.sandbox.packing import digest_of
from gymwright.sandbox.protocol import GUEST_FOLDER
from gymwright.sandbox.spec import MIB
from gymwright.utils.cache import cache_folder

LOCK_POLL_SECONDS = 0.1
SHOWN_CHARACTERS = 1200

_LIMITS = SandboxLimits(command_seconds=1800, memory_mb=8192, disk_mb=8192, output_bytes=MIB)
_SCRATCH = ("/tmp", "/root/.cache", GUEST_FOLDER)


async def start_build(backend: Backend, image: Image, network: Network | None = None) -> Sandbox:
    """Start a sandbox with room for a build, in which commands run as root. The caller closes it."""
    sandbox = await backend.start(SandboxSpec(image, _LIMITS, network or Network()))
    sandbox.user = "root"
    return sandbox


async def must_run(sandbox: Sandbox, what: str, script: str, stdin: str = "", **env: str) -> str:
    """Run a script and return its output. If it fails, raise `ImageError` with "cannot" and `what`."""
    result = await sandbox.run(script, stdin=stdin.encode(errors="replace"), env=env)
    if not result.ok:
        said = "it took too long" if result.timed_out else result.text.strip()[-SHOWN_CHARACTERS:]
        raise ImageError("; ".join([f"cannot {what}: {said}", *sandbox.refusals]))
    return result.text


async def changes_in(sandbox: Sandbox, *left_out: str) -> Snapshot:
    """Stop a sandbox, and return all that it has changed except scratch files and these patterns."""
    await sandbox.stop()
    return await sandbox.snapshot(Selection(["/"], [*_SCRATCH, *left_out]))


async def cached(key: object, make: Callable[[], Awaitable[Snapshot | str]]) -> Path:
    """Return the cache's file for a key. Only one caller on this machine makes it, and the others wait."""
    path = kept(cache_folder("layers", digest_of(key)[:32]))
    path.parent.mkdir(exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        while not path.exists():
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:  # a thread that blocked here could be one that the build needs
                await asyncio.sleep(LOCK_POLL_SECONDS)
            else:
                if not path.exists():
                    await asyncio.to_thread(_save, await make(), path)
    return path


async def with_layer(
    backend: Backend,
    image: Image,
    what: str,
    script: str,
    stdin: str = "",
    env: Mapping[str, str] | None = None,
) -> Image:
    """Return the image with one more layer, which a script makes with no network."""

    async def make() -> Snapshot:
        async with await start_build(backend, image) as sandbox:
            await must_run(sandbox, what, script, stdin, **env or {})
            return await changes_in(sandbox)

    below = await backend.prepare(image)
    layer = await cached([backend.name, repr(below.handle), script, stdin, env], make)
    return replace(image, layers=[*image.layers, str(layer)])


def clear_worlds() -> None:
    """Remove the layers, clones, trees and tests that repositories' tasks have left in the cache."""
    for name in ("layers", "repositories", "rows", "trees"):
        shutil.rmtree(cache_folder(name), ignore_errors=True)


def _save(content: Snapshot | str, path: Path) -> None:
    with (draft := path.with_suffix(".partial")).open("wb") as out:
        if isinstance(content, str):
            out.write(content.encode())
        else:
            content.file.seek(0)
            shutil.copyfileobj(content.file, out)
    draft.replace(path)
