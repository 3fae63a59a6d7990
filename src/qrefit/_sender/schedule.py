"""Keeps the launches of one sync for the next. As a rule nothing but the weights' values changes in between.

Launches follow from the tensors' names, addresses and layouts, and from the buffers. All of those are compared at every
sync. No tensor is held, so a trainer can free or move any of them.
"""

import itertools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from operator import attrgetter, eq, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qrefit._errors import QrefitError
from qrefit._kernels.jobs import Recording, Repeat
from qrefit._plan.boxes import Parcel, Run
from qrefit._sender.encoder import Encoder, Work
from qrefit._storage import PLAIN

# Checks the weights, and fills these buffers through this encoder.
Pack = Callable[[Iterator[Tensor], Encoder], Iterator[Parcel]]


class _Bucket(NamedTuple):
    buffer: "weakref.ref[Tensor]"
    runs: Sequence[Run]
    size: int
    launches: list[Repeat]
    scaled: list[Work]


class _Kept(NamedTuple):
    layouts: list[list[Any]]
    buckets: list[_Bucket]
    encoder: Encoder  # The launches write to its flags and magnitudes.


def _addresses(tensors: list[Tensor]) -> list[int] | None:
    try:
        return list(map(Tensor.data_ptr, tensors)) if PLAIN.issuperset(map(type, tensors)) else None
    except RuntimeError:  # One has no storage, which the checks will say.
        return None


def _layouts(tensors: list[Tensor]) -> list[Iterator[Any]]:
    """It goes attribute by attribute, since an MoE has tens of thousands of tensors."""
    held = map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))
    getters: Any = Tensor.is_contiguous, attrgetter("shape"), attrgetter("dtype"), Tensor.is_neg
    return [*(map(getter, tensors) for getter in getters), held]


def _has_layouts(tensors: list[Tensor], layouts: list[list[Any]]) -> bool:
    try:
        return all(all(map(eq, *pair)) for pair in zip(_layouts(tensors), layouts, strict=True))
    except RuntimeError:  # A nested tensor has no shape.
        return False


def _lie_in(addresses: np.ndarray, tensors: list[Tensor]) -> bool:
    """Whether each address is inside one of these contiguous tensors, and so in no copy that the pass has made."""
    real = (each for each in tensors if each.untyped_storage().data_ptr())  # One that no sync sends may have no memory.
    starts, ends = np.array(sorted((each.data_ptr(), each.data_ptr() + each.nbytes) for each in real)).T
    before = np.searchsorted(starts, addresses, side="right") - 1
    return bool(((before >= 0) & (addresses < np.maximum.accumulate(ends)[before])).all())


class Schedule:
    """Records a pass once the weights have lain in the same place twice, and repeats it while they do."""

    def __init__(self) -> None:
        self._places: tuple[list[str], list[int] | None] = [], None
        self._is_repeatable = False  # False once a pass over tensors in these places has proved not to be.
        self._kept: _Kept | None = None

    def buckets(
        self, items: Collection[tuple[str, Tensor]], buffers: Iterator[Tensor], encoder: Encoder, pack: Pack
    ) -> Iterator[Parcel]:
        """What `pack(buffers, encoder)` yields. If the first buffer is that of the last pass, all must be."""
        tensors = list(map(itemgetter(1), items))
        places = list(map(itemgetter(0), items)), _addresses(tensors)
        if places != self._places:
            self._places, self._is_repeatable, self._kept = places, places[1] is not None, None
            return pack(buffers, encoder)
        if not self._is_repeatable:
            return pack(buffers, encoder)
        if (kept := self._kept) and _has_layouts(tensors, kept.layouts):
            buffers = itertools.chain([first := next(buffers)], buffers)
            if kept.buckets[0].buffer() is first:
                return self._repeat(kept, buffers, encoder)
        self._kept = None
        return self._record(tensors, buffers, encoder, pack)

    def _record(
        self, tensors: list[Tensor], buffers: Iterator[Tensor], encoder: Encoder, pack: Pack
    ) -> Iterator[Parcel]:
        recording, buckets, used = Recording(), list[_Bucket](), list[Tensor]()

        def noted() -> Iterator[Tensor]:
            for buffer in buffers:
                used.append(buffer)
                yield buffer

        encoder.recording = recording
        for parcel in pack(noted(), encoder):
            buckets.append(
                _Bucket(weakref.ref(used.pop()), parcel.runs, len(parcel.data), recording.launches, encoder.scaled)
            )
            recording.launches, encoder.scaled = [], []
            yield parcel
        self._is_repeatable = (
            bool(buckets)
            and recording.is_complete
            and all(map(Tensor.is_contiguous, tensors))
            and _lie_in(np.concatenate(recording.sources), tensors)
        )
        if self._is_repeatable:
            self._kept = _Kept(list(map(list, _layouts(tensors))), buckets, encoder)

    def _repeat(self, kept: _Kept, buffers: Iterator[Tensor], new: Encoder) -> Iterator[Parcel]:
        encoder = kept.encoder
        encoder.start_as(new)
        for bucket, buffer in zip(kept.buckets, buffers, strict=False):
            if bucket.buffer() is not buffer:
                self._kept = None
                raise QrefitError("The sender's buffers were replaced in the middle of a sync. Sync again.")
            for launch in bucket.launches:
                launch()
            for work in bucket.scaled:
                encoder.write_input_scale(buffer, work)
            encoder.check()
            yield Parcel(bucket.runs, buffer[: bucket.size])
