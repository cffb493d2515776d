"""The same environments for either library: only the import differs."""

import asyncio
import importlib
import os
from typing import TYPE_CHECKING

from pydantic import BaseModel

if TYPE_CHECKING:
    import gymwright as library
else:
    library = importlib.import_module(os.environ["SPEED_LIBRARY"])

DELAY = 0.2


class Text(BaseModel):
    text: str


class Echo(library.Environment):
    @classmethod
    def list_splits(cls) -> list[str]:
        return ["train"]

    @classmethod
    def list_tasks(cls, split: str) -> list[library.JSONObject]:
        return [{"word": f"word {number}"} for number in range(64)]

    def get_prompt(self) -> list[library.TextBlock]:
        return [library.TextBlock(text=f"Say {self.task_spec['word']}.")]

    @library.tool
    async def say(self, params: Text) -> library.ToolOutput:
        """Say something."""
        return self._judge(params.text)

    def _judge(self, text: str) -> library.ToolOutput:
        right = text == self.task_spec["word"]
        return library.ToolOutput(blocks=[library.TextBlock(text=text)], reward=float(right), finished=right)


class Slow(Echo):
    async def setup(self) -> None:
        await asyncio.sleep(DELAY)

    @library.tool
    async def say(self, params: Text) -> library.ToolOutput:
        """Say something."""
        await asyncio.sleep(DELAY)
        return self._judge(params.text)
