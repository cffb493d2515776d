import pytest
from trl import GRPOConfig, GRPOTrainer

from gymwright import load
from gymwright.trl.training import Plan, train
from tests.support.tasks import SOLVE, write_task
from tests.support.tiny import call, save_tiny_model, tiny_model

pytestmark = pytest.mark.usefixtures("sandboxed")

MOVES = [call("bash", command=SOLVE), call("bash", command="echo 7 > answer"), call("submit")]


@pytest.mark.parametrize("served", [False, True])
def test_a_step_through_the_spec(tmp_path, serve, make_spec, served):
    write_task(tmp_path / "tasks/a"), write_task(tmp_path / "tasks/b")
    spec = make_spec(serve(load(tmp_path / "tasks")) if served else str(tmp_path / "tasks"))
    model, tokenizer, config = tiny_model(MOVES)
    config |= {"use_cpu": True, "bf16": False, "max_steps": 1, "report_to": "none", "save_strategy": "no"}
    seen = []

    def reward(environments, completions, **kwargs):
        rewards = spec.reward_funcs(environments=environments, completions=completions, **kwargs)
        seen.extend(zip(completions, rewards, strict=True))
        return rewards

    weights = model.lm_head.weight.clone()
    GRPOTrainer(
        model=model,
        processing_class=tokenizer,
        args=GRPOConfig(tmp_path, num_generations=8, per_device_train_batch_size=16, **config),
        train_dataset=spec.train_dataset,
        environment_factory=spec.environment_factory,
        reward_funcs=reward,
    ).train()
    for completion, earned in seen:
        commands = [
            made["function"]["arguments"].get("command") for made in completion[0].get("tool_calls", [])
        ]
        before_submit = commands[: [*commands, None].index(None)]
        assert earned == (before_submit[-1:] == [SOLVE])
    assert {earned for _, earned in seen} == {0, 1} and not weights.equal(model.lm_head.weight)


def test_train_leaves_out_a_task_whose_grader_is_stuck_at_0(tmp_path):
    write_task(tmp_path / "tasks/sound"), write_task(tmp_path / "tasks/unproven", solve=None)
    write_task(tmp_path / "tasks/stuck", test="echo 0 > /logs/verifier/reward.txt")
    config = save_tiny_model(tmp_path / "model", MOVES) | {"max_steps": 1, "num_generations": 4}
    plan = Plan([str(tmp_path / "tasks")], str(tmp_path / "model"), tmp_path / "out", config=config)
    report = train(plan)
    assert (report.tasks_left_out, report.steps) == (1, 1)
