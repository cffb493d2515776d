"""`gymwright show`."""

import json
import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gymwright.cli import flags
from gymwright.cli.output import grading_lines, table
from gymwright.cli.values import stored_rollout
from gymwright.core.errors import EnvironmentFailure
from gymwright.core.logs import for_terminal
from gymwright.core.messages import Message, text_of, without_middle
from gymwright.formats.openai_chat import MALFORMED

if TYPE_CHECKING:
    from gymwright.harness import Rollout
    from gymwright.runs.records import Row, StoredRun
    from gymwright.runs.store import Store

MAX_CHARACTERS = 2000


def show(
    rollout: Annotated[str, Argument(help="A rollout's number, or `last`.")] = "last",
    full: Annotated[bool, Option("--full", help="Leave nothing out of long texts.")] = False,
    store: flags.StoreFolder = None,
    as_json: flags.AsJSON = False,
) -> None:
    """Print a stored rollout. What decided its reward comes last, where a terminal leaves it in view."""
    from gymwright.runs.store import Store

    with Store(store, create=False) as kept:
        run, row = kept.locate(stored_rollout(kept, rollout))
        task, played = kept.read(row.id)
        if as_json:
            about = {"run": run.id, **row._asdict(), "place": asdict(row.place), "task": task}
            print(json.dumps(about | {"rollout": played.model_dump()}, default=str))
            return
        limit = 2**62 if full else MAX_CHARACTERS
        sections = {
            f"Rollout {row.id}": [_heading(run, row, task.get("name"))],
            "Turns": [line for message in played.messages for line in _turn(message, limit)],
            "Changes": list(_changes(kept, played, limit)),
            "Grading": list(_grading(row, played)),
        }
    parts = [f"== {name} ==\n" + "\n".join(lines) for name, lines in sections.items() if lines]
    print(for_terminal("\n\n".join(parts)))


def _heading(run: "StoredRun", row: "Row", name: object) -> str:
    place = row.place
    named = f" ({name})" if name else ""
    return table(
        {
            "Run": f"{run.id} ({run.kind})",
            "Task": f"{place.task}{named} of {place.environment}, {place.split}, sample {place.sample}",
            "Model": run.settings.get("model", ""),
            "Ended by": row.stop,
            "Flagged": row.flags,
        }
    )


def _turn(message: Message, limit: int) -> Iterator[str]:
    for block in message.blocks:
        match block.type:
            case "tool_call":
                values = [
                    f"{name}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
                    for name, value in block.input.items()
                ]
                label, text = (
                    f"calls {block.name}",
                    "\n".join(values) or str((block.detail or {}).get(MALFORMED, "")),
                )
            case "tool_result":
                label, text = "error" if block.is_error else "result", text_of(block.blocks)
            case "image":
                label, text = message.role, "(an image)"
            case _:
                label, text = "reasoning" if block.type == "reasoning" else message.role, block.text
        yield f"[{label}]"
        if text.strip():  # indented, so that it cannot pass for a line of ours
            yield textwrap.indent(without_middle(text.rstrip(), limit), "    ")


def _changes(store: "Store", rollout: "Rollout", limit: int) -> Iterator[str]:
    from gymwright.viewer.diff import diff_of

    if not rollout.states:
        return
    try:
        diff = diff_of(rollout, store.snapshots)
    except EnvironmentFailure as failure:
        yield str(failure)
        return
    for change in diff.changes:
        source = f" from {change.old_path!r}" if change.old_path else ""
        note = f" ({change.note})" if change.note else ""
        yield f"{change.how} {change.path!r}{source}  +{change.added} -{change.removed}{note}"
        if change.lines:
            lines = "\n".join([*change.lines, *["[the rest is left out]"] * change.is_cut])
            yield textwrap.indent(without_middle(lines, 4 * limit), "    ")
    for folder, counts in diff.folded.items():
        yield f"{folder!r}: {', '.join(f'{count:,} {how}' for how, count in counts.items())}"
    if diff.more:
        yield f"and {diff.more:,} more, which the viewer shows"
    if not (diff.changes or diff.folded):
        yield "No file was changed."


def _grading(row: "Row", rollout: "Rollout") -> Iterator[str]:
    yield from grading_lines(rollout.outcome)
    if row.group_score is not None and row.reward is not None:
        yield f"With its group score of {row.group_score:g}: {row.reward:g}"
    if row.cause and rollout.reward is not None:
        yield f"Invalid all the same, with its group: {row.cause}"
