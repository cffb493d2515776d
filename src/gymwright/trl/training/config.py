"""A plan as TRL takes it: the `GRPOConfig`, the tokenizer and the LoRA adapters."""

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
from jinja2 import TemplateSyntaxError
from peft import LoraConfig
from pydantic import TypeAdapter, ValidationError
from transformers import AutoConfig, AutoProcessor, AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template
from trl import GRPOConfig
from trl.chat_template_utils import add_response_schema, supports_tool_calling

from gymwright.core.errors import GymwrightError, one_line
from gymwright.models.templated import loading_model, template_text
from gymwright.trl.training.plan import Plan

GROUP_SIZE = 8
_DAY = 86_400
_BATCH_FIELDS = {
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "steps_per_generation",
    "generation_batch_size",
}


def grpo_config(plan: Plan) -> Any:
    """Return a plan's `GRPOConfig`. Raises `GymwrightError` for an unknown field or a bad value."""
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
    """Shrink the evaluation batch to the held-out tasks, since several ranks play all of it however few there
    are.
    """
    if config.world_size > 1 and samples and "per_device_eval_batch_size" not in plan.config:
        group = config.num_generations_eval or config.num_generations
        enough = group * math.ceil(samples / group / config.world_size)
        config.per_device_eval_batch_size = min(config.per_device_eval_batch_size, enough)


@contextmanager
def explaining_bad_fields(plan: Plan) -> Iterator[None]:
    """Name the field in `--config` behind an error in the block. TRL checks some, like `loss_type`, only on
    use.
    """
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
    """Return a field's value in its type.

    GRPOConfig checks none, and would take `use_vllm="no"` for a yes.
    """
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
        # vLLM's pins hold transformers at a version that still has the older name.
        kind = "activation" if hasattr(GRPOConfig, "activation_checkpointing") else "gradient"
        defaults |= {"use_cpu": True, "bf16": False, f"{kind}_checkpointing": False}
        # A CPU gains little from a batch, and one rollout at a time needs a fraction of the memory.
        if not given.keys() & _BATCH_FIELDS:
            defaults |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": group}
    return defaults


def load_processor(plan: Plan, config: Any) -> Any:
    """Return the model's tokenizer, or a vision model's processor, with a template that can call tools."""
    source = {
        "trust_remote_code": config.trust_remote_code,
        "revision": (config.model_init_kwargs or {}).get("revision"),
    }
    with loading_model(plan.model):
        has_vision = hasattr(AutoConfig.from_pretrained(plan.model, **source), "vision_config")
        loader = AutoProcessor if has_vision else AutoTokenizer
        processor = loader.from_pretrained(plan.model, padding_side="left", truncation_side="left", **source)
    template = f"the chat template {plan.chat_template or f'of {plan.model}'}"
    if plan.chat_template:
        processor.chat_template = template_text(plan.chat_template)
        _check_syntax(processor.chat_template, template)
    if not supports_tool_calling(processor):
        if plan.harness is not None and processor.chat_template:  # it says so itself, if a task has tools
            return processor
        raise GymwrightError(
            f"{template} cannot call tools; pass --chat-template with one that can "
            "(qwen2_5 suits ChatML models such as SmolLM2)"
        )
    try:
        return add_response_schema(processor)
    except ValueError:
        if getattr(getattr(processor, "tokenizer", processor), "response_template", None) is None:
            raise GymwrightError(
                f"TRL cannot read tool calls in {template}; pass --chat-template with "
                "one that it ships, or save the tokenizer with a response_template"
            ) from None
        return processor


def _check_syntax(text: str, name: str) -> None:
    try:
        render_jinja_template([], chat_template=text)
    except TemplateSyntaxError as error:
        raise GymwrightError(f"{name} is not valid Jinja; fix line {error.lineno}: {error}") from error


def lora_config(plan: Plan) -> Any:
    """Return a plan's `LoraConfig`, or None if it trains every weight."""
    if plan.lora_rank is None:
        return None
    defaults = {"lora_alpha": 2 * plan.lora_rank, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    return LoraConfig(r=plan.lora_rank, **defaults | dict(plan.lora))
