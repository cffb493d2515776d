"""A Gym whose tasks are read in this process, and whose episodes run on Ray actors."""

import asyncio
import logging
import math
import os
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from gymwright.cluster.host import ActorReply
from gymwright.cluster.pool import LOCAL, Actor, ActorLost, ActorPool, cluster_resources, join
from gymwright.cluster.uploads import DriverPath, PickledGym, UploadArchive, label_of, pack, pack_image
from gymwright.cluster.workspace import RemoteWorkspace
from gymwright.core.errors import DeclarationError, EnvironmentFailure, NotConnected
from gymwright.core.gym import AuditHints, Gym, Needs, Resources, Wrapper
from gymwright.core.messages import JSONObject
from gymwright.core.outcome import GroupCandidate, GroupScore, Invalid, Outcome
from gymwright.core.stopwatch import leave_out
from gymwright.core.tools import ToolCall, ToolOutput
from gymwright.core.world import EpisodeRequest, Opening, TaskRef, World
from gymwright.sandbox import Image
from gymwright.sandbox.bubblewrap.images import ImageLabel
from gymwright.sandbox.protocol import guest_files
from gymwright.tasks.lock import LockedGym
from gymwright.utils.concurrency import attempt_once, done_within

T = TypeVar("T")
logger = logging.getLogger(__name__)

_SHARED_SETTINGS = ("GYMWRIGHT_SANDBOX", "GYMWRIGHT_JUDGE_", "GYMWRIGHT_USER_", "GYMWRIGHT_PATIENCE")


class RayGym(Wrapper):
    """Runs another Gym's episodes on Ray.

    Args:
        address: `local` for this machine's cores, `auto`, or the `HOST:PORT` of a cluster's head.
        cpus: For each episode, in place of what its task asks for. With 0, episodes share actors.
    """

    def __init__(self, gym: Gym, address: str = LOCAL, *, cpus: float | None = None) -> None:
        if cpus is not None and not 0 <= cpus < math.inf:
            raise DeclarationError(f"an episode's CPUs are a number from 0 up, and not {cpus}")
        super().__init__(gym)
        self._address, self._cpus = address, cpus
        self._totals: Mapping[str, float] | None = None
        self._connection: tuple[ActorPool, Uploader] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(RayGym, cpus=self._cpus), (self.gym, self._address)

    async def connect(self) -> None:
        await super().connect()
        node = await join(self._address)
        if self._connection is None:
            # A lock is checked here. The nodes get these very files and images, and need build nothing.
            sent = self.gym.gym if isinstance(self.gym, LockedGym) else self.gym
            pool = ActorPool.of_loop()
            self._connection = pool, Uploader(sent, pool, node)
            pool.users += 1
            self._totals = await cluster_resources() if self.is_local else None
            if await self.num_tasks(split := (await self.splits())[0].name):
                await self._find(TaskRef(split, 0))  # so that a task that cannot fit is an error now

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            pool, uploader = connection
            unloading = (actor.ask("unload", uploader.key) for actor in uploader.actors if not actor.is_lost)
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.gather(*unloading, return_exceptions=True), CLOSE_TIMEOUT)
            pool.users -= 1
            if not pool.users:
                pool.close()
        await super().close()

    async def audit_hints(self, split: str, index: int) -> AuditHints:
        hints = await super().audit_hints(split, index)
        return replace(hints, is_local=hints.is_local and self.is_local)

    async def needs(self, task: TaskRef | JSONObject) -> Needs:
        needs = await super().needs(task)
        if self._cpus is None:
            return needs
        asked = replace(needs.resources or Resources(), cpus=self._cpus)
        return replace(needs, resources=asked if self._cpus else None)

    async def prefetch(self, task: TaskRef) -> None:
        if self.is_local:  # the actors share this machine's cache
            await super().prefetch(task)
        elif self._connection:
            for image in (await self.needs(task)).images:
                await self._connection[1].label(image)

    @property
    def is_local(self) -> bool:
        """Whether the episodes run on a Ray that this process started on this machine."""
        return self._address == LOCAL

    def capacity_for(self, asked: Resources | None) -> int | None:
        """Return how many such episodes fit at once, or None if any number do or the cluster might grow."""
        if not (self._totals and asked):
            return None
        amounts = {"CPU": asked.cpus, "GPU": asked.gpus, "memory": asked.memory_mb * 2**20}
        return min(
            (int(self._totals.get(name, 0) / each) for name, each in amounts.items() if each), default=None
        )

    def world(self, request: EpisodeRequest) -> World:
        if self._connection is None:
            raise NotConnected
        there = replace(request, seed=self.info.seed if request.seed is None else request.seed)
        return RayWorld(*self._connection, there, partial(self._find, request.task))

    async def _find(self, task: TaskRef | JSONObject) -> tuple[JSONObject, Needs]:
        """Return a task and its needs. Raises `EnvironmentFailure` if a local Ray can never run it."""
        spec = await self.task(*task) if isinstance(task, TaskRef) else task
        needs = await self.needs(spec)
        if self.capacity_for(needs.resources) == 0:
            raise EnvironmentFailure(
                f"an episode asks for {needs.resources}, which this machine lacks; see --ray-cpus"
            )
        return spec, needs


