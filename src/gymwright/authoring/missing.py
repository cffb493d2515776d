"""What to say of a file that is not there."""

import difflib
import os
from contextlib import suppress
from pathlib import Path


def no_such_file(path: Path) -> str:
    near: list[str] = []
    with suppress(OSError):
        near = difflib.get_close_matches(path.name, os.listdir(path.parent), n=1, cutoff=0.8)  # noqa: PTH208
    remedy = (
        f"did you mean {path.with_name(near[0])}?" if near else f"check the path, which is {path.absolute()}"
    )
    return f"{path}: no such file; {remedy}"
