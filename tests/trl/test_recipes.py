"""The recipes need GPUs to run, but their fields and flags can be read without."""

import re
import shlex
from pathlib import Path

import pytest
from accelerate.commands.config.config_args import load_config_from_file
from accelerate.commands.launch import launch_command_parser
from typer.main import get_command

from gymwright.cli import app_for
from gymwright.cli.values import read_config
from gymwright.harness import HarnessSettings
from gymwright.trl.training import Plan
from gymwright.trl.training.config import grpo_config

ROOT = Path(__file__).parents[2]
LAUNCHES = re.findall(
    r"accelerate launch (.*?)```", (ROOT / "recipes/qwen3-4b/README.md").read_text(), re.DOTALL
)


@pytest.mark.parametrize(("number", "mode", "ranks"), [(0, "colocate", 8), (1, "server", 4)])
def test_the_qwen_recipes_commands_and_fields_are_accepted(number, mode, ranks, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    launch = launch_command_parser().parse_args(shlex.split(LAUNCHES[number].replace("\\\n", "")))
    machine = load_config_from_file(launch.config_file)
    assert (launch.num_processes or machine.num_processes) == ranks and launch.module
    name, *arguments = launch.training_script_args
    flags = get_command(app_for("train")).commands[name].make_context(name, arguments).params
    HarnessSettings.of(read_config(flags["harness"]))
    fields = read_config(flags["config"]) | {"use_cpu": True, "bf16": False}
    config = grpo_config(Plan(flags["targets"], flags["model"], tmp_path, config=fields))
    assert (config.use_vllm, config.vllm_mode, config.generation_batch_size * ranks) == (True, mode, 128)
