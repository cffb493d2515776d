"""What runs in a Ray actor, and the form in which its logs reach the driver."""

import asyncio
import logging
import os
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gymwright.cluster.tunnel import Packet, Tunnel
from gymwright.cluster.uploads import PickledGym, UploadReceiver
from gymwright.cluster.workspace import describe_workspace
from gymwright.core.episode import Episode
from gymwright.core.errors import EnvironmentFailure, GymwrightError, UnknownTask, Unsupported
from gymwright.core.gym import Gym
from gymwright.core.logs import TextFormatter
from gymwright.core.messages import JSONObject
from gymwright.core.outcome import Outcome
from gymwright.core.world import EpisodeRequest, Opening, TaskRef
from gymwright.sandbox import SandboxError, SandboxWrecked
from gymwright.sandbox.guest import Guest
from gymwright.sandbox.workspace import with_guest_files
from gymwright.version import __version__

LogLine = tuple[str, int, str]
"""The logger's name, the level and the text."""


class LogBuffer(logging.Handler):
    """Collects an actor's log records. They go back with its replies, so that the driver formats them."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[LogLine] = deque(maxlen=1000)
        self._masking = TextFormatter()
        logging.getLogger().addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        # The driver reports each failure itself, but has no traceback.
        if record.exc_info or record.exc_text or not record.name.startswith("gymwright.core"):
            self._lines.append((record.name, record.levelno, self._masking.masked_text_of(record)))

    def take(self) -> list[LogLine]:
        """Return the lines that were logged since the last call."""
        return [self._lines.popleft() for _ in range(len(self._lines))]


def replay_logs(lines: Iterable[LogLine]) -> None:
    """Log an actor's lines in this process, under their own loggers and levels."""
    for name, level, text in lines:
        logging.getLogger(name).log(level, "%s", text)


class ActorReply(NamedTuple):
    """The result of a call on an actor. An error is returned as a value, since Ray would wrap it."""

    value: Any = None
    outcome: Outcome | None = None
    error: Exception | None = None
    """An error that the driver's own episode must raise."""
    steps_left: int = 1
    step_seconds: float | None = None


class EpisodeHost:
    """The Ray actor. It holds Gyms by key, and their open episodes by name."""

    def __init__(self) -> None:
        self._gyms: dict[str, Gym] = {}
        self._episodes: dict[str, Episode] = {}
        self._tunnels: dict[str, Tunnel] = {}
        self._guests: dict[str, asyncio.Task[str]] = {}
        self._receiver = UploadReceiver()
        self._logs = LogBuffer()

    async def answer(self, method: str, *arguments: Any) -> tuple[Any, list[LogLine]]:
        """Call another method of this class, and return its result with the lines logged meanwhile."""
        return await getattr(self, method)(*arguments), self._logs.take()

    async def identify(self) -> tuple[str, str]:
        """Return the id of this actor's node, and the version of gymwright on it."""
        import ray

        return ray.get_runtime_context().get_node_id(), __version__

    async def receive(self, step: str, *arguments: Any) -> Any:
        """Call a method of `UploadReceiver` in a thread."""
        return await asyncio.to_thread(getattr(self._receiver, step), *arguments)

    async def load(
        self, key: str, pickled: PickledGym, folders: Mapping[str, str], variables: Mapping[str, str]
    ) -> ActorReply:
        """Make and connect a Gym, and reply with its digest.

        `folders` maps the driver's paths to this node's.
        """
        os.environ.update(variables)
        try:
            gym = await asyncio.to_thread(pickled.make, folders)
            await gym.connect()
        except GymwrightError as error:
            return ActorReply(error=GymwrightError(str(error)))
        self._gyms[key] = gym
        return ActorReply(gym.info.digest)

    async def unload(self, key: str) -> None:
        """Close the Gym that has this key, if it is loaded."""
        if gym := self._gyms.pop(key, None):
            await gym.close()

    async def open(
        self, key: str, name: str, request: EpisodeRequest, task: JSONObject, guest_files: str | None
    ) -> ActorReply:
        """Start an episode, and reply with its opening and its workspace's description.

        `task` is the task as the driver read it. Another process may list other tasks, or list them in
        another order.
        """
        gym = self._gyms[key]
        try:
            is_the_same = not isinstance(request.task, TaskRef) or await gym.task(*request.task) == task
        except GymwrightError:
            is_the_same = False
        episode = self._episodes[name] = gym.episode(request if is_the_same else replace(request, task=task))
        try:
            with with_guest_files(guest_files):
                await episode.start()
        except UnknownTask as error:
            return ActorReply(error=error)
        workspace = describe_workspace(episode.workspace) if episode.workspace else None
        return _reply(episode, (Opening(episode.messages, episode.tools, episode.terminal), workspace))

    async def act(self, name: str, method: str, arguments: Sequence[Any]) -> ActorReply:
        """Call a method of an episode, and reply with its result and any outcome."""
        episode = self._episodes[name]
        try:
            return _reply(episode, await getattr(episode, method)(*arguments))
        except Unsupported as error:
            return ActorReply(error=error)

    async def use_workspace(self, name: str, method: str, arguments: Sequence[Any]) -> ActorReply:
        """Call `save`, `restore` or `originals` on an episode's workspace."""
        try:
            return ActorReply(await getattr(self._episodes[name].workspace, method)(*arguments))
        except (SandboxError, SandboxWrecked) as error:
            return ActorReply(error=SandboxError(str(error)))

    async def listen(self, name: str) -> ActorReply:
        """Open a port in an episode's sandbox for its tunnel, and reply with the port's number."""
        workspace, tunnel = self._episodes[name].workspace, self._tunnels.setdefault(name, Tunnel())
        assert workspace
        return ActorReply(await workspace.listen(tunnel.add))

    async def take_packets(self, name: str) -> ActorReply:
        """Reply with the next packets of an episode's tunnel, or with none if it is closed."""
        return ActorReply(await self._tunnels[name].take() if name in self._tunnels else [])

    async def deliver_packets(self, name: str, packets: Sequence[Packet]) -> ActorReply:
        """Give the driver's packets to an episode's tunnel."""
        if tunnel := self._tunnels.get(name):
            await tunnel.deliver(packets)
        return ActorReply()

    async def run_guest(self, name: str, guest: Guest) -> ActorReply:
        """Run a guest in an episode's workspace, and reply with what it printed."""
        workspace = self._episodes[name].workspace
        assert workspace
        running = self._guests[name] = asyncio.create_task(workspace.run_guest(guest))
        await asyncio.wait([running])
        try:
            return ActorReply("" if running.cancelled() else running.result())
        except EnvironmentFailure as failure:
            return ActorReply(outcome=failure.invalid)

    async def stop_guest(self, name: str) -> ActorReply:
        """Kill an episode's guest, if it has one."""
        if running := self._guests.pop(name, None):
            running.cancel()
        return ActorReply()

    async def close(self, name: str) -> None:
        """Close an episode, if it is open."""
        await self.stop_guest(name)
        if tunnel := self._tunnels.pop(name, None):
            tunnel.close()
        if episode := self._episodes.pop(name, None):
            await episode.close(grace=0)  # the driver's episode has given it already


def _reply(episode: Episode, value: Any) -> ActorReply:
    if episode.outcome or not (workspace := episode.workspace):
        return ActorReply(value, episode.outcome)
    return ActorReply(value, steps_left=workspace.steps_left(), step_seconds=workspace.step_seconds())
