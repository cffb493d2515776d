"""What a back end really does here, found by trying. Each probe is bounded, should its limit fail."""

import time
from collections.abc import Awaitable, Callable

from gymwright.sandbox.errors import SandboxError, SandboxWrecked
from gymwright.sandbox.protocol import Backend, Finding, Sandbox
from gymwright.sandbox.spec import MIB, Image, SandboxLimits, SandboxSpec

SMALL = SandboxLimits(command_seconds=20, memory_mb=64, processes=24, disk_mb=8, output_bytes=1000)


async def isolation(sandbox: Sandbox) -> Finding:
    alone = "(( $(wc -l < /proc/net/route) <= 1 && $(ls -d /proc/[0-9]* | wc -l) < 9 ))"
    held = (await sandbox.run(alone)).ok
    return Finding("isolation", held, "own processes, and no route out" if held else "the host shows through")


async def time_limit(sandbox: Sandbox) -> Finding:
    held = (await sandbox.run("sleep 5", timeout=0.2)).timed_out
    return Finding("time limit", held, "an overdue command was killed" if held else "not enforced")


async def output_limit(sandbox: Sandbox) -> Finding:
    held = len((await sandbox.run("head -c 100000 /dev/zero")).output) < 2 * SMALL.output_bytes
    return Finding("output limit", held, "long output was cut" if held else "not enforced")


async def memory_limit(sandbox: Sandbox) -> Finding:
    # `tail` holds a whole line in memory.
    hog = f"{{ head -c {2 * SMALL.memory_mb * MIB} /dev/zero; sleep 1; }} | tail > /dev/null"
    held = not (await sandbox.run(hog)).ok
    return Finding("memory limit", held, "a process over it was stopped" if held else "not enforced")


async def disk_limit(sandbox: Sandbox) -> Finding:
    hog = f"head -c {2 * SMALL.disk_mb * MIB} /dev/zero > big; s=$?; rm big; exit $s"
    held = not (await sandbox.run(hog)).ok
    return Finding("disk limit", held, "a file over it could not be written" if held else "not enforced")


async def process_limit(sandbox: Sandbox) -> Finding:
    result = await sandbox.run(
        f"sh -c 'for i in $(seq {3 * SMALL.processes}); do sleep 5 >&- 2>&- & done'", timeout=5
    )
    return Finding("process limit", not result.ok, "not enforced" if result.ok else "a fork over it failed")


PROBES: list[Callable[[Sandbox], Awaitable[Finding]]] = [
    isolation,
    time_limit,
    output_limit,
    memory_limit,
    disk_limit,
    process_limit,
]


async def examine(backend: Backend, image: Image) -> list[Finding]:
    """The first finding says whether a sandbox starts at all."""
    try:
        backend.check()
        spec, prepared = SandboxSpec(image, SMALL), await backend.prepare(image)
        began = time.monotonic()
        async with await backend.start(spec, prepared) as sandbox:
            pinned = f"image {prepared.digest[:19]}" if prepared.digest else "the host image (unpinned)"
            findings = [Finding("start", True, f"{(time.monotonic() - began) * 1000:.0f} ms, on {pinned}")]
            findings += [await probe(sandbox) for probe in PROBES]
    except (SandboxError, SandboxWrecked) as error:
        return [Finding("start", False, str(error))]
    return findings + backend.findings()
