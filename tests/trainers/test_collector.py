"""The seam that every trainer but TRL uses."""

import subprocess
import sys
from collections import Counter
from dataclasses import replace
from statistics import fmean

import pytest
import yaml

from gymwright import Environment
from gymwright.core.errors import GymwrightError
from gymwright.models import Tokens
from gymwright.rollouts import TooManyInvalid
from gymwright.testing import TrainingRow, check_trainer
from gymwright.testing.trainers import GROUP_SIZE
from gymwright.trainers import Collector, TrainingSetup
from gymwright.verl.dataset import setup_of
from tests.support import commands, manual
from tests.support.sampling import Dice
from tests.support.tiny import call, save_tiny_model, tiny_model

pytestmark = pytest.mark.torch


@pytest.fixture
def tokenizer():
    return tiny_model([])[1]


def right(group):
    return group.segments


def crash_as_zero(group):
    mean = fmean(reward or 0 for reward in group.rewards)
    return [
        (s, reward - mean)
        for place, reward in group.trainable.items()
        for s in group.rollouts[place].segments
    ]


def lone_survivor(group):
    return group.segments or [(s, 1) for place in group.valid for s in group.rollouts[place].segments]


def last_segment(group):
    return [(group.rollouts[place].segments[-1], group.advantages[place]) for place in group.trainable]


def by_segment(group):
    rows = [(s, reward) for place, reward in group.trainable.items() for s in group.rollouts[place].segments]
    return [(segment, reward - fmean(reward for _, reward in rows)) for segment, reward in rows]


def unmasked(group):
    return [(s.model_copy(update={"mask": [0, *[1] * len(s.ids[1:])]}), a) for s, a in group.segments]


async def test_the_conformance_check_passes_the_seam_and_fails_the_usual_mistakes(tokenizer, sandboxed):
    async def check(rows_of):
        async def adapter(setup, sample):
            with Collector(setup, tokenizer) as collector:
                groups = await collector.collect(collector.tasks, sample, GROUP_SIZE)
            return [TrainingRow(s.ids, s.mask, s.logprobs, a) for group in groups for s, a in rows_of(group)]

        await check_trainer(adapter, tokenizer)

    await check(right)
    for mistake, said in [
        (crash_as_zero, "has the advantage 0.25, and should have 0"),
        (lone_survivor, "must be left out"),
        (last_segment, "each of its turns"),
        (by_segment, "each counted once"),
        (unmasked, "was not sampled"),
    ]:
        with pytest.raises(AssertionError, match=said):
            await check(mistake)


class Words(Environment):
    """Task 0 has signal, 1 and 2 have none, 3 pays for nothing, and 4's reference is wrong."""

    @classmethod
    def list_tasks(cls, split):
        return [{"number": number} for number in range(5)]

    def get_prompt(self):
        return "Say it."

    def grade(self, message):
        return (
            self.task_spec["number"] == 3
            or message == ["a", "never", "never", "", "no"][self.task_spec["number"]]
        )

    def reference(self):
        return [["a", "never", "never", "", "wrong"][self.task_spec["number"]]]


async def test_a_mix_leaves_out_unfit_tasks_and_favours_signal(tokenizer):
    setup = TrainingSetup(targets=[Words, "example:echo"], weights=[3, 1], num_tasks=5, eval_tasks=2)
    with Collector(setup, tokenizer) as collector:
        assert Counter(task.target for task in collector.tasks) == {0: 6, 1: 2}
        assert {task.position for task in collector.tasks if not task.target} == {0, 1, 2}
        assert sorted(collector.draw(16)) == sorted(collector.tasks * 2) and collector.held_out
    with Collector(replace(setup, targets=[Words], weights=None, favour_signal=True), tokenizer) as collector:
        sample, played = Dice(tokenizer, "ab", 0).sample, []
        for _ in range(20):
            played += [group.task.position for group in await collector.collect(collector.draw(3), sample, 6)]
    assert played[15:].count(0) > 30


async def test_a_sampler_that_keeps_failing_stops_the_run(tokenizer):
    async def nothing(prompt, limit):
        return Tokens(prompt, [])

    with (
        Collector(TrainingSetup(targets=[Words]), tokenizer) as collector,
        pytest.raises(TooManyInvalid, match="gave no tokens"),
    ):
        await collector.collect(collector.draw(8), nothing, 8)
    with pytest.raises(GymwrightError, match="targets is a list"):
        TrainingSetup(targets="example:echo")


async def test_calls_that_nothing_can_read_are_not_graded_as_wrong(tokenizer):
    tokenizer.response_template = None
    with Collector(TrainingSetup(targets=["example:echo"], num_tasks=1), tokenizer) as collector:
        [group] = await collector.collect(collector.tasks, Dice(tokenizer, [call("echo")], 0).sample, 2)
    assert "nothing can read the calls" in group.rollouts[0].outcome.reason and not group.segments


def test_verls_files_hold_no_secret(tmp_path, monkeypatch):
    flags = [
        "--output",
        tmp_path / "a b",
        "--secret",
        "token=hush-hush",
        "--api-key",
        "key-key",
        "--num-tasks",
        3,
    ]
    done = commands.run("verl", "example:echo", *flags, "--harness", "max_turns=3")
    assert f"'data.train_files={tmp_path}/a b/train.parquet'" in done.stdout, done.stderr
    text = (tmp_path / "a b/agent_loop.yaml").read_text()
    assert "hush" not in text and "key-key" not in text
    with pytest.raises(GymwrightError, match="the secret token must be a variable"):
        setup_of(yaml.safe_load(text)[0]["setup"])
    monkeypatch.setenv("token", "hush-hush")
    setup = setup_of(yaml.safe_load(text)[0]["setup"])
    assert (setup.secrets, setup.harness, setup.num_tasks) == ({"token": "hush-hush"}, {"max_turns": 3}, 3)


def test_the_manuals_loop_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual.save_files("docs/trainers.md")
    save_tiny_model("model", [])
    command = [sys.executable, "grpo.py", "model", "digits.py", "0.03"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rewards = [float(line.split()[-1]) for line in printed.splitlines()]
    assert fmean(rewards[:3]) < 0.2 and fmean(rewards[-3:]) > 0.6
    assert len((tmp_path / "grpo.py").read_text().splitlines()) <= 40
