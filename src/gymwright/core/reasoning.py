"""Graders judge deeds, not thoughts. A model paid for its reasoning learns to write it for the judge."""

import re

from gymwright.core.blocks import Message, MessageBlock, ReasoningBlock, TextBlock

_NAMES = "think|thinking|thought|reasoning|scratchpad|seed:think"
_UNQUOTED = r"""(?<!['"`])"""  # a reply may well mention a tag
_MARK = re.compile(
    rf"{_UNQUOTED}(?P<opens><(?:{_NAMES})>|\[THINK\]|◁think▷|<\|begin_of_thought\|>|<\|channel\|>analysis)"
    rf"""|{_UNQUOTED}</(?:{_NAMES})>|</(?:{_NAMES})>(?!['"`])"""
    r"|\[/THINK\]|◁/think▷|<\|end_of_thought\|>|<\|channel\|>final<\|message\|>",
    re.IGNORECASE,
)


def spoken(text: str) -> str:
    """What lies outside reasoning. That may have been opened by the prompt, or cut off."""
    said: list[str] = []
    position, thinking = 0, False
    for mark in _MARK.finditer(text):
        if not thinking and mark["opens"]:
            said.append(text[position : mark.start()])
        elif not thinking:  # it closes what the prompt opened, so all before it was reasoning
            said.clear()
        position, thinking = mark.end(), bool(mark["opens"])
    if not position:
        return text
    if not thinking:
        said.append(text[position:])
    return "".join(said).strip()


def without_reasoning(message: Message) -> Message:
    if message.role != "assistant":
        return message
    blocks: list[MessageBlock] = [
        block.model_copy(update={"text": spoken(block.text)}) if isinstance(block, TextBlock) else block
        for block in message.blocks
        if not isinstance(block, ReasoningBlock)
    ]
    return Message(role=message.role, blocks=blocks)  # `detail` is where a provider's own fields ride
