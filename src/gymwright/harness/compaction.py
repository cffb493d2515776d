"""Making room in a full context. The prompt always stays."""

from collections.abc import Sequence

from gymwright.core.blocks import Message, TextBlock
from gymwright.core.reasoning import spoken
from gymwright.core.tools import ToolSpec
from gymwright.harness.conversation import Conversation
from gymwright.models.policy import ContextFull

ASK = "Your context is full. Sum up what you have done and found, and what is left. Call no tool."
SUMMARY = "You have already worked on this. Your summary:\n{}"
TRIMMED = "(Earlier turns were removed to make room.)"


def trim(conversation: Conversation, prompt: int) -> bool:
    """Drop the older half of the model's turns, with their results. Returns whether there was any to drop."""
    places, messages = conversation.places, conversation.messages
    turns = [number for number in range(prompt, len(places)) if messages[number].role == "assistant"]
    if not turns:
        return False
    kept = places[turns[len(turns) // 2] :] if turns[1:] else []
    conversation.restart(places[:prompt])
    conversation.add(_note(TRIMMED))
    conversation.places.extend(kept)
    return True


async def summarise(conversation: Conversation, prompt: int, tools: Sequence[ToolSpec]) -> bool:
    """Start again from the model's own summary. If even asking for one does not fit, trim first."""
    while any(message.role == "assistant" for message in conversation.messages[prompt:]):
        conversation.add(Message(role="user", blocks=[TextBlock(text=ASK)]))
        try:
            reply = await conversation.ask(tools)
        except ContextFull:
            conversation.places.pop()
            trim(conversation, prompt)
            if not any(message.role == "assistant" for message in conversation.messages[prompt:]):
                return True
            continue
        conversation.restart(conversation.places[:prompt])
        conversation.add(_note(SUMMARY.format(spoken(reply.message.text) or "(none)")))
        return True
    return False


def _note(text: str) -> Message:
    return Message(role="user", blocks=[TextBlock(text=text)], detail={"compaction": True})
