"""A run's progress, on the terminal."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Self

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from gymwright.cli.summaries import number

if TYPE_CHECKING:
    from gymwright.runs.records import Row, Run

LINE_SECONDS = 10


class RunProgress:
    """On standard error. Where that is not a terminal, a line now and then."""

    def __init__(self) -> None:
        self.run: Run | None = None
        self._console = Console(file=sys.stderr, highlight=False)
        description, bar, _, remaining = Progress.get_default_columns()
        columns = (description, bar, MofNCompleteColumn(), remaining, TextColumn("{task.fields[note]}"))
        self._bar = Progress(
            *columns, console=self._console, transient=True, disable=not self._console.is_terminal
        )
        self._task = self._bar.add_task("rollouts", total=None, note="")
        self.done = self._invalid = 0
        self._earned, self._said = 0.0, time.monotonic()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def __call__(self, run: "Run", total: int, rows: "Sequence[Row]") -> None:
        if not self.run:
            self._console.print(f"Run {run.id}" + (f", resumed at {len(rows)} of {total}" if rows else ""))
        self.run = run
        self.done += len(rows)
        self._invalid += sum(row.reward is None for row in rows)
        self._earned += sum(row.reward or 0 for row in rows)
        graded = self.done - self._invalid
        note = f"reward {number(self._earned / graded if graded else None)}  invalid {self._invalid}"
        self._bar.update(self._task, total=total, completed=self.done, note=note)
        if self._bar.disable and time.monotonic() - self._said > LINE_SECONDS:
            self._said = time.monotonic()
            self._console.print(f"{self.done}/{total}  {note}")


@contextmanager
def counting(what: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on standard error, where that is a terminal. It is told how many are done, and of how many."""
    console = Console(file=sys.stderr)
    bar = Progress(console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task(what, total=None)
    with bar if console.is_terminal else nullcontext():
        yield lambda done, total: bar.update(task, completed=done, total=total)
