"""What is trained on is what was sampled."""

import asyncio
import random

import pytest
import torch

from gymwright import load
from gymwright.harness import Harness
from gymwright.models.local import load_local
from gymwright.models.templated import template_text
from tests.harness.test_loop import Desk
from tests.support.sampling import rolling
from tests.support.tiny import call, save_tiny_model, tiny_model

UTTERANCES = [call("say", text="é" * 9), call("say", text="b", times=30), call("nope"), "<call>{", "done"]


@pytest.mark.parametrize("compaction", ["off", "trim", "summary"])
async def test_masks_match_what_was_sampled(compaction):
    tokenizer, compacted = tiny_model(UTTERANCES)[1], 0
    async with load(Desk) as gym:
        for seed in range(40):
            draw = random.Random(seed)
            weighted = UTTERANCES[:-1] * 4 + UTTERANCES[-1:]
            policy, dice = rolling(tokenizer, weighted, seed, draw.randint(250, 900), draw.choice([20, 500]))
            early = {"context_tokens": 200} if seed % 2 else {}
            rollout = await Harness(policy, compaction=compaction, max_turns=12, **early).play(
                gym.open("train", 0)
            )
            assert rollout.reward is not None and rollout.no_tokens is None
            turns = iter(dice.log)
            for segment in rollout.segments:
                starts = [n for n, bit in enumerate(segment.mask) if bit and not segment.mask[n - 1]]
                for start in starts:
                    prompt, sampled, logprobs = next(turns)
                    end = start + len(sampled)
                    assert (segment.ids[:start], segment.ids[start:end]) == (prompt, sampled)
                    assert segment.logprobs[start:end] == logprobs and segment.mask[end : end + 1] != [1]
                assert [bool(logprob) for logprob in segment.logprobs] == list(map(bool, segment.mask))
            assert (
                next(turns, None) is None
                and sum(sum(each.mask) for each in rollout.segments) == rollout.completion_tokens
            )
            assert len(rollout.segments) <= len(rollout.contexts)
            compacted += len(rollout.segments) > 1
    assert (compacted > 5) == (compaction != "off")


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
async def test_what_follows_a_turn_is_the_templates_own_text(template):
    tokenizer = tiny_model([])[1]
    tokenizer.chat_template = template_text(template)
    policy, dice = rolling(tokenizer, [call("say", text="hello")], 0)
    async with load(Desk) as gym:
        await Harness(policy, max_turns=2).play(gym.open("train", 0))
    first, second = dice.log
    between = tokenizer.decode(second.prompt[len(first.prompt) + len(first.sampled) :])
    assert (
        between
        == "\n<|im_start|>user\n<tool_response>\nhello\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )


async def test_a_local_models_log_probabilities_are_those_of_a_forward_pass(tmp_path):
    from transformers import AutoModelForCausalLM

    save_tiny_model(tmp_path, UTTERANCES)
    policy, model = (
        load_local(str(tmp_path), temperature=0.7, max_tokens=6),
        AutoModelForCausalLM.from_pretrained(tmp_path),
    )
    async with load(Desk) as gym:
        harnesses = [Harness(policy, on_text="nudge", max_turns=2, system_prompt="x" * n) for n in (1, 9, 30)]
        rollouts = await asyncio.gather(*(harness.play(gym.open("train", 0)) for harness in harnesses))
    for rollout in rollouts:
        [segment] = rollout.segments
        ids = torch.tensor(segment.ids)
        every = (model(ids[None]).logits[0, :-1] / 0.7).log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        assert (every * torch.tensor(segment.mask[1:])).tolist() == pytest.approx(
            segment.logprobs[1:], abs=1e-4
        )
        assert 2 <= sum(segment.mask) <= 12
