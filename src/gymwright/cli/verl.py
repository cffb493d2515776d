"""`gymwright verl`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from gymwright.cli import flags
from gymwright.cli.process import keep_output_for_the_report
from gymwright.cli.values import read_config, read_secrets


def verl(
    targets: flags.Targets,
    *,
    output: Annotated[Path, Option(help="Folder for verl's data sets and agent loop config.")] = Path(
        "verl-data"
    ),
    training: flags.Training,
    reward: flags.RewardRule = None,
    seed: Annotated[int, Option(help="For episodes and the mix.")] = 0,
    timeout: flags.Timeout = 3600,
    store: flags.StoreFolder = None,
    harness: flags.HarnessOptions = None,
    agent: flags.AgentCommand = None,
    agent_files: flags.AgentFiles = None,
    secret: flags.SecretValues = None,
    served: flags.Served,
    loading: flags.Loading,
) -> None:
    """Write verl's files, and print the overrides that point it at them."""
    from gymwright.runs.store import store_folder
    from gymwright.trainers import TrainingSetup
    from gymwright.verl.dataset import write_dataset

    setup = TrainingSetup(
        targets=targets,
        weights=training.weight,
        load_options=loading.options() | served.options(),
        split=training.split,
        num_tasks=training.num_tasks,
        selection=training.selection,
        eval_split=training.eval_split,
        eval_tasks=training.eval_tasks,
        harness=read_config(harness or (), "--harness"),
        agent=agent,
        agent_files=agent_files,
        favour_signal=training.favour_signal,
        keep_flawed=training.keep_flawed,
        store=store_folder(store),
        secrets=read_secrets(secret or ()),
        reward=reward.value if reward else None,  # type: ignore[arg-type]
        timeout=timeout,
        seed=seed,
    )
    printed = keep_output_for_the_report()
    print(shlex.join(write_dataset(setup, output)), file=printed)
