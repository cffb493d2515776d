"""Ending every rank when one must stop."""

import itertools
import logging
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from gymwright.trl import ranks
from gymwright.trl.background import background
from gymwright.trl.repeats import logging_once

logger = logging.getLogger(__name__)

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_STOP = "stop"
_POLL_SECONDS = 0.2
_SECONDS_TO_HEAR = 3.0

_inside = threading.Lock()
_uses = itertools.count()


@contextmanager
def as_one_run() -> Iterator[None]:
    """Around a training on every rank: a stop on one ends them all, and a line that they share shows once.

    The first rank to fail raises its error. The others close their episodes and exit without a word.
    In one process, it only makes SIGTERM close the episodes. Off the main thread it does nothing.
    """
    if threading.current_thread() is not threading.main_thread() or _inside.locked():
        yield
    elif ranks.launched():
        board = ranks.Board(str(next(_uses)))
        with _inside, logging_once(board), _Stop(board):
            yield
    else:
        with _inside, _unwinding_on_sigterm():
            yield


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    if signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


class _Stop:
    """Python handles no signal inside a collective, so a thread watches, and ends a rank that is stuck."""

    def __init__(self, board: ranks.Board) -> None:
        self._board = board
        self._heard = threading.Event()
        """The main thread is on its way out."""
        self._status: int | None = None
        """To exit with, once a signal or another rank has stopped this one."""
        self._first_signal: str | None = None
        """If it was this rank's that stopped the run."""
        self._deciding = threading.RLock()
        self._signals, self._wakeup = socket.socketpair()
        self._watcher = threading.Thread(target=self._watch, name="gymwright-stop", daemon=True)

    def __enter__(self) -> None:
        self._wakeup.setblocking(False)
        self._earlier_wakeup = signal.set_wakeup_fd(self._wakeup.fileno(), warn_on_full_buffer=False)
        self._earlier = {number: signal.signal(number, self._on_signal) for number in _SIGNALS}
        self._watcher.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._heard.set()
        signal.set_wakeup_fd(self._earlier_wakeup)
        self._wakeup.close()
        self._watcher.join()
        self._signals.close()
        if self._status is None and (error is None or (isinstance(error, SystemExit) and not error.code)):
            for number, handler in self._earlier.items():
                signal.signal(number, handler)
            return
        # The launcher signals every rank once one has exited, which must not cut teardown or the error short.
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        is_cause = self._status is None and self._board.claim(_STOP)
        self._wind_up()
        if not is_cause:
            raise SystemExit(self._status or 2) from None

    def _on_signal(self, number: int, frame: object) -> None:
        if not self._heard.is_set():
            self._heard.set()
            self._decide(number)
            raise SystemExit(self._status)

    def _decide(self, number: int | None) -> None:
        with self._deciding:
            if self._status is None:
                self._status = 128 + number if number else 2
                if number and self._board.claim(_STOP):
                    self._first_signal = signal.Signals(number).name

    def _watch(self) -> None:
        while not self._heard.is_set():
            ready, _, _ = select.select([self._signals], [], [], _POLL_SECONDS)
            number = next((n for n in self._signals.recv(64) if n in _SIGNALS), None) if ready else None
            if number or self._board.has(_STOP):
                self._decide(number)
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
                if not self._heard.wait(_SECONDS_TO_HEAR):
                    self._end_from_here()

    def _wind_up(self) -> None:
        if self._first_signal:
            logger.warning("stopped by %s", self._first_signal)
        background().close_all()

    def _end_from_here(self) -> NoReturn:
        self._wind_up()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(self._status or 2)
