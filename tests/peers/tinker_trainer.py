"""tinker-cookbook's own rollout and data code. Only the sampling service is scripted."""

import asyncio
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

from tinker_cookbook.rl import data_processing, rollouts
from tinker_cookbook.rl.metric_util import RLTestSetEvaluator, compute_trajectory_metrics
from tinker_cookbook.tokenizer_utils import get_tokenizer
from tinker_cookbook.utils.ml_log import dump_config

from gymwright.models import Tokens
from gymwright.testing import TrainingRow, check_trainer
from gymwright.testing.trainers import GROUP_SIZE
from gymwright.tinker import DatasetBuilder
from gymwright.trainers import TrainingSetup

MODEL, STORE = sys.argv[1:]
REPORT = {}


class Service:
    def __init__(self, sample):
        self._sample = sample

    async def sample(self, prompt, num_samples, sampling_params):
        _, ids, logprobs = await self._sample(prompt.to_ints(), sampling_params.max_tokens)
        sequence = SimpleNamespace(
            tokens=ids, logprobs=logprobs, stop_reason="stop", sequence_id=str(logprobs[0])
        )
        return SimpleNamespace(sequences=[sequence], prompt_cache_hit_tokens=0)


async def silent(prompt, limit):
    return Tokens(prompt, [get_tokenizer(MODEL).eos_token_id], [-1.0])


def play(loop, sample):
    return rollouts.do_group_rollout_and_filter_constant_reward(Service(sample), loop, 512, 1.0, False)


async def adapter(setup, sample):
    setup = replace(setup, store=STORE, secrets={"token": "not-for-logs"})
    builder = DatasetBuilder(model_name=MODEL, setup=lambda: setup, groups_per_batch=4, group_size=GROUP_SIZE)
    loops = (await builder())[0].get_batch(0)
    groups = [each for each in await asyncio.gather(*(play(loop, sample) for loop in loops)) if each]
    data, _ = data_processing.assemble_training_data(groups, data_processing.compute_advantages(groups))
    metrics = compute_trajectory_metrics(groups, [loop.logging_tags() for loop in loops[: len(groups)]])
    REPORT.update(
        rows=len(data), reward=metrics["env/all/reward/total"], config=json.dumps(dump_config(builder))
    )
    rows = []
    for datum in data:
        given = {name: values.tolist() for name, values in datum.loss_fn_inputs.items()}
        ids, advantage = [*datum.model_input.to_ints(), given["target_tokens"][-1]], given["advantages"][-1]
        rows.append(TrainingRow(ids, [0, *given["mask"]], [0, *given["logprobs"]], advantage))
    return rows


async def in_another_process_and_held_out():
    setup = TrainingSetup(targets=["example:reviews"], num_tasks=2, eval_tasks=3, store=STORE)
    train, held_out = await DatasetBuilder(
        model_name=MODEL, setup=lambda: setup, groups_per_batch=2, group_size=2
    )()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        rollouts.set_rollout_executor(executor)
        await asyncio.gather(*(play(loop, silent) for loop in train.get_batch(0)))
        rollouts.set_rollout_executor(None)
    REPORT["held_out"] = (await RLTestSetEvaluator(held_out, 8)(Service(silent)))[
        "test/env/all/total_episodes"
    ]


if __name__ == "__main__":
    asyncio.run(check_trainer(adapter, get_tokenizer(MODEL)))
    asyncio.run(in_another_process_and_held_out())
    print(json.dumps(REPORT))
