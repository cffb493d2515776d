"""Relay with a sandbox, in which each rank leaves its number."""

import os

from gymwright.sandbox import Image, SandboxSpec, start_sandbox
from tests.trl.launched.relay import Relay


class Desk(Relay):
    reference = None

    async def setup(self):
        await super().setup()
        self.sandbox = await start_sandbox(SandboxSpec(Image()))
        await self.sandbox.write_file("rank", os.environ["RANK"])
