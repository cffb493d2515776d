"""Does a reward teach a model to use a tool's result? `example:sealed`, through the harness."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from demo.recipe import CONFIG, LORA, balanced_order
from demo.warm_start import warm_start
from gymwright.examples.sealed import Sealed
from gymwright.formats.openai_chat import write_tools
from gymwright.trl.training import Plan, train

NEEDED_GAIN = 0.25
# The review is harder to heed here, so the model must stay undecided for longer. An entropy bonus garbles the
# calls. A KL penalty holds them, and the tray's coin toss, to the warm start. Without the warm-up, the first
# updates can tip the model to one tray.
SLOWER = {"max_steps": 40, "max_completion_length": 32, "entropy_coef": 0.0, "beta": 0.5, "warmup_steps": 4}


def both_ways(tokenizer: Any, review: str) -> dict[str, Any]:
    """Open the envelope, and then choose each tray once. The loss is on the calls alone."""
    opening = tokenizer.apply_chat_template(
        [{"role": "user", "content": Sealed().get_prompt()}],
        tools=write_tools(Sealed.list_tools().tools),
        add_generation_prompt=True,
        tokenize=False,
    )
    result = f"\n<|im_start|>user\n{review}<|im_end|>\n<|im_start|>assistant\n"
    ids, labels = [], []
    for tray in ("left", "right"):
        parts = [
            tokenizer.encode(text)
            for text in (opening, "call open {}<|im_end|>", result, f"call {tray} {{}}<|im_end|>")
        ]
        ids.append([token for part in parts for token in part])
        labels.append([token if number % 2 else -100 for number, part in enumerate(parts) for token in part])
    return {"input_ids": torch.tensor(ids), "labels": torch.tensor(labels)}


def measure(seed: int) -> bool:
    with tempfile.TemporaryDirectory() as name:
        warm_start(Path(name, "warm-start"), seed, both_ways)
        plan = Plan(
            targets=["example:sealed"],
            model=str(Path(name, "warm-start")),
            output=Path(name, "trained"),
            spec={"indices": balanced_order(seed)},
            config={**CONFIG, **SLOWER, "seed": seed},
            lora_rank=8,
            lora=LORA,
            harness={"max_turns": 2, "max_tokens": 10, "compaction": "off"},
        )
        report = train(plan)
    before, after, gain = report.before, report.after, report.gain
    assert before and after and gain is not None
    invalid = before.invalid + after.invalid
    print(
        f"| {seed} | {before.reward:.3f} | {after.reward:.3f} | {gain:+.3f} | {after.samples} | {invalid} |",
        flush=True,
    )
    return gain >= NEEDED_GAIN


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[401, 402, 403])
    print("| Seed | Before | After | Gain | Samples | Invalid |\n" + "|---" * 6 + "|", flush=True)
    met = [measure(seed) for seed in parser.parse_args().seeds]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
