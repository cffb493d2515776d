"""The other processes of a launch. All use of torch.distributed is here, and one process needs none."""

import functools
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

from gymwright.core.errors import needs_extra

T = TypeVar("T")

# Every step of an episode has a timeout of its own, and a rank that dies is noticed by its sockets.
_TIMEOUT = timedelta(days=7)

_is_alone = ContextVar("is_alone", default=False)


@contextmanager
def alone() -> Iterator[None]:
    """Act as the only rank in the block, for work in which the others take no part."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


def count() -> int:
    """Return the number of ranks, which is 1 until the trainer's configuration has joined them."""
    return int(joined.get_world_size()) if (joined := _joined()) else 1


def mine() -> int:
    """Return this process's rank."""
    if joined := _joined():
        return int(joined.get_rank())
    return int(os.environ["RANK"]) if launched() else 0


def is_main() -> bool:
    """Return whether this is rank 0."""
    return mine() == 0


def launched() -> bool:
    """Return whether this is one of several ranks that were told where to meet, as torchrun tells them."""
    told = all(os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))
    return told and os.environ["WORLD_SIZE"] != "1" and not _is_alone.get()


def gather(value: T) -> list[T]:
    """Return every rank's value, by rank.

    It blocks until all have called, so never on the background loop.
    """
    if count() == 1:
        return [value]
    joined, values = _joined(), [value] * count()
    joined.all_gather_object(values, value, group=_own_group(joined.group.WORLD))
    return values


def gather_on_main(value: T) -> list[T]:
    """Return every rank's value on the main rank, and nothing on the others. It blocks as `gather` does."""
    if count() == 1:
        return [value]
    joined, values = _joined(), [value] * count() if is_main() else None
    joined.gather_object(None if values else value, values, group=_own_group(joined.group.WORLD))
    return [value, *values[1:]] if values else []


def gather_batch(part: Sequence[T]) -> list[T]:
    """Return the trainer's whole batch in order, from each rank's part, less any padding at its end."""
    whole = [item for each in gather(part) for item in each]
    return whole[: len(whole) - _padding(len(whole))]


def leave() -> None:
    """Leave the process group, if there is one."""
    if joined := _joined():
        _own_group.cache_clear()
        joined.destroy_process_group()


class SharedFlags:
    """Flags that any rank's threads can set and read at any time, in the launcher's key-value store."""

    def __init__(self, name: str) -> None:
        self._store = _launchers_store()
        self._prefix = f"gymwright/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}/"

    def claim(self, key: str) -> bool:
        """Set a flag, and return whether this rank was the first. With the store gone, every rank is."""
        try:
            return bool(self._store.add(self._prefix + key, 1) == 1)
        except RuntimeError:
            return True

    def has(self, key: str) -> bool:
        """Return whether any rank has set a flag."""
        try:
            return bool(self._store.check([self._prefix + key]))
        except RuntimeError:
            return False


def _joined() -> Any:
    module = None if _is_alone.get() else sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


@functools.cache
def _own_group(world: object) -> Any:
    """Return a group on the CPU, which works from any thread and stays out of the GPUs' collectives."""
    return _joined().new_group(backend="gloo", timeout=_TIMEOUT)


@functools.cache
def _launchers_store() -> Any:
    with needs_extra("train"):
        from torch.distributed import rendezvous

    return next(rendezvous("env://"))[0]


def _padding(batch_size: int) -> int:
    """Return how many rows Accelerate has repeated to fill an evaluation's last batch."""
    if count() == 1:
        return 0
    from accelerate.data_loader import BatchSamplerShard
    from accelerate.state import GradientState

    state = GradientState()
    shard = state.end_of_dataloader and state.active_dataloader.batch_sampler
    if not isinstance(shard, BatchSamplerShard) or shard.drop_last:
        return 0
    # Its own `remainder` goes by the dataset's length, but TRL's sampler repeats each row.
    return -len(shard.batch_sampler.sampler) % batch_size
