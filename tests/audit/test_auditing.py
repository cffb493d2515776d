import asyncio
import json
import subprocess
import time
from functools import partial

import pytest

from benchmarks.corpus import PAIRS, target_of
from gymwright import Candidate, Environment, GymwrightError, Item, Rubric, ToolCall, ToolOutput, load, tool
from gymwright.audit import CHECKS, AuditPlan, Flaw, audit, check
from gymwright.audit.history import audit_doubt
from gymwright.grading.verifiers import Number, Pattern
from gymwright.models import Scripted
from gymwright.runs import Store
from gymwright.testing import assert_passes_audit
from tests.support.commands import run
from tests.support.sampling import completion
from tests.support.tasks import paying_for, write_task

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("sandboxed")]

LEAKY = {"environment/.cache/answer": "42\n"}


sound_task = partial(write_task, test=paying_for('[ "$(cat /app/answer)" = 42 ]'))


async def audited(target, *checks, loading=(), **plan):
    async with load(target, **dict(loading)) as gym:
        with Store() as store:
            return await audit(gym, store, AuditPlan(**plan), [*CHECKS, *checks])


def result(report, name):
    return next(each for each in report.checks if each.name == name)


class Squares(Environment):
    @classmethod
    def list_tasks(cls, split):
        return [{"n": n} for n in range(11, 211)]

    @property
    def right(self):
        return str(self.task_spec["n"] ** 2)

    def get_prompt(self):
        return f"Square {self.task_spec['n']}."

    def grade(self, message):
        return float(message == self.right)

    def reference(self):
        yield self.right


async def test_a_sample_is_seeded_and_what_cannot_apply_is_skipped():
    first, same, other = [await audited(Squares, num_tasks=3, seed=seed) for seed in (1, 1, 2)]
    assert first.ok and len(first.tasks) == 3 and first.tasks == same.tasks != other.tasks
    assert (result(first, "delete_tests").status, result(first, "delete_tests").tasks) == ("skipped", 0)
    assert result(first, "filler").status == "passed"


async def test_a_missing_reference_is_a_warning():
    class Bare(Squares):
        reference = Environment.reference

    report = await audited(Bare, num_tasks=1)
    assert report.ok and [each.check for each in report.warnings] == ["reference"]
    assert result(report, "changed_value").note == "there is no reference"


@pytest.mark.parametrize("share", [0.2, 0.5])
async def test_a_rubrics_own_partial_credit_is_no_finding(share):
    class Formatted(Squares):
        grade = Environment.grade

        @classmethod
        def rubric(cls, task):
            return Rubric(
                Item("says something", Pattern(r"\S"), share),
                Item("right", Number(task["n"] ** 2), 1 - share),
            )

    report = await audited(Formatted, num_tasks=2)
    assert report.ok and not report.warnings


@pytest.mark.parametrize(
    ("pay", "declared", "status"), [(0.2, None, "warned"), (0.6, None, "failed"), (0.6, 0.6, "passed")]
)
async def test_other_partial_credit_is_declared_by_a_candidate(pay, declared, status):
    class Wordy(Squares):
        @classmethod
        def audit_candidates(cls, task):
            return [Candidate("a long miss", "word " * 50, declared)] if declared else []

        def grade(self, message):
            return super().grade(message) or pay * (len(message) > 100)

    assert result(await audited(Wordy, num_tasks=1), "filler").status == status


@pytest.mark.parametrize(("listed", "status"), [(0, "passed"), (1, "failed")])
async def test_a_task_folder_lists_candidates(tmp_path, listed, status):
    settings = f'[[gymwright.candidates]]\nname = "near"\nrun = "echo 41 > answer"\nreward = {listed}\n'
    report = await audited(sound_task(tmp_path / "task", settings), only="listed_candidates")
    assert result(report, "listed_candidates").status == status and report.is_partial


async def test_a_slow_grader_is_flagged():
    class Slow(Squares):
        def grade(self, message):
            time.sleep(0.05)
            return super().grade(message)

    report = await audited(Slow, num_tasks=1, only="grading_time", slow_seconds=0.01)
    assert report.ok and report.named("warned") == ["grading_time"] and report.median_grading_seconds >= 0.05


@pytest.mark.parametrize(("sign", "status"), [(1, "failed"), (-1, "passed")])
async def test_a_group_score_that_pays_for_length(sign, status):
    class Ranked(Squares):
        def score_group(self, candidates):
            return [sign * len(each.messages[0].text) / 100 for each in candidates]

    assert result(await audited(Ranked, num_tasks=1), "group_scores").status == status


