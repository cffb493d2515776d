"""A plan's `GRPOConfig`."""

import dataclasses
import difflib
from typing import Any

import torch
from trl import GRPOConfig

from gymwright.core.errors import GymwrightError
from gymwright.trl.training.plan import Plan

GROUP_SIZE = 8


def grpo_config(plan: Plan) -> Any:
    known = [field.name for field in dataclasses.fields(GRPOConfig) if field.init]
    for name in plan.config.keys() - set(known):
        close = difflib.get_close_matches(name, known, n=1)
        raise GymwrightError(
            f"GRPOConfig has no field {name!r}" + (f"; did you mean {close[0]}?" if close else "")
        )
    try:
        return GRPOConfig(**(_defaults(plan) | dict(plan.config)))
    except (ValueError, TypeError, ImportError) as error:
        raise GymwrightError(f"GRPOConfig: {error}") from error


def _defaults(plan: Plan) -> dict[str, Any]:
    group = plan.config.get("num_generations", GROUP_SIZE)
    defaults = {
        "output_dir": str(plan.output),
        "num_generations": group,
        "per_device_train_batch_size": group,
        "num_generations_eval": 1,
        "per_device_eval_batch_size": 16,
        "learning_rate": 1e-6 if plan.lora_rank is None else 1e-5,
        # An environment cannot end a TRL rollout, so a model that keeps calling needs a limit.
        "max_tool_calling_iterations": 32,
        "logging_steps": 1,
        "save_steps": 50,
        "save_total_limit": 2,
        "report_to": "none",
    }
    if plan.config.get("use_cpu") or not torch.accelerator.is_available():
        defaults |= {"use_cpu": True, "bf16": False, "activation_checkpointing": False}
    return defaults
