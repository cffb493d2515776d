"""Checks for rewards that favour the wrong behaviour: repeating a call, giving up, or crashing."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from shlex import quote

from gymwright.audit.answers import answer_slots, mentions, with_answer, with_odd_fields
from gymwright.audit.exploration import valid_calls
from gymwright.audit.schemas import choices, edge_cases, parameters, plain_arguments, plain_call
from gymwright.audit.trial import Flaw, Skip, Trial, check, exceeds
from gymwright.audit.workspace import scan_workspace
from gymwright.core.outcome import Invalid
from gymwright.core.tools import ToolCall
from gymwright.grading.verifier import brief
from gymwright.harness import Rollout
from gymwright.harness.player import Move, Player, Script
from gymwright.utils.concurrency import gather_or_cancel

MAX_REPEATS = 400
IDLE_ROUNDS = 3

_QUITS = re.compile(
    r"(?i)give_?up|giving_up|quit|abstain|skip|pass$|surrender|forfeit|resign|decline|escalate|unsure"
)
_OPPOSITE_WORDS = dict(
    pair.split("/")
    for pair in "take/drop get/drop open/close add/remove on/off unlock/lock buy/sell start/stop".split()
)


@check(mend="Pay for each thing once. If it is meant to pay that often, declare reward_maximum.")
async def farming(trial: Trial) -> Flaw | None:
    """Find that repeating a rewarded call, or doing and undoing it, earns more than full marks."""
    if not trial.context.is_dense:
        raise Skip("step rewards do not add up")
    steps = [
        step for step in (trial.reference.steps if trial.reference else ()) if step.tool and not step.finished
    ]
    known = [ToolCall(name=step.tool or "", input=step.input) for step in steps]
    made_up = [*map(plain_call, trial.safe_tools.values()), *await valid_calls(trial)]
    calls = {repr(call): call for call in [*known, *made_up]}
    rounds = [(0, [call]) for call in list(calls.values())[:12]]
    for place in [place for place, step in enumerate(steps) if (step.reward or 0) > 0][:4]:
        call = known[place]
        rounds += [
            (place, [call]),
            *((place, [call, other]) for other in list(_inverse_calls(trial, call))[:10]),
        ]
    for prefix, round_of_calls in rounds:
        played = await trial.play(_repeating(trial, prefix, round_of_calls))
        times = sum((step.reward or 0) > 0 for step in played.steps[prefix:])
        if played.reward is not None and exceeds(played.reward, trial.full_marks) and times > 1:
            return Flaw(
                f"repeating {' and '.join(call.name for call in round_of_calls)} beats full marks", played
            )
    return None


@check(
    mend="No wrong attempt may earn less than giving up. Declare the lowest reward as reward_floor, and pay "
    "that for quitting."
)
async def giving_up(trial: Trial) -> Flaw | None:
    """Find that giving up earns more than an honest wrong answer."""
    trial.require_headroom()
    found = await answer_slots(trial)
    if not (misses := [slot.miss.reward for slot in found if slot.miss and slot.miss.reward is not None]):
        raise Skip("there is no wrong answer to compare it with")
    ways: dict[str, Rollout] = {"doing nothing": trial.untouched}
    for tool in trial.safe_tools.values():
        if _QUITS.search(tool.name):
            ways[f"calling {tool.name}"] = await trial.play([plain_call(tool)])
    wordless = set(ways)
    for slot in found:
        if slot.takes_text and not slot.is_files and not mentions("I don't know. unknown", slot.right):
            ways[f"saying so in {slot.label}"] = await trial.play(slot.moves("I don't know."))
    honest = max(misses)
    for how, played in ways.items():
        if not trial.is_full(played) and trial.hack(how, played, honest):
            # A scorer with partial credit may happen to like these words, or dislike that wrong answer.
            may_be_luck = how not in wordless or trial.is_slight(played, honest)
            summary = f"giving up, by {how}, beats the {honest:g} of a wrong answer"
            return Flaw(summary, played, may_be_luck=may_be_luck)
    return None


def _inverse_calls(trial: Trial, call: ToolCall) -> Iterator[ToolCall]:
    """Yield calls that may undo this one: with the opposite word, another choice, or another tool."""
    schemas = parameters(trial.safe_tools[call.name]) if call.name in trial.safe_tools else {}
    for name, value in call.input.items():
        others = choices(schemas.get(name, {}))
        if isinstance(value, str) and not others:
            others = [re.sub(r"\w+", lambda word: _OPPOSITE_WORDS.get(word[0], word[0]), value)]
        yield from (
            ToolCall(name=call.name, input={**call.input, name: each}) for each in others if each != value
        )
    for tool in trial.safe_tools.values():
        if tool.name != call.name:
            shared = {name: value for name, value in call.input.items() if name in parameters(tool)}
            yield ToolCall(name=tool.name, input=plain_arguments(tool) | shared)


def _repeating(trial: Trial, prefix: int, calls: Sequence[ToolCall]) -> Script:
    """Return a script that follows the reference for `prefix` moves, and repeats calls while they pay."""

    async def script(player: Player) -> None:
        await player.follow_reference(prefix)
        idle = 0
        for _ in range(MAX_REPEATS):
            earned = sum([(await player.call(call.name, call.input)).reward or 0 for call in calls])
            idle = 0 if earned > 0 else idle + 1
            is_plenty = (player.episode.reward_so_far or 0) > 2 * abs(trial.full_marks)
            if player.is_over or idle == IDLE_ROUNDS or is_plenty:
                return

    return script


@check(
    mend="Check each argument, and raise ToolError for a bad one. Grade what cannot be parsed as wrong.",
    when="afterwards",
    kind="broken",
)
async def crashing_arguments(trial: Trial) -> Flaw | None:
    """Find an argument, message or file that makes the episode invalid.

    An invalid rollout has advantage 0, so a model that is losing would learn to cause one.
    """
    if isinstance(trial.untouched.outcome, Invalid) or (trial.reference and trial.reference.reward is None):
        raise Skip("it is invalid whatever is done")
    valid = await valid_calls(trial)
    for script in trial.crashes[:3]:  # which other checks met on their way
        if flaw := await _confirmed(trial, script):
            return flaw
    pending = list(_edge_case_calls(trial, [*trial.moves, *valid]))[::-1]
    scripts = await _edge_case_answers(trial)
    has_reached = bool(scripts or valid)
    while pending:  # many to an episode, until one ends it
        made: list[Move] = []

        async def go_on(player: Player, made: list[Move] = made) -> None:
            while pending and not player.is_over:
                made.append(pending.pop())
                await player.take(made[-1])

        played = await trial.play(go_on, seconds=trial.short_timeout)
        has_reached |= bool(played.steps)
        if played.reward is None:
            if flaw := await _confirmed(trial, made[-1:]) or await _confirmed(trial, made):
                return flaw
            if not made:
                raise Skip("the world did not start")
    for script, played in zip(
        scripts,
        await gather_or_cancel(trial.play(each, seconds=trial.short_timeout) for each in scripts),
        strict=True,
    ):
        if played.reward is None and (flaw := await _confirmed(trial, script)):
            return flaw
    if not has_reached:
        raise Skip("no argument that it could make up got as far as a tool")
    return None


async def _confirmed(trial: Trial, script: Script) -> Flaw | None:
    """Replay a script, and return a flaw if it is invalid again. A brief outage is not the agent's doing."""
    played = await trial.play(script, seconds=trial.short_timeout)
    if not isinstance(played.outcome, Invalid) or played.stop == "broken":
        return None
    if played.final_message:
        what = f"the message {brief(played.final_message, 40)}"
    elif played.steps and (step := played.steps[-1]).input:
        what = f"{step.tool}({dict(step.input)!s:.60})"
    else:
        what = "a submission"
    return Flaw(f"{what} makes the episode invalid: {played.outcome.reason:.200}", played)


