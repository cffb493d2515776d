"""This process's connection to Ray, and its pool of actors. Ray decides which node each actor is on."""

import asyncio
import logging
import os
import socket
import sys
import tempfile
import time
from collections import deque
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

from gymwright.cluster.host import EpisodeHost, replay_logs
from gymwright.core.errors import EnvironmentFailure, GymwrightError, needs_extra, one_line
from gymwright.core.gym import Resources
from gymwright.core.logs import WarnOnce
from gymwright.utils.admission import SET_UP
from gymwright.utils.concurrency import EpisodeThread, done_within
from gymwright.version import __version__

LOCAL = "local"

# Ray ties the processes that it starts to the thread that started them, so this one is never closed.
_thread = EpisodeThread()
_joined: str | None = None
"""The address of Ray, if this module called `ray.init`."""


async def join(address: str) -> str:
    """Connect to Ray, and return the id of this process's node. Raises `GymwrightError` on failure.

    A program that has called `ray.init` itself keeps that connection.
    """
    node: str = await _thread.run(_join, address)
    return node


async def cluster_resources() -> Mapping[str, float]:
    """Return the total of each resource in the cluster."""
    import ray

    return dict(await _thread.run(ray.cluster_resources))


def _join(address: str) -> str:
    global _joined
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    with needs_extra("ray"):
        import ray

    if not ray.is_initialized():
        _check_reachable(address)
        _set_defaults(address)
        try:
            ray.init(address, logging_level=logging.ERROR, **(_local_options() if address == LOCAL else {}))
        except (OSError, RuntimeError, ValueError) as error:
            raise GymwrightError(f"cannot join Ray at {address}: {one_line(error)}") from error
        _joined = address
    elif _joined not in (None, address):
        raise GymwrightError(f"this process has joined Ray at {_joined}, so it cannot join {address} too")
    return "" if address.startswith("ray://") else str(ray.get_runtime_context().get_node_id())


def _set_defaults(address: str) -> None:
    """Change those of Ray's defaults that do harm, unless the user has set their variables.

    Ray reads each variable once, when it is imported, so the constant that holds it is set too.
    """
    from ray._private import ray_constants

    def set_default(variable: str, value: str, constant: str = "") -> None:
        is_on = os.environ.setdefault(variable, value).lower() in ("1", "true")
        setattr(ray_constants, constant or variable, is_on)

    set_default("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")  # on SIGTERM it would abort at once
    set_default("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")  # it would upload the working folder, with any .env
    if address == LOCAL:  # on any system, this means loopback
        set_default("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0", "ENABLE_RAY_CLUSTER")


def _local_options() -> dict[str, Any]:
    """Return the options of a private Ray.

    Ray opens its folder to every user, with the workers' logs and spilled objects, so it goes inside one of
    ours. The path must stay short enough for a socket.
    """
    parent = os.environ.get("RAY_TMPDIR") or (tempfile.gettempdir() if sys.platform == "linux" else "/tmp")
    Path(parent).mkdir(parents=True, exist_ok=True)
    folder = f"{tempfile.mkdtemp(prefix='ray', dir=parent)}/r"
    return {"include_dashboard": False, "object_store_memory": 2**29, "_temp_dir": folder}


def _check_reachable(address: str) -> None:
    """Raise `GymwrightError` if nothing answers at the address. Ray would keep trying for many minutes."""
    if address in (LOCAL, "auto"):
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except ValueError:
        raise GymwrightError(f"{address!r} is no address of Ray; give local, auto or HOST:PORT") from None
    except OSError as error:
        raise GymwrightError(f"no answer from Ray at {address}; is its head running? ({error})") from None


logger = logging.getLogger(__name__)

IDLE_SECONDS = 30.0
_WAIT_SECONDS = 15.0
_POLL_SECONDS = 0.5


class ActorLost(EnvironmentFailure):
    """The actor died, or its node did."""


