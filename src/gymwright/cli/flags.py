"""Arguments and flags that several commands share."""

import os
from typing import Annotated, Any

from typer import Argument, Option

from gymwright.sandbox.backends import backend_name

_FORMS = (
    "file.py\\[:Class], a task folder or a folder of them, a data file, example:NAME, a URL or owner/name."
)
_PANEL = "Task folders"

Targets = Annotated[list[str], Argument(help=_FORMS)]
AsJSON = Annotated[bool, Option("--json", help="Print the report as JSON.")]
SandboxName = Annotated[
    str | None,
    Option(help="bubblewrap, docker or podman.", show_default="bubblewrap on Linux", rich_help_panel=_PANEL),
]
ImageName = Annotated[
    str | None, Option(help="In place of each task's image. `host` needs no engine.", rich_help_panel=_PANEL)
]
NetworkRule = Annotated[
    str | None, Option(help="In place of each task's rule: none, open, or HOST,HOST.", rich_help_panel=_PANEL)
]
AllowEnv = Annotated[
    list[str] | None,
    Option(help="A variable that a task's ${VAR} may read. Repeatable.", rich_help_panel=_PANEL),
]
SkipUnsupported = Annotated[
    bool,
    Option("--skip-unsupported", help="Leave out tasks that cannot be honoured.", rich_help_panel=_PANEL),
]


def task_options(
    sandbox: str | None, image: str | None, network: str | None, allow_env: list[str] | None, skip: bool
) -> dict[str, Any]:
    """As keywords for `load`. The back end goes by a variable, so that Python environments use it too."""
    use_sandbox(sandbox)
    return {"image": image, "network": network, "allow_env": allow_env or (), "skip_unsupported": skip}


def use_sandbox(name: str | None) -> None:
    if name:
        os.environ["GYMWRIGHT_SANDBOX"] = backend_name(name)
