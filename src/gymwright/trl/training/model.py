"""The tokenizer and adapters for a plan's model."""

from typing import Any

from jinja2 import TemplateSyntaxError
from peft import LoraConfig
from transformers import AutoConfig, AutoProcessor, AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template
from trl.chat_template_utils import add_response_schema, supports_tool_calling

from gymwright.core.errors import GymwrightError
from gymwright.models.loading import loading_model
from gymwright.models.templated import template_text
from gymwright.trl.training.plan import Plan


def load_processor(plan: Plan, config: Any) -> Any:
    """The model's tokenizer, or its processor if it sees images, with a template that can call tools."""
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
        raise GymwrightError(f"{name} is not valid Jinja; mend line {error.lineno}: {error}") from error


def lora_config(plan: Plan) -> Any:
    if plan.lora_rank is None:
        return None
    defaults = {"lora_alpha": 2 * plan.lora_rank, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    return LoraConfig(r=plan.lora_rank, **defaults | dict(plan.lora))
