"""The flags that choose a model, and the policy that they make."""

import os
from dataclasses import dataclass
from enum import StrEnum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from gymwright.cli.values import read_config
from gymwright.core.errors import GymwrightError

if TYPE_CHECKING:
    from gymwright.models import Policy

PANEL = "Model"


class PolicyName(StrEnum):
    """The choices of `--policy`."""

    OPENAI = auto()
    RESPONSES = auto()
    ANTHROPIC = auto()
    LOCAL = auto()
    REFERENCE = auto()
    NOOP = auto()


@dataclass(frozen=True)
class ModelFlags:
    """The flags that say which model plays, and how it is sampled."""

    model: Annotated[
        str | None, Option(help="Its name at the API, on the Hub, or a folder.", rich_help_panel=PANEL)
    ] = None
    base_url: Annotated[
        str | None, Option(help="Such as http://127.0.0.1:8000/v1.", rich_help_panel=PANEL)
    ] = None
    policy: Annotated[
        PolicyName | None,
        Option(
            help="What plays.",
            show_default="local for owner/name with no URL; else openai",
            rich_help_panel=PANEL,
        ),
    ] = None
    model_key: Annotated[
        str | None,
        Option(envvar="GYMWRIGHT_MODEL_KEY", help="The key for --base-url.", rich_help_panel=PANEL),
    ] = None
    temperature: Annotated[float | None, Option(min=0, help="For sampling.", rich_help_panel=PANEL)] = None
    max_tokens: Annotated[int, Option(min=1, help="Of one reply.", rich_help_panel=PANEL)] = 4096
    request: Annotated[
        list[str] | None, Option(help="Another field of each request, as name=value.", rich_help_panel=PANEL)
    ] = None
    price: Annotated[
        list[str] | None,
        Option(help="Of a million tokens, as prompt=, completion= or cached=.", rich_help_panel=PANEL),
    ] = None
    chat_template: Annotated[
        str | None, Option(help="For a local model: a Jinja file, or one of TRL's.", rich_help_panel=PANEL)
    ] = None

    @property
    def are_given(self) -> bool:
        """Whether any flag names a model."""
        return bool(self.model or self.policy or self.base_url)

    def make(self) -> "Policy":
        """Return the policy. Raises `GymwrightError` if the flags disagree, or its server is down."""
        from gymwright.models import Noop, Reference

        name = self.policy or self._likely_policy()
        if name in (PolicyName.REFERENCE, PolicyName.NOOP):
            return Noop() if name == PolicyName.NOOP else Reference()
        if not self.model:
            raise GymwrightError(
                "say what is to play: --model with --base-url, or --policy reference or noop"
            )
        return self._local(self.model) if name == PolicyName.LOCAL else self._endpoint(self.model, name.value)

    def _likely_policy(self) -> PolicyName:
        could_be_local = self.model and ("/" in self.model or Path(self.model).is_dir())
        has_server = self.base_url or os.environ.get("OPENAI_BASE_URL")
        return PolicyName.LOCAL if could_be_local and not has_server else PolicyName.OPENAI

    def _local(self, model: str) -> "Policy":
        from gymwright.models.local import load_local

        if self.request or self.price:
            flag = "--request" if self.request else "--price"
            raise GymwrightError(f"{flag} is for a model on a server; leave it out, or give --base-url")
        return load_local(
            model, chat_template=self.chat_template, temperature=self.temperature, max_tokens=self.max_tokens
        )

    def _endpoint(self, model: str, api: Any) -> "Policy":
        from gymwright.models.endpoint import Endpoint, check_is_listening, lacks_access

        if self.chat_template:
            raise GymwrightError(
                "--chat-template is for a local model; give a server its own when you start it"
            )
        endpoint = Endpoint(
            model,
            self.base_url,
            api,
            self.model_key,
            temperature=self.temperature,
            max_tokens=self.max_tokens,
            extra=read_config(self.request or (), "--request"),
            prices=read_config(self.price or (), "--price"),
        )
        if lacks_access(endpoint):
            raise GymwrightError(
                f"give {model}'s server with --base-url, or set {endpoint.maker.upper()}_API_KEY"
            )
        endpoint.require()
        check_is_listening(endpoint)
        return endpoint
