"""A random one-layer model that makes real tool calls: each is one token, and it can say no other.

The functions import torch themselves, so that `make test-fast` can collect the files that use them.
"""

import json

END = "<|im_end|>"
SHAPE = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
CHAT_TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content or '' }}"
    "{% for call in turn.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {
            "open": "<call>",
            "close": "</call>",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": END, "content": "text"},
    },
}


def call(name, /, **arguments):
    return f"<call>{json.dumps({'name': name, 'arguments': arguments})}</call>"


def tiny_model(utterances):
    """Gives the model, its tokenizer, and the GRPOConfig fields that go with them."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

    set_seed(0)
    torch.set_num_threads(1)  # at this size, more only get in each other's way
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    by_byte = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    by_byte.pre_tokenizer, by_byte.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=by_byte, eos_token=END, pad_token="<pad>", padding_side="left"
    )
    tokenizer.add_tokens(utterances)
    tokenizer.chat_template, tokenizer.response_template = CHAT_TEMPLATE, RESPONSE_TEMPLATE
    ends = {
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        "bos_token_id": None,
    }
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=2**16, **SHAPE, **ends)
    )
    sayable = set(tokenizer.convert_tokens_to_ids([*utterances, END]))
    config = {
        "generation_kwargs": {"suppress_tokens": sorted(set(range(len(tokenizer))) - sayable)},
        "max_completion_length": 600,
        "max_tool_calling_iterations": 1,
        "learning_rate": 1e-2,
    }
    return model, tokenizer, config


def save_tiny_model(folder, utterances):
    model, tokenizer, config = tiny_model(utterances)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return config


def save_qwen_like_model(folder):
    """Save one with Qwen2.5's chat template, and leave the parser of its calls to be found."""
    from gymwright.models.templated import template_text

    model, tokenizer, _ = tiny_model([])
    tokenizer.chat_template, tokenizer.response_template = template_text("qwen2_5"), None
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def tiny_vision_model(utterances):
    import torch
    from transformers import (
        Gemma3Config,
        Gemma3ForConditionalGeneration,
        Gemma3ImageProcessorPil,
        Gemma3Processor,
    )

    _, tokenizer, config = tiny_model(utterances)
    marks = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>"}
    tokenizer.add_special_tokens({"extra_special_tokens": list(marks.values())})
    tokenizer._set_model_specific_special_tokens(marks)
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()}
    config["generation_kwargs"]["suppress_tokens"] += ids.values()
    parts = "{% for p in turn.content or [] %}{{ '<boi>' if p.type == 'image' else p.text }}{% endfor %}"
    template = CHAT_TEMPLATE.replace("{{ turn.content or '' }}", parts)
    pixels = Gemma3ImageProcessorPil(size={"height": 8, "width": 8})
    processor = Gemma3Processor(pixels, tokenizer, chat_template=template, image_seq_length=4)
    text = {"vocab_size": len(tokenizer), "head_dim": 16, "num_key_value_heads": 2, **SHAPE}
    vision = {"image_size": 8, "patch_size": 4, **SHAPE}
    model = Gemma3ForConditionalGeneration(
        Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4, **ids)
    )
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    model._validate_model_kwargs = lambda _: None  # after a tool's image, TRL passes on an unused `num_crops`
    return model, processor, config
