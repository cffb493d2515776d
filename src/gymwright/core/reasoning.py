"""Graders judge deeds, not thoughts. A model paid for its reasoning learns to write it for the judge."""

import re

from gymwright.core.blocks import Message, MessageBlock, ReasoningBlock, TextBlock

_TAG = r"(?:think|thinking|thought|reasoning|seed:think)>"
_OPENS = re.compile(rf"<{_TAG}|\[THINK\]|<\|channel\|>analysis", re.IGNORECASE)
_CLOSES = re.compile(rf"</{_TAG}|\[/THINK\]|<\|channel\|>final<\|message\|>", re.IGNORECASE)


def spoken(text: str) -> str:
    """What follows the last reasoning. That may have been opened by the prompt, or cut off."""
    said = _OPENS.split(_CLOSES.split(text)[-1], maxsplit=1)[0]
    return text if len(said) == len(text) else said.strip()


def without_reasoning(message: Message) -> Message:
    if message.role != "assistant":
        return message
    blocks: list[MessageBlock] = [
        block.model_copy(update={"text": spoken(block.text)}) if isinstance(block, TextBlock) else block
        for block in message.blocks
        if not isinstance(block, ReasoningBlock)
    ]
    return Message(role=message.role, blocks=blocks)  # `detail` is where a provider's own fields ride
