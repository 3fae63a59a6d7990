"""A trainer's handle on its rollout engines."""

import itertools
import threading
import time
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from qrefit._errors import EngineStatus, QrefitError, SyncError
from qrefit._link.agreement import Agreement
from qrefit._link.attempt import Attempt
from qrefit._link.channel import HOST_BUCKET_BYTES, Channel
from qrefit._link.members import join, require_one_model
from qrefit._link.options import Options
from qrefit._link.pending import Pending
from qrefit._link.replica import Replica, result_of
from qrefit._link.report import SyncReport
from qrefit._link.staged import Stage, StagedAttempt
from qrefit._recipe import Recipe
from qrefit._sender import Sender
from qrefit._transaction.messages import MAX_LEASE_SECONDS, is_count
from qrefit._transport.threads import in_background
from qrefit._transport.wire import Message
from qrefit._weights.handover import Handover

if TYPE_CHECKING:
    from qrefit._check import CheckReport, Rollout

# A check's requests queue behind the rollouts, and an engine's first may compile kernels.
_SCORE_LEASES = 10


def _close(channel: Channel, replicas: Sequence[Replica], stage: Stage | None) -> None:
    channel.close(replicas)
    for replica in replicas:
        replica.close()
    if stage is not None:
        stage.close()


class Link:
    """Refits one or more engines. Get one from `connect`, and close it, or use it in a `with` block."""

    def __init__(self, replicas: Sequence[Replica], options: Options, sender: Sender | None = None) -> None:
        self._replicas, self._options = list(replicas), options
        self._manifest = manifest = replicas[0].manifest
        self._sender = sender or Sender(manifest)
        self._stage, bucket_bytes = None, options.bucket_bytes
        if options.image_on is not None:
            self._stage = Stage(manifest, options.image_on, bucket_bytes, deltas=options.delta)
            bucket_bytes = bucket_bytes or HOST_BUCKET_BYTES
        self._channel = Channel(self._sender, bucket_bytes, options.transport, options.lease_seconds)
        self._agreement = Agreement(self._replicas)
        self._id, self._turns = uuid.uuid4().hex, itertools.count()
        self._busy = threading.Lock()
        self._pending: Pending | None = None
        self._finalizer = weakref.finalize(self, _close, self._channel, self._replicas, self._stage)
        self._finalizer.atexit = False  # By then an engine in this process may be gone, and would never reply.

    @property
    def recipe(self) -> Recipe:
        """The engine's recipe, with `activations` as its kernels really treat them."""
        return self._manifest.served_recipe

    def _engines(self) -> tuple[EngineStatus, ...]:
        return tuple(replica.status for replica in self._replicas)

    @contextmanager
    def _naming_engines(self) -> Iterator[None]:
        """An error that no engine had a part in gets what was last heard from each."""
        try:
            yield
        except SyncError as error:
            error.engines = error.engines or self._engines()
            raise

    @contextmanager
    def _alone(self, background: bool = False) -> Iterator[None]:
        """Waits for a sync that is still on its way. Its error belongs to its future."""
        if not self._finalizer.alive:
            raise SyncError("This link is closed. Connect again.")
        for replica in self._replicas:
            replica.check_thread(background)
        if not self._busy.acquire(blocking=False):
            raise SyncError("This link is busy with another sync. Wait for it to return.")
        try:
            if self._pending is not None:
                self._pending.settle()
                self._pending = None
            yield
        finally:
            self._busy.release()

    def _prepare(self, weights: Any, version: int | None, verify: bool) -> tuple[Attempt, Handover, Callable[[], None]]:
        """An attempt, the weights to start it with, and what is to be called once it has ended."""
        if version is not None and not is_count(version):
            raise SyncError(f"version is {version!r}. Give a whole number, 0 or more. Nothing changed.")
        terms = self._options.terms() | {"digest": self._manifest.digest, "verify": verify}
        terms |= {"link": self._id, "turn": next(self._turns)}
        parts = self._replicas, self._channel, self._sender, terms
        attempt = Attempt(*parts) if verify or self._stage is None else StagedAttempt(*parts, self._stage)
        handover = self._agreement.open(weights, verify=verify)

        def conclude() -> None:
            if attempt.committed:
                self._agreement.commit(handover)
            outcomes = (replica.replies.get("commit", {}) for replica in self._replicas)
            for notice in sorted({text for outcome in outcomes for text in outcome.get("notices", ())}):
                warnings.warn(notice, stacklevel=4)

        return attempt, handover, conclude

    def _run(self, weights: Any, version: int | None, verify: bool) -> Attempt:
        with self._naming_engines(), self._alone():
            attempt, handover, conclude = self._prepare(weights, version, verify)
            try:
                with attempt.aborting():
                    attempt.start(handover)
                    attempt.finish(version)
            finally:
                conclude()
            return attempt

    def _report(self, attempt: Attempt, started: float) -> SyncReport:
        seconds, first, buffers = time.perf_counter() - started, self._replicas[0].replies, self._channel.buffers
        phases = {"quantize": seconds - sum(attempt.seconds.values()), **attempt.seconds}
        for phase in ("begin", "drain", "transfer", "rebuild"):
            phases[phase] = max(replica.seconds[phase] for replica in self._replicas)
        return SyncReport(
            version=first["commit"]["committed"],
            seconds=seconds,
            pause_seconds=max(replica.replies["commit"]["pause_seconds"] for replica in self._replicas),
            bytes_sent=attempt.bytes_sent,
            phases=phases,
            transport=buffers.kind if buffers else "bytes",
            rollback=first["begin"]["rollback"],
        )

    def sync(self, weights: Any, *, version: int | None = None) -> SyncReport:
        """Quantizes `weights` and refits every engine with them, as one transaction in each.

        Args:
            weights: A module, a mapping, or an iterable of `(name, tensor)` in any order.
            version: What the engine reports from now on. By default, one more than before.

        Raises:
            SyncError: The message gives the cause, and says what each engine now serves. So does its `engines`.
        """
        started = time.perf_counter()
        return self._report(self._run(weights, version, verify=False), started)

    def sync_async(self, weights: Any, *, version: int | None = None) -> Future[SyncReport]:
        """As `sync`, but returns as soon as the weights have been read, and may change again.

        On a staged or delta link that is before anything is sent. An error in the weights is raised at once, and a
        later one by the future. The link's next call waits for this sync.
        """
        with self._naming_engines(), self._alone(background=True):
            started = time.perf_counter()
            attempt, handover, conclude = self._prepare(weights, version, verify=False)

            def finish() -> SyncReport:
                with attempt.aborting():
                    attempt.finish(version)
                return self._report(attempt, started)

            with attempt.aborting():
                attempt.start(handover)
                self._pending = Pending(finish, conclude)
            return self._pending

    def add(self, engine: Any, *, api_key: str | None = None) -> None:
        """Takes in another engine of the same model and recipe. The next sync brings it up to date."""
        with self._alone():
            replica = join(engine, replace(self._options, api_key=api_key or self._options.api_key), self._replicas)
            try:
                require_one_model([self._replicas[0], replica])
            except QrefitError:
                replica.close()
                raise
            self._channel.close(self._replicas)  # The newcomer may need another transport.
            self._replicas.append(replica)

    def remove(self, engine: Any) -> None:
        """Lets go of an engine, given as it was to `connect` or `add`. Until then a dead one fails every sync."""
        with self._alone():
            leaving = [replica for replica in self._replicas if replica.engine == engine]
            if not leaving or len(self._replicas) == 1:
                raise QrefitError("That engine is not one of this link's, or it is the last. Close the link instead.")
            self._channel.close(self._replicas)
            self._replicas.remove(leaving[0])
            leaving[0].close()

    def verify(self, weights: Any) -> list[str]:
        """The names of the live tensors that differ from a cold load of `weights`, in any engine. Changes nothing."""
        self._run(weights, None, verify=True)
        return sorted({name for replica in self._replicas for name in replica.replies["commit"]["differing"]})

    def check(self, model: Any, input_ids: Any = None) -> "CheckReport":
        """Scores the same tokens in `model` and in every engine, through prefill and decoding. Changes nothing.

        Args:
            model: The transformers model, in any wrappers, with the weights that were last synced.
            input_ids: Prompts, as token ids. By default, random ones.

        Raises:
            QrefitError: An engine is further from the model than the recipe's rounding explains, or cannot generate.
        """
        from qrefit._check import Subject, judge  # It imports QAT, which a link otherwise does without.

        with self._naming_engines(), self._alone():
            subject = Subject(model, input_ids, collective=False)
            return judge(subject, self._manifest, self._roll_out(subject.prompts))

    def _roll_out(self, prompts: list[list[int]]) -> list["Rollout"]:
        from qrefit._check import roll_out

        terms = {"op": "score", "seconds": min(_SCORE_LEASES * self._options.lease_seconds, MAX_LEASE_SECONDS)}

        def on(replica: Replica) -> "Rollout":
            name = replica.endpoint.name
            if self._replicas[1:]:
                name = f"engine {self._replicas.index(replica)} ({name})"
            recipe = replica.manifest.served_recipe
            try:
                return roll_out(name, lambda fields: replica.call(terms | fields), recipe, replica.weight_only, prompts)
            except SyncError as error:
                raise SyncError(f"The check did not run on {name}: {error}") from None

        # Servers run side by side. An engine in this process keeps the caller's thread, and so its GPU.
        servers = [each for each in self._replicas if isinstance(each.engine, str)]
        remote = {each: in_background("qrefit-check", partial(on, each)) for each in servers}
        try:
            return [result_of(remote[each]) if each in remote else on(each) for each in self._replicas]
        except Exception:
            wait(remote.values())  # Or else their heartbeats would stand in for those of the link's next call.
            raise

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
        if self._finalizer.alive:
            with self._alone():
                self._finalizer()

    def __enter__(self) -> "Link":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
