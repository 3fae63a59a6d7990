"""Collects an attempt's runs until they make whole layers."""

from collections.abc import Iterator, Sequence

import torch

from qrefit._errors import SyncError
from qrefit._manifest import Manifest
from qrefit._manifest.entry import ALIGNMENT

Parts = dict[str, torch.Tensor]


class Assembly:
    """A layer that one bucket holds whole is used where it lies. Anything else is copied, since buckets are reused."""

    def __init__(self, manifest: Manifest) -> None:
        self._entries = manifest.entries
        self._layers = manifest.layers
        self._seen = [bytearray(entry.count) for entry in self._entries]
        self._missing = {
            layer: sum(self._entries[index].count for index in indices if not self._entries[index].frozen)
            for layer, indices in manifest.layers.items()
        }
        self._held: dict[int, Parts] = {}

    def _admit(self, run: Sequence[int], size: int) -> None:
        if len(run) != 4 or not all(type(n) is int and n >= 0 for n in run) or run[0] >= len(self._entries):
            raise SyncError(f"A bucket describes a run, {str(run)[:80]}, that the manifest does not have.")
        index, first, count, offset = run
        entry = self._entries[index]
        if not 0 < count <= entry.count - first or offset % ALIGNMENT or offset + entry.nbytes(count) > size:
            raise SyncError(f"A bucket's run of {entry.member_name(first)} lies outside the entry or the bucket.")
        if entry.frozen:
            raise SyncError(f"{entry.member_name(first)} was sent, but the recipe freezes it.")
        if (repeated := self._seen[index].find(1, first, first + count)) >= 0:
            raise SyncError(f"{entry.member_name(repeated)} was sent twice.")
        self._seen[index][first : first + count] = b"\1" * count
        self._missing[entry.layer] -= count

    def add(self, runs: Sequence[Sequence[int]], bucket: torch.Tensor) -> Iterator[tuple[str, dict[int, Parts]]]:
        """Yields each layer that these runs complete, with its entries' parts."""
        by_layer: dict[str, list[Sequence[int]]] = {}
        for run in runs:
            self._admit(run, len(bucket))
            by_layer.setdefault(self._entries[run[0]].layer, []).append(run)
        for layer, its_runs in by_layer.items():
            complete = not self._missing[layer]
            for index, first, count, offset in its_runs:
                entry = self._entries[index]
                parts = entry.views(bucket, offset, count)
                if complete and count == entry.count:
                    self._held[index] = parts
                    continue
                if index not in self._held:
                    self._held[index] = entry.views(bucket.new_empty(entry.nbytes()), 0, entry.count)
                for name, part in parts.items():
                    self._held[index][name][first : first + count].copy_(part)
            if complete:
                yield layer, {index: self._held.pop(index) for index in self._layers[layer] if index in self._held}

    def require_complete(self) -> None:
        for entry, seen in zip(self._entries, self._seen, strict=True):
            if not entry.frozen and 0 in seen:
                raise SyncError(f"{entry.member_name(seen.index(0))} never arrived.")
