"""Arguments and flags that several commands share.

They are declared once: a dataclass among a command's parameters stands for a flag for each of its fields.
"""

import copy
import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, is_dataclass
from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Option
from typer.models import OptionInfo

from gymwright.core.outages import patience
from gymwright.sandbox.admission import sandbox_limit
from gymwright.sandbox.backends import backend_name

_FORMS = (
    "file.py\\[:Class], a task folder or a folder of them, a data file, example:NAME, tau:DOMAIN, a URL, "
    "owner/name, openenv:URL, nemo:URL, verifiers:ID, skyrl:ID or gymnasium:ID."
)
_FOLDERS, _HARNESS, _SERVED = "Task folders", "Harness", "Served environments"
_PANELS = {
    "Tasks": "split num_tasks task every_task selection weight eval_split eval_tasks",
    "Episodes": "group seed reward concurrency retries timeout secret",
    "Results": "store output select replay fresh resume as_json",
    "Training": "model steps lora_rank full config chat_template favour_signal keep_flawed",
    "From a repository": "from_commit from_repo issue package",
    "Listening": "protocol port host allow_host api_key author_key log_format",
    "Limits": "max_sessions max_body_bytes idle_timeout drain_timeout",
    _HARNESS: "use_harness",
}
"""Where `--help` lists a flag that names no panel of its own."""


class Reward(StrEnum):
    """Which step rewards count."""

    LAST = auto()
    SUM = auto()


Targets = Annotated[list[str], Argument(help=_FORMS)]
OneTarget = Annotated[str, Argument(help=_FORMS)]
RunName = Annotated[str, Argument(help="A run's id, either end of one, or `last`.")]
StoreFolder = Annotated[
    Path | None,
    Option(
        envvar="GYMWRIGHT_STORE",
        readable=False,
        help="The folder that keeps runs.",
        show_default=".gymwright",
    ),
]
SelectionFile = Annotated[
    Path | None, Option(help="Only the tasks in this file, from --select of signal or audit.")
]
Concurrency = Annotated[int, Option(min=1, help="Rollouts at a time.")]
Timeout = Annotated[float, Option(min=0.001, help="Seconds that set-up, a call or grading may take.")]
RewardRule = Annotated[
    Reward | None, Option(help="Which step rewards count.", show_default="as the environment says")
]
SecretValues = Annotated[
    list[str] | None, Option(help="NAME=value, or a variable's name, for each episode. Repeatable.")
]
ApiKey = Annotated[
    str | None,
    Option(envvar="GYMWRIGHT_SERVER_KEY", help="The environment server's key.", rich_help_panel=_SERVED),
]
AuthorKey = Annotated[
    str | None,
    Option(
        envvar="GYMWRIGHT_SERVER_AUTHOR_KEY",
        help="Brings the reference and evidence from it.",
        rich_help_panel=_SERVED,
    ),
]
AllowedHosts = Annotated[
    list[str] | None, Option(help="Another name by which it may be reached, as behind a proxy. Repeatable.")
]
OtherPython = Annotated[
    str | None,
    Option(
        metavar="PATH",
        help="The Python, or virtual environment, that has the environment's packages.",
        rich_help_panel="Python files, Verifiers, SkyRL Gym and Gymnasium",
    ),
]
HarnessOptions = Annotated[
    list[str] | None,
    Option(
        help="A setting as name=value, such as max_turns=20, or a file of them. Repeatable.",
        rich_help_panel=_HARNESS,
    ),
]
AgentCommand = Annotated[
    str | None,
    Option(
        help="In place of our loop: codex, opencode, pi, claude-code, mini-swe-agent, or a command.",
        rich_help_panel=_HARNESS,
    ),
]
AgentFiles = Annotated[
    Path | None, Option(help="A folder to show that agent at /opt/agent.", rich_help_panel=_HARNESS)
]
AsJSON = Annotated[bool, Option("--json", help="Print the report as JSON.")]
SandboxName = Annotated[
    str | None,
    Option(
        help="bubblewrap, docker, podman, or package.module:Class.",
        show_default="bubblewrap on Linux",
        rich_help_panel=_FOLDERS,
    ),
]


@dataclass(frozen=True)
class Served:
    """How to reach an environment on a server. The fields are keywords of `load`."""

    env_name: Annotated[
        str | None, Option(help="Which environment, where a target has several.", rich_help_panel=_SERVED)
    ] = None
    toolset: Annotated[
        str | None,
        Option(help="A built-in toolset to ask for by name, such as cli.", rich_help_panel=_SERVED),
    ] = None
    api_key: ApiKey = None
    author_key: AuthorKey = None

    def options(self) -> dict[str, Any]:
        """Return the flags as keywords of `load`."""
        return asdict(self)

    @property
    def keys(self) -> list[str | None]:
        """The values to keep out of the store."""
        return [self.api_key, self.author_key]


