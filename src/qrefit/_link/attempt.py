"""One sync or verification, from the trainer's side: begin, rounds, commit; or abort."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch

from qrefit._errors import EngineStatus, QrefitError, SyncError
from qrefit._link.halves import Halves
from qrefit._link.options import Options
from qrefit._link.outlet import HOST_BUCKET_BYTES, Outlet
from qrefit._link.replica import Replica, result_of, serving
from qrefit._link.report import SyncReport
from qrefit._link.routes import AT_HAND, Routes
from qrefit._manifest import Manifest
from qrefit._sender import Source
from qrefit._sharded.ranks import Halted, Ranks
from qrefit._transaction import messages as m
from qrefit._transport.memory import SharedMemory
from qrefit._weights.scales import Handover

_AHEAD = 2  # The rounds that may be on their way at once.
# `begin` goes out on other threads, which cannot run while this one checks the weights in Python.
# With a head start, the engine makes its rollback copy meanwhile.
_HEAD_START_SECONDS = 0.0015
# The name that `connect` has for each kind of lane, slowest first.
_TRANSPORTS = {"bytes": "bytes", "gloo": "broadcast", "nccl": "broadcast"}
_TRANSPORTS |= {kind: kind for kind in ("nixl", "shm", "cuda", "local")}


class _NoEngineLeft(Exception):
    """Every engine has dropped out, so there is no use in quantizing more."""


@dataclass(frozen=True)
class Parts:
    """What a link's attempts work with. `replicas` are this rank's engines."""

    ranks: Ranks
    replicas: list[Replica]
    source: Source
    outlet: Outlet
    routes: Routes


@dataclass(frozen=True)
class Outcome:
    """How an attempt ended for the engines of one trainer rank. `refusal` tells of those that failed."""

    engines: tuple[EngineStatus, ...]
    report: SyncReport | None = None
    differing: set[str] = field(default_factory=set)
    refusal: str | None = None
    committed: bool = False  # Whether any of them has taken the weights.


def opening(options: Options, manifest: Manifest, link: str, turn: int, *, verify: bool) -> m.Begin:
    """The message that opens a link's attempt. It is the same on all of a trainer's ranks, but for its terms."""
    return m.Begin(
        attempt=f"{link}-{turn}",
        digest=manifest.digest,
        draft=manifest.draft_digest,
        token=link,
        link=link,
        turn=turn,
        verify=verify,
        rollback=options.rollback_on if options.on_failure == "rollback" else None,
        in_flight=options.in_flight,
        lease=options.lease_seconds,
        drain=options.drain_seconds,
        image=None if verify else options.image_on,
        shares=True,
        together=True,
    )


class Attempt:
    """One sync or verification, on one of the trainer's ranks. An engine that fails drops out, and the others finish.

    `start` is a collective call. `finish` is not, so it can run in the background. Both must run under `aborting`, with
    no gap between them in which Ctrl-C would leave the attempt open.
    """

    def __init__(self, parts: Parts, begin: m.Begin, handover: Handover, started: float) -> None:
        self._parts, self._ranks, self._replicas = parts, parts.ranks, parts.replicas
        self._begin, self.id, self._handover, self._started = begin, begin.attempt, handover, started
        self._halves = Halves([] if begin.verify else self._replicas, self.id)
        self._over = threading.Event()
        self._begun: list[Future[None]] | None = None
        self._rounds: list[list[Future[None]]] = []
        self._buffers: list[SharedMemory] = []
        self._next_version: int | None = None  # Known once the lanes are open.
        self._image_rounds = self._nbytes = 0
        self.progress: float | None = None  # The share of this rank's bytes that have gone out.
        self._seconds: Counter[str] = Counter()
        self.halted: Halted | None = None  # A failure on one of several ranks.
        for replica in self._replicas:
            replica.reset()

    @property
    def committed(self) -> bool:
        """Whether any of this rank's engines has taken the weights."""
        return any("committed" in reply for replica in self._replicas for reply in replica.replies.values())

    def _standing(self) -> list[Replica]:
        self._halves.share_failure()
        return [replica for replica in self._replicas if replica.error is None]

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds.update({phase: time.perf_counter() - started})

    @contextmanager
    def _with_engines(self) -> Iterator[None]:
        """A collective call. The other ranks wait for the block for as long as this rank lives."""
        with self._timed("wait"):
            with self._ranks.guard(), self._ranks.away():
                yield
            if not self._ranks.meet(bool(self._standing())):
                raise _NoEngineLeft

    def _ask(self, requests: Mapping[Replica, m.InAttempt]) -> None:
        with self._with_engines():
            _wait([replica.post(request) for replica, request in requests.items()])
        self._ranks.vote()  # A rank that has failed in that wait has no replies to go on with.

    def _route(self) -> None:
        """A collective call, which waits for the engines to begin and opens their lanes."""
        if self._next_version is None:
            with self._with_engines():
                _wait(self._begun or [])
            self._ranks.vote()
            begun = self._parts.routes.update(self.id, self._standing(), self._parts.source, self._ask)
            self._next_version = max(engine.next_version for engine in begun)

    def _lanes_known(self) -> Routes:
        """One rank goes by the last sync's lanes, and reads on while its engines begin. Several must first agree."""
        if self._ranks.group is not None or not all(replica.attached for replica in self._replicas):
            self._route()
        return self._parts.routes

    def _post_round(self, number: int, ahead: int) -> None:
        """Returns once fewer than `ahead` rounds are on their way."""
        routes, standing, posted = self._parts.routes, self._standing(), []
        # Ranks go on by themselves with one source, which can see how far they are, or with an image, which lies still.
        is_plain = self._ranks.group is None and not self._begin.image and not self._begin.verify
        borrowers = routes.borrowers(standing) if is_plain else []
        for replica in standing:
            base = replica.replies["begin"]["base"] if self._begin.image and self._parts.outlet.makes_deltas else None
            is_prompt = base is None or self._parts.outlet.packs_deltas
            at_hand = is_prompt and all(kind in AT_HAND for lanes in routes.lanes_of(replica) for kind in lanes)
            via = None if number else routes.via.get(replica.key)
            onward = not replica.uploads if self._begin.image else bool(borrowers)
            round = m.Round(attempt=self.id, number=number, at_hand=at_hand, onward=onward, via=via)
            posted.append(replica.post_round(round, base))
        self._rounds.append(posted)
        if (oldest := number + 1 - ahead) >= 0:
            replies = self._rounds[oldest]
            if not borrowers or not self._parts.outlet.await_reading(self.id, oldest, borrowers, replies):
                _wait(replies)

    def _free_buffers(self) -> Iterator[torch.Tensor]:
        parts, routes = self._parts, self._lanes_known()
        with self._ranks.guard():
            size = parts.source.buffer_size(routes.bucket_bytes())
            # An engine in this process has rebuilt a bucket before the next is filled.
            count = 1 if self._ranks.size == 1 and all(each.is_local for each in self._replicas) else _AHEAD
            self._buffers = parts.outlet.buffers(*routes.memory(), size, count)
        self._ranks.vote()
        for number, buffer in enumerate(itertools.cycle(self._buffers)):
            if number >= count:
                parts.outlet.withdraw_bucket(self.id, number - count)
            yield buffer.tensor

    def _send_buckets(self, backlog: int) -> None:
        source, outlet = self._parts.source, self._parts.outlet
        for number, bucket in enumerate(source.buckets(self._handover, self._free_buffers(), backlog)):
            self._route()
            outlet.offer_bucket(self.id, number, bucket, self._buffers[number % len(self._buffers)])
            self._nbytes += len(bucket.data)
            self.progress = min(self._nbytes / max(source.nbytes, 1), 1)
            with self._with_engines():
                if not number:
                    self._halves.drain()
                self._post_round(number, len(self._buffers))

    def start(self, bucket_bytes: int | None) -> None:
        """On return the weights have been read. A staged sync has not sent any yet."""
        parts, ranks = self._parts, self._ranks
        try:
            parts.outlet.note_gpu()
            parts.source.open(self._handover)
            for replica in self._replicas:
                replica.start_heartbeats(self.id, self._over)
            self._begun = []
            with self._with_engines():
                self._begun += [replica.post(self._begin) for replica in self._replicas]
                if self._begin.rollback and not self._begin.image:
                    wait(self._begun, _HEAD_START_SECONDS)
            if self._begin.image:
                # Several ranks need equal rounds wherever their images lie.
                is_free = ranks.group is None and parts.outlet.gpu is not None
                lane_bytes = self._lanes_known().bucket_bytes() if is_free else None
                image = parts.outlet.offer_image(self.id, parts.source, self._handover, lane_bytes, ranks.guard)
                self._image_rounds, self._nbytes = len(image.rounds), image.nbytes
                if ranks.group is not None:
                    self._route()
            elif ranks.group is not None:
                self._send_buckets(self._lanes_known().bucket_bytes())
            else:
                self._send_buckets(bucket_bytes or HOST_BUCKET_BYTES)
            self._nbytes = sum(ranks.agree(self._nbytes))
        except _NoEngineLeft:
            self.halted = ranks.poll(None)[1]
        except Halted as halted:
            self.halted = halted
        finally:
            parts.source.close()

    def _commit(self, version: int | None) -> None:
        try:
            self._route()
        except _NoEngineLeft:
            return
        with self._timed("wait"):
            for number in range(self._image_rounds):
                self._post_round(number, _AHEAD)
                self.progress = (number + 1) / self._image_rounds
            _wait([future for posted in self._rounds for future in posted])
        version = self._next_version if version is None else version
        assert version is not None
        commit = m.Commit(attempt=self.id, version=version, image=self.id if self._begin.image else None)
        with self._timed("commit"):
            if commit.image:
                self._halves.drain()
            self._halves.prepare(commit.image)
            _wait([replica.post(commit) for replica in self._standing()])

    def finish(self, version: int | None) -> Outcome:
        """Has this rank's engines commit, or undo their part."""
        if self.halted is None and self._standing():
            self._commit(version)
        done = [] if self.halted else self._standing()
        refusal = None
        if self._begun is not None and (failed := [each for each in self._replicas if each not in done]):
            refusal = self._abort(failed)
            if done:
                refusal += f" The other engines serve version {done[0].replies['commit']['version']}."
        self._over.set()
        report = self._report(done) if done and not self._begin.verify else None
        differing = {name for replica in done for name in replica.replies["commit"]["differing"]}
        return Outcome(tuple(each.status for each in self._replicas), report, differing, refusal, self.committed)

    def _report(self, committed: Sequence[Replica]) -> SyncReport:
        seconds, reports = time.perf_counter() - self._started, []
        phases = {"quantize": seconds - sum(self._seconds.values()), **self._seconds}
        for phase in ("begin", "drain", "transfer", "rebuild"):
            phases[phase] = max(replica.seconds[phase] for replica in committed)
        for replica in committed:
            commit, received = replica.replies["commit"], tuple(replica.received)
            sent = min(self._nbytes, sum(received)) if self._begin.image else self._nbytes
            outcome = commit["committed"], seconds, commit["pause_seconds"], sent
            rollback, lanes = replica.replies["begin"]["rollback"], self._parts.routes.lanes_of(replica)
            reports.append(SyncReport(*outcome, phases, "", rollback, received, lanes))
        return combined(reports)

    def close(self) -> None:
        """Once the engines of all ranks are done, since they read this rank's bytes until then."""
        self._over.set()
        self._parts.outlet.end(self.id)
        self._buffers = []

    @contextmanager
    def aborting(self) -> Iterator[None]:
        """On an error each engine is told to undo its part, and the error says what it then serves."""
        try:
            yield
        except BaseException as error:
            if isinstance(error, QrefitError):
                cause = str(error)
            elif isinstance(error, Exception):
                cause = f"Reading the weights failed: {type(error).__name__}: {error}"
            else:
                cause = "The sync was interrupted."
            try:
                text = self._abort(self._replicas if self._begun is not None else [], cause)
            finally:
                self.close()
            if isinstance(error, Exception):
                raise SyncError(text) from error
            if isinstance(error, KeyboardInterrupt):
                raise KeyboardInterrupt(text) from error
            raise

    def _abort(self, replicas: Sequence[Replica], cause: str | None = None) -> str:
        told = str(cause or self.halted or "")[: m.MAX_CAUSE]
        for replica in replicas:  # `abort` waits its turn, which may be behind a drain.
            replica.tell(m.Interrupt(attempt=self.id, cause=told))
        abort = m.Abort(attempt=self.id, cause=told, undecided=self._halves.undecided)
        for future in [replica.post(abort) for replica in replicas]:
            future.result()
        lines = [_sentence(cause)] if cause else []
        for replica in replicas:
            own = "" if cause or self.halted else f"{_sentence(str(replica.error))} "
            name = f"Engine {self._replicas.index(replica)} ({replica.endpoint.name}): " if self._replicas[1:] else ""
            lines.append(f"{name}{own}{serving(replica.replies['abort'])}")
        return " ".join(lines)


def combined(reports: Sequence[SyncReport]) -> SyncReport:
    """One report on the engines of several."""
    lanes = tuple(each for report in reports for each in report.lanes)
    kinds = {kind for each in lanes for kind in each}
    return replace(
        max(reports, key=lambda report: report.seconds),
        pause_seconds=max(report.pause_seconds for report in reports),
        bytes_sent=max(report.bytes_sent for report in reports),
        transport=next((name for kind, name in _TRANSPORTS.items() if kind in kinds), "local"),
        bytes_by_rank=tuple(size for report in reports for size in report.bytes_by_rank),
        lanes=lanes,
    )


def _wait(futures: Sequence[Future[None]]) -> None:
    for future in futures:
        result_of(future)


def _sentence(text: str) -> str:
    return text if text.endswith((".", "?", "!")) else f"{text}."
