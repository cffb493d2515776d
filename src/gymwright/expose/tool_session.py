"""An episode for a client that can only call tools."""

import asyncio

from gymwright.core.episode import Episode
from gymwright.core.messages import JSONObject
from gymwright.core.outcome import Invalid
from gymwright.core.tools import SAY, Refusal, ToolOutput, ToolSpec
from gymwright.harness.player import Player
from gymwright.harness.recorder import Recorder

NO_ARGUMENTS = {"type": "object", "properties": {}}
ENDED = "The episode is over."

_FINISH = "End the episode, when the task is done. Give your final answer as the message, if it asks for one."


class ToolSession:
    """Plays and records an episode, and offers `say` and `finish` as tools beside the environment's."""

    def __init__(self, episode: Episode, settings: JSONObject, *, keep_state: bool = False) -> None:
        self.episode = episode
        self.recording = Recorder(episode, settings, keep_state=keep_state)
        self.tools: list[ToolSpec] = []
        self._lock = asyncio.Lock()

    async def start(self) -> None:
        """Set the episode up, and fill in `tools`."""
        await self.recording.start()
        self._player = Player(self.recording)
        self.tools = [_with_schema(tool) for tool in self.episode.tools]
        self._say = (
            self._add_message_tool(SAY.name, SAY.description, required=True)
            if self.episode.info.converses
            else None
        )
        self._finish = self._add_message_tool("finish", _FINISH, required=False)

    @property
    def failure(self) -> Invalid | None:
        """The episode's outcome if it is invalid, and otherwise None."""
        return self.episode.outcome if isinstance(self.episode.outcome, Invalid) else None

    def unused_name(self, name: str) -> str:
        """Return `name`, with underscores added until no other tool has it."""
        taken = [*(tool.name for tool in self.tools), self.episode.terminal and self.episode.terminal.name]
        while name in taken:
            name += "_"
        return name

    async def call(self, name: str, arguments: JSONObject) -> ToolOutput:
        """Run a call of any tool in `tools`, and return its output. Calls run one at a time."""
        async with self._lock:  # so that the transcript has the order in which they ran
            if self.episode.outcome or name not in (self._say, self._finish):
                return await self._player.call(name, arguments)
            message = arguments.get("message", "" if name == self._finish else None)
            if not isinstance(message, str) or arguments.keys() - {"message"}:
                return Refusal.of(
                    f"{name} takes one argument, the text `message`.", reason="input_validation"
                )
            if name == self._say:
                return await self._player.say(message)
            await self._player.finish(message)
            return ToolOutput.of(ENDED, finished=True)

    async def give_up(self) -> None:
        """End and grade the episode with no final message."""
        await self.call(self._finish, {})

    def _add_message_tool(self, name: str, description: str, *, required: bool) -> str:
        """Add a tool whose only argument is `message`, and return the name that it got."""
        schema = {"type": "object", "properties": {"message": {"type": "string"}}}
        needed = {"required": ["message"]} if required else {}
        self.tools.append(
            ToolSpec(name=self.unused_name(name), description=description, input_schema=schema | needed)
        )
        return self.tools[-1].name


def _with_schema(tool: ToolSpec) -> ToolSpec:
    """Give a tool the schema of an object. ORS lets a tool have none, but other protocols do not."""
    return tool.model_copy(update={"input_schema": {**NO_ARGUMENTS, **(tool.input_schema or {})}})
