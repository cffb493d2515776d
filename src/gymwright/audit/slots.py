"""The places where an answer is handed in: a final message, a tool's argument, or files."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from gymwright.audit.contract import Skip
from gymwright.audit.player import Move, Script
from gymwright.audit.shell import command_argument, is_ours
from gymwright.audit.survey import survey
from gymwright.audit.trial import Trial, per_trial
from gymwright.audit.values import choices, parameters, plain, plain_arguments, required, wrong
from gymwright.core.blocks import JSONObject
from gymwright.core.tools import ToolCall, ToolSpec
from gymwright.harness import Rollout

MAX_TOOLS = 4

_NAVIGATES = re.compile(r"click|press|scroll|navigate|go_?to|open_url")


@dataclass(frozen=True)
class Slot:
    label: str
    moves: Callable[[Any], Sequence[Move]]
    """Those that hand a value in."""
    schema: JSONObject = field(default_factory=lambda: {"type": "string"})
    right: Any = None
    """The reference's value."""
    place: int | None = None
    """The reference's move that this takes the place of. Its other moves are played as they are."""
    tool: ToolSpec | None = None
    is_files: bool = False
    bar: float = 0
    """What can be earned with no answer here, or an honest wrong one."""
    miss: Rollout | None = None
    """That wrong one."""

    @property
    def takes_text(self) -> bool:
        return self.schema.get("type", "string") == "string" and not choices(self.schema)

    def script(self, trial: Trial, *values: Any, after: Sequence[Move] = ()) -> Script:
        """Hands each value in, in turn."""
        moves = [*after, *(move for value in values for move in self.moves(value))]
        return moves if self.place is None else trial.reference_with({self.place: lambda _: moves})


@per_trial
async def without(trial: Trial, place: int) -> Rollout:
    """The reference, with one move left out."""
    return await trial.play(trial.reference_with({place: lambda _: []}))


@per_trial
async def with_wrong(trial: Trial, place: int, argument: str) -> Rollout | None:
    """The reference, with one argument of one call changed. None if it has no wrong value."""
    call = trial.moves[place]
    assert isinstance(call, ToolCall)
    tool = tool_named(trial, call.name)
    if (value := wrong(call.input[argument], parameters(tool).get(argument) if tool else None)) is None:
        return None
    return await trial.play(trial.reference_with({place: lambda _: [_with(call, argument, value)]}))


def tool_named(trial: Trial, name: str) -> ToolSpec | None:
    return next((tool for tool in trial.tools if tool.name == name), None)


def open_tools(trial: Trial) -> list[ToolSpec]:
    """The environment's own that are safe to give any text."""
    return [tool for tool in trial.tools if not (is_ours(tool) or command_argument(tool))]


@per_trial
async def slots(trial: Trial) -> list[Slot]:
    """Where the reference's answer counts. With no reference, wherever one might."""
    found = await _of_reference(trial) if trial.is_solved else _guessed(trial)
    with suppress(Skip):
        found += await _files(trial)
    if not found:
        raise Skip("it takes no answer")
    return [await _with_bar(trial, slot) for slot in found]


async def _of_reference(trial: Trial) -> list[Slot]:
    own = {tool.name: tool for tool in open_tools(trial)}
    for place, move in reversed(list(enumerate(trial.moves))):
        is_open = isinstance(move, str) or (
            move.name in own and move.input and not _NAVIGATES.search(move.name)
        )
        if not is_open or trial.is_full(await without(trial, place)):
            continue
        if isinstance(move, str):
            return [Slot("the final message", lambda text: [text], right=move, place=place)]
        return await _of_call(trial, place, move, own[move.name])
    return []


async def _of_call(trial: Trial, place: int, call: ToolCall, tool: ToolSpec) -> list[Slot]:
    """The arguments that are graded. One that is alone must be."""
    schemas, found = parameters(tool), []
    for name, value in call.input.items():
        changed = await with_wrong(trial, place, name) if len(call.input) > 1 else None
        is_graded = not trial.is_full(changed) if changed else len(call.input) == 1
        if is_graded or (changed is None and _all_prose(call)):
            found.append(
                replace(_argument(tool, call, name, schemas.get(name, {})), right=value, place=place)
            )
    return found[-2:]


def _all_prose(call: ToolCall) -> bool:
    return all(wrong(value) is None for value in call.input.values())


def _guessed(trial: Trial) -> list[Slot]:
    found = [] if any(map(is_ours, trial.tools)) else [Slot("the final message", lambda text: [text])]
    for tool in [tool for tool in open_tools(trial) if required(tool)][-MAX_TOOLS:]:
        call, name = ToolCall(name=tool.name, input=plain_arguments(tool)), required(tool)[-1]
        found.append(_argument(tool, call, name, parameters(tool).get(name, {})))
    return found


def _argument(tool: ToolSpec, call: ToolCall, name: str, schema: JSONObject) -> Slot:
    return Slot(f"the {name} of {tool.name}", lambda value: [_with(call, name, value)], schema, tool=tool)


async def _files(trial: Trial) -> list[Slot]:
    world = await survey(trial)
    new = [path for path in world.outputs if path not in world.files or path in world.named]
    if not new:
        return []
    if len(new) == 1 and not world.programs and new[0] in world.solved:
        right = world.solved[new[0]].decode(errors="replace")
    else:
        right = None

    def write(text: str) -> list[Move]:
        return [call for path in new for call in world.shell.write(path, text)]

    return [Slot(world.short(new), write, right=right, is_files=True)]


async def _with_bar(trial: Trial, slot: Slot) -> Slot:
    rewards = [trial.baseline]
    if slot.place is not None:
        rewards.append((await without(trial, slot.place)).reward or trial.baseline)
    value = wrong(plain(slot.schema), slot.schema) if slot.right is None else wrong(slot.right, slot.schema)
    miss = None if value is None else await trial.play(slot.script(trial, value))
    if slot.right is not None and miss and miss.reward is not None and not trial.is_full(miss):
        rewards.append(miss.reward)
    return replace(slot, bar=max(rewards), miss=miss)


def _with(call: ToolCall, name: str, value: Any) -> ToolCall:
    return ToolCall(name=call.name, input={**call.input, name: value})
