"""A cache of models' replies on disk, so that one question always gets one answer."""

import os
import uuid
from contextlib import suppress
from dataclasses import dataclass

from gymwright.utils.cache import cache_folder


@dataclass(frozen=True)
class ReplyCache:
    """The replies of one kind of model, such as `judge`. `GYMWRIGHT_JUDGE_CACHE=off` turns that one off."""

    kind: str

    @property
    def is_on(self) -> bool:
        """Whether the user has left it on."""
        switch = os.environ.get(f"GYMWRIGHT_{self.kind.upper()}_CACHE", "")
        return switch.lower() not in ("off", "0", "false", "no")

    def read(self, key: str) -> str:
        """Return the cached reply, or "" if there is none."""
        try:
            return cache_folder(self.kind, key[:2], key).read_text(encoding="utf-8")
        except (OSError, ValueError):
            return ""

    def write(self, key: str, reply: str) -> str:
        """Cache a reply unless one is there, and return the cached one, or "" if it cannot be written.

        So equal questions that are asked at the same time get the same answer.
        """
        file = cache_folder(self.kind, key[:2], key)
        partial = file.with_name(uuid.uuid4().hex)
        with suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            try:
                partial.write_text(reply, encoding="utf-8", errors="replace")
                os.link(partial, file)
            finally:
                partial.unlink()
        return self.read(key)
