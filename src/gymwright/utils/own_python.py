"""The Python in which gymwright starts its helper processes."""

import sys


class OwnPython:
    """An interpreter that can import gymwright. Under `--python` it is the parent's, and not this one."""

    program: str = sys.executable
    path: list[str] | None = None
    """Its `sys.path`, where that is not this process's."""
