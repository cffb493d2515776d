"""Adapters, driven as TRL drives them."""

import asyncio
import base64
import io
import math
import pickle
import random
import subprocess
import sys

import pytest
from PIL import Image

from gymwright import GymwrightError, ImageBlock, Limits, Server, TextBlock, ToolOutput, terminal, tool
from gymwright.runs import Store
from gymwright.trl import TooManyInvalid, guarded
from tests.support.lab import ANSWER, EVENTS, GATE, SETUP_FAILURES, Exam, Lab, until, wait_until

BARE = {"discover_task_tools": False}  # no probe among the events


def said(*texts):
    return [[{"role": "assistant", "content": text}] for text in texts]


def doubled(environments, **kwargs):
    return [env.reward * 2.0 for env in environments]


def constant(environments, **kwargs):
    return [7.0] * len(environments)


async def constant_async(environments, **kwargs):
    return constant(environments)


class Quiz(Lab):
    @terminal
    @tool
    def answer(self, text: str) -> ToolOutput:
        """Hand in."""
        return ToolOutput.of("noted", reward=float(text == ANSWER))


def test_state_follows_the_episode_and_a_late_call_changes_nothing(place, make_spec):
    env = make_spec(place(Lab), **BARE).environment_factory()
    assert env.reward == 0.0
    env.reset(task_index=1, any_other_column="ignored")
    assert (env.reward, env.pay(reward=0.5), env.reward, env.finished) == (0.0, "paid", 0.5, False)
    assert env.scold() == "Error: That is not allowed."
    env.pay(reward=1, finished=True)
    assert env.pay(reward=9).startswith("Error: The episode is over")
    assert (env.reward, env.rewards, env.finished, env.last_output) == (1, [0.5, None, 1], True, "paid")
    assert env.metadata == [{"paid": 0.5}, None, {"paid": 1}]
    env.reset()
    assert (env.reward, env.rewards, env.metadata, env.finished, env.last_output) == (0, [], [], False, "")


def test_none_is_for_breakage_only(place, make_spec, batch):
    spec, logged = make_spec(place(Lab), **BARE), {}
    (won, quit_, crashed, clumsy), _ = envs, _ = batch(spec.environment_factory, 0, 0, 0, 0)
    won.pay(reward=1, finished=True)
    crashed.pay(reward=1)
    assert ANSWER not in crashed.crash() + crashed.last_output + crashed.pay(reward=1)
    clumsy.echo(wrong="argument")
    assert math.isnan(crashed.reward) and quit_.reward == 0
    assert str(doubled(envs)) == "[2.0, 0.0, nan, 0.0]"
    assert spec.reward_funcs(environments=envs, log_metric=logged.__setitem__) == [1, 0, None, 0]
    assert logged == {"environment/invalid_share": 0.25, "environment/flagged_share": 0}
    assert EVENTS.count("teardown") == 4


def test_a_finished_session_is_closed_without_waiting_for_anything(serve, make_spec):
    server = Server([Lab])
    env = make_spec(serve(server)).environment_factory()
    env.reset()
    assert server.live_sessions == 1
    env.pay(finished=True)
    wait_until(lambda: server.live_sessions == 0)


def test_reading_reward_grades_when_grading_is_due(place, make_spec, caplog):
    class Tidy(Lab):
        def grade(self, message):
            EVENTS.append("grade")
            return EVENTS.count("pay") / 4

    env = make_spec(place(Tidy), **BARE).environment_factory()
    env.reset()
    env.pay()
    assert (doubled([env]), env.reward) == ([0.5], 0.25)
    assert env.pay().startswith("Error") and EVENTS[-2:] == ["grade", "teardown"]
    assert "gymwright.trl.guarded" in caplog.text


@pytest.mark.parametrize("environment", [Exam, Quiz])
def test_the_final_message_is_graded_without_its_reasoning(place, make_spec, batch, environment):
    spec = make_spec(place(environment))
    envs, _ = batch(spec.environment_factory, *[0] * 5)
    assert not hasattr(envs[0], "answer")
    completions = said(ANSWER, f"<think>no</think>\n{ANSWER}", f"<think>{ANSWER}", "wrong", ANSWER)
    completions[-1][0]["tool_calls"] = [{"function": {"name": "echo", "arguments": {}}}]
    assert spec.reward_funcs(environments=envs, completions=completions) == [1, 1, 0, 0, 0]


