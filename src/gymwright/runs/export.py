"""Writing a run in the formats that other tools read.

Each format turns a rollout into records. A column has one type in every record, which `datasets` needs.
"""

import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from gymwright.core.errors import GymwrightError, needs_extra
from gymwright.core.messages import JSONObject, Message, ToolResultBlock, encodable, text_of
from gymwright.core.outcome import Graded
from gymwright.formats.openai_chat import write_messages, write_tools
from gymwright.harness import Rollout
from gymwright.rollouts import advantages
from gymwright.runs.groups import groups_of
from gymwright.runs.records import Row, StoredRun
from gymwright.runs.store import Store
from gymwright.version import __version__

__all__ = ["export"]

Record = dict[str, Any]


class Exported(NamedTuple):
    """A stored rollout, with all that a format may need of it."""

    run: str
    row: Row
    task: JSONObject
    rollout: Rollout
    advantage: float

    @property
    def heading(self) -> Record:
        """The fields that every format has."""
        place = self.row.place
        where = {
            name: getattr(place, name) for name in ("environment", "split", "task", "group", "sample", "step")
        }
        return {
            "run": self.run,
            "rollout": self.row.id,
            **where,
            "reward": self.row.reward,
            "advantage": self.advantage,
        }


def rollouts(one: Exported) -> Iterator[Record]:
    """Yield one record with everything, even for an invalid rollout."""
    rollout = one.rollout
    verdicts = rollout.outcome.verdicts if isinstance(rollout.outcome, Graded) else ()
    nested = {
        "task_spec": one.task,
        "messages": write_messages(rollout.messages, wire=True),
        "tools": write_tools(rollout.tools),
        "verdicts": list(map(asdict, verdicts)),
        "step_rewards": rollout.outcome.step_rewards,
        "settings": rollout.settings,
    }
    yield one.heading | {
        "invalid": one.row.cause or "",
        "stop": rollout.stop,
        "flags": one.row.flags,
        "final_message": rollout.final_message,
        "seconds": one.row.seconds,
        "prompt_tokens": rollout.prompt_tokens,
        "cached_tokens": rollout.cached_tokens,
        "completion_tokens": rollout.completion_tokens,
        "cost": rollout.cost,
        **{name: json.dumps(value) for name, value in nested.items()},
    }


def chat(one: Exported) -> Iterator[Record]:
    """Yield a record for each context of a valid rollout, up to the model's last turn in it."""
    if one.row.reward is None:
        return
    rollout, taught = one.rollout, set[int]()
    for number, context in enumerate(rollout.contexts):
        own = [n for n, at in enumerate(context) if at >= 0 and rollout.messages[at].role == "assistant"]
        if own and context[own[-1]] not in taught:
            taught.update(context)
            messages = write_messages(map(rollout.message_at, context[: own[-1] + 1]), wire=False)
            for call in (call["function"] for turn in messages for call in turn.get("tool_calls", ())):
                call["arguments"] = _long_integers_as_text(call["arguments"])
            yield {"messages": messages, "tools": write_tools(rollout.tools_of(number)), **one.heading}


def _long_integers_as_text(value: Any) -> Any:
    """Return JSON without the integers for which `datasets` would refuse the whole file."""
    if isinstance(value, dict):
        return {key: _long_integers_as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_long_integers_as_text, value))
    return str(value) if isinstance(value, int) and not -(10**17) < value < 10**18 else value


def tokens(one: Exported) -> Iterator[Record]:
    """Yield a record for each segment of a valid rollout, in the fields of TRL's `rollout_func`."""
    if one.row.reward is None:
        return
    for number, segment in enumerate(one.rollout.segments):
        yield one.heading | {"segment": number, **segment.columns()}


def atif(one: Exported) -> Iterator[Record]:
    """Yield a trajectory in Harbor's ATIF. That has no reward, so ours goes in `extra`."""
    rollout, steps = one.rollout, list[Record]()
    for message in rollout.messages:
        for result in (block for block in message.blocks if isinstance(block, ToolResultBlock)):
            _observe(steps, result)
        if message.text or not any(isinstance(block, ToolResultBlock) for block in message.blocks):
            steps.append({"step_id": len(steps) + 1, **_atif_step(message)})
    agent = {"name": "gymwright", "version": __version__, "model_name": rollout.settings.get("model")}
    totals = {
        "total_prompt_tokens": rollout.prompt_tokens,
        "total_completion_tokens": rollout.completion_tokens,
    }
    if steps:
        yield {
            "schema_version": "ATIF-v1.6",
            "session_id": f"{one.run}-{one.row.id}",
            "agent": agent | {"tool_definitions": write_tools(rollout.tools)},
            "steps": steps,
            "final_metrics": totals | {"total_steps": len(steps)},
            "extra": one.heading | {"invalid": one.row.cause, "stop": rollout.stop},
        }


def _atif_step(message: Message) -> Record:
    step: dict[str, Any] = {
        "source": "agent" if message.role == "assistant" else message.role,
        "message": message.text,
    }
    if message.role == "assistant":
        [turn] = write_messages([message], wire=False)
        calls = [
            {
                "tool_call_id": call["id"],
                "function_name": call["function"]["name"],
                "arguments": call["function"]["arguments"],
            }
            for call in turn.get("tool_calls", ())
        ]
        step |= {"reasoning_content": turn.get("reasoning_content"), "tool_calls": calls or None}
    return {key: value for key, value in step.items() if value is not None}


