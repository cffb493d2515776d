"""Which task a client plays. These protocols need not name one."""

from collections import Counter

from gymwright.core.errors import UnknownTask
from gymwright.core.gym import Gym
from gymwright.core.world import TaskRef


class Chooser:
    def __init__(self) -> None:
        self._dealt: Counter[tuple[Gym, str]] = Counter()

    async def choose(self, gym: Gym, split: str | None, index: int | None, seed: int | None) -> TaskRef:
        """With no index the seed decides, so that a group gets one task. With neither, tasks go in turn."""
        split = await split_of(gym, split)
        if index is None:
            if not (count := await gym.num_tasks(split)):
                raise UnknownTask(f"{gym.info.name} has no tasks in {split!r}")
            index = (self._dealt[gym, split] if seed is None else seed) % count
            self._dealt[gym, split] += seed is None
        return TaskRef(split, await gym.locate(split, index))


async def split_of(gym: Gym, split: str | None) -> str:
    names = [each.name for each in await gym.splits()]
    split = split or ("train" if "train" in names or not names else names[0])
    await gym.check_split(split)
    return split