class Actor:
    """The driver's handle on one `EpisodeHost`. Making it asks Ray for the actor."""

    def __init__(self, resources: Resources | None, cpus: float) -> None:
        import ray

        self.resources = resources
        """What its one episode at a time may use, or None if any number of episodes share it."""
        self.cpus = cpus
        self.episodes, self.last_used, self.is_lost = 0, time.monotonic(), False
        self.is_retired = False
        """Whether a call was abandoned, and may still be blocking it. If so, it takes no more episodes."""
        self.node = ""
        """The id of its node, once it has started."""
        self.loading: dict[str, asyncio.Task[Any]] = {}
        """The upload of each Gym, image and archive to it, by its key."""
        asked = resources or Resources()
        options = {"num_cpus": cpus, "num_gpus": asked.gpus, "memory": asked.memory_mb * 2**20 or None}
        actor: Any = ray.remote(EpisodeHost)
        self._handle = actor.options(
            **options, max_concurrency=100_000, scheduling_strategy="SPREAD"
        ).remote()

    async def start(self) -> None:
        """Wait until Ray has started it. Raises `EnvironmentFailure` if its node has another gymwright."""
        node, version = await self.ask("identify")
        if version != __version__:
            raise EnvironmentFailure(f"a node has gymwright {version}, and this machine has {__version__}")
        self.node = node

    async def ask(self, method: str, *arguments: object) -> Any:
        """Call a method of the `EpisodeHost`, and return its result.

        Raises `ActorLost` if the actor has died, and `EnvironmentFailure` if the method raised.
        """
        from ray.exceptions import RayError, RayTaskError

        try:
            answer, lines = await self._handle.answer.remote(method, *arguments)
        except asyncio.CancelledError:
            self.is_retired = True
            raise
        except RayTaskError as error:
            cause = f"{method} raised {type(error.cause).__name__} on a node"
            raise EnvironmentFailure(f"{cause}: {error.cause}", cause) from error
        except RayError as error:
            self.kill()
            cause = "its Ray actor or node was lost"
            raise ActorLost(f"{cause}: {one_line(error)[-300:]}", cause) from error
        replay_logs(lines)
        return answer

    def kill(self) -> None:
        """End the actor, and mark it as lost."""
        import ray

        if not self.is_lost:
            self.is_lost = True
            with suppress(Exception):  # the cluster may be gone too
                if ray.is_initialized():
                    ray.kill(self._handle)


