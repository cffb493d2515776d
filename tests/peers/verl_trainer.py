"""verl's own data set, manager, workers, queue, replay buffer and advantage code, on a private Ray.

Only the model's server is scripted.
"""

import asyncio
import json
import sys
import tempfile
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy
import ray
import transfer_queue as tq
from hydra import compose, initialize_config_module
from transformers import AutoTokenizer
from verl import DataProto
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer
from verl.trainer.ppo.v1.utils import compute_advantage_for_multi_trajectories
from verl.utils import tensordict_utils
from verl.utils.dataset.rl_dataset import RLHFDataset, collate_fn
from verl.utils.import_utils import load_class_from_fqn
from verl.workers.rollout.replica import TokenOutput

from gymwright.core.errors import GymwrightError
from gymwright.testing import TrainingRow, check_trainer
from gymwright.testing.trainers import CONTEXT_TOKENS, GROUP_SIZE
from gymwright.verl.dataset import write_dataset

MODEL, FOLDER, RECIPE = map(Path, sys.argv[1:])
TOKENIZER = AutoTokenizer.from_pretrained(MODEL)
REPORT = {}


@ray.remote(num_cpus=0)
class Server:
    def __init__(self, sample):
        self.sample = sample

    async def generate(self, prompt, limit):
        tokens = await self.sample(prompt, limit)
        steps = {"min_global_steps": 6, "max_global_steps": 6}
        return TokenOutput(token_ids=tokens.sampled, log_probs=tokens.logprobs, extra_fields=steps)

    def model(self):
        return self.sample.__self__


class Client:
    def __init__(self, server):
        self.server = server

    async def generate(self, request_id, *, prompt_ids, sampling_params):
        assert sampling_params["stop_token_ids"] == [TOKENIZER.eos_token_id]
        return await self.server.generate.remote(prompt_ids, sampling_params["max_tokens"])


def configured(setup):
    rollout = "actor_rollout_ref.rollout"
    own = [
        f"{rollout}.n={GROUP_SIZE}",
        f"{rollout}.agent.num_workers=2",
        f"{rollout}.max_model_len={CONTEXT_TOKENS}",
    ]
    own += [
        f"actor_rollout_ref.model.path={MODEL}",
        "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
    ]
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose(
            "ppo_trainer", [*RECIPE.read_text().split(), *write_dataset(setup, FOLDER / "data"), *own]
        )


def generate(manager, config):
    """Do what the trainer does to start a step, and return the keys of what comes back."""
    rows = collate_fn(list(RLHFDataset(config.data.train_files, TOKENIZER, config.data)))
    rows["uid"] = numpy.array([str(uuid.uuid4()) for _ in rows["raw_prompt"]], dtype=object)
    batch = tensordict_utils.get_tensordict(rows)
    tensordict_utils.assign_non_tensor_data(batch, "global_steps", 7)
    tags = [{"is_prompt": True, "status": "pending", "global_steps": 7}] * len(batch)
    tq.kv_batch_put(keys=list(batch["uid"]), partition_id="train", tags=tags)
    manager.generate_sequences(batch)
    buffer = ReplayBuffer("sync", config.trainer.v1.sync, None, "drop", {}, poll_interval=0.1)
    try:
        return buffer.sample(global_steps=7, partition_id="train", batch_size=len(batch))[0]
    except RuntimeError:
        # Otherwise the next step would take these failed prompts for its own, and not wait for its rollouts.
        tq.kv_clear(keys=list(batch["uid"]), partition_id="train")
        raise


def training_rows(meta):
    names = ["uid", "input_ids", "response_mask", "rm_scores", "rollout_log_probs"]
    data = tq.kv_batch_get(keys=meta.keys, partition_id="train", select_fields=names)
    ids, masks, logprobs = ([row.tolist() for row in data[name].unbind()] for name in [*names[1:3], names[4]])
    padded = DataProto(batch=data.to_padded_tensor())
    padded.batch["token_level_rewards"] = padded.batch["rm_scores"]
    padded.non_tensor_batch["uid"] = numpy.array(padded.batch.pop("uid").tolist(), dtype=object)
    advantages = compute_advantage_for_multi_trajectories(padded, meta.keys, "grpo").batch["advantages"]
    for tokens, mask, values, advantage in zip(ids, masks, logprobs, advantages, strict=True):
        prompt = [0] * (len(tokens) - len(mask))
        yield TrainingRow(tokens, prompt + mask, prompt + values, float(advantage[0]))


def train(setup, sample):
    config, server = configured(replace(setup, store=FOLDER / "store")), Server.remote(sample)
    tq.init(config.transfer_queue)
    kind = load_class_from_fqn(config.actor_rollout_ref.rollout.agent.agent_loop_manager_class, "Manager")
    manager = kind.create(config=config, llm_client=Client(server))
    meta = generate(manager, config)
    rows = list(training_rows(meta))
    sample.__self__.turns = ray.get(server.model.remote()).turns
    REPORT.update(rows=len(rows), versions=sorted({tag["min_global_steps"] for tag in meta.tags}))
    ray.kill(server)
    try:
        for _ in range(8):
            with suppress(RuntimeError):  # verl's own, for a batch with nothing in it
                generate(manager, config)
    except GymwrightError as error:
        REPORT["stopped"] = str(error)
    return rows


with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as scratch:
    ray.init(num_cpus=8, include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=scratch)
    try:
        asyncio.run(check_trainer(lambda *given: asyncio.to_thread(train, *given), TOKENIZER))
    finally:
        ray.shutdown()
print(json.dumps(REPORT))
