"""An environment, or a mix of several, as the dataset, factory and reward function that GRPOTrainer takes."""

import logging
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, Literal, Self

from gymwright.core.errors import UnknownTask
from gymwright.core.outcome import Invalid
from gymwright.core.tools import ListToolsOutput, ToolSpec, with_say
from gymwright.core.world import Secrets, TaskRef
from gymwright.rollouts.connection import Connection, TrainingOptions
from gymwright.rollouts.sampling import mix
from gymwright.runs import TaskSelection
from gymwright.runs.writer import TrainingLog
from gymwright.targets import Target
from gymwright.trl.adapter import Adapter, AdapterFactory, ScoringAdapter
from gymwright.trl.dataset import Row, TaskFilter, dataset_of, fetch_rows
from gymwright.trl.rewards import Rewards, environment_reward
from gymwright.utils.background import background
from gymwright.utils.concurrency import for_each

logger = logging.getLogger(__name__)

PROBE_SECONDS = 120
"""How long tasks are started one after another, to find the tools that only some of them have."""


class Trainable(ABC):
    """What a spec and a mix have in common. Use one with `with` to close it at the end of the block."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def train_dataset(self) -> Any:
        """A `datasets.Dataset` of `prompt` (empty, for `reset` to fill), `task_index` and task fields."""
        return dataset_of(self.rows)

    @cached_property
    def rows(self) -> list[Row]:
        """The rows of `train_dataset`."""
        return self._fetch_rows()

    @property
    def reward_funcs(self) -> Callable[..., Rewards]:
        """The reward function, which grades the batch and returns None for an invalid rollout."""
        return environment_reward

    @abstractmethod
    def close(self) -> None:
        """Close open episodes and connections now, rather than when the process exits."""

    @abstractmethod
    def _fetch_rows(self) -> list[Row]: ...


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
        toolset: A built-in toolset to add by name, as in `gymwright.load`.
        include_metadata: Add the tasks' fields to the dataset.
        discover_task_tools: Also bind the tools that only some tasks have.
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
        selection: A file from `--select` of `gymwright signal` or `gymwright audit`. Only its tasks are used.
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
        toolset: str | None = None,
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
        if reward not in (None, "last", "sum"):
            raise ValueError(f'reward must be "last" or "sum", not {reward!r}')
        options = TrainingOptions(
            target=target,
            load_options={
                "env_name": env_name,
                "toolset": toolset,
                "api_key": api_key,
                "author_key": author_key,
            },
            split=split,
            seed=seed,
            group_size=group_size,
            group_weight=group_weight,
            max_invalid_share=max_invalid_share,
            log=store if store is None or isinstance(store, TrainingLog) else TrainingLog(store),
            secrets=dict(secrets or {}),
            dense=reward == "sum" if reward else None,
            timeout=timeout,
        )
        self.connection, self._concurrent, self._images = Connection(options), concurrent, images
        chosen = None if indices is None else [int(index) for index in indices]
        selected = None if selection is None else TaskSelection.read(selection)
        self._choice = TaskFilter(num_tasks, chosen, selected, include_metadata)
        self._probed = [0] if chosen is None else sorted(set(chosen))
        """The tasks whose own tools are bound."""
        self._finds_tools = discover_task_tools and task_tools_discovery_index is None
        if not discover_task_tools:
            self._probed = []
        elif task_tools_discovery_index is not None:
            self._probed = [task_tools_discovery_index]

    @cached_property
    def environment_factory(self) -> AdapterFactory:
        """A callable that makes adapters, each with `reset` and a method for every tool."""
        return self._factory(Adapter)

    @cached_property
    def get_reward_factory(self) -> AdapterFactory:
        """The same with `get_reward`, for AsyncGRPOTrainer, which takes no `reward_funcs`.

        Untested on GPUs.
        """
        return self._factory(ScoringAdapter)

    def close(self) -> None:
        background().run(self.connection.close())

    def _factory(self, base: type[Adapter]) -> AdapterFactory:
        return AdapterFactory(
            self.connection, self._tools, base, self._concurrent, self._images, self._finds_tools
        )

    def _fetch_rows(self) -> list[Row]:
        return background().run(fetch_rows(self.connection, self._choice))

    @cached_property
    def _tools(self) -> ListToolsOutput:
        return background().run(self._discover_tools())

    async def _discover_tools(self) -> ListToolsOutput:
        """Return the tools to bind. TRL fixes them at the start, so a task's own are found by starting it."""
        gym, warn = await self.connection.gym(), self.connection.warn
        shared = await gym.tools()
        merged = {tool.name: tool for tool in shared.tools}
        probed, deadline = self._probed, time.monotonic() + PROBE_SECONDS
        if self._finds_tools and gym.info.has_task_tools and self._choice.indices is None:
            probed = [row["task_index"] for row in await fetch_rows(self.connection, self._choice)]

        async def tools_of(index: int) -> list[ToolSpec]:
            return await self._tools_of(index) if index in self._probed or time.monotonic() < deadline else []

        for tool in (tool for tools in await for_each(probed, tools_of) for tool in tools):
            if merged.setdefault(tool.name, tool) != tool:
                warn("the tool %r differs between tasks; every prompt will show the first", tool.name)
        if gym.info.converses:
            warn(
                "%s answers text turns, but TRL's tool loop ends at the model's first text%s; for plain text "
                "turns, use gymwright train, or Harnessed",
                gym.info.name,
                ", so the model must call `say`" * gym.info.offers_say,
            )
        tools = list(merged.values())
        return shared.model_copy(update={"tools": with_say(tools) if gym.info.offers_say else tools})

    async def _tools_of(self, index: int) -> list[ToolSpec]:
        for _ in range(2):  # a passing fault would cost the whole run these tools
            try:
                async with self.connection.started(TaskRef(self.connection.options.split, index)) as episode:
                    if not isinstance(episode.outcome, Invalid):
                        return episode.tools
                    reason = episode.outcome.reason
            except UnknownTask as error:
                reason = str(error)
        logger.warning("the tools of task %d are unknown, so are left out: %s", index, reason)
        return []