async def test_guarded_functions_see_graded_episodes_and_give_none_for_invalid_ones(make_spec, batch):
    envs, _ = batch(make_spec(Exam).environment_factory, 0, 0)
    envs[1].crash()
    arguments = {"environments": envs, "completions": said(ANSWER, ANSWER)}
    assert await asyncio.gather(*(guarded(constant_async)(**arguments) for _ in "ab")) == [[7, None]] * 2
    assert pickle.loads(pickle.dumps(guarded(doubled)))(**arguments) == [2, None]
    assert (guarded(doubled).__name__, EVENTS.count("grade")) == ("doubled", 1)


def test_sum(place, make_spec, batch):
    spec = make_spec(place(Lab), reward="sum")
    [env], _ = batch(spec.environment_factory, 0)
    env.pay(reward=-1), env.pay(reward=3)
    assert (env.reward, spec.reward_funcs(environments=[env])) == (2, [2])


@pytest.mark.parametrize("reward", ["last", "sum"])
def test_the_floor_sinks_so_that_quitting_never_beats_trying(make_spec, batch, caplog, reward):
    spec = make_spec(Lab, reward=reward)
    envs, _ = batch(spec.environment_factory, 0, 0)
    envs[1].pay(reward=-2)
    assert (doubled(envs), spec.reward_funcs(environments=envs)) == ([-4, -4], [-2, -2])
    assert caplog.text.count("below its floor") == 1


@pytest.mark.parametrize(
    "options", [{}, {"concurrent": True, "group_size": 4}], ids=["one by one", "together"]
)
class TestFailedResets:
    @pytest.mark.parametrize("failures", [[True], [False, True], [True, True, True]], ids=str)
    def test_the_group_keeps_its_prompt(self, make_spec, batch, options, failures):
        spec = make_spec(Lab, **BARE, **options)
        SETUP_FAILURES.extend(failures)
        envs, prompts = batch(spec.environment_factory, 3, 3, 3, 3)
        assert prompts == ["Task train-3"] * 4
        expected = [None if failed else 0 for failed in [*failures, False, False, False][:4]]
        assert spec.reward_funcs(environments=envs) == expected
        assert EVENTS.count("setup") == EVENTS.count("teardown") == 4

    def test_a_group_without_a_prompt_is_invalid_whole_and_the_next_is_fine(self, make_spec, batch, options):
        spec = make_spec(Lab, **BARE, **options)
        SETUP_FAILURES.extend([True] * 4)
        envs, prompts = batch(spec.environment_factory, *[0] * 4, *[1] * 4)
        assert ANSWER not in str(prompts)
        assert spec.reward_funcs(environments=envs) == [None] * 4 + [0] * 4


def test_many_invalid_rollouts_stop_the_run_and_name_the_cause(make_spec, batch):
    spec = make_spec(Lab)

    def step(crashes):
        envs, _ = batch(spec.environment_factory, *[0] * 16)
        for env in envs[:crashes]:
            env.crash()
        return spec.reward_funcs(environments=envs)

    for _ in range(5):
        step(8)
    with pytest.raises(TooManyInvalid, match=r"33 of the last 64 .* tool 'crash' raised RuntimeError"):
        step(9)


def test_the_run_stops_even_with_a_reward_function_of_the_users_own(make_spec):
    env = make_spec(Lab).environment_factory()
    with pytest.raises(TooManyInvalid):
        for _ in range(65):
            env.reset()
            env.crash()


def test_a_group_shares_a_seed_and_differing_prompts_are_warned_of(place, make_spec, batch, caplog):
    class Seeded(Lab):
        def get_prompt(self):
            return str(self.episode_seed)

    class Unseeded(Lab):
        def get_prompt(self):
            return str(random.random())

    _, prompts = batch(make_spec(place(Seeded)).environment_factory, 0, 0, 1)
    _, [reseeded] = batch(make_spec(place(Seeded), seed=1).environment_factory, 0)
    assert prompts[0] == prompts[1] and len({*prompts, reseeded}) == 3 and not caplog.text
    batch(make_spec(place(Unseeded)).environment_factory, 0, 0, 0)
    assert caplog.text.count("different prompts") == 1


