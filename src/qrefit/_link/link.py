"""A trainer's handle on its rollout engines."""

import threading
import time
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

from qrefit._errors import QrefitError, SyncError
from qrefit._link.agreement import Agreement
from qrefit._link.attempt import Attempt
from qrefit._link.channel import Channel
from qrefit._link.replica import Replica
from qrefit._link.report import SyncReport
from qrefit._recipe import Recipe
from qrefit._sender import Sender
from qrefit._transaction.messages import is_count
from qrefit._transport.wire import Message


def _close(channel: Channel, replicas: Sequence[Replica]) -> None:
    channel.close(replicas)
    for replica in replicas:
        replica.close()


class Link:
    """Refits one or more engines. Get one from `connect`, and close it, or use it in a `with` block."""

    def __init__(self, replicas: Sequence[Replica], bucket_bytes: int | None, transport: str, terms: Message) -> None:
        self._replicas = replicas
        self._manifest = replicas[0].manifest
        self._sender = Sender(self._manifest)
        self._channel = Channel(self._sender, bucket_bytes, transport)
        self._terms = terms | {"digest": self._manifest.digest}
        self._agreement = Agreement(replicas)
        self._busy = threading.Lock()
        self._finalizer = weakref.finalize(self, _close, self._channel, replicas)
        self._finalizer.atexit = False  # By then an engine in this process may be gone, and would never reply.

    @property
    def recipe(self) -> Recipe:
        """The engine's recipe."""
        return self._manifest.recipe

    def _run(self, weights: Any, version: int | None, verify: bool) -> Attempt:
        if not self._finalizer.alive:
            raise SyncError("This link is closed. Connect again.")
        for replica in self._replicas:
            replica.check_thread()
        if not self._busy.acquire(blocking=False):
            raise SyncError("This link is busy with another sync. Wait for it to return.")
        try:
            attempt = Attempt(self._replicas, self._channel, self._sender, self._terms | {"verify": verify})
            handover = self._agreement.open(weights, verify=verify)
            attempt.run(handover, version)
            self._agreement.commit(handover)
            for notice in sorted({text for replica in self._replicas for text in replica.replies["commit"]["notices"]}):
                warnings.warn(notice, stacklevel=3)
            return attempt
        finally:
            self._busy.release()

    def sync(self, weights: Any, *, version: int | None = None) -> SyncReport:
        """Quantizes `weights` and refits every engine with them, as one transaction in each.

        Args:
            weights: A module, a mapping, or an iterable of `(name, tensor)` in any order.
            version: What the engine reports from now on. By default, one more than before.

        Raises:
            SyncError: The message gives the cause, and says what each engine now serves.
        """
        if version is not None and not is_count(version):
            raise SyncError(f"version is {version!r}. Give a whole number, 0 or more. Nothing changed.")
        started = time.perf_counter()
        attempt = self._run(weights, version, verify=False)
        seconds = time.perf_counter() - started
        first, buffers = self._replicas[0].replies, self._channel.buffers
        phases = {"quantize": seconds - sum(attempt.seconds.values()), **attempt.seconds}
        for phase in ("begin", "drain", "transfer", "rebuild"):
            phases[phase] = max(replica.seconds[phase] for replica in self._replicas)
        return SyncReport(
            version=first["commit"]["committed"],
            seconds=seconds,
            pause_seconds=max(replica.replies["commit"]["pause_seconds"] for replica in self._replicas),
            bytes_sent=attempt.bytes_sent,
            phases=phases,
            transport=buffers.kind if buffers else "local",
            rollback=first["begin"]["rollback"],
        )

    def verify(self, weights: Any) -> list[str]:
        """The names of the live tensors that differ from a cold load of `weights`, in any engine. Changes nothing."""
        self._run(weights, None, verify=True)
        return sorted({name for replica in self._replicas for name in replica.replies["commit"]["differing"]})

    def _ask_ranks(self, op: str) -> list[Message]:
        return [rank for replica in self._replicas for rank in replica.call({"op": op})["ranks"]]

    def _census(self) -> list[Message]:
        """For each rank, every live tensor's address and content hash."""
        return [rank["tensors"] for rank in self._ask_ranks("census")]

    def _usage(self) -> list[Message]:
        """For each rank, its memory and open files."""
        return self._ask_ranks("usage")

    def _free_buffers(self) -> None:
        """For a trainer that shares its GPU with the engine. The next sync makes new ones."""
        self._channel.close(self._replicas)

    def close(self) -> None:
        """Frees the buffers and connections. The engines go on serving."""
        if self._busy.locked():
            raise QrefitError("This link is busy with a sync. Close it after that has returned.")
        self._finalizer()

    def __enter__(self) -> "Link":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
