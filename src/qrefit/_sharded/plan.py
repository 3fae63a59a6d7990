"""What one rank does for each bucket. It is worked out once, and holds while no rank's shards change shape.

A bucket is filled in a few rounds, each of which fits a small workspace. In a round, seams travel to their owners,
every rank quantizes its tiles into its *outbox*, and the outboxes travel to the ranks that have engines.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from qrefit._manifest.entry import Entry, aligned
from qrefit._sender.collector import Index
from qrefit._sender.packer import _fitting
from qrefit._sharded.copies import Copy, copies_of, merged
from qrefit._sharded.shards import Box, extent
from qrefit._sharded.tiles import Fragment, Tile, split, tiles_of

BucketRun = tuple[int, int, int, int]
Layout = list[tuple[int, Box]]


class Seam(NamedTuple):
    """Where a tile's fragments lie in the workspace, and where they are put together."""

    start: int
    fragments: list[tuple[Box, int]]


@dataclass(slots=True)
class Round:
    """One rank's work on a part of a bucket.

    Numbers and slices are places in the workspace. Peers are the keys of the dictionaries.
    """

    packs: list[tuple[int, Fragment, int]] = field(default_factory=list)
    seams_out: dict[int, slice] = field(default_factory=dict)
    seams_in: dict[int, slice] = field(default_factory=dict)
    tiles: list[tuple[Tile, int, Seam | None]] = field(default_factory=list)
    sends: dict[int, slice] = field(default_factory=dict)
    receives: dict[int, slice] = field(default_factory=dict)
    copies: list[Copy] = field(default_factory=list)
    nbytes: int = 0

    def reserve(self, size: int) -> int:
        self.nbytes += size
        return self.nbytes - size


@functools.lru_cache(maxsize=4096)
def _shaped(shape: tuple[int, ...], dtype: torch.dtype, format: str | None) -> Entry:
    return Entry("", shape, dtype, format=format)


def stored_as(entry: Entry, box: Box) -> Entry:
    """A quantized tile is laid out like an entry of its shape."""
    return _shaped(extent(box[1:]), entry.dtype, entry.format)


def quantized_bytes(entry: Entry, box: Box) -> int:
    return stored_as(entry, box).nbytes(box[0][1] - box[0][0])


def _raw_bytes(entry: Entry, box: Box) -> int:
    return aligned(math.prod(extent(box)) * entry.dtype.itemsize)


def _lay_out(index: Index, size: int) -> list[list[BucketRun]]:
    """The runs of each bucket, as the packer places them."""
    entries = index.manifest.entries
    buckets: list[list[BucketRun]] = []
    used = size
    for groups in index.groups.values():
        layer = list(itertools.chain(*groups))
        if size - used < sum(entries[place].nbytes() for place in layer) <= size:
            used = size
        for place in layer:
            entry, first = entries[place], 0
            while first < entry.count:
                if not buckets or not (count := _fitting(entry, entry.count - first, size - used)):
                    buckets.append([])
                    used = 0
                    continue
                buckets[-1].append((place, first, count, used))
                first, used = first + count, used + entry.nbytes(count)
    return buckets


