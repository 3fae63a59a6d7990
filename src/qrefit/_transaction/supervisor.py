"""Stops waiting for an engine whose processes have stopped or died, but not for one that is merely slow.

A step may rightly take minutes, and ranks that wait in a collective for a stopped one look busy. So the clock cannot
tell the two apart, and the operating system is asked instead.
"""

import concurrent.futures
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import psutil

from qrefit._transaction.messages import Unanswered
from qrefit._transport.threads import in_background
from qrefit._transport.wire import Message

_LOOKS_PER_LEASE = 8
_MAX_LOOK_SECONDS = 1.0

Wait = Callable[[Future[Any], float], object]


def _idly(future: Future[Any], seconds: float) -> None:
    concurrent.futures.wait([future], seconds)


def _status(process: psutil.Process) -> str:
    with suppress(psutil.NoSuchProcess):
        if process.is_running():  # It also sees that the number has gone to another process.
            return str(process.status())
    return str(psutil.STATUS_DEAD)


class Supervisor:
    """Watches the processes that this one has started. `wait` blocks until a future is done, or for some seconds."""

    def __init__(self, wait: Wait = _idly) -> None:
        self._wait = wait
        self._ranks: dict[psutil.Process, int] = {}
        self._stopped_since: dict[psutil.Process, float] = {}
        self._overdue: Future[Message] | None = None

    def meet(self, ranks: Sequence[Message]) -> None:
        """Learns from their handshakes which processes are ranks. Any other may end."""
        if not self._ranks:
            numbers = {rank["pid"]: number for number, rank in enumerate(ranks) if rank["host"] == ranks[0]["host"]}
            children = psutil.Process().children(recursive=True)
            self._ranks = {process: numbers[process.pid] for process in children if process.pid in numbers}

    def _look(self, lease: float) -> None:
        for process, rank in self._ranks.items():
            if _status(process) in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE):
                raise Unanswered(f"The engine's rank {rank} (process {process.pid}) has died. Restart the engine.")
        now, halted = time.monotonic(), (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        stopped = [process for process in psutil.Process().children(recursive=True) if _status(process) in halted]
        self._stopped_since = times = {process: self._stopped_since.get(process, now) for process in stopped}
        for process, since in times.items():
            if now - since >= lease:
                who = f"rank {self._ranks[process]}" if process in self._ranks else "child"
                raise Unanswered(
                    f"The engine's {who} (process {process.pid}) has been stopped for {lease:g} s. "
                    "Continue that process, or restart the engine."
                )

    def _forget_stops(self, step: Future[Message]) -> None:
        self._stopped_since = {}

    def run(self, step: Callable[[], Message], lease: float, limit: float) -> Message:
        """The step's result. Raises `Unanswered` once a process has been stopped for a lease, or after `limit` seconds.

        The step then goes on waiting by itself. So a rank's late reply still meets its own message.
        """
        if self._stopped_since:
            self._look(lease)
        started, overdue, future = time.monotonic(), self._overdue, in_background("qrefit-step", step)
        future.add_done_callback(self._forget_stops)
        while True:
            self._wait(future, min(lease / _LOOKS_PER_LEASE, _MAX_LOOK_SECONDS))
            if future.done():
                return future.result()
            self._look(lease)
            waited = time.monotonic() - started
            if overdue is not None and not overdue.done() and waited >= lease:
                raise Unanswered("The engine still hangs in an earlier step. See its log, and restart it.")
            if waited >= limit:
                self._overdue = future
                raise Unanswered(f"The engine has not finished one step in {limit:g} s. See its log, and restart it.")
