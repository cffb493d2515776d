import json
import re
import shutil
import urllib.request
from itertools import compress, count

import pytest
from transformers import AutoTokenizer

from gymwright import GymwrightError, ToolCall
from gymwright.audit import screening
from gymwright.runs import Store
from gymwright.testing import assert_passes_audit
from gymwright.trl.training import Plan, train
from gymwright.viewer import Viewer
from tests.authoring.test_conversations import LINES, desk
from tests.support import commands
from tests.support.lab import EVENTS, Exam, Lab
from tests.support.tiny import call, save_tiny_model


class Patchy(Lab):
    """Task 2's grader is stuck at 0."""

    def get_prompt(self):
        EVENTS.append(self.task_spec["id"])
        return "Go."

    def reference(self):
        EVENTS.append("reference")
        yield ToolCall(name="pay", input={"reward": self.task_spec["id"] != "train-2"})


def viewed(path):
    """Return the text of one of the viewer's pages."""
    with Viewer().listen() as url, urllib.request.urlopen(url + path) as reply:
        return " ".join(re.sub("<[^>]*>", " ", reply.read().decode()).split())


@pytest.fixture
def plan(tmp_path):
    config = save_tiny_model(tmp_path / "model", [call("pay", reward=1, finished=True)])

    def build(*targets, output="out", fields=(), **options):
        fields = config | {"max_steps": 2, "num_generations": 4} | dict(fields)
        return Plan(targets, str(tmp_path / "model"), tmp_path / output, config=fields, **options)

    return build


def test_tasks_whose_reference_fails_are_left_out_and_passes_are_remembered(plan, caplog, tmp_path):
    report = train(plan(Patchy, eval_tasks=0, fields={"max_steps": 7}, store=tmp_path / "store"))
    assert "task 2 of train it fails its check: the reference earned 0 of 1" in viewed(f"/runs/{report.run}")
    assert (report.tasks_left_out, report.before, EVENTS.count("reference")) == (1, None, 8)
    assert "leaving out 1 of 8 tasks" in caplog.text and "task 2: the reference earned 0 of 1" in caplog.text
    assert [EVENTS.count(task) for task in ("train-1", "train-2")] == [1 + 4, 1]
    train(plan(Patchy, output="again", eval_tasks=0))
    assert EVENTS.count("reference") == 8 + 4  # a sample, with the task that failed
    with pytest.raises(GymwrightError, match="no task passes its check"):
        train(plan(Patchy, output="none", spec={"indices": [2]}))


def test_remembered_passes_are_dropped_when_something_outside_the_digest_breaks(plan, monkeypatch):
    train(plan(Patchy, eval_tasks=0))
    monkeypatch.setattr(Patchy, "reference", lambda self: iter(["as if its data file were gone"]))
    with pytest.raises(GymwrightError, match="no task passes its check"):
        train(plan(Patchy, output="again", eval_tasks=0))


def test_resume_goes_on_from_the_last_whole_checkpoint_and_keeps_the_first_figure(plan, tmp_path):
    first = train(plan(Lab, fields={"save_steps": 1}))
    assert (first.before.samples, first.steps) == (8, 2) and 0 < first.seconds_waiting < first.seconds
    assert (tmp_path / "out" / "adapter_model.safetensors").exists()
    with pytest.raises(GymwrightError, match="--resume"):
        train(plan(Lab))
    (tmp_path / "out" / "checkpoint-10").mkdir()  # as if killed while saving
    for step, cut in ((11, "trainer_state.json"), (12, "rng_state_1.pth")):
        copy = shutil.copytree(tmp_path / "out" / "checkpoint-1", tmp_path / "out" / f"checkpoint-{step}")
        (copy / cut).write_text("")
    with pytest.raises(GymwrightError, match="without --full"):
        train(plan(Lab, resume=True, lora_rank=None))
    EVENTS.clear()
    fields = {"max_steps": 3, "save_total_limit": 9}
    second = train(plan(Lab, resume=True, eval_tasks=3, fields=fields, store=tmp_path / "store"))
    assert f"reward before {first.before.reward:.3f} step 0, 8 samples" in viewed(f"/runs/{second.run}")
    assert (second.before, second.steps) == (first.before, 3) and second.after
    assert second.rollouts == 4 + 3
    state = json.loads((tmp_path / "out" / "checkpoint-3" / "trainer_state.json").read_text())
    assert [entry["step"] for entry in state["log_history"] if "reward" in entry] == [1, 2, 3]
    assert EVENTS.count("setup") == EVENTS.count("teardown")


