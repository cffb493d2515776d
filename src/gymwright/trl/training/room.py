"""Training keeps a whole batch open, so with less room than that it would wait for itself."""

from gymwright.cluster import RayGym
from gymwright.core.episode import Episode
from gymwright.core.errors import GymwrightError
from gymwright.core.world import TaskRef
from gymwright.sandbox.places import VARIABLE, places_held, sandbox_limit
from gymwright.trl.source import Source


async def check_room(source: Source, task: TaskRef, batch: int) -> None:
    """Judged by one task."""

    async def holds_a_sandbox(episode: Episode) -> bool:
        return bool(places_held() or episode.workplace)

    gym, problem = await source.gym(), f"a batch keeps {batch} episodes open, but"
    if isinstance(gym, RayGym):
        if not gym.is_local:  # each node has its own limit, and more nodes may come
            return
        if (room := gym.room_for((await gym.needs(task)).resources)) is not None and room < batch:
            raise GymwrightError(f"{problem} this machine has room for {room}; pass --ray-cpus 0")
    if batch > sandbox_limit() and await source.with_episode(task, holds_a_sandbox):
        raise GymwrightError(f"{problem} this host may have {sandbox_limit()} sandboxes; raise {VARIABLE}")
