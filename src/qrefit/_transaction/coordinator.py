"""The transaction: `serving -> updating -> serving`, or `-> blocked`. Only a complete sync leaves `blocked`.

One coordinator serves all the ranks of an engine, so only one clock times the lease, and every rank hears one verdict.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

from qrefit._errors import QrefitError, SyncError
from qrefit._transaction import messages as m
from qrefit._transaction.images import Images
from qrefit._transaction.journal import Journal
from qrefit._transaction.loras import LoraHost, Loras
from qrefit._transaction.scores import Scores
from qrefit._transaction.transaction import GIVEN_UP, Transaction
from qrefit._transaction.uploads import Uploads
from qrefit._transport.wire import VERSION, Message

if TYPE_CHECKING:
    from qrefit._transaction.supervisor import Supervisor

_log = logging.getLogger("qrefit")
_REMEMBERED_ATTEMPTS = 64
# For a rank that runs and yet hangs. Nothing tells it from one that compiles kernels, so the limit is far off.
_STEP_SECONDS = 3600
# For the first handshake with ranks on other hosts, which starts their pulses.
_BLIND_LEASES = 10
# Between two questions to the ranks whether a round has arrived, at first and at most.
_POLL_SECONDS = 0.001, 0.02


class Host(Protocol):
    """What the coordinator needs from an engine."""

    def ranks(self, message: Message) -> list[Message]:
        """Has every `Rank` handle the message, between forward passes, and returns all their replies."""

    def pause(self, in_flight: str, check: Callable[[], None]) -> None:
        """No forward pass runs from the ranks' next step until `resume`. A long wait is to call `check` often."""

    def resume(self) -> bool | None:
        """Undoes `pause`, whether or not that returned, but not a pause of the user's. True if it has sent `End` too.

        If it raises, requests may still be held, unless the engine is blocked.
        """

    def publish(self, version: int | None, blocked: str | None) -> None:
        """Sets what replies report. While `blocked` gives a reason, every request must fail with it."""

    def describe(self) -> Message:
        """Adds to the handshake. Raises if the engine cannot take part in a refit."""

    def score(self, prompts: list[list[int]], steps: int, seconds: float) -> Scores:
        """Runs the prompts as ordinary requests. Raises TimeoutError if they have not ended after `seconds`."""


class Half(Protocol):
    """What the coordinator needs besides from an engine that serves only prefill, or only decoding."""

    def admit_only(self, rooms: list[int] | None) -> list[int]:
        """Holds back new requests that are in none of these rooms, or with None none. Returns the rooms that are in."""

    def drain(self, in_flight: str, check: Callable[[], None]) -> None:
        """Waits until no request runs."""


def _from_image(layers: list[str] | None) -> m.OnImage:
    return m.OnImage(action="rebuild", arguments={"layers": layers})


def _poll(attempt: Transaction, ask: Callable[[], bool]) -> None:
    """Asks the ranks again and again. One that waited for the network would stop generating meanwhile."""
    delay, longest = _POLL_SECONDS
    while not ask():
        attempt.check()
        time.sleep(delay := min(2 * delay, longest))


