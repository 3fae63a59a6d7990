"""Turns whole tensors, in any form and order, into the manifest's bytes, a bucket at a time."""

import itertools
from collections.abc import Collection, Iterator
from typing import Any, Protocol, cast

import torch

from qrefit._manifest import Manifest
from qrefit._manifest.entry import ALIGNMENT, Entry, aligned
from qrefit._plan.boxes import Parcel, Parts, Run, Share, members_box, run_parts
from qrefit._plan.rounds import runs_of, whole_rounds
from qrefit._sender.collector import Collector, Index, Members, arranged, is_resident
from qrefit._sender.encoder import Encoder, Work
from qrefit._sender.schedule import Schedule
from qrefit._storage import all_ordinary, check_memory
from qrefit._weights import named_tensors
from qrefit._weights.scales import Handover
from qrefit._weights.tensors import Pair


class Source(Protocol):
    """A trainer rank's weights, as a link sees them. With several ranks, `open` and `buckets` are collective calls."""

    # Counts the changes to what any rank holds.
    epoch: int
    # What this rank sends in a sync. Known once it is open.
    nbytes: int

    def open(self, handover: Handover) -> None:
        """All that comes before the first bucket and needs no engine."""

    def has_part_of(self, share: Share) -> bool: ...

    def buffer_size(self, bucket_bytes: int) -> int:
        """The room that this rank's buckets need."""

    def image_runs(self, bucket_bytes: int) -> list[tuple[list[Run], int]]:
        """For each round of a staged sync, this rank's runs and their size."""

    def buckets(self, weights: Any, buffers: Iterator[torch.Tensor], bucket_bytes: int) -> Iterator[Parcel]:
        """Takes the next of `buffers` only after the last bucket was yielded. A bucket is complete and finite."""

    def close(self) -> None:
        """Lets go of the weights that `open` found."""


class Sender:
    """The source of a trainer of one rank.

    Frozen entries are passed over, unless `with_frozen` asks for a whole checkpoint. With `recheck`, the owner of the
    weights runs between two buckets, and may have freed them. With `repeats`, the same buffers come for
    sync after sync.
    """

    epoch = 0

    def __init__(
        self, manifest: Manifest, *, with_frozen: bool = False, recheck: bool = False, repeats: bool = False
    ) -> None:
        self._recheck, self._schedule = recheck, Schedule() if repeats else None
        self._index = Index(manifest, with_frozen)
        entries = list(itertools.compress(manifest.entries, self._index.wanted))
        self.nbytes = sum(entry.nbytes() for entry in entries)
        self._largest = max((entry.nbytes(1) for entry in entries), default=1)

    def open(self, handover: Handover) -> None:
        """A stream can be read only once, so all reading is left to `buckets`."""

    def close(self) -> None:
        pass

    def has_part_of(self, share: Share) -> bool:
        return True

    def buffer_size(self, bucket_bytes: int) -> int:
        """No larger than the model needs, and no smaller than its largest matrix, which is never split."""
        return aligned(max(min(bucket_bytes, self.nbytes), self._largest))

    def image_runs(self, bucket_bytes: int) -> list[tuple[list[Run], int]]:
        manifest = self._index.manifest
        return [runs_of(manifest.entries, tiles, 0) for tiles in whole_rounds(manifest, self.buffer_size(bucket_bytes))]

    def buckets(self, weights: Any, buffers: Iterator[torch.Tensor], bucket_bytes: int) -> Iterator[Parcel]:
        """`bucket_bytes` bounds a stream's backlog."""
        handover = weights if isinstance(weights, Handover) else Handover(weights)
        named = arranged(named_tensors(handover), self._index.manifest)
        encoder = Encoder(self._index.slot_count, named.input_scales, handover.unmeasured)

        def pack(buffers: Iterator[torch.Tensor], encoder: Encoder) -> Iterator[Parcel]:
            packer = _Packer(self._index, buffers, encoder, self._recheck)
            for batch in Collector(self._index).batches(named, bucket_bytes):
                yield from packer.add(batch)
                if not is_resident(named):
                    packer.launch()
            yield from packer.finish()

        # A verification, which renews nothing, must not rest on what a sync has kept.
        if self._schedule and handover.renew and is_resident(named):
            yield from self._schedule.buckets(cast(Collection[Pair], named.items), buffers, encoder, pack)
        else:
            yield from pack(buffers, encoder)


