"""An `Environment` class as a Gym."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, SupportsInt

from gymwright.authoring.declaration import Declaration, rubric_for
from gymwright.authoring.digest import source_digest, source_files
from gymwright.authoring.environment import Environment, overrides
from gymwright.authoring.settings import with_settings
from gymwright.authoring.world import EnvironmentWorld
from gymwright.core.episode import Episode
from gymwright.core.errors import DeclarationError, EnvironmentFailure, GymwrightError, one_line
from gymwright.core.gym import AuditHints, Candidate, Gym, Needs, Resources, Split
from gymwright.core.messages import JSONObject
from gymwright.core.tools import ListToolsOutput
from gymwright.core.world import EpisodeRequest, GymInfo, TaskRef, World
from gymwright.grading.check import CheckFailed, Checks, record_of, remember, shortfall
from gymwright.grading.control import play_control
from gymwright.grading.rubric import Rubric, warn_of_needs
from gymwright.grading.world import RubricWorld
from gymwright.sandbox.packing import digest_of
from gymwright.utils.concurrency import run_in_thread


class EnvironmentGym(Gym):
    """A Gym that plays an `Environment` class, with `settings` in place of its class attributes.

    Raises `DeclarationError` if the class cannot be played, or has no such setting.
    """

    def __init__(self, environment: type[Environment], settings: Mapping[str, str] | None = None) -> None:
        self._made_from = environment, dict(settings or {})
        self._environment = environment = with_settings(*self._made_from)
        self._declaration = Declaration.of(environment)
        self._splits = _splits_of(environment)
        self._trusts_passes: bool | None = None
        self._counts: dict[str, int] = {}
        self._counting = {split.name: asyncio.Lock() for split in self._splits}
        self.classes = [environment, *(environment.toolsets or ())]
        code = source_digest(self.classes)
        self._connected, self._checks = False, Checks()
        self.info = GymInfo(
            name=_name_of(environment),
            digest=digest_of([code, settings]) if code and settings else code,
            floor=float(environment.reward_floor),
            maximum=float(environment.reward_maximum),
            dense=environment.dense_rewards,
            grades_at_end=bool({"grade", "rubric"} & self._declaration.hooks),
            has_reference="reference" in self._declaration.hooks,
            scores_groups="score_group" in self._declaration.hooks,
            converses="respond" in self._declaration.hooks,
            has_task_tools="list_task_tools" in self._declaration.hooks,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return EnvironmentGym, self._made_from

    async def connect(self) -> None:
        """Make the first task's rubric, so that a mistake in it shows now and its judge is in the digest."""
        split = self._splits[0].name
        if self._connected or "rubric" not in self._declaration.hooks or not await self.num_tasks(split):
            return
        rubric = await self.rubric(await self.task(split, 0))
        assert rubric
        warn_of_needs(self.info.name, [rubric])
        digest = self.info.digest and digest_of([self.info.digest, rubric.digest])
        self._connected, self.info = True, replace(self.info, digest=digest)

    async def rubric(self, task: JSONObject) -> Rubric | None:
        """Return the rubric of a task, or None if the environment has none."""
        if "rubric" not in self._declaration.hooks:
            return None
        rubric: Rubric = await self._call_hook(rubric_for, self._environment, task, what="making a rubric")
        return rubric

    async def splits(self) -> list[Split]:
        return list(self._splits)

    async def num_tasks(self, split: str) -> int:
        if split not in self._counts:
            await self.check_split(split)
            async with self._counting[split]:  # so that a crowd of first episodes lists the tasks once
                if split not in self._counts:
                    self._counts[split] = await self._count(split)
        return self._counts[split]

    async def task(self, split: str, index: int) -> JSONObject:
        task = await self._call_hook(self._environment.get_task, split, await self.locate(split, index))
        if not hasattr(task, "keys"):  # as `dict` asks, which lets in a sqlite3.Row
            raise DeclarationError(
                f"{self._environment.__name__}.get_task must return a dict, not {type(task).__name__}"
            )
        return deepcopy(dict(task))  # an episode that edits its task must not change the next one's

    async def tasks(self, split: str, start: int | None = None, stop: int | None = None) -> list[JSONObject]:
        await self.num_tasks(split)  # refuses an unknown split
        tasks = await self._call_hook(self._environment.get_task_range, split, start, stop)
        return list(await run_in_thread(deepcopy, tasks))

    async def tools(self) -> ListToolsOutput:
        return self._declaration.listing

    async def audit_hints(self, split: str, index: int) -> AuditHints:
        ask = partial(self._call_hook, what="listing the candidates")
        given = await ask(self._environment.audit_candidates, await self.task(split, index))
        # A generator runs the author's code too.
        candidates = await ask(list, given) if isinstance(given, Iterable) else None
        if candidates is None or not all(isinstance(each, Candidate) for each in candidates):
            raise DeclarationError(
                f"{self._environment.__name__}.audit_candidates must give a list of Candidates"
            )
        sources = [file.read_text(errors="replace") for file in sorted(source_files(self.classes) or ())]
        return AuditHints(candidates, "\n".join(sources), is_local=True)

    async def needs(self, task: TaskRef | JSONObject) -> Needs:
        if not overrides(self._environment, "task_resources"):
            return Needs()
        spec = await self.task(*task) if isinstance(task, TaskRef) else task
        resources = await self._call_hook(
            self._environment.task_resources, spec, what="finding the resources"
        )
        if not isinstance(resources, Resources | None):
            raise DeclarationError(f"{self._environment.__name__}.task_resources must give Resources or None")
        return Needs(resources)

    def world(self, request: EpisodeRequest) -> World:
        check = partial(self._check, request) if request.checked and self.info.has_reference else None
        make = partial(self._make_world, request, check)
        if "rubric" not in self._declaration.hooks:
            return make()
        return RubricWorld(make, has_reference=self.info.has_reference, converses=self.info.converses)

    async def close(self) -> None:
        await self._checks.aclose()

    def _make_world(
        self, request: EpisodeRequest, check: Callable[[JSONObject], Awaitable[None]] | None
    ) -> EnvironmentWorld:
        return EnvironmentWorld(self._declaration, request, self.task, check)

    async def _check(self, request: EpisodeRequest, task: JSONObject) -> None:
        """Raise `CheckFailed` unless the reference of this sandboxed task earns full marks."""
        record = record_of(self.info.digest, task, request.dense)

        async def play() -> str | None:
            own = replace(request, task=task, checked=False)
            async with Episode(self.world(own), self.info, own, self._warn, queues=False) as episode:
                outcome, played = await play_control(episode, has_reference=True)
            return shortfall(outcome, self.info.maximum) if played else None

        async def check() -> None:
            # The digest does not cover data files, packages or images, so one remembered pass is tried again.
            is_remembered = bool(self.info.digest) and record.exists()
            if is_remembered and self._trusts_passes:
                return
            if await play() and (why := await play()):  # once may be a passing fault
                self._trusts_passes = False if is_remembered else self._trusts_passes
                raise CheckFailed(f"a task of {self.info.name}", why, "Fix its reference or its grader.")
            if is_remembered and self._trusts_passes is None:
                self._trusts_passes = True
            remember(record)

        if failure := await self._checks.failure(record.name, check):
            raise EnvironmentFailure.of(failure.invalid)

    async def _count(self, split: str) -> int:
        count = await self._call_hook(self._environment.num_tasks, split)
        if not isinstance(count, SupportsInt) or int(count) < 0:
            raise DeclarationError(
                f"{self._environment.__name__}.num_tasks must return a number from 0 up, not {count!r:.80}"
            )
        return int(count)

    async def _call_hook(
        self, hook: Callable[..., Any], *arguments: Any, what: str = "reading the tasks"
    ) -> Any:
        """Call the author's code off the event loop, and turn a crash into `EnvironmentFailure`."""
        try:
            return await run_in_thread(hook, *arguments)
        except GymwrightError:
            raise
        except (Exception, SystemExit) as error:
            cause = f"{what} of {self.info.name} raised {type(error).__name__}"
            raise EnvironmentFailure(f"{cause}: {error}", cause) from error


