"""Bringing up what a task needs running, and waiting until it is."""

import asyncio
import shlex
import time

from gymwright.sandbox import Sandbox
from gymwright.tasks.config import Healthcheck

ENTRYPOINT_PATIENCE = 10


class NotReady(Exception):
    """A set-up command or a health check failed."""


async def run_entrypoint(sandbox: Sandbox, user: str) -> None:
    """Leave it running. Waits until it starts its command, or ends, or seems to be the service itself."""
    ready = "/dev/shm/.started"
    command = shlex.join([*sandbox.image.entrypoint, "sh", "-c", f": > {ready}; exec sleep infinity"])
    waiting = f"[[ -e {ready} ]] || (( SECONDS >= {ENTRYPOINT_PATIENCE} ))"
    script = f"""{command} < /dev/null > /dev/null 2>&1 &
until {waiting}; do kill -0 $! 2> /dev/null || {{ wait $!; exit; }}; sleep 0.02; done; rm -f {ready}"""
    await require(sandbox, "the image's entrypoint", script, ENTRYPOINT_PATIENCE + 30, user)


async def require(sandbox: Sandbox, what: str, command: str, seconds: float, user: str) -> None:
    result = await sandbox.run(command, timeout=seconds, user=user)
    if not result.ok:
        how = f"took longer than {seconds:g} s" if result.timed_out else f"exited with {result.exit_code}"
        raise NotReady(f"{what} {how}: {result.text[-500:].strip()}".removesuffix(": "))


async def wait_until_healthy(sandbox: Sandbox, check: Healthcheck | None, user: str) -> None:
    """As Docker does: failures count only once the start period is over."""
    if not check:
        return
    counts_from, failures = time.monotonic() + check.start_period_sec, 0
    while True:
        starting = time.monotonic() < counts_from
        try:
            await require(sandbox, "the healthcheck", check.command, check.timeout_sec, user)
            return
        except NotReady:
            failures += not starting
            if not starting and failures >= check.retries:
                raise
        await asyncio.sleep(check.start_interval_sec if starting else check.interval_sec)
