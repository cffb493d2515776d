"""Environments in the peers' own style. The library is chosen by name, so only the import differs."""

import asyncio
import importlib
import os

from pydantic import BaseModel

library = importlib.import_module(os.environ["PEER_LIBRARY"])
Environment, TextBlock, ToolOutput, tool = (
    library.Environment,
    library.TextBlock,
    library.ToolOutput,
    library.tool,
)


def record(event):
    with open(os.environ["PEER_EVENTS"], "a") as events:  # noqa: PTH123
        events.write(event + "\n")


class Text(BaseModel):
    text: str


class First(Environment):
    def __init__(self, task_spec, secrets):
        super().__init__(task_spec)
        self.token = secrets.get("token", "none")

    @classmethod
    def list_splits(cls):
        return ["train", "test"]

    @classmethod
    def list_tasks(cls, split):
        return [{"target": f"{split} {number}", "level": number} for number in range(70)]

    async def setup(self):
        record("setup")
        if self.task_spec["level"] == 13:
            raise RuntimeError("the-answer-is-42")

    async def teardown(self):
        record("teardown")

    def get_prompt(self):
        record("prompt")
        return [TextBlock(text=f"{type(self).__name__}: say {self.task_spec['target']} (token {self.token})")]

    def list_task_tools(self):
        hint = library.ToolSpec(name="hint", description="A hint.", input_schema=None)
        return library.ListToolsOutput(tools=[hint] if self.task_spec["level"] % 2 else [])

    @tool
    async def echo(self, params: Text) -> ToolOutput:
        """Say it back."""
        record("echo")
        right = params.text == self.task_spec["target"]
        return ToolOutput(
            blocks=[TextBlock(text=params.text)],
            metadata={"right": right},
            reward=float(right),
            finished=right,
        )

    @tool
    async def slow(self) -> ToolOutput:
        """Take a moment."""
        record("slow")
        await asyncio.sleep(0.3)
        return ToolOutput(blocks=[TextBlock(text="done")], reward=0.5)

    @tool
    async def crash(self) -> ToolOutput:
        """Break."""
        raise RuntimeError("the-answer-is-42")

    @tool
    async def cancelled(self) -> ToolOutput:
        """Hang the peers' servers."""
        raise asyncio.CancelledError

    @tool(shared=False)
    async def hint(self) -> ToolOutput:
        """A hint."""
        return ToolOutput(blocks=[TextBlock(text="just say it")])


class Second(First):
    pass


ENVIRONMENTS = [First, Second]

if hasattr(library, "terminal"):

    class Essay(First):
        def get_messages(self):
            turns = [("system", "Be brief."), ("user", "Write.")]
            return [library.Message(role=role, blocks=[TextBlock(text=text)]) for role, text in turns]

        @library.terminal
        @tool
        async def hand_in(self, params: Text) -> ToolOutput:
            """Grade the essay."""
            return ToolOutput(
                blocks=[TextBlock(text="read")], reward=float(params.text == "brief"), finished=True
            )

        async def score_group(self, candidates):
            return [1 / len(candidate.messages[-1].blocks[0].text) for candidate in candidates]

    ENVIRONMENTS.append(Essay)
