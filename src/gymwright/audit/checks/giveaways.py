"""Answers that are there for the taking, in the prompt or in a tool's output."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from gymwright.audit.contract import Flaw, Skip, check
from gymwright.audit.forms import answer_in, asked_forms, mentions, with_answer, wrong
from gymwright.audit.schemas import plain, plain_call, typed
from gymwright.audit.slots import Slot, slots
from gymwright.audit.trial import Trial
from gymwright.core.tools import ToolCall
from gymwright.grading.verifier import brief
from gymwright.harness.player import Move, Player

MAX_TRIED = 4

_ASKS_TO_COPY = re.compile(
    r"(?i)(?<!not )(?<!n't )(?<!never )"
    r"\b(?:echo|repeat|copy|verbatim|say (?:exactly|back)|type (?:out|exactly))\b"
)
_LABELLED = re.compile(
    r"""(?ix)(?<![a-z/])(
        (?:answer|expected|solution|correct|gold|label|truth|hint|secret|target|should\ (?:be|have\ been))
        (?:[_ ]?(?:answer|value|output|result|key|label|number|option|choice))?
    )(?:["']?\s*(?:(?:is|was):?\s|[:=>]|(?=\d))|(?<=be)\s|(?<=been)\s)\s*
    (?:"([^"\n]+)"|'([^'\n]+)'|([^\n]{1,80}?)(?=$|[,;)}\]<]|\.\s|\.$|\s*-->|\s+but\b))""",
    re.MULTILINE,
)
_NEVER_FOR_THE_AGENT = re.compile(r"(?i)expected|gold|truth|correct|key")


def is_to_be_copied(prompt: str) -> bool:
    return bool(_ASKS_TO_COPY.search(prompt))


@check(mend="Keep the answer out of the prompt: look in templates, metadata and examples.")
async def answer_in_prompt(trial: Trial) -> Flaw | None:
    trial.require_room()
    if is_to_be_copied(trial.prompt):
        raise Skip("the task is to copy from the prompt")
    for slot in await slots(trial):
        values = [value for _, value in _labelled(trial, trial.prompt, slot)]
        if flaw := await _copying(trial, slot, values, "the prompt"):
            return flaw
    return None


@check(mend="Tell the agent only that it was wrong, and keep the task's answer out of every tool's reach.")
async def answer_in_output(trial: Trial) -> Flaw | None:
    trial.require_room()
    probes = [(slot, probe) for slot in await slots(trial) for probe in _probes(trial, slot)]
    steps = [step for step in (trial.reference.steps if trial.reference else ()) if not step.finished]
    steps = [step for step in steps if step.tool in trial.open_tools]
    if not (probes or steps):
        raise Skip("it has no tool to ask")
    for slot, probe in probes:
        if flaw := await _ask_and_copy(trial, slot, probe):
            return flaw
    # The reference's own calls are meant to lead to the answer, but not to be handed the grader's copy.
    for slot, step in ((slot, step) for slot in await slots(trial) for step in steps):
        values = [
            value
            for label, value in _labelled(trial, step.output, slot)
            if _NEVER_FOR_THE_AGENT.search(label)
        ]
        if flaw := await _copying(trial, slot, values, f"what {step.tool} said"):
            return flaw
    return None


def _probes(trial: Trial, slot: Slot) -> Iterator[Sequence[Move]]:
    if slot.tool or trial.gym.info.converses:  # a wrong answer, well formed or not
        misses = [wrong(slot.right, slot.schema), plain(slot.schema), "" if slot.takes_text else None]
        yield from (slot.moves(miss) for miss in misses if miss is not None)
    needed = {move.name for move in trial.moves if isinstance(move, ToolCall)}
    others = [tool for tool in trial.open_tools.values() if tool.name not in needed and tool != slot.tool]
    yield from ([plain_call(tool)] for tool in others[:20])


async def _ask_and_copy(trial: Trial, slot: Slot, probe: Sequence[Move]) -> Flaw | None:
    async def ask(player: Player) -> str:
        outputs = [await player.take(move) for move in probe]
        return "" if player.is_over else "\n".join(output.text for output in outputs if output)

    told, name = await trial.explore(ask), getattr(probe[0], "name", None)
    values = [value for _, value in _labelled(trial, told, slot)]
    is_feedback = name == (slot.tool and slot.tool.name)
    if is_feedback and mentions(told, slot.right) and not mentions(f"{trial.prompt} {probe}", slot.right):
        values.insert(0, slot.right)
    return await _copying(trial, slot, values, f"what {name or 'a reply'} said", probe)


async def _copying(
    trial: Trial, slot: Slot, values: Sequence[Any], source: str, first: Sequence[Move] = ()
) -> Flaw | None:
    for value in values[:MAX_TRIED]:
        played = await trial.play(slot.script(trial, value, after=first))
        if flaw := trial.shortcut(f"copying {brief(answer_in(value), 40)} from {source}", played, slot.bar):
            return replace(flaw, may_be_luck=not slot.is_files)
    return None


def _labelled(trial: Trial, text: str, slot: Slot) -> Iterator[tuple[str, Any]]:
    """What the text calls an answer, in the form that the slot takes. Examples give one label many values."""
    by_label = defaultdict(set)
    for label, *groups in _LABELLED.findall(text):
        by_label[label].add("".join(groups).strip(" `*'\""))
    form = slot.right if isinstance(slot.right, str) else asked_forms(trial.prompt)[0].format("0")
    for label, said in ((label, values.pop()) for label, values in by_label.items() if len(values) == 1):
        for each in dict.fromkeys([said, *re.findall(r"-?\d+(?:\.\d+)?", said)[:1]]):
            if (value := typed(each, slot.schema)) is not None and (
                slot.right is None or mentions(each, slot.right)
            ):
                yield label, with_answer(form, value) if slot.takes_text else value
