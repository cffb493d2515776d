"""Parses a target of another framework, such as `skyrl:gsm8k#data=train.parquet`."""

import json
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from gymwright.authoring.settings import parse_settings
from gymwright.core.errors import DeclarationError
from gymwright.core.secrets import keep_secret
from gymwright.interop.verifiers_release import is_classic_file


class Framework(NamedTuple):
    """How one framework's targets are loaded."""

    gym: str
    """The name of its Gym class, in the module that has the framework's name."""
    example: str
    runs_here: bool
    """Whether it has no server of its own, so that its code runs in our process or under `--python`."""


FRAMEWORKS = {
    "openenv": Framework("OpenEnvGym", "openenv:http://127.0.0.1:8000", runs_here=False),
    "nemo": Framework("NemoGym", "nemo:http://127.0.0.1:8000#data=example.jsonl", runs_here=False),
    "verifiers": Framework("VerifiersGym", "verifiers:my-taskset", runs_here=True),
    "skyrl": Framework("SkyRLGym", "skyrl:gsm8k#data=train.parquet", runs_here=True),
    "gymnasium": Framework("GymnasiumGym", "gymnasium:FrozenLake-v1", runs_here=True),
}

_TARGET = re.compile(rf"({'|'.join(FRAMEWORKS)}):([^#]*)(?:#(.*))?", re.DOTALL)
_PYTHON_FILE = re.compile(r"([^#]+\.py)(#.*)?", re.DOTALL)
_FILES = ("data", "test_data")
_CREDENTIAL = re.compile(
    r"(api_?key|secret_key|client_secret|(api|access|auth|hf)_token|password)$", re.IGNORECASE
)


class CommonSettings(BaseModel, frozen=True):
    """The settings that mean the same for every framework."""

    python: str | None = None
    data: Path | None = None
    test_data: Path | None = None
    tasks: int | None = Field(default=None, gt=0)
    """The most tasks to take from each split."""
    name: str | None = Field(default=None, pattern=r"^[\w.-]+$")
    floor: FiniteFloat | None = None
    maximum: FiniteFloat | None = None
    dense: bool | None = None
    show_errors: bool = False
    """Whether a tool's exception is shown to the model, as in its framework, rather than invalid."""


@dataclass(frozen=True)
class ForeignTarget:
    """A parsed target of the form `FRAMEWORK:ADDRESS#name=value`."""

    framework: str
    address: str
    """The environment's id, or its server's URL."""
    written: Mapping[str, str] = field(default_factory=dict)
    """The settings after the `#`, as the user wrote them."""
    env_name: str | None = None
    api_key: str | None = field(default=None, repr=False)
    author_key: str | None = field(default=None, repr=False)

    @classmethod
    def read(cls, target: object) -> Self | None:
        """Parse a target, or return None if it names no framework. Raises `DeclarationError` if malformed.

        A Python file that holds a classic Verifiers environment is read as `verifiers:FILE`.
        """
        target = os.fspath(target) if isinstance(target, os.PathLike) else target
        if isinstance(target, str) and (file := _PYTHON_FILE.fullmatch(target)) and is_classic_file(file[1]):
            target = f"verifiers:{target}"
        if not (isinstance(target, str) and (match := _TARGET.fullmatch(target))):
            return None
        framework, address, settings = match.groups()
        if not address:
            raise DeclarationError(
                f"{target} names no environment; write it as {FRAMEWORKS[framework].example}"
            )
        written = parse_settings(settings or "", dotted=True)
        keep_secret(keys=[text for name, text in written.items() if _CREDENTIAL.search(name)])
        return cls(framework, address, written)

    def __str__(self) -> str:
        settings = ",".join(f"{name}={value}" for name, value in self.written.items())
        return f"{self.framework}:{self.address}#{settings}".removesuffix("#")

    @property
    def runs_here(self) -> bool:
        """Whether the framework's code runs on this machine, rather than behind a server."""
        return FRAMEWORKS[self.framework].runs_here

    @property
    def settings(self) -> CommonSettings:
        """The settings that all frameworks have. Raises `DeclarationError` for a bad value."""
        try:
            return CommonSettings.model_validate(self.written)
        except ValidationError as error:
            problem = error.errors()[0]
            name, why = str(problem["loc"][0]), problem["msg"].lower()
            raise DeclarationError(f"the setting {name}={self.written[name]}: {why}") from None

    @property
    def own_settings(self) -> dict[str, Any]:
        """The settings that go to the framework, with their values read as JSON where they can be.

        A dot in a name nests it. The prefix `env.` passes on a name that is also one of ours.
        """
        nested: dict[str, Any] = {}
        for name, text in self.written.items():
            if name not in CommonSettings.model_fields:
                *parents, last = name.removeprefix("env.").split(".")
                holder = nested
                for parent in parents:
                    if not isinstance(holder := holder.setdefault(parent, {}), dict):
                        raise DeclarationError(f"the setting {parent} has a value, so {name} cannot have one")
                holder[last] = _value(text)
        return nested

    def without_credentials(self) -> Self:
        """Return a copy without the settings that are named like a key or a password."""
        return replace(
            self, written={name: text for name, text in self.written.items() if not _CREDENTIAL.search(name)}
        )

    def absolute(self) -> Self:
        """Return a copy whose paths mean the same from any working folder."""
        paths = {
            name: absolute_program(text) if name == "python" else str(Path(text).expanduser().absolute())
            for name, text in self.written.items()
            if name in (*_FILES, "python")
        }
        is_file = self.framework == "verifiers" and self.address.endswith(".py")
        address = str(Path(self.address).expanduser().absolute()) if is_file else self.address
        return replace(self, address=address, written={**self.written, **paths})


@dataclass(frozen=True)
class FileTarget:
    """A Python file with `Environment` classes, which another Python is to import."""

    text: str
    """`FILE.py[:Class][#name=value]`, with an absolute path."""
    options: Mapping[str, Any]
    """The keyword arguments of `load`, as plain data."""
    is_locked: bool = False
    """Whether that Python checks the file's lock, which only it can do."""

    def __str__(self) -> str:
        return self.text.partition("#")[0]


def absolute_program(program: str | os.PathLike[str]) -> str:
    """Return the absolute path of a program, which is looked up on `PATH` if need be.

    Links are not resolved, since a virtual environment's Python is a link, and finds its packages by where
    that lies.
    """
    path = Path(program).expanduser()
    return str((path if path.exists() else Path(shutil.which(path) or path)).absolute())


def _value(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text