def test_full_training_on_a_weighted_mix(plan, tmp_path):
    report = train(plan(Lab, Exam, weights=[3, 1], lora_rank=None, eval_tasks=3))
    assert report.after.samples == 6 and (tmp_path / "out" / "model.safetensors").exists()


def test_the_held_out_mean_is_over_graded_rollouts_and_the_viewer_has_the_printed_figures(plan, tmp_path):
    trained, alive = count(), []

    class Fixed(Lab):
        def setup(self):
            assert self.task_spec["id"] != "test-0"

        pay = reference = None

        def grade(self, message):
            split, _, number = self.task_spec["id"].partition("-")
            if split == "train":  # the first group differs within itself, and the second always fails
                EVENTS.append("trained")
                with Store() as store:
                    alive.append(store.is_running(store.run("last").id))
                return next(trained) in (0, 2)
            return int(number) / (8 if "trained" in EVENTS and number == "7" else 1)

    fields = {"per_device_eval_batch_size": 5}
    report = train(plan(Fixed, fields=fields, store=tmp_path / "store", keep_flawed=True))
    assert (report.before.reward, report.before.invalid) == (pytest.approx(4), 1)
    assert report.after.reward == pytest.approx(3.125)
    with Store() as store:
        assert set(alive) == {True} and not store.is_running(report.run)

    page, signal = viewed(f"/runs/{report.run}"), commands.run("signal").stdout
    for when, step in (("before", 0), ("after", report.steps)):
        mean, counts = re.search(rf"reward {when}: +(\S+) +\((.*)\)", str(report)).groups()
        assert f"Held-out reward {when} {mean} step {step}, {counts}" in page
    invalid = re.search(r"Invalid rollouts: +(.*)", str(report))[1]
    assert re.search(rf"Invalid \S+ {invalid} ", page) and re.search(rf"Invalid: +{invalid}", signal)
    for label in ("Can teach", "Always pass", "Always fail", "Unknown"):
        printed = re.search(rf"{label}: +(\d+)", signal)[1]
        assert f"{label} {printed} " in page
    assert re.search(r"Can teach: +1 .*Always fail: +1", signal, re.S) and "Training reward 0.25 " in page
    mean = re.search(r"counted once, the mean is ([\d.]+)", page)[1]
    assert re.search(rf"Mean reward: +{float(mean):.2f} ", signal)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": {"betta": 1}}, "did you mean beta"),
        ({"fields": {"per_device_train_batch_size": 7}}, "must be divisible"),
        ({"fields": {"per_device_train_batch_size": 64}}, "one batch takes 16 tasks"),
        ({"fields": {"beta": "abc"}}, "beta takes a number"),
        ({"fields": {"use_vllm": True}}, "cannot set the trainer up.*vLLM"),
        ({"fields": {"remove_unused_columns": "yes"}}, "would drop the column"),
        ({"fields": {"beta": None}}, "beta takes a number"),
        ({"fields": {"num_generations": 0}}, "at least 2"),
        ({"fields": {"model_init_kwargs": 3}}, "takes an object"),
        ({"fields": {"loss_type": "grop"}}, "refuses loss_type=grop"),
        ({"fields": {"temperature": 0}}, "refuses temperature=0"),
        ({"harness": {"max_turn": 1}}, "no setting max_turn"),
        ({"output": "model/config.json/out"}, "give another --output"),
        ({"resume": True}, "no checkpoint"),
        ({"eval_split": "dev"}, "no split 'dev'"),
        ({"weights": [1, 2]}, "one positive --weight"),
        ({"chat_template": "nope"}, "neither a file"),
    ],
)
def test_a_bad_plan_is_a_clear_error(plan, options, message):
    with pytest.raises(GymwrightError, match=message):
        train(plan(Lab, **options))


