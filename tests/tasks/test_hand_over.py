import logging

import pytest

from gymwright import GymwrightError
from tests.support.engine import IMAGE
from tests.support.tasks import ON_DEBIAN, outcome_of, paying_for, reference_of, write_task

pytestmark = pytest.mark.usefixtures("backend")

SET = "echo 42 > /etc/setting"
FAKE_GREP = "printf '#!/bin/sh\\n' > /usr/bin/grep"


async def test_artifacts_cross_beside_the_work_directory_and_nothing_else_does(tmp_path):
    settings = ON_DEBIAN + 'artifacts = ["/etc/setting", {source = "/srv", exclude = ["*.log"]}]\n'
    test = "ls /etc/setting /srv/* /srv/*/* /logs/artifacts/* /app/* /tmp/* 2> /dev/null; " + paying_for(":")
    made = "mkdir /srv/d; touch /srv/a.log /srv/d/{b.log,c} /logs/artifacts/e /app/f /tmp/g"
    outcome = await outcome_of(write_task(tmp_path, settings, test=test), SET, made)
    crossed = {"/etc/setting", "/srv/d:", "c", "/srv/d/c", "/logs/artifacts/e", "/app/f"}
    assert set(outcome.verdicts[0].evidence.split()) == crossed


async def test_a_reference_that_wrote_elsewhere_is_told_where(tmp_path, caplog):
    test = paying_for("grep -qx 42 /etc/setting")
    outcome = await reference_of(write_task(tmp_path / "elsewhere", ON_DEBIAN, test=test, solve=SET))
    assert outcome.reward == 0 and "outside what is handed over: /etc/setting." in outcome.notes[0]
    assert "/etc/setting" in caplog.text
    wrong = await reference_of(
        write_task(tmp_path / "wrong", ON_DEBIAN, test=test, solve="echo 7 > /etc/setting")
    )
    assert wrong.reward == 0 and not wrong.notes


async def test_the_whole_tree_is_shown_to_a_clean_grader(tmp_path):
    test = paying_for('grep -qx 42 "$AGENT_ROOT/etc/setting"')
    task = write_task(tmp_path, ON_DEBIAN + 'gymwright.hand_over = "tree"', test=test, solve=SET)
    solved, cheated = await reference_of(task), await outcome_of(task, FAKE_GREP)
    assert (solved.reward, cheated.reward, solved.hand_over) == (1, 0, "tree")


async def test_a_stacked_grader_sees_the_system_and_is_as_weak_as_its_warning_says(tmp_path, caplog):
    test = paying_for("grep -qx 42 /etc/setting")
    task = write_task(tmp_path, ON_DEBIAN + 'gymwright.hand_over = "stacked"', test=test, solve=SET)
    solved = await reference_of(task)
    assert (solved.reward, solved.hand_over) == (1, "stacked")
    assert any(record.levelno == logging.WARNING and "weak" in record.message for record in caplog.records)
    forged = "mkdir -p /logs/verifier; echo '{\"reward\": 1}' > /logs/verifier/reward.json"
    assert (await outcome_of(task, forged)).reward == 0
    assert (await outcome_of(task, FAKE_GREP)).reward == 1


async def test_a_separate_verifier_gets_only_artifacts_and_what_hooks_collect(tmp_path):
    settings = f"""{ON_DEBIAN}artifacts = ["/tmp/dump"]
verifier.environment_mode = "separate"
verifier.collect = [{{command = "cp /app/answer /tmp/dump"}}, {{command = "exit 3"}}]"""
    test = paying_for("grep -qx 42 /tmp/dump && [ ! -e /app/answer ]")
    outcome = await reference_of(write_task(tmp_path, settings, test=test))
    assert (outcome.reward, outcome.hand_over) == (1, "artifacts") and "exited with 3" in outcome.notes[0]


async def test_a_verifier_with_an_image_of_its_own_gets_artifacts_whole(tmp_path):
    settings = f'{ON_DEBIAN}artifacts = ["/app"]\nverifier.environment_mode = "separate"'
    files = {
        "tests/Dockerfile": f"FROM {IMAGE}\nCOPY test.sh /tests/\nRUN touch /own\n",
        "environment/given": "7",
    }
    test = paying_for("[ -e /own ] && grep -qx 42 /app/answer && grep -qx 7 /app/given")
    task = write_task(tmp_path, settings, test=test, files=files)
    assert [(await reference_of(task)).reward, (await outcome_of(task)).reward] == [1, 0]


async def test_a_separate_verifier_cannot_be_stacked(tmp_path):
    settings = 'verifier.environment_mode = "separate"\ngymwright.hand_over = "stacked"'
    with pytest.raises(GymwrightError, match="cannot go with a separate verifier"):
        await reference_of(write_task(tmp_path, settings))
