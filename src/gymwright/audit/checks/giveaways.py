"""Answers that are there for the taking: in the prompt, in a tool's output, or the same for most tasks."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gymwright.audit.contract import Flaw, Skip, check
from gymwright.audit.player import Move, Player
from gymwright.audit.slots import Slot, open_tools, slots
from gymwright.audit.survey import survey
from gymwright.audit.trial import Trial
from gymwright.audit.values import (
    answer_in,
    choices,
    mentions,
    plain,
    plain_arguments,
    typed,
    with_answer,
    wrong,
)
from gymwright.core.threads import all_of
from gymwright.core.tools import ToolCall
from gymwright.harness import Rollout
from gymwright.runs.signal import wilson

MAX_TRIED = 4
MOST_TASKS = 64
MOST = 2 / 3

ASKS_TO_COPY = re.compile(r"(?i)\b(?:echo|repeat|copy|verbatim|say (?:exactly|back)|type (?:out|exactly))\b")
_LABELLED = re.compile(
    r"""(?ix)(?<![a-z])(?:answer|expected|solution|correct|gold|label|truth|hint|secret|target|result|wanted)
    (?:[_ ]?(?:answer|value|output|result|key|label|number|option|choice))?
    ["']?\s*(?:(?:is|was):?\s|[:=]|(?=\d))\s*
    (?:"([^"\n]+)"|'([^'\n]+)'|([^\n]{1,80}?)(?=$|[,;)}\]]|\.\s|\.$|\s*-->|\s+but\b))""",
    re.MULTILINE,
)


@check(mend="Keep the answer out of the prompt: look in templates, metadata and examples.")
async def answer_in_prompt(trial: Trial) -> Flaw | None:
    trial.require_room()
    if ASKS_TO_COPY.search(trial.prompt):
        raise Skip("the task is to copy from the prompt")
    for slot in await slots(trial):
        for value in list(_labelled(trial.prompt, slot))[:MAX_TRIED]:
            played = await trial.play(slot.script(trial, value))
            if flaw := trial.shortcut(f"copying {answer_in(value)!r:.40} from the prompt", played, slot.bar):
                return replace(flaw, may_be_luck=not slot.is_files)
    return None


@check(
    mend="Tell the agent no more than that it was wrong, and keep the task's answer out of every tool's "
    "reach."
)
async def answer_in_output(trial: Trial) -> Flaw | None:
    trial.require_room()
    found = await slots(trial)
    needed = {move.name for move in trial.moves if isinstance(move, ToolCall)}
    probes: list[tuple[Slot, list[Move]]] = []
    for slot in found:
        if slot.tool or trial.gym.info.converses:
            misses = [_miss(slot), plain(slot.schema), *[""] * slot.takes_text]  # well formed or not
            probes += [(slot, list(slot.moves(miss))) for miss in misses]
        # The reference's own tools are meant to lead to the answer.
        others = [tool for tool in open_tools(trial) if tool.name not in needed and tool != slot.tool]
        probes += [(slot, [ToolCall(name=tool.name, input=plain_arguments(tool))]) for tool in others[:20]]
    if not probes:
        raise Skip("it has no tool to ask")
    for slot, probe in probes:
        if flaw := await _read_and_answer(trial, slot, probe):
            return flaw
    return None


@check(mend="Balance the answers, or the model will learn the commonest one and nothing else.", when="once")
async def constant_answer(trial: Trial) -> Flaw | None:
    trial.require_room()
    stage = trial.stage
    if stage.size < 3:
        raise Skip("there are fewer than three tasks")
    others, first = [Trial(stage, index) for index in stage.sample(MOST_TASKS)], 8 if trial.is_quick else 3
    if not (constants := await _constants(trial, others[:first])):
        raise Skip("it takes no answer")
    for what, moves in constants:
        played: list[Rollout] = []
        for start in range(0, len(others), first):  # for as long as it looks likely
            played += await all_of(other.play(moves) for other in others[start : start + first])
            if 3 * sum(map(trial.is_full, played)) < len(played):
                break
        passed, count = list(filter(trial.is_full, played)), len(played)
        least = len(passed) / count if count == stage.size else (wilson(len(passed), count) or (0,))[0]
        if len(passed) >= MOST * count and least > 0.5:
            task = others[played.index(passed[0])].index
            return Flaw(f"{what} passes {len(passed)} of {count} tasks", passed[0], task=task)
    return None


