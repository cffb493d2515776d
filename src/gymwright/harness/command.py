"""Your own harness: an unmodified command-line agent, run inside the episode's sandbox."""

import asyncio
import json
import math
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from gymwright.core.episode import Episode
from gymwright.core.errors import DeclarationError, EnvironmentFailure, Unsupported, one_line
from gymwright.core.messages import JSONObject, flatten, strip_reasoning, text_of
from gymwright.core.outages import SessionLost
from gymwright.core.stopwatch import Stopwatch
from gymwright.harness import presets
from gymwright.harness.conversation import Conversation, HarnessSettings
from gymwright.harness.loop import Harness
from gymwright.harness.presets.support import PROMPT, GatewayInfo
from gymwright.harness.recorder import SUBMIT, Recorder, record_episode
from gymwright.harness.rollout import Agent, Rollout, Step, Stop
from gymwright.harness.task_tools import is_sandbox_tool, reports_error
from gymwright.models import Policy
from gymwright.sandbox import Selection, start_sandbox
from gymwright.sandbox.guest import HOME, Guest
from gymwright.sandbox.protocol import MAX_COMMAND_BYTES
from gymwright.sandbox.workspace import MAIN, Workspace, with_guest_files
from gymwright.tasks.world import CALL_SUBMIT
from gymwright.utils.concurrency import done_within, run_in_thread

if TYPE_CHECKING:
    from gymwright.harness.gateway import Gateway

DEFAULT_SECONDS = 3600
DEFAULT_CONTEXT_TOKENS = 128_000
CONTEXT_GROWTH = "context_growth"
"""In a policy's settings: how many tokens a trainer wants a context to gain before it is compacted."""

_POLL_SECONDS = 0.25
_SETTINGS = {"max_turns", "max_tokens", "max_seconds", "context_tokens"}


