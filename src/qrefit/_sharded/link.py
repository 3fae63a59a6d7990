"""A link whose calls are collective: every rank makes them, and all get the same result or the same error."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from qrefit._check import CheckFailed, CheckReport, Subject, judge
from qrefit._errors import EngineStatus, QrefitError, SyncError
from qrefit._link.agreement import Agreement
from qrefit._link.link import Link
from qrefit._link.pending import Pending
from qrefit._link.report import SyncReport
from qrefit._manifest import Manifest
from qrefit._sharded.flow import Flow
from qrefit._sharded.ranks import Halted, Ranks
from qrefit._sharded.sender import ShardedSender
from qrefit._transaction.messages import is_count
from qrefit._weights.handover import Handover

_UNCHANGED = "Nothing changed."


@dataclass(frozen=True)
class _Outcome:
    """How a call ended for one rank's engines: with its link's result, or with the text of its link's error."""

    engines: tuple[EngineStatus, ...]
    result: Any = None
    refusal: str | None = None
    committed: bool = False  # Whether any of them has taken the weights.


def _error(halts: Sequence[Halted], text: str) -> BaseException:
    interrupted = any(halted.kind is KeyboardInterrupt for halted in halts)
    error = KeyboardInterrupt(text) if interrupted else SyncError(text)
    error.__cause__ = halts[0].__cause__ if halts else None
    return error


def _since(started: float, report: SyncReport) -> SyncReport:
    """Adds what the ranks did before the engines were asked."""
    seconds = time.perf_counter() - started
    phases = report.phases | {"quantize": report.phases["quantize"] + seconds - report.seconds}
    return replace(report, seconds=seconds, phases=phases)


def _combined(reports: Sequence[SyncReport]) -> SyncReport:
    return replace(
        max(reports, key=lambda report: report.seconds),
        version=max(report.version for report in reports),
        pause_seconds=max(report.pause_seconds for report in reports),
        bytes_sent=max(report.bytes_sent for report in reports),
    )


