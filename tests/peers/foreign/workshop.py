"""A Verifiers taskset with what its own lack: shared tools, weights, a stop, hooks and faults."""

import asyncio
from itertools import count

import verifiers.v1 as vf
from mcp.server.mcpserver.exceptions import ToolError


class Bench(vf.State):
    nails: int = 0


class Tools(vf.Toolset[vf.SharedToolsetConfig, Bench]):
    TOOL_PREFIX = None

    @vf.tool
    async def nail(self, how: str = "well") -> str:
        """Drive in a nail."""
        before = self.state.nails
        await asyncio.sleep(0.01)
        self.state.nails = before + 1
        if how != "well":
            raise (ToolError if how == "badly" else RuntimeError)("It bent.")
        return f"{self.state.nails} in"


class Job(vf.Task[vf.TaskData, Bench]):
    async def setup(self, trace, runtime):
        trace.state.nails = self.data.idx

    @vf.stop
    async def is_full(self, trace: vf.Trace) -> bool:
        return trace.state.nails >= 10

    @vf.reward(weight=0.1)
    async def nails(self, trace: vf.Trace) -> float:
        return trace.state.nails

    @vf.reward(weight=-0.5)
    async def swearing(self, trace: vf.Trace) -> float:
        return None if trace.last_reply == "null" else float(trace.last_reply == "drat")


class Workshop(vf.Taskset[Job, vf.TasksetConfig]):
    INFINITE = True

    def load(self):
        return (Job(vf.TaskData(prompt="Drive in nails.")) for _ in count())

    @classmethod
    def toolsets(cls, config):
        return [Tools(vf.SharedToolsetConfig())]


__all__ = ["Workshop"]