class CommandAgent:
    """A command-line agent, run in the episode's sandbox.

    The command finds its task in `$GYMWRIGHT_PROMPT`, and the policy at `$OPENAI_BASE_URL` and
    `$ANTHROPIC_BASE_URL`.

    Args:
        policy: What answers it.
        command: The name of a preset, such as `codex`, or shell text. When it ends, the work is handed in.
        files: A folder to show it at /opt/agent, read-only, such as one that it is installed in. By default
            a preset is installed into the cache.
        settings: The budgets and `context_tokens` of `HarnessSettings`. The rest are the agent's own.
    """

    def __init__(
        self, policy: Policy, command: str, files: str | os.PathLike[str] | None = None, **settings: Any
    ) -> None:
        self.policy, self.options = policy, HarnessSettings.of(settings)
        if others := settings.keys() - _SETTINGS:
            raise DeclarationError(
                f"{min(others)} is a setting of our own loop; a command-line agent takes only "
                f"{', '.join(sorted(_SETTINGS))}"
            )
        self._command, self._files, self._preset = command, files, presets.PRESETS.get(command)

    @property
    def settings(self) -> JSONObject:
        """The policy's settings, the command and its own settings, as they are stored with each rollout."""
        own = self.options.model_dump(include=_SETTINGS)
        version = {"version": self._preset.VERSION} if self._preset and not self._files else {}
        return {**self.policy.settings, "harness": {"command": self._command, **version, **own}}

    async def play(self, episode: Episode, *, keep_state: bool = False) -> Rollout:
        """Play as `Harness.play` does.

        Raises `Unsupported` if the episode's sandbox is on a server, and `GymwrightError` if a preset cannot
        be installed.
        """
        if self._preset and not self._files:
            files: Any = await run_in_thread(presets.installed, self._command)
        else:
            files = self._files
        with with_guest_files(files):
            return await record_episode(episode, self.settings, self._work, keep_state)

    async def _work(self, recorder: Recorder) -> None:
        from gymwright.harness.gateway import Gateway  # uvicorn is slow to import

        episode, conversation = recorder.episode, Conversation(recorder, self.policy, self.options)
        gateway = Gateway(recorder, conversation, self._preset.has_failed if self._preset else reports_error)
        prompt = instruction = text_of(flatten(episode.messages))
        if self._preset and gateway.tools.specs and not self._preset.HAS_MCP:
            raise EnvironmentFailure(
                f"{self._command} has no MCP client, so it cannot use this task's own tools"
            )
        starved = Stopwatch()  # apart, since a pause of the conversation's means an outage
        async with _workspace_for(episode) as workspace, aclosing(gateway.connections):
            url = f"http://127.0.0.1:{await workspace.listen(gateway.connections.accept)}"
            while True:
                info = GatewayInfo(url, gateway.key, self._context_tokens(prompt), bool(gateway.tools.specs))
                prompt = prompt.replace(CALL_SUBMIT, "", 1)  # its exit does that
                guest = self._guest(info, prompt)
                gateway.begin_run(instruction if episode.info.converses else prompt)
                stop, message = await self._run(gateway, conversation, starved, workspace, guest)
                if stop == "time" or gateway.over.done():
                    break
                await gateway.tools.record_own_calls()
                if workspace.steps_left() > 1:  # the environment answers with the next step's instruction
                    prompt = (await recorder.call(SUBMIT, {})).text
                elif stop == "agent" and episode.info.converses and strip_reasoning(message).strip():
                    await recorder.say(message)
                    prompt = _with_history(instruction, recorder.rollout.steps)
                else:
                    break
                if episode.outcome:
                    return
        await gateway.tools.record_own_calls()
        await recorder.finish(message, stop)

    def _context_tokens(self, prompt: str) -> int:
        """Return the size of the context that a preset is told it has."""
        known, first = self.policy.settings, self._preset and self._preset.PROMPT_TOKENS
        window: int = self.options.context_tokens or known.get("context_tokens") or DEFAULT_CONTEXT_TOKENS
        if self.options.context_tokens or not (first and (growth := known.get(CONTEXT_GROWTH))):
            return window
        # Presets compact when about three quarters of it are used.
        return min(window, int(first + len(prompt) // 3 + growth) * 4 // 3)

    def _guest(self, gateway: GatewayInfo, prompt: str) -> Guest:
        if self._preset:
            guest = self._preset.launch(gateway)
            prompt = "Task: " * prompt.lstrip().startswith("/") + prompt  # or it might be a slash command
        else:
            env = {"OPENAI_BASE_URL": gateway.openai_url, "OPENAI_API_BASE": gateway.openai_url}
            env |= {"ANTHROPIC_BASE_URL": gateway.url, "GYMWRIGHT_PROMPT_FILE": PROMPT}
            env |= dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), gateway.key)
            env |= {"GYMWRIGHT_MCP_URL": gateway.mcp_url} if gateway.has_tools else {}
            if len(prompt.encode(errors="replace")) <= MAX_COMMAND_BYTES:
                env["GYMWRIGHT_PROMPT"] = prompt.replace("\0", "")
            guest = Guest(self._command, env)
        return replace(guest, files={**guest.files, PROMPT.removeprefix(f"{HOME}/"): prompt})

    async def _run(
        self,
        gateway: "Gateway",
        conversation: Conversation,
        starved: Stopwatch,
        workspace: Workspace,
        guest: Guest,
    ) -> tuple[Stop, str]:
        """Run the command once, and return what ended it and its final message."""
        with starved.watching():
            running = asyncio.create_task(workspace.run_guest(guest))
        either: list[asyncio.Future[Any]] = [running, gateway.over]
        ending = asyncio.create_task(asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED))
        seconds = self.options.max_seconds or DEFAULT_SECONDS
        step_seconds = (workspace.step_seconds() or math.inf) - starved.paused
        try:
            stop: Stop = "agent"
            while stop == "agent" and not await done_within(ending, _POLL_SECONDS):
                if conversation.stopwatch.elapsed - starved.paused >= seconds:
                    stop = "time"
                elif gateway.tool_seconds - starved.paused >= step_seconds:
                    stop = "environment"
        finally:
            running.cancel()
            await asyncio.wait([running, ending])
        if gateway.over.done():
            if isinstance(why := gateway.over.result(), Exception):
                raise why
            return why, ""
        if stop == "agent" and gateway.is_held_up:
            raise SessionLost("the agent stopped waiting for its model during an outage")
        printed = "" if running.cancelled() else running.result()
        if not conversation.turns:
            reason = f"the agent ended without a reply from the model: {one_line(printed)[-500:]}"
            raise EnvironmentFailure(reason, "the agent never reached the model")
        return "context" if stop == "agent" and gateway.is_full else stop, gateway.final_message(printed)


def _with_history(instruction: str, steps: Sequence[Step]) -> str:
    """Return the prompt on which an agent goes on with a conversation. It has exited, and so forgotten it."""
    parts = [instruction, "This has happened since. Go on from there."]
    for step in steps:
        if step.tool is None:
            parts.append(f"You said: {strip_reasoning(step.input['text'])}\nReply: {step.output}")
        elif not step.outside:
            call = f"{step.tool} {json.dumps(step.input, ensure_ascii=False)}"
            parts.append(f"You called: {call}\nResult: {step.output}")
    return "\n\n".join(parts)


@asynccontextmanager
async def _workspace_for(episode: Episode) -> AsyncIterator[Workspace]:
    """Yield the episode's workspace, or else an empty sandbox from which the agent calls the task's tools."""
    if episode.workspace:
        yield episode.workspace
        return
    if any(tool.name == "bash" and is_sandbox_tool(tool) for tool in episode.tools):
        raise Unsupported(
            f"{episode.info.name}'s sandbox is on its server, where no agent can be started; load its tasks "
            "here, perhaps with --ray, or leave --agent out to play with our own loop"
        )
    async with await start_sandbox() as sandbox:
        yield Workspace({MAIN: sandbox}, Selection([]), ())


def agent_for(
    policy: Policy, settings: Mapping[str, Any], command: str | None, files: str | os.PathLike[str] | None
) -> Agent:
    """Return an agent that runs the command, or our own loop if there is no command."""
    if files and not command:
        raise DeclarationError("an agent's files need its command too; give --agent")
    return CommandAgent(policy, command, files, **settings) if command else Harness(policy, **settings)
