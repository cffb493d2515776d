"""Options whose values need reading."""

import difflib
import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gymwright.core.errors import GymwrightError, UnknownTask, one_line

if TYPE_CHECKING:
    from gymwright.core.gym import Gym
    from gymwright.runs.records import StoredRun
    from gymwright.runs.store import Store

MAX_SEARCHED = 100_000

# YAML 1.1 reads 1e-5 as text, and so would make a string of most learning rates.
_EXPONENT_FORM = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+")
_CONSTANTS = {"True": True, "False": False, "None": None}  # but "none" is a choice of several fields


def read_config(entries: Iterable[str], flag: str = "--config") -> dict[str, Any]:
    """Merge entries that are each `field=value`, a JSON object, or a JSON or YAML file. Later ones win."""
    config: dict[str, Any] = {}
    for entry in entries:
        name, equals, text = entry.partition("=")
        if entry.lstrip().startswith("{"):
            config |= _fields(entry, flag)
        elif equals and name.replace("-", "_").isidentifier():
            config[name.replace("-", "_")] = _value(text)
        else:
            config |= _fields(_read(Path(entry), flag), entry)
    return config


def read_secrets(entries: Iterable[str]) -> dict[str, str]:
    """Read entries that are each `NAME=value`, or a variable's name, which keeps it out of process lists."""
    secrets = {}
    for entry in entries:
        name, equals, value = entry.partition("=")
        if not equals and name not in os.environ:
            raise GymwrightError(f"--secret {name}: that variable is not set")
        secrets[name] = value if equals else os.environ[name]
    return secrets


def chosen_run(store: "Store", name: str, suits: "Callable[[StoredRun], object]") -> "StoredRun":
    """Return the run with this name, where `last` is the newest that suits the command, if any does."""
    found = store.run(name)
    return next(filter(suits, store.runs()), found) if name == "last" else found


def run_with_rollouts(store: "Store", name: str) -> "StoredRun":
    """Return the run with this name, where `last` is the newest that has rollouts."""
    return chosen_run(store, name, lambda run: store.rows_where("run = ? LIMIT 1", run.id))


async def task_index(gym: "Gym", split: str, given: str) -> int:
    """Return the index of a task that is given by its index or its name. Raises `UnknownTask`."""
    if re.fullmatch(r"-?[0-9]+", given):
        return await gym.locate(split, int(given))
    names = [
        next((str(task[key]) for key in ("name", "id", "task_id", "instance_id") if key in task), "")
        for task in await gym.tasks(split, 0, MAX_SEARCHED)
    ]
    for index, name in enumerate(names):
        if given in (name, name.rpartition("/")[2]):
            return index
    near = "".join(f"; did you mean {each}?" for each in difflib.get_close_matches(given, names, n=1))
    where = f"the first {MAX_SEARCHED:,} tasks of " * (len(names) == MAX_SEARCHED) + repr(split)
    raise UnknownTask(f"{gym.info.name} has no task called {given!r} in {where}{near or '; give its index'}")


def stored_rollout(store: "Store", name: str) -> int:
    """Return the id of a rollout that is given by its id, or as `last`."""
    if name == "last":
        run = run_with_rollouts(store, name)
        if rows := store.rows_where("run = ? ORDER BY id DESC LIMIT 1", run.id):
            return rows[0].id
        raise GymwrightError(f"{store.folder} has no rollouts")
    if not (name.isascii() and name.isdecimal()):
        raise GymwrightError(
            f"a rollout is named by its number, or `last`; `gymwright runs {name}` lists a run's"
        )
    return int(name)


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        pass
    if re.fullmatch(r"[-+]?\.\d+", text):
        return float(text)
    return _CONSTANTS.get(text, text)


def _read(path: Path, flag: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise GymwrightError(f"{flag} takes field=value or a file; {path}: {error.strerror}") from None


def _fields(text: str | bytes, source: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)  # first, since YAML refuses the tabs that JSON allows
    except ValueError:
        fields = _yaml(text, source)
    if not isinstance(fields, dict) or not all(isinstance(name, str) for name in fields):
        raise GymwrightError(f"{source} must hold fields by name, such as `beta: 0.04`")
    return fields


def _yaml(text: str | bytes, source: str) -> Any:
    import yaml  # slow to import

    class Loader(yaml.SafeLoader):  # type: ignore[misc]
        pass

    Loader.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(f"{_EXPONENT_FORM.pattern}$"), "-+0123456789"
    )
    try:
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        raise GymwrightError(f"{source} is neither JSON nor YAML: {one_line(error)}") from None
