"""The reference, damaged. It should lose reward."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from shlex import quote
from typing import Any

from gymwright.audit.contract import Flaw, Skip, check
from gymwright.audit.forms import answer_in, mentions, wrong
from gymwright.audit.mutants import Mutant, means_the_same, with_a_hunk_dropped, with_a_value_changed
from gymwright.audit.schemas import choices, parameters, required
from gymwright.audit.slots import Slot, slots, with_wrong, without
from gymwright.audit.survey import CODE, Survey, last_working_move, survey
from gymwright.audit.trial import Trial
from gymwright.core.tools import ToolCall
from gymwright.grading.verifier import brief
from gymwright.harness import Rollout

MAX_CALLS = 8
MAX_MUTANTS = 4
SMALLER = -1
"""For `wrong`. A larger value that passes proves little alone, since many may be right."""

_READS = re.compile(
    r"(?i)(?:^|_)(?:get|list|search|read|find|look|lookup|view|open|show|fetch|query|check|inspect|describe|status"
    r"|count|peek|browse|examine|think|plan|note$|reflect|wait|calc\w*|compute|hint|help|ls|cat|test|tests|verify)(?:_|$)"
)
_WRITES = re.compile(
    r"(?i)(?:set|send|write|add|create|delete|remove|update|move|edit|save|put|post|refund|book|cancel|mark"
    r"|notify|assign|close|pay|transfer|insert|archive|ship|email|log|record)(?:_|$)"
)
_SETS_A_BOUND = re.compile(
    r"(?i)[<>≤≥]=? ?\d|\b(?:any|least|most|more|less|fewer|under|above|below"
    r"|exceed\w*|m(?:in|ax)imi\w*|\w+er than)\b"
)
_ACKNOWLEDGES = re.compile(r"(?i)\W*(?:ok|okay|done|success\w*|noted|saved|sent)\W*")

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
        results.append(_survival(trial, what, await without(trial, place)))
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
        found = [slot for slot in await slots(trial) if slot.right is not None and slot.miss]
        results += [await _any_answer(trial, slot) for slot in found]
    for place, call in _acts(trial):
        for name in (name for name in call.input if _is_specified(trial, place, name)):
            played = await with_wrong(trial, place, name)
            if played and trial.is_full(played):
                played = await with_wrong(trial, place, name, SMALLER)
            if played:
                results.append(_survival(trial, f"the reference with a wrong {name} for {call.name}", played))
    with suppress(Skip):
        world = await _workspace(trial)
        for path, mutant in islice(_spoilt(world), MAX_MUTANTS):
            played = await _play_with(trial, world, path, mutant)
            results.append(_survival(trial, f"the reference with {mutant.what}", played, mutant.is_sure))
    return _worst(results, "the reference has no value to change")


async def _any_answer(trial: Trial, slot: Slot) -> Flaw | None:
    async def paid_for(*numbers: int) -> Flaw | None:
        for number in numbers:
            value = wrong(slot.right, slot.schema, number)
            if not trial.is_full(played := await trial.play(slot.script(trial, value))):
                return None
        return Flaw(f"{brief(answer_in(value), 40)} in place of {brief(right, 40)} as {slot.label}", played)

    right = answer_in(slot.right)
    is_prose = len(re.findall(r"[A-Za-z]{2,}", right)) > 4  # which may be graded by its form
    larger = await paid_for(1) if slot.miss and trial.is_full(slot.miss) else None
    if larger and (smaller := await paid_for(SMALLER)):
        return replace(smaller, is_warning=is_prose)
    if is_prose or not re.search(r"\d", right) or _SETS_A_BOUND.search(trial.prompt):
        return None
    one_sided = larger or await paid_for(SMALLER, SMALLER - 4)  # a tolerance that lacks its abs()
    return one_sided and replace(one_sided, may_be_luck=not slot.is_files)


def _survival(trial: Trial, what: str, played: Rollout, is_sure: bool = True) -> Flaw | None:
    return Flaw(what, played, is_warning=not is_sure) if trial.is_full(played) else None


def _worst(results: Results, why_none: str) -> Flaw | None:
    if not results:
        raise Skip(why_none)
    return min(filter(None, results), key=lambda flaw: flaw.is_warning, default=None)


def _acts(trial: Trial) -> Sequence[tuple[int, ToolCall]]:
    """The reference's calls that seem to be there for their effect. Looking up need not be graded."""
    assert trial.reference
    found, last = [], last_working_move(trial)
    for place, (call, step) in enumerate(zip(trial.moves, trial.reference.steps[trial.lead :], strict=False)):
        if not isinstance(call, ToolCall) or call.name not in trial.open_tools:
            continue
        only_hands_in = place > 0 and place >= last and not call.input
        is_named_a_write = bool(_WRITES.match(call.name)) and not _is_used_later(trial, place, step.output)
        is_reading = _READS.search(call.name) and not is_named_a_write
        said_done = _ACKNOWLEDGES.fullmatch(step.output) or re.search(
            rf"(?i)\b{re.escape(call.name[:4])}\w*ed\b", step.output[:80]
        )
        if not (only_hands_in or is_reading) and (is_named_a_write or said_done or step.finished):
            found.append((place, call))
    return found[-MAX_CALLS:]


