"""A training run's rollouts in a store, by step."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from gymwright.core.blocks import JSONObject
from gymwright.core.world import TaskRef
from gymwright.harness import Rollout
from gymwright.runs.origin import origin_of
from gymwright.runs.records import Place, Run
from gymwright.runs.secrets import Redactor
from gymwright.runs.store import Store
from gymwright.targets import Target

if TYPE_CHECKING:
    from gymwright.trl.source import Source


@dataclass
class TrainingLog:
    """One run, made at its first rollout. Give one to several specs for them to share it."""

    folder: str | os.PathLike[str] | None = None
    settings: JSONObject = field(default_factory=dict)
    named: Mapping[int, tuple[Target, Mapping[str, Any]]] = field(default_factory=dict, repr=False)
    """By its `id`, the target and options of a Gym that was loaded beforehand."""
    run: Run | None = None
    _names: dict[Target, str] = field(default_factory=dict, repr=False)
    _groups: int = 0

    async def add(
        self,
        source: "Source",
        task: TaskRef,
        step: int | None,
        rollouts: Sequence[Rollout],
        scores: Sequence[float | None] = (),
    ) -> None:
        """One group, with what `score_group` added to each."""
        gym, asked = await source.gym(), source.settings
        target, options = self.named.get(id(asked.target), (asked.target, {}))
        options = {
            **options,
            "env_name": asked.env_name,
            "api_key": asked.api_key,
            "author_key": asked.author_key,
        }
        redactor, spec = Redactor(asked.secrets, options), await gym.task(*task)
        group, self._groups = self._groups, self._groups + 1
        with Store(self.folder) as store:
            dense = asked.reward == "sum" if asked.reward else None
            self.run = self.run or store.new_run(
                "train", {}, redactor.clean({**self.settings, "dense": dense})
            )
            if asked.target not in self._names:
                taken = gym.info.name in self.run.environments
                self._names[asked.target] = name = gym.info.name + f"-{len(self._names)}" * taken
                self.run.environments[name] = origin_of(gym, target, options)
                store.save_run(self.run)
            name, seed, rows = self._names[asked.target], gym.seed_for(task, asked.seed), []
            for sample, rollout in enumerate(rollouts):
                place = Place(name, *task, group, sample, seed, step=step)
                rows.append(await asyncio.to_thread(store.add, self.run, place, spec, rollout, redactor))
            scored = [(row, score) for row, score in zip(rows, scores, strict=False) if score is not None]
            store.score_group([row for row, _ in scored], [score for _, score in scored])

    def finish(self) -> None:
        if self.run:
            with Store(self.folder) as store:
                store.save_run(self.run.model_copy(update={"finished": True}))
