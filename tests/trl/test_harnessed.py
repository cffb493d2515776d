"""A real GRPOTrainer, playing through the harness."""

import asyncio
import random
from collections import Counter

import pytest
import torch
from trl import GRPOConfig, GRPOTrainer

from gymwright import Environment, load, tool
from gymwright.rollouts import advantages
from gymwright.runs import Store, regrade
from gymwright.trl import Harnessed, OpenRewardSpec, SignalSampler
from gymwright.trl.training import Plan, train
from tests.core.test_conformance import Guessing
from tests.harness.test_command import AGENT
from tests.support.grading import workshop
from tests.support.peers import AGENTS, MINI_SWE_AGENT
from tests.support.tasks import write_files
from tests.support.tiny import call, save_tiny_model, tiny_model


def trained(
    tmp_path, harnessed, utterances, group=4, tasks=2, dataset=None, reward=None, on_gradient=None, **fields
):
    """Gives the trainer's batches, and whether its weights moved."""
    model, tokenizer, config = tiny_model(utterances)
    if on_gradient:
        model.model.layers[0].self_attn.k_proj.weight.register_hook(on_gradient)
    config["generation_kwargs"] |= fields.pop("generation_kwargs", {})
    config |= {
        "max_steps": 1,
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "save_strategy": "no",
        **fields,
    }
    args = GRPOConfig(
        tmp_path / "out", num_generations=group, per_device_train_batch_size=group * tasks, **config
    )
    pieces = {"rollout_func": harnessed.rollout_func, "train_dataset": dataset or harnessed.train_dataset}
    trainer = GRPOTrainer(model, reward or harnessed.reward_funcs, args, processing_class=tokenizer, **pieces)
    batches, generate, before = [], trainer._generate_and_score_completions, model.lm_head.weight.clone()
    trainer._generate_and_score_completions = lambda inputs: batches.append(generate(inputs)) or batches[-1]
    trainer.train()
    return batches, not torch.equal(before, model.lm_head.weight)


def stored(folder):
    with Store(folder) as store:
        return [(row, store.read(row.id)[1]) for row in store.rows(store.run("last"))]


class Lottery(Environment):
    draw = random.Random(0)

    @classmethod
    def list_tasks(cls, split):
        return [{"tool": name} for name in ("left", "right") * 4]

    def list_task_tools(self):
        return [self.task_spec["tool"]]

    def get_prompt(self):
        return "Play."

    @tool(shared=False)
    def left(self) -> str:
        return "L"

    @tool(shared=False)
    def right(self) -> str:
        return "R"

    async def grade(self, message):
        return self.draw.choice([0, 1, 1, self.draw.random(), float("nan")])


def test_advantages_masks_and_per_task_tools_are_the_trainers(tmp_path):
    with OpenRewardSpec(Lottery, store=tmp_path / "store") as spec:
        utterances = [call("left"), call("right")]
        batches, moved = trained(tmp_path, Harnessed(spec, max_turns=3), utterances, tasks=4, max_steps=8)
    rows = stored(tmp_path / "store")
    assert moved and [row.place.step for row, _ in rows] == [step for step in range(8) for _ in range(16)]
    ours = [
        each
        for n in range(0, len(rows), 4)
        for each in advantages([row.reward for row, _ in rows[n : n + 4]])
    ]
    assert ours == pytest.approx(
        [each for batch in batches for each in batch["advantages"].tolist()], abs=1e-4
    )
    assert sum(row.reward is None for row, _ in rows) > 5 and len(set(ours)) > 20
    for (row, rollout), ids, mask in zip(
        rows, batches[0]["completion_ids"], batches[0]["tool_mask"], strict=False
    ):
        [segment] = rollout.segments
        start, end = segment.prompt_length, len(segment.ids) - segment.prompt_length
        assert (ids[:end].tolist(), mask[:end].tolist()) == (segment.ids[start:], segment.mask[start:])
        assert [each.name for each in rollout.tools] == [["left", "right"][row.place.task % 2]]
    assert any(rollout.steps for _, rollout in rows)


def test_one_seed_gives_the_same_draws_whichever_rollout_is_ready_first(tmp_path):
    def drawn(order):
        delays = iter(order)

        class Uneven(Lottery):
            async def setup(self):
                await asyncio.sleep(next(delays) / 20)

        with OpenRewardSpec(Uneven) as spec:
            [batch], _ = trained(tmp_path, Harnessed(spec, max_turns=1), list("àéîõü"), tasks=1)
        return batch["completion_ids"].tolist()

    assert drawn([0, 1, 2, 3]) == drawn([3, 2, 1, 0])


def test_text_turns_and_the_length_limit(tmp_path):
    with OpenRewardSpec(Guessing(), store=tmp_path / "store") as spec:
        options = {"generation_kwargs": {"min_new_tokens": 1}, "max_completion_length": 120}
        [batch], _ = trained(
            tmp_path, Harnessed(spec, compaction="off"), [f"{n} " for n in range(5)], **options
        )
    rollouts = [rollout for _, rollout in stored(tmp_path / "store")]
    assert batch["completion_ids"].shape[1] <= 120
    assert any(len(rollout.steps) > 1 for rollout in rollouts) and {r.stop for r in rollouts} == {
        "context",
        "environment",
    }