class Plan:
    """One rank's rounds for every bucket.

    `layouts` has every rank's shards. A workspace takes `room` bytes, unless a single row of blocks needs more.
    """

    def __init__(
        self, index: Index, layouts: Sequence[Layout], rank: int, receivers: Sequence[int], size: int, room: int
    ) -> None:
        self._entries = entries = index.manifest.entries
        self._rank, self._receivers, self._room = rank, receivers, room
        held: dict[int, list[Fragment]] = {place: [] for place, wanted in enumerate(index.wanted) if wanted}
        for holder, layout in enumerate(layouts):
            for shard, (place, box) in enumerate(layout):
                held[place].append(Fragment(holder, shard, box))
        preferred = frozenset(receivers)
        self._tiles = {place: tiles_of(place, entries[place], each, preferred) for place, each in held.items()}
        self.buckets = [(runs, list(map(self._round, self._batches(runs)))) for runs in _lay_out(index, size)]
        del self._tiles
        self.workspace = max((each.nbytes for _, rounds in self.buckets for each in rounds), default=0)

    def _tiles_of(self, run: BucketRun) -> Iterator[Tile]:
        place, first, count, _ = run
        for tile in self._tiles[place]:
            if tile.box[0][0] < first + count and first < tile.box[0][1]:
                # Small enough for a seam in float32, and for the copy that a kernel makes of strided values.
                yield from split(tile.clipped(0, first, first + count), self._entries[place], self._room // 12)

    def _batches(self, runs: list[BucketRun]) -> Iterator[list[tuple[BucketRun, Tile]]]:
        batch: list[tuple[BucketRun, Tile]] = []
        gathered = busiest = 0
        seams: Counter[int] = Counter()
        for run in runs:
            entry = self._entries[run[0]]
            for tile in self._tiles_of(run):
                size = quantized_bytes(entry, tile.box)
                needs: Counter[int] = Counter()
                if tile.fragments[1:]:
                    needs[tile.owner] = _raw_bytes(entry, tile.box)
                    for fragment in tile.fragments:
                        needs.update(dict.fromkeys((fragment.rank, tile.owner), _raw_bytes(entry, fragment.box)))
                busiest = max([busiest, *(seams[rank] + need for rank, need in needs.items())])
                if batch and gathered + size + busiest > self._room:
                    yield batch
                    batch, gathered, busiest, seams = [], 0, max(needs.values(), default=0), Counter()
                batch.append((run, tile))
                gathered += size
                seams.update(needs)
        if batch:
            yield batch

    def _round(self, batch: list[tuple[BucketRun, Tile]]) -> Round:
        round, me, receiving = Round(), self._rank, self._rank in self._receivers
        outboxes: dict[int, list[int]] = {}
        for number, (_, tile) in enumerate(batch):
            if receiving or tile.owner == me:
                outboxes.setdefault(tile.owner, []).append(number)
        starts = {}
        for owner, numbers in sorted(outboxes.items()):
            begin = round.nbytes
            for number in numbers:
                tile = batch[number][1]
                starts[number] = round.reserve(quantized_bytes(self._entries[tile.entry], tile.box))
            if owner == me:
                round.sends = {peer: slice(begin, round.nbytes) for peer in self._receivers if peer != me}
            else:
                round.receives[owner] = slice(begin, round.nbytes)
        seams = self._seams(round, [tile for _, tile in batch])
        round.tiles = [(batch[number][1], starts[number], seams.get(number)) for number in outboxes.get(me, ())]
        if receiving:
            round.copies = merged(
                copy
                for number, (run, tile) in enumerate(batch)
                for entry in (self._entries[tile.entry],)
                for copy in copies_of(entry, run, tile.box, stored_as(entry, tile.box), starts[number])
            )
        return round

    def _seams(self, round: Round, tiles: list[Tile]) -> dict[int, Seam]:
        me, seams = self._rank, {}
        routes: dict[tuple[int, int], list[tuple[int, Fragment]]] = {}
        for number, tile in enumerate(tiles):
            if len(tile.fragments) == 1:
                continue
            if tile.owner == me:
                seams[number] = Seam(round.reserve(_raw_bytes(self._entries[tile.entry], tile.box)), [])
            for fragment in tile.fragments:
                if me in (fragment.rank, tile.owner):
                    routes.setdefault((fragment.rank, tile.owner), []).append((number, fragment))
        for (holder, owner), fragments in routes.items():
            begin = round.nbytes
            for number, fragment in fragments:
                place = tiles[number].entry
                start = round.reserve(_raw_bytes(self._entries[place], fragment.box))
                if holder == me:
                    round.packs.append((place, fragment, start))
                if owner == me:
                    seams[number].fragments.append((fragment.box, start))
            if owner != me:
                round.seams_out[owner] = slice(begin, round.nbytes)
            elif holder != me:
                round.seams_in[holder] = slice(begin, round.nbytes)
        return seams
