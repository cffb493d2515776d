"""What an episode needs of the machine that it runs on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gymwright.core.errors import DeclarationError


@dataclass(frozen=True)
class Resources:
    """What a cluster sets aside for one episode."""

    cpus: float = 1
    memory_mb: int = 0
    gpus: float = 0

    def __post_init__(self) -> None:
        if not all(isinstance(each, int | float) and 0 <= each < math.inf for each in vars(self).values()):
            raise DeclarationError(f"resources are numbers from 0 up, and these are {self!r}")

    def __str__(self) -> str:
        amounts = {"CPUs": self.cpus, "MB": self.memory_mb, "GPUs": self.gpus}
        return " and ".join(f"{amount:g} {unit}" for unit, amount in amounts.items() if amount) or "nothing"


@dataclass(frozen=True)
class Needs:
    resources: Resources | None = None
    """None for an episode that asks for nothing, and may share a process with others."""
    images: Sequence[object] = ()
    """The `gymwright.sandbox.Image`s that can be sent ahead of it."""
    variables: Sequence[str] = ()
    """The names of the environment variables that it may read."""
