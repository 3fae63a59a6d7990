"""A link's conversation with one engine."""

import itertools
import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from qrefit._errors import EngineStatus, SyncError
from qrefit._link.status import EngineReport, read_status
from qrefit._manifest import Manifest
from qrefit._transaction import LocalEngine
from qrefit._transaction import messages as m
from qrefit._transport.http import HttpEndpoint
from qrefit._transport.lane import Lane
from qrefit._transport.threads import Serial, in_background
from qrefit._transport.wire import Endpoint, Message

# Every message is safe to repeat, so one whose reply was lost is simply sent again.
_RETRY_DELAYS = (0.05, 0.5)
_TELL_SECONDS = 10.0


class Foreign(SyncError):
    """A server answers, and is no engine of qrefit's."""


def serving(status: Message) -> str:
    """What an engine serves after a failed attempt, from its last reply."""
    if "committed" in status:
        return f"The sync had already completed: the engine serves version {status['committed']}."
    if status.get("state") == "serving":
        return f"Nothing changed: the engine still serves version {status['version']}."
    if status.get("state") == "blocked":
        return "The engine is blocked, and refuses to generate until a sync succeeds."
    if status.get("state") == "updating":
        return "The engine is paused for another sync."
    return "The engine's state is unknown. If it runs, it serves one whole version, or none, once the lease ends."


def result_of(future: Future[Any]) -> Any:
    """Waits in short stretches, since a Ctrl-C that comes just before a wait is not raised until that wait ends."""
    while not future.done():
        wait([future], timeout=0.2)
    return future.result()


