"""The transaction: `serving -> updating -> serving`, or `-> blocked`. Only a complete sync leaves `blocked`.

One coordinator serves all the ranks of an engine, so only one clock times the lease, and every rank hears one verdict.
"""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from qrefit._errors import QrefitError, SyncError
from qrefit._transaction.messages import checked
from qrefit._transport.wire import VERSION, Message

_log = logging.getLogger("qrefit")
_REMEMBERED_ATTEMPTS = 64


class Host(Protocol):
    """What the coordinator needs from an engine."""

    def ranks(self, message: Message, payload: Any = b"") -> list[Message]:
        """Has every `Rank` handle the message, between forward passes, and returns all their replies."""

    def pause(self, in_flight: str) -> None:
        """On return no forward pass runs, and none starts before `resume`."""

    def resume(self) -> None:
        """Undoes `pause`, whether or not that returned, but not a pause of the user's."""

    def publish(self, version: int | None, blocked: str | None) -> None:
        """Sets what replies report. While `blocked` gives a reason, every request must fail with it."""

    def describe(self) -> Message:
        """Adds to the handshake. Raises if the engine cannot take part in a refit."""


@dataclass(slots=True)
class _Attempt:
    begin: Message
    renewed: float = field(default_factory=time.monotonic)
    paused_at: float | None = None
    replies: dict[object, Message] = field(default_factory=dict)
    buckets: int = 0
    outcome: Message | None = None
    over: threading.Event = field(default_factory=threading.Event)


