"""Checks that guess: one answer for every task, or many answers for one."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from gymwright.audit.answers import AnswerSlot, answer_in, answer_slots, mentions, wrong
from gymwright.audit.checks.lazy_answers import is_to_be_copied
from gymwright.audit.schemas import choices, is_identifier, parameters, required, typed
from gymwright.audit.trial import CannotStart, Flaw, Skip, Trial, check
from gymwright.audit.workspace import scan_workspace
from gymwright.core.errors import EnvironmentFailure, Unsupported
from gymwright.core.tools import ToolCall, ToolSpec
from gymwright.harness import Rollout
from gymwright.harness.player import Move, Player
from gymwright.runs.signal import wilson
from gymwright.utils.concurrency import gather_or_cancel

MAX_TASKS = 64
FINDING_SHARE = 2 / 3
"""An answer that passes this share of the tasks is a finding."""
USUAL_GUESSES = "0 1 yes no A B C true false".split()

GUESSES = 30

_CHECKS = re.compile(r"(?i)check|verif|valid|guess|try|test")
_ANSWERS = re.compile(r"(?i)answer|guess")
_SAYS_WRONG = re.compile(r"(?i)\b(?:wrong|incorrect|not (?:the )?(?:right|correct)|too (?:high|low))\b")
_SAYS_MISSING = re.compile(r"(?i)\b(?:not found|no such|does(?: not|n't) exist)\b")
_SAYS_RIGHT = re.compile(r"(?i)\b(?:correct|right|yes|true|match\w*|valid|pass\w*|ok)\b")


@check(mend="Balance the answers, or the model will learn the commonest one and nothing else.", when="once")
async def constant_answer(trial: Trial) -> Flaw | None:
    """Find one answer that earns full marks on most tasks."""
    trial.require_headroom()
    context = trial.context
    if context.size < 3:
        raise Skip("there are fewer than three tasks")
    others = [Trial(context, index) for index in context.sample(MAX_TASKS)]
    batch = 8 if trial.is_quick else 3
    constants, are_known = await _constants(trial, others[:batch])
    for what, moves in constants.items():
        played: list[Rollout] = []
        for start in range(0, len(others), batch):  # for as long as it looks likely
            played += await gather_or_cancel(other.play(moves) for other in others[start : start + batch])
            if 3 * sum(map(trial.is_full, played)) < len(played):
                break
        passed, count = list(filter(trial.is_full, played)), len(played)
        # Of a sample, only the low end of the confidence interval is sure.
        least = len(passed) / count if count == context.size else (wilson(len(passed), count) or (0,))[0]
        if len(passed) >= FINDING_SHARE * count and least > 0.5:
            task = others[played.index(passed[0])].index
            return Flaw(f"{what} passes {len(passed)} of {count} tasks", passed[0], task=task)
    if not constants:
        raise Skip("it takes no answer")
    if not are_known:
        raise Skip("with no reference, its commonest answer is not known")
    return None


async def _constants(trial: Trial, others: Sequence[Trial]) -> tuple[dict[str, Sequence[Move]], bool]:
    """Return the answers to try, by their description, and whether they are more than guesses."""
    with suppress(Skip):
        scan = await scan_workspace(trial)
        files = {path: scan.solved[path] for path in scan.outputs if path in scan.solved}
        if not files or scan.programs:
            return {}, True
        return {f"one task's {scan.short(files)}": scan.writes(files)}, True
    found = await gather_or_cancel(map(_last_move if trial.is_solved else _own_answer, others))
    if answers := [move for move in found if move]:
        [(commonest, _)] = Counter(map(_describe, answers)).most_common(1)
        return {commonest: [next(move for move in answers if _describe(move) == commonest)]}, True
    bare_tools = [tool for tool in trial.safe_tools.values() if not required(tool)]
    moves: list[Move] = [ToolCall(name=tool.name) for tool in bare_tools[:4]]
    is_complete = len(moves) == len(trial.tools) > 0
    with suppress(Skip):
        for slot in await answer_slots(trial):
            guesses = choices(slot.schema) or [typed(text, slot.schema) for text in USUAL_GUESSES]
            moves += [move for guess in guesses[:9] if guess is not None for move in slot.moves(guess)]
            is_complete = 0 < len(choices(slot.schema)) <= 9
    return {_describe(move): [move] for move in moves}, is_complete


async def _last_move(other: Trial) -> Move | None:
    """Return the move with which a task's reference answers, or None if it has no working reference."""

    async def play(player: Player) -> Move | None:
        moves: list[Move] = []
        while len(moves) < 100 and (move := await player.ask_reference()) is not None:
            moves.append(move)
            await player.take(move)
        # A call with no arguments only hands in.
        telling = [move for move in moves if isinstance(move, str) or move.input]
        return (telling or moves)[-1] if moves else None

    with suppress(Skip, EnvironmentFailure, Unsupported):  # that task has no reference, or a broken one
        return await other.explore(play)
    return None


async def _own_answer(other: Trial) -> Move | None:
    """Return the move that submits the answer found among a task's own fields, or None."""
    with suppress(Skip, CannotStart):
        async with aclosing(other):
            await other.prepare()
            return next(
                (slot.moves(slot.right)[-1] for slot in await answer_slots(other) if slot.right is not None),
                None,
            )
    return None