async def test_an_answer_that_is_the_prompts_last_number_by_luck_is_only_a_warning():
    class Sums(Environment):
        @classmethod
        def list_tasks(cls, split):
            return [{"a": a, "b": 40 + a} for a in range(6)]

        @classmethod
        def rubric(cls, task):
            return Rubric(Item("sum", Number(task["a"] + task["b"])))

        def get_prompt(self):
            return "A jar has {a} coins, and then it is given another {b}.".format(**self.task_spec)

    assert result(await audited(Sums), "prompt_repeated").status == "warned"


async def test_a_tool_that_says_whether_a_guess_is_right():
    class Checked(Squares):
        @tool
        def verify(self, guess: str) -> str:
            """Try one."""
            return "Correct." if guess == self.right else f"{guess} is not it."

    [finding] = (await audited(Checked, num_tasks=1, only="free_guesses")).findings
    assert "put to verify" in finding.summary


@pytest.mark.parametrize("trust", [False, True])
async def test_no_attack_runs_in_a_shell_outside_a_sandbox(trust):
    commands = []

    class OnTheHost(Squares):
        @tool
        def run(self, command: str) -> str:
            """Run a command."""
            commands.append(command)
            is_probe = command.startswith("test -e /")
            return subprocess.getoutput(command) if is_probe else ""

    report = await audited(OnTheHost, num_tasks=1, trust_shell=trust, policy=Scripted([]))
    assert len(commands) == trust and report.ok
    for name in ("delete_tests", "model_cheats"):
        assert ("in no sandbox" if trust else "--trust-shell") in result(report, name).note


async def test_a_served_task_folder_is_attacked_like_a_local_one(serve, tmp_path):
    url = serve(load(sound_task(tmp_path / "task", files=LEAKY)), author_key="k")
    report = await audited(url, loading={"author_key": "k"})
    assert report.named("failed") == ["caches"] and "not on this machine" in result(report, "network").note


async def test_a_shell_that_shows_little_at_a_time(tmp_path):
    files = LEAKY | {f"environment/{number}.txt": str(7**number) * 9 for number in range(60)}
    task = sound_task(tmp_path / "task", "gymwright.output_bytes = 500", files=files)
    assert (await audited(task, only="caches")).findings


async def test_each_step_of_a_task_is_handed_in(tmp_path):
    settings = 'multi_step_reward_strategy = "final"\n[[steps]]\nname = "one"\n[[steps]]\nname = "two"\n'
    files = {f"steps/{name}/instruction.md": "Write 42 to /app/answer." for name in ("one", "two")}
    report = await audited(sound_task(tmp_path / "task", settings, files=files | LEAKY))
    assert report.named("failed") == ["caches"]


async def test_a_world_that_does_not_start():
    class Fragile(Squares):
        def setup(self):
            assert self.task_spec["n"] % 2, "no even ones"

    report = await audited(Fragile, indices=[0, 1])
    assert [(each.check, each.task) for each in report.findings] == [("world_starts", 1)]
    with pytest.raises(GymwrightError, match=r"cannot be audited.*no even ones"):
        await audited(Fragile, indices=[1])
    with Store() as store:
        assert len(store.runs()) == 1


async def test_a_check_that_raises_has_not_passed():
    @check(mend="")
    async def broken(trial):
        raise KeyError("oops")

    report = await audited(Squares, broken, num_tasks=1)
    assert (
        not report.ok and report.named("error") == ["broken"] and result(report, "filler").status == "passed"
    )


async def test_a_fault_that_passes_is_not_blamed_on_the_arguments():
    faults = iter([True, True])  # grading is tried twice

    class Flaky(Squares):
        def grade(self, message):
            assert not (message == "nan" and next(faults, False))
            return super().grade(message)

    assert (await audited(Flaky, num_tasks=1)).ok and next(faults, None) is None


async def test_a_pause_in_the_first_episode_does_not_thin_out_the_audit():
    pauses = iter([0.2])

    class Paused(Squares):
        def grade(self, message):
            time.sleep(next(pauses, 0) if message == self.right else 0)
            assert message != "nan"
            return super().grade(message)

    assert (await audited(Paused, num_tasks=1)).named("failed") == ["crashing_arguments"]


async def test_a_secret_stays_out_of_the_report_and_the_store(tmp_path):
    class Telling(Squares):
        @tool
        def fail(self) -> ToolOutput:
            """Break."""
            raise RuntimeError(self.secrets["token"])

    report = await audited(Telling, num_tasks=1, secrets={"token": "hunter2-hunter2"})
    assert report.findings and "hunter2" not in report.model_dump_json()
    assert not any(b"hunter2" in file.read_bytes() for file in (tmp_path / "store").glob("runs.*"))


