"""Reads all the rows of a data set once, checks them, and keeps their problems on disk."""

import hashlib
import json
import logging
import os
import tempfile
import weakref
from array import array
from collections import defaultdict
from collections.abc import Generator, Iterator
from functools import partial
from pathlib import Path

from gymwright.core.errors import DeclarationError, GymwrightError, require_extra
from gymwright.core.world import Exclusion
from gymwright.tasks.data import csv_reader, json_reader, parquet_reader
from gymwright.tasks.data.columns import Columns
from gymwright.tasks.data.hub_reader import HubData
from gymwright.tasks.data.options import DataOptions
from gymwright.tasks.data.pins import line_of, pinned
from gymwright.tasks.data.problems import Problem, problem_of
from gymwright.tasks.data.records import BadData, LeftOut, Record, naming_file
from gymwright.tasks.index_cache import IndexCache, file_stamp
from gymwright.utils.cache import cache_folder

logger = logging.getLogger(__name__)

MIN_CACHED_BYTES = 2**20
MAX_SPLITS = 32
MAX_NAMED = 5
MAX_CHECKED = 20_000
MAX_FORMULAS_CHECKED = 200
"""A formula takes a hundred times as long to check. Later keys are checked when they are first played."""

_READERS = {".csv": csv_reader, ".tsv": csv_reader, ".parquet": parquet_reader}


def records_of(file: Path, columns: Columns) -> Generator[Record, None, None]:
    """Yield the records of a file, in the format that its suffix names."""
    yield from _READERS.get(file.suffix.lower(), json_reader).read(file, columns)


class Tally:
    """Counts some rows, and remembers the first few."""

    def __init__(self) -> None:
        self.count, self._named = 0, list[str]()

    def add(self, place: str) -> None:
        self.count += 1
        self._named += [place][: MAX_NAMED - len(self._named)]

    def __str__(self) -> str:
        return "; ".join(self._named) + (f"; and {self.count - MAX_NAMED} more" * (self.count > MAX_NAMED))


class Index:
    """A data set's problems, with 8 bytes of memory for each.

    It is a copy, so saving the file again in the middle of a run changes nothing. Making one blocks, and
    raises `DeclarationError` if the data is malformed or cannot be graded.
    """

    def __init__(self, source: Path | HubData, options: DataOptions) -> None:
        self.offsets: dict[str, array[int]] = {}
        """For each split, where each of its problems starts in the copy."""
        self.kinds: dict[str, int] = defaultdict(int)
        self.has_reference = False
        self._source, self._options = source, options
        self._left_out: dict[str, Tally] = defaultdict(Tally)
        self._flawed, self._unsuited = Tally(), Tally()
        self._verifiers: dict[str, int] = {}
        with naming_file(source):
            cache = _cache_of(source, options)
            if found := cache and cache.load():
                self._copy, state = found
                vars(self).update(state)
            else:
                self._copy = tempfile.TemporaryFile(dir=_roomy_folder())  # noqa: SIM115
            weakref.finalize(self, self._copy.close)
            if not found:
                self._build()
        self.sizes = {split: len(offsets) for split, offsets in self.offsets.items()}
        self._report()
        if cache and not found:
            cache.save({name: value for name, value in vars(self).items() if name != "_copy"}, self._copy)

    def _build(self) -> None:
        digest, written, is_chosen = hashlib.sha256(), 0, bool(self._options.verifier)
        columns: Columns = Columns(self._options, partial(self._records, Columns(self._options)))
        for record in self._records(columns):
            try:
                row = columns.read(record)
                problem = problem_of(record, row, self._options)
            except RecursionError:
                raise BadData(f"{record.place}: it nests too deep") from None
            except LeftOut as why:
                self._left_out[str(why)].add(record.place)
                continue
            if (split := str(row.split).strip().lower() if row.split else "train") not in self.offsets:
                if len(self.offsets) == MAX_SPLITS:
                    raise BadData(
                        f"{record.place}: the column 'split' has over {MAX_SPLITS} values; rename it"
                    )
                self.offsets[split] = array("Q")
            self._check(record, problem)
            kind, line = pinned(problem, is_chosen=is_chosen)
            digest.update(split.encode(errors="replace") + line)
            self.offsets[split].append(written)
            written += self._copy.write(line if kind == problem.verifier else line_of(*problem[:3]))
            self.kinds[kind] += 1
            self.has_reference = self.has_reference or problem.reference is not None
        self._copy.flush()
        self.digest = digest.hexdigest()

    def problem(self, split: str, index: int) -> Problem:
        """Read one problem from the copy."""
        offset, size = self.offsets[split][index], 4096
        while b"\n" not in (data := os.pread(self._copy.fileno(), size, offset)):
            size *= 16
        return Problem(*json.loads(data.partition(b"\n")[0]))

    def _records(self, columns: Columns) -> Iterator[Record]:
        if isinstance(self._source, HubData):
            return self._source.read(columns)
        return records_of(self._source, columns)

    def _check(self, record: Record, problem: Problem) -> None:
        """Check a problem's key, and note it if it fails."""
        verifier = problem.verifier
        count = self._verifiers[verifier] = self._verifiers.get(verifier, 0) + 1
        is_formula = verifier == "math"
        if is_formula and count == 1:
            try:
                require_extra("math", "math_verify")
            except GymwrightError as error:
                raise BadData(f"{record.place}: its answer is a formula, and {error}") from None
        if verifier == "text" and (why := problem.unsuited(self._options)):
            self._unsuited.add(f"{record.place}: {why}")
        elif count <= (MAX_FORMULAS_CHECKED if is_formula else MAX_CHECKED) and (why := problem.key_flaw()):
            self._flawed.add(f"{record.place}: {why}")

    @property
    def left_out(self) -> list[Exclusion]:
        """The rows that are not tasks, by the reason."""
        return [Exclusion(str(rows), f"each {why}", rows.count) for why, rows in self._left_out.items()]

    def _report(self) -> None:
        """Warn of the rows that give no rewards, or raise `DeclarationError` if too few rows do."""
        source, total = self._source, sum(self.sizes.values())
        left_out = [f"{rows.count} left out, as each {why} ({rows})" for why, rows in self._left_out.items()]
        if not total:
            raise DeclarationError("; ".join([f"{source} holds no questions", *left_out]))
        if self._unsuited.count > total / 2:
            function, text = (
                self._options.as_suffix(f"verifier={each}") for each in ("file.py:function", "text")
            )
            raise DeclarationError(
                f"{source}, {self._unsuited}. Text cannot be matched with that. Give the rows tests, "
                f"or add {function} to the target; or {text} if a reply must match word for word"
            )
        if self._flawed.count == total:
            raise DeclarationError(f"{source}, {self._flawed}")
        for line in left_out:
            logger.warning("%s: of its rows, %s", source, line)
        for rows in (self._unsuited, self._flawed):
            if rows.count:
                logger.warning(
                    "%s: %d keys fail their check, and give no rewards: %s", source, rows.count, rows
                )


def _cache_of(source: Path | HubData, options: DataOptions) -> IndexCache | None:
    """Return the cache of a large file as it is now, which no longer matches once the file changes."""
    if isinstance(source, HubData) or source.stat().st_size < MIN_CACHED_BYTES:
        return None
    return IndexCache(source, options, stamp) if (stamp := file_stamp(source)) else None


def _roomy_folder() -> Path | None:
    """Return the cache's folder if it is writable, because the temporary folder may be in memory."""
    return cache_folder() if cache_folder().is_dir() and os.access(cache_folder(), os.W_OK) else None
