"""The objects that TRL pools, resets and calls tools on, and the factory that makes them."""

import functools
import logging
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakSet

from gymwright.core.episode import BROKEN, OVER
from gymwright.core.errors import EnvironmentFailure
from gymwright.core.logs import WarnOnce
from gymwright.core.messages import (
    JSONObject,
    Message,
    TextBlock,
    ToolCallBlock,
    ToolResultBlock,
    strip_reasoning,
)
from gymwright.core.outcome import Graded, Invalid, Outcome
from gymwright.core.tools import ListToolsOutput, Refusal, TerminalToolSpec, ToolSpec
from gymwright.core.world import TaskRef
from gymwright.distributed import ranks
from gymwright.formats.openai_chat import read_messages
from gymwright.formats.turns import written_text
from gymwright.harness import Step
from gymwright.rollouts.batch import LocalRollout
from gymwright.rollouts.connection import Connection, FinalRollout
from gymwright.trl.binding import tool_methods
from gymwright.trl.opener import NO_PROMPT, Content, GroupOpener, Opened
from gymwright.utils.background import background

Completion = str | Sequence[Mapping[str, Any]]


class Adapter:
    """Plays one rollout at a time.

    TRL takes every public method but `reset` for a tool, so those that our own code calls are underscored.
    """

    def __init__(self, factory: "AdapterFactory") -> None:
        self._factory, self._connection = factory, factory.connection
        self._clear()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.outcome or 'no outcome yet'}>"

    def reset(
        self,
        /,
        *,
        task_index: int = 0,
        task_split: str | None = None,
        task_spec: JSONObject | None = None,
        **row: Any,
    ) -> Content:
        """Open an episode of this task, and return its prompt. A failure makes the rollout invalid."""
        split = task_split or self._connection.options.split
        if split != "train" and not task_split and "prompt" in row:
            self._connection.warn(
                'rows that name no split are played from %r; use the factory of the "train" spec', split
            )
        task = TaskRef(split, int(task_index)) if task_spec is None else task_spec
        return background().run(self._reset(task))

    @property
    def reward(self) -> float:
        """The floor until there is a reward, and NaN once invalid. If grading is due, reading this grades."""
        reward = background().run(self._read_reward())
        return math.nan if reward is None else reward

    @property
    def outcome(self) -> Outcome | None:
        """The rollout's outcome, or None while it runs."""
        if self._final:
            return self._final.rollout.outcome
        return self._opened.recorder.outcome if self._opened else None

    @property
    def finished(self) -> bool:
        """Whether a tool ended the episode."""
        return isinstance(self.outcome, Graded) and self.outcome.ended_by == "environment"

    def _clear(self) -> None:
        self.rewards: list[float | None] = []
        """The reward of each call."""
        self.metadata: list[dict[str, Any] | None] = []
        """The metadata of each call."""
        self.last_output = ""
        """The text of the last call's result."""
        self._opened: Opened | None = None
        self._final: FinalRollout | None = None
        """Set by the reward function that finalizes the batch."""
        self._is_counted = False
        self._calls = 0

    @property
    def _current(self) -> Opened:
        if self._opened is None:
            raise RuntimeError("call reset() first: no episode is open")
        return self._opened

    async def _reset(self, task: TaskRef | JSONObject) -> Content:
        self._release()
        self._clear()
        self._factory.unseen.add(self)
        opened = self._opened = await self._factory.opener.open(task)
        unbound = [t.name for t in opened.recorder.episode.tools if t.name not in self._factory.tool_names]
        if unbound and self._factory.needs_all_tools:
            cause = (
                "a task has tools that the model cannot call; list its index in `indices`, or use the harness"
            )
            opened.recorder.abandon(Invalid(f"{cause}: {', '.join(unbound)}", cause))
        elif unbound:
            self._connection.warn("a task has tools that the model cannot call (%s)", ", ".join(unbound))
        return NO_PROMPT if opened.prompt is None else opened.prompt

    def _call(self, name: str, arguments: JSONObject) -> Content:
        return background().run(self._run_tool(name, arguments))

    async def _call_async(self, name: str, arguments: JSONObject) -> Content:
        return await background().run_async(self._run_tool(name, arguments))

    async def _run_tool(self, name: str, arguments: JSONObject) -> Content:
        recorder = self._current.recorder
        self._calls += 1
        if self.outcome:
            return f"Error: {BROKEN if isinstance(self.outcome, Invalid) else OVER}"
        output = await recorder.call(name, arguments)
        if isinstance(output, Refusal) and output.finished:  # another call of the same turn ended it
            return f"Error: {OVER}"
        try:
            content = self._factory.opener.content_of(output.blocks) or "(no output)"
        except EnvironmentFailure as failure:
            recorder.abandon(failure.invalid)
            return f"Error: {BROKEN}"
        finally:
            if recorder.outcome:  # free its sandbox now, and not at the next reset
                self._connection.release(recorder.episode)
        if output.is_error and isinstance(content, str):
            content = f"Error: {content}"
        self.rewards.append(output.reward)
        self.metadata.append(None if output.metadata is None else dict(output.metadata))
        self.last_output = content if isinstance(content, str) else output.text
        return content

    async def _end(self, message: str = "") -> None:
        """Grade the episode unless it has ended, and close it."""
        recorder = self._current.recorder
        self._factory.opener.leave(recorder)
        if not recorder.outcome:
            await recorder.finish(message, "agent")
        await self._connection.release(recorder.episode)

    async def _hand_in(self, completion: Completion | None) -> LocalRollout | None:
        """End the rollout with the model's completion, for its batch to count. None if it is counted."""
        if self._is_counted:
            return None
        self._is_counted = True
        turns = (
            [{"role": "assistant", "content": completion or ""}]
            if isinstance(completion, str | None)
            else completion
        )
        shown = sum(turn["role"] == "tool" and turn.get("name") in self._factory.tool_names for turn in turns)
        if completion is not None and shown < self._calls:
            self._factory.warn_of_length(
                "a tool ran, but its result did not fit in max_completion_length, so the model never saw it "
                "and its rollout ended there. Raise max_completion_length, or shorten the results."
            )
        answer, (task, recorder, prompt) = read_messages(turns), self._current
        has_last_word = turns and turns[-1]["role"] == "assistant" and not turns[-1].get("tool_calls")
        if has_last_word and recorder.episode.info.takes_whole_turns:
            await self._end(written_text(answer[-1]))
        else:
            await self._end(strip_reasoning(answer[-1].text).strip() if has_last_word else "")
        recorder.add_messages(*recorder.episode.messages, *answer)
        recorder.rollout.no_tokens = (
            "TRL's own tool loop gives a reward function no mask; train with the harness"
        )
        return LocalRollout(self._connection, task, recorder.rollout, answer, lacks_prompt=prompt is None)

    def _release(self) -> None:
        """Close and count a rollout that no reward function of ours has handed in."""
        if self._opened and not self._is_counted:
            recorder, self._is_counted = self._opened.recorder, True
            self._factory.opener.leave(recorder)
            self._connection.release(recorder.episode)
            self._connection.monitor.record([recorder.outcome or Graded(0)], recorder.rollout.reward)

    def _close(self) -> None:
        """End the episode, as the method of this name on TRL's own adapter does."""

        async def close() -> None:
            if self._opened:
                await self._end()
                self._release()

        background().run(close())

    async def _read_reward(self) -> float | None:
        connection = self._connection
        if self._opened is None:
            await connection.gym()
            return connection.monitor.floor
        if is_due := self.outcome is None and self._opened.recorder.episode.grading_due:
            connection.warn(
                "reading `reward` graded an episode without the model's final message; if the grader needs "
                "it, wrap your reward function in gymwright.trl.guarded"
            )
        if is_due or self.outcome:
            await self._end()
        if connection.scores_groups and not self._is_counted:
            connection.warn(
                "`reward` lacks its group score unless your function is wrapped in gymwright.trl.guarded"
            )
        return self._reward_now()

    def _reward_now(self) -> float | None:
        """Return the reward as things stand, or None if the rollout is invalid."""
        if self._final:
            return self._final.reward
        if isinstance(self.outcome, Invalid):
            return None
        # A batch that is scored one rollout at a time must have its floor before the first is read.
        unseen = list(self._factory.unseen)
        self._factory.unseen -= [adapter for adapter in unseen if adapter.outcome]
        earned = [each for adapter in unseen if (each := adapter._earned) is not None]
        self._connection.monitor.record(lowest=min(earned, default=None))
        return self._connection.monitor.floor if self._earned is None else self._earned

    @property
    def _earned(self) -> float | None:
        """What the rollout has earned, or None if that is nothing, or is not known until it is graded."""
        if self.outcome:
            return (
                self.outcome.reward if isinstance(self.outcome, Graded) and not self.outcome.floored else None
            )
        episode = self._opened.recorder.episode if self._opened else None
        return episode.reward_so_far if episode and not episode.grading_due else None


