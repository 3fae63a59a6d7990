"""An engine rank's end of a link: a lane from each trainer rank that has a part of its share.

The rank pulls, so no other process ever writes its memory unasked. A thread for each lane works up to two rounds ahead
of the rebuild, or more if they are deltas, which other threads decode meanwhile. Where replicas need the same, a rank
takes it from the one before it, and hands it on as it arrives.
"""

import itertools
import logging
import random
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import torch

from qrefit._errors import SyncError
from qrefit._transaction.messages import Pull, Rebuild, Stage
from qrefit._transport.giver import Cargo, Giver, Shelf
from qrefit._transport.lane import IN_MEMORY, Lane
from qrefit._transport.threads import Crew, in_background
from qrefit._transport.wire import Message

_log = logging.getLogger("qrefit")
_AHEAD = 2  # A lane has that many buffers.
_DELTAS_AHEAD = 8  # They are copied out of those buffers. Decoded, each takes five bytes for a change.
_STAGING_SECONDS = 0.02  # How long a rank goes on with a staged sync's rounds. It generates nothing meanwhile.
_AT_HAND_SECONDS = 0.005  # For the next of those rounds. An engine's own loop would starve the lane's thread.
_OPENING_AT_ONCE = 32  # A process sets its movers up one by one, while the lease of each lane that waits is running.
_ONWARD_SECONDS = 0.05  # For a round that is not due yet. A slower trainer hides the trip that announces it.
_CONTACT_SECONDS = 5  # A child that has not asked for the first round by then may be unable to reach this rank.

# Takes a round's number and its cargos by source, and returns how many bytes it took. Their memory is then used again.
Work = Callable[[int, dict[int, Cargo]], int]


@dataclass(eq=False)
class _Way:
    """A lane, which one attempt at a time may use."""

    lane: Lane
    relayed: bool = False  # Whether replicas may pass on what it brings.
    busy: threading.Lock = field(default_factory=threading.Lock)


class _Flow:
    """What an attempt's threads share."""

    def __init__(self, step: Pull, share: str, rank_id: str) -> None:
        self.attempt, self.staged, self.via = step.attempt, step.staged, (step.via or {}).get(rank_id, {})
        self.request = {"attempt": step.attempt, "share": share, "base": step.base, "rank": rank_id}
        lock = threading.Lock()
        self.changed = threading.Condition(lock)  # A round is complete, or has failed.
        self.freed = threading.Condition(lock)  # A round's buffers may be used again.
        self.arrived: dict[int, dict[int, Cargo | Exception]] = {}  # By round and source.
        self.due: dict[int, float] = {}  # When the rank heard that the sources have a round ready.
        self.used = 0
        self.over = False

    def is_ready(self, number: int, sources: int) -> bool:
        """Whether a round has come from all sources. One that has failed raises only once it is due."""
        arrived = self.arrived.get(number, {})
        for source, cargo in arrived.items():
            if isinstance(cargo, Exception):
                if number not in self.due:
                    return False
                if isinstance(cargo, SyncError):
                    raise cargo
                raise SyncError(f"The weights of the trainer's rank {source} did not arrive: {cargo}.") from cargo
        return len(arrived) == sources


def _is_delta(flow: _Flow, cargo: Cargo) -> bool:
    return flow.staged and bool(cargo.note.get("delta"))