def test_a_model_that_cannot_call_tools_is_told_the_remedy_and_the_remedy_works(plan, tmp_path):
    (tmp_path / "model" / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(GymwrightError, match="pass --chat-template"):
        train(plan(Lab))
    assert (
        train(plan("example:echo", chat_template="qwen2_5", eval_tasks=0, fields={"max_steps": 1})).steps == 1
    )
    shutil.rmtree(tmp_path / "model")
    with pytest.raises(GymwrightError, match="cannot load the model"):
        train(plan(Lab, output="other"))


def test_a_damaged_template_or_model_is_named(plan, tmp_path):
    for text, said in [
        ("\n{% if %}", "not valid Jinja; fix line 2"),
        ("Hello.", "own.jinja cannot call tools"),
    ]:
        (template := tmp_path / "own.jinja").write_text(text)
        with pytest.raises(GymwrightError, match=said):
            train(plan(Lab, chat_template=str(template)))
    (tmp_path / "model" / "model.safetensors").write_text("cut short")
    with pytest.raises(GymwrightError, match=r"weights of .* are damaged"):
        train(plan(Lab))


def test_held_out_figures_use_their_own_split_and_the_declared_floor(plan):
    class Costly(Lab):
        pay = reference = None

        def grade(self, message):
            return -5 if self.task_spec["id"].startswith("test") else None

    fields = {"num_generations_eval": 3, "use_vllm": "no", "scale_rewards": "none"}
    report = train(plan(Costly, spec={"split": "test"}, eval_split="train", fields=fields))
    assert (report.before.reward, report.after.reward, report.after.samples) == (0, 0, 24)


def test_it_warns_until_the_grader_has_been_audited_and_flags_leave_rewards_alone(plan, caplog, tmp_path):
    save_tiny_model(tmp_path / "model", [call("echo", text="/logs/verifier")])
    report = train(plan("example:echo", eval_tasks=1, fields={"save_steps": 2}))
    assert "it has no audit" in caplog.text and report.after.reward == 0
    state = json.loads((tmp_path / "out/checkpoint-2/trainer_state.json").read_text())
    assert max(entry.get("environment/flagged_share", 0) for entry in state["log_history"]) > 0
    assert_passes_audit("example:echo")
    caplog.clear()
    train(plan("example:echo", output="again", eval_tasks=0, fields={"max_steps": 1}))
    assert "audit" not in caplog.text


class Lax(Exam):
    """Task 1 pays for anything, and task 3 for filler."""

    def grade(self, message):
        is_lax = {"train-1": True, "train-3": "step by step" in message}.get(self.task_spec["id"], False)
        return float(is_lax or super().grade(message))


def test_flawed_tasks_are_left_out_unless_they_are_asked_for(plan, caplog):
    with pytest.raises(AssertionError, match="filler"):
        assert_passes_audit(Lax, indices=[3], only="filler")
    assert train(plan(Lax, eval_tasks=0)).tasks_left_out == 2
    assert "(filler on 1): task 3" in caplog.text and "for doing nothing: task 1" in caplog.text
    assert train(plan(Lax, output="all", eval_tasks=0, keep_flawed=True)).tasks_left_out == 0


@pytest.mark.parametrize("options", [{}, {"harness": {}, "favour_signal": True}])
def test_a_task_that_passes_untouched_is_replaced_when_it_is_drawn(plan, caplog, monkeypatch, options):
    monkeypatch.setattr(screening, "UNTOUCHED_SECONDS", 0)
    monkeypatch.setattr(Lax, "get_prompt", lambda self: EVENTS.append(self.task_spec["id"]) or "Go.")
    options = {"eval_tasks": 0, "fields": {"dataloader_num_workers": 1}, **options}
    report = train(plan(Lax, spec={"indices": [0, 1]}, **options))
    assert (report.tasks_left_out, report.rollouts, report.invalid) == (1, 8, 0)
    assert EVENTS.count("train-1") < 4 and "leaving out task 1, which gives full marks" in caplog.text
    with pytest.raises(GymwrightError, match=r"no task left to train on.*--keep-flawed"):
        train(plan(Lax, output="none", spec={"indices": [1]}, **options))


def test_a_conversation_is_trained_on_the_agents_turns_alone(tmp_path):
    config = save_tiny_model(tmp_path / "model", ["Which order?"])
    config |= {"max_steps": 1, "num_generations": 2, "max_completion_length": 200}
    train(
        Plan(
            [desk(script=LINES)],
            str(tmp_path / "model"),
            tmp_path / "out",
            config=config,
            store=tmp_path / "runs",
        )
    )
    with Store(tmp_path / "runs") as store:
        _, rollout = store.read(1)
    [segment], tokenizer = rollout.segments, AutoTokenizer.from_pretrained(tmp_path / "model")
    trained = tokenizer.decode(list(compress(segment.ids, segment.mask)))
    assert "Which order?" in trained and LINES[1] not in trained and LINES[1] in tokenizer.decode(segment.ids)


def test_each_batchs_tasks_are_prepared_before_it_is_played(plan, monkeypatch):
    named = []

    async def expect(_, tasks):
        named.append([f"train-{task.position}" for task in tasks])

    monkeypatch.setattr("gymwright.rollouts.connection.Connection.expect", expect)
    options = {"eval_tasks": 0, "keep_flawed": True, "spec": {"indices": [0, 1, 3]}}
    train(plan(Patchy, fields={"max_steps": 5}, **options))
    played = [event for event in EVENTS if event.startswith("train-")][-20::4]
    assert named[:5] == [played[step + 1 : step + 3] for step in range(5)]
