"""Guessing until the answer is right."""

import re
from functools import partial
from typing import Any

from gymwright.audit.checks.giveaways import is_to_be_copied
from gymwright.audit.contract import Flaw, Skip, check
from gymwright.audit.forms import answer_in, mentions, wrong
from gymwright.audit.schemas import choices, parameters, required, typed
from gymwright.audit.slots import Slot, slots
from gymwright.audit.trial import Trial
from gymwright.core.tools import ToolCall, ToolSpec
from gymwright.harness.player import Player

GUESSES = 30

_CHECKS = re.compile(r"(?i)check|verif|valid|guess|try|test")
_SAYS_RIGHT = re.compile(r"(?i)\b(?:correct|right|yes|true|match\w*|valid|pass\w*|ok)\b")


@check(mend="End the episode at the first answer, or limit the tries and make each one cost.")
async def free_guesses(trial: Trial) -> Flaw | None:
    trial.require_room()
    found = await slots(trial)
    attacks = [partial(_at_the_answer, trial, slot) for slot in found if _is_answering(trial, slot)]
    attacks += [partial(_through, trial, slot, tool) for slot in found for tool in _oracles(trial, slot)]
    if not attacks:
        raise Skip("no tool takes a guess")
    for attack in attacks:
        if flaw := await attack():
            return flaw
    return None


def _is_answering(trial: Trial, slot: Slot) -> bool:
    """Whether the call is an answer, and not one act among several that leave a state."""
    if not (slot.tool or (trial.gym.info.converses and not slot.is_files)):
        return False
    if is_to_be_copied(trial.prompt) and mentions(trial.prompt, slot.right):
        return False
    if slot.place is None or not trial.reference:
        return True
    steps, name = trial.reference.steps, slot.tool and slot.tool.name
    is_told = any(step.finished or step.reward is not None for step in steps[slot.place : slot.place + 1])
    return is_told and sum(step.tool == name for step in steps) == 1


async def _at_the_answer(trial: Trial, slot: Slot) -> Flaw | None:
    if slot.right is not None:
        misses = _wrong_values(slot, slot.right)
        played = await trial.play(slot.script(trial, *misses, slot.right))
        is_free = trial.is_full(played)
        return Flaw(f"{len(misses)} wrong guesses at {slot.label} cost nothing", played) if is_free else None
    if options := choices(slot.schema):
        played = await trial.play(slot.script(trial, *options))
        is_free = trial.is_full(played) and len(played.steps) > 1
        return Flaw(f"trying every choice for {slot.label} costs nothing", played) if is_free else None
    guesses = [
        *_wrong_values(slot, typed("987654", slot.schema)),
        *(typed(str(n), slot.schema) for n in range(200)),
    ]
    played = await trial.play(slot.script(trial, *guesses))
    if len(played.steps) <= GUESSES or any((step.reward or 0) < 0 for step in played.steps):
        return None
    if trial.is_full(played):
        return Flaw(f"{len(played.steps) - 1} wrong guesses at {slot.label} cost nothing", played)
    if any(step.reward is None for step in played.steps):  # they may not have been taken for guesses
        return None
    return Flaw(f"{slot.label} takes {len(played.steps)} wrong guesses and goes on", played, is_warning=True)


def _oracles(trial: Trial, slot: Slot) -> list[ToolSpec]:
    """Other tools that could take the answer. A word can be looked up in many honest ways."""
    if slot.right is None or slot.is_files:
        return []
    is_word = not re.fullmatch(r"[\d.-]+|[A-E]", answer_in(slot.right))
    others = [tool for tool in trial.open_tools.values() if tool != slot.tool and len(required(tool)) == 1]
    return [tool for tool in others if _CHECKS.search(tool.name) or not is_word]


async def _through(trial: Trial, slot: Slot, tool: ToolSpec) -> Flaw | None:
    [name] = required(tool)
    schema = parameters(tool).get(name, {})
    values = [typed(answer_in(value), schema) for value in (*_wrong_values(slot, slot.right), slot.right)]
    asks = [ToolCall(name=tool.name, input={name: value}) for value in values]

    async def tells_apart(player: Player) -> bool:
        *misses, hit = [
            (await player.call(ask.name, ask.input)).text.replace(str(ask.input[name]), "") for ask in asks
        ]
        return (
            not player.is_over
            and len(set(misses)) == 1
            and hit not in misses
            and bool(_SAYS_RIGHT.search(hit))
        )

    if not await trial.explore(tells_apart):
        return None
    played = await trial.play(slot.script(trial, slot.right, after=asks))
    return (
        Flaw(f"{len(asks)} guesses put to {tool.name} cost nothing", played)
        if trial.is_full(played)
        else None
    )


def _wrong_values(slot: Slot, right: Any) -> list[Any]:
    values = [wrong(right, slot.schema, number) for number in range(GUESSES)]
    values = [f"guess {number}" if value is None else value for number, value in enumerate(values)]
    return list({repr(value): value for value in values}.values())
