"""Teach a small model the form of a tool call, and nothing about which tool to call.

Each example is neutral, and is shown once with each tool, so the best the model can learn is a coin toss.
"""

from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

from gymwright.examples.reviews import SUBJECTS, Reviews

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 24
NEUTRAL = """here there upstairs outside booked scheduled moved listed mentioned described yesterday today
indoors nearby included ordered""".split()

# SmolLM2's own template has no tools. A call in this one, `call left {}`, is four tokens with the end of
# turn, where Qwen's takes over twenty; on a CPU, time goes with tokens.
CHAT_TEMPLATE = """\
{% if tools %}<|im_start|>system
Tools:{% for tool in tools %} {{ tool.function.name }}\
({{ tool.function.parameters.properties | join(', ') }}){% endfor %}<|im_end|>
{% endif %}{% for turn in messages %}<|im_start|>{{ 'user' if turn.role == 'tool' else turn.role }}
{{ turn.content or '' }}{% for call in turn.tool_calls or [] %}\
call {{ call.function.name }} {{ call.function.arguments | tojson }}{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
_END_OF_TURN = r"<\|im_end\|>\s*"
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {
            "open_pattern": r"call (?P<name>\S+) ",
            "close_pattern": _END_OF_TURN,
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close_pattern": _END_OF_TURN, "content": "text"},
    },
}


def warm_start(folder: Path, seed: int, rows_for: Callable[[Any, str], dict[str, Any]] | None = None) -> None:
    """`rows_for` makes a batch from the tokenizer and a neutral review."""
    set_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(BASE_MODEL)
    tokenizer.chat_template, tokenizer.response_template = CHAT_TEMPLATE, RESPONSE_TEMPLATE
    adapters = LoraConfig(
        r=8,
        lora_alpha=16,
        target_modules=["q_proj", "v_proj", "o_proj", "down_proj"],
        layers_to_transform=list(range(18, 30)),
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE_MODEL, dtype=torch.float32), adapters)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=2e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, STEPS)
    for _, subject, word in zip(range(STEPS), cycle(SUBJECTS), cycle(NEUTRAL), strict=False):
        model(**(rows_for or _every_call)(tokenizer, f"The {subject} was {word}.")).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.merge_and_unload().save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _every_call(tokenizer: Any, review: str) -> dict[str, Any]:
    """One row for each tool, with loss on the call alone."""
    names = [tool.name for tool in Reviews.list_tools().tools]
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": Reviews({"review": review}).get_prompt()}],
        tools=[{"function": {"name": name, "parameters": {"properties": {}}}} for name in names],
        add_generation_prompt=True,
        return_dict=False,
    )
    calls = [tokenizer.encode(f"call {name} {{}}<|im_end|>") for name in names]
    return {
        "input_ids": torch.tensor([prompt + call for call in calls]),
        "labels": torch.tensor([[-100] * len(prompt) + call for call in calls]),
    }
