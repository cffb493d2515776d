"""The flags that choose a model, and the policy that they make."""

import os
from enum import StrEnum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from gymwright.core.errors import GymwrightError

if TYPE_CHECKING:
    from gymwright.models import Policy

PANEL = "Model"


class PolicyName(StrEnum):
    OPENAI = auto()
    ANTHROPIC = auto()
    LOCAL = auto()
    REFERENCE = auto()
    NOOP = auto()


Model = Annotated[
    str | None, Option(help="Its name at the API, on the Hub, or a folder.", rich_help_panel=PANEL)
]
BaseUrl = Annotated[str | None, Option(help="Such as http://127.0.0.1:8000/v1.", rich_help_panel=PANEL)]
Kind = Annotated[
    PolicyName | None,
    Option(
        help="What plays.",
        show_default="local for owner/name with no URL; else openai",
        rich_help_panel=PANEL,
    ),
]
ModelKey = Annotated[
    str | None, Option(envvar="GYMWRIGHT_MODEL_KEY", help="The key for --base-url.", rich_help_panel=PANEL)
]
Temperature = Annotated[float | None, Option(min=0, help="For sampling.", rich_help_panel=PANEL)]
MaxTokens = Annotated[int, Option(min=1, help="Of one reply.", rich_help_panel=PANEL)]
RequestFields = Annotated[
    list[str] | None, Option(help="Another field of each request, as name=value.", rich_help_panel=PANEL)
]
ChatTemplate = Annotated[
    str | None, Option(help="For a local model: a Jinja file, or one of TRL's.", rich_help_panel=PANEL)
]


def make(
    name: PolicyName | None,
    model: str | None,
    base_url: str | None,
    key: str | None,
    sampling: dict[str, Any],
    extra: dict[str, Any],
    chat_template: str | None,
) -> "Policy":
    from gymwright.models import Endpoint, Noop, Reference

    name = name or _likely_policy(model, base_url)
    if name in (PolicyName.REFERENCE, PolicyName.NOOP):
        return Noop() if name == PolicyName.NOOP else Reference()
    if not model:
        raise GymwrightError("say what is to play: --model with --base-url, or --policy reference or noop")
    if name == PolicyName.LOCAL:
        from gymwright.models.local import load_local

        return load_local(model, chat_template=chat_template, **sampling)
    if chat_template:
        raise GymwrightError("--chat-template is for a local model; give a server its own when you start it")
    api: Any = name.value
    if not (
        base_url or key or any(os.environ.get(f"{api.upper()}_{part}") for part in ("API_KEY", "BASE_URL"))
    ):
        raise GymwrightError(f"give {model}'s server with --base-url, or set {api.upper()}_API_KEY")
    endpoint = Endpoint(model, base_url, api, key, timeout=600, extra=extra, **sampling)
    endpoint.require()
    return endpoint


def _likely_policy(model: str | None, base_url: str | None) -> PolicyName:
    is_local = (
        model
        and ("/" in model or Path(model).is_dir())
        and not (base_url or os.environ.get("OPENAI_BASE_URL"))
    )
    return PolicyName.LOCAL if is_local else PolicyName.OPENAI
