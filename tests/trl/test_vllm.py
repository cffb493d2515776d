"""The harness under TRL's vLLM path. A stand-in engine samples from the model as vLLM does."""

import random

import pytest
import torch
from trl import GRPOConfig, GRPOTrainer

from gymwright.core.errors import GymwrightError
from gymwright.trl import Harnessed, OpenRewardSpec
from tests.core.test_conformance import Guessing
from tests.support.tiny import tiny_model


class Engine:
    """Gives the log-probabilities that are left after `top_k`, and perhaps the candidates."""

    top_p, min_p, generation_kwargs = 1.0, None, {}

    def __init__(self, model, top_k, return_sampling_mask):
        self.model, self.top_k, self.return_sampling_mask = model, top_k, return_sampling_mask
        self.max_completion_length, self.sampled = 200, 0

    def sync_weights(self):
        pass

    def generate(self, prompts, **_):
        ids, logprobs, candidates = zip(*map(self.continuation, prompts), strict=True)
        return prompts, ids, logprobs, None, candidates if self.return_sampling_mask else None

    @torch.no_grad()
    def continuation(self, prompt):
        ids, logprobs, candidates, end = [], [], [], self.model.config.eos_token_id
        while len(ids) < self.max_completion_length and ids[-1:] != [end]:
            logits = self.model(torch.tensor([prompt + ids])).logits[0, -1]
            kept = sorted({*logits.topk(self.top_k - 1).indices.tolist(), end})
            left = logits[kept].log_softmax(0)
            ids.append(kept[choice := int(left.exp().multinomial(1))])
            logprobs.append([float(left[choice])])
            candidates.append(kept)
        self.sampled += len(ids)
        return ids, logprobs, candidates


def train(tmp_path, return_sampling_mask, **settings):
    model, tokenizer, _ = tiny_model([])
    args = {"max_steps": 1, "use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    args |= {
        "num_generations": 4,
        "per_device_train_batch_size": 4,
        "max_completion_length": 200,
        "logging_steps": 1,
    }
    rollouts = []

    def reward(rollout, **_):
        rollouts.extend(rollout)
        return [random.Random(number).random() for number in range(len(rollout))]

    with OpenRewardSpec(Guessing()) as spec:
        harnessed = Harnessed(spec, **settings)
        pieces = {"train_dataset": harnessed.train_dataset, "rollout_func": harnessed.rollout_func}
        trainer = GRPOTrainer(
            model, reward, GRPOConfig(tmp_path, **args), processing_class=tokenizer, **pieces
        )
        engine = Engine(model, 6, return_sampling_mask)
        vars(trainer).update(use_vllm=True, vllm_generation=engine, _last_loaded_step=-1)
        trainer.train()
    return trainer.state.log_history[0], rollouts, engine


def test_filtered_sampling_has_an_importance_ratio_of_one_and_wastes_no_tokens(tmp_path):
    log, rollouts, engine = train(tmp_path, True, max_tokens=24, context_tokens=60)
    assert any(len(rollout.segments) > 1 for rollout in rollouts) and log["grad_norm"] > 0.01
    ratios = [log[f"sampling/importance_sampling_ratio/{end}"] for end in ("min", "max")]
    assert ratios == pytest.approx([1, 1], abs=1e-3)
    assert engine.sampled == sum(rollout.completion_tokens for rollout in rollouts) <= 4 * 24


def test_filtered_sampling_with_no_candidates_is_refused(tmp_path):
    with pytest.raises(GymwrightError, match="--return-sampling-mask"):
        train(tmp_path, False)
