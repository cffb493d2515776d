"""`gymwright train`."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from gymwright.cli import flags
from gymwright.cli.process import keep_output_for_the_report
from gymwright.cli.values import read_config, read_secrets


def train(
    targets: flags.Targets,
    *,
    model: Annotated[str, Option(help="A Hugging Face model's name, or a folder.")],
    output: Annotated[Path, Option(help="Folder for checkpoints and the trained model.")] = Path(
        "checkpoints"
    ),
    steps: Annotated[int | None, Option(min=1, help="Optimizer steps.", show_default="3 epochs")] = None,
    group: Annotated[int | None, Option(min=2, help="Rollouts of each task.", show_default="8")] = None,
    lora_rank: Annotated[int, Option(min=1, help="Rank of the LoRA adapters.")] = 16,
    full: Annotated[bool, Option("--full/--lora", help="Train every weight, or adapters.")] = False,
    config: Annotated[
        list[str] | None,
        Option(help="Any GRPOConfig field as name=value, or a YAML or JSON file. Repeatable."),
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the last checkpoint in --output.")] = False,
    chat_template: Annotated[
        str | None, Option(help="For a model that cannot call tools: a Jinja file, or one of TRL's by name.")
    ] = None,
    training: flags.Training,
    reward: flags.RewardRule = None,
    seed: Annotated[
        int | None, Option(help="For sampling, shuffling and episodes.", show_default="42")
    ] = None,
    timeout: flags.Timeout = 3600,
    store: flags.StoreFolder = None,
    use_harness: Annotated[
        bool, Option("--use-harness", help="Play with the harness of `eval`, in place of TRL's tool loop.")
    ] = False,
    harness: flags.HarnessOptions = None,
    agent: flags.AgentCommand = None,
    agent_files: flags.AgentFiles = None,
    secret: flags.SecretValues = None,
    as_json: flags.AsJSON = False,
    served: flags.Served,
    loading: flags.Loading,
) -> None:
    """Train a model and print the report. Exits with 1 if most rollouts were invalid."""
    from gymwright.distributed import ranks
    from gymwright.runs.store import DEFAULT_FOLDER
    from gymwright.trl import as_one_run
    from gymwright.trl.training import Plan
    from gymwright.trl.training import train as run

    with as_one_run():  # from here, so that a bad flag is one error too
        playing = read_config(harness or (), "--harness")
        fields = {"max_steps": steps, "num_generations": group, "seed": seed}
        plan = Plan(
            targets=targets,
            model=model,
            output=output,
            load_options=loading.options(),
            weights=training.weight,
            spec={
                "split": training.split,
                "num_tasks": training.num_tasks,
                "reward": reward and reward.value,
                "selection": training.selection,
                "timeout": timeout,
                **served.options(),
                "secrets": read_secrets(secret or ()),
            },
            config=read_config(config or ())
            | {name: value for name, value in fields.items() if value is not None},
            eval_split=training.eval_split,
            eval_tasks=training.eval_tasks,
            lora_rank=None if full else lora_rank,
            chat_template=chat_template,
            resume=resume,
            store=store or Path(DEFAULT_FOLDER),
            favour_signal=training.favour_signal,
            keep_flawed=training.keep_flawed,
            harness=playing | {"agent": agent, "agent_files": agent_files}
            if use_harness or playing or agent or agent_files
            else None,
        )
        printed = keep_output_for_the_report()
        report = run(plan)
    is_main = ranks.is_main()
    ranks.leave()
    if not is_main:
        return
    print(json.dumps(dataclasses.asdict(report)) if as_json else report, file=printed)
    if report.invalid > report.rollouts / 2:  # a run too short for the running check to stop it
        print("error: most rollouts were invalid; the warnings above say why", file=sys.stderr)
        raise Exit(1)