def as_gym(source: Gym | type[Environment]) -> Gym:
    """Return a Gym for an `Environment` class, or a Gym as it is. Raises `DeclarationError` otherwise."""
    if isinstance(source, Gym):
        return source
    if inspect.isclass(source) and issubclass(source, Environment):
        return EnvironmentGym(source)
    if any(base.__name__ == "Environment" for base in getattr(source, "__mro__", ())):
        raise DeclarationError(
            f"{source.__name__} extends another library's Environment; import gymwright's, "
            "or, if that library is openreward, give its file as the target"
        )
    raise DeclarationError(f"expected an Environment class or a Gym, not {source!r}")


def can_be_played(environment: type[Environment]) -> bool:
    """Return whether the class is a complete environment, rather than a base class or a broken one."""
    try:
        Declaration.of(environment)
    except DeclarationError:
        return False
    return True


def _name_of(environment: type[Environment]) -> str:
    if not isinstance(name := environment.name(), str):
        raise DeclarationError(f"{environment.__name__}.name must return a string, not {name!r:.80}")
    return name.lower()


def _splits_of(environment: type[Environment]) -> list[Split]:
    where = f"{environment.__name__}.list_splits"
    try:
        splits = environment.list_splits()
        if not isinstance(splits, str) and splits:
            return [Split.named(s) if isinstance(s, str) else Split.model_validate(s) for s in splits]
    except Exception as error:
        raise DeclarationError(f"{where}: {type(error).__name__}: {one_line(error)}") from error
    raise DeclarationError(f"{where} must return a list of at least one split")
