"""Environments that know only turns, and no end of the agent's choosing."""

from abc import abstractmethod

from gymwright.core.tools import ToolOutput
from gymwright.core.world import World


class TurnWorld(World):
    has_acted = False

    @abstractmethod
    async def take_turn(self, text: str) -> ToolOutput: ...

    async def reply(self, text: str) -> ToolOutput:
        self.has_acted = True
        return await self.take_turn(text)

    async def grade(self, message: str, last_call: ToolOutput | None) -> float | None:
        """A final message is one more turn, and so is the silence of an agent that never acted."""
        if last_call or (self.has_acted and not message):
            return None
        return (await self.reply(message)).reward