async def test_concurrent_overlaps_set_up_and_calls_but_keeps_each_rollouts_order(place, make_spec, batch):
    class Slow(Lab):
        def setup(self):
            self.hold()

    spec = make_spec(place(Slow), concurrent=True, group_size=4, **BARE)
    opening = asyncio.create_task(asyncio.to_thread(batch, spec.environment_factory, 0, 0, 0, 0))
    await until(lambda: EVENTS.count("hold") == 4)  # all four are in set-up, and none is through
    GATE.set()
    envs, _ = await opening
    GATE.clear()
    calls = asyncio.gather(*(call for env in envs for call in (env.hold(), env.pay(reward=0.5))))
    await until(lambda: EVENTS.count("hold") == 8)
    GATE.set()
    await calls
    assert [env.rewards for env in envs] == [[1, 0.5]] * 4


def test_episodes_opened_ahead_for_a_smaller_group_are_closed(make_spec):
    spec = make_spec(Lab, concurrent=True, group_size=4, **BARE)
    envs = [spec.environment_factory() for _ in range(3)]
    for index, env in enumerate(envs):
        env.reset(task_index=index, task_split="test")
    spec.reward_funcs(environments=envs)
    assert EVENTS.count("setup") == EVENTS.count("teardown") == 4 + 1 + 1


def test_pings_go_on_while_the_trainer_is_busy(serve, make_spec):
    spec = make_spec(serve(Lab, limits=Limits(idle_timeout=1)))
    env = spec.environment_factory()
    env.reset()
    GATE.wait(2.5)
    assert (env.pay(reward=1), spec.reward_funcs(environments=[env])) == ("paid", [1])


def test_group_scores_are_added_within_each_group_of_valid_rollouts(place, make_spec, batch, caplog):
    class Contest(Lab):
        def score_group(self, candidates):
            texts = [candidate.messages[-1].text for candidate in candidates]
            return [len(text) / max(map(len, texts)) for text in texts]

    spec = make_spec(place(Contest), group_size=3, group_weight=2)
    envs, _ = batch(spec.environment_factory, *[0] * 9)
    envs[0].pay(reward=10)
    envs[2].crash()
    completions = said("a", "<think>long</think>aa", "a" * 9, "a", "aa", "aaaa", "", "", "")
    assert envs[0].reward == 10 and "lacks its group score" in caplog.text
    for _ in range(2):  # a second reward function scores nothing again
        rewards = spec.reward_funcs(environments=envs, completions=completions)
        assert rewards == [11, 2, None, 0.5, 1, 2, None, None, None]


def test_images_become_content_parts_or_placeholders(place, make_spec):
    Image.new("RGB", (3, 2)).save(png := io.BytesIO(), "PNG")

    class Visual(Lab):
        def get_prompt(self):
            return self.look(base64.b64encode(png.getvalue()).decode()).blocks

        @tool
        def look(self, data: str) -> ToolOutput:
            return ToolOutput(blocks=[TextBlock(text="See:"), ImageBlock(data=data, mimeType="image/png")])

    env = make_spec(place(Visual)).environment_factory()
    for text, image in (env.reset(), env.look(base64.b64encode(png.getvalue()).decode())):
        assert (text, image["type"], image["image"].size) == (
            {"type": "text", "text": "See:"},
            "image",
            (3, 2),
        )
    assert env.look("broken").startswith("Error") and math.isnan(env.reward)
    assert make_spec(place(Visual), images=False).environment_factory().reset() == "See:\n(image)"


