"""Do a real model's rollouts, in pi or compacted, feed optimizer steps? It does not test learning."""

import argparse
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gymwright import Environment, GroupCandidate, tool
from gymwright.runs import Store
from gymwright.trl.training import Plan, train

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG = {"max_steps": 2, "num_generations": 3, "max_completion_length": 160, "learning_rate": 1e-4}
CONFIG |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3, "logging_steps": 1}
HARNESSES: dict[str, dict[str, Any]] = {
    "pi": {"agent": "pi", "max_turns": 3},
    # This model calls no tools, so its rollouts in pi end before there is anything to compact.
    "compacted": {"on_text": "nudge", "context_tokens": 1, "max_turns": 3, "max_tokens": 480},
}


class Brief(Environment):
    """Pays more for saying less, so that a model too weak to use tools still has a signal."""

    @classmethod
    def list_tasks(cls, split: str) -> list[Any]:
        return [{"colour": colour} for colour in ("red", "green", "blue")]

    def get_prompt(self) -> str:
        return f"The box is {self.task_spec['colour']}. What colour is the box? Answer in one word."

    @tool
    def look(self) -> str:
        """Look at the box."""
        return str(self.task_spec["colour"])

    def grade(self, message: str) -> float:
        return 0.0

    def score_group(self, candidates: Sequence[GroupCandidate]) -> list[float]:
        said = [[turn.text for turn in each.messages if turn.role == "assistant"] for each in candidates]
        return [1 / (1 + len("".join(texts)) / 40) for texts in said]


def measure(harness: dict[str, Any]) -> None:
    """Train, and print each step's gradient norm and each rollout's segments."""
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
    print(f"{harness}: gradient norms {norms}, {report.invalid} invalid, {report.seconds:.0f} s")
    print(f"  (tokens, trained) of each rollout's segments: {segments}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=HARNESSES)
    only = parser.parse_args().only
    for name in [only] if only else HARNESSES:
        measure(HARNESSES[name])
