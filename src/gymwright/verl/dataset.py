"""The files that verl reads: a row for each task, and the config of the agent loop."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import yaml

from gymwright.core.errors import GymwrightError, needs_extra
from gymwright.targets import absolute, absolute_options, without_credentials
from gymwright.trainers import Task, TaskPool, TrainingSetup

AGENT_NAME = "gymwright"
LOOP_FILE = "agent_loop.yaml"

_SANDBOX_VARIABLE = "GYMWRIGHT_SANDBOX"
_KEY_VARIABLES = {"api_key": "GYMWRIGHT_SERVER_KEY", "author_key": "GYMWRIGHT_SERVER_AUTHOR_KEY"}


def write_dataset(setup: TrainingSetup, folder: Path) -> list[str]:
    """Check the tasks, write verl's files into a folder, and return the overrides that point verl at them.

    No secret or key is written. verl's processes read each from the variable of its name.
    """
    with needs_extra("parquet"):
        import pyarrow
        import pyarrow.parquet

    config = _as_config(setup)
    pool, folder = TaskPool(setup), folder.absolute()
    try:
        names = [gym.info.name for gym in pool.environments.gyms]
    finally:
        pool.close()
    folder.mkdir(parents=True, exist_ok=True)
    # verl insists on a validation set.
    held_out = pool.held_out or [pool.tasks[0]._replace(is_held_out=True)]
    for name, tasks in {"train": pool.tasks, "test": held_out}.items():
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist(_rows(tasks, names)), folder / f"{name}.parquet"
        )
    loop = {"name": AGENT_NAME, "_target_": "gymwright.verl.loop.AgentLoop", "setup": config}
    (folder / LOOP_FILE).write_text(yaml.safe_dump([loop], sort_keys=False).replace("${", "\\${"))
    agent = "actor_rollout_ref.rollout.agent"
    return [
        f"data.train_files={folder}/train.parquet",
        f"data.val_files={folder}/test.parquet",
        f"{agent}.agent_loop_config_path={folder / LOOP_FILE}",
        f"+{agent}.agent_loop_manager_class=gymwright.verl.loop.Manager",
        "algorithm.adv_estimator=grpo",
    ]


def setup_of(config: Mapping[str, Any]) -> TrainingSetup:
    """Return the setup in an agent loop's config, and make any back end that it names this process's.

    Raises `GymwrightError` if a secret's variable is unset.
    """
    config = dict(config)
    if sandbox := config.pop("sandbox", None):
        os.environ[_SANDBOX_VARIABLE] = sandbox
    if missing := [name for name in config["secrets"] if name not in os.environ]:
        raise GymwrightError(f"the secret {missing[0]} must be a variable in each of verl's processes")
    keys = {name: os.environ.get(variable) for name, variable in _KEY_VARIABLES.items()}
    secrets = {name: os.environ[name] for name in config["secrets"]}
    return TrainingSetup(**{**config, "secrets": secrets, "load_options": config["load_options"] | keys})


def task_of(extra_info: Mapping[str, Any]) -> Task:
    """Return the task that a row's `extra_info` names."""
    return Task(*(extra_info[name] for name in Task._fields))


def _rows(tasks: Sequence[Task], names: Sequence[str]) -> list[dict[str, Any]]:
    return [
        {
            "data_source": names[task.target],
            "agent_name": AGENT_NAME,
            # The real prompt is known only once the episode has started.
            "prompt": [{"role": "user", "content": f"{names[task.target]} {task.split} {task.position}"}],
            "reward_model": {"style": "rule", "ground_truth": ""},
            "extra_info": {"index": number, **task._asdict()},
        }
        for number, task in enumerate(tasks)
    ]


def _as_config(setup: TrainingSetup) -> dict[str, Any]:
    """Return a setup as plain data that holds in any working folder."""
    if not all(isinstance(target, str | os.PathLike) for target in setup.targets):
        raise GymwrightError("verl's workers load the targets anew, so give each as a path, a name or a URL")
    targets = [absolute(os.fspath(each)) for each in setup.targets]  # type: ignore[arg-type]
    for target in targets:
        if (shown := without_credentials(target)) != target:
            raise GymwrightError(
                f"the key or password in {shown} would be written to {LOOP_FILE}; take it out of the target, "
                "and give a server's key as --api-key, or any other in a variable of verl's processes"
            )
    paths = {name: getattr(setup, name) for name in ("selection", "agent_files", "store")}
    options = {
        name: value
        for name, value in absolute_options(setup.load_options).items()
        if value is not None and name not in _KEY_VARIABLES
    }
    config = asdict(replace(setup, targets=targets))
    config |= {name: path and str(Path(path).absolute()) for name, path in paths.items()}
    config["sandbox"] = os.environ.get(_SANDBOX_VARIABLE)
    return config | {"load_options": options, "secrets": list(setup.secrets)}
