"""Stops waiting for an engine whose processes have stopped or died, but not for one that is merely slow.

A step may rightly take minutes, and ranks that wait in a collective for a stopped one look busy. So the clock cannot
tell the two apart. The operating system tells of this process's children, and other ranks have a pulse.
"""

import concurrent.futures
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple

import psutil

from qrefit._transaction.messages import Pulse, Typed, Unanswered
from qrefit._transaction.pulses import Pulses
from qrefit._transport.hosts import host_id
from qrefit._transport.threads import Spares
from qrefit._transport.wire import Message

_THREADS = Spares("qrefit-step")
_LOOKS_PER_LEASE = 8
_MAX_LOOK_SECONDS = 1.0
_WAKING_SECONDS = 0.1
_DEAD = (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)
_STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


class _Sign(NamedTuple):
    """What a process looks like that may have stopped. It has, if that stays the same for a lease."""

    who: str
    pulse: int | None = None


def _children() -> list[psutil.Process]:
    return list(psutil.Process().children(recursive=True))


def _status(process: psutil.Process) -> str:
    with suppress(psutil.NoSuchProcess):
        if process.is_running():  # It also sees that the number has gone to another process.
            return str(process.status())
    return str(psutil.STATUS_DEAD)


class Supervisor:
    """Runs a coordinator's steps, and watches its ranks.

    Args:
        title: How the titles of the engine's processes start. This process may be a trainer, with other children.
        spread: Whether some ranks are on other hosts.
    """

    def __init__(self, *, title: str = "", spread: bool = False) -> None:
        self._title, self._spread = title, spread
        self._children: dict[psutil.Process, int] = {}  # Those that are ranks, with their numbers.
        self._strangers: list[int] = []  # The other ranks.
        self._pulses: Pulses | None = None
        self._seen_since: dict[_Sign, float] = {}
        self._overdue: Future[Message] | None = None

    def meet(self, ranks: Sequence[Message], ask: Callable[[Typed], list[Message]]) -> list[int]:
        """Learns from their handshakes which processes are ranks, and returns those that it cannot watch.

        `ask` sends all of them a message.
        """
        if self._pulses is not None or len(self._children) == len(ranks):
            return []
        numbers = {rank["pid"]: number for number, rank in enumerate(ranks) if rank["host"] == host_id()}
        self._children = {process: numbers[process.pid] for process in _children() if process.pid in numbers}
        self._strangers = sorted(set(range(len(ranks))) - set(self._children.values()))
        if self._strangers:
            with suppress(RuntimeError):
                if address := ask(Pulse())[0]["address"]:
                    self._pulses = Pulses(address, [ranks[number]["id"] for number in self._strangers])
        return self._strangers if self._pulses is None else []

    def is_blind(self) -> bool:
        """Whether there are ranks on other hosts that it has not met yet."""
        return self._spread and not self._strangers and not self._children

    def _is_the_engines(self, process: psutil.Process) -> bool:
        if process in self._children or not (self._children or self._strangers):  # Until it has met them, any may be.
            return True
        with suppress(psutil.Error):
            return " ".join(process.cmdline()).startswith(self._title)
        return False

    def _signs(self) -> Iterator[_Sign]:
        for process in _children():
            if _status(process) in _STOPPED and self._is_the_engines(process):
                who = f"rank {self._children[process]}" if process in self._children else "child"
                yield _Sign(f"{who} (process {process.pid})")
        if self._pulses is None:
            return
        if (counts := self._pulses.read()) is None:
            yield _Sign("rank 0 (which holds its process group's store)")
            return
        for rank, count in zip(self._strangers, counts, strict=True):
            yield _Sign(f"rank {rank} (or the way to its host)", count)

    def _look(self, lease: float) -> None:
        for process, rank in self._children.items():
            if _status(process) in _DEAD:
                raise Unanswered(f"The engine's rank {rank} (process {process.pid}) has died. Restart the engine.")
        now = time.monotonic()
        self._seen_since = times = {sign: self._seen_since.get(sign, now) for sign in self._signs()}
        for sign, since in times.items():
            if now - since >= lease:
                raise Unanswered(
                    f"The engine's {sign.who} has been stopped for {lease:g} s. Continue it, or restart the engine."
                )

    def trouble(self) -> str | None:
        """Which of the ranks that this process has started is dead or stopped right now, if any is."""
        for process, rank in self._children.items():
            if (status := _status(process)) in (*_DEAD, *_STOPPED):
                return f"Its rank {rank} (process {process.pid}) {'has died' if status in _DEAD else 'is stopped'}."
        return None

    def _forget_signs(self, step: Future[Message]) -> None:
        self._seen_since = {}

    def run(self, step: Callable[[], Message], lease: float, limit: float) -> Message:
        """The step's result. Raises `Unanswered` once a process has been stopped for a lease, or after `limit` seconds.

        The step then goes on waiting by itself. So a rank's late reply still meets its own message.
        """
        if any(time.monotonic() - since >= lease for since in self._seen_since.values()):
            time.sleep(_WAKING_SECONDS)  # It may have been continued just now, and not have had a pulse yet.
            self._look(lease)
        started, overdue, future = time.monotonic(), self._overdue, _THREADS.submit(step)
        future.add_done_callback(self._forget_signs)
        while True:
            concurrent.futures.wait([future], min(lease / _LOOKS_PER_LEASE, _MAX_LOOK_SECONDS))
            if future.done():
                return future.result()
            self._look(lease)
            waited = time.monotonic() - started
            if overdue is not None and not overdue.done() and waited >= lease:
                raise Unanswered("The engine still hangs in an earlier step. See its log, and restart it.")
            if waited >= limit:
                self._overdue = future
                raise Unanswered(f"The engine has not finished one step in {limit:g} s. See its log, and restart it.")
