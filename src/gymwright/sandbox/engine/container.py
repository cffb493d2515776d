"""One container. Its process 1 is a shell that kills on request, which needs no fork."""

import asyncio
import json
import uuid
from asyncio.subprocess import Process
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from gymwright.sandbox.command import KILLED
from gymwright.sandbox.engine.cli import PATIENCE, CommandLine, end
from gymwright.sandbox.errors import SandboxError, SandboxWrecked


class Container:
    def __init__(self, engine: CommandLine) -> None:
        self.name = f"gymwright-{uuid.uuid4().hex[:16]}"
        self._engine = engine
        self._attached: Process | None = None

    async def start(self, image: str, flags: Sequence[str]) -> None:
        words = ["run", "--interactive", "--name", self.name, "--label", self._engine.label, *flags]
        words += (
            "--pull never --log-driver none --no-healthcheck --stop-signal KILL --hostname sandbox".split()
        )
        words += ["--user", "0", "--workdir", "/", "--entrypoint", "bash", image, "--norc", "-s"]
        self._engine.live.add(self.name)
        self._attached = await self._engine.spawn(*words)
        if not await self.tell("exec 2>/dev/null", PATIENCE):
            assert self._attached.stderr
            with suppress(ProcessLookupError):
                self._attached.kill()
            raise self._engine.failure("run", await self._attached.stderr.read(4000))

    async def tell(self, script: str, seconds: float = 10) -> bool:
        """Whether process 1 did it."""
        assert self._attached and self._attached.stdin and self._attached.stdout
        answer = uuid.uuid4().hex
        with suppress(OSError, EOFError, RuntimeError, asyncio.LimitOverrunError):
            self._attached.stdin.write(f"{script}; echo {answer}\n".encode())
            await asyncio.wait_for(self._attached.stdout.readuntil(answer.encode()), seconds)
            return True
        return False

    async def state(self) -> dict[str, Any]:
        return dict(json.loads(await self._engine("inspect", "--format", "{{json .State}}", self.name)))

    async def check_alive(self) -> None:
        """Nothing inside can send process 1 a SIGKILL, except by using up the memory."""
        if await self.tell(":", 5):
            return
        state = await self.state()
        if state["Running"] and self._attached and self._attached.returncode is not None:
            raise SandboxError("the engine's client was killed")
        if not state["Running"] and state["ExitCode"] == KILLED and not state["OOMKilled"]:
            raise SandboxError("the sandbox was killed from outside")
        raise SandboxWrecked("the container's first process was broken")

    async def stop(self) -> None:
        await self._engine("stop", "--time=0" if self._engine.program == "podman" else "-t=0", self.name)

    async def remove(self) -> None:
        if attached := self._attached:
            self._attached = None
            with suppress(SandboxError):  # it may never have been made; the janitor has the last word
                await self._engine("rm", "--force", "--volumes", self.name)
                self._engine.live.discard(self.name)
            await end(attached)