def test_task_tools_are_found_as_trl_finds_them(make_spec, caplog):
    class Varied(Lab):
        def list_task_tools(self):
            return ["hint"] if self.task_spec["id"] == "train-5" else []

        @tool(shared=False)
        def hint(self) -> str:
            return "psst"

    def binds(**options):
        return hasattr(make_spec(Varied, **options).environment_factory(), "hint")

    assert binds(indices=[0, 5]) and binds(task_tools_discovery_index=5) and binds()
    assert not (
        binds(num_tasks=1) or binds(indices=[5], **BARE) or binds(indices=[5], task_tools_discovery_index=99)
    )
    SETUP_FAILURES.append(True)
    assert binds(indices=[5])
    SETUP_FAILURES.extend([True, True])
    assert not binds(indices=[5]) and "tools of task 5 are unknown" in caplog.text
    (unable := make_spec(Varied, num_tasks=1).environment_factory()).reset(task_index=5)
    assert "cannot call" in unable.outcome.cause and unable.outcome.reason.endswith("hint")
    make_spec(Varied, **BARE).environment_factory().reset(task_index=5)
    assert "cannot call (hint)" in caplog.text


@pytest.mark.parametrize(("size", "groups"), [(None, [0, 0, 0, 1, 2]), (2, [0, 0, 1, 2, 1])])
def test_get_reward_stores_its_rollouts(make_spec, tmp_path, size, groups):
    environment = make_spec("example:echo", store=tmp_path / "runs", group_size=size).get_reward_factory()
    for task in (0, 0, 0, 1, 0):
        environment.reset(task_index=task)
        environment.echo(text="red apple")
        assert environment.get_reward() == environment.get_reward() == (task == 0)
    with Store(tmp_path / "runs") as store:
        rows = sorted(store.rows(store.run("last")))
        assert [row.place.group for row in rows] == groups and "red apple" in str(store.read(1)[1].answer)


def test_get_reward_never_counts_twice(place, make_spec, batch):
    spec = make_spec(place(Quiz))
    assert not hasattr(spec.environment_factory(), "get_reward")
    envs, _ = batch(spec.get_reward_factory, 0, 0, 0)
    envs[0].answer(text=ANSWER)
    envs[1].crash()
    assert [env.get_reward() for env in envs] == [1, None, 0]
    assert spec.reward_funcs(environments=envs) == [None] * 3
    with pytest.raises(GymwrightError, match="get_reward_factory"):
        spec.reward_funcs(completions=[])


def test_a_pickled_spec_works_in_another_process_and_closes_at_exit(serve, make_spec):
    server = Server([Lab])
    spec = make_spec(serve(server))
    _ = spec.train_dataset, spec.environment_factory()
    code = (
        "import pickle, sys; spec, factory, score = pickle.load(sys.stdin.buffer); env = factory();"
        "print(env.reset(**spec.train_dataset[2]), env.pay(reward=1), score(environments=[env]));"
        "spec.get_reward_factory().reset()"
    )
    pickled = pickle.dumps((spec, spec.environment_factory, spec.reward_funcs))
    done = subprocess.run([sys.executable, "-c", code], input=pickled, capture_output=True, check=False)
    assert (done.stdout, done.stderr, server.live_sessions) == (b"Task train-2 paid [1.0]\n", b"", 0)
    assert pickle.loads(pickle.dumps(make_spec(Lab).get_reward_factory))().reset() == "Task train-0"


def test_a_forked_child_opens_its_own_connection(serve):
    code = """
import os, sys
from gymwright.runs import Store
from gymwright.trl import OpenRewardSpec
factory = OpenRewardSpec(sys.argv[1]).environment_factory
if os.fork():
    os.wait()
print(factory().reset(), flush=True)
"""
    done = subprocess.run(
        [sys.executable, "-c", code, serve(Lab)], capture_output=True, text=True, check=True, timeout=100
    )
    assert done.stdout == "Task train-0\n" * 2


def test_a_call_past_the_timeout_is_invalid_and_the_batch_goes_on(make_spec, batch, monkeypatch):
    monkeypatch.setattr("gymwright.core.episode.STUCK_AFTER", -9.9)
    spec = make_spec(Lab, timeout=1)
    envs, _ = batch(spec.environment_factory, 0, 0)
    assert envs[0].hold().startswith("Error")
    assert spec.reward_funcs(environments=envs) == [None, 0] and "held" not in EVENTS
