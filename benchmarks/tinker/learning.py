"""Does held-out reward rise through the Tinker adapter? tinker-cookbook's own loop, on SkyRL's server."""

import argparse
import asyncio
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from tinker_cookbook.rl import train
from transformers import AutoModelForCausalLM, AutoTokenizer

from gymwright import Environment
from gymwright.tinker import DatasetBuilder
from gymwright.trainers import TrainingSetup

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLY_TOKENS = 4
THINGS = {
    "train": "year price size score height weight speed count length date age depth".split(),
    "test": "width time distance rank total volume area cost rate level limit sum mass code unit tax".split(),
}


class Digits(Environment):
    """Pays for the share of a short reply that is digits."""

    @classmethod
    def list_splits(cls) -> list[str]:
        return list(THINGS)

    @classmethod
    def list_tasks(cls, split: str) -> list[Any]:
        return [{"thing": thing} for thing in THINGS[split]]

    def get_prompt(self) -> str:
        return f"Pick any {self.task_spec['thing']}. Reply with a number."

    def grade(self, message: str) -> float:
        return sum(letter in "0123456789" for letter in message) / max(len(message), REPLY_TOKENS)


@contextmanager
def tinker_server(python: str, model: Path) -> Iterator[str]:
    """Run the server for the block, and yield its URL."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [
        python,
        str(Path(__file__).with_name("server.py")),
        "api",
        str(port),
        str(model),
        str(model.parent),
    ]
    with subprocess.Popen(command, start_new_session=True, stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and not _is_listening(port):
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}"
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def measure(python: str, steps: int, folder: Path) -> None:
    model = folder / "model"
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(model)
    AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).save_pretrained(model)
    builder = DatasetBuilder(
        model_name=str(model),
        setup=lambda: TrainingSetup(targets=[Digits]),
        groups_per_batch=2,
        max_tokens=REPLY_TOKENS,
    )
    # The cookbook would fetch Tinker's price list.
    with tinker_server(python, model) as url, patch.object(train, "fetch_model_pricing", return_value=None):
        config = train.Config(
            model_name=str(model),
            dataset_builder=builder,
            recipe_name="digits",
            base_url=url,
            log_path=str(folder / "logs"),
            learning_rate=1e-3,
            lora_rank=8,
            max_tokens=REPLY_TOKENS,
            max_steps=steps,
            num_epochs=steps,
            eval_every=steps,
            save_every=0,
        )
        asyncio.run(train.main(config))
    for line in map(json.loads, (folder / "logs/metrics.jsonl").read_text().splitlines()):
        if (reward := line.get("test/env/all/reward/total")) is not None:
            print(f"step {line['step']}: held-out reward {reward:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the Python that has SkyRL")
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args()
    os.environ.update(TINKER_API_KEY="tml-local", TINKER_TELEMETRY="0", HF_HUB_DISABLE_TELEMETRY="1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is ended too
    with tempfile.TemporaryDirectory() as scratch:
        measure(options.python, options.steps, Path(scratch))
