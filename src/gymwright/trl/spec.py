"""One environment, in the three pieces that GRPOTrainer takes."""

import os
from collections.abc import Iterable
from functools import cached_property
from typing import Literal

from gymwright.core.tools import ListToolsOutput
from gymwright.core.world import Secrets
from gymwright.runs import TaskSelection
from gymwright.targets import Target
from gymwright.trl.adapter import Adapter, AdapterFactory, ScoringAdapter
from gymwright.trl.background import background
from gymwright.trl.dataset import Row, fetch_rows
from gymwright.trl.discovery import discover_tools
from gymwright.trl.log import TrainingLog
from gymwright.trl.settings import Settings
from gymwright.trl.source import Source
from gymwright.trl.trainable import Trainable


class OpenRewardSpec(Trainable):
    """A drop-in for TRL's `OpenRewardSpec`, for any target. Nothing is fetched until a property is read.

    Args:
        target: Anything `gymwright.load` takes.
        num_tasks: Use the split's first tasks only.
        split: With any but "train", rows name their split, so they can be another spec's `eval_dataset`.
        indices: Use these tasks only.
        api_key: The server's key. Only a catalog name falls back on `OPENREWARD_API_KEY`.
        secrets: Given to each episode.
        env_name: Which environment, where the target has several.
        include_metadata: Add the tasks' fields to the dataset.
        discover_task_tools: Also bind the tools of task 0, or of every task in `indices`.
        task_tools_discovery_index: Bind this task's tools instead.
        concurrent: Make tools async, so that a batch's calls overlap.
        group_size: GRPOConfig's `num_generations`. With `concurrent`, a group's episodes open together.
        reward: Whether the "last" step reward counts or their "sum". By default, as the environment says.
        group_weight: How much of the environment's `score_group` is added to each reward.
        images: Whether the model is shown images, or placeholders. By default, as GRPOTrainer's model allows.
        timeout: Seconds that set-up, one call or grading may take before the rollout is invalid.
        seed: With the task, fixes each episode's seed.
        max_invalid_share: Training stops when more of the recent rollouts than this are invalid.
        author_key: Brings exceptions' text and the reference from a gymwright server.
        selection: A file from `gymwright signal --select`. Only its tasks are used.
        store: A folder in which to keep the rollouts, by step; or a `TrainingLog` that several specs share.
    """

    def __init__(
        self,
        target: Target,
        *,
        num_tasks: int | None = None,
        split: str = "train",
        indices: Iterable[int] | None = None,
        api_key: str | None = None,
        secrets: Secrets | None = None,
        env_name: str | None = None,
        include_metadata: bool = True,
        discover_task_tools: bool = True,
        task_tools_discovery_index: int | None = None,
        concurrent: bool = False,
        group_size: int | None = None,
        reward: Literal["last", "sum"] | None = None,
        group_weight: float = 1.0,
        images: bool | None = None,
        timeout: float | None = 3600.0,
        seed: int = 0,
        max_invalid_share: float = 0.5,
        author_key: str | None = None,
        selection: str | os.PathLike[str] | None = None,
        store: str | os.PathLike[str] | TrainingLog | None = None,
    ) -> None:
        settings = Settings(
            target=target,
            num_tasks=num_tasks,
            split=split,
            indices=None if indices is None else [int(index) for index in indices],
            api_key=api_key,
            secrets=dict(secrets or {}),
            env_name=env_name,
            include_metadata=include_metadata,
            discover_task_tools=discover_task_tools,
            task_tools_discovery_index=task_tools_discovery_index,
            concurrent=concurrent,
            group_size=group_size,
            reward=reward,
            group_weight=group_weight,
            images=images,
            timeout=timeout,
            seed=seed,
            max_invalid_share=max_invalid_share,
            author_key=author_key,
            selection=None if selection is None else TaskSelection.read(selection),
            log=store if store is None or isinstance(store, TrainingLog) else TrainingLog(store),
        )
        self.source = Source(settings)

    @cached_property
    def environment_factory(self) -> AdapterFactory:
        return AdapterFactory(self.source, self._listing, Adapter)

    @cached_property
    def get_reward_factory(self) -> AdapterFactory:
        """For AsyncGRPOTrainer: adapters with `get_reward`, and no `reward_funcs`. Untested on GPUs."""
        return AdapterFactory(self.source, self._listing, ScoringAdapter)

    def close(self) -> None:
        background().run(self.source.close())

    def _fetch_rows(self) -> list[Row]:
        return background().run(fetch_rows(self.source))

    @cached_property
    def _listing(self) -> ListToolsOutput:
        return background().run(discover_tools(self.source))
