"""A trainer's handle on its rollout engines."""

import itertools
import threading
import time
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from qrefit._errors import EngineStatus, QrefitError, SyncError
from qrefit._link.agreement import Agreement
from qrefit._link.attempt import Attempt, Outcome, Parts, combined, opening
from qrefit._link.halves import require_both
from qrefit._link.lora import refuse_merging, send_lora, serves_lora
from qrefit._link.members import Members, add, follow
from qrefit._link.outlet import Outlet
from qrefit._link.pending import Pending
from qrefit._link.progress import progress_bar
from qrefit._link.replica import result_of
from qrefit._link.report import SyncReport
from qrefit._link.routes import Routes
from qrefit._link.status import EngineReport
from qrefit._recipe import Recipe
from qrefit._sender import Source
from qrefit._sharded.ranks import Halted, Ranks
from qrefit._transaction import messages as m
from qrefit._transport.threads import in_background
from qrefit._transport.wire import Message
from qrefit._weights.lora import live_layers
from qrefit._weights.scales import Handover

if TYPE_CHECKING:
    from qrefit._check import CheckReport

_UNCHANGED = "Nothing changed."


def _close(parts: Parts, token: str) -> None:
    for replica in parts.replicas:
        replica.detach(token)
        replica.close()
    parts.outlet.close()


def _error(halts: Sequence[Halted], text: str) -> BaseException:
    interrupted = any(halted.kind is KeyboardInterrupt for halted in halts)
    error = KeyboardInterrupt(text) if interrupted else SyncError(text)
    error.__cause__ = halts[0].__cause__ if halts else None
    return error


