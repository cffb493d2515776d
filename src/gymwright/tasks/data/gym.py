"""A data set as a Gym. Each task is one question with one reply and no tools."""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gymwright.authoring.importing import import_file, no_such_file
from gymwright.authoring.tools import no_such_tool
from gymwright.core.errors import GymwrightError, UnknownTask, Unsupported
from gymwright.core.gym import AuditHints, Gym, Split
from gymwright.core.messages import SUPPORTED_MESSAGE_BLOCK_TYPES, JSONObject
from gymwright.core.tools import ListToolsOutput, ToolCall, ToolOutput
from gymwright.core.world import EpisodeRequest, GymInfo, Opening, TaskRef, World
from gymwright.grading import Item, Rubric, Submission
from gymwright.grading.check import CheckFailed, Checks, shortfall
from gymwright.grading.world import ObservableWorld, RubricWorld
from gymwright.sandbox.packing import digest_of, fingerprint
from gymwright.tasks.data.generated import Generator
from gymwright.tasks.data.hub_reader import HubData
from gymwright.tasks.data.index import Index
from gymwright.tasks.data.options import DataOptions
from gymwright.tasks.data.problems import Problem, RowFunction
from gymwright.tasks.text import gym_name
from gymwright.utils.concurrency import run_in_thread


class QuestionGym(Gym):
    """A Gym of questions. A task gives its question and its row, and its answer never leaves the process."""

    def __init__(self, name: str, options: DataOptions) -> None:
        self.options, self._checks = options, Checks()
        self._loading = asyncio.Lock()
        self._sizes: Mapping[str, int] | None = None
        self.info = GymInfo(gym_name(name) or "data", grades_at_end=True, has_reference=True)

    @abstractmethod
    def load(self) -> Mapping[str, int]:
        """Get the problems ready, complete `info`, and return the size of each split. Runs in a thread."""

    @abstractmethod
    async def problem(self, split: str, index: int) -> Problem:
        """Return a problem that exists."""

    def rubric_of(self, problem: Problem) -> Rubric:
        """Return a problem's rubric, whose one item checks the answer."""
        return Rubric(Item("answer", problem.check(self.options.tolerance)))

    async def connect(self) -> None:
        await self._split_sizes()

    async def close(self) -> None:
        await self._checks.aclose()

    async def splits(self) -> list[Split]:
        return [Split.named(name) for name in sorted(await self._split_sizes(), key="train".__ne__)]

    async def num_tasks(self, split: str) -> int:
        await self.check_split(split)
        return (await self._split_sizes())[split]

    async def task(self, split: str, index: int) -> JSONObject:
        return (await self.find(TaskRef(split, index)))[0]

    async def tools(self) -> ListToolsOutput:
        return ListToolsOutput(tools=[], message_block_types=SUPPORTED_MESSAGE_BLOCK_TYPES)

    async def audit_hints(self, split: str, index: int) -> AuditHints:
        return AuditHints(is_local=True)

    def world(self, request: EpisodeRequest) -> World:
        return RubricWorld(partial(_Question, self, request.task), has_reference=True)

    async def find(self, asked: TaskRef | JSONObject) -> tuple[JSONObject, Problem]:
        """Return a task and its problem. Raises `UnknownTask` if there is no such row or question."""
        split, row = asked if isinstance(asked, TaskRef) else (asked.get("split"), asked.get("row"))
        if not (isinstance(split, str) and isinstance(row, int)):
            raise UnknownTask(f"a task of {self.info.name} has a split and a row; this is {asked!r:.200}")
        row = await self.locate(split, row)
        problem = await self.problem(split, row)
        if not isinstance(asked, TaskRef) and asked.get("question", problem.question) != problem.question:
            raise UnknownTask(f"row {row} of {self.info.name} has another question")
        return {"split": split, "row": row, "question": problem.question}, problem

    async def check_task(self, task: JSONObject, problem: Problem, rubric: Rubric) -> None:
        """Raise `CheckFailed` if a task's key fails its check, or its reference does not earn full marks."""
        name, remedy = f"task {task['row']} of {self.info.name}", "Correct that row, or remove it"

        async def play_reference() -> None:
            submission = Submission(problem.reference or "", is_reference=True, is_control=True)
            if why := shortfall(await rubric.grade(submission), 1):
                raise CheckFailed(name, why, remedy)

        if problem.details is None:
            flaw = await run_in_thread(problem.key_flaw) if problem.verifier == "math" else problem.key_flaw()
            if why := problem.unsuited(self.options) or flaw:
                raise CheckFailed(name, why, remedy)
        elif problem.reference and (
            failure := await self._checks.failure(f"{task['split']} {task['row']}", play_reference)
        ):
            raise failure

    async def _split_sizes(self) -> Mapping[str, int]:
        if self._sizes is None:
            async with self._loading:
                if self._sizes is None:
                    self._sizes = await asyncio.to_thread(self.load)
        return self._sizes


