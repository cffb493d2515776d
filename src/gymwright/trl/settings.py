"""What a spec was asked for. Plain data, so that it can be sent to another process."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from gymwright.core.world import Secrets
from gymwright.runs import TaskSelection
from gymwright.targets import Target
from gymwright.trl.log import TrainingLog


@dataclass(frozen=True)
class Settings:
    """The arguments of `OpenRewardSpec`, which documents them."""

    target: Target
    num_tasks: int | None
    split: str
    indices: Sequence[int] | None
    api_key: str | None = field(repr=False)
    secrets: Secrets = field(repr=False)
    env_name: str | None
    include_metadata: bool
    discover_task_tools: bool
    task_tools_discovery_index: int | None
    concurrent: bool
    group_size: int | None
    reward: Literal["last", "sum"] | None
    group_weight: float
    images: bool | None
    timeout: float | None
    seed: int
    max_invalid_share: float
    author_key: str | None = field(repr=False)
    selection: TaskSelection | None
    log: TrainingLog | None

    @property
    def dense(self) -> bool | None:
        return self.reward == "sum" if self.reward else None

    @property
    def access(self) -> dict[str, Any]:
        """The keywords of `load` that pick the environment and let us in."""
        return {"env_name": self.env_name, "api_key": self.api_key, "author_key": self.author_key}

    def __post_init__(self) -> None:
        if self.num_tasks is not None and self.indices is not None:
            raise ValueError("Provide num_tasks or indices, not both.")
        if self.selection and self.indices is not None:
            raise ValueError("Provide a selection or indices, not both.")
        if self.num_tasks is not None and self.num_tasks < 0:
            raise ValueError(f"num_tasks cannot be negative: {self.num_tasks}")
        if self.group_size is not None and self.group_size < 1:
            raise ValueError(f"group_size is GRPOConfig's num_generations, so at least 1: {self.group_size}")
        if self.reward not in (None, "last", "sum"):
            raise ValueError(f'reward must be "last" or "sum", not {self.reward!r}')
        if self.timeout is not None and not self.timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds: {self.timeout}")
        if not 0 <= self.max_invalid_share <= 1:
            raise ValueError(f"max_invalid_share must be from 0 to 1: {self.max_invalid_share}")