class Coordinator:
    """Answers a link's messages for one engine.

    `blocked` is the reason why the engine starts without weights, if it does. An engine whose ranks are other processes
    has a `supervisor`. Without one, each step runs in the thread that brings its message.
    """

    def __init__(
        self,
        host: Host,
        *,
        blocked: str | None = None,
        supervisor: "Supervisor | None" = None,
        journal: Journal | None = None,
        half: Half | None = None,
        lora_host: LoraHost | None = None,
    ) -> None:
        self._half = half
        self._host, self._supervisor, self._journal = host, supervisor, journal or Journal()
        self._recipe: Message | None = None
        self._lock = threading.RLock()
        self._attempts: dict[str, Transaction] = {}
        self._open: Transaction | None = None
        self._members: list[Message] = []
        self._images = Images(self._ranks)
        self.uploads = Uploads(self._ranks, listens=supervisor is not None)
        self._loras = None if lora_host is None else Loras(lora_host, self._ranks, self.uploads)
        self._wakes_as: int | None = None  # The version that the image can bring back after a sleep.
        self.version: int | None = None if blocked else 0
        self._last_version = 0
        self.blocked = blocked
        self.asleep = False
        self.max_payload = 0  # Known from the first handshake on.
        self._publish()

    def _publish(self) -> None:
        self._host.publish(self.version, self.blocked)
        self._journal.note_state(**self._status())

    def handle(self, message: Message, payload: Any = b"") -> Message:
        """Any thread may call it. A repeated message is answered as before, and applied once."""
        try:
            request = m.read(message, m.REQUESTS)
            # These three must not wait behind a long drain, or behind the round before.
            if isinstance(request, m.Heartbeat | m.Interrupt):
                self._renew(request)
                return {"qrefit": VERSION}
            if isinstance(request, m.Put):
                self.uploads.put(request, payload, self._attempt_of(request))
                return {"qrefit": VERSION}
            reply = self._report(request) if isinstance(request, m.Status) else self._supervised(request, payload)
        except QrefitError as error:
            reply = {"error": str(error)}
        return {"qrefit": VERSION, **self._status(), **reply}

    def _report(self, request: m.Status) -> Message:
        """It waits for the ranks only if they have never been met, and then no attempt can be open."""
        if self._recipe is None and "error" in (reply := self._supervised(m.Hello(lease=request.lease), b"")):
            return reply
        ranks = [{key: rank[key] for key in ("hostname", "pid", "device")} for rank in self._members]
        report = {"reason": self.blocked, "recipe": self._recipe, "ranks": ranks, **self._journal.summary()}
        if trouble := self._supervisor and self._supervisor.trouble():
            report |= {"state": "unknown", "version": None, "reason": trouble}
        return report

    def _attempt_of(self, request: m.Request) -> Transaction | None:
        return self._attempts.get(request.attempt) if isinstance(request, m.InAttempt) else None

    def _supervised(self, request: m.Request, payload: Any) -> Message:
        """If the ranks do not answer, the trainer is told so at once. The attempt is undone when they do."""
        refused = threading.Event()
        if self._supervisor is None:
            return self._step(request, payload, refused)
        attempt = self._attempt_of(request)
        lease = request.lease or (attempt.begin.lease if attempt else m.LEASE_SECONDS)
        limit = _STEP_SECONDS + (attempt.drain_seconds if attempt and attempt.paused_at is None else 0)
        if isinstance(request, m.Hello) and self._supervisor.is_blind():
            limit = min(limit, _BLIND_LEASES * lease)
        try:
            return self._supervisor.run(lambda: self._step(request, payload, refused), lease, limit)
        except m.Unanswered as error:
            refused.set()
            _log.warning("%s", error)
            reply = {"error": str(error), "state": "unknown", "version": None}
            attempt = self._attempt_of(request)
            if attempt and "committed" in (outcome := attempt.abandon(str(error)) or {}):
                reply |= dict.fromkeys(("committed", "version"), outcome["committed"])
            return reply

    def _step(self, request: m.Request, payload: Any, refused: threading.Event) -> Message:
        if isinstance(request, m.Score):  # Its requests wait for a sync as others do, so it must not hold the lock.
            return self._score(request)
        with self._lock:
            try:
                return {} if refused.is_set() else self._dispatch(request, payload)
            finally:
                self._renew(request)

    def drain_check(self) -> Callable[[], None]:
        """For a host that waits for requests within `ranks`. It is what `pause` gets, while an attempt is open."""
        return self._open.drain_check() if self._open else lambda: None

    def _status(self) -> Message:
        state = "updating" if self._open and self._open.paused_at else "blocked" if self.blocked else "serving"
        return {"state": state, "version": self.version}

    def _score(self, request: m.Score) -> Message:
        version, seconds = self.version, request.seconds
        if self._half:
            raise SyncError("It serves half of each request. Check this model in a whole engine, and verify here.")
        try:
            if request.lora is None:
                scores = self._host.score(request.prompts, request.steps, seconds)
            else:
                scores = self._served_loras().host.score(request.prompts, request.steps, seconds, request.lora)
        except (TimeoutError, asyncio.TimeoutError):
            raise SyncError(f"The engine did not generate within {seconds:g} s. See that it is not paused.") from None
        except QrefitError:
            raise
        except Exception as error:
            raise SyncError(f"The engine could not run the check's tokens: {type(error).__name__}: {error}") from error
        if self.version != version:
            raise SyncError("The engine was refitted during the check. Check again once no other link syncs it.")
        return {"version": version, "scores": scores}

    def _served_loras(self) -> Loras:
        if self._loras is None:
            raise SyncError("This engine serves no adapters.")
        if self._half:
            raise SyncError("It serves half of each request, and the other half might have another adapter.")
        return self._loras

    def _renew(self, request: m.Request) -> None:
        if attempt := self._attempt_of(request):
            attempt.renewed = time.monotonic()
            if isinstance(request, m.Interrupt):
                attempt.interrupted, attempt.cause = True, request.cause

    def _ranks(self, step: m.Typed) -> list[Message]:
        try:
            replies = self._host.ranks(step.to_dict())
        except QrefitError:
            raise
        except Exception as error:
            raise SyncError(f"The engine's ranks failed at `{step.op}`: {error!r}. See its log.") from error
        for rank, reply in enumerate(replies):
            if "error" in reply:
                raise SyncError(f"On rank {rank}: {reply['error']}" if len(replies) > 1 else reply["error"])
        return replies

    def _dispatch(self, request: m.Request, payload: Any) -> Message:
        if isinstance(request, m.Hello):
            return self._hello()
        if not self._members:
            self._hello()
        if isinstance(request, m.Attach | m.Join) and request.size > self.max_payload:
            raise SyncError(f"A buffer of {request.size} bytes is larger than this model can need.")
        if isinstance(request, m.Join):
            request = replace(request, ids=[rank["id"] for rank in self._members])
        if isinstance(request, m.LoraPart | m.LoraSwap):
            return self._served_loras().handle(request, payload, self._members)
        if not isinstance(request, m.InAttempt):
            return {"ranks": self._ranks(request)}
        if isinstance(request, m.Begin) and request.attempt not in self._attempts:
            self._start(request)
        if (attempt := self._attempt_of(request)) is None:
            raise SyncError("The engine does not know this attempt. It may have restarted.")
        key = request.op, getattr(request, "number", None), getattr(request, "start", None)
        if attempt.outcome is None and (key not in attempt.replies or isinstance(request, m.Open)):
            try:
                attempt.replies[key] = self._advance(attempt, request, payload)
                if attempt.outcome is None:
                    attempt.require_awaited()
            except BaseException as error:
                known = isinstance(error, QrefitError)
                self._fail(attempt, str(error) if known else f"The engine failed at `{request.op}`: {error!r}.")
                if not isinstance(error, Exception):
                    raise
        return attempt.outcome or attempt.replies[key]

    def _advance(self, attempt: Transaction, request: m.InAttempt, payload: Any) -> Message:
        match request:
            case m.Begin():
                return self._begin(attempt)
            case m.Shares():
                ranks = self._ranks(request)
                needs, ids = {rank["share"]: rank["needs"] for rank in ranks}, [rank["id"] for rank in self._members]
                return {"needs": needs, "shares": [rank["share"] for rank in ranks], "ids": ids}
            case m.Open():
                ranks = self.uploads.open(request, self._members) if request.uploads else self._ranks(request)
                return {"ranks": ranks}
            case m.Round():
                return self._round(attempt, request)
            case m.Bucket() | m.Chunk():
                return self._pushed(attempt, request, payload)
            case m.Gate():
                return self._gate(attempt, request)
            case m.Prepare():
                attempt.votes, attempt.in_doubt = self._vote(attempt, request.image), True
                return {}
            case m.Commit():
                return self._commit(attempt, request)
            case m.Abort():
                attempt.cause, attempt.in_doubt = request.cause, attempt.in_doubt and not request.undecided
        raise SyncError(GIVEN_UP)

    def _hello(self) -> Message:
        description, ranks = self._host.describe(), self._ranks(m.Hello())
        if len({(rank["digest"], rank["draft"]) for rank in ranks}) != 1:
            raise SyncError("The engine's ranks have different manifests. Install the same packages on every host.")
        self._members, self.max_payload = ranks, ranks[0]["max_payload"]
        unwatched = [] if self._supervisor is None else self._supervisor.meet(ranks, self._ranks)
        described = self._ranks(m.Describe())[0]
        manifest, self._recipe = described["manifest"], described["recipe"]
        abilities = {"deadlines": True, "shares": True, "lora": self._loras is not None}
        return description | abilities | {"ranks": ranks, "manifest": manifest, "unwatched": unwatched}

    def _start(self, begin: m.Begin) -> None:
        if begin.verify and begin.image:
            raise SyncError("A verification cannot be staged.")
        if begin.digest != self._members[0]["digest"] or begin.draft not in (None, self._members[0]["draft"]):
            raise SyncError("The engine now has another model or recipe than this link. Connect again.")
        if self._half and not begin.verify and not begin.together:
            raise SyncError("This engine commits only together with its other half. Upgrade the trainer's qrefit.")
        if self._half and begin.in_flight == "continue":
            raise SyncError(
                "With prefill and decode apart a request cannot go on under new weights, since its keys and values "
                "would be of the old ones. Connect with in_flight='drain' or 'abort'."
            )
        if self.asleep:
            raise SyncError("The engine's weights are released. Resume its `weights` memory first.")
        if self._open and begin.verify and not self._open.begin.verify:
            raise SyncError("A sync is in progress. Verify after it.")
        attempt = Transaction(begin, begin.token)
        # An engine that was stopped finds the messages of several attempts waiting, in no certain order.
        if any(attempt.precedes(other) for other in self._attempts.values()):
            raise SyncError(GIVEN_UP)
        if self._open:
            self._fail(self._open, "A newer attempt took this one's place.")
        self._open = self._attempts[begin.attempt] = attempt
        while len(self._attempts) > _REMEMBERED_ATTEMPTS:
            del self._attempts[next(iter(self._attempts))]
        threading.Thread(target=self._watch, args=(self._open,), name="qrefit-lease", daemon=True).start()

    def _watch(self, attempt: Transaction) -> None:
        while not attempt.over.wait(attempt.renewed + attempt.begin.lease - time.monotonic()):
            with self._lock:
                try:
                    if attempt.outcome is None:
                        attempt.check()
                except SyncError as error:
                    self._fail(attempt, str(error))
                    self._tidy(m.Detach(token=attempt.token))

    def _tidy(self, step: m.Typed) -> None:
        """For a step that only frees memory. Its failure changes nothing about what is served."""
        try:
            self._ranks(step)
        except SyncError as error:
            _log.warning("The engine could not free what a sync has used. %s", error)

    def _begin(self, attempt: Transaction) -> Message:
        begin = attempt.begin
        rollback = None if self.blocked or begin.verify else begin.rollback  # A blocked engine has nothing to restore.
        if begin.image:
            self._images.open(begin, self._members)
            attempt.from_image = rollback is not None and self._images.name is not None
        ranks = self._ranks(replace(begin, rollback=None if attempt.from_image else rollback))
        # One rank may well have no share of a tensor. If none has, the engine does not know its name.
        for name in sorted(set.intersection(*(set(rank["dropped"]) for rank in ranks))):
            raise SyncError(
                f"The engine's loader drops {name} without using it. "
                "If the engine has no need of it, add it to the recipe's `frozen`, and confirm that with link.check."
            )
        attempt.in_step = all(rank["layers"] == ranks[0]["layers"] for rank in ranks)
        return {
            "attached": all(rank["attached"] for rank in ranks),
            "rollback": "image" if attempt.from_image else ranks[0]["rollback"],
            "next_version": self._last_version + 1,
            "base": self._images.name,
        }

    def _rebuild(self, attempt: Transaction, step: m.Typed) -> Message:
        # The pause starts only here: until then the trainer may still find a mistake, and serving is not disturbed.
        started = time.perf_counter()
        self._pause(attempt)
        drained = time.perf_counter() - started
        attempt.require_awaited()  # Or else the trainer has filled the buffer anew.
        attempt.wrote = not attempt.begin.verify
        ranks = self._ranks(step)
        taken = {rank.get("rounds", attempt.rounds) for rank in ranks}
        attempt.rounds, attempt.in_step = min(taken), attempt.in_step and len(taken) == 1
        times = {"drain": drained, "rebuild": max(rank["seconds"] for rank in ranks)}
        return times | {"bytes": [rank.get("bytes", 0) for rank in ranks]}

    def _round(self, attempt: Transaction, request: m.Round) -> Message:
        if not attempt.begin.shares:
            raise SyncError("An attempt that began without `shares` takes no rounds.")
        attempt.count_round(request.number)
        staged = attempt.begin.image is not None
        pull: Message = {"attempt": request.attempt, "token": attempt.token, "number": request.number}
        pull |= {"base": self._images.name if staged else None, "staged": staged, "via": request.via}
        if staged:
            reply = self._stage(attempt, m.Stage(at_hand=request.at_hand, onward=request.onward, **pull))
        else:
            if attempt.paused_at is None and not request.at_hand:
                _poll(attempt, lambda: all(rank["arrived"] for rank in self._ranks(m.Arrive(**pull))))
            reply = self._rebuild(attempt, m.Rebuild(onward=request.onward and attempt.in_step, **pull))
        self.uploads.depot.release(request.attempt, request.number)
        attempt.received += sum(reply["bytes"])
        return reply | {"rounds": attempt.rounds}

    def _stage(self, attempt: Transaction, step: m.Stage) -> Message:
        trips: list[list[Message]] = []

        def is_staged() -> bool:
            trips.append(self._ranks(step))
            return all(rank["rounds"] > step.number for rank in trips[-1])

        _poll(attempt, is_staged)
        attempt.rounds = min(rank["rounds"] for rank in trips[-1])
        return {"bytes": [sum(reply["bytes"] for reply in rank) for rank in zip(*trips, strict=True)]}

    def _pushed(self, attempt: Transaction, request: m.Bucket | m.Chunk, payload: Any) -> Message:
        if attempt.begin.shares or isinstance(request, m.Chunk) != bool(attempt.begin.image):
            raise SyncError("Rounds, buckets and chunks of an image cannot be mixed in one attempt.")
        attempt.token = request.token or attempt.token
        attempt.received += (len(payload) or request.nbytes) * len(self._members)
        if isinstance(request, m.Bucket):
            attempt.count_round(request.number)
        else:
            self._images.admit(request)
        with self.uploads.pushed(request, payload, self._members) as step:
            if isinstance(request, m.Bucket):
                return self._rebuild(attempt, step)
            self._ranks(step)
            return {}

    def _pause(self, attempt: Transaction) -> None:
        if attempt.paused_at is None and not attempt.begin.verify:
            attempt.paused_at = time.perf_counter()
            self._journal.note_state(**self._status())
            self._host.pause(attempt.begin.in_flight, attempt.drain_check())

    def _gate(self, attempt: Transaction, request: m.Gate) -> Message:
        if self._half is None:
            raise SyncError("This engine serves whole requests, and has no gate.")
        started = time.perf_counter()
        attempt.gated_at = attempt.gated_at or started
        rooms = self._half.admit_only(request.rooms)
        if request.drain:
            self._half.drain(attempt.begin.in_flight, attempt.drain_check())
        return {"rooms": rooms, "drain": time.perf_counter() - started}

    def _vote(self, attempt: Transaction, image: str | None) -> Message:
        begin, times = attempt.begin, {}
        if begin.image:
            changed = self._images.seal(image)
            is_live = self._images.name is not None and not self.blocked
            times = self._rebuild(attempt, _from_image(changed if is_live else None))
        self._pause(attempt)
        ranks = self._ranks(m.Vote(verify=begin.verify, staged=begin.image is not None))
        return times | {key: sorted({x for rank in ranks for x in rank[key]}) for key in ("differing", "notices")}

    def _commit(self, attempt: Transaction, request: m.Commit) -> Message:
        outcome = attempt.votes or self._vote(attempt, request.image)
        if not attempt.begin.verify:
            attempt.image = request.image if attempt.begin.image else None
            outcome = {"committed": request.version, **outcome}
        attempt.succeed(outcome)
        return self._close(attempt, outcome)

    def _fail(self, attempt: Transaction, reason: str) -> None:
        if attempt.outcome is None:
            whole = attempt.paused_at is None
            try:
                if attempt.begin.image:
                    self._images.undo()
                roll_back = m.RollBack(from_image=attempt.from_image and self._images.name is not None)
                whole = whole or all(reply.get("whole") for reply in self._host.ranks(roll_back.to_dict()))
            except Exception:
                _log.exception("The rollback failed.")
            finally:
                # Whatever interrupts the rollback, a mixture must not be served.
                if not whole:
                    self._block(f"A sync failed half-way. {reason}")
                elif attempt.in_doubt:
                    self._block(f"Its other half may have committed a sync that it has not. {reason}")
        self._close(attempt, attempt.outcome or {"error": reason})

    def _block(self, reason: str) -> None:
        self.version, self.blocked = None, reason
        self._publish()

    def _resume(self, attempt: Transaction, outcome: Message) -> tuple[Message, bool | None]:
        """The outcome and the host's answer. If the engine cannot go on, that is a failure, and requests fail too."""
        try:
            return outcome, self._host.resume()
        except Exception as error:
            reason = f"The engine could not resume: {error if isinstance(error, QrefitError) else repr(error)}"
            attempt.outcome = outcome = {"error": f"{outcome.get('error', '')} {reason}".lstrip()}
            self._block(reason)
            with suppress(Exception):
                self._host.resume()  # It lets the requests that wait come to their error.
        return outcome, False

    def _close(self, attempt: Transaction, outcome: Message) -> Message:
        """Setting the outcome decides the attempt. If the rest is interrupted, `_fail` repeats it."""
        attempt.outcome, attempt.replies, self._open = outcome, {}, None
        if "committed" in outcome:
            self.version = self._last_version = outcome["committed"]
            self.blocked, self._images.name = None, attempt.image
            self._publish()
        attempt.over.set()
        ended = None
        if attempt.paused_at is not None:
            outcome, ended = self._resume(attempt, outcome)
            outcome["pause_seconds"] = time.perf_counter() - (attempt.gated_at or attempt.paused_at)
        if self._half and attempt.gated_at is not None:
            self._half.admit_only(None)
        self._journal.note_state(**self._status())
        if not attempt.begin.verify and not attempt.noted:
            attempt.noted = True
            self._journal.note_end(attempt, outcome, self.version)
        if self._images.name is None:
            self._images.drop()
        if not ended:
            self._tidy(m.End())
        self.uploads.depot.end(attempt.begin.attempt)
        return outcome

    def sleep(self, release: Callable[[], None], wipes: bool) -> None:
        """Has the engine `release` its weights' memory. If that raises, the engine is taken to be awake."""
        with self._lock:
            if self.asleep:  # What there was to save is saved, and the memory no longer holds it.
                release()
                return
            if self._open:
                self._fail(self._open, "The engine was put to sleep during this attempt.")
            self.asleep = True
            try:
                self._ranks(m.Sleep(wipes=wipes))
                release()
            except BaseException:
                self.wake()
                raise
            if wipes:
                self._wakes_as = self.version
                self._block("Its weights were released.")

    def wake(self) -> None:
        """Call once the memory is back. An engine that holds an image restores its weights from it."""
        with self._lock:
            self._ranks(m.Wake())
            self.asleep, version, self._wakes_as = False, self._wakes_as, None
            if version is not None and self._images.name is not None:
                try:
                    self._ranks(_from_image(None))
                except SyncError as error:
                    self.blocked = f"Its weights were released, and could not be restored. {error}"
                else:
                    self.version, self.blocked = version, None
                self._publish()
                self._tidy(m.End())
