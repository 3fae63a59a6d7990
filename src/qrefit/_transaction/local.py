"""The transaction for an engine that runs in the trainer's process, where requests are threads."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from qrefit._errors import EngineBlocked, QrefitError, SyncError
from qrefit._receiver import Receiver
from qrefit._transaction.coordinator import Coordinator
from qrefit._transaction.rank import Rank
from qrefit._transaction.scores import Scores
from qrefit._transport.wire import Message

_POLL_SECONDS = 0.02
# Rehearsing and verifying swap the modules' tensors for a moment, which no forward pass may see.
_SWAPPING = ("begin", "rebuild", "bucket", "census", "sleep")


class LocalEngine:
    """An engine in the trainer's process.

    Both the coordinator's host and a link's endpoint. `loaded` is false if the engine has no real weights yet.
    """

    name = "the embedded engine"

    def __init__(self, receiver: Receiver, flush: Callable[[], None] = lambda: None, *, loaded: bool = True) -> None:
        self.receiver = receiver
        self.description: Message = {}
        self.scorer: Callable[[list[list[int]], int], Scores] | None = None
        self._rank = Rank(receiver, flush)
        self._changed = threading.Condition()
        self._running: set[int] = set()
        self._parked: set[int] = set()  # Those running requests that wait between two forward passes.
        self._closed_for: str | None = None  # How requests in flight are treated, while new ones wait.
        self._blocked: str | None = None
        self.version: int | None = None
        self.coordinator = Coordinator(self, blocked=None if loaded else "It started without weights.")

    def call(self, message: Message, payload: Any = b"") -> Message:
        return self.coordinator.handle(message, payload)

    def close(self) -> None:
        """The engine outlives its links."""

    def _require_weights(self) -> None:
        if self._blocked:
            raise EngineBlocked(f"The engine refuses to generate until a sync succeeds. {self._blocked}")

    def _enter(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed_for is None)
            self._require_weights()
            self._running.add(threading.get_ident())

    def _leave(self) -> None:
        with self._changed:
            self._running.discard(threading.get_ident())
            self._changed.notify_all()

    @contextmanager
    def request(self) -> Iterator[None]:
        """Wraps a request. It waits while a sync is in progress."""
        if threading.get_ident() in self._running:
            yield
            return
        self._enter()
        try:
            yield
        finally:
            self._leave()

    def between_steps(self) -> None:
        """Call before each forward pass of a request, which is where a sync may abort or suspend it."""
        if (thread := threading.get_ident()) not in self._running:
            return
        with self._changed:
            self._parked.add(thread)
            try:
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._closed_for != "continue")
            finally:
                self._parked.remove(thread)
            if self._closed_for == "abort":
                raise QrefitError("A sync aborted this request. Send it again.")
            self._require_weights()

    def ranks(self, message: Message) -> list[Message]:
        if self._closed_for is not None or message["op"] not in _SWAPPING:
            return [self._rank.handle(message)]
        try:
            self.pause("continue", self.coordinator.drain_check())
            return [self._rank.handle(message)]
        finally:
            self.resume()

    def pause(self, in_flight: str, check: Callable[[], None]) -> None:
        with self._changed:
            if threading.get_ident() in self._running:
                raise SyncError("A sync was started from inside a request, which it would wait for without end.")
            self._closed_for = in_flight
            self._changed.notify_all()
            stopped = self._parked if in_flight == "continue" else set()
            while not self._changed.wait_for(lambda: self._running <= stopped, _POLL_SECONDS):
                check()

    def resume(self) -> None:
        with self._changed:
            self._closed_for = None
            self._changed.notify_all()

    def publish(self, version: int | None, blocked: str | None) -> None:
        self.version, self._blocked = version, blocked

    def describe(self) -> Message:
        return self.description

    def score(self, prompts: list[list[int]], steps: int, seconds: float) -> Scores:
        """It runs in the caller's thread, and waits for nothing but a sync, which has its own lease."""
        if self.scorer is None:
            raise SyncError("This engine holds weights, and cannot generate.")
        return self.scorer(prompts, steps)
