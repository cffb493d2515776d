"""Reads the rows of a software-engineering data set one at a time, and only when they are played."""

import hashlib
import json
import os
import tempfile
import weakref
import zlib
from array import array
from bisect import bisect
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import lru_cache
from itertools import accumulate, islice
from pathlib import Path
from typing import IO, Any, Protocol

from gymwright.core.errors import DeclarationError, GymwrightError
from gymwright.sandbox.packing import digest_of
from gymwright.tasks.data.columns import Columns
from gymwright.tasks.data.hub_reader import HubData
from gymwright.tasks.data.index import MAX_SPLITS, records_of
from gymwright.tasks.data.options import DataOptions
from gymwright.tasks.data.records import BadData, naming_file

Cells = dict[str, Any]
"""A row's values, by the names of its columns in lower case."""

NAME_COLUMNS = ("instance_id", "docker_image")
PARQUET_BATCH = 16


class Rows(Protocol):
    """The rows of a data set."""

    digest: str
    splits: Mapping[str, Sequence[int]]
    """The numbers of the rows in each split."""

    def row(self, number: int) -> Cells:
        """Return a row. Blocks, and raises `GymwrightError` if it cannot be read."""

    def name(self, number: int) -> str:
        """Return a row's name, which is quick."""


def columns_of(source: Path | HubData) -> set[str]:
    """Return the columns of a data set's first row. There are none if a file cannot be read."""
    if isinstance(source, HubData):
        return {name.lower() for rows in source.splits.values() for name in rows.column_names}
    with suppress(GymwrightError, OSError), closing(records_of(source, Columns(DataOptions()))) as records:
        return set(next((_cells(record.cells) for record in records), ()))
    return set()


def open_rows(source: Path | HubData) -> Rows:
    """Index a data set. Blocks, and raises `GymwrightError` if it is malformed."""
    if isinstance(source, HubData):
        return _HubRows(source)
    with naming_file(source):
        return _ParquetRows(source) if source.suffix.lower() == ".parquet" else _Lines(source)


class _Lines:
    """JSON lines, by their offsets. A file in any other form is first copied into that one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: IO[bytes] = path.open("rb")
        if not self._index():
            self._file.close()
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            for record in records_of(path, Columns(DataOptions())):
                self._file.write(json.dumps({"split": record.split, **record.cells}).encode() + b"\n")
            self._file.seek(0)
            self._index()
        weakref.finalize(self, self._file.close)
        numbers, is_split = range(len(self._starts)), self.row(0).get("split")
        self.splits = _by_split([is_split and self.row(number).get("split") for number in numbers])

    def _index(self) -> bool:
        """Note where each line is, and return whether each looks like one whole row."""
        self._starts, self._sizes, self._checksums = array("Q"), array("Q"), array("L")
        digest, offset = hashlib.sha256(), 0
        for line in self._file:
            if text := line.strip():
                if not (text.startswith(b'{"') and text.endswith(b"}")) or b"\r" in text:
                    return False
                digest.update(text)
                self._starts.append(offset)
                self._sizes.append(len(line))
                self._checksums.append(zlib.crc32(line))
            offset += len(line)
        self.digest = digest.hexdigest()
        return not set(NAME_COLUMNS).isdisjoint(self.row(0))

    def row(self, number: int) -> Cells:
        line = os.pread(self._file.fileno(), self._sizes[number], self._starts[number])
        if zlib.crc32(line) != self._checksums[number]:
            raise GymwrightError(f"{self._path} has changed since it was loaded")
        try:
            return _cells(json.loads(line))
        except (ValueError, RecursionError) as error:
            raise DeclarationError(f"{self._path}, row {number}: not JSON: {error}") from None

    def name(self, number: int) -> str:
        with suppress(DeclarationError):  # which is raised again when the row is played
            return _name(self.row(number), number)
        return _name({}, number)


class _ParquetRows:
    def __init__(self, path: Path) -> None:
        import pyarrow.parquet

        self._path, self._stamp = path, _stamp(path)
        with path.open("rb") as file:
            self.digest = hashlib.file_digest(file, "sha256").hexdigest()
        with pyarrow.parquet.ParquetFile(path) as table:
            sizes = [table.metadata.row_group(number).num_rows for number in range(table.num_row_groups)]
            light = [name for name in table.schema_arrow.names if name.lower() in (*NAME_COLUMNS, "split")]
            self._light = list(map(_cells, table.read(light).to_pylist()))
        self._starts, self._batch = [0, *accumulate(sizes)], lru_cache(4)(self._read_batch)
        self.splits = _by_split([cells.get("split") for cells in self._light])

    def row(self, number: int) -> Cells:
        group = bisect(self._starts, number) - 1
        batch, place = divmod(number - self._starts[group], PARQUET_BATCH)
        return _cells(self._batch(group, batch)[place])

    def name(self, number: int) -> str:
        return _name(self._light[number], number)

    def _read_batch(self, group: int, batch: int) -> list[Cells]:
        import pyarrow.parquet

        with naming_file(self._path):
            if _stamp(self._path) != self._stamp:
                raise GymwrightError(f"{self._path} has changed since it was loaded")
            with pyarrow.parquet.ParquetFile(self._path, buffer_size=2**20, pre_buffer=False) as table:
                return list(next(islice(table.iter_batches(PARQUET_BATCH, [group]), batch, None)).to_pylist())


class _HubRows:
    def __init__(self, hub: HubData) -> None:
        self._parts = list(hub.splits.values())
        self._starts = [0, *accumulate(map(len, self._parts))]
        self.splits: Mapping[str, Sequence[int]] = {
            name: range(self._starts[at], self._starts[at + 1]) for at, name in enumerate(hub.splits)
        }
        self.digest = digest_of([part._fingerprint for part in self._parts])
        self._light: list[Cells] = []
        for part in self._parts:
            light = [name for name in part.column_names if name.lower() in NAME_COLUMNS]
            self._light += map(_cells, part.select_columns(light).to_list())

    def row(self, number: int) -> Cells:
        at = bisect(self._starts, number) - 1
        return _cells(self._parts[at][number - self._starts[at]])

    def name(self, number: int) -> str:
        return _name(self._light[number], number)


def _by_split(named: Sequence[object]) -> Mapping[str, Sequence[int]]:
    splits: dict[str, list[int]] = {}
    for number, name in enumerate(named):
        splits.setdefault(str(name or "train").strip().lower(), []).append(number)
        if len(splits) > MAX_SPLITS:
            raise BadData(f"row {number}: the column 'split' has over {MAX_SPLITS} values; rename it")
    return splits


def _cells(row: Mapping[str, Any]) -> Cells:
    return {name.strip().lower(): value for name, value in row.items()}


def _name(cells: Cells, number: int) -> str:
    given = next(filter(None, map(cells.get, NAME_COLUMNS)), f"row {number}")
    return str(given).rpartition("/")[2][:200]


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
