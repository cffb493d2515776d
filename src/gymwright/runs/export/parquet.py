"""Records as a Parquet file, written a batch at a time."""

import json
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from gymwright.core.errors import needs_extra
from gymwright.runs.export.forms import Record
from gymwright.runs.schema import storable

BATCH = 256


def write_parquet(records: Iterator[Record], file: Path) -> int:
    """There must be at least one record. Gives how many there were."""
    with needs_extra("parquet"):
        import pyarrow as arrow
        import pyarrow.parquet

    batch = list(islice(records, BATCH))
    # Arguments differ from tool to tool, so these are lists of JSON.
    nested = [name for name in ("messages", "tools") if isinstance(batch[0].get(name), list)]
    first = _cells(batch[0], nested)
    types = {name: arrow.array([value]).type for name, value in first.items()}
    # The first record may have nothing in these to tell a type by.
    known = {"step": arrow.int64(), "reward": arrow.float64(), "logprobs": arrow.list_(arrow.float64())}
    types |= {name: kind for name, kind in known.items() if name in first}
    as_text = arrow.schema(types | dict.fromkeys(nested, arrow.list_(arrow.string())))
    schema = arrow.schema(types | dict.fromkeys(nested, arrow.list_(arrow.json_())))
    count = 0
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        while batch:
            rows = [_cells(record, nested) for record in batch]
            writer.write_table(arrow.Table.from_pylist(rows, as_text).cast(schema))
            count, batch = count + len(batch), list(islice(records, BATCH))
    return count


def _cells(record: Record, nested: Collection[str]) -> dict[str, Any]:
    cells = {name: storable(value) if isinstance(value, str) else value for name, value in record.items()}
    return cells | {name: [json.dumps(item) for item in record[name]] for name in nested}
