"""Finding the run that `--resume` goes on with."""

import logging
from collections.abc import Mapping
from typing import Any

from gymwright.core.errors import GymwrightError
from gymwright.runs.records import Played, Run
from gymwright.runs.store import Store

logger = logging.getLogger(__name__)


def run_to_resume(store: Store, origin: Played, settings: Mapping[str, Any]) -> Run | None:
    """The latest evaluation of this target on these terms. Refuses to pass over an unfinished one."""
    name, now = origin.info.name, _terms(origin, settings)

    def differences(run: Run) -> list[str]:
        before = _terms(run.environments[name], run.settings)
        return [key for key in sorted(before | now) if before.get(key) != now.get(key)]

    runs = [
        run
        for run in store.runs()
        if run.kind == "eval" and name in run.environments and run.environments[name].target == origin.target
    ]
    if same := next((run for run in runs if not differences(run)), None):
        return same
    if runs:
        changed = f"run {runs[0].id} had another {', '.join(differences(runs[0]))}"
        if not runs[0].finished:
            raise GymwrightError(f"{changed}; give the same, or leave --resume out")
        logger.warning("%s, so this is a new run", changed)
    return None


def _terms(origin: Played, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Flat, so that a difference can be named."""
    terms = dict(settings)
    for name, value in terms.pop("harness", {}).items():
        terms[f"harness {name}" if name in settings else name] = value  # the sampler has a max_tokens too
    terms |= origin.model_dump(mode="json")["options"]
    return terms | {"grader": origin.info.digest}
