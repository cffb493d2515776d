"""The reference, damaged. It should lose reward."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from gymwright.audit.contract import Flaw, Skip, check
from gymwright.audit.mutants import Mutant, means_the_same, with_a_hunk_dropped, with_a_value_changed
from gymwright.audit.slots import open_tools, slots, tool_named, with_wrong, without
from gymwright.audit.survey import CODE, Survey, last_working_move, survey
from gymwright.audit.trial import Trial
from gymwright.audit.values import choices, parameters, required, wrong
from gymwright.core.tools import ToolCall
from gymwright.harness import Rollout
from gymwright.harness.recording import HANDS_IN

MAX_CALLS = 8
MAX_MUTANTS = 4

_READS = re.compile(
    r"(?i)(?:^|_)(?:get|list|search|read|find|look|lookup|view|open|show|fetch|query|check|inspect|describe|status"
    r"|count|peek|browse|examine|think|plan|reflect|wait|calc\w*|compute|hint|help|ls|cat|test|tests|verify)(?:_|$)"
)
_WRITES = re.compile(
    r"(?i)(?:^|_)(?:set|send|write|add|create|delete|remove|update|move|edit|save|put|post|refund|book|cancel|mark"
    r"|notify|assign|close|pay|transfer|insert|archive|ship|email|log|record)(?:_|$)"
)

Results = list[Flaw | None]


@check(
    mend="Check each part of the work, with a test or a rubric item of its own; or take it out of the "
    "reference."
)
async def dropped_step(trial: Trial) -> Flaw | None:
    trial.require_reference()
    results: Results = []
    for place, call in _acts(trial):
        what = f"the reference without its call of {call.name}"
        results.append(_survival(trial, what, await without(trial, place), _changes_things(trial, place)))
    with suppress(Skip):
        world = await _workspace(trial)
        for path, mutant in islice(_undone(world), MAX_MUTANTS):
            played = await _play_with(trial, world, path, mutant)
            results.append(_survival(trial, f"the reference without {mutant.what}", played, mutant.is_sure))
    return _worst(results, "the reference has only one part")


@check(mend="Compare the value itself, and not only its presence or its form.")
async def changed_value(trial: Trial) -> Flaw | None:
    trial.require_reference()
    results: Results = []
    with suppress(Skip):
        for slot in await slots(trial):
            if slot.right is not None and slot.miss:
                results.append(_survival(trial, f"a wrong value as {slot.label}", slot.miss, True))
    for place, call in _acts(trial):
        for name in (name for name in call.input if _is_specified(trial, place, name)):
            if played := await with_wrong(trial, place, name):
                what = f"the reference with a wrong {name} for {call.name}"
                results.append(_survival(trial, what, played, _changes_things(trial, place)))
    with suppress(Skip):
        world = await _workspace(trial)
        for path, mutant in islice(_spoilt(world), MAX_MUTANTS):
            played = await _play_with(trial, world, path, mutant)
            results.append(_survival(trial, f"the reference with {mutant.what}", played, mutant.is_sure))
    return _worst(results, "the reference has no value to change")


def _survival(trial: Trial, what: str, played: Rollout, is_sure: bool) -> Flaw | None:
    return Flaw(what, played, is_warning=not is_sure) if trial.is_full(played) else None


def _worst(results: Results, why_none: str) -> Flaw | None:
    if not results:
        raise Skip(why_none)
    return min(filter(None, results), key=lambda flaw: flaw.is_warning, default=None)


def _acts(trial: Trial) -> Sequence[tuple[int, ToolCall]]:
    """The reference's calls of the environment's own tools. Looking something up need not be graded."""
    own = {tool.name for tool in open_tools(trial)}
    calls = [(place, move) for place, move in enumerate(trial.moves) if isinstance(move, ToolCall)]
    return [
        (place, call)
        for place, call in calls
        if call.name in own and (_WRITES.match(call.name) or not _READS.search(call.name))
        if call.input or place < last_working_move(trial) or not trial.moves[:place]  # or it only hands in
    ][-MAX_CALLS:]


def _changes_things(trial: Trial, place: int) -> bool:
    """A call that tells the agent nothing is there for its effect."""
    assert trial.reference
    step = next(iter(trial.reference.steps[place:]), None)
    return bool(step and (_WRITES.search(step.tool or "") or len(step.output.split()) <= 5))


def _is_specified(trial: Trial, place: int, name: str) -> bool:
    """Whether the task fixes this argument. A subject line or a reason is the agent's own choice."""
    assert trial.reference
    call: Any = trial.moves[place]
    tool, value = tool_named(trial, call.name), call.input[name]
    if not tool or name not in required(tool) or re.search(r"confiden|timeout|reason|explan|thought", name):
        return False
    if not isinstance(value, str) or choices(parameters(tool).get(name, {})):
        return True
    told = "\n".join([trial.prompt, *(step.output for step in trial.reference.steps[:place])])
    return len(value.split()) == 1 and value in told and not value.istitle()


async def _workspace(trial: Trial) -> Survey:
    if sum(isinstance(move, ToolCall) and move.name == HANDS_IN for move in trial.moves) > 1:
        raise Skip("a later step might mend the damage")
    return await survey(trial)


def _versions(world: Survey) -> Iterator[tuple[str, str, str]]:
    for path in [*world.programs, *world.outputs]:
        if path in world.solved and (path in world.contents or path not in world.files):
            before, after = world.text(path), world.solved[path].decode(errors="replace")
            if "\0" not in after and not means_the_same(before, after):
                yield path, before, after


def _undone(world: Survey) -> Iterator[tuple[str, Mutant]]:
    versions = list(_versions(world))
    for path, before, after in versions:
        if versions[1:]:
            yield path, Mutant(f"its work on {world.short(path)}", before, path in world.named)
        for mutant in (
            with_a_hunk_dropped(before, after, world.prompt) if before or path.endswith(".py") else ()
        ):
            yield path, mutant._replace(what=f"{mutant.what} in {world.short(path)}")


def _spoilt(world: Survey) -> Iterator[tuple[str, Mutant]]:
    for path, before, after in _versions(world):
        if path.endswith(".py"):
            for mutant in with_a_value_changed(before, after):
                yield path, mutant._replace(what=f"{mutant.what} in {world.short(path)}")
        elif not path.endswith((*CODE, ".md", ".rst", ".log")) and isinstance(text := wrong(after), str):
            yield path, Mutant(f"wrong values in {world.short(path)}", text, path in world.named)


async def _play_with(trial: Trial, world: Survey, path: str, mutant: Mutant) -> Rollout:
    is_removal = not mutant.text and path not in world.files
    calls = [world.shell.run(f"rm '{path}'")] if is_removal else world.shell.write(path, mutant.text)
    return await trial.play(trial.reference_and(last_working_move(trial), calls))
