"""When grading fails, finding out whose fault it is. The agent's must be a number, and ours must not."""

import logging
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial

from gymwright.core.errors import Breakage, one_line
from gymwright.core.outcome import is_full_marks
from gymwright.grading.blame import twice
from gymwright.sandbox import SandboxError, SandboxWrecked, Selection, Snapshot
from gymwright.sandbox.originals import is_cached
from gymwright.tasks.grader import grade_once
from gymwright.tasks.rewards import NoReward, Score
from gymwright.tasks.services import NotReady
from gymwright.tasks.workspace import Workspace

logger = logging.getLogger(__name__)

MAX_PATHS_NAMED = 10


async def grade(workspace: Workspace, state: Snapshot) -> Score:
    """A grader that fails twice, and works on a control, gives the floor. Otherwise it is `Breakage`."""
    try:
        return await _grade_twice(workspace, state)
    except NoReward as failure:
        why, output = str(failure), failure.output
    if workspace.has_solution:  # this is the control
        await explain_shortfall(workspace)
        said = [f"on the reference, {why}", *workspace.notes, _last_words(output)]
        raise Breakage(". ".join(filter(None, said)), "the grader fails on the reference")
    await require_control(workspace)
    workspace.notes.append(f"{why}, twice, and the grader works on a control; so this earns the floor")
    return Score(workspace.prepared.task.config.gymwright.reward_floor, {}, output)


async def _grade_twice(workspace: Workspace, state: Snapshot) -> Score:
    return await twice(partial(grade_once, workspace.prepared, workspace.step, state, workspace.seed))


async def require_control(workspace: Workspace, *, graded: bool = True) -> None:
    """Play the reference, or nothing, afresh up to this step. Raises `Breakage` if that falls short."""
    prepared, task = workspace.prepared, workspace.prepared.task
    what = "the reference" if task.has_reference else "the untouched world"
    cause = f"the {'grader' if graded else 'set-up'} fails on {what} too"
    try:
        async with aclosing(Workspace(prepared, workspace.seed)) as control:
            await control.play_through(workspace.step, solving=task.has_reference)
            if not graded:
                return
            score = await _grade_twice(control, await control.end_state(last=True))
    except (NoReward, NotReady, SandboxWrecked) as failure:
        raise Breakage(
            f"{cause}: {failure}. {_last_words(getattr(failure, 'output', ''))}".strip(), cause
        ) from failure
    if task.has_reference and not is_full(workspace, score):
        raise Breakage(f"the grader failed, and gives the reference only {score.reward:g}", cause)


async def explain_shortfall(workspace: Workspace) -> None:
    """If a reference falls short only because of what was not handed over, say which paths."""
    prepared, step, sandbox = workspace.prepared, workspace.step, workspace.sandbox
    selection = prepared.selection(step)
    with suppress(NoReward, SandboxError, SandboxWrecked):
        everything = await sandbox.snapshot(Selection(["/"]))
        outside = [path for path in everything.changes() if not (selection.takes(path) or is_cached(path))]
        if not outside:
            return
        if selection.whole:
            everything = await sandbox.snapshot(
                replace(selection, paths=[*selection.paths, *outside[:100]], exclude=())
            )
        if is_full(workspace, await _grade_twice(workspace, everything)):
            more = len(outside) - MAX_PATHS_NAMED
            paths = ", ".join(outside[:MAX_PATHS_NAMED]) + (f" and {more} more" if more > 0 else "")
            note = (
                f"the reference falls short only because it wrote outside what is handed over: {paths}. "
                "List what the tests need under `artifacts`, or set [gymwright] hand_over"
            )
            workspace.notes.insert(0, note)
            logger.warning("%s: %s", prepared.task.name, note)


def is_full(workspace: Workspace, score: Score) -> bool:
    return is_full_marks(score.reward, workspace.prepared.task.config.gymwright.reward_maximum)


def _last_words(output: str) -> str:
    return one_line(output)[-300:]