class Inlet:
    """A rank's lanes for one link. `share` is the name of the share for which they were opened."""

    def __init__(
        self, share: str, rank_id: str, device: torch.device, lease: float, decode: Callable[[Cargo], Cargo]
    ) -> None:
        self.share, self._id, self._device, self._lease = share, rank_id, device, lease
        self._decode, self._decoders = decode, Crew("qrefit-decoder", _DELTAS_AHEAD)
        self._ways: dict[int, _Way] = {}
        self._from_parent: dict[int, tuple[Message, _Way]] = {}
        self._lanes: dict[int, str] = {}
        self._lacking: set[int] = set()
        self._kinds: Sequence[str] = ()
        self._shelf = Shelf(("source", "share", "number"), alive=False)  # Where bases matter, a chain has only one.
        self._relay: Giver | None = None
        self._flow: _Flow | None = None

    @property
    def is_open(self) -> bool:
        return not self._lacking and all(way.lane.is_open for way in self._ways.values())

    def open(self, addresses: Mapping[int, Message], kinds: Sequence[str], *, relay: bool) -> Message:
        """Opens the lanes that it lacks. Gives the kind of all that it has, which an address may name, and failures."""
        lacking = {source: address for source, address in addresses.items() if source not in self._ways}
        turns = threading.Semaphore(_OPENING_AT_ONCE)

        def connect(address: Message) -> Lane:
            with turns:
                return Lane(address, kinds, self._device, self._lease)

        order = random.Random(self._id).sample(list(lacking), len(lacking))  # Or all ranks would start with one source.
        opening = {source: in_background("qrefit-lane", partial(connect, lacking[source])) for source in order}
        failed, skipped = {}, dict[str, str]()
        for source, future in sorted(opening.items()):
            try:
                lane = future.result()
            except OSError as error:
                failed[source] = str(error)
            else:
                self._ways[source] = _Way(lane, relayed=relay and lane.kind not in IN_MEMORY)
                self._lanes[source] = lacking[source].get("kind", lane.kind)
                skipped |= lane.skipped
        self._lacking = set(failed)
        if relayed := [way.lane for way in self._ways.values() if way.relayed]:
            # A child in this process would borrow its parent's buffers, where the parent counts on a copy.
            self._kinds = self._kinds or [kind for kind in kinds if kind != "local"]
            self._relay = self._relay or Giver(self._shelf, self._lease, self._device)
            self._relay.listen_near()
            self._relay.withdraw()
            for host in [lane.local_host for lane in relayed if lane.local_host][:1]:
                self._relay.listen_far(host)
        address = self._relay.address if self._relay else None
        return {"lanes": [*self._lanes.items()], "failed": [*failed.items()], "skipped": skipped, "relay": address}

    def _flow_of(self, step: Pull) -> _Flow:
        if self._flow is None or self._flow.attempt != step.attempt:
            self.end()
            self._flow = _Flow(step, self.share, self._id)
            for source in self._ways:
                threading.Thread(target=self._feed, args=(self._flow, source), name="qrefit-feed", daemon=True).start()
        self._flow.due.setdefault(step.number, time.monotonic())
        return self._flow

    def has(self, step: Pull) -> bool:
        flow = self._flow_of(step)
        with flow.changed:
            return flow.is_ready(step.number, len(self._ways))

    def rebuild(self, step: Rebuild, work: Work, lacks_some: Callable[[], bool]) -> Message:
        """Gives `work` the step's round, unless it has had that, and going onward those that follow soon."""
        return self._use(step, work, lambda: step.onward and lacks_some(), None, _ONWARD_SECONDS)

    def stage(self, step: Stage, work: Work) -> Message:
        """The same for a rank that still serves, which a wait for the network would keep from generating."""
        until = time.monotonic() + _STAGING_SECONDS
        waits = (None, _AT_HAND_SECONDS) if step.at_hand else (0, 0)
        return self._use(step, work, lambda: step.onward and time.monotonic() < until, *waits)

    def _use(self, step: Pull, work: Work, goes_on: Callable[[], bool], wait: float | None, later: float) -> Message:
        """It waits for the step's round for `wait` seconds, and for each that follows for `later`."""
        flow, taken, seconds = self._flow_of(step), 0, 0.0
        while (is_due := (number := flow.used) <= step.number) or (self._ways and goes_on()):
            with flow.changed:
                if not flow.changed.wait_for(
                    partial(flow.is_ready, number, len(self._ways)), wait if is_due else later
                ):
                    break
                arrived = sorted(flow.arrived.pop(number, {}).items())
            started = time.perf_counter()
            taken += work(number, {source: cargo for source, cargo in arrived if isinstance(cargo, Cargo)})
            seconds += time.perf_counter() - started
            with flow.changed:
                flow.used = number + 1
                flow.freed.notify_all()
        return {"bytes": taken, "rounds": flow.used, "seconds": seconds}

    def _arrive(self, flow: _Flow, number: int, source: int, cargo: Cargo | Exception) -> None:
        with flow.changed:
            flow.arrived.setdefault(number, {})[source] = cargo
            if isinstance(cargo, Exception) or len(flow.arrived[number]) == len(self._ways):
                flow.changed.notify_all()

    def _arrive_decoded(self, flow: _Flow, number: int, source: int, delta: Cargo) -> None:
        if flow.over:
            return
        cargo: Cargo | Exception
        try:
            cargo = self._decode(delta)
        except Exception as error:
            cargo = error
        self._arrive(flow, number, source, cargo)

    def _feed(self, flow: _Flow, source: int) -> None:
        """Takes one source's rounds until the attempt ends."""
        way = self._ways[source]
        parent = flow.via.get("parent") if way.relayed else None
        child = bool(flow.via.get("child")) and way.relayed
        deltas: set[int] = set()
        for number in itertools.count():
            ahead = _DELTAS_AHEAD if number - _AHEAD in deltas else _AHEAD
            with flow.freed:
                flow.freed.wait_for(lambda: flow.over or number < flow.used + ahead)  # noqa: B023
            if flow.over:
                return
            request = flow.request | {"source": source, "number": number}
            # A plain sync's rounds go in step on all engines. In a staged one, the child may still be reading a buffer.
            if child and flow.staged and number:
                patience = self._lease if number > 1 else min(self._lease, _CONTACT_SECONDS)
                if not self._shelf.await_request(request | {"number": number - 1}, patience):
                    self._shelf.end(flow.attempt)  # The child then turns to the trainer.
            cargo: Cargo | Exception | None = None
            limit, asked = self._lease, time.monotonic()
            if parent is not None:
                try:  # A late relay is soon given up for the trainer.
                    cargo = self._take(self._way_from(parent, source), flow, request, child, limit / 4)
                except Exception as error:
                    # The trainer's own silence may be what has held the relay up, for a lease already.
                    parent, limit = None, max(limit - (time.monotonic() - asked), limit / 2)
                    if number in flow.due and not flow.over:
                        _log.warning("A replica stopped relaying weights (%s), so the trainer sends them.", error)
            if cargo is None:
                try:
                    cargo = self._take(way, flow, request, child, limit)
                except Exception as error:
                    cargo = error
            if isinstance(cargo, Cargo) and _is_delta(flow, cargo):
                deltas.add(number)
                self._decoders.submit(partial(self._arrive_decoded, flow, number, source, cargo))
            else:
                self._arrive(flow, number, source, cargo)
            if isinstance(cargo, Exception):
                return

    def _way_from(self, parent: Message, source: int) -> _Way:
        address, way = self._from_parent.get(source, (None, None))
        if way is None or address != parent or not way.lane.is_open:
            if way is not None:
                way.lane.close()
            way = _Way(Lane(parent, self._kinds, self._device, self._lease))
            self._from_parent[source] = parent, way
        return way

    def _take(self, way: _Way, flow: _Flow, request: Message, child: bool, limit: float) -> Cargo:
        def overdue(silent: float) -> bool:
            """Until a round is due, the trainer may rightly take any time."""
            due = flow.due.get(request["number"])
            return silent > limit and (flow.over or (due is not None and time.monotonic() - due > limit))

        def hand_on(cargo: Cargo) -> None:
            self._shelf.remove(request | {"number": request["number"] - _AHEAD})
            self._shelf.put(request, lambda request, lends: cargo)

        with way.busy:
            if flow.over:
                raise OSError("the attempt has ended")
            cargo = way.lane.take(request, overdue, hand_on if child else None)
            return Cargo(cargo.note, cargo.data.to("cpu", copy=True)) if _is_delta(flow, cargo) else cargo

    def end(self) -> None:
        """Stops taking the attempt's rounds, and handing them on."""
        flow, self._flow = self._flow, None
        if flow is not None:
            self._shelf.end(flow.attempt)
            with flow.changed:
                flow.over, flow.arrived = True, {}
                flow.freed.notify_all()

    def close(self) -> None:
        self.end()
        self._decoders.close()
        for way in (*self._ways.values(), *(way for _, way in self._from_parent.values())):
            with suppress(OSError):
                way.lane.close()
        if self._relay is not None:
            self._relay.close()
