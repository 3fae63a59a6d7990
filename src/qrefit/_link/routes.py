"""Finds, for each pair of a trainer rank and an engine rank, the fastest lane that really attaches."""

import ipaddress
import socket
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from qrefit._link.options import Options
from qrefit._link.outlet import GPU_BUCKET_BYTES, HOST_BUCKET_BYTES, Outlet
from qrefit._link.replica import Replica
from qrefit._link.report import Lanes
from qrefit._sender import Source
from qrefit._sharded.ranks import Ranks
from qrefit._transaction import messages as m
from qrefit._transport.hosts import address_towards, store_address
from qrefit._transport.lane import IN_MEMORY, KINDS, Lane
from qrefit._transport.wire import Message

# The kinds of lane that each `transport` allows, best first.
_ALLOWED: dict[str, Sequence[str]] = {
    "auto": KINDS[1:],
    "cuda": ("cuda",),
    "shm": ("shm",),
    "nixl": ("nixl",),
    "broadcast": ("nccl", "gloo"),
    "bytes": (),
}
AT_HAND = (*IN_MEMORY, "bytes")  # The kinds whose bytes need no network once a round is due.
# A collective call: sends each of this rank's engines its request, and waits for the replies.
Ask = Callable[[Mapping[Replica, m.InAttempt]], None]


@dataclass
class Table:
    """One engine's lanes. All trainer ranks know it. Lists have an item for each of the engine's ranks."""

    ids: list[str]
    shares: list[str]
    on_gpu: bool
    relays: list[Message | None]
    lanes: list[Lanes]


class Begun(NamedTuple):
    """An engine that has begun the attempt."""

    key: str
    attached: bool
    base: str | None
    next_version: int


