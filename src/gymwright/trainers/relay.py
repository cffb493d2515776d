"""Lets other processes of this machine use a run's `TaskPool`, through a private Unix socket."""

import secrets
import threading
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Listener
from typing import Any, NamedTuple

from gymwright.core.errors import GymwrightError
from gymwright.rollouts import RolloutGroup
from gymwright.trainers.pool import Pool, Task


class PoolClient(NamedTuple):
    """A pool in another process. It can be pickled."""

    address: str
    key: bytes

    def choose(self, task: Task) -> Task:
        return Task(*self._call("choose", task))

    def record(self, task: Task, group: RolloutGroup, step: int | None) -> float:
        return float(self._call("record", task, group, step))

    def _call(self, *message: object) -> Any:
        with Client(self.address, authkey=self.key) as connection:
            connection.send(message)
            if isinstance(result := connection.recv(), Exception):
                raise result
            return result


class PoolServer:
    """Serves a pool from a thread, from the first time that a client is asked for."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._lock = pool, threading.Lock()
        self._client: PoolClient | None = None

    def client(self) -> PoolClient:
        """Return the pool as another process uses it."""
        with self._lock:
            if not self._client:
                listener = Listener(backlog=1024, authkey=(key := secrets.token_bytes(32)))
                threading.Thread(target=self._serve, args=[listener], daemon=True).start()
                self._client = PoolClient(str(listener.address), key)
            return self._client

    def _serve(self, listener: Listener) -> None:
        while True:
            with suppress(OSError, EOFError, AuthenticationError), listener.accept() as connection:
                method, *arguments = connection.recv()
                try:
                    result = getattr(self._pool, method)(*arguments)
                except Exception as error:
                    result = GymwrightError(str(error))
                connection.send(result)
