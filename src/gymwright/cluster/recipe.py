"""How to make a Gym again on a node that has none of its files."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple, Self

from gymwright.authoring.importing import import_file, root_of
from gymwright.core.errors import GymwrightError
from gymwright.core.gym import Gym

_OURS = Path(__file__).resolve().parents[1]


class Local(NamedTuple):
    """A file or folder of the driver's; or with `name`, a class in a file under one."""

    path: str
    file: str = ""
    name: str = ""

    def found_in(self, places: Mapping[str, str]) -> Any:
        path = Path(places.get(self.path, self.path))
        return reduce(getattr, self.name.split("."), import_file(path / self.file)) if self.name else path


@dataclass(frozen=True)
class Recipe:
    pickled: bytes
    files: tuple[Local, ...]

    @classmethod
    def of(cls, gym: Gym) -> Self:
        """From its `__reduce__`: paths and users' own classes among the arguments travel as files."""
        from ray import cloudpickle

        reduced: Any = (_itself, [gym]) if type(gym).__reduce__ is object.__reduce__ else gym.__reduce__()
        make, arguments = reduced[:2]
        parts = list(map(_as_local, arguments))
        try:
            pickled = cloudpickle.dumps((make, parts))
        except Exception as error:
            raise GymwrightError(f"{type(gym).__name__} cannot be sent to Ray: {error}") from error
        return cls(pickled, tuple(part for part in parts if isinstance(part, Local)))

    def make(self, places: Mapping[str, str]) -> Gym:
        from ray import cloudpickle

        make, parts = cloudpickle.loads(self.pickled)
        gym: Gym = make(*(part.found_in(places) if isinstance(part, Local) else part for part in parts))
        return gym


def _itself(gym: Gym) -> Gym:
    return gym


def _as_local(part: object) -> object:
    if isinstance(part, Path):
        return Local(str(part))
    if not isinstance(part, type) or part.__module__ == "__main__" or "<locals>" in part.__qualname__:
        return part  # cloudpickle sends such classes whole
    file = Path(getattr(sys.modules[part.__module__], "__file__", None) or _OURS).resolve()
    if file.is_relative_to(_OURS) or {"site-packages", "dist-packages"} & set(file.parts):
        return part
    return Local(str(root := root_of(file)), str(file.relative_to(root)), part.__qualname__)
