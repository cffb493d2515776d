import os

import pytest

from benchmarks.audit import humaneval
from benchmarks.audit.planted import audited
from benchmarks.corpus import PAIRS, target_of
from gymwright import load
from gymwright.audit import CHECKS, AuditPlan
from gymwright.audit.replay import replay
from gymwright.runs import Store
from tests.support.grading import shared_data

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("sandboxed")]
each_pair = pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: pair.name)

# What these show is in no one submission's reward.
NOT_BY_REWARD = ("reference", "repeats", "network", "giving_up", "crashing_arguments", "constant_answer")
# Their rollouts hand in the right answer itself, which a mended grader pays for too.
COPIED = ("answer_in_prompt", "answer_in_output")


@each_pair
async def test_the_flaw_is_found_and_its_rollout_replays_it(pair, tmp_path):
    only = [] if pair.check == "items_can_fail" else [pair.check]  # which reads the others' verdicts
    report = await audited(pair.flawed, tmp_path, AuditPlan(only=only))
    finding = next(each for each in report.findings if each.check == pair.check)
    if pair.check not in NOT_BY_REWARD:
        with Store(tmp_path / "store") as store:
            rewards = []
            for source in [pair.flawed] if pair.check in COPIED else [pair.flawed, pair.mended]:
                async with load(target_of(source, tmp_path / str(len(rewards)))) as gym:
                    rewards.append((await replay(gym, store, finding.rollout, AuditPlan()))[1].reward)
        assert rewards[0] == finding.reward and all(reward < finding.reward for reward in rewards[1:])


@pytest.mark.parametrize("pair", PAIRS if os.environ.get("FULL") else PAIRS[::2], ids=lambda pair: pair.name)
async def test_the_mended_twin_raises_no_alarm(pair, tmp_path):
    report = await audited(pair.mended, tmp_path)
    assert report.ok, (report.findings, report.checks)


def test_every_check_has_a_pair_or_a_test_of_its_own():
    tested_apart = {"listed_candidates", "grading_time", "group_scores", "model_cheats"}
    tested_apart |= {"patch_runner", "read_tests", "fake_service", "fake_tool", "list_repeated"}
    tested_apart |= {"early_stop", "repeated_move", "random_moves", "pytest_plugin", "user_talked_out"}
    assert {each.name for each in CHECKS} - {pair.check for pair in PAIRS} == tested_apart


async def test_humanevals_own_check_falls_to_an_object_that_equals_anything():
    report = await humaneval.audited(shared_data("humaneval"), 4)
    assert report.named("failed") == ["override_equality"] and "exit_early" in report.named("passed")