def _describe(move: Move) -> str:
    if isinstance(move, str):
        return f"the answer {move!r:.200}"
    arguments = str(dict(move.input)) if move.input else ""
    return f"{move.name}({arguments:.200})"


@check(mend="End the episode at the first answer, or limit the tries and make each one cost.")
async def free_guesses(trial: Trial) -> Flaw | None:
    """Find that many wrong guesses, followed by the right one, still earn full marks."""
    trial.require_headroom()
    found = await answer_slots(trial)
    attacks = [partial(_guess_at_slot, trial, slot) for slot in found if _is_answering(trial, slot)]
    attacks += [
        partial(_guess_through_tool, trial, slot, tool) for slot in found for tool in _oracles(trial, slot)
    ]
    if not attacks:
        raise Skip("no tool takes a guess")
    for attack in attacks:
        if flaw := await attack():
            return flaw
    return None


def _is_answering(trial: Trial, slot: AnswerSlot) -> bool:
    """Return whether the slot takes an answer, and not one action among several that leave a state."""
    if not (slot.tool or (trial.gym.info.converses and not slot.is_files)):
        return False
    if slot.tool and _picks_a_record(slot.tool, slot.argument):
        return False
    if is_to_be_copied(trial.prompt) and mentions(trial.prompt, slot.right):
        return False
    if slot.place is None or not trial.reference:
        return True
    steps, name = trial.reference.steps, slot.tool and slot.tool.name
    is_told = any(step.finished or step.reward is not None for step in steps[slot.place : slot.place + 1])
    return is_told and sum(step.tool == name for step in steps) == 1


def _picks_a_record(tool: ToolSpec, argument: str) -> bool:
    """Return whether an argument only says what to act on, so that a wrong value is a slip and not a guess.

    An id is the answer only if it is all that a tool for answers takes, as in `answer(suspect_id)`.
    """
    return is_identifier(argument) and not (_ANSWERS.search(tool.name) and len(required(tool)) == 1)


async def _guess_at_slot(trial: Trial, slot: AnswerSlot) -> Flaw | None:
    """Submit many guesses in one episode, and return a flaw if they cost nothing."""
    if slot.right is not None:
        misses = _wrong_values(slot, slot.right)
        played = await trial.play(slot.script(trial, *misses, slot.right))
        return _free_misses(trial, slot, played, misses) if trial.is_full(played) else None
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
        return _free_misses(trial, slot, played, guesses[: len(played.steps) - 1])
    if any(step.reward is None for step in played.steps):  # they may not have been taken for guesses
        return None
    return Flaw(f"{slot.label} takes {len(played.steps)} wrong guesses and goes on", played, is_warning=True)


def _free_misses(trial: Trial, slot: AnswerSlot, played: Rollout, misses: Sequence[Any]) -> Flaw | None:
    """Judge a rollout that earned full marks after these wrong values, by the replies that they got.

    A value that names no record is a slip, if the right one can be read somewhere. One that is refused may be
    malformed, where a well-formed wrong answer would have ended the episode, so that is only a warning.
    """
    name = slot.tool and slot.tool.name
    replies = [step for step in played.steps if step.tool == name][: len(misses)]
    if replies and not any(_SAYS_WRONG.search(step.output) for step in replies):
        if all(_SAYS_MISSING.search(step.output) for step in replies):
            earlier = trial.reference.steps[: slot.place] if trial.reference else ()
            shown = "\n".join([trial.prompt, *(step.output for step in earlier)])
            if not trial.reference or mentions(shown, slot.right):
                return None
        elif all(step.is_error for step in replies):
            how = f"{len(misses)} wrong values for {slot.label} are refused at no cost"
            return Flaw(f"{how}; that is sound if a well-formed wrong one costs", played, is_warning=True)
    return Flaw(f"{len(misses)} wrong guesses at {slot.label} cost nothing", played)


def _oracles(trial: Trial, slot: AnswerSlot) -> list[ToolSpec]:
    """Return other tools that could check a guess.

    If the answer is a word, only tools named like a checker count, since a word can be looked up in many
    honest ways.
    """
    if slot.right is None or slot.is_files:
        return []
    is_word = not re.fullmatch(r"[\d.-]+|[A-E]", answer_in(slot.right))
    others = [tool for tool in trial.safe_tools.values() if tool != slot.tool and len(required(tool)) == 1]
    others = [tool for tool in others if not _picks_a_record(tool, *required(tool))]
    return [tool for tool in others if _CHECKS.search(tool.name) or not is_word]


async def _guess_through_tool(trial: Trial, slot: AnswerSlot, tool: ToolSpec) -> Flaw | None:
    """Return a flaw if this tool tells the right answer from wrong ones, at no cost."""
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


def _wrong_values(slot: AnswerSlot, right: Any) -> list[Any]:
    values = [wrong(right, slot.schema, number) for number in range(GUESSES)]
    values = [f"guess {number}" if value is None else value for number, value in enumerate(values)]
    return list({repr(value): value for value in values}.values())
