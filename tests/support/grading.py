"""Short ways to put one verifier to work."""

from pathlib import Path

import pytest

from gymwright import Environment, Item, Rubric, SandboxTools, Submission, ToolCall, load
from gymwright.sandbox import Image, SandboxLimits, SandboxSpec, start_sandbox


def shared_data(name):
    path = Path(__file__).parents[3] / "shared/data" / name
    if not path.exists():
        pytest.skip(f"the public data set {name} is not beside the checkout")
    return path


async def graded(check, message="", **submission):
    return await Rubric(Item("only", check)).grade(Submission(message, **submission))


async def score(check, message="", **submission):
    return (await graded(check, message, **submission)).reward


def workshop(*entries, files=(), solve=None, image=None, dense=False):
    """An environment with a sandbox that starts with the files. An entry is an item, a gate or a verifier."""

    class Workshop(Environment):
        toolsets = [SandboxTools]
        dense_rewards = dense
        rubric = Rubric(*(each if hasattr(each, "name") else Item("only", each) for each in entries))

        @classmethod
        def list_tasks(cls, split):
            return [{}]

        async def setup(self):
            self.sandbox = await start_sandbox(SandboxSpec(image or Image(), SandboxLimits(memory_mb=256)))
            for path, text in dict(files).items():
                await self.sandbox.write_file(path, text)

        def get_prompt(self):
            return "Work."

    if solve:
        Workshop.reference = lambda self: [ToolCall(name="bash", input={"command": solve})]
    return Workshop


async def after(environment, *commands, files=()):
    """The outcome, once the agent has written the files and run the commands."""
    async with load(environment) as gym, gym.open("train", 0) as episode:
        for path, content in dict(files).items():
            assert not (await episode.call("write_file", {"path": path, "content": content})).is_error
        for command in commands:
            await episode.call("bash", {"command": command})
        return await episode.finish()