class Coordinator:
    """`blocked` is the reason why the engine starts without weights, if it does."""

    def __init__(self, host: Host, *, blocked: str | None = None) -> None:
        self._host = host
        self._lock = threading.RLock()
        self._attempts: dict[str, _Attempt] = {}
        self._open: _Attempt | None = None
        self._digest: str | None = None
        self.version: int | None = None if blocked else 0
        self._last_version = 0
        self.blocked = blocked
        self.asleep = False
        self.max_payload = 0  # Known from the first handshake on.
        host.publish(self.version, blocked)

    def handle(self, message: Message, payload: Any = b"") -> Message:
        """Any thread may call it. A repeated message is answered as before, and applied once."""
        try:
            message = checked(message)
            if message["op"] == "heartbeat":  # It must not wait behind a long drain.
                self._renew(message)
                return {"qrefit": VERSION}
            with self._lock:
                try:
                    reply = self._dispatch(message, payload)
                finally:
                    self._renew(message)
        except QrefitError as error:
            reply = {"error": str(error)}
        return {"qrefit": VERSION, **self._status(), **reply}

    def _status(self) -> Message:
        state = "updating" if self._open and self._open.paused_at else "blocked" if self.blocked else "serving"
        return {"state": state, "version": self.version}

    def _renew(self, message: Message) -> None:
        if attempt := self._attempts.get(message.get("attempt", "")):
            attempt.renewed = time.monotonic()

    def _ranks(self, message: Message, payload: Any = b"") -> list[Message]:
        replies = self._host.ranks(message, payload)
        for rank, reply in enumerate(replies):
            if "error" in reply:
                raise SyncError(f"On rank {rank}: {reply['error']}" if len(replies) > 1 else reply["error"])
        return replies

    def _dispatch(self, message: Message, payload: Any) -> Message:
        op = message["op"]
        if op == "hello":
            return self._hello()
        if "attempt" not in message:
            return {"ranks": self._ranks(message)}
        if op == "begin" and message["attempt"] not in self._attempts:
            self._start(message)
        attempt = self._attempts.get(message["attempt"])
        if attempt is None:
            raise SyncError("The engine does not know this attempt. It may have restarted.")
        key = op, message.get("number")
        if attempt.outcome is None and key not in attempt.replies:
            try:
                attempt.replies[key] = getattr(self, f"_{op}")(attempt, message, payload)
            except BaseException as error:
                known = isinstance(error, QrefitError)
                self._fail(attempt, str(error) if known else f"The engine failed at `{op}`: {error!r}.")
                if not isinstance(error, Exception):
                    raise
        return attempt.outcome or attempt.replies[key]

    def _hello(self) -> Message:
        description, ranks = self._host.describe(), self._ranks({"op": "hello"})
        if len({rank["digest"] for rank in ranks}) != 1:
            raise SyncError("The engine's ranks have different manifests. Install the same packages on every host.")
        self._digest, self.max_payload = ranks[0]["digest"], ranks[0]["max_payload"]
        return description | {"ranks": ranks, "manifest": self._ranks({"op": "manifest"})[0]["manifest"]}

    def _start(self, begin: Message) -> None:
        if self._digest is None:
            self._hello()
        if begin["digest"] != self._digest:
            raise SyncError("The engine now has another model or recipe than this link. Connect again.")
        if self.asleep:
            raise SyncError("The engine's weights are released. Resume its `weights` memory first.")
        if self._open and begin["verify"] and not self._open.begin["verify"]:
            raise SyncError("A sync is in progress. Verify after it.")
        if self._open:
            self._fail(self._open, "A newer attempt took this one's place.")
        self._open = self._attempts[begin["attempt"]] = _Attempt(begin)
        while len(self._attempts) > _REMEMBERED_ATTEMPTS:
            del self._attempts[next(iter(self._attempts))]
        threading.Thread(target=self._watch, args=(self._open,), name="qrefit-lease", daemon=True).start()

    def _watch(self, attempt: _Attempt) -> None:
        lease = attempt.begin["lease"]
        while not attempt.over.wait(attempt.renewed + lease - time.monotonic()):
            with self._lock:
                if attempt.outcome is None and time.monotonic() >= attempt.renewed + lease:
                    _log.warning("The trainer has been silent for %g s, so its sync is abandoned.", lease)
                    self._fail(attempt, f"The trainer was silent for {lease:g} s, so its lease ended.")
                    self._host.ranks({"op": "detach", "token": attempt.begin["token"]})

    def _begin(self, attempt: _Attempt, message: Message, payload: Any) -> Message:
        # A blocked engine has nothing worth restoring.
        rollback = None if self.blocked or message["verify"] else message["rollback"]
        ranks = self._ranks(message | {"rollback": rollback})
        attached = all(rank["attached"] for rank in ranks)
        return {"attached": attached, "rollback": ranks[0]["rollback"], "next_version": self._last_version + 1}

    def _bucket(self, attempt: _Attempt, message: Message, payload: Any) -> Message:
        if message["number"] != attempt.buckets:
            raise SyncError(f"Bucket {message['number']} came where bucket {attempt.buckets} was due.")
        attempt.buckets += 1
        attempt.begin["token"] = message["token"]
        started = time.perf_counter()
        # Not before the first bucket: until then the trainer may still find a mistake, and serving is not disturbed.
        self._pause(attempt)
        drained = time.perf_counter() - started
        return {"drain": drained, "rebuild": max(rank["seconds"] for rank in self._ranks(message, payload))}

    def _pause(self, attempt: _Attempt) -> None:
        if attempt.paused_at is None and not attempt.begin["verify"]:
            attempt.paused_at = time.perf_counter()
            self._host.pause(attempt.begin["in_flight"])

    def _commit(self, attempt: _Attempt, message: Message, payload: Any) -> Message:
        self._pause(attempt)
        ranks = self._ranks(attempt.begin | {"op": "vote"})
        outcome = {key: sorted({each for rank in ranks for each in rank[key]}) for key in ("differing", "notices")}
        if attempt.begin["verify"]:
            return self._close(attempt, outcome)
        version = message["version"]
        self._host.publish(version, None)
        self.version, self._last_version, self.blocked = version, version, None
        return self._close(attempt, {"committed": version, **outcome})

    def _abort(self, attempt: _Attempt, message: Message, payload: Any) -> Message:
        raise SyncError("The trainer gave this attempt up.")

    def _fail(self, attempt: _Attempt, reason: str) -> None:
        if attempt.outcome is None and attempt.paused_at is not None:
            whole = False
            try:
                whole = all(reply.get("whole") for reply in self._host.ranks({"op": "roll_back"}))
            except Exception:
                _log.exception("The rollback failed.")
            finally:
                # Whatever interrupts the rollback, a mixture must not be served.
                if not whole:
                    self.version, self.blocked = None, f"A sync failed half-way. {reason}"
                self._host.publish(self.version, self.blocked)
        self._close(attempt, attempt.outcome or {"error": reason})

    def _close(self, attempt: _Attempt, outcome: Message) -> Message:
        attempt.outcome, attempt.replies, self._open = outcome, {}, None
        attempt.over.set()
        if attempt.paused_at is not None:
            self._host.resume()
            outcome["pause_seconds"] = time.perf_counter() - attempt.paused_at
        self._host.ranks({"op": "end"})
        return outcome

    def sleep(self, release: Callable[[], None], wipes: bool) -> None:
        """Has the engine `release` its weights' memory. If that raises, the engine is taken to be awake."""
        with self._lock:
            if self._open:
                self._fail(self._open, "The engine was put to sleep during this attempt.")
            self.asleep = True
            try:
                if wipes:
                    self._ranks({"op": "sleep"})
                release()
            except BaseException:
                self.wake()
                raise
            if wipes:
                self.version, self.blocked = None, "Its weights were released."
                self._host.publish(self.version, self.blocked)

    def wake(self) -> None:
        """Call once the memory is back."""
        with self._lock:
            self._ranks({"op": "wake"})
            self.asleep = False
