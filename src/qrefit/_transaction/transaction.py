"""One attempt as the engine sees it: its terms, its deadlines and its outcome."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from qrefit._errors import SyncError
from qrefit._transaction.messages import Begin
from qrefit._transport.wire import Message

GIVEN_UP = "The trainer gave this attempt up."


@dataclass(slots=True)
class Transaction:
    """What the coordinator keeps of one attempt. `begin` is the message that opened it."""

    begin: Begin
    token: str  # Of the lanes or buffers that it uses.
    started: float = field(default_factory=time.monotonic)
    renewed: float = field(default_factory=time.monotonic)
    gated_at: float | None = None
    paused_at: float | None = None
    votes: Message | None = None
    in_doubt: bool = False  # It has voted, and does not know whether the engines that it serves with have committed.
    replies: dict[object, Message] = field(default_factory=dict)
    rounds: int = 0
    in_step: bool = False  # Whether the ranks need the same rounds. If not, going onward has one wait for another.
    received: int = 0  # Bytes, over all ranks.
    wrote: bool = False  # Whether the ranks were told to write live storage.
    from_image: bool = False  # A rollback rebuilds from the image, and not from a copy of live storage.
    image: str | None = None  # The name of the image that it commits.
    interrupted: bool = False
    cause: str | None = None  # Why, in the trainer's words.
    lapsed: bool = False  # Whether its lease has ended.
    noted: bool = False  # Whether the journal has its outcome.
    abandoned: str | None = None  # What the trainer was told, when a step was answered before it had ended.
    outcome: Message | None = None
    over: threading.Event = field(default_factory=threading.Event)
    _deciding: threading.Lock = field(default_factory=threading.Lock)

    @property
    def drain_seconds(self) -> float:
        return float(self.begin.drain or math.inf)

    def count_round(self, number: int) -> None:
        if number != self.rounds:
            raise SyncError(f"Round {number} came where round {self.rounds} was due.")
        self.rounds += 1

    def precedes(self, other: "Transaction") -> bool:
        """Whether one link began both, and this one first."""
        ours, theirs = self.begin, other.begin
        return ours.link is not None and ours.link == theirs.link and (ours.turn or 0) < (theirs.turn or 0)

    def abandon(self, reason: str) -> Message | None:
        """Any thread may call it. Returns the outcome, if there is one. If not, it will be a failure."""
        with self._deciding:
            self.abandoned = reason
            return self.outcome

    def require_awaited(self) -> None:
        if self.abandoned is not None:
            raise SyncError(self.abandoned)

    def succeed(self, outcome: Message) -> None:
        """Decides the attempt, unless the trainer has been told that it failed."""
        with self._deciding:
            self.require_awaited()
            self.outcome = outcome

    def check(self) -> None:
        """Raises if the trainer no longer waits for this attempt."""
        self.require_awaited()
        if self.interrupted:
            raise SyncError(GIVEN_UP)
        if time.monotonic() >= self.renewed + self.begin.lease:
            self.lapsed = True
            raise SyncError(f"The trainer was silent for {self.begin.lease:g} s, so its lease ended.")

    def drain_check(self) -> Callable[[], None]:
        """As `check`, for a wait for requests that starts now. It also raises once that has taken too long."""
        deadline = time.monotonic() + self.drain_seconds

        def check() -> None:
            self.check()
            if time.monotonic() >= deadline:
                others = ", or connect with in_flight='abort' or 'continue'" if self.begin.in_flight == "drain" else ""
                raise SyncError(
                    f"Requests were still running after drain_seconds={self.drain_seconds:g}. Raise that limit{others}."
                )

        return check
