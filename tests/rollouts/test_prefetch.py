"""The images of the tasks that come next are prepared while earlier rollouts play."""

import pytest

from gymwright import ToolCall, load
from gymwright.core.world import TaskRef
from gymwright.harness import Harness
from gymwright.models import Scripted
from gymwright.runs import Evaluation, Store, evaluate
from gymwright.sandbox import ImageError
from tests.support.images import layer
from tests.support.lab import Lab, Prefetching, until
from tests.support.tasks import write_task


@pytest.mark.parametrize(("group", "concurrency", "ahead"), [(1, 3, 3), (4, 4, 1), (2, 3, 2)])
async def test_eval_prepares_as_many_tasks_ahead_as_it_plays(group, concurrency, ahead, tmp_path):
    seen = []

    class Patient(Lab):
        async def setup(self):
            if int(self.task_spec["id"][-1]) < ahead:
                await until(lambda: len(gym.prefetched) >= ahead)
                seen.append(gym.prefetched[:])

    agent = Harness(Scripted([ToolCall(name="pay", input={"reward": 1, "finished": True})]))
    async with Prefetching(load(Patient)) as gym:
        with Store(tmp_path / "store") as store:
            await evaluate(gym, agent, store, Evaluation(group=group, concurrency=concurrency, retries=0))
            assert [row.reward for row in store.rows(store.runs()[0])] == [1] * 8 * group
    assert seen[0] == list(range(ahead, 2 * ahead)) and len(set(gym.prefetched)) == len(gym.prefetched)


async def test_a_folder_pulls_a_tasks_image_ahead_and_forgets_a_failure(registry, tmp_path):
    write_task(tmp_path / "task", 'environment.docker_image = "late"')
    async with load(tmp_path / "task") as gym:
        with pytest.raises(ImageError, match="cannot pull late"):
            await gym.prefetch(TaskRef("train", 0))
        registry.publish("late", layer({"own": b""}))
        for _ in range(2):
            await gym.prefetch(TaskRef("train", 0))
    assert registry.pulled == ["late", "late"] and list(tmp_path.glob("cache/**/own"))
