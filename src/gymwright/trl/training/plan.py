"""What to train, and on what."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gymwright.targets import Target


@dataclass(frozen=True)
class Plan:
    targets: Sequence[Target]
    model: str
    output: Path
    load_options: Mapping[str, Any] = field(default_factory=dict)
    """Keywords of `load`."""
    weights: Sequence[float] | None = None
    """One for each target."""
    spec: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """Arguments for each target's `OpenRewardSpec`."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """`GRPOConfig` fields."""
    eval_split: str | None = None
    """By default the first split of type test, or else of type validation."""
    eval_tasks: int = 256
    """The most held-out tasks to play from each target. 0 skips evaluation."""
    lora_rank: int | None = 16
    """None trains every weight."""
    lora: Mapping[str, Any] = field(default_factory=dict)
    """Further `LoraConfig` fields."""
    chat_template: str | None = None
    """A Jinja file, or the name of one that TRL ships."""
    resume: bool = False
    store: Path | None = None
    """Where to keep the rollouts."""
    favour_signal: bool = False
    harness: Mapping[str, Any] | None = None
    """Keywords of `Harnessed`, to play with that in place of TRL's tool loop."""

    @property
    def folder(self) -> Path:
        return Path(self.config.get("output_dir") or self.output)
