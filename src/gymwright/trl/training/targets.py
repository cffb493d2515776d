"""Loading a plan's targets, and finding at once what is wrong with them."""

import logging
import math
from collections.abc import Sequence
from typing import Any

from gymwright.audit.current import audit_doubt
from gymwright.core.errors import GymwrightError
from gymwright.interop.target import ForeignTarget
from gymwright.targets import Target, load, local_path
from gymwright.trl.background import background
from gymwright.trl.training.plan import Plan

logger = logging.getLogger(__name__)


def loaded(target: Target, plan: Plan) -> Target:
    """A folder, a data file or another framework's tasks are read once, for training and evaluation."""
    if ForeignTarget.read(target) or plan.load_options.get("ray"):
        return load(target, **plan.load_options, **_access(plan))
    path = local_path(target)
    return load(target, **plan.load_options) if path and path.suffix != ".py" else target


def check_targets(plan: Plan) -> None:
    async def reach(target: Target) -> None:
        async with load(target, **_access(plan)) as gym:
            for split in filter(None, (plan.spec.get("split", "train"), plan.eval_split)):
                await gym.check_split(split)
            if doubt := audit_doubt(gym.info, plan.store):
                logger.warning("%s may pay for hacks: %s; see gymwright audit", gym.info.name, doubt)

    if plan.weights:
        _check_weights(plan.weights, len(plan.targets))
    for target in plan.targets:
        background().run(reach(target))


def _check_weights(weights: Sequence[float], count: int) -> None:
    if len(weights) != count or not all(0 < weight < math.inf for weight in weights):
        raise GymwrightError(f"give one positive --weight for each of the {count} targets")


def _access(plan: Plan) -> dict[str, Any]:
    return {key: plan.spec.get(key) for key in ("env_name", "api_key", "author_key")}