class Link:
    """Refits one or more engines. Get one from `connect`, and close it, or use it in a `with` block.

    With a process group, every rank has one. `sync`, `sync_async`, `verify` and `check` are then collective calls: each
    rank gives its own part of the weights, and all get the same result or the same error.
    """

    def __init__(self, ranks: Ranks, members: Members, source: Source) -> None:
        self._ranks, self._replicas, self._options = ranks, members.replicas, members.options
        self._manifest, self._id = members.manifest, members.link_id
        self._routers = members.routers
        self._heard = members.engines  # By trainer rank.
        self._leaders = [rank for rank, engines in members.engines.items() if engines]
        outlet = Outlet(self._manifest, self._options)
        self._parts = Parts(ranks, self._replicas, source, outlet, Routes(ranks, outlet, self._options))
        self._agreement = Agreement(self._replicas)
        self._turns, self._is_new = itertools.count(), True
        self._busy = threading.Lock()
        self._pending: Pending | None = None
        self._lora: str | None = None  # The name of the adapter that was sent last.
        self._finalizer = weakref.finalize(self, _close, self._parts, self._id)
        self._finalizer.atexit = False  # By then an engine in this process may be gone, and would never reply.

    @property
    def recipe(self) -> Recipe:
        """The engine's recipe, with `activations` as its kernels really treat them."""
        return self._manifest.served_recipe

    @property
    def version(self) -> int | None:
        """The version that all engines served when they were last heard. None if they differ, or one serves none."""
        versions = {status.version for status in self._all_engines()}
        return versions.pop() if len(versions) == 1 else None

    def status(self) -> tuple[EngineReport, ...]:
        """Asks each engine for its state, version, recipe, ranks, last sync and last error.

        Any thread may call it, also during a sync. An engine that does not answer has the state `unknown`. With a
        process group it is no collective call, and tells of this rank's engines.
        """
        self._require_usable()
        replicas = list(self._replicas)  # A sync on another thread may be following a router.
        asked = {each: in_background("qrefit-status", each.report) for each in replicas if each.is_remote}
        return tuple(result_of(asked[each]) if each in asked else each.report() for each in replicas)

    def _all_engines(self) -> tuple[EngineStatus, ...]:
        heard = self._heard | {self._ranks.rank: self._own_engines()}
        return tuple(status for rank in sorted(heard) for status in heard[rank])

    def _own_engines(self) -> tuple[EngineStatus, ...]:
        return tuple(replica.status for replica in self._replicas)

    @contextmanager
    def _naming_engines(self) -> Iterator[None]:
        """Gives an error what was last heard from each engine."""
        try:
            yield
        except SyncError as error:
            error.engines = self._all_engines()
            raise

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Waits for a sync that is still on its way. Its error belongs to its future."""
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

    def _require_usable(self, background: bool = False) -> None:
        if not self._finalizer.alive:
            raise SyncError("This link is closed. Connect again.")
        for replica in self._replicas:
            replica.check_thread(background)

    def _follow_routers(self) -> None:
        for router in self._routers:
            for replica in follow(router, self._options, self._replicas):
                replica.detach(self._id)
                replica.close()

    def _require_same_call(self, call: str) -> None:
        """A vote, in which the ranks also tell each other of engines that have joined or left."""
        replies, halted = self._ranks.poll((call, self._own_engines()))
        self._heard = {rank: engines for rank, (_, engines) in enumerate(replies)}
        if halted is not None:
            raise halted
        calls = {rank: each for rank, (each, _) in enumerate(replies)}
        if len(set(calls.values())) > 1:
            raise Halted(f"All ranks must make the same call. {self._ranks.summary(calls)}")

    def _prepare(self, call: str, weights: Any, version: int | None) -> tuple[Attempt, Handover]:
        started, ranks, verify = time.perf_counter(), self._ranks, call == "verify"
        with ranks.guard():
            self._require_usable(background=call == "sync_async")
            if version is not None and not m.is_count(version):
                raise SyncError(f"version is {version!r}. Give a whole number, 0 or more. {_UNCHANGED}")
            self._follow_routers()
            refuse_merging(weights, self._replicas)
            if not verify:
                require_both(self._replicas)
            handover = self._agreement.open(weights, verify=verify, groups=[] if ranks.group is None else [ranks.group])
        try:
            self._require_same_call(f"{call}()." if version is None else f"{call}(version={version}).")
        except Halted as halted:
            self._raise_unless_done({}, halted)
        # If the group fails from here on, nothing says what has become of the other ranks' engines.
        self._heard = {
            rank: tuple(EngineStatus(each.name, "unknown", None) for each in engines)
            for rank, engines in self._heard.items()
        }
        begin = opening(self._options, self._manifest, self._id, next(self._turns), verify=verify)
        return Attempt(self._parts, begin, handover, started), handover

    def _finish_together(self, attempt: Attempt, version: int | None) -> tuple[dict[int, Outcome], Halted | None]:
        """A collective call. Returns every rank's outcome, and the failures since the attempt's start."""
        outcome = None
        with self._ranks.guard(), self._ranks.away():
            outcome = attempt.finish(version)
        self._ranks.meet()
        outcomes, late = self._ranks.poll(outcome or Outcome(self._own_engines(), committed=attempt.committed))
        attempt.close()
        return dict(enumerate(outcomes)), late

    def _raise_unless_done(self, outcomes: Mapping[int, Outcome], *halts: Halted | None) -> None:
        self._heard |= {rank: each.engines for rank, each in outcomes.items()}
        refusals = {rank: each.refusal for rank, each in outcomes.items() if each.refusal is not None}
        causes = [halted for halted in halts if halted is not None]
        if not causes and not refusals:
            return
        lines = [*map(str, causes), self._ranks.summary(refusals)]
        if versions := [each.report.version for each in outcomes.values() if each.report and not each.refusal]:
            whose = "other ranks' engines" if refusals else "sync had already completed: the engines"
            lines.append(f"The {whose} serve version {max(versions)}.")
        elif not refusals and _UNCHANGED not in lines[0] and not any(each.committed for each in outcomes.values()):
            lines.append(_UNCHANGED)
        raise _error(causes, " ".join(filter(None, lines)))

    def _conclude(self, attempt: Attempt, handover: Handover, outcomes: Mapping[int, Outcome]) -> None:
        """On the trainer's own thread, once the attempt has ended."""
        if attempt.committed or any(each.committed for each in outcomes.values()):
            self._agreement.commit(handover)
        commits = (replica.replies.get("commit", {}) for replica in self._replicas)
        for notice in sorted({text for commit in commits for text in commit.get("notices", ())}):
            warnings.warn(notice, stacklevel=4)

    def _run(self, call: str, weights: Any, version: int | None) -> list[Outcome]:
        with self._naming_engines(), self._alone():
            attempt, handover = self._prepare(call, weights, version)
            outcomes: dict[int, Outcome] = {}
            shown, self._is_new = self._is_new and not self._ranks.rank, False
            try:
                with progress_bar(lambda: attempt.progress) if shown else nullcontext(), attempt.aborting():
                    attempt.start(self._options.bucket_bytes)
                    outcomes, late = self._finish_together(attempt, version)
            finally:
                self._conclude(attempt, handover, outcomes)
            self._raise_unless_done(outcomes, attempt.halted, late)
            return list(outcomes.values())

    def sync(self, weights: Any, *, version: int | None = None) -> SyncReport:
        """Quantizes `weights` and refits every engine with them, as one transaction in each.

        Args:
            weights: A module, a mapping, or an iterable of `(name, tensor)` in any order.
            version: What the engine reports from now on. By default, one more than before.

        Raises:
            SyncError: The message gives the cause, and says what each engine now serves. So does its `engines`.
        """
        return combined([each.report for each in self._run("sync", weights, version) if each.report])

    def sync_async(self, weights: Any, *, version: int | None = None) -> Future[SyncReport]:
        """As `sync`, but returns as soon as the weights have been read, and may change again.

        On a staged or delta link that is before anything is sent. An error in the weights is raised at once, and a
        later one by the future. The link's next call waits for this sync. The future needs no collective call.
        """
        ranks, outcomes = self._ranks, dict[int, Outcome]()

        def finish() -> SyncReport:
            with self._naming_engines():
                with attempt.aborting():
                    own = in_background("qrefit-finish", lambda: attempt.finish(version))
                    outcomes.update(ranks.post(attempt.id, own, self._leaders))
                    attempt.close()
                self._raise_unless_done(outcomes)
                return combined([each.report for each in outcomes.values() if each.report])

        with self._naming_engines(), self._alone():
            attempt, handover = self._prepare("sync_async", weights, version)
            with attempt.aborting():
                attempt.start(self._options.bucket_bytes)
                if attempt.halted is None:
                    self._pending = Pending(finish, lambda: self._conclude(attempt, handover, outcomes))
                    return self._pending
                undone, late = self._finish_together(attempt, version)
            self._raise_unless_done(undone, attempt.halted, late)
            raise attempt.halted

    def sync_lora(self, weights: Any, name: str, *, alpha: float | None = None) -> None:
        """Has every engine serve a LoRA adapter under `name`, in place of any of that name. The base is not sent.

        No engine pauses, and its version stays. Running requests finish under the adapter that they began with.

        Args:
            weights: A PEFT model, a folder that PEFT has saved, or a mapping or iterable with PEFT's names.
            name: What requests give as their `lora_path`.
            alpha: The adapter's `lora_alpha`, if `weights` are only its tensors.

        Raises:
            QrefitError: The adapter is of a kind that an engine would not compute as PEFT does.
            SyncError: An engine did not take it, and keeps the one that it had.
        """
        with self._naming_engines(), self._alone():
            try:
                with self._ranks.guard():
                    self._require_usable()
                    self._follow_routers()
                self._require_same_call(f"sync_lora(name={name!r}).")
                send_lora(weights, name, alpha, self._manifest, self._ranks, self._replicas)
            except Halted as halted:
                raise halted.kind(str(halted)) from halted.__cause__
            self._lora = name

    def verify(self, weights: Any) -> list[str]:
        """The names of the live tensors that differ from a cold load of `weights`, in any engine. Changes nothing."""
        return sorted({name for each in self._run("verify", weights, None) for name in each.differing})

    def check(self, model: Any, input_ids: Any = None) -> "CheckReport":
        """Scores the same tokens in `model` and in every engine, through prefill and decoding. Changes nothing.

        Args:
            model: The transformers model, in any wrappers, with the weights that were last synced. Engines that serve
                adapters run the one that `sync_lora` sent last, unless the model's is disabled.
            input_ids: Prompts, as token ids. By default, random ones.

        Raises:
            QrefitError: An engine is further from the model than the recipe's rounding explains, or cannot generate.
        """
        # These import QAT, which a link otherwise does without.
        from qrefit._check import Subject
        from qrefit._link.checking import check_engines

        with self._naming_engines(), self._alone():
            try:
                with self._ranks.guard():
                    self._require_usable()
                    self._follow_routers()
                    subject = Subject(model, input_ids, collective=self._ranks.group is not None)
                    if live_layers(model):
                        subject.lora = self._lora
                        if self._lora is None and serves_lora(self._replicas):
                            raise QrefitError("This link has not sent the model's adapter. Call sync_lora first.")
                self._require_same_call("check().")
                return check_engines(subject, self._manifest, self._ranks, self._replicas, self._options.lease_seconds)
            except Halted as halted:
                raise halted.kind(str(halted)) from halted.__cause__

    def _require_an_engine(self) -> None:
        self._require_usable()
        if not self._replicas:
            raise QrefitError("This rank connected with engine=None. Add and remove engines on a rank that has one.")

    def add(self, engine: Any, *, api_key: str | None = None) -> None:
        """Takes in another engine of the same model and recipe. The next sync brings it up to date.

        With a process group, one rank that already has an engine calls it, and the others do not.
        """
        with self._alone():
            self._require_an_engine()
            add(engine, replace(self._options, api_key=api_key or self._options.api_key), self._replicas)

    def remove(self, engine: Any) -> None:
        """Lets go of an engine, given as it was to `connect` or `add`. Until then a dead one fails every sync."""
        with self._alone():
            self._require_an_engine()
            leaving = [replica for replica in self._replicas if replica.engine == engine]
            if not leaving or len(self._replicas) == 1:
                raise QrefitError("That engine is not one of this link's, or it is the last. Close the link instead.")
            self._replicas.remove(leaving[0])
            leaving[0].detach(self._id)
            leaving[0].close()

    def _ask_ranks(self, request: m.Request) -> list[Message]:
        return [rank for replica in self._replicas for rank in replica.call(request)["ranks"]]

    def _census(self) -> list[Message]:
        """For each rank, every live tensor's address and content hash."""
        return [rank["tensors"] for rank in self._ask_ranks(m.Census())]

    def _usage(self) -> list[Message]:
        """For each rank, its memory and open files."""
        return self._ask_ranks(m.Usage())

    def _free_buffers(self) -> None:
        """For a trainer that shares its GPU with the engine. The next sync makes new ones."""
        for replica in self._replicas:
            replica.detach(self._id)
        self._parts.outlet.free_buffers()

    def close(self) -> None:
        """Frees this rank's buffers and connections. The engines go on serving. It is no collective call."""
        if self._finalizer.alive:
            with self._alone():
                self._require_usable()
                self._finalizer()

    def __enter__(self) -> "Link":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