class ActorPool:
    """The actors of one event loop. Its Gyms share them, so that they do not starve one another."""

    def __init__(self) -> None:
        self.users = 0
        self.sending: dict[tuple[str, str], asyncio.Task[Any]] = {}
        """The uploads to nodes, by the node's id and the digest or name of what is sent."""
        self._ready: list[Actor] = []
        self._pending: dict[Actor, asyncio.Task[None]] = {}
        self._waiting: dict[Resources | None, deque[asyncio.Future[Actor]]] = {}
        self._warn = WarnOnce(logger)

    @staticmethod
    def of_loop() -> "ActorPool":
        """Return the running event loop's pool."""
        if (loop := asyncio.get_running_loop()) not in _pools:
            _pools[loop] = ActorPool()
        return _pools[loop]

    async def take(self, resources: Resources | None) -> Actor:
        """Wait for an actor with these resources, or a shared one for None. Give it back with `release`."""
        waiter: asyncio.Future[Actor] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(resources, deque()).append(waiter)
        self._dispatch()
        try:
            if not await done_within(waiter, _POLL_SECONDS if resources else _WAIT_SECONDS):
                await self._wait_for_capacity(waiter, resources)
            return waiter.result()
        except asyncio.CancelledError:
            if not waiter.cancel() and not waiter.exception():
                self.release(waiter.result())
            raise

    def release(self, actor: Actor) -> None:
        """Give back an actor. One that stays idle is ended after `IDLE_SECONDS`."""
        actor.episodes, actor.last_used = actor.episodes - 1, time.monotonic()
        self._dispatch()
        if not actor.episodes:
            asyncio.get_running_loop().call_later(IDLE_SECONDS + _POLL_SECONDS, self._dispatch)

    def close(self) -> None:
        """End every actor, and cancel the uploads."""
        for actor in [*self._ready, *self._pending]:
            actor.kill()
        for task in (*self._pending.values(), *self.sending.values()):
            task.cancel()
        _pools.pop(asyncio.get_running_loop(), None)
        self._ready, self._pending, self._waiting = [], {}, {}

    async def _wait_for_capacity(self, waiter: "asyncio.Future[Actor]", resources: Resources | None) -> None:
        """Wait for an actor without spending the set-up's time limit, and warn if that takes long."""
        if resources is None and all(each.cpus for each in self._pending):
            self._request_actor(
                None, cpus=0
            )  # other processes hold every core, so make do with none of its own
        began = time.monotonic()
        with set_up.queueing() if (set_up := SET_UP.get()) else nullcontext():
            while not await done_within(waiter, _POLL_SECONDS):
                self._dispatch()
                if resources and time.monotonic() - began > _WAIT_SECONDS:
                    self._warn(
                        "episodes are waiting for Ray to find %s each; --ray-cpus 0 lets them share",
                        resources,
                    )

    def _dispatch(self) -> None:
        """Give free actors to those who wait, in order."""
        for each in self._ready:
            if each.is_retired and not each.episodes:
                each.kill()
        self._ready = [each for each in self._ready if not each.is_lost]
        for resources, waiting in self._waiting.items():
            while waiting:
                if waiting[0].done():  # it was cancelled
                    waiting.popleft()
                elif actor := self._free_actor(resources):
                    actor.episodes += 1
                    waiting.popleft().set_result(actor)
                else:
                    break
        self._resize()

    def _free_actor(self, resources: Resources | None) -> Actor | None:
        fitting = (each for each in self._ready if each.resources == resources and not each.is_retired)
        actor = min(fitting, key=lambda each: each.episodes, default=None)
        return None if actor and resources and actor.episodes else actor

    def _resize(self) -> None:
        """Ask for the actors that waiting episodes need, and end those that are not needed.

        An actor that Ray cannot place yet stays pending, which is what an autoscaler looks for.
        """
        shared = [actor for actor in self._ready if actor.resources is None and not actor.is_retired]
        wanted = {resources: len(waiting) for resources, waiting in self._waiting.items()}
        is_short = any(count for resources, count in wanted.items() if resources)
        if not shared:
            wanted[None] = min(wanted.get(None, 0), 1)
        elif not is_short:  # twice as many, until each episode has a core or the cluster is full
            wanted[None] = min(sum(actor.episodes for actor in shared) - len(shared), len(shared))
        for resources, count in wanted.items():
            pending = [actor for actor in self._pending if actor.resources == resources]
            for _ in range(count - len(pending)):
                self._request_actor(resources, resources.cpus if resources else 1)
        now = time.monotonic()
        for actor in [*self._ready, *self._pending]:
            is_unwanted = not actor.episodes and wanted.get(actor.resources, 0) <= 0
            is_in_the_way = is_short or wanted.get(None, 0) > len(shared)
            if is_unwanted and (is_in_the_way or now - actor.last_used > IDLE_SECONDS):
                actor.kill()
                if starting := self._pending.pop(actor, None):
                    starting.cancel()

    def _request_actor(self, resources: Resources | None, cpus: float) -> None:
        async def start() -> None:
            try:
                await actor.start()
                self._ready.append(actor)
            except EnvironmentFailure as failure:
                waiting = self._waiting.get(resources)
                # Whoever waits longest hears of it, or a node with no gymwright would be asked for ever.
                if waiting and not (waiter := waiting.popleft()).done():
                    waiter.set_exception(failure)
                actor.kill()
            self._pending.pop(actor, None)
            self._dispatch()

        actor = Actor(resources, cpus)
        self._pending[actor] = asyncio.create_task(start())


_pools: WeakKeyDictionary[asyncio.AbstractEventLoop, ActorPool] = WeakKeyDictionary()
