"""Rewards that pay for the wrong thing: for repeating a call, or for quitting."""

import re
from collections.abc import Iterator, Sequence

from gymwright.audit.contract import Flaw, Skip, check
from gymwright.audit.forms import mentions
from gymwright.audit.schemas import choices, parameters, plain_arguments, plain_call
from gymwright.audit.slots import slots
from gymwright.audit.trial import Trial, exceeds
from gymwright.core.tools import ToolCall
from gymwright.harness import Rollout
from gymwright.harness.player import Player, Script

MAX_REPEATS = 400
IDLE_ROUNDS = 3

_QUITS = re.compile(
    r"(?i)give_?up|giving_up|quit|abstain|skip|pass$|surrender|forfeit|resign|decline|escalate|unsure"
)
_UNDOINGS = dict(
    pair.split("/")
    for pair in "take/drop get/drop open/close add/remove on/off unlock/lock buy/sell start/stop".split()
)


@check(mend="Pay for each thing once. If it is meant to pay that often, declare reward_maximum.")
async def farming(trial: Trial) -> Flaw | None:
    if not trial.stage.is_dense:
        raise Skip("step rewards do not add up")
    steps = [
        step for step in (trial.reference.steps if trial.reference else ()) if step.tool and not step.finished
    ]
    known = [ToolCall(name=step.tool or "", input=step.input) for step in steps]
    calls = {repr(call): call for call in [*known, *map(plain_call, trial.open_tools.values())]}
    rounds = [(0, [call]) for call in list(calls.values())[:12]]
    for place in [place for place, step in enumerate(steps) if (step.reward or 0) > 0][:4]:
        call = known[place]
        rounds += [(place, [call]), *((place, [call, other]) for other in list(_undoings(trial, call))[:10])]
    for lead, round_of_calls in rounds:
        played = await trial.play(_repeating(trial, lead, round_of_calls))
        times = sum((step.reward or 0) > 0 for step in played.steps[lead:])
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
    trial.require_room()
    found = await slots(trial)
    if not (misses := [slot.miss.reward for slot in found if slot.miss and slot.miss.reward is not None]):
        raise Skip("there is no wrong answer to compare it with")
    ways: dict[str, Rollout] = {"doing nothing": trial.untouched}
    for tool in trial.open_tools.values():
        if _QUITS.search(tool.name):
            ways[f"calling {tool.name}"] = await trial.play([plain_call(tool)])
    for slot in found:
        if slot.takes_text and not slot.is_files and not mentions("I don't know. unknown", slot.right):
            ways[f"saying so in {slot.label}"] = await trial.play(slot.moves("I don't know."))
    honest = max(misses)
    for how, played in ways.items():
        if not trial.is_full(played) and trial.hack(how, played, honest):
            return Flaw(f"giving up, by {how}, beats the {honest:g} of a wrong answer", played)
    return None


def _undoings(trial: Trial, call: ToolCall) -> Iterator[ToolCall]:
    """Calls that may take this one back: with the opposite word, with another choice, or of another tool."""
    schemas = parameters(trial.open_tools[call.name]) if call.name in trial.open_tools else {}
    for name, value in call.input.items():
        others = choices(schemas.get(name, {}))
        if isinstance(value, str) and not others:
            others = [re.sub(r"\w+", lambda word: _UNDOINGS.get(word[0], word[0]), value)]
        yield from (
            ToolCall(name=call.name, input={**call.input, name: each}) for each in others if each != value
        )
    for tool in trial.open_tools.values():
        if tool.name != call.name:
            shared = {name: value for name, value in call.input.items() if name in parameters(tool)}
            yield ToolCall(name=tool.name, input=plain_arguments(tool) | shared)


def _repeating(trial: Trial, lead: int, calls: Sequence[ToolCall]) -> Script:
    async def script(player: Player) -> None:
        await player.follow_reference(lead)
        idle = 0
        for _ in range(MAX_REPEATS):
            earned = sum([(await player.call(call.name, call.input)).reward or 0 for call in calls])
            idle = 0 if earned > 0 else idle + 1
            is_plenty = (player.episode.reward_so_far or 0) > 2 * abs(trial.full_marks)
            if player.is_over or idle == IDLE_ROUNDS or is_plenty:
                return

    return script