class ShardedLink(Link):
    """One rank's end. `own` is its link to its engines, if it has any, and `heard` tells of those of each rank."""

    def __init__(
        self,
        ranks: Ranks,
        manifest: Manifest,
        sender: ShardedSender,
        own: Link | None,
        heard: dict[int, tuple[EngineStatus, ...]],
    ) -> None:
        self._ranks, self._manifest, self._sharded, self._own = ranks, manifest, sender, own
        self._replicas = [] if own is None else own._replicas
        self._agreement = Agreement(self._replicas)
        self._busy = threading.Lock()
        self._pending = None
        self._closed = False
        self._heard = heard
        self._note_versions()

    def _note_versions(self) -> None:
        """Engines count their versions themselves. Once those of two ranks differ, the next sync names one for all."""
        versions = [status.version for engines in self._heard.values() for status in engines]
        known = [version for version in versions if version is not None]
        self._next_version = max(known) + 1 if known and len(set(versions)) > 1 else None

    @contextmanager
    def _alone(self, background: bool = False) -> Iterator[None]:
        if not self._busy.acquire(blocking=False):
            raise SyncError("This link is busy with another sync. Wait for it to return.")
        try:
            with self._ranks.deferring_interrupts():
                if self._pending is not None:
                    self._pending.settle()
                    self._pending = None
                yield
        finally:
            self._busy.release()

    def _own_engines(self) -> tuple[EngineStatus, ...]:
        return tuple(replica.status for replica in self._replicas)

    def _engines(self) -> tuple[EngineStatus, ...]:
        heard = self._heard | {self._ranks.rank: self._own_engines()}
        return tuple(status for rank in sorted(heard) for status in heard[rank])

    def _require_same_call(self, call: str) -> None:
        """A vote, in which the ranks also tell each other of engines that have joined or left."""
        replies, halted = self._ranks.poll((call, self._own_engines()))
        self._heard = {rank: engines for rank, (_, engines) in enumerate(replies)}
        if halted is not None:
            raise halted
        calls = {rank: each for rank, (each, _) in enumerate(replies)}
        if len(set(calls.values())) > 1:
            raise Halted(f"All ranks must make the same call. {self._ranks.summary(calls)}")

    def _open(self, call: str, weights: Any, version: int | None = None) -> tuple[Flow, Handover]:
        ranks = self._ranks
        with ranks.guard():
            if self._closed:
                raise SyncError("This link is closed. Connect again.")
            if version is not None and not is_count(version):
                raise SyncError(f"version is {version!r}. Give a whole number, 0 or more.")
            handover = self._agreement.open(weights, verify=call == "verify", groups=[ranks.group])
        try:
            self._require_same_call(f"{call}()." if version is None else f"{call}(version={version}).")
            return self._sharded.open(handover), handover
        except Halted as halted:
            text = str(halted) if _UNCHANGED in str(halted) else f"{halted} {_UNCHANGED}"
            raise _error([halted], text) from halted.__cause__

    def _succeeded(self, result: Any) -> _Outcome:
        return _Outcome(self._own_engines(), result, committed=isinstance(result, SyncReport))

    def _refused(self, error: Exception, flow: Flow) -> _Outcome:
        text = str(error).removeprefix(f"{flow.halted} ")
        return _Outcome(self._own_engines(), refusal=text, committed=isinstance(error, SyncError) and error._committed)

    def _send(self, flow: Flow, call: Callable[[Link], Any]) -> _Outcome:
        # If the group fails from here on, nothing says what has become of the other ranks' engines.
        self._heard = {
            rank: tuple(EngineStatus(each.name, "unknown", None) for each in engines)
            for rank, engines in self._heard.items()
        }
        outcome = _Outcome(self._own_engines())
        try:
            if self._own is not None:
                with self._ranks.away():
                    outcome = self._succeeded(call(self._own))
        except BaseException as error:
            if flow.midway:
                raise
            if isinstance(error, SyncError):
                outcome = self._refused(error, flow)
            else:
                self._ranks.fail(error)
                outcome = _Outcome(self._own_engines())
        flow.finish()
        self._ranks.meet()
        return outcome

    def _awaited(self, outcome: _Outcome, flow: Flow, started: float) -> _Outcome:
        """The outcome of a sync in the background, once it has one."""
        if not isinstance(outcome.result, Future):
            return outcome
        try:
            return self._succeeded(_since(started, outcome.result.result()))
        except Exception as error:
            return self._refused(error, flow)

    def _results(self, outcomes: Mapping[int, _Outcome], *halts: Halted | None) -> list[Any]:
        """Those of the ranks that have engines, unless anything has failed."""
        self._heard = {rank: each.engines for rank, each in outcomes.items()}
        refusals = {rank: each.refusal for rank, each in outcomes.items() if each.refusal is not None}
        results = [each.result for each in outcomes.values() if each.result is not None]
        versions = [each.version for each in results if isinstance(each, SyncReport)]
        if any(each.committed for each in outcomes.values()):
            self._note_versions()
        causes = [halted for halted in halts if halted is not None]
        if not causes and not refusals:
            return results
        lines = [*map(str, causes), self._ranks.summary(refusals)]
        if versions:
            whose = "other ranks' engines" if refusals else "sync had already completed: the engines"
            lines.append(f"The {whose} serve version {max(versions)}.")
        raise _error(causes, " ".join(filter(None, lines)))

    def _adopt_scales(self, outcomes: Mapping[int, _Outcome], handover: Handover) -> None:
        if any(each.committed for each in outcomes.values()):
            self._agreement.commit(handover)

    def _conclude(self, outcome: _Outcome, handover: Handover, *halts: Halted | None) -> list[Any]:
        replies, late = self._ranks.poll(outcome)
        outcomes = dict(enumerate(replies))
        self._adopt_scales(outcomes, handover)
        return self._results(outcomes, *halts, late)

    def _version(self, given: int | None) -> int | None:
        return self._next_version if given is None else given

    def sync(self, weights: Any, *, version: int | None = None) -> SyncReport:
        """As `Link.sync`, from every rank, each with its own part of the weights."""
        started = time.perf_counter()
        with self._naming_engines(), self._alone():
            flow, handover = self._open("sync", weights, version)
            outcome = self._send(flow, lambda own: _since(started, own.sync(flow, version=self._version(version))))
            return _combined(self._conclude(outcome, handover, flow.halted))

    def sync_async(self, weights: Any, *, version: int | None = None) -> Future[SyncReport]:
        """As `Link.sync_async`, from every rank. The future needs no collective, so any rank may wait for it or not."""
        started, ranks = time.perf_counter(), self._ranks
        with self._naming_engines(), self._alone():
            flow, handover = self._open("sync_async", weights, version)
            sent = self._send(flow, lambda own: own.sync_async(flow, version=self._version(version)))
            topics, late = ranks.poll(uuid.uuid4().hex)
            if flow.halted or late:
                with ranks.away():
                    outcome = self._awaited(sent, flow, started)
                ranks.meet()
                self._conclude(outcome, handover, flow.halted, late)
            outcomes: dict[int, _Outcome] = {}

            def finish() -> SyncReport:
                with self._naming_engines():
                    if isinstance(sent.result, Future):
                        ranks.await_post(topics[0], sent.result)
                    outcomes.update(ranks.post(topics[0], self._awaited(sent, flow, started), self._sharded.receivers))
                    return _combined(self._results(outcomes))

            self._pending = Pending(finish, lambda: self._adopt_scales(outcomes, handover))
            return self._pending

    def verify(self, weights: Any) -> list[str]:
        """As `Link.verify`, from every rank."""
        with self._naming_engines(), self._alone():
            flow, handover = self._open("verify", weights)
            outcome = self._send(flow, lambda own: own.verify(flow))
            return sorted({name for names in self._conclude(outcome, handover, flow.halted) for name in names})

    def check(self, model: Any, input_ids: Any = None) -> CheckReport:
        """As `Link.check`, from every rank. All ranks run the tokens of all engines, since they run as one model."""
        ranks = self._ranks
        with self._naming_engines(), self._alone():
            try:
                with ranks.guard():
                    if self._closed:
                        raise SyncError("This link is closed. Connect again.")
                    subject = Subject(model, input_ids, collective=True)
                self._require_same_call("check().")
                own = []
                with ranks.guard(), ranks.away():
                    if self._own is not None:
                        named = self._own._roll_out(subject.prompts)
                        own = [replace(each, engine=f"{each.engine} of {ranks.name([ranks.rank])}") for each in named]
                ranks.meet()
                rollouts = [rollout for each in ranks.agree(own) for rollout in each]
                verdict: CheckReport | CheckFailed
                with ranks.in_step() as subject.before_pass:
                    try:
                        verdict = judge(subject, self._manifest, rollouts)
                    except CheckFailed as failure:
                        verdict = failure
                verdicts = ranks.agree(verdict)
            except Halted as halted:
                raise halted.kind(str(halted)) from halted.__cause__
        for each in verdicts:
            if isinstance(each, CheckFailed):
                raise each
        report: CheckReport = verdicts[0]
        return report

    def _own_link(self) -> Link:
        if self._own is None:
            raise QrefitError("This rank connected with engine=None. Add and remove engines on a rank that has one.")
        return self._own

    def add(self, engine: Any, *, api_key: str | None = None) -> None:
        """As `Link.add`, on one rank that already has an engine. The others do not call it."""
        with self._alone():
            self._own_link().add(engine, api_key=api_key)

    def remove(self, engine: Any) -> None:
        """As `Link.remove`, on the engine's rank alone."""
        with self._alone():
            self._own_link().remove(engine)

    def _free_buffers(self) -> None:
        if self._own is not None:
            self._own._free_buffers()

    def close(self) -> None:
        """Frees this rank's buffers and connections. It is no collective call."""
        with self._alone():
            self._closed = True
            if self._own is not None:
                self._own.close()
