"""Writing a run's records to a file, which appears only when it is whole."""

import json
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

from gymwright.core.errors import GymwrightError
from gymwright.runs.export import forms
from gymwright.runs.export.atif import atif
from gymwright.runs.export.forms import Exported, Record
from gymwright.runs.export.parquet import write_parquet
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


def export(
    store: Store, run: Run, output: Path, form: str = "rollouts", min_reward: float | None = None
) -> int:
    """To `.jsonl` or `.parquet`; or for ATIF, to `.jsonl` or a new folder. Gives the number of records."""
    if form not in FORMS:
        raise GymwrightError(f"there is no form {form!r}; there is {', '.join(FORMS)}")
    writers = {".jsonl": _lines} | ({"": _folder} if form == "atif" else {".parquet": write_parquet})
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
            draft.replace(output)
    except OSError as error:
        raise GymwrightError(f"cannot write {output}: {error.strerror}; give another --output") from error
    return count


def _exported(store: Store, run: Run, min_reward: float | None) -> Iterator[Exported]:
    for group in groups_of(store.rows(run)):
        for row, advantage in zip(group, advantages([row.reward for row in group]), strict=True):
            if min_reward is None or (row.reward is not None and row.reward >= min_reward):
                yield Exported(run.id, row, *store.read(row.id), advantage)


def _why_none(store: Store, run: Run, form: str, min_reward: float | None) -> str:
    one = next((each for each in _exported(store, run, min_reward) if each.row.cause is None), None)
    if one is None:
        return "no rollout is graded" + ("" if min_reward is None else f" with at least {min_reward:g}")
    return (form == "tokens" and one.rollout.no_tokens) or "the model took no turn"


def _lines(records: Iterator[Record], file: Path) -> int:
    count = 0
    with file.open("w", encoding="ascii") as out:
        for record in records:
            out.write(json.dumps(record) + "\n")
            count += 1
    return count


def _folder(records: Iterator[Record], folder: Path) -> int:
    folder.mkdir()
    count = 0
    for record in records:
        (folder / f"{record['session_id']}.json").write_text(json.dumps(record, indent=1))
        count += 1
    return count
