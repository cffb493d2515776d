"""Shared flags are declared once: a dataclass among a command's parameters stands for its fields."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any


def with_groups_spread(command: Callable[..., None]) -> Callable[..., None]:
    """The command as Typer needs it, with a parameter for each flag."""
    flags: list[inspect.Parameter] = []
    groups: dict[str, Any] = {}
    for parameter in inspect.signature(command).parameters.values():
        if is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            flags += _fields_of(parameter.annotation)
        else:
            flags.append(parameter)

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


def _fields_of(group: Any) -> list[inspect.Parameter]:
    return list(inspect.signature(group).parameters.values())