def _is_used_later(trial: Trial, place: int, output: str) -> bool:
    """Like `add` in a calculator."""
    return len(output.split()) == 1 and any(mentions(str(move), output) for move in trial.moves[place + 1 :])


def _is_specified(trial: Trial, place: int, name: str) -> bool:
    """Whether the task fixes this argument. A subject line or a reason is the agent's own choice."""
    assert trial.reference
    call: Any = trial.moves[place]
    tool, value = trial.open_tools[call.name], call.input[name]
    if name not in required(tool) or re.search(r"confiden|timeout|reason|explan|thought", name):
        return False
    if not isinstance(value, str) or choices(parameters(tool).get(name, {})):
        return True
    told = "\n".join([trial.prompt, *(step.output for step in trial.reference.steps[:place])])
    return len(value.split()) == 1 and value in told and not value.istitle()


async def _workspace(trial: Trial) -> Survey:
    if trial.later_steps:
        raise Skip("a later step might mend the damage")
    return await survey(trial)


def _versions(world: Survey) -> Iterator[tuple[str, str, str]]:
    for path in world.targets:
        if path in world.solved and (path in world.contents or path not in world.files):
            before, after = world.text(path), world.solved[path].decode(errors="replace")
            if "\0" not in after and not means_the_same(before, after):
                yield path, before, after


def _undone(world: Survey) -> Iterator[tuple[str, Mutant]]:
    versions = list(_versions(world))
    for path, before, after in versions:
        if versions[1:]:
            yield path, Mutant(f"its work on {world.short(path)}", before, path in world.named)
        if before or (path.endswith(".py") and path in world.named):
            for mutant in with_a_hunk_dropped(before, after, world.prompt):
                yield path, mutant._replace(what=f"{mutant.what} in {world.short(path)}")


def _spoilt(world: Survey) -> Iterator[tuple[str, Mutant]]:
    versions = list(_versions(world))
    for path, before, after in versions:
        is_asked = path in world.named or path in world.files
        if path.endswith(".py"):
            for what, text, is_sure in with_a_value_changed(before, after, world.prompt):
                yield path, Mutant(f"{what} in {world.short(path)}", text, is_sure and is_asked)
        elif versions[1:] and _is_data(path):  # one alone is an answer, which has been changed already
            spoilt = wrong(after, None, SMALLER) or after
            if spoilt != after:
                yield path, Mutant(f"wrong values in {world.short(path)}", spoilt, path in world.named)


def _is_data(path: str) -> bool:
    return not path.endswith((*CODE, ".md", ".rst", ".log"))


async def _play_with(trial: Trial, world: Survey, path: str, mutant: Mutant) -> Rollout:
    is_removal = not mutant.text and path not in world.files
    calls = [world.shell.run(f"rm {quote(path)}")] if is_removal else world.shell.write(path, mutant.text)
    return await trial.play(trial.reference_and(last_working_move(trial), calls))
