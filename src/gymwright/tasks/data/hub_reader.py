"""A data set on the Hugging Face Hub, or in a folder with the same layout, through `datasets`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gymwright.core.errors import GymwrightError, needs_extra, one_line
from gymwright.tasks.data.columns import Columns
from gymwright.tasks.data.records import Record


@dataclass(frozen=True)
class HubData:
    """The target `hf:NAME`, with its settings."""

    name: str
    config: str | None = None
    split: str | None = None
    """One split, or a slice of it such as `test[:100]`, to use as `train`. By default, all are read."""
    revision: str | None = None

    def __str__(self) -> str:
        return f"hf:{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return HubData, (self.name, self.config, self.split, self.revision)

    @cached_property
    def splits(self) -> Mapping[str, Any]:
        """Each split's `Dataset`. This downloads them, and raises `GymwrightError` if that fails."""
        with needs_extra("hf"):
            import datasets

        try:
            loaded = datasets.load_dataset(self.name, self.config, split=self.split, revision=self.revision)
        except Exception as error:  # its errors have no common base
            remedy = "; add '#config=NAME' to the target" if "Config name is missing" in str(error) else ""
            raise GymwrightError(f"cannot load {self}: {one_line(error)}{remedy}") from error
        return {"train": loaded} if self.split else dict(loaded)

    def read(self, columns: Columns) -> Iterator[Record]:
        """Yield the records of each split."""
        with needs_extra("hf"):
            import datasets

        for split, rows in self.splits.items():
            labels = {
                name: kind for name, kind in rows.features.items() if isinstance(kind, datasets.ClassLabel)
            }
            for number, row in enumerate(rows, 1):
                # A class is stored as its number, and a hidden one as -1.
                row |= {
                    name: None if row[name] in (None, -1) else kind.names[row[name]]
                    for name, kind in labels.items()
                }
                yield Record(f"row {number} of {self.split or split}", row, split)
