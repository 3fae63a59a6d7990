"""A link whose calls are collective: every rank makes them, and all get the same result or the same error."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from qrefit._errors import QrefitError, SyncError
from qrefit._link.agreement import Agreement
from qrefit._link.link import Link
from qrefit._link.report import SyncReport
from qrefit._manifest import Manifest
from qrefit._recipe import Recipe
from qrefit._sharded.flow import Flow
from qrefit._sharded.ranks import Halted, Ranks
from qrefit._sharded.sender import ShardedSender
from qrefit._transaction.messages import is_count


class _Unchecked(Agreement):
    """For a rank without engines. Those that have some compare the QAT with them."""

    def _check(self, recipe: Recipe, weight_only: frozenset[str]) -> None:
        pass


def _error(halted: Halted, text: str) -> BaseException:
    error = KeyboardInterrupt(text) if halted.kind is KeyboardInterrupt else SyncError(text)
    error.__cause__ = halted.__cause__
    return error


class ShardedLink(Link):
    """`own` is this rank's link to its engines, if it has any. `versions` are what the engines of all ranks serve."""

    def __init__(
        self, ranks: Ranks, manifest: Manifest, sender: ShardedSender, own: Link | None, versions: Sequence[int | None]
    ) -> None:
        self._ranks, self._manifest, self._sharded, self._own = ranks, manifest, sender, own
        self._replicas = [] if own is None else own._replicas
        self._agreement = _Unchecked([]) if own is None else Agreement(self._replicas)
        self._busy = threading.Lock()
        self._closed = False
        self._note_versions(versions)

    def _note_versions(self, versions: Sequence[int | None]) -> None:
        """Engines count their versions themselves. Once those of two ranks differ, the next sync names one for all."""
        known = [version for version in versions if version is not None]
        self._next_version = max(known) + 1 if known and len(set(versions)) > 1 else None

    @contextmanager
    def _calling(self) -> Iterator[None]:
        if not self._busy.acquire(blocking=False):
            raise SyncError("This link is busy with another sync. Wait for it to return.")
        try:
            with self._ranks.deferring_interrupts():
                yield
        finally:
            self._busy.release()

    def _collectively(self, weights: Any, version: int | None, verify: bool) -> list[Any]:
        """The results on the ranks that have engines."""
        ranks = self._ranks
        with ranks.guard():
            if self._closed:
                raise SyncError("This link is closed. Connect again.")
            if version is not None and not is_count(version):
                raise SyncError(f"version is {version!r}. Give a whole number, 0 or more.")
            handover = self._agreement.open(weights, verify=verify, groups=[ranks.group])
        try:
            calls = ranks.agree("verify(...)" if verify else f"sync(..., version={version})")
            if len(set(calls)) > 1:
                differences = ranks.summary({rank: f"{call}." for rank, call in enumerate(calls)})
                raise Halted(f"The ranks make different calls. {differences} Make the same on all.")
            flow = self._sharded.open(handover)
        except Halted as halted:
            raise _error(halted, f"{halted} Nothing changed.") from halted.__cause__
        chosen = self._next_version if version is None else version
        outcome = self._send(flow, lambda own: own.verify(flow) if verify else own.sync(flow, version=chosen))
        outcomes, late = ranks.poll(outcome)
        results = [each for each in outcomes if each is not None and not isinstance(each, str)]
        refusals = {rank: each for rank, each in enumerate(outcomes) if isinstance(each, str)}
        halted_by = flow.halted or late
        if results and not verify:
            self._note_versions([*(report.version for report in results), *[None] * len(refusals)])
            if not refusals:
                self._agreement.commit(handover)
        if halted_by is None and not refusals:
            return results
        lines = [str(each) for each in (flow.halted, late) if each is not None]
        if refusals:
            lines.append(ranks.summary(refusals))
        if results and not verify:
            whose = "other ranks' engines" if refusals else "sync had already completed: the engines"
            lines.append(f"The {whose} serve version {results[0].version}.")
        if late is not None and late.kind is KeyboardInterrupt:
            halted_by = late
        raise _error(halted_by or Halted(""), " ".join(lines))

    def _send(self, flow: Flow, call: Callable[[Link], Any]) -> Any:
        """This rank's result, the text of its engines' error, or None."""
        outcome = None
        try:
            if self._own is not None:
                outcome = call(self._own)
        except BaseException as error:
            if flow.midway:
                raise
            if isinstance(error, SyncError):
                outcome = str(error).removeprefix(f"{flow.halted} ")
            else:
                self._ranks.fail(error)
        flow.finish()
        return outcome

    def sync(self, weights: Any, *, version: int | None = None) -> SyncReport:
        """As `Link.sync`, from every rank, each with its own part of the weights."""
        started = time.perf_counter()
        with self._calling():
            reports: list[SyncReport] = self._collectively(weights, version, verify=False)
            seconds = max(self._ranks.gather(time.perf_counter() - started))
        slowest = max(reports, key=lambda report: report.seconds)
        return replace(
            slowest,
            version=max(report.version for report in reports),
            seconds=seconds,
            pause_seconds=max(report.pause_seconds for report in reports),
            phases=slowest.phases | {"quantize": slowest.phases["quantize"] + seconds - slowest.seconds},
        )

    def verify(self, weights: Any) -> list[str]:
        """As `Link.verify`, from every rank."""
        with self._calling():
            return sorted({name for names in self._collectively(weights, None, verify=True) for name in names})

    def close(self) -> None:
        """Frees this rank's buffers and connections. It waits for no other rank."""
        if self._busy.locked():
            raise QrefitError("This link is busy with a sync. Close it after that has returned.")
        self._closed = True
        if self._own is not None:
            self._own.close()