def _observe(steps: list[Record], result: ToolResultBlock) -> None:
    """Add a result to its call's step, unless the agent has sent it before."""
    for step in reversed(steps):
        if any(call["tool_call_id"] == result.tool_call_id for call in step.get("tool_calls", ())):
            results = step.setdefault("observation", {"results": []})["results"]
            if all(each["source_call_id"] != result.tool_call_id for each in results):
                results.append({"source_call_id": result.tool_call_id, "content": text_of(result.blocks)})
            return


PARQUET_BATCH = 256


def _write_parquet(records: Iterator[Record], file: Path) -> int:
    """Write at least one record, a batch at a time, and return how many there were."""
    with needs_extra("parquet"):
        import pyarrow as arrow
        import pyarrow.parquet

    batch = list(islice(records, PARQUET_BATCH))
    # Arguments differ from tool to tool, so these are lists of JSON.
    nested = [name for name in ("messages", "tools") if isinstance(batch[0].get(name), list)]
    first = _cells(batch[0], nested)
    types = {name: arrow.array([value]).type for name, value in first.items()}
    # The first record may have nothing in these to tell a type by.
    known = {"step": arrow.int64(), "logprobs": arrow.list_(arrow.float64())}
    known |= dict.fromkeys(("reward", "cost"), arrow.float64())
    types |= {name: kind for name, kind in known.items() if name in first}
    as_text = arrow.schema(types | dict.fromkeys(nested, arrow.list_(arrow.string())))
    schema = arrow.schema(types | dict.fromkeys(nested, arrow.list_(arrow.json_())))
    count = 0
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        while batch:
            rows = [_cells(record, nested) for record in batch]
            writer.write_table(arrow.Table.from_pylist(rows, as_text).cast(schema))
            count, batch = count + len(batch), list(islice(records, PARQUET_BATCH))
    return count


def _cells(record: Record, nested: Collection[str]) -> dict[str, Any]:
    cells = {name: encodable(value) if isinstance(value, str) else value for name, value in record.items()}
    return cells | {name: [json.dumps(item) for item in record[name]] for name in nested}


FORMS: dict[str, Callable[[Exported], Iterator[Record]]] = {
    "rollouts": rollouts,
    "chat": chat,
    "tokens": tokens,
    "atif": atif,
}


def export(
    store: Store, run: StoredRun, output: Path, form: str = "rollouts", min_reward: float | None = None
) -> int:
    """Write a run to a file, which appears only when it is whole, and return the number of records.

    `output` is `.jsonl` or `.parquet`, or for ATIF `.jsonl` or a new folder. Raises `GymwrightError` if it
    cannot be written, or there is nothing to write.
    """
    if form not in FORMS:
        raise GymwrightError(f"there is no form {form!r}; there is {', '.join(FORMS)}")
    writers = {".jsonl": _write_lines} | (
        {"": _write_folder} if form == "atif" else {".parquet": _write_parquet}
    )
    if not (write := writers.get(output.suffix.lower())):
        other = "a folder" if form == "atif" else ".parquet"
        raise GymwrightError(f"cannot write {output}: {form} is written to .jsonl or {other}")
    if output.is_dir() and any(output.iterdir()):
        raise GymwrightError(f"{output} is a folder with files in it; give a new name")
    records = (record for one in _exported(store, run, min_reward) for record in FORMS[form](one))
    if not (first := next(records, None)):
        raise GymwrightError(
            f"run {run.id} has nothing to export as {form}: {_why_none(store, run, form, min_reward)}"
        )
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(".partial", ".", output.parent) as folder:
            count = write(chain([first], records), draft := Path(folder, "draft"))
            draft.chmod(0o700 if draft.is_dir() else 0o600)  # rollouts hold answers and users' data
            draft.replace(output)
    except OSError as error:
        raise GymwrightError(f"cannot write {output}: {error.strerror}; give another --output") from error
    return count


def _exported(store: Store, run: StoredRun, min_reward: float | None) -> Iterator[Exported]:
    chosen = [
        (row, advantage)
        for group in groups_of(store.rows(run))
        for row, advantage in zip(group, advantages([row.reward for row in group]), strict=True)
        if min_reward is None or (row.reward is not None and row.reward >= min_reward)
    ]
    for (row, advantage), stored in zip(chosen, store.read_each([row.id for row, _ in chosen]), strict=True):
        yield Exported(run.id, row, *stored, advantage)


def _why_none(store: Store, run: StoredRun, form: str, min_reward: float | None) -> str:
    one = next((each for each in _exported(store, run, min_reward) if each.row.cause is None), None)
    if one is None:
        return "no rollout is graded" + ("" if min_reward is None else f" with at least {min_reward:g}")
    return (form == "tokens" and one.rollout.no_tokens) or "the model took no turn"


def _write_lines(records: Iterator[Record], file: Path) -> int:
    count = 0
    with file.open("w", encoding="ascii") as out:
        for record in records:
            out.write(json.dumps(record) + "\n")
            count += 1
    return count


def _write_folder(records: Iterator[Record], folder: Path) -> int:
    folder.mkdir()
    count = 0
    for record in records:
        (folder / f"{record['session_id']}.json").write_text(json.dumps(record, indent=1))
        count += 1
    return count
