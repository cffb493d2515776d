"""The seam that every trainer but TRL uses."""

import asyncio
import os
import subprocess
import sys
from collections import Counter
from contextlib import closing
from dataclasses import replace
from statistics import fmean

import pytest
import yaml

from gymwright import Environment, load
from gymwright.core.errors import GymwrightError
from gymwright.models import Tokens
from gymwright.models.templated import template_text
from gymwright.rollouts import TooManyInvalid
from gymwright.testing import TrainingRow, check_trainer
from gymwright.testing.trainers import GROUP_SIZE
from gymwright.trainers import Collector, TaskPool, TrainingSetup
from gymwright.verl.dataset import setup_of, write_dataset
from tests.support import commands, manual
from tests.support.lab import Lab, Prefetching, wait_until
from tests.support.sampling import Dice
from tests.support.tiny import END, call, save_tiny_model, tiny_model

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


def test_the_next_draws_tasks_are_prepared_ahead(tokenizer):
    gym = Prefetching(load(Lab))
    with Collector(TrainingSetup(targets=[gym], eval_tasks=0), tokenizer) as collector:
        first = collector.draw(3)
        wait_until(lambda: len(gym.prefetched) == 3)
        assert gym.prefetched[:] == [task.position for task in collector.draw(3) if task not in first]


async def test_a_sampler_that_keeps_failing_stops_the_run(tokenizer):
    async def nothing(prompt, limit):
        return Tokens(prompt, [])

    with (
        Collector(TrainingSetup(targets=[Words]), tokenizer) as collector,
        pytest.raises(TooManyInvalid, match="gave no tokens"),
    ):
        for _ in range(2):
            await collector.collect(collector.draw(8), nothing, 8)
    with pytest.raises(GymwrightError, match="targets is a list"):
        TrainingSetup(targets="example:echo")


class SomeBroken(Environment):
    """One task in five cannot start."""

    @classmethod
    def list_tasks(cls, split):
        return [{"number": number} for number in range(50)]

    def setup(self):
        if self.task_spec["number"] % 5 == 0:
            raise OSError("no such image")

    def get_prompt(self):
        return "Say it."

    def grade(self, message):
        return message == "a"


async def test_a_few_broken_tasks_do_not_stop_a_run_by_ending_first(tokenizer):
    broken_have_ended = asyncio.Event()

    async def slow(prompt, limit):
        await broken_have_ended.wait()
        return await Dice(tokenizer, "a", 0).sample(prompt, limit)

    with Collector(TrainingSetup(targets=[SomeBroken], eval_tasks=0), tokenizer) as collector:
        playing = [asyncio.create_task(collector.play(task, [slow] * 8)) for task in collector.tasks]
        await asyncio.wait(playing[::5])
        broken_have_ended.set()
        groups = await asyncio.gather(*playing, return_exceptions=True)
        assert not [each for each in groups if isinstance(each, Exception)]
        with pytest.raises(TooManyInvalid, match="no such image"):
            for _ in range(10):
                await collector.collect(collector.tasks[::5], slow, 8)


async def test_a_turn_may_end_with_any_token_that_the_model_stops_at(tmp_path):
    """As gpt-oss does, which ends a message with `<|return|>` and a call with `<|call|>`."""
    model, tokenizer, _ = tiny_model([])
    marks = [f"<|{name}|>" for name in ("start", "channel", "message", "end", "call", "return")]
    tokenizer.add_special_tokens({"eos_token": marks[-1], "extra_special_tokens": marks[:-1]})
    tokenizer.chat_template, tokenizer.response_template = template_text("gptoss"), None
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(marks[-2:])
    model.generation_config.save_pretrained(tmp_path)
    tokenizer.name_or_path = str(tmp_path)

    async def sample(prompt, limit):
        tool = "left" if "lovely" in tokenizer.decode(prompt) else "open"
        text = f" to=functions.{tool}<|channel|>commentary json<|message|>{{}}<|call|>"
        return Tokens(prompt, tokenizer.encode(text))

    setup = TrainingSetup(targets=["example:sealed"], num_tasks=8, eval_tasks=0, harness={"max_turns": 2})
    with Collector(setup, tokenizer) as collector:
        group = await collector.play(collector.tasks[6], [sample] * 2)
    assert [step.tool for step in group.rollouts[0].steps] == ["open", "left"]
    assert group.rewards == [1, 1] and len(group.segments) == 2


async def test_what_a_sampler_writes_after_the_end_of_a_turn_is_dropped(tokenizer):
    """A base model's sampler stops only at the end of text, and so goes on to invent the next turns."""
    with Collector(TrainingSetup(targets=[Words], num_tasks=1), tokenizer) as collector:
        ids = tokenizer.encode(f"a{END}\n<|im_start|>user\nWell done.")

        async def sample(prompt, limit):
            return Tokens(prompt, ids, [-1.0] * len(ids))

        group = await collector.play(collector.tasks[0], [sample] * 2)
    [segment] = group.rollouts[0].segments
    assert segment.ids[segment.prompt_length :] == ids[:2] and len(segment.logprobs) == len(segment.ids)
    assert (group.rewards, group.rollouts[0].stop) == ([1, 1], "agent")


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


def written_setup(folder):
    return setup_of(yaml.safe_load((folder / "agent_loop.yaml").read_text())[0]["setup"])


def test_verls_workers_can_load_each_target_from_another_folder(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.jsonl").write_text('{"question": "One?", "answer": "1"}\n')
    (tmp_path / "own.py").write_text("def check(reply, row):\n    return row['answer'] in reply\n")
    targets, options = ["example:echo", serve(Words), "rows.jsonl"], {"verifier": "own.py:check"}
    write_dataset(TrainingSetup(targets=targets, load_options=options, num_tasks=1), tmp_path / "data")
    monkeypatch.chdir(tmp_path / "data")
    with closing(TaskPool(written_setup(tmp_path / "data"))) as pool:
        assert [gym.info.name for gym in pool.environments.gyms] == ["echoenvironment", "words", "rows"]


def test_verls_workers_use_the_sandbox_that_was_asked_for(tmp_path, monkeypatch):
    done = commands.run("verl", "example:echo", "--output", tmp_path, "--sandbox", "podman", "--num-tasks", 1)
    assert done.returncode == 0, done.stderr
    monkeypatch.setenv("GYMWRIGHT_SANDBOX", "bubblewrap")
    written_setup(tmp_path)
    assert os.environ["GYMWRIGHT_SANDBOX"] == "podman"


@pytest.mark.parametrize("target", ["http://me:hush-hush@127.0.0.1:1", "verifiers:own#api_key=hush-hush"])
def test_a_target_with_a_key_in_it_is_not_written_for_verl(target, tmp_path):
    with pytest.raises(GymwrightError, match="would be written") as refusal:
        write_dataset(TrainingSetup(targets=[target]), tmp_path)
    assert "hush" not in str(refusal.value) and not list(tmp_path.iterdir())


def test_the_manuals_loop_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual.save_files("docs/trainers.md")
    save_tiny_model("model", [])
    command = [sys.executable, "grpo.py", "model", "digits.py", "0.03"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rewards = [float(line.split()[-1]) for line in printed.splitlines()]
    assert fmean(rewards[:3]) < 0.2 and fmean(rewards[-3:]) > 0.6
    assert len((tmp_path / "grpo.py").read_text().splitlines()) <= 40
