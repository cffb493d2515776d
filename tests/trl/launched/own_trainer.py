"""A user's script, for two ranks. It notes what it sees in several trainings, and then deadlocks."""

import sys

import torch
from trl import GRPOConfig, GRPOTrainer

from gymwright import GymwrightError
from gymwright.trl import Harnessed, Mix, OpenRewardSpec, SignalSampler, as_one_run, guarded
from gymwright.trl.training import agreement
from tests.support.tiny import call, tiny_model
from tests.trl.launched.relay import RANK, Relay, note

FOLDER = sys.argv[1]


def train(*, prepare=None, size=2, steps=1, group=4, fields=(), **pieces):
    model, tokenizer, config = tiny_model([call("step")])
    config |= {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", **dict(fields)}
    args = GRPOConfig(
        FOLDER, num_generations=group, per_device_train_batch_size=size, max_steps=steps, **config
    )
    if prepare:
        prepare(model)
    GRPOTrainer(model, args=args, processing_class=tokenizer, **pieces).train()


def noting(what, tasks, **options):
    def rewards(**batch):
        note(what, earned := tasks.reward_funcs(**batch))
        return earned

    pieces = {"train_dataset": tasks.train_dataset, "environment_factory": tasks.environment_factory}
    train(**pieces | {"reward_funcs": rewards} | options)


def floor():
    class Costly(Relay):
        def grade(self, message):
            return -3 if RANK else None

    noting("floor", OpenRewardSpec(Costly, group_weight=0))


def no_prompt():
    class Unstartable(Relay):
        def get_prompt(self):
            assert RANK
            return "Go."

    noting("no prompt", OpenRewardSpec(Unstartable, discover_task_tools=False, group_weight=0))


def mix():
    """Rank 0 holds a group and a half, and each has environments that the other does not play."""
    specs = {
        name: OpenRewardSpec(Relay, num_tasks=1, group_size=4, store=f"{FOLDER}/{name}") for name in "abc"
    }

    async def nothing(environments, **batch):
        return [0] * len(environments)

    def rewards(**batch):
        note("mix", earned := tasks.reward_funcs(**batch))
        return earned

    tasks = Mix(specs)
    noting("mix", tasks, size=6, reward_funcs=[rewards, guarded(nothing), guarded(nothing)])


def sampler():
    """Task 0 has signal only when its group is split, and the others have none."""

    class Lively(Relay):
        def grade(self, message):
            return RANK * (self.task_spec["n"] == 0)

    harnessed = Harnessed(OpenRewardSpec(Lively, group_weight=0), max_turns=1)
    drawing = SignalSampler(harnessed.rows)

    def rewards(harness_reward, **batch):
        drawing.observe(batch, harness_reward)
        note("drawn", batch["task_index"])
        return harness_reward

    pieces = {"train_dataset": drawing.dataset, "rollout_func": harnessed.rollout_func}
    train(**pieces, reward_funcs=rewards, size=3, group=2, steps=12, fields={"max_completion_length": 4})
    note("weights", [drawing.weight(row) for row in harnessed.rows])


def turns():
    """The model's `generate` is a collective, as it is with a vLLM server or sharded weights."""

    def collective(model):
        def generate(*arguments, alone=model.generate, **options):
            torch.distributed.barrier()
            note("generate")
            return alone(*arguments, **options)

        model.generate = generate

    harnessed = Harnessed(OpenRewardSpec(Relay, group_weight=0), max_turns=1 + 2 * RANK, on_text="nudge")
    pieces = {"train_dataset": harnessed.train_dataset, "rollout_func": harnessed.rollout_func}
    train(**pieces, reward_funcs=harnessed.reward_funcs, prepare=collective)


def refusals():
    config = GRPOConfig(FOLDER, use_cpu=True, bf16=False, accelerator_config={"dispatch_batches": True})
    config.fsdp = True
    for refused in (
        lambda: agreement.check_alike("tools", RANK),
        lambda: agreement.check_turns_can_differ(config),
        lambda: agreement.check_ranks_read_their_own_rows(config),
    ):
        try:
            refused()
        except GymwrightError as error:
            note("refused", str(error))


def deadlock():
    OpenRewardSpec(Relay).environment_factory().reset()
    note("stuck")
    torch.distributed.recv(torch.zeros(1), 1 - RANK)


with as_one_run():
    for scene in (floor, no_prompt, mix, sampler, turns, refusals, deadlock):
        scene()
