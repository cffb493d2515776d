"""The first phase: the agent's sandbox, through every step. Tests and the reward channel never enter it."""

import asyncio
from contextlib import suppress

from gymwright.sandbox import Result, Sandbox, SandboxWrecked, Snapshot
from gymwright.tasks.contents import pack_files, pack_solution
from gymwright.tasks.prepared import PreparedTask, seeded
from gymwright.tasks.services import require, run_entrypoint, wait_until_healthy
from gymwright.tasks.task import Step

SOLVE = "/solution/solve.sh"
SETUP_SECONDS = 600
SOLUTION_SECONDS = 3000


class Workspace:
    sandbox: Sandbox
    step: Step

    def __init__(self, prepared: PreparedTask, seed: int | None) -> None:
        self.prepared, self.seed = prepared, seed
        self.notes: list[str] = []
        self.has_solution = False
        self.spent = 0.0
        """Seconds that this step's tools have taken. Waiting for the model is not the agent's doing."""

    async def start(self) -> None:
        prepared, task = self.prepared, self.prepared.task
        self.sandbox = await prepared.backend.start(seeded(task.spec, self.seed), prepared.image)
        if prepared.image.entrypoint:
            await run_entrypoint(self.sandbox, prepared.image.own_user)
        await wait_until_healthy(self.sandbox, task.config.environment.healthcheck, prepared.image.own_user)

    async def begin(self, step: Step) -> None:
        self.step, self.spent = step, 0.0
        self.sandbox.user = step.user or self.prepared.image.own_user
        if step.files:
            image, owner = self.prepared.image, self.prepared.owner
            await self.sandbox.put(await asyncio.to_thread(pack_files, step.files, image.workdir, owner))
            if (step.files / "setup.sh").exists():
                await require(self.sandbox, "setup.sh", "bash setup.sh", SETUP_SECONDS, self.sandbox.user)
        await wait_until_healthy(self.sandbox, step.healthcheck, self.sandbox.user)

    async def play_through(self, last: Step, *, solving: bool) -> None:
        """Start, and go through the steps up to this one with no agent: by the reference, or untouched."""
        await self.start()
        steps = self.prepared.task.steps
        for step in steps[: steps.index(last) + 1]:
            await self.begin(step)
            if solving:
                await self.receive_solution()
                await self.run(SOLVE)

    async def receive_solution(self) -> None:
        assert self.step.solution
        await self.sandbox.put(await asyncio.to_thread(pack_solution, self.step.solution))
        self.has_solution = True

    @property
    def seconds_left(self) -> float:
        return (self.step.seconds or float("inf")) - self.spent

    async def run(self, command: str) -> Result:
        if self.has_solution:  # it does in one command what an agent does in many
            seconds = self.step.seconds or SOLUTION_SECONDS
            result = await self.sandbox.run(command, timeout=seconds, env=self.prepared.task.solution_env)
            if not result.ok:
                self.notes.append(f"solve.sh exited with {result.exit_code}: {result.text[-300:].strip()}")
            return result
        return await self.sandbox.run(
            command, timeout=min(self.sandbox.spec.limits.command_seconds, self.seconds_left)
        )

    async def end_state(self, *, last: bool) -> Snapshot:
        """After the last step every process is dead first. Before it, they are frozen."""
        with suppress(SandboxWrecked):
            for hook in self.step.grading.collect:
                result = await self.sandbox.run(hook.command, timeout=hook.timeout_sec, user=hook.user)
                if not result.ok:
                    self.notes.append(f"the collect hook {hook.command!r} exited with {result.exit_code}")
        if last:
            await self.sandbox.stop()
        snapshot = await self.sandbox.snapshot(self.prepared.selection(self.step))
        self.notes += snapshot.notes
        return snapshot

    async def aclose(self) -> None:
        if hasattr(self, "sandbox"):
            await self.sandbox.close()
