"""The second phase: a task's tests on a snapshot, in a sandbox of their own."""

import asyncio
from dataclasses import replace

from gymwright.core.errors import Breakage
from gymwright.sandbox import Sandbox, SandboxWrecked, Snapshot
from gymwright.sandbox.command import KILLED
from gymwright.sandbox.errors import BadSnapshot
from gymwright.tasks.contents import pack_tests, test_pins
from gymwright.tasks.prepared import PreparedTask, seeded
from gymwright.tasks.rewards import REWARD_FILES, NoReward, Score, read_score
from gymwright.tasks.services import NotReady, require, wait_until_healthy
from gymwright.tasks.task import Step

TERMINATED = 143
EVIDENCE_BYTES = 4000


async def grade_once(prepared: PreparedTask, step: Step, state: Snapshot, seed: int | None) -> Score:
    """Raises `NoReward` where the snapshot may be to blame, and `SandboxError` where it cannot be."""
    tests = await asyncio.to_thread(_tests, prepared, step)
    try:
        async with await start_grader(prepared, step, seed, state, tests) as sandbox:
            return await _run_tests(prepared, step, sandbox)
    except (SandboxWrecked, BadSnapshot) as error:
        raise NoReward(str(error)) from error


async def start_grader(
    prepared: PreparedTask, step: Step, seed: int | None, state: Snapshot, *tests: Snapshot
) -> Sandbox:
    """With the task's service running, if it has one. Raises `NoReward` if that does not come up."""
    grading, restart = step.grading, prepared.task.config.gymwright.restart
    spec, image = seeded(grading.spec, seed), prepared.images[grading.spec.image]
    tree = state if grading.hand_over == "tree" else None
    sandbox = await prepared.backend.start_grader(spec, image, tests if tree else [state, *tests], tree)
    sandbox.user = grading.user or image.own_user
    try:
        if restart:
            await require(sandbox, "the restart command", restart, grading.seconds, image.own_user)
            await wait_until_healthy(sandbox, grading.healthcheck, image.own_user)
    except BaseException as error:
        await sandbox.close()
        if isinstance(error, NotReady):
            raise NoReward(str(error)) from error
        raise
    return sandbox


async def _run_tests(prepared: PreparedTask, step: Step, sandbox: Sandbox) -> Score:
    grading, own = step.grading, prepared.task.config.gymwright
    script = "/tests/test.sh" if grading.tests else "chmod +x /tests/test.sh 2> /dev/null; /tests/test.sh"
    result = await sandbox.run(script, timeout=grading.seconds, output_bytes=EVIDENCE_BYTES)
    await sandbox.stop()
    try:
        if result.timed_out:
            raise NoReward(f"the tests took longer than {grading.seconds:g} s")
        if result.exit_code == KILLED:  # any reward that it wrote was a default
            raise NoReward("the tests were killed")
        score = replace(read_score(await sandbox.snapshot(REWARD_FILES), own.reward_key), output=result.text)
        if result.exit_code == TERMINATED:
            # A script that ends by stopping its own server always seems so.
            terminated = NoReward("the tests were terminated")
            terminated.doubtful = score
            raise terminated
        return score
    except NoReward as failure:
        failure.output = result.text
        raise


def _tests(prepared: PreparedTask, step: Step) -> Snapshot:
    tests = pack_tests(step.grading.tests)
    check_locked_tests(prepared)
    return tests


def check_locked_tests(prepared: PreparedTask) -> None:
    if prepared.locked_tests is not None and test_pins(prepared.task) != prepared.locked_tests:
        raise Breakage(f"the tests of {prepared.task.name} are locked, and have changed during the run")