class DataGym(QuestionGym):
    """The Gym of a data file, or of a data set on the Hugging Face Hub."""

    def __init__(self, source: Path | HubData, options: DataOptions) -> None:
        if isinstance(source, Path) and not source.is_file():
            raise GymwrightError(no_such_file(source))
        super().__init__(source.stem if isinstance(source, Path) else Path(source.name).name, options)
        self._source = source.absolute() if isinstance(source, Path) else source
        self._function: Callable[[str, JSONObject], Any] | None = None
        self._grader: list[Any] = [options.tolerance]
        if options.function:
            file, name = options.function
            self._function = getattr(import_file(file), name, None)
            if not callable(self._function):
                raise GymwrightError(f"{file} has no function {name!r}; define {name}(reply, row)")
            self._grader = [name, fingerprint(file)]

    def __reduce__(self) -> tuple[Any, ...]:
        return DataGym, (self._source, self.options)

    def load(self) -> Mapping[str, int]:
        self._index = index = Index(self._source, self.options)
        digest = digest_of([index.digest, *self._grader, self.options.answer_format])
        self.info = replace(self.info, digest=digest, has_reference=index.has_reference)
        self.left_out = index.left_out
        return index.sizes

    async def problem(self, split: str, index: int) -> Problem:
        return self._index.problem(split, index)

    async def task_digest(self, split: str, index: int) -> str | None:
        _, problem = await self.find(TaskRef(split, index))
        return digest_of([problem, *self._grader, self.options.answer_format])

    def rubric_of(self, problem: Problem) -> Rubric:
        if not self._function:
            return super().rubric_of(problem)
        return Rubric(Item("answer", RowFunction(self._function, problem.details)))

    async def pins(self) -> dict[str, dict[str, dict[str, str]]]:
        """Return what a lock records.

        It covers what was read, so saving the file in another format is no drift.
        """
        await self.connect()
        return {
            self.info.name: {
                "tasks": {"a question or an answer": self._index.digest},
                "rubric": {"a verifier": digest_of([self._index.kinds, *self._grader])},
            }
        }


class GeneratedGym(QuestionGym):
    """The Gym of one of Reasoning Gym's generators."""

    def __init__(self, name: str, settings: Mapping[str, str]) -> None:
        super().__init__(name, DataOptions())
        self._name, self._settings = name, settings

    def __reduce__(self) -> tuple[Any, ...]:
        return GeneratedGym, (self._name, self._settings)

    def load(self) -> Mapping[str, int]:
        self._generator = Generator(self._name, self._settings)
        self.info = replace(self.info, digest=self._generator.digest)
        return self._generator.sizes

    async def problem(self, split: str, index: int) -> Problem:
        question, answer, scorer = await asyncio.to_thread(self._generator.entry, split, index)
        return Problem(question, [] if answer is None else [str(answer)], "reasoning-gym", scorer)


class _Question(ObservableWorld):
    def __init__(self, gym: QuestionGym, asked: TaskRef | JSONObject) -> None:
        self._gym, self._asked = gym, asked

    async def find_rubric(self) -> Rubric:
        self.task, self._problem = await self._gym.find(self._asked)
        rubric = self._gym.rubric_of(self._problem)
        await self._gym.check_task(self.task, self._problem, rubric)
        return rubric

    async def start(self) -> Opening:
        return Opening(self._problem.messages(self._gym.options.answer_format), [])

    async def call(self, name: str, arguments: JSONObject) -> ToolOutput:
        return no_such_tool(name)

    async def reference(self) -> AsyncIterator[ToolCall | str]:
        if (reply := self._problem.reference) is None:
            raise Unsupported("this task has no reference")
        yield reply
