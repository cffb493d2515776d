"""The `gymwright` command. Exit 0: fine; 1: the thing checked fell short; 2: could not run."""

import logging
import sys
from typing import Annotated

import typer

from gymwright.cli.audit import audit
from gymwright.cli.doctor import doctor
from gymwright.cli.eval import eval
from gymwright.cli.export import export
from gymwright.cli.lock import lock
from gymwright.cli.new import new
from gymwright.cli.regrade import regrade
from gymwright.cli.serve import serve
from gymwright.cli.signal import signal
from gymwright.cli.train import train
from gymwright.cli.view import view
from gymwright.core.errors import GymwrightError
from gymwright.core.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (new, serve, eval, audit, signal, regrade, view, export, lock, train, doctor):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"gymwright {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """Build, serve and train on reinforcement-learning environments for language-model agents."""


class _ToStandardError(logging.Handler):
    """Looks standard error up for each line, since a progress bar redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        sys.stderr.write(f"{prefix}{self.format(record)}\n")  # at once, or a trainer's ranks mix their lines


def main() -> None:
    logger = logging.getLogger("gymwright")
    logger.addHandler(_ToStandardError())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        app(prog_name="gymwright")
    except GymwrightError as error:
        sys.stderr.write(f"error: {error}\n")
        sys.exit(2)
    except Exception:
        logger.exception("could not run")
        sys.exit(2)