Find = Callable[[], Awaitable[tuple[JSONObject, Needs]]]
"""Returns the task and what it needs."""

_MAX_ACTOR_ATTEMPTS = 32
CLOSE_TIMEOUT = 10.0


class RayWorld(World):
    """The world of an episode in this process. It passes every call to an episode on an actor."""

    calls_terminal = True

    def __init__(self, pool: ActorPool, uploader: "Uploader", request: EpisodeRequest, find: Find) -> None:
        self._pool, self._uploader, self._request, self._find = pool, uploader, request, find
        self._name = uuid.uuid4().hex
        self._actor: Actor | None = None
        self._outcome: Outcome | None = None
        self._workspace: RemoteWorkspace | None = None
        self._last_answer = ActorReply()

    async def start(self) -> Opening:
        """Start the episode on an actor.

        If that actor is lost, try another, as the agent has seen nothing yet.

        The set-up may be what kills actors, so it runs at most twice.
        """
        task, needs = await self._find()
        with suppress(ActorLost):
            await self._acquire_actor(needs)
            return await self._open(task)
        for _ in range(_MAX_ACTOR_ATTEMPTS):
            await self.close()
            with suppress(ActorLost):
                await (await self._acquire_actor(needs)).ask("identify")
                break
        return await self._open(task)

    @property
    def workspace(self) -> RemoteWorkspace | None:
        return self._workspace

    async def call(self, name: str, arguments: JSONObject) -> ToolOutput:
        output: ToolOutput = await self._act("call", name, arguments)
        return output

    async def record_external_call(self, name: str, arguments: JSONObject, output: ToolOutput) -> ToolOutput:
        recalled: ToolOutput = await self._act("record_external_call", name, arguments, output)
        return recalled

    async def reply(self, text: str) -> ToolOutput:
        output: ToolOutput = await self._act("say", text)
        return output

    async def grade(self, message: str, last_call: ToolOutput | None) -> Outcome:
        outcome: Outcome = self._outcome or await self._act("finish", message)
        return outcome

    async def reference(self) -> AsyncIterator[ToolCall | str]:
        while (step := await self._act("next_reference_step")) is not None:
            yield step

    async def score_group(self, candidates: Sequence[GroupCandidate]) -> Sequence[GroupScore]:
        if isinstance(scores := await self._act("score_group", candidates), Invalid):
            raise EnvironmentFailure.of(scores)
        return list(scores)

    async def close(self) -> None:
        actor, self._actor = self._actor, None
        if actor:
            try:
                with suppress(ActorLost, TimeoutError):
                    async with asyncio.timeout(CLOSE_TIMEOUT if actor.is_retired else None):
                        if not actor.is_lost:
                            await actor.ask("close", self._name)
            finally:
                self._pool.release(actor)

    async def _acquire_actor(self, needs: Needs) -> Actor:
        """Take an actor from the pool, and send it the Gym and the task's images."""
        self._actor = actor = await self._pool.take(needs.resources)
        await self._uploader.upload(actor, needs.images, needs.variables)
        return actor

    async def _open(self, task: JSONObject) -> Opening:
        if self._actor is None:
            raise ActorLost("no Ray actor could be started")
        files = guest_files.get()
        files = files and await self._uploader.upload_files(self._actor, DriverPath(files))
        opening, workspace = self._read(
            await self._actor.ask("open", self._uploader.key, self._name, self._request, task, files)
        )
        if workspace:
            ask = partial(self._ask_about_workspace, self._actor)
            self._workspace = RemoteWorkspace(
                **workspace._asdict(),
                steps_left=lambda: self._last_answer.steps_left,
                step_seconds=lambda: self._last_answer.step_seconds,
                ask=ask,
            )
        return cast(Opening, opening)

    async def _act(self, method: str, *arguments: object) -> Any:
        assert self._actor
        acting = asyncio.create_task(self._actor.ask("act", self._name, method, arguments))
        try:
            # Only the actor knows which waits do not count, so its timeout decides while it is not blocked.
            while (limit := self._request.timeout) and not await done_within(acting, limit / 3):
                with suppress(ActorLost):  # `acting` will raise it
                    await self._actor.ask("identify")
                    leave_out(limit / 3)
            return self._read(await acting)
        finally:
            acting.cancel()

    def _read(self, answer: ActorReply) -> Any:
        """Return a reply's value.

        Raises its error, or `EnvironmentFailure` if the remote episode is invalid.
        """
        if answer.error:
            raise answer.error
        if isinstance(answer.outcome, Invalid):
            raise EnvironmentFailure.of(answer.outcome)
        self._outcome, self._last_answer = answer.outcome, answer
        return answer.value

    async def _ask_about_workspace(self, actor: Actor, method: str, *arguments: object) -> Any:
        answer = await actor.ask(method, self._name, *arguments)
        if answer.error or answer.outcome:
            raise answer.error or EnvironmentFailure.of(answer.outcome)
        return answer.value


