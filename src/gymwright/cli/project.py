"""The project file, `gymwright.toml`, which holds default values for the commands' flags."""

import difflib
import json
import os
import sys
import tomllib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from gymwright.core.errors import GymwrightError

FILE = "gymwright.toml"
VARIABLE = "GYMWRIGHT_PROJECT_FILE"

Flags = Mapping[str, Any]
"""A command's parameters, by their flags without the dashes in front."""


def defaults_for(command: str, commands: Collection[str], flags_of: Callable[[str], Flags]) -> dict[str, Any]:
    """Return what the project file sets for a command, by the names of its parameters, and say so.

    A key at the top applies to each command that has that flag, and one in a command's table to that command.
    Raises `GymwrightError` for a file that cannot be read, or that names a flag which does not exist.
    """
    file = Path(os.environ.get(VARIABLE) or FILE)
    if not (file.exists() or os.environ.get(VARIABLE)):
        return {}
    try:
        written = _by_flag(tomllib.loads(file.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError) as error:
        raise GymwrightError(f"cannot read {file}: {getattr(error, 'strerror', None) or error}") from None
    for name in written.keys() & set(commands):
        if not isinstance(written[name], dict):
            raise GymwrightError(f"in {file}, {name} is a command, so write it as the table [{name}]")
    flags, own = flags_of(command), _by_flag(written.get(command, {}))
    shared = {name: value for name, value in written.items() if name not in commands}
    for name in own.keys() - flags.keys():
        raise _unknown(file, f"{command} has no flag --{name}", name, flags)
    for name in shared.keys() - flags.keys():
        # Importing every command takes a second, so only a key that looks like a mistake is looked up.
        is_suspect = difflib.get_close_matches(name, [*flags, *commands], cutoff=0.75)
        if is_suspect and not any(name in flags_of(other) for other in commands):
            raise _unknown(file, f"no command has the flag --{name}", name, [*flags, *commands])
    chosen = {name: value for name, value in (shared | own).items() if name in flags}
    if chosen:  # a folder that was downloaded may have such a file
        print(f"Defaults from {file}: {', '.join(chosen)}", file=sys.stderr)
    return {flags[name].name: _as_given(file, name, flags[name], value) for name, value in chosen.items()}


def _by_flag(table: Mapping[str, Any]) -> dict[str, Any]:
    return {name.lower().replace("_", "-").removeprefix("--"): value for name, value in table.items()}


def _as_given(file: Path, name: str, parameter: Any, value: Any) -> Any:
    """Return a value as it would be typed, so that the command checks it the same way. A table is JSON."""
    values = [
        json.dumps(each, default=str) if isinstance(each, dict | bool) else str(each)
        for each in (value if isinstance(value, list) else [value])
    ]
    if parameter.multiple or parameter.nargs == -1:
        return values
    if isinstance(value, list):
        raise GymwrightError(f"in {file}, {name} takes one value, and not a list")
    return values[0]


def _unknown(file: Path, problem: str, name: str, known: Collection[str]) -> GymwrightError:
    near = difflib.get_close_matches(name, known, n=1)
    return GymwrightError(f"in {file}: {problem}" + "".join(f"; did you mean {each}?" for each in near))
