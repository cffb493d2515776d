"""Tells classic Verifiers environments from tasksets, without importing either."""

import importlib.metadata
import importlib.util
import re
import sys
from contextlib import suppress
from pathlib import Path

from gymwright.core.errors import GymwrightError

FIRST_WITH_TASKSETS_ONLY = (0, 4)

_LOADER = re.compile(
    rb"^(def load_environment\(|load_environment *=|from \S+ import (\([^)]*|.*)\bload_environment\b)",
    re.MULTILINE,
)
_OURS = re.compile(rb"^(from|import) (gymwright|openreward)\b", re.MULTILINE)


def release() -> tuple[int, ...] | None:
    """Return the release of Verifiers that this Python has, such as `(0, 1, 9)`, or None if it has none."""
    try:
        return tuple(map(int, re.findall(r"\d+", importlib.metadata.version("verifiers"))[:3]))
    except importlib.metadata.PackageNotFoundError:
        return None


def module_name(address: str) -> str:
    """Return the module of an environment's id, such as `math_python` for `owner/math-python@0.1.2`."""
    return address.rpartition("/")[2].partition("@")[0].replace("-", "_")


def is_classic_file(path: str) -> bool:
    """Return whether a Python file has a `load_environment`, and is not written for gymwright."""
    with suppress(OSError, ValueError, RuntimeError):
        source = Path(path).expanduser().read_bytes()
        return bool(_LOADER.search(source)) and not _OURS.search(source)
    return False


def is_classic_module(address: str) -> bool:
    """Return whether an id names an installed module that has a `load_environment`."""
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(module_name(address))
        return bool(spec and spec.origin and is_classic_file(spec.origin))
    return False


def is_played_as_classic(address: str) -> bool:
    """Return whether this Python plays a `verifiers:` target as a classic environment, and not a taskset."""
    return address.endswith(".py") or (release() or FIRST_WITH_TASKSETS_ONLY) < FIRST_WITH_TASKSETS_ONLY


def needs_older(address: str) -> GymwrightError:
    """Return the error for a classic environment in a Python whose Verifiers is too new for it."""
    return GymwrightError(
        f"{address} is a classic Verifiers environment, and {sys.executable} has verifiers "
        f"{importlib.metadata.version('verifiers')}, which cannot run those; install it with 'verifiers<0.4' "
        "in a virtual environment of its own, and name that with --python"
    )
