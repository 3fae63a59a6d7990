"""A link's conversation with one engine."""

import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from qrefit._errors import SyncError
from qrefit._manifest import Manifest
from qrefit._transaction import LocalEngine
from qrefit._transport.buffers import host_id
from qrefit._transport.http import HttpEndpoint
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


class Replica:
    """Messages go out in order, from a thread of their own, while the caller quantizes the next bucket."""

    def __init__(self, engine: Any, endpoint: Endpoint) -> None:
        self.engine, self.endpoint = engine, endpoint
        self.is_local = isinstance(endpoint, LocalEngine)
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
        self._worker = None if self.is_local else ThreadPoolExecutor(1, "qrefit-link")

    @property
    def by_message(self) -> bool:
        """Whether a bucket's bytes travel in its message, since the engine cannot read them where they lie."""
        return not (self.is_local or self.attached)

    def reset(self) -> None:
        self.error: str | None = None
        self._silent: str | None = None
        self.replies: dict[str, Message] = {}
        self.seconds: Counter[str] = Counter()

    def _exchange(self, message: Message, payload: Any = b"", delays: Sequence[float] = _RETRY_DELAYS) -> Message:
        cause = None
        for delay in (None, *delays):
            if delay:
                time.sleep(delay)
            if self._silent:
                break
            try:
                return self.endpoint.call(message, payload)
            except OSError as error:
                cause = error
        return {"error": f"{self.endpoint.name} cannot be reached: {self._silent or cause}."}

    def call(self, message: Message) -> Message:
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
            return self._worker.submit(self._step, message, payload)
        self._step(message, payload)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def next_version(self) -> int:
        """Once an attempt has begun. An engine that restarted counts from the start, and must not reuse a number."""
        return max(self.replies["begin"]["next_version"], self._committed + 1)

    def ask(self, message: Message) -> Future[Message]:
        """A message outside the attempt, in order with its steps. It is not repeated: others take part in it."""
        assert self._worker is not None
        return self._worker.submit(self._exchange, message, b"", ())

    def tell(self, message: Message, timeout: float = _TELL_SECONDS) -> bool:
        """For messages whose loss does no harm. They pass those that wait in order. Returns whether a reply came."""
        try:
            if not isinstance(self.endpoint, HttpEndpoint):
                self.endpoint.call(message)
            elif not self._silent:
                self.endpoint.call(message, timeout=timeout)
        except OSError:
            return False
        return not self._silent

    def give_up(self, seconds: float) -> None:
        """Fails the messages that are on their way, and all others until the next attempt."""
        self._silent = f"it has not answered for {seconds:g} s"
        if isinstance(self.endpoint, HttpEndpoint):
            self.endpoint.sever()

    def close(self) -> None:
        if self._worker is not None:
            self._worker.shutdown()
        self.endpoint.close()