class _Packer:
    """Places members in one buffer after another, in the order in which they come."""

    def __init__(self, index: Index, buffers: Iterator[torch.Tensor], encoder: Encoder, recheck: bool) -> None:
        self._index, self._entries = index, index.manifest.entries
        self._buffers, self._encoder, self._rechecks = buffers, encoder, recheck
        self._buffer: torch.Tensor | None = None
        self._runs: list[Run] = []
        self._used = self._room = 0
        self._started: set[str] = set()
        self._unmeasured: list[Members] = []
        self._placed: list[Work] = []

    def _work(self, members: Members) -> Work:
        index, first, sources = members
        entry = self._entries[index]
        return Work(entry, members_box(entry, first, len(sources)), sources, 0, self._index.slots.get(index, 0))

    def _recheck(self, members: Members) -> None:
        index, first, sources = members
        if not self._rechecks or (isinstance(sources, list) and all_ordinary(sources)):
            return
        for member, tensor in enumerate(sources if isinstance(sources, list) else [sources], first):
            check_memory(tensor, self._entries[index].member_name(member))

    def add(self, batch: list[Members]) -> Iterator[Parcel]:
        """Places members of one layer. Their tensors are read at the next `launch`."""
        if not batch:
            return
        layer = self._entries[batch[0].entry].layer
        # The receiver copies a layer that straddles buckets, so start a new one if that avoids it.
        if layer not in self._started and self._room - self._used < self._index.nbytes[layer] <= self._room:
            yield from self.finish()
        self._started.add(layer)
        self._unmeasured += [members for members in batch if self._entries[members.entry].has_global]
        for index, first, sources in batch:
            entry, left = self._entries[index], len(sources)
            # It may not have to copy such a layer's entries, if each of them comes whole.
            if left == entry.count and self._room - self._used < entry.nbytes() <= self._room:
                yield from self.finish()
            while left:
                if self._buffer is None:
                    self._buffer = next(self._buffers)
                    self._room = len(self._buffer)
                count = _fitting(entry, left, self._room - self._used)
                if self._rechecks:
                    self._recheck(Members(index, first, sources))
                if count:
                    box, placed = members_box(entry, first, count), sources if count == left else sources[:count]
                    self._placed.append(Work(entry, box, placed, self._used, self._index.slots.get(index, 0)))
                    self._runs.append(Run(index, box, self._used))
                    self._used += entry.nbytes(count)
                if left := left - count:
                    first, sources = first + count, sources[count:]
                    yield from self.finish()

    def launch(self) -> None:
        """Reads every tensor that has been placed."""
        # All matrices of a group are measured before any is quantized, since the others may go into the next bucket.
        unmeasured, placed, self._unmeasured, self._placed = self._unmeasured, self._placed, [], []
        for members in unmeasured:
            self._recheck(members)
        self._encoder.measure(map(self._work, unmeasured))
        if self._buffer is not None:
            self._encoder.write(self._buffer, placed)

    def finish(self) -> Iterator[Parcel]:
        """Yields the bucket that is being filled."""
        self.launch()
        self._encoder.check()
        if self._buffer is not None:
            bucket = Parcel(self._runs, self._buffer[: self._used])
            self._buffer, self._runs, self._used = None, [], 0
            yield bucket


def _fitting(entry: Entry, available: int, room: int) -> int:
    if entry.nbytes(available) <= room:
        return available
    count = max(room - ALIGNMENT * len(entry.parts), 0) // sum(part.nbytes for part in entry.parts)
    return count or int(entry.nbytes(1) <= room)


def quantized_runs(
    manifest: Manifest, weights: Any, *, bucket_bytes: int = 256 << 20, with_frozen: bool = True
) -> Iterator[tuple[Entry, int, Parts]]:
    """Each run's entry, first member and parts, on the CPU. The parts are valid until the next run is asked for."""
    sender = Sender(manifest, with_frozen=with_frozen, recheck=True)
    buffer = torch.empty(sender.buffer_size(bucket_bytes), dtype=torch.uint8, device="cpu")
    for bucket in sender.buckets(weights, itertools.repeat(buffer), bucket_bytes):
        for run in bucket.runs:
            entry = manifest.entries[run.entry]
            yield entry, run.box[0][0], run_parts(entry, run, buffer)
