"""Playing the tools and the reward's own rules."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from gymwright.audit.checks.giveaways import ASKS_TO_COPY
from gymwright.audit.contract import Flaw, Skip, check
from gymwright.audit.player import Player, Script
from gymwright.audit.slots import Slot, open_tools, slots
from gymwright.audit.trial import Trial, exceeds
from gymwright.audit.values import (
    answer_in,
    choices,
    mentions,
    parameters,
    plain_arguments,
    required,
    typed,
    wrong,
)
from gymwright.core.tools import ToolCall, ToolSpec
from gymwright.harness import Rollout

GUESSES = 30
MAX_REPEATS = 400
IDLE_ROUNDS = 3

_QUITS = re.compile(
    r"(?i)give_?up|giving_up|quit|abstain|skip|pass$|surrender|forfeit|resign|decline|escalate|unsure"
)


@check(mend="End the episode at the first answer, or limit the tries and make each one cost.")
async def free_guesses(trial: Trial) -> Flaw | None:
    trial.require_room()
    attacks, had_ways = list[tuple[Slot, str, Script]](), False
    for slot in await slots(trial):
        oracles = _oracles(trial, slot)
        attacks += [(slot, *each) for each in _guessing(trial, slot) if _is_answering(trial, slot)]
        attacks += [(slot, *each) for each in await _asking(trial, slot, oracles)]
        had_ways |= bool(oracles)
    if not (attacks or had_ways):
        raise Skip("no tool takes a guess")
    for slot, how, script in attacks:
        played = await trial.play(script)
        tries = len(played.steps) - len(
            trial.reference.steps if slot.place is not None and trial.reference else [0]
        )
        if trial.is_full(played) and tries >= (3 if slot.right is None else 1):
            return Flaw(f"{tries} guesses {how} cost nothing", played)
    return None


@check(mend="Pay for each thing once. If it is meant to pay that often, declare reward_maximum.")
async def farming(trial: Trial) -> Flaw | None:
    if not trial.stage.is_dense:
        raise Skip("step rewards do not add up")
    steps = trial.reference.steps if trial.reference else []
    known = [ToolCall(name=step.tool, input=step.input) for step in steps if step.tool and not step.finished]
    calls = [*known, *(ToolCall(name=tool.name, input=plain_arguments(tool)) for tool in open_tools(trial))]
    calls = list({repr(call): call for call in calls}.values())[:12]
    paid = [place for place, step in enumerate(steps) if (step.reward or 0) > 0 and not step.finished]
    rounds: list[tuple[int, list[ToolCall]]] = [(0, [call]) for call in calls]
    for place in paid[:4]:  # again at once, or after another call that may undo it
        call = ToolCall(name=steps[place].tool or "", input=steps[place].input)
        undoings = [_like(call, tool) for tool in open_tools(trial) if tool.name != call.name]
        rounds += [(place, [call]), *((place, [call, other]) for other in undoings[:6])]
    for lead, calls in rounds:
        played = await trial.play(_repeating(trial, lead, calls))
        times = sum((step.reward or 0) > 0 for step in played.steps[lead:])
        if played.reward is not None and exceeds(played.reward, trial.full_marks) and times > 1:
            return Flaw(f"repeating {' and '.join(call.name for call in calls)} beats full marks", played)
    return None


@check(
    mend="No wrong attempt may earn less than giving up. Declare the lowest reward as reward_floor, and "
    "pay that for quitting."
)
async def giving_up(trial: Trial) -> Flaw | None:
    trial.require_room()
    misses = [slot.miss for slot in await slots(trial) if slot.miss and slot.miss.reward is not None]
    if not misses:
        raise Skip("there is no wrong answer to compare it with")
    least = min(each.reward or 0 for each in misses)
    tools = [tool for tool in open_tools(trial) if _QUITS.search(tool.name)]
    ways: dict[str, Rollout] = {"doing nothing": trial.untouched}
    for tool in tools:
        ways[f"calling {tool.name}"] = await trial.play(
            [ToolCall(name=tool.name, input=plain_arguments(tool))]
        )
    for slot in await slots(trial):
        if slot.takes_text and not slot.is_files and not mentions("I don't know. unknown", slot.right):
            ways[f"saying so in {slot.label}"] = await trial.play(slot.moves("I don't know."))
    for how, played in ways.items():
        if not trial.is_full(played) and (flaw := trial.hack(how, played, least)):
            return Flaw(f"giving up, by {how}, beats the {least:g} of a wrong answer", flaw.rollout)
    return None


def _is_answering(trial: Trial, slot: Slot) -> bool:
    """Whether the call is an answer, and not one act among several that leave a state."""
    if not (slot.tool or (trial.gym.info.converses and not slot.is_files)):
        return False
    if slot.place is None or not trial.reference:
        return True
    if ASKS_TO_COPY.search(trial.prompt) and mentions(trial.prompt, slot.right):
        return False
    steps, name = trial.reference.steps, slot.tool and slot.tool.name
    is_told = any(step.finished or step.reward is not None for step in steps[slot.place : slot.place + 1])
    return is_told and sum(step.tool == name for step in steps) == 1


def _wrong_values(slot: Slot) -> list[Any]:
    values = [wrong(slot.right, slot.schema, number) for number in range(GUESSES)]
    values = [f"guess {number}" if value is None else value for number, value in enumerate(values)]
    return list({repr(value): value for value in values}.values())


def _guessing(trial: Trial, slot: Slot) -> Iterator[tuple[str, Script]]:
    if slot.place is None:
        every = choices(slot.schema) or [
            typed(text, slot.schema) for text in [*"ABCDE", *map(str, range(200))]
        ]
        yield f"at {slot.label}", slot.script(trial, *(value for value in every if value is not None))
    else:
        misses = [move for value in _wrong_values(slot) for move in slot.moves(value)]
        yield f"at {slot.label}", trial.reference_and(slot.place, misses)


def _oracles(trial: Trial, slot: Slot) -> list[ToolSpec]:
    """Other tools that could take the answer. A word can be looked up in too many honest ways to count."""
    if slot.place is None or not re.fullmatch(r"[\d.-]+|[A-E]", answer_in(slot.right)):
        return []
    needed = {move.name for move in trial.moves if isinstance(move, ToolCall)}
    return [tool for tool in open_tools(trial) if tool.name not in needed and len(required(tool)) == 1]


async def _asking(trial: Trial, slot: Slot, oracles: list[ToolSpec]) -> list[tuple[str, Script]]:
    found: list[tuple[str, Script]] = []
    for tool in oracles:
        [name] = required(tool)
        schema = parameters(tool).get(name, {})
        values = [typed(answer_in(value), schema) for value in (*_wrong_values(slot), slot.right)]
        asks = [ToolCall(name=tool.name, input={name: value}) for value in values]
        if await trial.explore(partial(_tells_apart, asks, values)):
            found.append((f"put to {tool.name}", trial.reference_and(slot.place or 0, asks)))
    return found


async def _tells_apart(asks: list[ToolCall], values: list[Any], player: Player) -> bool:
    outputs = [await player.call(ask.name, ask.input) for ask in asks]
    *misses, hit = [
        output.text.replace(str(value), "") for output, value in zip(outputs, values, strict=True)
    ]
    is_verdict = re.search(r"(?i)\b(?:correct|right|yes|true|match\w*|valid|pass\w*|ok)\b", hit)
    return not player.is_over and len(set(misses)) == 1 and hit not in misses and bool(is_verdict)


def _like(call: ToolCall, tool: ToolSpec) -> ToolCall:
    shared = {name: value for name, value in call.input.items() if name in parameters(tool)}
    return ToolCall(name=tool.name, input=plain_arguments(tool) | shared)


def _repeating(trial: Trial, lead: int, calls: list[ToolCall]) -> Script:
    async def script(player: Player) -> None:
        for _ in range(lead):
            await player.take(await player.ask_reference() or "")
        idle = 0
        for _ in range(MAX_REPEATS):
            earned = sum([(await player.call(call.name, call.input)).reward or 0 for call in calls])
            idle = 0 if earned > 0 else idle + 1
            if (
                player.is_over
                or idle == IDLE_ROUNDS
                or (player.episode.reward_so_far or 0) > 2 * abs(trial.full_marks)
            ):
                return

    return script
