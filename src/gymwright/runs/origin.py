"""Where a run's environment came from, so that it can be loaded again."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from gymwright.core.gym import Gym
from gymwright.interop.target import ForeignTarget, absolute_program
from gymwright.runs.records import Played
from gymwright.targets import Target, absolute, local_path, lock_file

_NOT_KEPT = ("api_key", "author_key", "ray", "ray_cpus")  # where a run was played is no part of it
_CREDENTIALS = re.compile(r"(?<=://)[^/@]*@")


def origin_of(gym: Gym, target: Target | None = None, options: Mapping[str, Any] | None = None) -> Played:
    """Of a connected Gym."""
    kept = {name: value for name, value in (options or {}).items() if value and name not in _NOT_KEPT}
    if not isinstance(target, str | os.PathLike):
        return Played(info=gym.info, options=kept)
    text, path = os.fspath(target), local_path(target)
    if foreign := ForeignTarget.read(text):
        text = str(foreign.absolute())
    if "python" in kept:
        kept["python"] = absolute_program(kept["python"])
    if not path:
        return Played(info=gym.info, target=_CREDENTIALS.sub("", text), options=kept)
    lock = json.loads(file.read_bytes()) if (file := lock_file(path)).exists() else None
    return Played(info=gym.info, target=absolute(text), options=kept, lock=lock)
