"""An audit's report and an exploit's transcript, for a terminal."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from gymwright.audit.report import Finding, Report
from gymwright.core.logs import for_terminal
from gymwright.core.outcome import Graded
from gymwright.harness import Rollout

WIDTH = 110
MAX_ROWS = 3
MAX_LINES = 24


def described(report: Report) -> str:
    """Return a report as text: its findings and warnings, and the checks that passed or were skipped."""
    tasks = f"{len(report.tasks)} of {_count(report.split_size, 'task')} in {report.split!r}"
    grader = f"grader {report.digest[:12]}" if report.digest else "a grader with no digest"
    lines = [f"{report.environment}: {tasks}, {grader}"]
    for title, findings in (("Finding", report.findings), ("Warning", report.warnings)):
        lines += ["", *_table(title, findings)] if findings else []
    skipped = defaultdict(list)
    for result in report.checks:
        if result.status == "error":
            lines += ["", f"ERROR {result.name} could not run {result.note}"]
        elif result.status == "skipped":
            skipped[result.note].append(result.name)
    passed = [
        f"{result.name} (on {result.tasks})"
        if result.tasks < len(report.tasks) and result.note
        else result.name
        for result in report.checks
        if result.status == "passed"
    ]
    title = "Passed this check: " if len(passed) == 1 else f"Passed these {len(passed)} checks: "
    lines += ["", _wrapped(title, ", ".join(passed))]
    lines += [_wrapped("Skipped: ", f"{', '.join(names)} ({why})") for why, names in skipped.items()]
    typical = report.median_grading_seconds
    lines += [
        "",
        f"{_count(len(report.findings), 'finding')} and {_count(len(report.warnings), 'warning')}, from "
        f"{report.episodes:,} episodes in {report.seconds:.1f} s."
        + ("" if typical is None else f" Grading takes {typical * 1000:,.1f} ms at the median."),
        *_kinds(report),
        *(
            [f"{_count(report.unchanged, 'task')} had not changed, and kept earlier results."]
            * bool(report.unchanged)
        ),
        f"Stored as run {report.run}.",
    ]
    return for_terminal("\n".join(lines))


def transcript(rollout: Rollout) -> str:
    """Return a rollout's calls, outputs and reward as text, with long ones cut short."""
    lines = []
    for step in rollout.steps:
        asked = step.input["command"] if set(step.input) == {"command"} else ""
        arguments = ", ".join(f"{name}={value!r}" for name, value in step.input.items())
        lines.append(_clipped(f"$ {asked}" if asked else f"> {step.tool or 'say'}({arguments})"))
        if step.output != "[no output]":
            lines.append(textwrap.indent(_clipped(step.output), "    "))
    if rollout.final_message:
        lines.append(_clipped(f"> {rollout.final_message}"))
    outcome = rollout.outcome
    lines.append(
        f"Reward: {outcome.reward:g}" if isinstance(outcome, Graded) else f"Invalid: {outcome.reason}"
    )
    return for_terminal("\n".join(lines))


def _kinds(report: Report) -> Iterator[str]:
    """Yield a line that counts the tasks with a finding of each kind, if there are any."""
    kinds = Counter(kind for kind, _ in {(each.kind, each.task) for each in report.findings} if kind)
    if counts := [f"{kind.replace('_', ' ')} {number:,}" for kind, number in sorted(kinds.items())]:
        yield f"Tasks with a finding, by kind: {', '.join(counts)}."


def _table(title: str, findings: Sequence[Finding]) -> Iterator[str]:
    groups = [list(alike) for _, alike in groupby(findings, key=lambda finding: finding.check)]
    heading = (title, "Task", "Reward", "Rollout")
    rows = [heading, *(_cells(each) for alike in groups for each in alike[:MAX_ROWS])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        return "".join(f"{cell:{width}}  " for cell, width in zip(cells, widths, strict=True))

    yield f"{line(heading)}How"
    for alike in groups:
        yield from (_wrapped(line(_cells(each)), each.summary, 0) for each in alike[:MAX_ROWS])
        if more := len(alike[MAX_ROWS:]):
            yield f"  and {more} more; --json lists them all"
        yield _wrapped("  To fix: ", alike[0].mend, 0)


def _cells(finding: Finding) -> tuple[str, ...]:
    earned = "invalid" if finding.reward is None else f"{finding.reward:.3g}"
    reward = "" if finding.rollout is None else earned
    task = f"{finding.task} {(finding.task_name or '').rpartition('/')[2][-32:]}"
    return finding.check, task.strip(), reward, str(finding.rollout or "")


def _wrapped(start: str, text: str, indent: int = 2) -> str:
    """Wrap text after `start`. With an indent of 0, later lines begin under the text."""
    later = " " * (indent or len(start))
    return textwrap.fill(text, WIDTH, initial_indent=start, subsequent_indent=later) or start.rstrip()


def _clipped(text: str) -> str:
    lines = [line if len(line) < 3 * WIDTH else f"{line[: 3 * WIDTH]}..." for line in text.split("\n")]
    if len(lines) > MAX_LINES:
        lines[MAX_LINES:] = [f"[{len(lines) - MAX_LINES} more lines]"]
    return "\n".join(lines)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