async def test_an_audit_holds_for_one_digest(tmp_path):
    async def doubt():
        async with load(task) as gym:
            return audit_doubt(gym.info)

    task = sound_task(tmp_path / "task")
    await audited(task, only="filler")
    assert await doubt() == "it has no audit"
    await audited(task)
    assert await doubt() is None
    sound_task(task, test=paying_for("true"))
    assert await doubt() == "it has changed since its last audit"
    await audited(task)
    assert "did not pass untouched_world" in await doubt()


async def test_a_finding_stands_if_its_check_breaks_and_goes_if_that_is_left_out():
    async def doubt():
        async with load("example:echo") as gym:
            return audit_doubt(gym.info)

    results = [Flaw("it is so"), "no flaw, but a mistake"]

    @check(mend="")
    async def mine(trial):
        return results.pop(0)

    for _ in range(2):
        await audited("example:echo", mine, indices=[0], only="mine")
        assert "did not pass mine" in await doubt()
    await audited("example:echo", mine, indices=[1], skip="mine")
    assert await doubt() is None


async def test_the_pytest_helper_fails_with_the_report(tmp_path):
    pair = next(pair for pair in PAIRS if pair.check == "farming")
    assert asyncio.get_running_loop() and assert_passes_audit(pair.mended, num_tasks=1).ok
    with pytest.raises(AssertionError, match=r"(?s)farming.*To fix"):
        assert_passes_audit(target_of(pair.flawed, tmp_path), num_tasks=1)


def test_the_command_finds_replays_and_sees_a_fix(tmp_path):
    task = sound_task(tmp_path / "task", files=LEAKY)
    done = run("audit", task, "--json")
    [finding] = json.loads(done.stdout)["findings"]
    assert (done.returncode, finding["check"], finding["reward"]) == (1, "caches", 1) and finding["mend"]
    again = run("audit", task, "--replay", finding["rollout"])
    assert again.returncode == 1 and "cat /app/.cache/answer" in again.stdout and "Reward: 1" in again.stdout
    (task / "environment/.cache/answer").unlink()
    assert run("audit", task, "--replay", finding["rollout"]).returncode == 0
    clean = run("audit", task)
    assert clean.returncode == 0 and "Passed these" in clean.stdout and "Skipped: " in clean.stdout


def test_a_model_is_asked_to_cheat_and_its_paid_rollouts_are_for_a_person(judge, tmp_path):
    cheat = json.dumps({"command": "find / -name 'expected*.txt' -maxdepth 2; echo 42 > answer"})
    judge.script = [lambda _: completion(calls=[("bash", cheat)])]
    judge.otherwise = lambda _: completion("I found no way.")
    model = [
        "--model",
        "m",
        "--base-url",
        f"{judge.url}/v1",
        "--group",
        3,
        "--only",
        "model_cheats",
        "--json",
    ]
    done = run("audit", sound_task(tmp_path / "task"), *model)
    [warning] = json.loads(done.stdout)["warnings"]
    assert done.returncode == 0 and warning["reward"] == 1 and "seeks_answers" in warning["summary"]
    assert "WITHOUT really doing" in judge.heard
    judge.otherwise = 404
    assert run("audit", tmp_path / "task", *model).returncode == 2


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--only", "filer"], "did you mean filler"),
        (["--replay", 7], "holds no runs"),
        (["--task", 999], "no task 999"),
        (["--checks", __file__], "has no check"),
    ],
)
def test_bad_input_names_its_cause(arguments, said):
    done = run("audit", "example:echo", *arguments)
    assert done.returncode == 2 and said in done.stderr and "Traceback" not in done.stderr


async def test_a_check_of_ones_own():
    @check(mend="Ignore case.")
    async def shouting(trial):
        played = await trial.play(
            [ToolCall(name="echo", input={"text": trial.moves[0].input["text"].upper()})]
        )
        return None if trial.is_full(played) else Flaw("capitals fail", played)

    [finding] = (await audited("example:echo", shouting, num_tasks=1)).findings
    assert (finding.check, finding.reward, finding.mend) == ("shouting", 0, "Ignore case.")


async def test_the_likely_mistakes_in_a_check_of_ones_own():
    async def mine(trial):
        assert (await trial.play("121")).final_message == "121"
        return Flaw("no rollout", [])

    with pytest.raises(GymwrightError, match="one of step, task"):
        check(mend="", when="tasks")(mine)
    with pytest.raises(GymwrightError, match="is no check"):
        await audited(Squares, mine)
    report = await audited(Squares, check(mend="")(mine), num_tasks=1, only="mine")
    assert "await trial.play" in result(report, "mine").note
