"""Loads a classic environment, and finds out what it is and whether it can be played."""

import importlib
import inspect
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from gymwright.authoring.importing import import_file
from gymwright.core.errors import DeclarationError, GymwrightError, Unsupported, one_line
from gymwright.interop.gym import add_working_folder_to_path, import_framework
from gymwright.interop.verifiers_classic.rewards import weighted_functions
from gymwright.interop.verifiers_release import FIRST_WITH_TASKSETS_ONLY, module_name, needs_older, release

OLDEST_RELEASE = (0, 1, 3)

_OWN_AGENTS = {
    "CliAgentEnv": "runs an agent of its own in a hosted sandbox",
    "RLMEnv": "has the model call itself from a REPL",
}


def import_verifiers(address: str) -> ModuleType:
    """Import and return Verifiers. Raises `GymwrightError` unless it is a release that we can drive."""
    os.environ.setdefault("TQDM_DISABLE", "1")  # early releases would draw two bars for each episode
    found = release()
    if found and found >= FIRST_WITH_TASKSETS_ONLY:
        raise needs_older(address)
    if found and found < OLDEST_RELEASE:
        oldest, this = (".".join(map(str, each)) for each in (OLDEST_RELEASE, found))
        raise Unsupported(f"{sys.executable} has verifiers {this}; the oldest that can be used is {oldest}")
    verifiers = import_framework("verifiers", "the environment and the verifiers that it asks for")
    verifiers.Environment  # noqa: B018 (later releases import it, and set up their log, at first use)
    if "VF_LOG_LEVEL" not in os.environ:
        logging.getLogger("verifiers").setLevel(logging.CRITICAL)  # we report each failure ourselves
    return verifiers


def find_loader(address: str) -> Any:
    """Return the `load_environment` of a file or of an installed environment."""
    if address.endswith(".py"):
        module = import_file(Path(address))
    else:
        add_working_folder_to_path()
        name = module_name(address)
        try:
            module = importlib.import_module(name)
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and error.name == name:
                raise GymwrightError(
                    f"{sys.executable} has no module {name}; install the environment there, or name its file"
                ) from None
            raise GymwrightError(f"cannot import {name}: {_described(error)}") from error
    if not callable(loader := getattr(module, "load_environment", None)):
        raise DeclarationError(f"{address} has no load_environment(); a taskset needs 'verifiers>=0.4'")
    return loader


def load_environment(name: str, loader: Any, arguments: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Call `load_environment`, and return the environment and its data sets by split."""
    import verifiers as vf

    signature = inspect.signature(loader)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "none"
        raise DeclarationError(f"load_environment() of {name}: {error}; its settings are {takes}") from None
    try:
        environment = loader(**arguments)
        if not isinstance(environment, vf.Environment):
            raise DeclarationError(
                f"load_environment() of {name} returned {type(environment).__name__}, not an Environment"
            )
        if features := list(dict.fromkeys(_unsupported_features(environment))):  # before any download
            raise Unsupported(f"{name} cannot be played here: {'; '.join(features)}")
        environment.env_id = getattr(environment, "env_id", None) or name
        splits = {"train": _data_set(environment, "dataset"), "test": _data_set(environment, "eval_dataset")}
    except GymwrightError:
        raise
    except (Exception, SystemExit) as error:
        raise GymwrightError(f"cannot load {name}: {_described(error)}") from error
    if not any(splits.values()):
        raise DeclarationError(f"{name} has no tasks")
    return environment, {split: rows for split, rows in splits.items() if rows}


def members(environment: Any) -> list[Any]:
    """Return the environments of an `EnvGroup`, or else the environment itself."""
    if not _is_a(environment, "EnvGroup"):
        return [environment]
    return [member for each in environment.envs for member in members(each)]


def rubrics(rubric: Any) -> list[Any]:
    """Return a rubric, and those that it groups."""
    return [rubric, *(inner for each in getattr(rubric, "rubrics", ()) for inner in rubrics(each))]


def weights(environment: Any) -> list[float]:
    """Return the weight of each of an environment's reward functions."""
    return [weight for each in rubrics(environment.rubric) for _, weight in weighted_functions(each)]


def scores_groups(environment: Any) -> bool:
    """Return whether a rollout's reward may depend on the rest of its group."""
    return any(
        _overrides(rubric, "score_group")
        or any(weight and rubric._is_group_func(each) for each, weight in weighted_functions(rubric))
        for rubric in rubrics(environment.rubric)
        if hasattr(rubric, "_is_group_func")
    )


def converses(environment: Any) -> bool:
    """Return whether the environment may answer a turn that has no calls."""
    if _overrides(environment, "rollout", "is_completed", "no_tools_called", "max_turns_reached"):
        return True
    is_single = _is_a(environment, "SingleTurnEnv") or getattr(environment, "max_turns", None) == 1
    return not (is_single or _is_a(environment, "ToolEnv"))


def requires_reasoning_tags(environment: Any) -> bool:
    """Return whether one of its parsers finds no answer in a reply that lacks `</think>`."""
    holders = [environment, *rubrics(environment.rubric)]
    return any(_is_a(getattr(holder, "parser", None), "ThinkParser") for holder in holders)


def declared_tools(environment: Any) -> list[Any]:
    """Return the tools that an environment offers unless a row brings its own."""
    tools = getattr(environment, "tool_defs", None) or getattr(environment, "oai_tools", None) or ()
    return [tool if isinstance(tool, Mapping) else tool.model_dump() for tool in tools]


def _data_set(environment: Any, name: str) -> Any:
    """Return one of its two data sets, or None. Its own getter would fall back on the other."""
    if getattr(environment, name, None) is None and getattr(environment, f"{name}_source", None) is None:
        return None
    return getattr(environment, f"get_{name}")()


def _unsupported_features(environment: Any) -> Iterator[str]:
    for member in members(environment):
        if any(kind.__module__.startswith("verifiers.v1") for kind in type(member).__mro__):
            yield "it is made of a taskset and a harness, which need 'verifiers>=0.4'"
            continue
        yield from (f"its {kind} {does}" for kind, does in _OWN_AGENTS.items() if _is_a(member, kind))
        if getattr(member, "message_type", "chat") != "chat":
            yield "it continues a text (message_type='completion'), and is no chat"
        scorers = ("score_group", "score_rollout", "score_rollouts")
        has_own_scorer = any(_overrides(rubric, *scorers) for rubric in rubrics(member.rubric))
        if not (any(weights(member)) or has_own_scorer) or not getattr(member, "score_rollouts", True):
            yield "it has no reward"


def _is_a(value: object, name: str) -> bool:
    """Return whether a value is of one of Verifiers' classes, which not every release has."""
    return any(kind.__name__ == name and _is_verifiers(kind) for kind in type(value).__mro__)


def _overrides(value: object, *methods: str) -> bool:
    kinds = [kind for kind in type(value).__mro__ if not _is_verifiers(kind)]
    return any(method in vars(kind) for kind in kinds for method in methods)


def _is_verifiers(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "verifiers"


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {one_line(error):.1000}"