def test_the_sampler_favours_tasks_with_signal(tmp_path):
    class Mostly(Lottery):
        @classmethod
        def list_tasks(cls, split):
            return [{"tool": "left", "lively": n == 0} for n in range(4)]

        async def grade(self, message):
            return self.draw.random() * self.task_spec["lively"]

    with OpenRewardSpec(Mostly) as spec:
        harnessed, played = Harnessed(spec, max_turns=1), []
        sampler = SignalSampler(harnessed.rows)

        def reward(harness_reward, **batch):
            sampler.observe(batch, harness_reward)
            played.append(batch["task_index"])
            return harness_reward

        trained(
            tmp_path, harnessed, [], group=2, tasks=2, dataset=sampler.dataset, reward=reward, max_steps=30
        )
    assert all(batch[0] == batch[1] and batch[2] == batch[3] for batch in played)
    later = Counter(task for batch in played[6:] for task in batch)
    assert later[0] > 0.6 * later.total() and len(later) > 1


def gradient_of(model, rollouts, advantages):
    """Return the gradient of GRPO's loss, with each segment run alone."""
    count, total = sum(sum(s.mask) for r in rollouts for s in r.segments), 0
    for rollout, advantage in zip(rollouts, advantages, strict=True):
        for segment in rollout.segments:
            ids = torch.tensor([segment.ids])
            logprobs = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
            total -= advantage * (logprobs * torch.tensor(segment.mask[1:])).sum() / count
    return torch.autograd.grad(total, model.model.layers[0].self_attn.k_proj.weight)[0]


@pytest.mark.parametrize("player", ["agent", "summary", "trim"])
def test_a_rollout_of_several_segments_has_the_gradient_of_its_segments(tmp_path, sandboxed, player):
    folder, draw = write_files(tmp_path / "agent", {"agent.py": AGENT}), random.Random(0)
    utterances = [call("bash", command=command) for command in ("seq 40", "seq 9", "true")]
    own = {"agent": "python /opt/agent/agent.py forget", "agent_files": folder}
    settings = own if player == "agent" else {} if player == "summary" else {"compaction": player}
    with OpenRewardSpec(workshop(lambda _: draw.random()), store=tmp_path / "store") as spec:
        harnessed, seen = Harnessed(spec, max_turns=5, **settings), []
        fields = {
            "generation_kwargs": {"min_new_tokens": 1},
            "max_completion_length": 200,
            "max_grad_norm": 0,
        }
        trained(tmp_path, harnessed, utterances, 4, 1, on_gradient=seen.append, **fields)
    rollouts = [rollout for _, rollout in stored(tmp_path / "store")]
    assert sum(len(rollout.segments) > 1 for rollout in rollouts) >= 2
    expected = gradient_of(
        tiny_model(utterances)[0], rollouts, advantages([each.reward for each in rollouts])
    )
    assert expected.norm() > 0 and (seen[0] - expected).norm() < 1e-3 * expected.norm()


def test_mini_swe_agents_tokens_feed_an_optimizer_step(tmp_path, sandboxed):
    mend = "sed -i 's/<= first\\[1\\]$/<= first[1] + 1/' intervals.py"
    utterances = [call("bash", command=command) for command in (mend, "ls", "pwd")]
    # One call a turn: it would drop a turn with none from its history.
    ends = [[[258 + number, 256], 100.0] for number in range(3)]
    with OpenRewardSpec("example:repair", indices=[0], store=tmp_path / "store") as spec:
        harnessed = Harnessed(spec, agent=MINI_SWE_AGENT, agent_files=AGENTS, max_turns=2)
        generation = {"min_new_tokens": 1, "sequence_bias": ends}
        [batch], moved = trained(tmp_path, harnessed, utterances, 4, 1, generation_kwargs=generation)
    rollouts = [rollout for _, rollout in stored(tmp_path / "store")]
    assert [rollout.reward for rollout in rollouts] == [
        mend in str(r.steps).replace("\\\\", "\\") for r in rollouts
    ]
    assert moved and {rollout.reward for rollout in rollouts} == {0, 1}
    assert batch["tool_mask"].mul(batch["completion_mask"]).sum(1).tolist() == [4] * 4
    assert "<returncode>" in str(rollouts[0].messages) or '"returncode"' in str(rollouts[0].messages)


@pytest.mark.parametrize("harness", [None, {"max_turns": 2}])
async def test_train_records_by_step_and_the_run_can_be_regraded(tmp_path, harness):
    config = save_tiny_model(tmp_path / "model", [call("left"), call("right")])
    config |= {"max_steps": 2, "num_generations": 4, "save_strategy": "no"}
    options = {"store": tmp_path / "store", "harness": harness, "favour_signal": True, "eval_tasks": 2}
    report = train(
        Plan(
            ["example:reviews"],
            str(tmp_path / "model"),
            tmp_path / "out",
            spec={"num_tasks": 4},
            config=config,
            **options,
        )
    )
    with Store(tmp_path / "store") as store:
        run = store.run(report.run)
        places = Counter((row.place.step, row.place.split) for row in store.rows(run))
        assert places == {(0, "test"): 2, (0, "train"): 4, (1, "train"): 4, (2, "test"): 2} and run.finished
        assert run.environments["reviews"].target == "example:reviews"
        result = await regrade(store, run, load("example:reviews"))
    assert not result.changes and result.summary.invalid == 0
