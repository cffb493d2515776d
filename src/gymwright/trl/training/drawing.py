"""The dataset of a run, which replaces a task that turns out to pass untouched when it is drawn."""

from collections.abc import Iterator, Mapping, Sequence
from random import Random
from typing import Any

from gymwright.audit.screening import UntouchedScreen
from gymwright.core.errors import GymwrightError
from gymwright.trl.dataset import Row, SignalSampler, dataset_of, drawn_dataset


def training_dataset(
    rows: Sequence[Row], sampler: SignalSampler | None, screens: Mapping[str, UntouchedScreen], config: Any
) -> Any:
    """Return the dataset to train on. `screens` holds each environment's, by its name in the mix.

    If a screen has tasks left to try, the data loader's workers are turned off in `config`, since the tasks
    must be played in this process.
    """
    if not any(screen.untried for screen in screens.values()):
        return sampler.dataset if sampler else dataset_of(rows)
    config.dataloader_num_workers, config.dataloader_persistent_workers = 0, False
    config.dataloader_prefetch_factor = None
    return drawn_dataset(len(rows), _ScreenedDraw(rows, sampler, screens, config.seed))


class _ScreenedDraw:
    """Chooses the rows of a batch, with another of the same environment for each that passes untouched.

    The trainer never sees such a task, so it costs no generation, and does not count as invalid.
    """

    def __init__(
        self,
        rows: Sequence[Row],
        sampler: SignalSampler | None,
        screens: Mapping[str, UntouchedScreen],
        seed: int,
    ) -> None:
        self._rows, self._sampler, self._screens, self._seed = rows, sampler, screens, seed

    def __call__(self, slots: Sequence[int]) -> list[Row]:
        chosen = self._sampler.draw(slots) if self._sampler else [self._rows[slot] for slot in slots]
        spares = [self._spares(slot, row["environment"]) for slot, row in zip(slots, chosen, strict=True)]
        while flawed := self._flawed(chosen):
            for place in flawed:
                chosen[place] = next(spares[place])
        return chosen

    def _flawed(self, rows: Sequence[Row]) -> list[int]:
        """Return the places of the rows whose tasks pass untouched."""
        passing = {
            name: screen.on_draw([row["task_index"] for row in rows if row["environment"] == name])
            for name, screen in self._screens.items()
        }
        return [place for place, row in enumerate(rows) if row["task_index"] in passing[row["environment"]]]

    def _spares(self, slot: int, name: str) -> Iterator[Row]:
        """Yield an environment's rows, and then raise `GymwrightError`.

        The order depends only on the slot, so ranks that share a group choose the same task.
        """
        own = [row for row in self._rows if row["environment"] == name]
        yield from Random(f"{self._seed}/{slot}").sample(own, len(own))
        raise GymwrightError(
            f"{name} has no task left to train on: all give full marks for doing nothing. "
            "Fix them, or pass --keep-flawed"
        )