class ScoringAdapter(Adapter):
    """An adapter that scores itself, for AsyncGRPOTrainer, whose reward functions get no environments."""

    def get_reward(self) -> float | None:
        """Grade and close the episode, and return its reward, or None if it is invalid."""

        async def score() -> float | None:
            await self._end()
            self._release()
            return self._reward_now()

        is_new, reward = not self._is_counted, background().run(score())
        task, recorder, _ = self._current
        if is_new and isinstance(task, TaskRef) and (log := self._connection.options.log):
            recorder.add_messages(*recorder.episode.messages, *_turns_of(recorder.rollout.steps))
            recorder.rollout.no_tokens = "TRL gives `get_reward` neither the model's text nor its tokens"
            log.add_alone(self._connection, task, FinalRollout(recorder.rollout, None, reward))
        return reward


def _turns_of(steps: Sequence[Step]) -> Iterator[Message]:
    """Yield a transcript with one call to a turn, for a rollout of which only the steps are known."""
    for number, step in enumerate(steps):
        call = ToolCallBlock(id=f"call_{number}", name=step.tool or "", input=step.input)
        result = ToolResultBlock(
            tool_call_id=call.id, blocks=[TextBlock(text=step.output)], is_error=step.is_error
        )
        yield from (Message(role="assistant", blocks=[call]), Message(role="user", blocks=[result]))


