"""`gymwright show`."""

import json
import textwrap
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gymwright.cli import flags
from gymwright.cli.output import grading_lines, table
from gymwright.cli.values import stored_rollout
from gymwright.core.errors import EnvironmentFailure, one_line
from gymwright.core.logs import for_terminal, without_colours
from gymwright.core.messages import without_middle

if TYPE_CHECKING:
    from gymwright.harness import Rollout, Step
    from gymwright.runs.records import Row, StoredRun
    from gymwright.runs.store import Store
    from gymwright.viewer.transcript import Part, Turn

MAX_CHARACTERS = 2000


def show(
    rollout: Annotated[str, Argument(help="A rollout's number, or `last`.")] = "last",
    full: Annotated[bool, Option("--full", help="Leave nothing out of long texts.")] = False,
    store: flags.StoreFolder = None,
    as_json: flags.AsJSON = False,
) -> None:
    """Print a stored rollout. What decided its reward comes last, where a terminal leaves it in view."""
    from gymwright.runs.store import Store
    from gymwright.viewer.transcript import Transcript

    with Store(store, create=False) as kept:
        run, row = kept.locate(stored_rollout(kept, rollout))
        task, played = kept.read(row.id)
        if as_json:
            about = {"run": run.id, **row._asdict(), "place": asdict(row.place), "task": task}
            print(json.dumps(about | {"rollout": played.model_dump()}, default=str))
            return
        limit = 2**62 if full else MAX_CHARACTERS
        sections = {
            f"Rollout {row.id}": [_heading(run, row, played, task.get("name"))],
            "Turns": [line for turn in Transcript(played).turns for line in _turn(turn, limit)],
            "Changes": list(_changes(kept, played, limit, page=None if full else 1)),
            "Grading": list(_grading(row, played)),
        }
    parts = [f"== {name} ==\n" + "\n".join(lines) for name, lines in sections.items() if lines]
    print(for_terminal("\n\n".join(parts)))


def _heading(run: "StoredRun", row: "Row", rollout: "Rollout", name: object) -> str:
    from gymwright.viewer.grading import ending_of

    place = row.place
    named = f" ({name})" if name else ""
    return table(
        {
            "Run": f"{run.id} ({run.kind})",
            "Task": f"{place.task}{named} of {place.environment}, {place.split}, sample {place.sample}",
            "Step": "" if place.step is None else place.step,
            "Model": run.settings.get("model", ""),
            "Ended by": ending_of(rollout),
            "Flagged": row.flags,
        }
    )


def _turn(turn: "Turn", limit: int) -> Iterator[str]:
    if turn.switch:
        yield f"-- {turn.switch} --"
    for part in turn.parts:
        if part.kind != "call":
            yield from _labelled("reasoning" if part.kind == "reasoning" else turn.role, [part], limit)
            continue
        arguments = "\n".join(f"{name}: {value.text}" for name, value in part.arguments.items())
        label = f"calls {one_line(part.text)}" + f": {part.problem}" * bool(part.problem)
        yield from _labelled(label, [replace(part, text=arguments)], limit)
        if part.output:
            yield from _labelled("error" if part.is_error else "result", part.output, limit)
        yield from _paid(part.step)
    yield from _paid(turn.step)


def _labelled(label: str, parts: "list[Part]", limit: int) -> Iterator[str]:
    yield f"[{label}]"
    text = without_colours("\n".join("(an image)" if each.kind == "image" else each.text for each in parts))
    if text.strip():  # indented, so that it cannot pass for a line of ours
        yield textwrap.indent(without_middle(text.rstrip(), limit), "    ")


def _paid(step: "Step | None") -> list[str]:
    return [f"[reward {step.reward:g}]"] if step and step.reward is not None else []


def _changes(store: "Store", rollout: "Rollout", limit: int, page: int | None) -> Iterator[str]:
    from gymwright.viewer.diff import diff_of

    if not rollout.states:
        return
    try:
        diff = diff_of(rollout, store.snapshots, page=page)
    except EnvironmentFailure as failure:
        yield str(failure)
        return
    for change in diff.changes:
        source = f" from {change.old_path!r}" if change.old_path else ""
        note = f" ({change.note})" if change.note else ""
        yield f"{change.how} {change.path!r}{source}  +{change.added} -{change.removed}{note}"
        if change.lines:
            lines = "\n".join([*change.lines, *["[the rest is left out]"] * change.is_cut])
            lines = lines.replace("\x1b", "\\x1b")  # a colour code is part of the file, so it must show
            yield textwrap.indent(without_middle(lines, 4 * limit), "    ")
    for folder, counts in diff.folded.items():
        yield f"{folder!r}: {', '.join(f'{count:,} {how}' for how, count in counts.items())}"
    if diff.more:
        yield f"and {diff.more:,} more, which --full shows"
    if not (diff.changes or diff.folded):
        yield "No file was changed."


def _grading(row: "Row", rollout: "Rollout") -> Iterator[str]:
    yield from grading_lines(rollout.outcome)
    if row.group_score is not None and row.reward is not None:
        yield f"With its group score of {row.group_score:g}: {row.reward:g}"
    if row.cause and rollout.reward is not None:
        yield f"Invalid all the same, with its group: {row.cause}"
