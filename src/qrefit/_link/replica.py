"""A link's conversation with one engine."""

import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

from qrefit._errors import EngineStatus, SyncError
from qrefit._manifest import Manifest
from qrefit._transaction import LocalEngine
from qrefit._transport.buffers import host_id
from qrefit._transport.http import HttpEndpoint
from qrefit._transport.threads import Serial
from qrefit._transport.wire import Endpoint, Message

# Every message is safe to repeat, so one whose reply was lost is simply sent again.
_RETRY_DELAYS = (0.05, 0.5)
_TELL_SECONDS = 10.0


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
        self.is_local = isinstance(endpoint, LocalEngine)
        self.status = EngineStatus(endpoint.name, "unknown", None)
        self._silent = False
        self._beats_over = threading.Event()
        self._beats_over.set()
        self.reset()
        try:
            self.hello = self.call({"op": "hello"})
        except BaseException:
            endpoint.close()
            raise
        self.manifest = Manifest.from_dict(self.hello["manifest"])
        if self.manifest.digest != self.hello["ranks"][0]["digest"]:
            raise SyncError(f"{endpoint.name} reads its manifest otherwise. Install one qrefit on both sides.")
        self.is_near = not self.is_local and all(rank["host"] == host_id() for rank in self.hello["ranks"])
        self.device_type: str = self.hello["ranks"][0]["device"]
        self.attached = False
        self._committed = 0
        self.check_thread = getattr(endpoint, "check_thread", lambda background: None)
        self._worker = None if self.is_local else Serial("qrefit-link")

    @property
    def by_message(self) -> bool:
        """Whether a bucket's bytes travel in its message, since the engine cannot read them where they lie."""
        return not (self.is_local or self.attached)

    @property
    def weight_only(self) -> frozenset[str]:
        """The formats whose activations it leaves alone, if its manifest names no kernels, as in the first release."""
        return frozenset(self.hello.get("weight_only", ()) if self.manifest.kernels is None else ())

    def reset(self) -> None:
        """Forgets the last attempt."""
        self.error: str | None = None
        self.replies: dict[str, Message] = {}
        self.seconds: Counter[str] = Counter()

    def start_heartbeats(self, attempt: str, over: threading.Event) -> None:
        """They renew the attempt's lease until `over` is set. An engine that was silent before gets a new chance."""
        self._silent, self._beats_over = False, over
        threading.Thread(target=self._beat, args=(attempt, over), name="qrefit-heartbeat", daemon=True).start()

    def _beat(self, attempt: str, over: threading.Event) -> None:
        heard = time.monotonic()
        while not over.wait(self._lease / 4):
            if self.tell({"op": "heartbeat", "attempt": attempt}, timeout=self._lease):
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

    def _send(self, message: Message, payload: Any, delays: Sequence[float]) -> Message:
        cause = None
        for delay in (0, *delays):
            if delay and not self._silent:
                time.sleep(delay)
            if self._silent:
                break
            try:
                return self.endpoint.call(message | {"lease": self._lease}, payload)
            except OSError as error:
                cause = error
        reason = f"it has not answered for {self._lease:g} s" if self._silent else cause
        return {"error": f"{self.endpoint.name} cannot be reached: {reason}."}

    def _exchange(self, message: Message, payload: Any = b"", delays: Sequence[float] = _RETRY_DELAYS) -> Message:
        reply = self._send(message, payload, delays)
        if "state" in reply or "error" in reply:
            self.status = EngineStatus(self.endpoint.name, reply.get("state", "unknown"), reply.get("version"))
        return reply

    def call(self, message: Message) -> Message:
        """The reply to a message that is no step of an attempt. Raises if the engine refuses it."""
        with self._with_heartbeats():
            reply = self._exchange(message)
        if "error" in reply:
            raise SyncError(reply["error"])
        return reply

    def _step(self, message: Message, payload: Any) -> None:
        op = message["op"]
        if self.error is not None and op != "abort":
            return
        started = time.perf_counter()
        reply = self.replies[op] = self._exchange(message, payload)
        self.error = self.error or reply.get("error")
        self._committed = reply.get("committed", self._committed)
        inside = {phase: reply.get(phase, 0.0) for phase in ("drain", "rebuild")}
        self.seconds.update(inside)
        self.seconds.update(
            {"transfer" if op in ("bucket", "chunk") else op: time.perf_counter() - started - sum(inside.values())}
        )

    def post(self, message: Message, payload: Any = b"") -> Future[None]:
        """One step of an attempt. After an error, only `abort` still goes out."""
        if self._worker is not None:
            return self._worker.submit(lambda: self._step(message, payload))
        self._step(message, payload)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def catch_up(self) -> None:
        """Waits for the replies to all that has been posted."""
        if self._worker is not None:
            result_of(self._worker.submit(lambda: None))

    def next_version(self) -> int:
        """Once an attempt has begun. An engine that restarted counts from the start, and must not reuse a number."""
        return max(self.replies["begin"]["next_version"], self._committed + 1)

    def ask(self, message: Message) -> Future[Message]:
        """A message outside the attempt, in order with its steps. It is not repeated: others take part in it."""
        assert self._worker is not None
        return self._worker.submit(lambda: self._exchange(message, b"", ()))

    def tell(self, message: Message, timeout: float | None = None) -> bool:
        """For messages whose loss does no harm. They pass those that wait in order. Returns whether a reply came."""
        message = message | {"lease": self._lease}
        try:
            if not isinstance(self.endpoint, HttpEndpoint):
                self.endpoint.call(message)
            elif not self._silent:
                self.endpoint.call(message, timeout=timeout or min(_TELL_SECONDS, self._lease / 4))
        except OSError:
            return False
        return not self._silent

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
        self.endpoint.close()
