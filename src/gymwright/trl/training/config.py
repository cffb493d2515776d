"""A plan's `GRPOConfig`."""

import dataclasses
import difflib
import math
import re
import typing
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from types import NoneType
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError
from trl import GRPOConfig

from gymwright.core.errors import GymwrightError, one_line
from gymwright.trl.training.plan import Plan

GROUP_SIZE = 8
_DAY = 86_400


def grpo_config(plan: Plan) -> Any:
    types = {field.name: field.type for field in dataclasses.fields(GRPOConfig) if field.init}
    given = {name: _checked(name, value, types) for name, value in plan.config.items()}
    if given.get("remove_unused_columns"):
        raise GymwrightError("remove_unused_columns would drop the column that names each rollout's task")
    if (given.get("num_generations", GROUP_SIZE) or 0) < 2:
        raise GymwrightError("num_generations is at least 2, since a lone rollout has no advantage")
    try:
        return GRPOConfig(**(_defaults(plan, given) | given | {"output_dir": str(plan.folder)}))
    except (ValueError, TypeError, ImportError) as error:
        raise GymwrightError(f"GRPOConfig: {error}") from error


def fit_evaluation(config: Any, plan: Plan, samples: int) -> None:
    """Several ranks play a whole batch however few held-out tasks there are, so keep it no larger."""
    if config.world_size > 1 and samples and "per_device_eval_batch_size" not in plan.config:
        group = config.num_generations_eval or config.num_generations
        enough = group * math.ceil(samples / group / config.world_size)
        config.per_device_eval_batch_size = min(config.per_device_eval_batch_size, enough)


@contextmanager
def blaming_fields(plan: Plan) -> Iterator[None]:
    """TRL and Transformers check some fields, such as `loss_type`, only when they first use them."""
    try:
        yield
    except ValueError as error:
        said = one_line(error)
        words = set(re.findall(r"\w+", said))
        for name, value in plan.config.items():
            if name in words or (isinstance(value, str) and value in words):
                raise GymwrightError(
                    f"the trainer refuses {name}={value} ({said}); change it in --config"
                ) from error
        raise


def _checked(name: str, value: Any, types: Mapping[str, Any]) -> Any:
    """GRPOConfig checks no types, and would take `use_vllm="no"` for a yes."""
    if name not in types:
        close = difflib.get_close_matches(name, types, n=1)
        raise GymwrightError(
            f"GRPOConfig has no field {name!r}" + (f"; did you mean {close[0]}?" if close else "")
        )
    kinds = set(typing.get_args(types[name]) or [types[name]])
    if name.endswith("_kwargs") and not (isinstance(value, Mapping | None) or str(value).startswith("{")):
        raise GymwrightError(f'{name} takes an object, such as {{"name": 1}}, not {value!r}')
    if not kinds <= {bool, int, float, NoneType}:
        return value
    if value == "none" and NoneType in kinds:
        return None
    with suppress(ValidationError):
        checked = TypeAdapter(types[name]).validate_python(value)
        if not (isinstance(checked, float) and math.isnan(checked)):
            return checked if isinstance(value, str) else value
    raise GymwrightError(f"{name} takes {'true or false' if bool in kinds else 'a number'}, not {value!r}")


def _defaults(plan: Plan, given: Mapping[str, Any]) -> dict[str, Any]:
    group = given.get("num_generations", GROUP_SIZE)
    eval_group = given.get("num_generations_eval", 1) or group
    defaults = {
        "num_generations": group,
        "per_device_train_batch_size": group,
        "num_generations_eval": 1,
        "per_device_eval_batch_size": eval_group * max(1, 16 // eval_group),
        "learning_rate": 1e-6 if plan.lora_rank is None else 1e-5,
        # An environment cannot end a TRL rollout, so a model that keeps calling needs a limit.
        "max_tool_calling_iterations": 32,
        # The other ranks wait while one's set-up, call and grading each run out of time.
        "ddp_timeout": 1800 + 3 * math.ceil(min(plan.spec.get("timeout", 3600) or _DAY, _DAY)),
        "logging_steps": 1,
        "save_steps": 50,
        "save_total_limit": 2,
        "report_to": "none",
    }
    if given.get("use_cpu") or not torch.accelerator.is_available():
        defaults |= {"use_cpu": True, "bf16": False, "activation_checkpointing": False}
    return defaults
