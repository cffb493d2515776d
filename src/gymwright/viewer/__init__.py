"""A local web page over a run store.

`Viewer` is imported when it is first used, so that a command can import `diff` without a web framework.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gymwright.viewer.app import Viewer

__all__ = ["Viewer"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("gymwright.viewer.app"), name)
