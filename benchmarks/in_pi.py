"""Do a real model's rollouts inside pi feed optimizer steps, compacted or not? It does not test learning."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from gymwright import Environment
from gymwright.runs import Store
from gymwright.trl.training import Plan, train

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG = {"max_steps": 2, "num_generations": 3, "max_completion_length": 96, "learning_rate": 1e-4}
CONFIG |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3, "logging_steps": 1}


class Brief(Environment):
    """Pays more for a shorter final message, so that a model too weak to use tools still has a signal."""

    @classmethod
    def list_tasks(cls, split: str) -> list[Any]:
        return [{"colour": colour} for colour in ("red", "green", "blue")]

    def get_prompt(self) -> str:
        notes = " ".join(f"Box {number} is {self.task_spec['colour']}." for number in range(150))
        return f"{notes}\n\nWhat colour are the boxes? Answer in one word."

    def grade(self, message: str) -> float:
        return 1 / (1 + len(message) / 40)


def measure(context_tokens: int | None) -> None:
    """Train, and print each step's gradient norm and how many segments each rollout had."""
    harness = {"agent": "pi", "max_turns": 3, "context_tokens": context_tokens}
    with tempfile.TemporaryDirectory() as name:
        folder, config = Path(name), CONFIG | {"save_steps": CONFIG["max_steps"]}
        plan = Plan(
            [Brief],
            MODEL,
            folder,
            config=config,
            harness=harness,
            chat_template="qwen2_5",
            store=folder / "runs",
        )
        report = train(plan)
        [state] = folder.glob("checkpoint-*/trainer_state.json")
        norms = [
            f"{log['grad_norm']:.3f}"
            for log in json.loads(state.read_text())["log_history"]
            if "grad_norm" in log
        ]
        with Store(folder / "runs") as store:
            rollouts = [store.read(row.id)[1] for row in store.rows(store.run("last"))]
    segments = [[(len(each.ids), sum(each.mask)) for each in rollout.segments] for rollout in rollouts]
    print(
        f"context {context_tokens}: gradient norms {norms}, {report.invalid} invalid, {report.seconds:.0f} s"
    )
    print(f"  (tokens, trained) of each rollout's segments: {segments}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context-tokens", type=int, help="a small context makes pi compact")
    measure(parser.parse_args().context_tokens)
