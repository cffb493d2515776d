"""The agent loop: one for every Gym and every policy."""

import asyncio
import re
from typing import Any

from gymwright.core.episode import Episode
from gymwright.core.messages import (
    Blocks,
    ImageBlock,
    JSONObject,
    Message,
    TextBlock,
    ToolCallBlock,
    ToolResultBlock,
    strip_reasoning,
    user_turn,
    without_middle,
)
from gymwright.core.tools import ToolOutput
from gymwright.formats.openai_chat import MALFORMED
from gymwright.formats.turns import WHOLE_TURN, WholeTurn, split_output, written_text
from gymwright.harness.conversation import CUT_OFF, Conversation, HarnessSettings, prompt_too_long
from gymwright.harness.recorder import Recorder, record_episode
from gymwright.harness.rollout import Rollout, Stop
from gymwright.models import ContextFull, Policy, Reply

NUDGE = "Go on by calling a tool."

_ATTEMPTED_CALL = re.compile(r"<tool_call>|\[TOOL_CALLS\]|<function=|<\|python_tag\|>")


class Harness:
    """The agent loop: `await Harness(policy, max_turns=20).play(gym.open("train", 0))`.

    Its keywords are those of `HarnessSettings`.
    """

    def __init__(self, policy: Policy, **settings: Any) -> None:
        self.policy, self.options = policy, HarnessSettings.of(settings)

    @property
    def settings(self) -> JSONObject:
        """The policy's and the harness's settings, as they are stored with each rollout."""
        return {**self.policy.settings, "harness": self.options.model_dump()}

    async def play(self, episode: Episode, *, keep_state: bool = False) -> Rollout:
        """Start the episode, play it, close it, and return the rollout. `keep_state` takes snapshots."""
        return await record_episode(episode, self.settings, self._work, keep_state)

    async def _work(self, recorder: Recorder) -> None:
        await _Loop(recorder, self.policy, self.options).run()


class _Loop:
    def __init__(self, recorder: Recorder, policy: Policy, settings: HarnessSettings) -> None:
        self._recorder, self._episode, self._settings = recorder, recorder.episode, settings
        self._conversation = Conversation(recorder, policy, settings)
        self._conversation.restart([])
        if settings.system_prompt:
            self._conversation.add(Message(role="system", blocks=[TextBlock(text=settings.system_prompt)]))
        for message in self._episode.messages:
            blocks = [self._visible(block) for block in message.blocks]
            self._conversation.add(message.model_copy(update={"blocks": blocks}))
        self._prompt_length = len(self._conversation.context)

    async def run(self) -> None:
        with self._conversation.stopwatch.watching():
            while not self._episode.outcome:
                reply = await self._next_reply()
                if self._episode.outcome:  # the reference broke
                    self._recorder.abandon(self._episode.outcome)  # type: ignore[arg-type]
                elif isinstance(reply, str):
                    await self._recorder.finish("", reply)
                else:
                    await self._answer(reply)

    async def _next_reply(self) -> Reply | Stop:
        """Return the model's next turn, compacting if need be, or else the reason that there is none."""
        conversation, limit = self._conversation, self._settings.context_tokens
        while not conversation.spent_budget:
            try:
                if not (limit and conversation.size >= limit):
                    return await conversation.ask(self._episode.tools)
            except ContextFull as full:
                if not conversation.turns:
                    raise prompt_too_long(full) from full
            if not await self._compact():
                return "context"
        return conversation.spent_budget

    async def _compact(self) -> bool:
        if self._settings.compaction == "summary":
            return await self._conversation.summarize(self._prompt_length, self._episode.tools)
        return self._settings.compaction == "trim" and self._conversation.trim(self._prompt_length)

    async def _answer(self, reply: Reply) -> None:
        """Act on a turn: run its calls, point out a malformed one, or take it as the final message."""
        tools, is_whole = self._episode.tools, self._episode.info.takes_whole_turns
        text = written_text(reply.message) if is_whole else reply.message.text
        said = text if is_whole else strip_reasoning(text)
        if reply.calls:
            self._conversation.add(Message(role="user", blocks=await self._results(reply)))
        elif tools and not is_whole and (reply.problem or _ATTEMPTED_CALL.search(said)):
            why = CUT_OFF if reply.stop == "length" else reply.problem or "Check its form and its JSON."
            self._conversation.add(user_turn(f"Error: your tool call was not run. {why}"))
        elif self._episode.info.converses and said.strip():
            self._conversation.add(user_turn(self._shown(await self._recorder.say(text))))
        elif tools and self._settings.on_text == "nudge":
            self._conversation.add(user_turn(NUDGE))
        else:
            await self._recorder.finish(text, "tokens" if reply.stop == "length" else "agent")

    async def _results(self, reply: Reply) -> list[ToolResultBlock]:
        calls = reply.calls
        run = calls if self._settings.parallel_calls else calls[:1]
        is_whole = self._episode.info.takes_whole_turns and self._episode.tools
        if is_whole and not (turn := WholeTurn.of(reply.message, run)).is_plain_call:
            outputs = split_output(await self._recorder.call(WHOLE_TURN, turn.model_dump()), len(run))
        else:
            outputs = await asyncio.gather(*map(self._call, run))
        not_run = ToolOutput.of("This call was not run. Make one call at a time.", is_error=True)
        outputs += [not_run] * (len(calls) - len(run))
        return [
            ToolResultBlock(tool_call_id=call.id, blocks=self._shown(output), is_error=output.is_error)
            for call, output in zip(calls, outputs, strict=True)
        ]

    async def _call(self, call: ToolCallBlock) -> ToolOutput:
        if MALFORMED in (call.detail or {}):
            return ToolOutput.of("The arguments must be one valid JSON object.", is_error=True)
        return await self._recorder.call(call.name, call.input)

    def _shown(self, output: ToolOutput) -> Blocks:
        """Return an output as the model is shown it."""
        text = f"Error: {output.text}" if output.is_error else output.text
        images = [self._visible(block) for block in output.blocks if isinstance(block, ImageBlock)]
        if not text:
            return images or [TextBlock(text="(no output)")]
        return [TextBlock(text=without_middle(text, self._settings.max_output_characters)), *images]

    def _visible(self, block: Any) -> Any:
        is_hidden = isinstance(block, ImageBlock) and not self._settings.images
        return TextBlock(text="(image)") if is_hidden else block
