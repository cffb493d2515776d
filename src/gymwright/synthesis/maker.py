"""Tries candidates until a folder has enough tasks, and keeps those in which the audit finds nothing."""

import asyncio
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random

from gymwright.audit import AuditPlan, audit
from gymwright.core.errors import GymwrightError
from gymwright.models import Policy
from gymwright.runs import Store
from gymwright.sandbox import get_backend
from gymwright.synthesis.candidates import Candidate, Dropped, Planter, mined
from gymwright.synthesis.instructions import reworded
from gymwright.synthesis.journal import NOT_AUDITED, Entry, Journal, Kind
from gymwright.tasks.gym import FolderGym
from gymwright.tasks.options import TaskOptions
from gymwright.tasks.repair.folder import Runtime
from gymwright.tasks.repair.git import GitRepository
from gymwright.tasks.text import gym_name
from gymwright.utils import machine
from gymwright.utils.concurrency import gather_or_cancel

SHARES: dict[Kind, float] = {"bug": 0.55, "combined": 0.25, "commit": 0.2}
"""Each kind's share of the candidates that are tried, for as long as it has any."""
MAX_DRAWS = 200
MAX_COMBINED = 3


async def make_tasks(
    repository: GitRepository,
    name: str,
    folder: Path,
    count: int,
    runtime: Runtime,
    policy: Policy | None = None,
    watch: Callable[[int, int], None] = lambda *_: None,
) -> Journal:
    """Add tasks to a folder until it has `count`, or the repository gives no more, and return its journal.

    `policy` rewrites each instruction, and `watch` is told how many tasks there are. Raises `GymwrightError`
    if the project cannot be built or tested. The tasks that were finished stay, and a later call goes on.
    """
    journal, backend = Journal(folder := folder.absolute()), get_backend()
    if not (head := repository.commit(journal.head or "HEAD")):
        raise GymwrightError(
            f"{folder} was made from another repository" if journal.head else "it has no commit"
        )
    watch(len(journal.kept), count)
    if len(journal.kept) >= count:
        return journal
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".gymwright-") as scratch:
            planter = await Planter.of(repository, head, backend, runtime, Path(scratch, "latest"))
            commits = await asyncio.to_thread(mined, repository, head, backend, runtime)
            maker = _Maker(gym_name(name) or "task", journal, planter, commits, Path(scratch), policy)
            await gather_or_cancel(maker.work(count, watch) for _ in range(machine.cores()))
    except OSError as error:
        raise GymwrightError(f"cannot write {folder}: {error.strerror}") from error
    return journal


class _Maker:
    def __init__(
        self,
        prefix: str,
        journal: Journal,
        planter: Planter,
        commits: list[Candidate],
        scratch: Path,
        policy: Policy | None,
    ) -> None:
        self._prefix, self._journal, self._planter = prefix, journal, planter
        self._scratch, self._policy = scratch, policy
        self._mutations, self._random = planter.mutations(), Random(0)
        self._queues = {
            "commit": iter(commits),
            "bug": (planter.single(*each) for each in self._mutations.items()),
        }
        self._tried = Counter(entry.kind for entry in journal.entries.values())
        self._seen = {name.rpartition("-")[2] for name in journal.settled}
        self._running = 0

    async def work(self, count: int, watch: Callable[[int, int], None]) -> None:
        """Try candidates, one at a time, while the tasks that are kept or being tried are too few."""
        while len(self._journal.kept) + self._running < count and (candidate := self._next()):
            self._running += 1
            await self._try(candidate)
            self._running -= 1
            watch(len(self._journal.kept), count)

    def _next(self) -> Candidate | None:
        """Return an untried candidate of the kind that is furthest behind its share."""
        for kind in sorted(SHARES, key=lambda kind: self._tried[kind] / SHARES[kind]):
            for candidate in self._queues.get(kind) or self._combinations():
                if candidate.key not in self._seen:
                    self._seen.add(candidate.key)
                    self._tried[kind] += 1
                    return candidate
        return None

    def _combinations(self) -> Iterator[Candidate]:
        """Yield random sets of bugs that were kept, in different functions of one split."""
        keys = {entry.name.rpartition("-")[2]: entry for entry in self._journal.kept}
        kept = [(self._mutations[key], entry) for key, entry in keys.items() if key in self._mutations]
        for _ in range(MAX_DRAWS * (len(kept) > 1)):
            parts = dict(self._random.sample(kept, self._random.randint(2, min(MAX_COMBINED, len(kept)))))
            is_apart = len({mutation.function for mutation in parts}) == len(parts)
            if is_apart and len({entry.split for entry in parts.values()}) == 1:
                yield self._planter.combined(parts)

    async def _try(self, candidate: Candidate) -> None:
        entry = Entry(name=f"{self._prefix}-{candidate.key}", kind=candidate.kind, head=self._planter.head)
        (folder := self._scratch / entry.name).mkdir()
        try:
            draft = await candidate.write(folder)
            entry.functions, entry.failing = sorted(draft.functions), list(draft.failing)
            entry.split = self._journal.split_for(draft.functions)
            if not entry.split:
                raise Dropped("it edits functions of both splits")
            report = await reworded(draft.report, draft.diff, self._policy) if self._policy else draft.report
            (folder / "instruction.md").write_text(f"{draft.opening}\n\n{report}\n", "utf-8", "replace")
            await self._audit(folder)
        except Dropped as dropped:
            entry.result, entry.details = dropped.why, dropped.details
            self._journal.add(entry)
            await asyncio.to_thread(shutil.rmtree, folder)
        else:
            self._journal.add(entry, folder)

    async def _audit(self, folder: Path) -> None:
        """Raise `Dropped` unless every check of the audit runs on a task, and finds nothing."""
        with Store(self._scratch / "audits") as store:
            async with FolderGym(folder, TaskOptions()) as gym:
                report = await audit(gym, store, AuditPlan(concurrency=2))
        for finding in report.findings:
            raise Dropped(f"the audit's {finding.check}", finding.summary)
        for check in report.checks:
            if check.status == "error":
                raise Dropped(NOT_AUDITED, f"{check.name}: {check.note}")
