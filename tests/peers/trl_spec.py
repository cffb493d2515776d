"""What a trainer does with a spec. Runs on TRL's OpenRewardSpec as a script, and on ours as a module."""

import inspect
import json
import sys


def use(spec_class, url):
    seen = {}
    for label, options in {
        "cap": {"num_tasks": 3},
        "indices": {"indices": [0, 5, 12]},
        "all, bare": {"include_metadata": False},
    }.items():
        spec = spec_class(url, env_name="first", **options)
        members = inspect.getmembers(type(spec.environment_factory()), inspect.isfunction)
        seen[label] = {
            "columns": spec.train_dataset.column_names,
            "rows": spec.train_dataset.to_list(),
            "methods": [name for name, _ in members if not name.startswith("_")],
        }
    right, wrong = spec.environment_factory(), spec.environment_factory()
    seen["prompts"] = [env.reset(**spec.train_dataset[4]) for env in (right, wrong)]
    seen["results"] = [right.echo(text="no"), right.echo("train 4"), wrong.echo(text="no")]
    seen["state"] = [[e.reward, e.rewards, e.metadata, e.finished, e.last_output] for e in (right, wrong)]
    seen["rewards"] = spec.reward_funcs(environments=[right, wrong])
    seen["by spec"] = right.reset(task_spec={"target": "mine", "level": 0})
    seen["leaks"] = "the-answer" in right.crash()
    right._close()
    wrong._close()
    return seen


if __name__ == "__main__":
    from trl.experimental.openreward import OpenRewardSpec

    print(json.dumps(use(OpenRewardSpec, sys.argv[1])))
