"""Turns a target, as a user writes it, into a Gym."""

import importlib
import inspect
import logging
import os
import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, TypedDict, Unpack

from gymwright.authoring.environment import Environment
from gymwright.authoring.gym import EnvironmentGym, as_gym, can_be_played
from gymwright.authoring.importing import import_file, uses_sdk
from gymwright.authoring.settings import split_settings
from gymwright.core.errors import DeclarationError, GymwrightError
from gymwright.core.gym import Gym
from gymwright.core.secrets import keep_secret
from gymwright.interop.loader import load_foreign, load_hosted_file, with_lock
from gymwright.interop.target import ForeignTarget, absolute_program
from gymwright.sandbox import Backend
from gymwright.tasks.data.options import SUFFIXES, DataOptions, absolute_verifier, is_data_file
from gymwright.tasks.options import TaskOptions

logger = logging.getLogger(__name__)

Target = str | os.PathLike[str] | type[Environment] | Gym

_FORMS = (
    "file.py[:Class], a task folder, a data file, http://HOST:PORT, a catalog name (owner/name), "
    "example:NAME, hf:OWNER/NAME, reasoning-gym:NAME, tau:DOMAIN, openenv:URL, nemo:URL, "
    "verifiers:ID, skyrl:ID or gymnasium:ID"
)
_PREFIXES = ("example:", "hf:", "reasoning-gym:", "tau:")
_PYTHON_FILE = re.compile(r"(?P<path>.+\.py)(?::(?P<name>.*))?")
_CREDENTIALS = re.compile(r"(?<=://)[^/@]*@")
_CATALOG_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(#.+)?")


class LoadOptions(TypedDict, total=False):
    """The keyword arguments of `load`. An option that does not apply to the target is ignored."""

    env_name: str | None
    """The environment to play, where a file or server has several. `URL#name` says the same."""
    toolset: str | None
    """A built-in toolset to add by name, on a server or to an environment that uses the `openreward` SDK."""
    api_key: str | None
    """The server's key. Only a catalog name falls back on `OPENREWARD_API_KEY`."""
    author_key: str | None
    """The key with which a gymwright server gives its reference and evidence."""
    python: str | os.PathLike[str] | None
    """The interpreter, or virtual environment, for a Python file, Verifiers, SkyRL Gym or Gymnasium."""
    ray: str | None
    """Run episodes on Ray: `local`, `auto`, or the address of a cluster's head."""
    ray_cpus: float | None
    """The CPUs for each episode on Ray, in place of what its task asks for. With 0, episodes share actors."""
    # For task folders and the `openreward` SDK's sandboxes: see `TaskOptions`.
    sandbox: str | Backend | None
    image: str | None
    network: str | None
    allow_env: Sequence[str]
    skip_unsupported: bool
    # For data files: see `DataOptions`.
    question: str | None
    answer: str | None
    verifier: str | None
    answer_format: str | None
    tolerance: float | None
    decimal: str | None
    first_choice: int | None


def load(target: Target, **options: Unpack[LoadOptions]) -> Gym:
    """Return the Gym that a target names, not yet connected. Use it with `async with`.

    Raises `GymwrightError` if the target cannot be loaded, or has several environments and names none.

    Args:
        target: `file.py[:Class]`, a task folder or a folder of them, a data file, a URL, a catalog name,
            `example:NAME`, `hf:OWNER/NAME`, `reasoning-gym:NAME`, `tau:DOMAIN`,
            another framework's `KIND:ID`, an `Environment` class or a Gym. All but a
            folder, URL or catalog name may end in `#setting=value`.
        options: See `LoadOptions`.
    """
    gyms = load_all(target, **options)
    if len(gyms) > 1:
        names = ", ".join(gym.info.name for gym in gyms)
        raise GymwrightError(f"{target} has several environments ({names}); choose one, as {target}:NAME")
    return gyms[0]


def load_all(target: Target, **options: Unpack[LoadOptions]) -> list[Gym]:
    """Like `load`, but return a Gym for every environment in a file."""
    address, cpus = options.pop("ray", None), options.pop("ray_cpus", None)
    gyms = load_unlocked(target, **options)
    if (path := local_path(target)) and (file := lock_file(path)).exists():
        from gymwright.tasks.lock import LockedGym

        is_hosted = options.get("python") and _is_python_file(path)
        gyms = [with_lock(gym) if is_hosted else LockedGym(gym, file.absolute()) for gym in gyms]
    if address:
        from gymwright.cluster import RayGym

        return [RayGym(gym, address, cpus=cpus) for gym in gyms]
    if cpus is not None:
        logger.warning("no address of Ray is given, so ray_cpus is not used")
    return gyms


def load_unlocked(
    target: Target,
    *,
    env_name: str | None = None,
    toolset: str | None = None,
    api_key: str | None = None,
    author_key: str | None = None,
    python: str | os.PathLike[str] | None = None,
    **options: Any,
) -> list[Gym]:
    """Like `load_all`, but ignore any lock file, and never run on Ray."""
    for unknown in options.keys() - LoadOptions.__annotations__.keys():
        raise DeclarationError(
            f"load has no option {unknown!r}; it has {', '.join(LoadOptions.__annotations__)}"
        )
    for_data = {name: options.pop(name) for name in DataOptions.__annotations__ if name in options}
    task_options = TaskOptions(**options)
    keep_secret(keys=[api_key, author_key], variables=task_options.allow_env, url=target)
    path, foreign = local_path(target), ForeignTarget.read(target)
    if python and _is_python_file(path):
        _warn_of_unused(for_data, target, "a data file")
        return [
            load_hosted_file(
                absolute(str(target)), python, {**options, "env_name": env_name, "toolset": toolset}
            )
        ]
    if python and not (foreign and foreign.runs_here):
        logger.warning("%s needs no other Python, so python is not used for it", target)
    is_hub = isinstance(target, str) and target.startswith("hf:")
    if isinstance(target, str | os.PathLike) and (
        is_hub or (path and is_data_file(path) and not path.is_dir())
    ):
        text, settings = _split(os.fspath(target))
        return _named([_data_set(path or text, settings, for_data, task_options)], env_name, text)
    _warn_of_unused(for_data, target, "a data file")
    if path and path.is_dir():
        from gymwright.tasks.gym import FolderGym

        return _named([FolderGym(path, task_options)], env_name, str(path))

    def gym_of(environment: type[Environment], settings: Mapping[str, str]) -> Gym:
        if uses_sdk(environment):
            from gymwright.openreward.gym import OpenRewardGym

            return OpenRewardGym(environment, settings, task_options, toolset)
        _warn_of_unused(vars(task_options), target, "a task folder")
        _warn_of_unused({"toolset": toolset}, target, "served, or written for openreward")
        return EnvironmentGym(environment, settings)

    if path:
        text, settings = _split(os.fspath(target))  # type: ignore[arg-type]
        if file := _PYTHON_FILE.fullmatch(text):
            make = partial(gym_of, settings=settings)
            return _in_module(import_file(path), file["name"] or env_name, file["path"], make)
    _warn_of_unused(vars(task_options), target, "a task folder")
    if foreign:
        foreign = replace(foreign, env_name=env_name, api_key=api_key, author_key=author_key)
        return [load_foreign(foreign, python)]
    if not isinstance(target, str | os.PathLike):
        return _named([as_gym(target)], env_name, "the target")
    text, settings = _split(os.fspath(target))
    if text.startswith("example:"):
        return _in_module(
            _example(text.removeprefix("example:")),
            env_name,
            text,
            partial(EnvironmentGym, settings=settings),
        )
    if text.startswith("reasoning-gym:"):
        from gymwright.tasks.data.gym import GeneratedGym

        return _named([GeneratedGym(text.partition(":")[2], settings)], env_name, text)
    if text.startswith("tau:"):
        from gymwright.tasks.tau import TauGym

        return [TauGym.of(text.removeprefix("tau:"), settings)]
    if settings and os.path.isdir(text):  # noqa: PTH112
        raise GymwrightError(f"the folder {text} takes no #settings; put them in its task.toml")
    return [_remote(text, env_name, api_key, author_key, toolset)]


def _data_set(
    place: Path | str, settings: dict[str, str], options: dict[str, Any], tasks: TaskOptions
) -> Gym:
    """Return the Gym of a data file or of `hf:NAME`. Its columns tell repositories from questions."""
    from gymwright.tasks.data.gym import DataGym
    from gymwright.tasks.data.hub_reader import HubData
    from gymwright.tasks.repair.formats import are_instances
    from gymwright.tasks.repair.rows import columns_of

    source: Path | HubData = Path(place)
    if isinstance(place, str):
        parts = [settings.pop(key, None) for key in ("config", "split", "revision")]
        source = HubData(place.removeprefix("hf:"), *parts)
    if any(map((options | settings).get, ("question", "verifier"))) or not are_instances(columns_of(source)):
        _warn_of_unused(vars(tasks), place, "a task folder")
        return DataGym(source, DataOptions.of(options | settings))

    from gymwright.tasks.repair.gym import RowGym
    from gymwright.tasks.repair.instances import RowOptions

    _warn_of_unused(options, place, "a set of questions")
    return RowGym(source, tasks, RowOptions.of(settings))


def local_path(target: Target) -> Path | None:
    """Return the folder, Python file or data file that a target names, or None if it names none."""
    text = os.path.expanduser(target) if isinstance(target, str | os.PathLike) else ""  # noqa: PTH111
    if _is_url(text) or text.startswith(_PREFIXES) or ForeignTarget.read(text):
        return None
    if os.path.isdir(text):  # noqa: PTH112
        return Path(text)
    text = _split(text)[0]
    if file := _PYTHON_FILE.fullmatch(text):
        return Path(file["path"])
    return Path(text) if is_data_file(Path(text)) else None


def absolute(target: str) -> str:
    """Return a target with any paths in it made absolute, so that it means the same from any folder."""
    if foreign := ForeignTarget.read(target):
        return str(foreign.absolute())
    if not (local_path(target) or target.startswith(("hf:", "tau:"))):
        return target
    path, settings = _split(target)
    rest = target.removeprefix(path)
    if verifier := settings.get("verifier"):
        rest = rest.replace(f"verifier={verifier}", f"verifier={absolute_verifier(verifier)}")
    for name in settings.keys() & {"bucket", "repo"}:
        if (folder := Path(settings[name]).expanduser()).is_dir():
            rest = rest.replace(f"{name}={settings[name]}", f"{name}={folder.absolute()}")
    if path.startswith("tau:"):
        return path + rest
    if not path.startswith("hf:"):
        return str(Path(path).expanduser().absolute()) + rest
    return (f"hf:{Path(path[3:]).absolute()}" if Path(path[3:]).is_dir() else path) + rest


def absolute_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return keywords of `load` with any paths among them made absolute."""
    paths = {"verifier": absolute_verifier, "python": absolute_program}
    return {name: paths[name](value) if value and name in paths else value for name, value in options.items()}


def without_credentials(target: str) -> str:
    """Return a target without the user and password of a URL, or another framework's keys."""
    if foreign := ForeignTarget.read(target):
        target = str(foreign.without_credentials())
    return _CREDENTIALS.sub("", target)


def lock_file(path: Path) -> Path:
    """Return where the lock file of a task folder, data file or Python file is, if it has one."""
    if path.is_dir():
        return path / "gymwright.lock"
    return path.with_name(f"{path.name}.lock") if is_data_file(path) else path.with_suffix(".lock")


def _warn_of_unused(options: Mapping[str, Any], target: Target, kind: str) -> None:
    if given := [name for name, value in options.items() if value]:
        logger.warning("%s is not %s, so %s is not used for it", target, kind, " and ".join(given))


def _remote(
    text: str, env_name: str | None, api_key: str | None, author_key: str | None, toolset: str | None
) -> Gym:
    """Return the Gym of a URL or catalog name, or raise `GymwrightError` if the text is neither."""
    is_url = _is_url(text)
    if not is_url and Path(text).name in ("task.toml", "instruction.md"):
        raise GymwrightError(f"a task is a whole folder; give {Path(text).parent} in place of {text}")
    if not is_url and os.path.exists(text):  # noqa: PTH110 (Path raises on names that are too long)
        raise GymwrightError(f"{text} is not a Python file, a folder or a data file ({', '.join(SUFFIXES)})")
    if not is_url and not _CATALOG_NAME.fullmatch(text):
        raise GymwrightError(f"{text!r} is not a file or folder here; a target is {_FORMS}")

    from gymwright.ors.client import RemoteEndpoint, RemoteGym  # aiohttp is slow to import

    address, _, fragment = text.partition("#")
    locate = RemoteEndpoint.of_url if is_url else RemoteEndpoint.of_catalog
    return RemoteGym(replace(locate(address, fragment or env_name, api_key, author_key), toolset=toolset))


def _is_python_file(path: Path | None) -> bool:
    return bool(path and path.suffix == ".py" and not path.is_dir())


def _is_url(target: str) -> bool:
    return "://" in target.partition("#")[0]  # a setting may hold one


def _split(target: str) -> tuple[str, dict[str, str]]:
    """Split off a target's settings, unless it is a URL or an existing path with a `#` in its name."""
    return (target, {}) if _is_url(target) or os.path.exists(target) else split_settings(target)  # noqa: PTH110


def _example(name: str) -> ModuleType:
    package = "gymwright.examples"  # by name: examples are users of this module, not the other way round
    names = [module.name for module in pkgutil.iter_modules(importlib.import_module(package).__path__)]
    if name not in names:
        raise GymwrightError(f"there is no example {name!r}; there is {', '.join(names)}")
    return importlib.import_module(f"{package}.{name}")


def _in_module(
    module: ModuleType, name: str | None, where: str, make: Callable[[type[Environment]], Gym]
) -> list[Gym]:
    """Return a Gym for each environment in a module, or only for the one that is named."""
    classes = [value for value in vars(module).values() if inspect.isclass(value)]
    found = list(dict.fromkeys(c for c in classes if issubclass(c, Environment) and not _is_ours(c)))
    if not found:
        is_foreign = vars(module).get("Environment", Environment) is not Environment
        remedy = "import Environment from gymwright" if is_foreign else "`gymwright new` writes an example"
        raise GymwrightError(f"{where} defines no subclass of gymwright.Environment; {remedy}")
    if name and (exact := [cls for cls in found if cls.__name__ == name]):
        return [make(exact[0])]
    own = [cls for cls in found if cls.__module__ == module.__name__]
    candidates = found if name else own or found
    # Shared base classes are left out. If none is whole, the last one's error says what it lacks.
    playable = [cls for cls in candidates if not _is_base(cls, found) or can_be_played(cls)]
    return _named([make(cls) for cls in playable or candidates[-1:]], name, where)


def _is_ours(cls: type) -> bool:
    return cls.__module__ in (Environment.__module__, "gymwright.openreward.sdk")


def _is_base(cls: type, others: list[type[Environment]]) -> bool:
    return any(other is not cls and issubclass(other, cls) for other in others)


def _named(gyms: list[Gym], name: str | None, where: str) -> list[Gym]:
    """Return the Gyms with this name, or all for None. Raises `GymwrightError` if none has it."""
    if name is None or not all(hasattr(gym, "info") for gym in gyms):
        return gyms
    if chosen := [gym for gym in gyms if gym.info.name == name.lower()]:
        return chosen
    raise GymwrightError(
        f"{where} has no environment {name!r}; it has {', '.join(g.info.name for g in gyms)}"
    )
