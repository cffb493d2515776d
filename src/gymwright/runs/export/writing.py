"""Writing a run's records to a file, which appears only when it is whole."""

import json
import shutil
import uuid
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path

from gymwright.core.errors import GymwrightError, needs_extra
from gymwright.runs.export import forms
from gymwright.runs.export.atif import atif
from gymwright.runs.export.forms import Exported, Record
from gymwright.runs.groups import groups_of
from gymwright.runs.records import Run
from gymwright.runs.signal import advantages
from gymwright.runs.store import Store

FORMS: dict[str, Callable[[Exported], Iterator[Record]]] = {
    "rollouts": forms.rollouts,
    "chat": forms.chat,
    "tokens": forms.tokens,
    "atif": atif,
}
BATCH = 256


def export(
    store: Store, run: Run, output: Path, form: str = "rollouts", min_reward: float | None = None
) -> int:
    """To `.jsonl` or `.parquet`; or for ATIF, to `.jsonl` or a new folder. Gives the number of records."""
    if form not in FORMS:
        raise GymwrightError(f"there is no form {form!r}; there is {', '.join(FORMS)}")
    writers = {".jsonl": _lines} | ({"": _folder} if form == "atif" else {".parquet": _parquet})
    if not (write := writers.get(output.suffix.lower())):
        raise GymwrightError(f"{form} is written to .jsonl or {'a folder' if form == 'atif' else '.parquet'}")
    if output.is_dir() and any(output.iterdir()):
        raise GymwrightError(f"{output} is a folder with files in it; give a new name")
    records = (record for one in _exported(store, run, min_reward) for record in FORMS[form](one))
    if not (first := next(records, None)):
        raise GymwrightError(
            f"run {run.id} has nothing to export as {form}: {_why_none(store, run, form, min_reward)}"
        )
    partial = output.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        count = write(chain([first], records), partial)
        partial.replace(output)
    except OSError as error:
        raise GymwrightError(f"cannot write {output}: {error.strerror}") from error
    finally:
        shutil.rmtree(partial) if partial.is_dir() else partial.exists() and partial.unlink()  # type: ignore[func-returns-value]
    return count


def _exported(store: Store, run: Run, min_reward: float | None) -> Iterator[Exported]:
    for group in groups_of(store.rows(run)):
        for row, advantage in zip(group, advantages([row.reward for row in group]), strict=True):
            if min_reward is None or (row.reward is not None and row.reward >= min_reward):
                yield Exported(run.id, row, *store.read(row.id), advantage)


def _why_none(store: Store, run: Run, form: str, min_reward: float | None) -> str:
    if not (
        one := next((each for each in _exported(store, run, min_reward) if each.row.cause is None), None)
    ):
        return "no rollout is graded" + ("" if min_reward is None else f" with at least {min_reward:g}")
    return (form == "tokens" and one.rollout.no_tokens) or "the model took no turn"


def _lines(records: Iterator[Record], file: Path) -> int:
    with file.open("w", encoding="ascii") as out:
        return sum(bool(out.write(json.dumps(record) + "\n")) for record in records)


def _folder(records: Iterator[Record], folder: Path) -> int:
    folder.mkdir()
    return sum(
        bool((folder / f"{each['session_id']}.json").write_text(json.dumps(each, indent=1)))
        for each in records
    )


def _parquet(records: Iterator[Record], file: Path) -> int:
    with needs_extra("parquet"):
        import pyarrow as arrow
        import pyarrow.parquet

    # Where the first records might show no type. Arguments differ from tool to tool, so those are JSON.
    turns = arrow.list_(arrow.json_())
    types = {"step": arrow.int64(), "reward": arrow.float64(), "logprobs": arrow.list_(arrow.float64())}
    batch = list(islice(records, BATCH))
    nested = [name for name in ("messages", "tools") if isinstance(batch[0].get(name), list)]
    types |= dict.fromkeys(nested, turns)
    schema = arrow.schema(
        [(name, types.get(name) or arrow.array([_encodable(value)]).type) for name, value in batch[0].items()]
    )
    plain = arrow.schema(
        [field.with_type(arrow.list_(arrow.string())) if field.name in nested else field for field in schema]
    )
    count = 0
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        while batch:
            rows = [
                {
                    name: list(map(json.dumps, value)) if name in nested else _encodable(value)
                    for name, value in each.items()
                }
                for each in batch
            ]
            writer.write_table(arrow.Table.from_pylist(rows, plain).cast(schema))
            count, batch = count + len(batch), list(islice(records, BATCH))
    return count


def _encodable(value: object) -> object:
    return value.encode(errors="replace").decode() if isinstance(value, str) else value
