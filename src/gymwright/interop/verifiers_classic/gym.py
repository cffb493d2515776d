"""The Gym and the world of a classic environment. They run only in a host process; see `ClassicGym`."""

import asyncio
import json
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from gymwright.authoring.tools import no_such_tool
from gymwright.core.errors import DeclarationError, ToolError, UnknownTask
from gymwright.core.messages import (
    Block,
    JSONObject,
    ToolCallBlock,
    empty_reasoning,
    strip_reasoning,
    text_of,
)
from gymwright.core.outcome import Graded, GroupCandidate, GroupScore
from gymwright.core.tools import ToolOutput
from gymwright.core.world import EpisodeRequest, Opening, TaskRef, World
from gymwright.formats.openai_chat import read_content, read_tools, written_arguments
from gymwright.formats.openai_responses import read_prompt
from gymwright.formats.turns import WrittenCall
from gymwright.grading.blame import watch_model_requests
from gymwright.interop.gym import ForeignGym
from gymwright.interop.verifiers_classic import loading
from gymwright.interop.verifiers_classic.failures import Turn
from gymwright.interop.verifiers_classic.rewards import watch_rewards
from gymwright.interop.verifiers_classic.rollout import Options, Rollout, call_id, watch_tool_errors
from gymwright.interop.verifiers_release import module_name, release
from gymwright.interop.worlds import MAX_TURNS, WholeTurnWorld
from gymwright.sandbox.packing import digest_of

T = TypeVar("T")

KEPT_ROLLOUTS = 4096
"""How many graded rollouts are kept for `score_group`. One that is not among them is played again."""
_PLACE = "_place"
"""In a task whose row cannot be written as JSON, the row's split and index."""


class ClassicGym(ForeignGym):
    """A Gym that plays one classic environment, whose code all runs on the process's main thread.

    Verifiers installs signal handlers, and checkers such as Math-Verify time out by signal. On any other
    thread they raise, and many reward functions would catch that and give 0.
    """

    def load(self, main_loop: asyncio.AbstractEventLoop) -> None:
        """Load the environment. Call it on the main thread, which must then run `main_loop`."""
        if self.settings.data or self.settings.test_data:
            raise DeclarationError(
                "the environment has its own tasks; if it has a setting `data`, write env.data"
            )
        address, arguments = self.target.address, self.target.own_settings
        if not isinstance(zero_on_error := arguments.pop("zero_on_error", False), bool):
            raise DeclarationError(f"the setting zero_on_error takes true or false, not {zero_on_error!r}")
        self._verifiers, self._main_loop = loading.import_verifiers(address), main_loop
        self._loader = loading.find_loader(address)
        self._name = Path(address).stem if address.endswith(".py") else module_name(address)
        self.environment, self._rows = loading.load_environment(self._name, self._loader, arguments)
        package = self._loader.__module__.partition(".")[0]
        self.graded: dict[str, Rollout] = {}
        self._members = loading.members(self.environment)
        converses = any(map(loading.converses, self._members))
        self.options = Options(release() or (), package, converses, self.settings.show_errors, zero_on_error)
        self.requires_reasoning_tags = any(map(loading.requires_reasoning_tags, self._members))
        watch_rewards()
        watch_model_requests()
        for member in self._members:
            watch_tool_errors(member)

    async def _connect(self) -> None:
        self._splits = {split: _Tasks(split, rows, self.settings.tasks) for split, rows in self._rows.items()}
        first, *others = [read_tools(loading.declared_tools(member)) for member in self._members]
        info = str(next(iter(self._rows.values()))[0].get("info"))
        has_task_tools = any(tools != first for tools in others) or "oai_tools" in info or "tool_defs" in info
        self.shared_tools = [] if has_task_tools else first
        weights = [loading.weights(member) for member in self._members]
        self._describe(
            self._name,
            digest=self._digest(self._verifiers, self._loader),
            floor=min(sum(min(weight, 0.0) for weight in each) for each in weights),
            maximum=max(sum(max(weight, 0.0) for weight in each) for each in weights) or 1.0,
            grades_at_end=True,
            takes_whole_turns=True,
            converses=self.options.converses,
            scores_groups=any(map(loading.scores_groups, self._members)),
            has_task_tools=has_task_tools,
        )

    def world(self, request: EpisodeRequest) -> World:
        return _ClassicWorld(self, request.task)

    async def row(self, task: TaskRef | JSONObject) -> dict[str, Any]:
        """Return a copy of a task's row as the data set holds it, or raise `UnknownTask`."""
        if not isinstance(task, TaskRef):
            match task.get(_PLACE):
                case [str(split), int(index)]:
                    task = TaskRef(split, index)
                case _ if task.get("prompt"):
                    return dict(json.loads(json.dumps(dict(task))))
                case _:
                    raise UnknownTask(f"{self.info.name} has no such task: {task!r:.200}")
        index = await self.locate(*task)
        return dict(self._rows[task.split][index])

    async def on_main_thread(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the main thread's loop, and return its result."""
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._main_loop))


