"""Turns any form of a trainer's weights into the manifest's bytes, a bucket at a time."""

import itertools
from collections.abc import Iterator, Sized
from typing import Any

import torch

from qrefit._manifest import Manifest
from qrefit._manifest.entry import Entry, aligned
from qrefit._sender.collector import Collector, Index
from qrefit._sender.packer import Bucket, Packer
from qrefit._weights import named_tensors
from qrefit._weights.handover import Handover


class Sender:
    """Turns a trainer's weights into buckets.

    Frozen entries are passed over, unless `with_frozen` asks for a whole checkpoint. `recheck` is `Packer`'s.
    """

    def __init__(self, manifest: Manifest, *, with_frozen: bool = False, recheck: bool = False) -> None:
        self._recheck = recheck
        self._index = Index(manifest, with_frozen)
        self._entries = list(itertools.compress(manifest.entries, self._index.wanted))

    @property
    def nbytes(self) -> int:
        """Of all that a sync sends."""
        return sum(entry.nbytes() for entry in self._entries)

    def buffer_size(self, bucket_bytes: int) -> int:
        """No larger than the model needs, and no smaller than its largest matrix, which is never split."""
        largest = max((entry.nbytes(1) for entry in self._entries), default=1)
        return aligned(max(min(bucket_bytes, self.nbytes), largest))

    def buckets(self, weights: Any, buffers: Iterator[torch.Tensor], budget: int) -> Iterator[Bucket]:
        """Takes the next of `buffers` only after the last bucket was yielded. `budget` bounds a stream's backlog."""
        handover = weights if isinstance(weights, Handover) else Handover(weights)
        named = named_tensors(handover)
        packer = Packer(self._index, buffers, named.input_scales, handover.unmeasured, self._recheck)
        resident = isinstance(named.items, Sized) and not named.borrowed
        for runs in Collector(self._index).batches(named, budget):
            yield from packer.add(runs)
            if not resident:
                packer.launch()
        yield from packer.finish()


def quantized_runs(
    manifest: Manifest, weights: Any, *, bucket_bytes: int = 256 << 20, with_frozen: bool = True
) -> Iterator[tuple[Entry, int, dict[str, torch.Tensor]]]:
    """Each run's entry, first member and parts, on the CPU. The parts are valid until the next run is asked for."""
    sender = Sender(manifest, with_frozen=with_frozen, recheck=True)
    buffer = torch.empty(sender.buffer_size(bucket_bytes), dtype=torch.uint8, device="cpu")
    for bucket in sender.buckets(weights, itertools.repeat(buffer), bucket_bytes):
        for index, first, count, offset in bucket.runs:
            entry = manifest.entries[index]
            yield entry, first, entry.views(buffer, offset, count)