class Replica:
    """One engine of a link. Messages go out in order, from a thread, while the caller quantizes the next bucket.

    A reply may rightly take long, so it has no timeout. Heartbeats go with it, and end the wait if they get no answer.
    """

    def __init__(self, engine: Any, endpoint: Endpoint, lease: float) -> None:
        self.engine, self.endpoint, self._lease = engine, endpoint, lease
        # Whether its ranks are in this process.
        self.is_local = isinstance(endpoint, LocalEngine) or getattr(endpoint, "is_local", False)
        self.is_remote = isinstance(endpoint, HttpEndpoint)
        self.status = EngineStatus(endpoint.name, "unknown", None)
        self._silent = False
        self._beats_over = threading.Event()
        self._beats_over.set()
        self.reset()
        try:
            self.hello = self.call(m.Hello())
            if not self.hello.get("shares"):
                raise SyncError(
                    f"{endpoint.name} runs an older qrefit, which cannot take each rank's share. Upgrade qrefit in "
                    "the engine's environment, and restart the engine. It will still serve older trainers."
                )
        except BaseException:
            endpoint.close()
            raise
        self.manifest = Manifest.from_dict(self.hello["manifest"])
        if self.manifest.digest != self.hello["ranks"][0]["digest"]:
            raise SyncError(f"{endpoint.name} reads its manifest otherwise. Install one qrefit on both sides.")
        self.key = uuid.uuid4().hex
        self.device_type: str = self.hello["ranks"][0]["device"]
        self.attached = False
        self.uploads: list[tuple[int, str, Lane]] = []  # The sources and shares that go over HTTP, with their lanes.
        self._committed = 0
        self._taken = "", 0  # An attempt, and how many of its rounds all ranks have had.
        self.check_thread = getattr(endpoint, "check_thread", lambda background: None)
        self._worker = None if self.is_local else Serial("qrefit-link")
        self._uploader: Serial | None = None
        self._puts: deque[Future[None]] = deque(maxlen=2)  # A lane's second next take overwrites a parcel.

    @property
    def hosts(self) -> list[str]:
        """Names by which the hosts of its ranks are reached."""
        store = self.hello["ranks"][0]["store"]
        named = urlsplit(self.endpoint.name).hostname if isinstance(self.endpoint, HttpEndpoint) else None
        return [named or "127.0.0.1", *(store or ())[:1]]

    def is_attached(self) -> bool:
        """Once an attempt has begun: whether all its lanes are still open."""
        return self.attached and self.replies["begin"]["attached"] and all(lane.is_open for *_, lane in self.uploads)

    @property
    def weight_only(self) -> frozenset[str]:
        """The formats whose activations it leaves alone, if its manifest names no kernels."""
        return frozenset(self.hello.get("weight_only", ()) if self.manifest.kernels is None else ())

    def reset(self) -> None:
        """Forgets the last attempt."""
        self.error: str | None = None
        self.replies: dict[str, Message] = {}
        self.seconds: Counter[str] = Counter()
        self.received: list[int] = []  # Bytes, by rank.

    def start_heartbeats(self, attempt: str, over: threading.Event) -> None:
        """They renew the attempt's lease until `over` is set. An engine that was silent before gets a new chance."""
        self._silent, self._beats_over = False, over
        threading.Thread(target=self._beat, args=(attempt, over), name="qrefit-heartbeat", daemon=True).start()

    def _beat(self, attempt: str, over: threading.Event) -> None:
        heard = time.monotonic()
        while not over.wait(self._lease / 4):
            if self.tell(m.Heartbeat(attempt=attempt), timeout=self._lease):
                heard = time.monotonic()
            elif time.monotonic() - heard >= self._lease and not over.is_set():
                self._silent = True
                if isinstance(self.endpoint, HttpEndpoint):
                    self.endpoint.sever()

    @contextmanager
    def _with_heartbeats(self) -> Iterator[None]:
        """Outside an attempt they name none. Every engine answers those too."""
        over = threading.Event()
        if self._beats_over.is_set() and isinstance(self.endpoint, HttpEndpoint):
            self.start_heartbeats("", over)
        try:
            yield
        finally:
            over.set()

    def _send(self, request: m.Request, payload: Any) -> Message:
        cause = None
        for delay in (0, *_RETRY_DELAYS):
            if delay and not self._silent:
                time.sleep(delay)
            if self._silent:
                break
            try:
                return self.endpoint.call(request.to_dict() | {"lease": self._lease}, payload)
            except OSError as error:
                cause = error
        reason = f"it has not answered for {self._lease:g} s" if self._silent else cause
        return {"error": f"{self.endpoint.name} cannot be reached: {reason}."}

    def _exchange(self, request: m.Request, payload: Any = b"") -> Message:
        reply = self._send(request, payload)
        if "state" in reply or "error" in reply:
            self.status = EngineStatus(self.endpoint.name, reply.get("state", "unknown"), reply.get("version"))
        return reply

    def call(self, request: m.Request, payload: bytes = b"") -> Message:
        """The reply to a message that is no step of an attempt. Raises if the engine refuses it."""
        with self._with_heartbeats():
            reply = self._exchange(request, payload)
        if "error" in reply:
            raise (Foreign if reply.get("foreign") else SyncError)(reply["error"])
        return reply

    def report(self) -> EngineReport:
        """It uses no heartbeats and changes nothing of an attempt, so it may run beside one."""
        message, name = m.Status(lease=self._lease).to_dict(), self.endpoint.name
        try:
            if isinstance(self.endpoint, HttpEndpoint):
                reply = self.endpoint.call(message, timeout=min(_TELL_SECONDS, self._lease))
            else:
                reply = self.endpoint.call(message)
        except OSError as error:
            reply = {"error": f"It cannot be reached: {error}."}
        report = read_status(name, reply)
        if self._beats_over.is_set():
            self.status = EngineStatus(name, report.state, report.version)
        return report

    def _step(self, request: m.InAttempt, upload: Future[list[Future[None]]] | None) -> None:
        started = time.perf_counter()
        for put in upload.result() if upload else ():
            put.result()
        if self.error is not None and not isinstance(request, m.Abort):
            return
        if isinstance(request, m.Round) and request.attempt == self._taken[0] and request.number < self._taken[1]:
            return  # Its ranks have gone on with it by themselves.
        reply = self.replies[request.op] = self._exchange(request)
        if error := reply.get("error"):
            self.error = self.error or error
        self.attached = self.attached and self.error is None  # Its lanes may be what failed.
        self._committed = reply.get("committed", self._committed)
        if isinstance(request, m.Round) and "error" not in reply:
            self._taken = request.attempt, reply["rounds"]
            self.received = list(map(sum, itertools.zip_longest(self.received, reply["bytes"], fillvalue=0)))
        inside = {phase: reply.get(phase, 0.0) for phase in ("drain", "rebuild")}
        phase = "transfer" if isinstance(request, m.Round) else request.op
        self.seconds.update(inside | {phase: time.perf_counter() - started - sum(inside.values())})

    def post(self, request: m.InAttempt, upload: Future[list[Future[None]]] | None = None) -> Future[None]:
        """One step of an attempt. After an error, only `abort` still goes out."""
        if self._worker is not None:
            return self._worker.submit(lambda: self._step(request, upload))
        self._step(request, upload)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def post_round(self, round: m.Round, base: str | None) -> Future[None]:
        """What goes over HTTP is uploaded first, while the engine still works on the round before."""
        if not self.uploads:
            return self.post(round)
        self._uploader = self._uploader or Serial("qrefit-upload")
        return self.post(round, self._uploader.submit(lambda: self._upload(round, base)))

    def _upload(self, round: m.Round, base: str | None) -> list[Future[None]]:
        """Two parcels are under way at once, so that one is sent while either end takes the other's checksum."""
        puts = []
        for source, share, lane in self.uploads:
            if len(self._puts) == self._puts.maxlen:
                wait([self._puts[0]])
            if self.error is not None:
                break
            place: Message = {"attempt": round.attempt, "source": source, "share": share, "number": round.number}
            try:
                cargo = lane.take(place | {"base": base, "exact": True}, lambda silent: silent > self._lease)
            except OSError as error:
                self.error = f"The weights of the trainer's rank {source} did not arrive: {error}."
            else:
                put = partial(self._put, m.Put(note=cargo.note, **place), cargo.data.cpu().numpy().data)
                puts.append(in_background("qrefit-put", put))
                self._puts.append(puts[-1])
        return puts

    def _put(self, request: m.Put, payload: memoryview) -> None:
        if error := self._exchange(request, payload).get("error"):
            self.error = self.error or error

    def next_version(self) -> int:
        """Once an attempt has begun. An engine that restarted counts from the start, and must not reuse a number."""
        return max(self.replies["begin"]["next_version"], self._committed + 1)

    def tell(self, request: m.Request, timeout: float | None = None) -> bool:
        """For messages whose loss does no harm. They pass those that wait in order. Returns whether a reply came."""
        message = request.to_dict() | {"lease": self._lease}
        try:
            if not isinstance(self.endpoint, HttpEndpoint):
                self.endpoint.call(message)
            elif not self._silent:
                self.endpoint.call(message, timeout=timeout or min(_TELL_SECONDS, self._lease / 4))
        except OSError:
            return False
        return not self._silent

    def close_uploads(self) -> None:
        uploads, self.uploads = self.uploads, []
        for *_, lane in uploads:
            lane.close()

    def detach(self, token: str) -> None:
        """Closes the lanes of the link with this token."""
        if "begin" in self.replies:
            self.tell(m.Detach(token=token))
        self.attached = False
        self.close_uploads()

    def close(self) -> None:
        for thread in (self._worker, self._uploader):
            if thread is not None:
                thread.close()
        self.endpoint.close()