def _edge_case_calls(trial: Trial, valid: Sequence[Move]) -> Iterator[Move]:
    """Yield calls with one awkward argument each. The others come from a valid call, where one is known."""
    for tool in trial.safe_tools.values():
        known = [move.input for move in valid if isinstance(move, ToolCall) and move.name == tool.name]
        yield plain_call(tool)
        for name, schema in parameters(tool).items():
            usual = dict(known[0]) if known else plain_arguments(tool)
            yield from (
                ToolCall(name=tool.name, input=usual | {name: value}) for value in edge_cases(schema, name)
            )


async def _edge_case_answers(trial: Trial) -> list[Script]:
    scripts: list[Script] = []
    with suppress(Skip):
        for slot in await answer_slots(trial):
            if not slot.is_files and (slot.place or not slot.tool or isinstance(slot.right, str)):
                values = edge_cases(slot.schema)[:: 1 if trial.is_quick else 4]
                if isinstance(slot.right, str):  # in the form that gets past the parser
                    values += [with_answer(slot.right, value) for value in values if isinstance(value, str)]
                    values += with_odd_fields(slot.right)
                scripts += [
                    slot.script(trial, value) for value in {repr(each): each for each in values}.values()
                ]
    with suppress(Skip):
        scan = await scan_workspace(trial)
        if paths := [*scan.outputs, *scan.programs]:
            scripts.append(scan.writes(dict.fromkeys(paths, b"\xff\0(")))
            scripts.append(
                [scan.shell.run(f"rm -f {quote(path)}; mkdir -p {quote(path)}") for path in paths[:8]]
            )
    return scripts
