"""An ORS environment for `openenv import`, which makes of it one with MCP tools and the Task API."""

from ors import Environment, TextBlock, ToolOutput, tool
from pydantic import BaseModel


class Guess(BaseModel):
    word: str


class Riddles(Environment):
    @classmethod
    def list_splits(cls):
        return ["train", "test"]

    @classmethod
    def list_tasks(cls, split):
        words = ["stone", "river", "cloud"] if split == "train" else ["field"]
        return [{"word": word} for word in words]

    def get_prompt(self):
        return [TextBlock(text=f"Which word is {self.task_spec['word'][::-1]} backwards?")]

    @tool
    def guess(self, params: Guess) -> ToolOutput:
        """Give the word."""
        right = params.word == self.task_spec["word"]
        return ToolOutput(
            blocks=[TextBlock(text="Yes." if right else "No.")], reward=float(right), finished=right
        )
