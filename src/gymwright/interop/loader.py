"""Makes the Gym that a `ForeignTarget` names, importing only the adapter that it needs."""

import importlib
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gymwright.core.gym import Gym
from gymwright.interop.target import FRAMEWORKS, FileTarget, ForeignTarget, absolute_program
from gymwright.interop.verifiers_release import is_played_as_classic
from gymwright.sandbox.backends import backend_name


def load_foreign(target: ForeignTarget, python: str | os.PathLike[str] | None) -> Gym:
    """Return the target's Gym, not yet connected.

    A framework that has no server of its own runs under `python`, or else under the target's `python`
    setting. With neither, it runs in this process, except that a classic Verifiers environment needs a
    main thread, and so gets a process of its own.
    """
    target = target.absolute()
    python = target.settings.python if python is None else python
    if not python and _is_classic(target):
        python = sys.executable
    if python and target.runs_here:
        from gymwright.interop.hosted import HostedGym  # aiohttp is slow to import

        return HostedGym(target, absolute_program(python))
    return load_adapter(target)


def load_hosted_file(target: str, python: str | os.PathLike[str], options: Mapping[str, Any]) -> Gym:
    """Return a Gym, not yet connected, that plays a Python file's environment under `python`."""
    from gymwright.interop.hosted import HostedGym

    given = {name: value for name, value in options.items() if value}
    if "sandbox" in given:
        given["sandbox"] = backend_name(given["sandbox"])
    return HostedGym(FileTarget(target, given), absolute_program(python))


def with_lock(gym: Gym) -> Gym:
    """Return a Gym like this one from `load_hosted_file`, whose Python also checks the file's lock."""
    from gymwright.interop.hosted import HostedGym

    assert isinstance(gym, HostedGym) and isinstance(gym.target, FileTarget)
    return HostedGym(replace(gym.target, is_locked=True), str(gym.python))


def load_adapter(target: ForeignTarget) -> Gym:
    """Return the Gym that talks to the target's framework from this process, not yet connected."""
    if _is_classic(target):
        from gymwright.interop.verifiers_classic.gym import ClassicGym

        return ClassicGym(target)
    module = importlib.import_module(f"{__package__}.{target.framework}")
    gym: Gym = getattr(module, FRAMEWORKS[target.framework].gym)(target)
    return gym


def _is_classic(target: ForeignTarget) -> bool:
    return target.framework == "verifiers" and is_played_as_classic(target.address)