class _Tasks:
    """Presents the rows of a data set as JSON tasks."""

    def __init__(self, split: str, rows: Any, limit: int | None) -> None:
        self._split, self._rows, self._count = split, rows, min(len(rows), limit or len(rows))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> JSONObject:
        row = self._rows[index]
        task: dict[str, Any] = json.loads(
            json.dumps(row, default=lambda value: f"<{type(value).__name__}>"), parse_constant=str
        )
        return task if task == row else {**task, _PLACE: [self._split, index]}


class _ClassicWorld(WholeTurnWorld):
    def __init__(self, gym: ClassicGym, task: TaskRef | JSONObject) -> None:
        self._gym, self._task = gym, task
        self._rollout: Rollout | None = None
        self._is_over = False

    async def start(self) -> Opening:
        row = await self._gym.row(self._task)
        self._row_digest = digest_of(row)
        self._rollout = rollout = Rollout(self._gym.environment, row, self._gym.options)
        self.prompt = read_prompt(await self._gym.on_main_thread(rollout.start()))
        return Opening(self.prompt, rollout.tools)

    async def take_calls(self, text: str, calls: Sequence[WrittenCall]) -> list[ToolOutput]:
        assert self._rollout
        if not self._rollout.tools:
            return [no_such_tool(call.name) for call in calls]
        messages = await self._take(Turn(text, calls))
        blocks: dict[str, list[Block]] = {call_id(len(self._rollout.turns), n): [] for n in range(len(calls))}
        *_, last = blocks.values()
        for message in messages:  # what answers no call, such as a user's message, follows the last result
            blocks.get(message.get("tool_call_id", ""), last).extend(read_content(message.get("content")))
        errors = [text_of(each[:1]) in self._rollout.errors_shown for each in blocks.values()]
        return [
            ToolOutput(blocks=each, is_error=is_error, finished=self._is_over and each is last)
            for each, is_error in zip(blocks.values(), errors, strict=True)
        ]

    async def reply(self, text: str) -> ToolOutput:
        messages = await self._take(Turn(self.as_read(text)))
        blocks = [block for message in messages for block in read_content(message.get("content"))]
        return ToolOutput(blocks=blocks, finished=self._is_over)

    def as_read(self, text: str) -> str:
        return empty_reasoning(text) if self._gym.requires_reasoning_tags else super().as_read(text)

    async def grade(self, message: str, last_call: ToolOutput | None) -> Graded:
        """Play the final message, and then empty turns until the loop ends, and return what it scored."""
        rollout = self._rollout
        assert rollout
        if not self._is_over:
            await self.reply(message)
        while not self._is_over and len(rollout.turns) < MAX_TURNS:
            await self.reply("")
        if not self._is_over:
            await self._gym.on_main_thread(rollout.cut_off())
        graded = await self._gym.on_main_thread(rollout.grade())
        if self._gym.info.scores_groups:
            kept, key = self._gym.graded, self._key(rollout.turns)
            kept.pop(key, None)
            kept[key] = rollout
            if len(kept) > KEPT_ROLLOUTS:
                del kept[next(iter(kept))]
        return graded

    async def score_group(self, candidates: Sequence[GroupCandidate]) -> Sequence[GroupScore]:
        """Return what each rollout gains by being scored in this group, and not in a group of one."""
        found = [await self._graded(_turns_of(candidate)) for candidate in candidates]
        group = [rollout for rollout in found if rollout]
        changes = iter(await self._gym.on_main_thread(group[0].score_with(group)) if group else ())
        return [GroupScore(reward=next(changes) if rollout else 0) for rollout in found]

    async def close(self) -> None:
        if self._rollout:
            await self._gym.on_main_thread(self._rollout.close())

    async def _take(self, turn: Turn) -> list[dict[str, Any]]:
        assert self._rollout
        messages = await self._gym.on_main_thread(self._rollout.take(turn))
        self._is_over = messages is None
        return messages or []

    async def _graded(self, turns: Sequence[Turn]) -> Rollout | None:
        """Return the graded rollout that took these turns, or None if they crash the loop."""
        if kept := self._gym.graded.get(self._key(turns)):
            return kept
        replay = _ClassicWorld(self._gym, self._task)
        try:
            await replay.start()
            for turn in turns:
                if not replay._is_over:
                    await replay._take(turn)
            with suppress(ToolError):
                await replay.grade("", None)
                return replay._rollout
            return None
        finally:
            await replay.close()

    def _key(self, turns: Sequence[Turn]) -> str:
        """Return a digest of the row and the turns, which is the same with or without their reasoning."""
        said = [
            [strip_reasoning(turn.text).strip(), *([call.name, call.input] for call in turn.calls)]
            for turn in turns
        ]
        return digest_of([self._row_digest, [each for each in said if each != [""]]])


def _turns_of(candidate: GroupCandidate) -> list[Turn]:
    return [
        Turn(
            message.text,
            [
                WrittenCall(name=block.name, arguments=written_arguments(block))
                for block in message.blocks
                if isinstance(block, ToolCallBlock)
            ],
        )
        for message in candidate.messages
        if message.role == "assistant"
    ]
