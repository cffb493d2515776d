"""Asks the packages of data sets' publishers how to run a row's tests, and what their log says.

These functions are jobs of `limited_worker`. The packages are slow to import, one reads a `.env` file, and a
hostile log can make their patterns endless.
"""

import importlib
import pkgutil
import re
from collections.abc import Callable
from typing import Any

_COLOUR = re.compile(r"\x1b\[[\d;]*m|\r")


def parse(publisher: str, name: str, log: str) -> dict[str, str] | None:
    """Return the status of each test in a log, or None if the publisher has no such parser.

    `name` is a function of `swebench`, a repository of `swesmith`, or a function of any other module.
    R2E-Gym's parser is in no package, so its format is read here.
    """
    if publisher == "r2e-gym":
        return _r2e_statuses(log)
    if publisher == "swesmith":
        return dict(_profile(name).log_parser(log))
    if publisher == "swebench":
        return dict(packaged(log, None)) if (packaged := _swebench_parser(name)) else None
    return dict(own(log)) if (own := getattr(importlib.import_module(publisher), name, None)) else None


def recipe(publisher: str, row: dict[str, Any]) -> dict[str, str]:
    """Return the `script` that tests a row, its `parser` and its `python`; or nothing for an unknown one."""
    if publisher == "swesmith":
        profile = _profile(row["repo"])
        return {"script": profile.test_cmd, "python": getattr(profile, "python_version", "")}
    from swebench.harness.constants import MAP_REPO_VERSION_TO_SPECS
    from swebench.harness.log_parsers import MAP_REPO_TO_PARSER
    from swebench.harness.test_spec.create_scripts import make_eval_script_list

    if not (specs := MAP_REPO_VERSION_TO_SPECS.get(row["repo"], {}).get(row["version"])):
        return {}
    script = make_eval_script_list(row, specs, "testbed", "/testbed", row["base_commit"], row["test_patch"])
    parser = MAP_REPO_TO_PARSER[row["repo"]].__name__
    return {"script": "\n".join(script), "parser": parser, "python": specs.get("python", "")}


def _swebench_parser(name: str) -> Callable[[str, None], dict[str, str]] | None:
    from swebench.harness import log_parsers

    languages = [f"{log_parsers.__name__}.{each.name}" for each in pkgutil.iter_modules(log_parsers.__path__)]
    found = (getattr(importlib.import_module(language), name, None) for language in languages)
    return next(filter(None, found), None) if name.startswith("parse_") else None


def _profile(repository: str) -> Any:
    from swesmith.profiles import registry
    from swesmith.profiles.python import PythonProfile

    return registry.get(repository) if repository in registry.data else PythonProfile()


def _r2e_statuses(log: str) -> dict[str, str]:
    """Read pytest's short summary. A test is named without its file, and with dots for `::`."""
    summary = [*_COLOUR.sub("", log).split("short test summary info"), ""][1]
    statuses = {}
    for line in summary.split("\n"):
        if status := next((each for each in ("PASSED", "FAILED", "ERROR") if each in line), None):
            statuses[".".join(line.split("::")[1:]).partition(" - ")[0]] = status
    return statuses