class Routes:
    """A link's lanes. They are opened at the first sync, and again when an engine or a rank's shards have changed."""

    def __init__(self, ranks: Ranks, outlet: Outlet, options: Options) -> None:
        self._ranks, self._outlet, self._options = ranks, outlet, options
        # With a group, a transport within a host is asked only of the rank that has the engine. Others may be far.
        self._has_other_hosts = ranks.size > 1 and options.transport in IN_MEMORY
        self._lenient = options.transport in ("auto", "bytes") or self._has_other_hosts
        self._known_lanes: list[Lanes] = []
        self._opened_for: object = None
        self._tables: dict[str, Table] = {}
        self._warned: set[str] = set()
        self.via: dict[str, Message] = {}  # For each engine, what `Round.via` says.

    def update(self, attempt: str, replicas: Sequence[Replica], source: Source, ask: Ask) -> list[Begun]:
        """A collective call, once `replicas` have answered `begin`. Returns the engines of all ranks."""
        own = [(each, each.replies["begin"]) for each in replicas]
        states = [Begun(r.key, r.is_attached(), reply["base"], r.next_version()) for r, reply in own]
        begun = [state for each in self._ranks.agree(states) for state in each]
        terms = source.epoch, [state.key for state in begun]
        if begun and (terms != self._opened_for or not all(state.attached for state in begun)):
            self._opened_for = None
            self._open(attempt, replicas, source, ask)
            self._opened_for = terms
        self._chain(begun)
        return begun

    def _open(self, attempt: str, replicas: Sequence[Replica], source: Source, ask: Ask) -> None:
        ranks = self._ranks
        ask(dict.fromkeys(replicas, m.Shares(attempt=attempt)))
        replicas = [replica for replica in replicas if replica.error is None]
        needs = {name: each for replica in replicas for name, each in replica.replies["shares"]["needs"].items()}
        engines = [(replica.replies["shares"]["shares"], replica.hosts) for replica in replicas]
        told = [each for own in ranks.agree_among_few(engines) for each in own]
        self._outlet.shares = {
            name: {index: tuple(tuple(map(tuple, spans)) for spans in need) for index, need in each}
            for own in ranks.agree_among_few(needs)
            for name, each in own.items()
        }
        wanted = [name for name, share in self._outlet.shares.items() if source.has_part_of(share)]
        relay = max(Counter(name for names, _ in told for name in names).values(), default=0) > 1
        hosts = [host for _, own in told for host in own]
        if ranks.size > 1:  # Uploads, and an engine at `localhost`, go to the host of the rank that has the engine.
            store = (store_address() or [socket.gethostname()])[0]
            leaders = ranks.agree([store, *_addresses_towards([store])] if replicas else [])
            hosts += [store, *(host for own in leaders for host in own)]
        self._known_lanes = []
        tables = {replica: _new_table(replica) for replica in replicas}
        giver, lacking = self._outlet.new_giver(), dict.fromkeys(replicas, "")
        try:
            # A port opens only if some rank is not reached through a Unix socket.
            for far in (False, True):
                with ranks.guard():
                    if ranks.size > 1 or any(not r.is_local and self._kinds(r) for r in lacking):
                        giver.listen_near()
                        for address in _addresses_towards(hosts if far else []):
                            giver.listen_far(address)
                sources = ranks.agree({"address": giver.address, "shares": wanted})
                terms: Message = {"attempt": attempt, "sources": sources, "fresh": not far, "relay": relay}
                requests = {r: m.Open(kinds=self._kinds(r), **terms) for r in lacking if self._kinds(r)}
                ask(requests)
                with ranks.guard():  # The trainer may have turned warnings into errors.
                    for replica in requests:
                        if (reason := self._note(replica, tables[replica])) is None:
                            del lacking[replica]
                        else:
                            lacking[replica] = reason
                if not ranks.vote(bool(lacking))[0]:
                    break
            else:
                self._open_uploads(attempt, sources, lacking, tables, ask)
            for replica, table in tables.items():
                self._require_named_kind(replica, table)
            standing = {replica.key: table for replica, table in tables.items() if replica.error is None}
            self._tables = {key: table for own in ranks.agree_among_few(standing) for key, table in own.items()}
        finally:
            giver.withdraw()

    def _kinds(self, replica: Replica) -> list[str]:
        """An engine in one of the trainer's processes takes any transport."""
        across = [kind for kind in KINDS if kind not in IN_MEMORY] if self._has_other_hosts else []
        return list(KINDS) if replica.is_local else [*_ALLOWED[self._options.transport], *across]

    def _require_named_kind(self, replica: Replica, table: Table) -> None:
        transport, rank = self._options.transport, self._ranks.rank
        own = {kind for lanes in table.lanes for kind, sources in lanes.items() if rank in sources}
        if self._has_other_hosts and not replica.is_local and (others := own - {transport}):
            text = f"The transport {transport} does not reach {replica.endpoint.name}, where {min(others)} does."
            replica.error, replica.attached = replica.error or text, False

    def _note(self, replica: Replica, table: Table) -> str | None:
        """Enters the lanes that an engine has opened. Returns why one failed, if so."""
        if replica.error is not None:
            return None
        reason = None
        for number, rank in enumerate(replica.replies["open"]["ranks"]):
            pairs = sorted(rank["lanes"])
            lanes = {kind: tuple(source for source, its in pairs if its == kind) for kind in {its for _, its in pairs}}
            # Equal ones are one object, so that they travel once among the trainer's ranks.
            if lanes not in self._known_lanes:
                self._known_lanes.append(lanes)
            table.lanes[number] = self._known_lanes[self._known_lanes.index(lanes)]
            table.relays[number] = rank["relay"]
            reason = next((why for _, why in rank["failed"]), reason)
            for kind, why in rank["skipped"].items():
                text = f"The transport {kind} does not reach {replica.endpoint.name}: {why}."
                if self._lenient or replica.is_local:
                    self._warn(f"{text} Weights take a slower way.")
                else:
                    replica.error = text
        replica.attached = reason is None
        return reason

    def _open_uploads(
        self, attempt: str, sources: list[Message], lacking: dict[Replica, str], tables: dict[Replica, Table], ask: Ask
    ) -> None:
        """What is left goes over HTTP, through the trainer rank that has the engine."""
        transport, requests = self._options.transport, {}
        for replica, reason in lacking.items():
            name = replica.endpoint.name
            if not self._lenient:
                replica.error = f"The transport {transport} does not reach {name}: {reason}."
                continue
            if transport != "bytes":
                with self._ranks.guard():
                    self._warn(f"{name} cannot pull from the trainer ({reason}), so weights go over HTTP.")
            hidden = [{"shares": source["shares"]} for source in sources]
            requests[replica] = m.Open(attempt=attempt, sources=hidden, kinds=[], fresh=not reason, uploads=True)
        ask(requests)
        with self._ranks.guard():
            for replica in requests:
                table = tables[replica]
                if why := self._note(replica, table):
                    replica.error = f"The engine's ranks do not reach its own front end: {why}."
                by_rank = zip(table.shares, table.lanes, strict=True)
                pairs = {(source, share) for share, its in by_rank for source in its.get("bytes", ())}
                lease, cpu = self._options.lease_seconds, torch.device("cpu")
                lanes = {source: Lane(sources[source]["address"], KINDS, cpu, lease) for source in dict(pairs)}
                replica.uploads = [(source, share, lanes[source]) for source, share in sorted(pairs)]

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            warnings.warn(text, stacklevel=2)

    def _chain(self, begun: Sequence[Begun]) -> None:
        """Ranks that take the same bytes over the network form a chain, so that each trainer rank sends them once."""
        chains: dict[object, list[tuple[str, str, Message]]] = {}
        for engine in begun:
            if (table := self._tables.get(engine.key)) is None or not any(table.relays):
                continue
            for rank_id, share, relay, lanes in zip(table.ids, table.shares, table.relays, table.lanes, strict=True):
                far = frozenset().union(*(sources for kind, sources in lanes.items() if kind not in AT_HAND))
                if far and relay is not None:
                    same = share, engine.base if self._options.delta else None, far
                    chains.setdefault(same, []).append((engine.key, rank_id, relay))
        self.via = {}
        for chain in chains.values():
            for place, (key, rank_id, _) in enumerate(chain):
                parent = chain[place - 1][2] if place else None
                self.via.setdefault(key, {})[rank_id] = {"parent": parent, "child": place + 1 < len(chain)}

    def lanes_of(self, replica: Replica) -> tuple[Lanes, ...]:
        return tuple(self._tables[replica.key].lanes)

    def borrowers(self, replicas: Sequence[Replica]) -> list[str]:
        """The ids of these engines' ranks, if all read the trainer's memory from other processes. If not, none."""
        tables = [self._tables[replica.key] for replica in replicas]
        kinds = {kind for table in tables for lanes in table.lanes for kind in lanes}
        if any(replica.is_local for replica in replicas) or not kinds.issubset(IN_MEMORY):
            return []
        return [rank_id for table in tables for rank_id, lanes in zip(table.ids, table.lanes, strict=True) if lanes]

    def _lanes(self) -> Iterable[tuple[tuple[int, ...], str, bool]]:
        """An engine rank's lanes of one kind: their trainer ranks, the kind, and whether they lead from GPU to GPU."""
        for table in self._tables.values():
            for kind, sources in (pair for lanes in table.lanes for pair in lanes.items()):
                yield sources, kind, table.on_gpu and kind in ("local", "cuda", "nccl", "nixl")

    def bucket_bytes(self) -> int:
        """The same on all ranks."""
        on_gpus = all(on_gpu for *_, on_gpu in self._lanes())
        return self._options.bucket_bytes or (GPU_BUCKET_BYTES if on_gpus else HOST_BUCKET_BYTES)

    def memory(self) -> tuple[Literal["cuda", "shm", "plain"], bool]:
        """The kind of memory that suits this rank's buckets, and whether it is on the GPU."""
        own = {(kind, on_gpu) for sources, kind, on_gpu in self._lanes() if self._ranks.rank in sources}
        kinds = {kind for kind, _ in own}
        if "cuda" in kinds:
            return "cuda", True
        return ("shm", False) if "shm" in kinds else ("plain", any(on_gpu for _, on_gpu in own))


def _new_table(replica: Replica) -> Table:
    reply = replica.replies["shares"]
    replica.close_uploads()
    count = len(reply["ids"])
    return Table(reply["ids"], reply["shares"], replica.device_type == "cuda", [None] * count, [{}] * count)


def _addresses_towards(hosts: Iterable[str]) -> list[str]:
    """This host's addresses that lead to `hosts`, in the order in which lanes try them. Loopback comes only alone."""
    addresses = []
    for host in dict.fromkeys(hosts):
        with suppress(OSError):  # The lanes then say that they find no listener.
            addresses.append(address_towards(host))
    return [each for each in addresses if not ipaddress.ip_address(each).is_loopback] or addresses
