"""One sync or verification, from the trainer's side: begin, buckets, commit; or abort."""

import itertools
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from qrefit._errors import QrefitError, SyncError
from qrefit._link.channel import Channel
from qrefit._link.replica import Replica, serving
from qrefit._sender import Sender
from qrefit._transport.wire import Message


class _AllFailed(Exception):
    """No engine is left in the attempt, so there is no point in quantizing more."""


class Attempt:
    """An engine that fails drops out, and the others finish. `terms` are the fields of `begin` that the link fixes."""

    def __init__(self, replicas: Sequence[Replica], channel: Channel, sender: Sender, terms: Message) -> None:
        self._replicas, self._channel, self._sender, self._terms = replicas, channel, sender, terms
        self._id = uuid.uuid4().hex
        self._begun: list[Future[None]] = []
        self._reading: dict[int, list[Future[None]]] = {}
        self.seconds: Counter[str] = Counter()
        self.bytes_sent = 0

    def _standing(self) -> list[Replica]:
        return [replica for replica in self._replicas if replica.error is None]

    def _post(self, op: str, replicas: Sequence[Replica], **fields: Any) -> list[Future[None]]:
        return [replica.post({"op": op, "attempt": self._id, **fields}) for replica in replicas]

    def _wait(self, futures: list[Future[None]], phase: str = "wait", since: float | None = None) -> None:
        started = time.perf_counter() if since is None else since
        for future in futures:
            future.result()
        self.seconds.update({phase: time.perf_counter() - started})
        if not self._standing():
            raise _AllFailed

    def _free_buffers(self) -> Iterator[torch.Tensor]:
        self._wait(self._begun)
        for replica in self._standing():
            replica.attached = replica.replies["begin"]["attached"]
        for index, buffer in itertools.cycle(enumerate(self._channel.open(self._standing()).tensors)):
            self._wait(self._reading.pop(index, []))
            self._filling = index
            yield buffer

    def _send(self, weights: Any, version: int | None) -> None:
        started = time.perf_counter()
        self._begun = self._post("begin", self._replicas, token=self._channel.token, **self._terms)
        self._wait([], since=started)
        buckets = self._sender.buckets(weights, self._free_buffers(), self._channel.bucket_bytes())
        for number, bucket in enumerate(buckets):
            started, standing = time.perf_counter(), self._standing()
            message = {"op": "bucket", "attempt": self._id, "number": number, "token": self._channel.token}
            message |= {"buffer": self._filling, "nbytes": bucket.nbytes, "runs": bucket.runs}
            payloads = zip(standing, self._channel.payloads(bucket, standing), strict=True)
            self._reading[self._filling] = [replica.post(message, payload) for replica, payload in payloads]
            self.bytes_sent += bucket.nbytes
            self._wait([], since=started)
        self._wait([*self._begun, *itertools.chain(*self._reading.values())])
        if version is None:
            version = max(replica.replies["begin"]["next_version"] for replica in self._standing())
        started = time.perf_counter()
        self._wait(self._post("commit", self._standing(), version=version), "commit", started)

    def _beat(self, over: threading.Event) -> None:
        while not over.wait(self._terms["lease"] / 4):
            for replica in self._standing():
                replica.tell({"op": "heartbeat", "attempt": self._id})

    def run(self, weights: Any, version: int | None) -> None:
        """Returns if every engine committed. Otherwise each has been told to undo its part, and the error says more."""
        for replica in self._replicas:
            replica.reset()
        over = threading.Event()
        threading.Thread(target=self._beat, args=(over,), name="qrefit-heartbeat", daemon=True).start()
        try:
            self._send(weights, version)
        except _AllFailed:
            pass
        except QrefitError as error:
            raise SyncError(self._abort(self._replicas, str(error))) from error
        except Exception as error:
            cause = f"Reading the weights failed: {type(error).__name__}: {error}"
            raise SyncError(self._abort(self._replicas, cause)) from error
        except BaseException as error:
            outcome = self._abort(self._replicas, "The sync was interrupted.")
            if isinstance(error, KeyboardInterrupt):
                raise KeyboardInterrupt(outcome) from error
            raise
        finally:
            over.set()
        if failed := [replica for replica in self._replicas if replica.error is not None]:
            others = [replica.replies["commit"] for replica in self._standing()]
            done = f" The other engines serve version {others[0]['version']}." if others else ""
            raise SyncError(self._abort(failed) + done)

    def _abort(self, replicas: Sequence[Replica], cause: str | None = None) -> str:
        for future in self._post("abort", replicas):
            future.result()
        lines = [_sentence(cause)] if cause else []
        for replica in replicas:
            own = "" if cause else f"{_sentence(str(replica.error))} "
            name = f"Engine {self._replicas.index(replica)} ({replica.endpoint.name}): " if self._replicas[1:] else ""
            lines.append(f"{name}{own}{serving(replica.replies['abort'])}")
        return " ".join(lines)


def _sentence(text: str) -> str:
    return text if text.endswith((".", "?", "!")) else f"{text}."
