"""`gymwright runs`."""

import json
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, confirm

from gymwright.cli import flags
from gymwright.cli.output import columns, number
from gymwright.core.errors import GymwrightError

if TYPE_CHECKING:
    from gymwright.runs.records import StoredRun
    from gymwright.runs.store import Store


def runs(
    words: Annotated[
        list[str] | None,
        Argument(metavar="[RUN | delete RUN...]", help="A run whose rollouts to list, or runs to delete."),
    ] = None,
    yes: Annotated[bool, Option("--yes", help="Delete without asking.")] = False,
    store: flags.StoreFolder = None,
    as_json: flags.AsJSON = False,
) -> None:
    """List the store's runs or one run's rollouts, or delete runs and free their space."""
    from gymwright.runs.store import Store

    with Store(store, create=False) as kept:
        match words or []:
            case []:
                listed = [_described(kept, run) for run in kept.runs()]
                print(json.dumps(listed) if as_json else _table(listed))
            case ["delete", *names] if names:
                chosen = list({run.id: run for run in map(kept.run, names)}.values())
                if yes or _is_confirmed(kept, chosen):
                    freed, count = kept.delete(chosen), f"{len(chosen)} run{'s' * (len(chosen) > 1)}"
                    report = {"deleted": [run.id for run in chosen], "freed_bytes": freed}
                    print(
                        json.dumps(report)
                        if as_json
                        else f"Deleted {count}, which freed {freed / 1e6:,.1f} MB."
                    )
            case [name] if name != "delete":
                _list_rollouts(kept, kept.run(name), as_json=as_json)
            case _:
                raise GymwrightError("write `runs`, `runs RUN`, or `runs delete RUN...`")


def _described(store: "Store", run: "StoredRun") -> dict[str, Any]:
    figures = "SELECT count(*), count(*) - count(reward), avg(reward) FROM rollouts"
    [(rollouts, invalid, mean)] = store.query(f"{figures} WHERE run = ? AND NOT superseded", run.id)
    return {
        "run": run.id,
        "kind": run.kind,
        "environments": list(run.environments),
        "model": run.settings.get("model"),
        "rollouts": rollouts,
        "invalid": invalid,
        "mean_reward": mean if run.kind != "audit" else None,  # an audit keeps only the attacks that worked
        "state": "finished" if run.finished else "running" if store.is_running(run.id) else "stopped",
    }


def _table(listed: list[dict[str, Any]]) -> str:
    heading = ("Run", "Kind", "Environments", "Model", "Rollouts", "Invalid", "Mean reward", "State")
    shown = (
        each | {"environments": ", ".join(each["environments"]), "mean_reward": number(each["mean_reward"])}
        for each in listed
    )
    return columns([heading, *(["" if cell is None else cell for cell in each.values()] for each in shown)])


def _list_rollouts(store: "Store", run: "StoredRun", *, as_json: bool) -> None:
    rows = store.rows(run)
    if as_json:
        print(json.dumps([row._asdict() | {"place": asdict(row.place)} for row in rows]))
        return
    lines = [
        (row.id, row.place.split, row.place.task, row.place.sample, number(row.reward), row.cause or row.stop)
        for row in rows
    ]
    print(columns([("Rollout", "Split", "Task", "Sample", "Reward", "Ended by"), *lines]))


def _is_confirmed(store: "Store", chosen: "list[StoredRun]") -> bool:
    if not sys.stdin.isatty():
        raise GymwrightError("there is no terminal on which to ask, so nothing was deleted; add --yes")
    print(_table([_described(store, run) for run in chosen]), file=sys.stderr)
    if any(run.kind == "audit" for run in chosen):
        print(
            "Training will no longer leave out the tasks that only these audits found flawed.",
            file=sys.stderr,
        )
    return confirm("Delete these for good?", err=True)
