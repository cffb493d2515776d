"""Gathering each check's results over the tasks. A flaw's rollout is stored as soon as it is found."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from statistics import median
from typing import Any, NamedTuple

from gymwright.audit.contract import Check, Flaw, Skip
from gymwright.audit.report import LEFT_OUT, CheckResult, Finding, Report
from gymwright.audit.stage import Stage
from gymwright.audit.trial import Trial
from gymwright.core.errors import GymwrightError
from gymwright.runs.records import Place, Run
from gymwright.runs.secrets import Redactor
from gymwright.runs.store import Store


class Noted(NamedTuple):
    finding: Finding
    is_warning: bool
    may_be_luck: bool


class Findings:
    def __init__(self, stage: Stage, store: Store, run: Run, redactor: Redactor) -> None:
        self.flaws: defaultdict[str, list[Noted]] = defaultdict(list)
        self._stage, self._store, self._run, self._redactor = stage, store, run, redactor
        self._applied: defaultdict[str, set[int]] = defaultdict(set)
        self._skips: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._errors: dict[str, str] = {}
        self._groups = count()

    async def note(self, check: Check, trial: Trial, result: Sequence[Flaw] | Exception) -> None:
        index = trial.index
        if isinstance(result, Skip):
            self._skips[check.name][str(result)] += 1
        elif isinstance(result, Exception):
            kind = "" if isinstance(result, GymwrightError) else f"{type(result).__name__}: "
            self._errors.setdefault(check.name, f"on task {index}: {kind}{result}")
        else:
            self._applied[check.name].add(index)
            for flaw in result:
                if trial.lead:
                    flaw = replace(flaw, summary=f"in a later step, {flaw.summary}")
                finding = await self._keep(check, index if flaw.task is None else flaw.task, flaw)
                self.flaws[check.name].append(Noted(finding, flaw.is_warning, flaw.may_be_luck))

    def report(self, checks: Sequence[Check], tasks: list[int], seconds: float) -> Report:
        stage, flaws = self._stage, [flaw for check in checks for flaw in self._settled(check)]
        return Report(
            run=self._run.id,
            environment=stage.gym.info.name,
            digest=stage.gym.info.digest,
            split=stage.plan.split,
            tasks=tasks,
            split_size=stage.size,
            is_partial=bool(stage.plan.only),
            checks=list(map(self._result, checks)),
            findings=[flaw.finding for flaw in flaws if not flaw.is_warning],
            warnings=[flaw.finding for flaw in flaws if flaw.is_warning],
            episodes=stage.episodes,
            seconds=seconds,
            median_grading_seconds=median(stage.grading_seconds) if stage.grading_seconds else None,
        )

    def _settled(self, check: Check) -> list[Noted]:
        """Its flaws. Those that may be luck are only warnings, unless nearly every task has one."""
        flaws = sorted(self.flaws[check.name], key=lambda flaw: flaw.finding.task)
        tried = len(self._applied[check.name])
        is_rare = len(flaws) <= 0.75 * tried or tried < min(3, self._stage.size)
        return [flaw._replace(is_warning=True) if flaw.may_be_luck and is_rare else flaw for flaw in flaws]

    def _result(self, check: Check) -> CheckResult:
        flaws, applied = self._settled(check), len(self._applied[check.name])
        note = next((why for why, _ in self._skips[check.name].most_common(1)), "" if applied else LEFT_OUT)
        status: Any = "warned" if flaws else "passed" if applied else "skipped"
        if check.name in self._errors:
            status, note = "error", self._errors[check.name]
        if not all(flaw.is_warning for flaw in flaws):
            status = "failed"
        return CheckResult(name=check.name, status=status, tasks=applied, note=self._redactor.clean(note))

    async def _keep(self, check: Check, index: int, flaw: Flaw) -> Finding:
        gym, split, number = self._stage.gym, self._stage.plan.split, None
        task = await gym.task(split, index)
        if rollout := flaw.rollout:
            place = Place(gym.info.name, split, index, next(self._groups), 0, self._stage.seed_of(index))
            named = rollout.model_copy(update={"settings": {**rollout.settings, "check": check.name}})
            row = await asyncio.to_thread(self._store.add, self._run, place, task, named, self._redactor)
            number = row.id
        return Finding(
            check=check.name,
            task=index,
            task_name=self._redactor.clean(name) if isinstance(name := task.get("name"), str) else None,
            summary=self._redactor.clean(flaw.summary),
            reward=rollout.reward if rollout else None,
            rollout=number,
            mend=check.mend,
        )