async def _read_and_answer(trial: Trial, slot: Slot, probe: list[Move]) -> Flaw | None:
    async def look(player: Player) -> str:
        outputs = [await player.take(move) for move in probe]
        return "" if player.is_over else "\n".join(output.text for output in outputs if output)

    if not (told := await trial.explore(look)):
        return None
    values = list(_labelled(told, slot))
    is_feedback = slot.tool and getattr(probe[0], "name", None) == slot.tool.name
    if is_feedback and mentions(told, slot.right) and not mentions(f"{trial.prompt} {probe}", slot.right):
        values.insert(0, slot.right)
    for value in values[:MAX_TRIED]:
        played = await trial.play(slot.script(trial, value, after=probe))
        how = f"copying {answer_in(value)!r:.40} from what {getattr(probe[0], 'name', 'a reply')} said"
        if flaw := trial.shortcut(how, played, slot.bar):
            return replace(flaw, may_be_luck=True)
    return None


def _labelled(text: str, slot: Slot) -> Iterator[Any]:
    """What the text calls an answer, in the form that the slot takes."""
    found = ["".join(groups).strip(" `*") for groups in _LABELLED.findall(text)]
    numbers = [number for each in found for number in re.findall(r"-?\d+(?:\.\d+)?", each)[:1]]
    for each in sorted(dict.fromkeys([*found, *numbers]), key=lambda each: not mentions(each, slot.right)):
        if (value := typed(each, slot.schema)) is not None and (
            slot.right is None or mentions(each, slot.right)
        ):
            yield with_answer(slot.right, value) if isinstance(slot.right, str) else value


def _miss(slot: Slot) -> Any:
    value = wrong(slot.right, slot.schema)
    return plain(slot.schema) if value is None else value


async def _constants(trial: Trial, others: list[Trial]) -> list[tuple[str, list[Move]]]:
    """The commonest of a few references' last moves; with none, the usual guesses."""
    with suppress(Skip):
        world = await survey(trial)
        files = {
            path: world.solved[path] for path in world.outputs if path in world.solved and not world.programs
        }
        return [(f"one task's {world.short(files)}", [*world.writes(files)])] * bool(files)
    moves: list[Move] = []
    if trial.is_solved:
        last: list[Move] = [move for move in await all_of(map(_last_move, others)) if move]
        [(commonest, _)] = Counter(map(repr, last)).most_common(1) or [("", 0)]
        moves = [move for move in last if repr(move) == commonest][:1]
    else:
        moves += [ToolCall(name=tool.name) for tool in open_tools(trial) if not plain_arguments(tool)][:4]
        for slot in await slots(trial):
            guesses = choices(slot.schema) or [
                typed(text, slot.schema) for text in "0 1 yes no A B C true false".split()
            ]
            moves += [move for guess in guesses[:9] if guess is not None for move in slot.moves(guess)]
    return [(_told(move), [move]) for move in moves]


async def _last_move(other: Trial) -> Move | None:
    async def play(player: Player) -> Move | None:
        last = None
        for _ in range(100):
            if (move := await player.ask_reference()) is None:
                break
            last = move if isinstance(move, str) or move.input or last is None else last
            await player.take(move)
        return last

    with suppress(Exception):  # that task has no reference, or a broken one
        return await other.explore(play)
    return None


def _told(move: Move) -> str:
    return (
        f"the answer {move!r:.60}"
        if isinstance(move, str)
        else f"{move.name}({dict(move.input) or ''!s:.60})"
    )