class Mix(Trainable):
    """Specs by name, used like one spec. Each prompt shows only its own environment's tools.

    Args:
        specs: A mix that serves as another's evaluation set must use the same names.
        weights: Each environment's share of the rows. By default every task appears once.
        size: How many rows, if weighted. By default as many as there are tasks in all; an environment
            with too few for its share repeats them, and one with too many is sampled.
        seed: Fixes that sample.
    """

    def __init__(
        self,
        specs: Mapping[str, OpenRewardSpec],
        weights: Mapping[str, float] | None = None,
        *,
        size: int | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(specs, Mapping) or not specs:
            raise ValueError('a mix takes specs by name, such as {"math": math_spec, "code": code_spec}')
        if weights is not None and weights.keys() != specs.keys():
            raise ValueError(f"give one weight for each of {', '.join(specs)}, not for {', '.join(weights)}")
        if weights and not all(0 < weight < math.inf for weight in weights.values()):
            raise ValueError("every weight must be a positive number")
        if size is not None and (weights is None or size < len(specs)):
            raise ValueError("size needs weights, and room for one row of each environment")
        self.specs = dict(specs)
        self._weights, self._size, self._seed = weights, size, seed

    @cached_property
    def environment_factory(self) -> dict[str, AdapterFactory]:
        """Each spec's factory, by its name."""
        return {name: spec.environment_factory for name, spec in self.specs.items()}

    @cached_property
    def get_reward_factory(self) -> dict[str, AdapterFactory]:
        """Each spec's `get_reward_factory`, by its name."""
        return {name: spec.get_reward_factory for name, spec in self.specs.items()}

    def close(self) -> None:
        for spec in self.specs.values():
            spec.close()

    def _fetch_rows(self) -> list[Row]:
        rows = mix(
            {name: spec.rows for name, spec in self.specs.items()}, self._weights, self._size, self._seed
        )
        return [{"task_split": "train", **row, "environment": name} for name, row in rows]
