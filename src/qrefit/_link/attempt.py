"""One sync or verification, from the trainer's side: begin, buckets, commit; or abort."""

import itertools
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import torch

from qrefit._errors import QrefitError, SyncError
from qrefit._link.channel import Channel
from qrefit._link.replica import Replica, result_of, serving
from qrefit._sender import Bucket, Sender
from qrefit._transport.wire import Message


class _EnginesFailed(Exception):
    """No engine is left in the attempt, or it has ended without one of them."""


class Attempt:
    """One sync or verification, from the trainer's side.

    An engine that fails drops out, and the others finish. `terms` are the fields of `begin` that the link fixes.

    `start` and `finish` must run under `aborting`, with no gap between them in which Ctrl-C would leave it open.
    """

    def __init__(self, replicas: Sequence[Replica], channel: Channel, sender: Sender, terms: Message) -> None:
        self._replicas, self._channel, self._sender, self._terms = replicas, channel, sender, terms
        self._id = uuid.uuid4().hex
        self._over = threading.Event()
        self._begun: list[Future[None]] = []
        self._pending: list[Future[None]] = []
        self._reading: dict[int, list[Future[None]]] = {}
        self.seconds: Counter[str] = Counter()
        self.bytes_sent = 0
        for replica in replicas:
            replica.reset()

    @property
    def committed(self) -> bool:
        """Whether any engine has taken the weights."""
        return any("committed" in reply for replica in self._replicas for reply in replica.replies.values())

    def _standing(self) -> list[Replica]:
        return [replica for replica in self._replicas if replica.error is None]

    def _post(self, op: str, replicas: Sequence[Replica], **fields: Any) -> list[Future[None]]:
        return [replica.post({"op": op, "attempt": self._id, **fields}) for replica in replicas]

    def _wait(self, futures: list[Future[None]], phase: str = "wait", since: float | None = None) -> None:
        started = time.perf_counter() if since is None else since
        for future in futures:
            result_of(future)
        self.seconds.update({phase: time.perf_counter() - started})
        if not self._standing():
            raise _EnginesFailed

    def _await_begin(self) -> None:
        begun, self._begun = self._begun, []
        self._wait(begun)
        for replica in self._standing() if begun else ():
            replica.attached = replica.replies["begin"]["attached"]

    def _free_buffers(self) -> Iterator[torch.Tensor]:
        self._await_begin()
        for index, buffer in itertools.cycle(enumerate(self._channel.open(self._standing()).tensors)):
            self._wait(self._reading.pop(index, []))
            self._filling = index
            yield buffer

    def _send_bucket(self, message: Message, bucket: Bucket, replicas: Sequence[Replica]) -> None:
        started = time.perf_counter()
        payloads = self._channel.carry(bucket, replicas)
        message = message | {"attempt": self._id, "token": self._channel.token, "buffer": self._filling}
        self._reading[self._filling] = [replica.post(message, payload) for replica, payload in payloads.items()]
        self._pending += self._reading[self._filling]
        self.bytes_sent += bucket.nbytes
        self._wait([], since=started)

    def _read(self, weights: Any) -> None:
        buckets = self._sender.buckets(weights, self._free_buffers(), self._channel.bucket_bytes())
        for number, bucket in enumerate(buckets):
            message = {"op": "bucket", "number": number, "nbytes": bucket.nbytes, "runs": bucket.runs}
            self._send_bucket(message, bucket, self._standing())

    def _send_rest(self) -> Message:
        """Sends what `_read` left to send, and returns what it adds to the commit."""
        return {}

    def start(self, weights: Any) -> None:
        """On return the weights have been read."""
        for replica in self._replicas:
            replica.start_heartbeats(self._id, self._over)
        self._channel.note_gpu()
        started = time.perf_counter()
        self._begun = self._post("begin", self._replicas, token=self._channel.token, **self._terms)
        self._wait([], since=started)
        self._read(weights)

    def finish(self, version: int | None) -> None:
        """Returns if every engine committed."""
        fields = self._send_rest()
        self._await_begin()
        self._wait(self._pending)
        if version is None:
            version = max(replica.next_version() for replica in self._standing())
        started = time.perf_counter()
        self._wait(self._post("commit", self._standing(), version=version, **fields), "commit", started)
        if len(self._standing()) < len(self._replicas):
            raise _EnginesFailed
        self._over.set()

    @contextmanager
    def aborting(self) -> Iterator[None]:
        """On an error each engine is told to undo its part, and the error says what it then serves."""
        try:
            yield
        except _EnginesFailed:
            failed = [replica for replica in self._replicas if replica.error is not None]
            others = [replica.replies["commit"] for replica in self._standing()]
            done = f" The other engines serve version {others[0]['version']}." if others else ""
            raise self._error(self._abort(failed) + done) from None
        except QrefitError as error:
            raise self._error(self._abort(self._replicas, str(error))) from error
        except Exception as error:
            cause = f"Reading the weights failed: {type(error).__name__}: {error}"
            raise self._error(self._abort(self._replicas, cause)) from error
        except BaseException as error:
            outcome = self._abort(self._replicas, "The sync was interrupted.")
            if isinstance(error, KeyboardInterrupt):
                raise KeyboardInterrupt(outcome) from error
            raise

    def _error(self, text: str) -> SyncError:
        error = SyncError(text)
        error.engines, error._committed = tuple(replica.status for replica in self._replicas), self.committed
        return error

    def _abort(self, replicas: Sequence[Replica], cause: str | None = None) -> str:
        try:
            for replica in replicas:  # `abort` waits its turn, which may be behind a drain.
                replica.tell({"op": "interrupt", "attempt": self._id})
            for future in self._post("abort", replicas):
                future.result()
        finally:
            self._over.set()
        lines = [_sentence(cause)] if cause else []
        for replica in replicas:
            own = "" if cause else f"{_sentence(str(replica.error))} "
            name = f"Engine {self._replicas.index(replica)} ({replica.endpoint.name}): " if self._replicas[1:] else ""
            lines.append(f"{name}{own}{serving(replica.replies['abort'])}")
        return " ".join(lines)


def _sentence(text: str) -> str:
    return text if text.endswith((".", "?", "!")) else f"{text}."
