"""The `gymwright` command. Exit 0: fine; 1: the thing checked fell short; 2: could not run."""

import importlib
import sys
from typing import Annotated, Any

import typer

from gymwright.version import __version__

COMMANDS = {
    "new": "Write a new environment or task, and check that its reference passes and doing nothing fails.",
    "serve": "Serve environments over the Open Reward Standard, MCP or OpenEnv.",
    "eval": "Play a model through an environment, and store every rollout.",
    "shell": "Work on a task by hand, in its sandbox or with its tools, and have that graded.",
    "audit": "Attack a grader before a model does. Exits with 1 on a finding.",
    "runs": "List the stored runs, or delete some.",
    "show": "Print one rollout: its turns, its changes to files, and why it got its reward.",
    "signal": "Show which of a run's tasks always pass, always fail, or can teach.",
    "regrade": "Grade a run again, with no model, and show what changed. The old verdicts are kept.",
    "view": "Read runs, groups, rollouts and audits in a browser.",
    "export": "Write a run's rollouts in a form that other tools read.",
    "lock": "Record what a target is made of. From then on, a run stops if it has drifted.",
    "train": "Train a model with TRL's GRPOTrainer, and report its held-out reward before and after.",
    "verl": "Check the tasks, and write the data sets and config with which verl trains on them.",
    "doctor": "Say which sandboxes work here, which limits they really enforce, and how to fix the rest.",
}
"""Each is the function of its name, in the module of its name. Only the one that is run is imported."""


def main() -> None:
    """Run the command that the arguments name."""
    if len(sys.argv) > 1 and sys.argv[1] in COMMANDS:
        try:
            _run(sys.argv[1])
        except KeyboardInterrupt:  # Typer catches those that come once the command is imported
            sys.exit(130)
        return
    app = _app(rich_markup_mode=None)  # Rich takes longer to import than all else that --help does
    for name, summary in COMMANDS.items():
        app.command(name, short_help=summary)(lambda: None)
    app(prog_name="gymwright")


def app_for(name: str) -> typer.Typer:
    """Return a Typer app with that command alone, so that the others need not be imported."""
    from gymwright.cli.flags import expand_flag_groups

    command = getattr(importlib.import_module(f"{__name__}.{name}"), name)
    app = _app()
    app.command(name, help=COMMANDS[name])(expand_flag_groups(command))
    return app


def _run(name: str) -> None:
    from gymwright.cli.process import allow_many_files, collect_garbage_less_often, log_as_text
    from gymwright.cli.project import defaults_for
    from gymwright.core.errors import GymwrightError

    logger = log_as_text()
    allow_many_files()
    collect_garbage_less_often()
    try:
        app_for(name)(prog_name="gymwright", default_map={name: defaults_for(name, COMMANDS, _flags_of)})
    except GymwrightError as error:
        logger.error("%s", error)
        sys.exit(2)
    except Exception:
        logger.exception("could not run")
        sys.exit(2)


def _flags_of(name: str) -> dict[str, Any]:
    group: Any = typer.main.get_command(app_for(name))
    return {each.opts[0].lstrip("-").replace("_", "-"): each for each in group.commands[name].params}


def _app(**options: None) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, **options)  # type: ignore[arg-type]
    app.callback()(_options)
    return app


def _show_version(asked: bool) -> None:
    if asked:
        print(f"gymwright {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """Build, serve and train on reinforcement-learning environments for language-model agents."""
