"""What commands print: a run's figures as text, and progress bars."""

import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Self

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from gymwright.core.logs import for_terminal

if TYPE_CHECKING:
    from gymwright.core.outcome import Outcome
    from gymwright.runs.groups import Summary


def number(value: float | None) -> str:
    """Format a figure that may be missing."""
    return "none" if value is None else f"{value:.3f}"


def table(lines: dict[str, object]) -> str:
    """Format labels and values as aligned lines, leaving out empty values."""
    return "\n".join(f"{label + ':':<20}{value}" for label, value in lines.items() if value != "")


def columns(rows: Sequence[Sequence[object]]) -> str:
    """Format rows, of which the first is the heading, as aligned columns."""
    cells = [[for_terminal(" ".join(str(cell).split())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def grading_lines(outcome: "Outcome") -> Iterator[str]:
    """Yield an outcome's verdicts with what the grader printed, its notes, and last the reward."""
    if outcome.kind == "invalid":
        if outcome.output.strip():
            yield textwrap.indent(outcome.output.rstrip(), "    ")
        yield f"Invalid: {outcome.reason}"
        return
    for verdict in outcome.verdicts:
        score = "skipped, since a gate failed" if verdict.skipped else f"{verdict.score:g}"
        score += ", for tampering with the tests" * verdict.tampered
        yield f"{'Gate' if verdict.gate else 'Verdict'} {verdict.name}: {score}"
        if verdict.evidence.strip():
            yield textwrap.indent(verdict.evidence.rstrip(), "    ")
    yield from (f"Note: {note}" for note in outcome.notes)
    yield f"Reward: {outcome.reward:g}" + " (the floor, since nothing gave a reward)" * outcome.floored


def counted(counts: dict[str, int]) -> str:
    """Format the first few counts on one line."""
    return "; ".join(f"{count} {name}" for name, count in list(counts.items())[:6])


def described(summary: "Summary") -> dict[str, object]:
    """Return a summary's lines, for `table`."""
    cached = f"  ({summary.cached_tokens:,} cached)" if summary.cached_tokens else ""
    return {
        "Run": summary.run,
        "Mean reward": f"{number(summary.mean_reward)}  ({summary.rollouts - summary.invalid} graded)",
        "Invalid": f"{summary.invalid}" + (f"  ({counted(summary.causes)})" if summary.invalid else ""),
        "Retried": summary.retried or "",
        "Flagged": counted(summary.flags),
        "Ended by": counted(summary.stops),
        "Prompt tokens": f"{summary.prompt_tokens:,}{cached}" if summary.prompt_tokens else "",
        "Tokens sampled": f"{summary.completion_tokens:,}" if summary.completion_tokens else "",
        "Cost": "" if summary.cost is None else f"{summary.cost:,.4f}",
    }


if TYPE_CHECKING:
    from gymwright.runs.records import Row, StoredRun

LINE_SECONDS = 10


class RunProgress:
    """A run's progress bar on standard error. With no terminal, it prints a line now and then."""

    def __init__(self) -> None:
        self.run: StoredRun | None = None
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

    def __call__(self, run: "StoredRun", total: int, rows: "Sequence[Row]") -> None:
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
    """Show progress on standard error: a bar on a terminal, and otherwise a line now and then.

    Yields a function of how many are done, and of how many.
    """
    console, stopped = Console(file=sys.stderr), threading.Event()
    bar = Progress(console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task(what, total=None)

    def print_lines() -> None:  # from a thread, so that a long wait for one image still shows
        while not stopped.wait(LINE_SECONDS):
            [now] = bar.tasks
            done = f"{now.completed:,.0f}/{now.total:,.0f}" if now.total else "0"
            print(f"{done} {what} done after {now.elapsed or 0:.0f} s", file=sys.stderr, flush=True)

    if not console.is_terminal:
        threading.Thread(target=print_lines, daemon=True).start()
    try:
        with bar if console.is_terminal else nullcontext():
            yield lambda done, total: bar.update(task, completed=done, total=total)
    finally:
        stopped.set()
