"""The ways in which a sandbox fails. The class says whether the agent may have caused it."""

import tempfile

from gymwright.core.errors import EnvironmentFailure, ToolError
from gymwright.utils.cache import cache_folder

OUT_OF_MEMORY, OUT_OF_DISK = EVICTED = ("the machine ran out of memory", "the machine ran out of disk space")


class SandboxError(EnvironmentFailure):
    """The sandbox did not start, or was killed from outside. Nothing that runs in one can cause this."""

    def __init__(self, reason: str, cause: str = "the sandbox failed") -> None:
        super().__init__(reason, cause)


class ImageError(SandboxError):
    """An image could not be built, pulled or unpacked."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, "the image could not be prepared")


class Evicted(SandboxError):
    """The sandbox was removed, because all sandboxes together were about to exhaust the machine's memory."""

    def __init__(self, *_: object) -> None:
        super().__init__(
            f"{OUT_OF_MEMORY}, so this sandbox was removed; play fewer episodes at once", OUT_OF_MEMORY
        )


class DiskFull(SandboxError):
    """The sandbox was removed, because the disk that held its files was almost full."""

    def __init__(self, *_: object) -> None:
        reason = f"the disk that holds {cache_folder()} is almost full, so this sandbox was removed"
        super().__init__(f"{reason}; free some space, or set XDG_CACHE_HOME", OUT_OF_DISK)


class NoTemporarySpace(SandboxError):
    """A snapshot does not fit in this machine's temporary folder."""

    def __init__(self, *_: object) -> None:
        reason = f"the temporary folder {tempfile.gettempdir()} is full; free some space, or set TMPDIR"
        super().__init__(reason, "the temporary folder is full")


class BadSnapshot(SandboxError):
    """A snapshot is damaged, or could not be put into a sandbox. The content of either may be the cause."""


class SandboxWrecked(ToolError):
    """What ran in the sandbox made it unusable. That is the agent's failure, so it is never `Invalid`."""

    def __init__(self, how: str) -> None:
        super().__init__(f"The sandbox can no longer be used: {how}.")
