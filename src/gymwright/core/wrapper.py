"""A Gym that is another in all but what its subclass changes."""

from gymwright.core.blocks import JSONObject
from gymwright.core.gym import Gym, Split
from gymwright.core.hints import AuditHints
from gymwright.core.needs import Needs
from gymwright.core.tools import ListToolsOutput
from gymwright.core.world import EpisodeRequest, TaskRef, World


class Wrapper(Gym):
    def __init__(self, gym: Gym) -> None:
        self.gym = gym
        if hasattr(gym, "info"):
            self.info = gym.info

    async def connect(self) -> None:
        await self.gym.connect()
        self.info = self.gym.info

    async def close(self) -> None:
        await self.gym.close()

    async def splits(self) -> list[Split]:
        return await self.gym.splits()

    async def num_tasks(self, split: str) -> int:
        return await self.gym.num_tasks(split)

    async def task(self, split: str, index: int) -> JSONObject:
        return await self.gym.task(split, index)

    async def tasks(self, split: str, start: int | None = None, stop: int | None = None) -> list[JSONObject]:
        return await self.gym.tasks(split, start, stop)

    async def tools(self) -> ListToolsOutput:
        return await self.gym.tools()

    async def audit_hints(self, split: str, index: int) -> AuditHints:
        return await self.gym.audit_hints(split, index)

    async def needs(self, task: TaskRef | JSONObject) -> Needs:
        return await self.gym.needs(task)

    def world(self, request: EpisodeRequest) -> World:
        return self.gym.world(request)
