"""A target such as `skyrl:gsm8k#data=train.parquet`, and the Gym that it names."""

import importlib
import json
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from gymwright.core.errors import DeclarationError
from gymwright.core.gym import Gym


class Framework(NamedTuple):
    gym: str
    """The class, in the module that has the framework's name."""
    example: str
    runs_here: bool
    """It has no wire, so its Python runs in our process or under `--python`."""


FRAMEWORKS = {
    "openenv": Framework("OpenEnvGym", "openenv:http://127.0.0.1:8000", runs_here=False),
    "nemo": Framework("NemoGym", "nemo:http://127.0.0.1:8000#data=example.jsonl", runs_here=False),
    "verifiers": Framework("VerifiersGym", "verifiers:my-taskset", runs_here=True),
    "skyrl": Framework("SkyRLGym", "skyrl:gsm8k#data=train.parquet", runs_here=True),
    "gymnasium": Framework("GymnasiumGym", "gymnasium:FrozenLake-v1", runs_here=True),
}

_TARGET = re.compile(rf"({'|'.join(FRAMEWORKS)}):([^#]*)(?:#(.*))?", re.DOTALL)
_NEXT_SETTING = re.compile(r",(?=[\w.]+=)")
_FILES = ("data", "test_data")


class Settings(BaseModel, frozen=True):
    """Those that mean the same for every framework."""

    python: str | None = None
    data: Path | None = None
    test_data: Path | None = None
    tasks: int | None = Field(default=None, gt=0)
    """At most this many in each split."""
    name: str | None = Field(default=None, pattern=r"^[\w.-]+$")
    floor: FiniteFloat | None = None
    maximum: FiniteFloat | None = None
    dense: bool | None = None
    show_errors: bool = False
    """A tool's exception is feedback for the model, as in its framework, and not breakage."""


@dataclass(frozen=True)
class ForeignTarget:
    framework: str
    address: str
    """An id, or a URL."""
    written: Mapping[str, str] = field(default_factory=dict)
    """What follows the `#`."""
    env_name: str | None = None
    api_key: str | None = field(default=None, repr=False)
    author_key: str | None = field(default=None, repr=False)

    @classmethod
    def read(cls, target: object) -> Self | None:
        """None for a target of any other kind."""
        if not (isinstance(target, str) and (match := _TARGET.fullmatch(target))):
            return None
        framework, address, settings = match.groups()
        example = FRAMEWORKS[framework].example
        if not address:
            raise DeclarationError(f"{target} names no environment; write it as {example}")
        pairs = [pair.partition("=") for pair in _NEXT_SETTING.split(settings)] if settings else []
        for name, equals, _ in pairs:
            if not (equals and re.fullmatch(r"\w+(\.\w+)*", name)):
                raise DeclarationError(f"{name!r} is no setting; after the # come name=value, with commas")
        return cls(framework, address, {name: value for name, _, value in pairs})

    def __str__(self) -> str:
        settings = ",".join(f"{name}={value}" for name, value in self.written.items())
        return f"{self.framework}:{self.address}#{settings}".removesuffix("#")

    @property
    def runs_here(self) -> bool:
        return FRAMEWORKS[self.framework].runs_here

    @property
    def settings(self) -> Settings:
        try:
            return Settings.model_validate(self.written)
        except ValidationError as error:
            problem = error.errors()[0]
            name, why = str(problem["loc"][0]), problem["msg"].lower()
            raise DeclarationError(f"the setting {name}={self.written[name]}: {why}") from None

    @property
    def own_settings(self) -> dict[str, Any]:
        """The framework's. A dot nests, and `env.` in front lets through a name that is also ours."""
        nested: dict[str, Any] = {}
        for name, text in self.written.items():
            if name not in Settings.model_fields:
                *parents, last = name.removeprefix("env.").split(".")
                holder = nested
                for parent in parents:
                    if not isinstance(holder := holder.setdefault(parent, {}), dict):
                        raise DeclarationError(f"the setting {parent} has a value, so {name} cannot have one")
                holder[last] = _value(text)
        return nested

    def absolute(self) -> Self:
        """The same from any working folder."""
        paths = {
            name: absolute_program(text) if name == "python" else str(Path(text).expanduser().absolute())
            for name, text in self.written.items()
            if name in (*_FILES, "python")
        }
        return replace(self, written={**self.written, **paths})

    def gym(self, python: str | os.PathLike[str] | None) -> Gym:
        """Not yet connected. `python` overrules the setting."""
        target = self.absolute()
        if (python := target.settings.python if python is None else python) and self.runs_here:
            from gymwright.interop.hosted import HostedGym  # aiohttp is slow to import

            return HostedGym(target, absolute_program(python))
        return target.adapter()

    def adapter(self) -> Gym:
        """The Gym that talks to the framework from this process."""
        module = importlib.import_module(f"{__package__}.{self.framework}")
        gym: Gym = getattr(module, FRAMEWORKS[self.framework].gym)(self)
        return gym


def absolute_program(program: str | os.PathLike[str]) -> str:
    """Links are kept: a virtual environment's Python is one, and knows its packages by where that lies."""
    path = Path(program).expanduser()
    return str((path if path.exists() else Path(shutil.which(path) or path)).absolute())


def _value(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text
