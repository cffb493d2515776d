from contextlib import ExitStack

import pytest

from gymwright.trl import OpenRewardSpec
from tests.support import lab


@pytest.fixture
def make_spec(serve):  # after `serve`, so that specs close while their servers still run
    with ExitStack() as stack:
        yield lambda target, **options: stack.enter_context(OpenRewardSpec(target, **options))
        lab.GATE.set()


@pytest.fixture
def batch():
    """Reset a new adapter for each task index, as GRPOTrainer does; gives adapters and prompts."""

    def reset(factory, *indices):
        adapters = [factory() for _ in indices]
        return adapters, [adapter.reset(task_index=i) for adapter, i in zip(adapters, indices, strict=True)]

    return reset