class AdapterFactory:
    """TRL's `environment_factory`. Unlike a closure or a generated class, it can be pickled."""

    def __init__(
        self,
        connection: Connection,
        tools: ListToolsOutput,
        base: type[Adapter],
        concurrent: bool,
        images: bool | None,
        needs_all_tools: bool,
    ) -> None:
        self.connection, self.needs_all_tools = connection, needs_all_tools
        self._arguments = (connection, tools, base, concurrent, images, needs_all_tools)
        bound = list(tools.tools)
        # `get_reward` sees neither the final message nor the group, and its trainer shows no images.
        if issubclass(base, ScoringAdapter):
            bound, images = [*bound, *_as_plain_tool(tools.terminal_tool)], False
        self.tool_names = {tool.name for tool in bound}
        self.opener = GroupOpener(connection, concurrent=concurrent, images=images is not False)
        self.unseen = WeakSet[Adapter]()
        """The adapters whose final reward the floor does not yet take into account."""
        self.warn_of_length = WarnOnce(logging.getLogger("gymwright.trl.length"))  # can be silenced alone
        self._images = images
        methods = tool_methods(bound, dir(ScoringAdapter(self)), is_async=concurrent)
        self._adapter_class: type[Adapter] = type(base.__name__, (base,), methods)

    def __reduce__(self) -> tuple[Any, ...]:
        return AdapterFactory, self._arguments

    def __call__(self) -> Any:
        """Return an `Adapter` with one more method for each tool."""
        if "transformers.trainer" in sys.modules:
            _trainer_callback().wait_for_trainer(self)
        return self._adapter_class(self)

    def fit_to(self, config: Any, processor: Any) -> None:
        """Take from a trainer whether its model sees images, and how much of a batch is this rank's."""
        if self._images is None:  # an image would crash a text-only model
            self.opener.images = hasattr(processor, "image_processor")
        if ranks.count() > 1:
            self.opener.part_size = config.generation_batch_size // ranks.count()


@functools.cache
def _trainer_callback() -> Any:
    """Return the callback that fits factories to their trainer, of which TRL tells a factory nothing.

    GRPOTrainer's constructor makes an adapter before it collects its callbacks. So a factory that has just
    made one adds this to the default callbacks, and it takes itself out again once it has been called.
    """
    from transformers.trainer import DEFAULT_CALLBACKS, TrainerCallback

    class FitFactories(TrainerCallback):  # type: ignore[misc]
        def __init__(self) -> None:
            self.waiting = WeakSet[AdapterFactory]()

        def wait_for_trainer(self, factory: AdapterFactory) -> None:
            self.waiting.add(factory)
            if self not in DEFAULT_CALLBACKS:
                DEFAULT_CALLBACKS.append(self)

        def on_init_end(self, args: Any, *_: Any, processing_class: Any, **__: Any) -> None:
            if hasattr(args, "generation_batch_size"):
                for factory in self.waiting:
                    factory.fit_to(args, processing_class)
            self.stop_waiting()

        def stop_waiting(self, *_: Any, **__: Any) -> None:
            self.waiting.clear()
            if self in DEFAULT_CALLBACKS:
                DEFAULT_CALLBACKS.remove(self)

        # A trainer makes more adapters as it runs, which is no sign that another trainer is coming.
        on_step_end = on_evaluate = stop_waiting

    return FitFactories()


def _as_plain_tool(terminal: TerminalToolSpec | None) -> list[ToolSpec]:
    if not terminal:
        return []
    answer = {"type": "string", "description": "Your final answer."}
    schema = {"properties": {terminal.arg: answer}, "required": [terminal.arg]} if terminal.arg else None
    return [ToolSpec(name=terminal.name, description=terminal.description, input_schema=schema)]