@dataclass(frozen=True)
class Folders:
    """How to read a task folder, and what to run it in."""

    sandbox: SandboxName = None
    image: Annotated[
        str | None,
        Option(help="In place of each task's image. `host` needs no engine.", rich_help_panel=_FOLDERS),
    ] = None
    allow_env: Annotated[
        list[str] | None,
        Option(help="A variable that a task's ${VAR} may read. Repeatable.", rich_help_panel=_FOLDERS),
    ] = None
    skip_unsupported: Annotated[
        bool,
        Option(
            "--skip-unsupported", help="Leave out tasks that cannot be honoured.", rich_help_panel=_FOLDERS
        ),
    ] = False

    def options(self) -> dict[str, Any]:
        """Return keywords of `load`. The back end is set by a variable, so that Python environments use it
        too.
        """
        use_sandbox(self.sandbox)
        patience()  # so that a bad one is refused now, and not at the first outage
        options = asdict(self) | {"allow_env": self.allow_env or ()}
        del options["sandbox"]
        return options


@dataclass(frozen=True)
class Loading(Folders):
    """Where any target's episodes run."""

    network: Annotated[
        str | None,
        Option(help="In place of each task's rule: none, open, or HOST,HOST.", rich_help_panel=_FOLDERS),
    ] = None
    python: OtherPython = None
    ray: Annotated[
        str | None,
        Option(
            metavar="ADDRESS", help="Run episodes on Ray: local, auto or HOST:PORT.", rich_help_panel="Ray"
        ),
    ] = None
    ray_cpus: Annotated[
        float | None,
        Option(
            min=0,
            help="For each episode; 0 lets them share.",
            show_default="the task's",
            rich_help_panel="Ray",
        ),
    ] = None


@dataclass(frozen=True)
class Training:
    """Which tasks to train on, and which to hold out."""

    split: Annotated[str, Option(help="The split to train on.")] = "train"
    num_tasks: Annotated[int | None, Option(min=1, help="Train on its first tasks only.")] = None
    eval_split: Annotated[str | None, Option(help="The held-out split.", show_default="test")] = None
    eval_tasks: Annotated[int, Option(min=0, help="The most held-out tasks to play; 0 for none.")] = 256
    weight: Annotated[list[float] | None, Option(help="Each target's share of a mix. One for each.")] = None
    selection: SelectionFile = None
    favour_signal: Annotated[
        bool, Option("--favour-signal", help="Draw tasks less often while their groups have no signal.")
    ] = False
    keep_flawed: Annotated[
        bool,
        Option("--keep-flawed", help="Also train on tasks that have an audit's finding, or pass untouched."),
    ] = False


def use_sandbox(name: str | None) -> None:
    """Make this the back end of the whole process. Raises `GymwrightError` for a bad name or limit."""
    sandbox_limit()  # so that a bad one is refused now, and not by each episode
    if name:
        os.environ["GYMWRIGHT_SANDBOX"] = backend_name(name)


def expand_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Return the command as Typer needs it, with a parameter for each field of its dataclasses."""
    flags: list[inspect.Parameter] = []
    groups: dict[str, Any] = {}
    for parameter in inspect.signature(command).parameters.values():
        if is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            flags += _fields_of(parameter.annotation)
        else:
            flags.append(parameter)

    flags = list(map(_in_panel, flags))

    @functools.wraps(command)
    def gathering(**given: Any) -> None:
        gathered = {
            name: group(**{field.name: given.pop(field.name) for field in _fields_of(group)})
            for name, group in groups.items()
        }
        command(**given, **gathered)

    gathering.__signature__ = inspect.Signature([flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags])  # type: ignore[attr-defined]
    gathering.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return gathering


def _in_panel(flag: inspect.Parameter) -> inspect.Parameter:
    kind, option = get_args(flag.annotation)
    panel = next((panel for panel, names in _PANELS.items() if flag.name in names.split()), None)
    if option.rich_help_panel or not isinstance(option, OptionInfo):
        return flag
    option = copy.copy(option)
    option.rich_help_panel = panel
    return flag.replace(annotation=Annotated[kind, option])


def _fields_of(group: Any) -> list[inspect.Parameter]:
    return list(inspect.signature(group).parameters.values())
