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
    from gymwright.runs.deletion import delete_runs
    from gymwright.runs.store import Store

    with Store(store, create=False) as kept:
        match words or []:
            case []:
                listed = [_described(kept, run) for run in kept.runs()]
                print(json.dumps(listed) if as_json else _table(listed))
            case ["delete", *names] if names:
                chosen = list({run.id: run for run in map(kept.run, names)}.values())
                if yes or _is_confirmed(kept, chosen):
                    freed, count = delete_runs(kept, chosen), f"{len(chosen)} run{'s' * (len(chosen) > 1)}"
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
    from gymwright.viewer.overview import held_out_of, totals_of

    totals, held_out = totals_of(store, run), held_out_of(store, run)
    return {
        "run": run.id,
        "kind": run.kind,
        "environments": list(run.environments),
        "model": run.settings.get("model"),
        "rollouts": totals.rollouts,
        "invalid": totals.rollouts - totals.graded,
        # An audit keeps only the attacks that worked, and held-out rollouts are not to be pooled with others.
        "mean_reward": None if run.kind == "audit" or held_out else totals.mean,
        "held_out": held_out and [each and each.reward for each in held_out],
        "state": store.state_of(run),
    }


def _table(listed: list[dict[str, Any]]) -> str:
    def cells(run: dict[str, Any]) -> list[object]:
        reward = number(run["mean_reward"])
        if run["held_out"]:
            reward = f"{' to '.join(map(number, run['held_out']))} held out"
        shown = run | {"environments": ", ".join(run["environments"]), "mean_reward": reward}
        return ["" if cell is None else cell for key, cell in shown.items() if key != "held_out"]

    heading = ("Run", "Kind", "Environments", "Model", "Rollouts", "Invalid", "Mean reward", "State")
    return columns([heading, *map(cells, listed)])


def _list_rollouts(store: "Store", run: "StoredRun", *, as_json: bool) -> None:
    rows = store.rows(run)
    if as_json:
        print(json.dumps([row._asdict() | {"place": asdict(row.place)} for row in rows]))
        return
    fields = ["environment"] * (len(run.environments) > 1) + ["split", "task", "sample"]
    fields += ["step"] * any(row.place.step is not None for row in rows)
    lines = [
        (row.id, *(getattr(row.place, name) for name in fields), number(row.reward), row.cause or row.stop)
        for row in rows
    ]
    print(columns([("Rollout", *map(str.capitalize, fields), "Reward", "Ended by"), *lines]))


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
