"""Getting a Gym, and the images of a task, to an actor."""

import asyncio
import logging
import os
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Hashable, MutableMapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from gymwright.cluster.parcels import Parcel, label_of, pack, pack_image
from gymwright.cluster.pool import Actor, Pool
from gymwright.cluster.recipe import Local, Recipe
from gymwright.core.errors import Breakage
from gymwright.core.gym import Gym
from gymwright.sandbox import Image
from gymwright.sandbox.bubblewrap.roots import Label

T = TypeVar("T")
logger = logging.getLogger(__name__)

_SHARED_SETTINGS = ("GYMWRIGHT_SANDBOX", "GYMWRIGHT_JUDGE_")


class Courier:
    def __init__(self, gym: Gym, pool: Pool, own_node: str) -> None:
        self.key = uuid.uuid4().hex
        self.actors: set[Actor] = set()
        self._gym, self._recipe, self._pool, self._own_node = gym, Recipe.of(gym), pool, own_node
        self._made: dict[Hashable, asyncio.Task[Any]] = {}

    async def deliver(self, actor: Actor, images: Sequence[object], variables: Sequence[str]) -> None:
        await _once(actor.loading, self.key, partial(self._load, actor, variables))
        for image in images:
            assert isinstance(image, Image)
            label = await _once(self._made, image, partial(asyncio.to_thread, label_of, image))
            await _once(
                self._pool.sending, (actor.node, label.record), partial(self._send_image, actor, label)
            )

    async def _load(self, actor: Actor, variables: Sequence[str]) -> None:
        places = {}
        for local in self._recipe.files if actor.node != self._own_node else ():
            parcel = await _once(
                self._made,
                local,
                partial(asyncio.to_thread, pack, Path(local.path), is_code=bool(local.name)),
            )
            send = partial(self._send_files, actor, local, parcel)
            places[local.path] = await _once(self._pool.sending, (actor.node, parcel.digest), send)
        shared = {
            name: text
            for name, text in os.environ.items()
            if name in variables or name.startswith(_SHARED_SETTINGS)
        }
        answer = await actor.ask("load", self.key, self._recipe, places, shared)
        self.actors = {actor, *(other for other in self.actors if not other.is_lost)}
        if answer.error:
            raise Breakage(f"a node cannot load it: {answer.error}", "a node cannot load it")
        if answer.value and self._gym.info.digest not in (None, answer.value):
            raise Breakage("its grader on a node is not the one here; did its files change, or get left out?")

    async def _send_files(self, actor: Actor, local: Local, parcel: Parcel) -> str:
        if not (place := await actor.ask("receive", "find_files", parcel.digest)):
            await _send(actor, parcel, local.path)
            place = await actor.ask("receive", "keep_files", parcel.digest)
        return str(place)

    async def _send_image(self, actor: Actor, label: Label) -> None:
        if not await actor.ask("receive", "find_image", label):
            parcel = await _once(self._made, label.digest, partial(asyncio.to_thread, pack_image, label))
            await _send(actor, parcel, f"the image {label.digest:.19}")
            await actor.ask("receive", "keep_image", parcel.digest, label)


async def _send(actor: Actor, parcel: Parcel, what: str) -> None:
    logger.info("sending %s to the node %s", what, actor.node[:8])
    offset = 0
    while piece := await asyncio.to_thread(parcel.piece, offset):
        await actor.ask("receive", "add_piece", parcel.digest, offset, piece)
        offset += len(piece)


def _once(
    done: MutableMapping[Any, asyncio.Task[Any]], key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]
) -> Awaitable[T]:
    """All who ask wait for one attempt together. If it fails, the next to ask makes another."""
    if key not in done or (done[key].done() and (done[key].cancelled() or done[key].exception())):
        done[key] = asyncio.create_task(work())
    return asyncio.shield(done[key])
