"""A file that names the tasks worth training on."""

import json
import logging
import os
from collections import Counter
from pathlib import Path
from typing import Self

from pydantic import BaseModel, NonNegativeInt, ValidationError

from gymwright.core.errors import GymwrightError
from gymwright.core.world import GymInfo
from gymwright.runs.records import Run
from gymwright.runs.signal import Signal
from gymwright.tasks.text import read_text

logger = logging.getLogger(__name__)

FORMAT = 1


class Selected(BaseModel):
    digest: str | None = None
    split: str
    indices: list[NonNegativeInt]


class TaskSelection(BaseModel):
    format: int = FORMAT
    run: str | None = None
    environments: dict[str, Selected]

    @classmethod
    def read(cls, file: str | os.PathLike[str]) -> Self:
        try:
            content = json.loads(read_text(Path(file)))
            if isinstance(content, dict) and content.get("format", FORMAT) != FORMAT:
                raise GymwrightError(f"{file} has format {content['format']!r}; upgrade gymwright to read it")
            return cls.model_validate(content)
        except ValidationError as error:
            why = f"{'.'.join(map(str, error.errors()[0]['loc']))}: {error.errors()[0]['msg']}"
        except (OSError, ValueError, RecursionError) as error:
            why = getattr(error, "strerror", None) or str(error)
        raise GymwrightError(f"{file} is not a selection ({why}); gymwright signal --select writes one")

    @classmethod
    def from_signal(cls, signal: Signal, run: Run) -> Self:
        """The tasks that can teach."""
        environments = {}
        for name, played in run.environments.items():
            tasks = [task for task in signal.tasks if task.environment == name and task.kind == "can_teach"]
            if tasks:
                [(split, _)] = Counter(task.split for task in tasks).most_common(1)  # a training run has two
                indices = [task.task for task in tasks if task.split == split]
                environments[played.info.name] = Selected(
                    digest=played.info.digest, split=split, indices=indices
                )
        if not environments:
            raise GymwrightError(
                f"no task of run {run.id} can teach, so there is nothing to select; try a larger --group"
            )
        return cls(run=run.id, environments=environments)

    def of(self, info: GymInfo) -> Selected:
        if not (selected := self.environments.get(info.name)):
            raise GymwrightError(
                f"the selection is of {', '.join(self.environments)}, and not of {info.name}"
            )
        if selected.digest and info.digest and selected.digest != info.digest:
            logger.warning(
                "%s has changed since its tasks were selected, so they may be others now", info.name
            )
        return selected
