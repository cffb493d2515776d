"""What the person running a task decides, whatever the task says."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from gymwright.core.errors import DeclarationError
from gymwright.sandbox import Backend, Image, Network
from gymwright.sandbox.spec import is_variable

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskOptions:
    """The flags that apply to every task of a folder."""

    sandbox: str | Backend | None = None
    """The back end, in any form that `gymwright.sandbox.get_backend` takes."""
    image: str | None = None
    """An image in place of each task's own. `host` needs no engine."""
    network: str | None = None
    """A network rule in place of each task's: `none`, `open`, or hosts with commas between them."""
    allow_env: Sequence[str] = ()
    """The host's variables that a task's `${VAR}` may read."""
    skip_unsupported: bool = False
    """Leave out tasks that are broken or cannot be honoured, rather than refuse the folder."""

    def __post_init__(self) -> None:
        names = [self.allow_env] if isinstance(self.allow_env, str) else self.allow_env
        object.__setattr__(self, "allow_env", tuple(names))

    def check(self) -> None:
        """Raise `DeclarationError` for a bad option, so that no task is blamed for it."""
        if self.image:
            Image(self.image)
        hosts = Network.parse(self.network).hosts if self.network else ()
        if len(hosts) == 1 and hosts[0].isalpha() and hosts[0] != "localhost":
            logger.warning("--network %s allows only a host of that name; did you mean none or open?", *hosts)
        if not all(map(is_variable, self.allow_env)):
            raise DeclarationError("--allow-env takes one variable's name, with no value; repeat it for more")