class Uploader:
    """Gets one Gym, and the images of its tasks, to the actors that need them."""

    def __init__(self, gym: Gym, pool: ActorPool, own_node: str) -> None:
        self.key = uuid.uuid4().hex
        self.actors: set[Actor] = set()
        self._gym, self._pickled, self._pool, self._own_node = gym, PickledGym.of(gym), pool, own_node
        self._made: dict[Hashable, asyncio.Task[Any]] = {}

    async def upload(self, actor: Actor, images: Sequence[object], variables: Sequence[str]) -> None:
        """Load the Gym on an actor and send the images to its node, unless that has been done.

        `variables` names those of this process that the Gym may read. Raises `EnvironmentFailure` if the node
        cannot load the Gym, or gets another grader from it.
        """
        await attempt_once(actor.loading, self.key, partial(self._load, actor, variables))
        for image in images:
            label = await self.label(image)
            await self._deliver(actor, label.record, partial(self._send_image, actor, label))

    async def label(self, image: object) -> ImageLabel:
        """Build or pull an image here, once, and return the label by which nodes know it."""
        assert isinstance(image, Image)
        return await self._make(image, partial(label_of, image))

    async def upload_files(self, actor: Actor, local: DriverPath) -> str:
        """Send a file or folder to an actor's node, unless it has them, and return their path there."""
        if actor.node == self._own_node:
            return local.path
        archive = await self._make(local, partial(pack, Path(local.path), is_code=bool(local.name)))
        return await self._deliver(actor, archive.digest, partial(self._send_files, actor, local, archive))

    async def _deliver(self, actor: Actor, key: str, send: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run `send` once for an actor's node, and then once for the actor.

        The second time it normally finds what was sent, which this actor then keeps in the node's cache.
        """
        await attempt_once(self._pool.sending, (actor.node, key), send)
        return await attempt_once(actor.loading, key, send)

    async def _make(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the result of `make`, which runs in a thread and once for all nodes."""
        return await attempt_once(self._made, key, lambda: asyncio.to_thread(make))

    async def _load(self, actor: Actor, variables: Sequence[str]) -> None:
        paths = {local.path: await self.upload_files(actor, local) for local in self._pickled.files}
        shared = {
            name: text
            for name, text in os.environ.items()
            if name in variables or name.startswith(_SHARED_SETTINGS)
        }
        answer = await actor.ask("load", self.key, self._pickled, paths, shared)
        self.actors = {actor, *(other for other in self.actors if not other.is_lost)}
        if answer.error:
            raise EnvironmentFailure(f"a node cannot load it: {answer.error}", "a node cannot load it")
        is_comparable = answer.value and not self._pickled.has_script_class
        if is_comparable and self._gym.info.digest not in (None, answer.value):
            raise EnvironmentFailure(
                "its grader on a node is not the one here; did its files change, or get left out?"
            )

    async def _send_files(self, actor: Actor, local: DriverPath, archive: UploadArchive) -> str:
        if not (path := await actor.ask("receive", "find_files", archive.digest)):
            await _send(actor, archive, local.path)
            path = await actor.ask("receive", "keep_files", archive.digest)
        return str(path)

    async def _send_image(self, actor: Actor, label: ImageLabel) -> None:
        if not await actor.ask("receive", "find_image", label):
            archive = await self._make(label.digest, partial(pack_image, label))
            await _send(actor, archive, f"the image {label.digest:.19}")
            await actor.ask("receive", "keep_image", archive.digest, label)


async def _send(actor: Actor, archive: UploadArchive, what: str) -> None:
    logger.info("sending %s to the node %s", what, actor.node[:8])
    offset = 0
    while chunk := await asyncio.to_thread(archive.chunk, offset):
        await actor.ask("receive", "add_chunk", archive.digest, offset, chunk)
        offset += len(chunk)
