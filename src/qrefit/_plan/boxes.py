"""Boxes of a manifest's entries, how they are stored, and the one strided copy between them.

A *box* is a span of an entry's members, and then one span for each dimension of a member. In a quantized entry the
spans hold whole blocks. A box is stored as if it were an entry of its own shape.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from qrefit._errors import SyncError
from qrefit._formats import FORMATS
from qrefit._manifest.entry import ALIGNMENT, Entry

Span = tuple[int, int]
Box = tuple[Span, ...]
# What a rank needs of one entry: every combination of these spans, which rise along each dimension and do not touch.
Need = tuple[tuple[Span, ...], ...]
# A rank's needs by entry. It needs nothing of the others.
Share = Mapping[int, Need]
Parts = dict[str, torch.Tensor]

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Run(NamedTuple):
    """A box of an entry, stored at a byte offset."""

    entry: int
    box: Box
    offset: int


class Parcel(NamedTuple):
    """Runs, and the flat bytes in which they lie."""

    runs: Sequence[Run]
    data: torch.Tensor


def extent(box: Box) -> tuple[int, ...]:
    return tuple([stop - start for start, stop in box])


def within(box: Box, outer: Box) -> tuple[slice, ...]:
    """Where `box` lies in a tensor that holds `outer`."""
    return tuple(slice(start - origin, stop - origin) for (start, stop), (origin, _) in zip(box, outer, strict=True))


@functools.lru_cache(maxsize=4096)
def _spans(shape: tuple[int, ...]) -> Box:
    return tuple((0, size) for size in shape)


def members_box(entry: Entry, first: int, count: int) -> Box:
    """The box of these members, whole."""
    return ((first, first + count), *_spans(entry.shape))


def whole_need(entry: Entry) -> Need:
    return tuple((span,) for span in members_box(entry, 0, entry.count))


def block_of(entry: Entry) -> tuple[int, ...]:
    """The steps in which each span of a box may begin."""
    return (1, *FORMATS[entry.format].block) if entry.format else (1,) * (1 + len(entry.shape))


@functools.lru_cache(maxsize=4096)
def _shaped(shape: tuple[int, ...], dtype: torch.dtype, format: str | None) -> Entry:
    return Entry("", shape, dtype, format=format)


def stored_as(entry: Entry, box: Box) -> Entry:
    """An entry whose members have the box's shape."""
    return entry if box[1:] == _spans(entry.shape) else _shaped(extent(box[1:]), entry.dtype, entry.format)


def box_bytes(entry: Entry, box: Box) -> int:
    return stored_as(entry, box).nbytes(box[0][1] - box[0][0])


def share_bytes(entries: Sequence[Entry], share: Share) -> int:
    return sum(box_bytes(entries[index], box) for index, need in share.items() for box in itertools.product(*need))


def run_parts(entry: Entry, run: Run, data: torch.Tensor) -> Parts:
    """Each part of a run, as a `[members, ...]` view of `data`."""
    return stored_as(entry, run.box).views(data, run.offset, run.box[0][1] - run.box[0][0])


def overlaps(box: Box, need: Need) -> Iterator[Box]:
    """The boxes that `box` and `need` have in common."""
    common = (
        [(max(low, start), min(high, stop)) for low, high in spans if low < stop and start < high]
        for (start, stop), spans in zip(box, need, strict=True)
    )
    return itertools.product(*common)


def lay_out(entries: Sequence[Entry], boxes: Iterable[tuple[int, Box]]) -> tuple[list[Run], int]:
    """Runs of these entries' boxes, one behind the other, and their size."""
    runs, size = [], 0
    for index, box in boxes:
        runs.append(Run(index, box, size))
        size += box_bytes(entries[index], box)
    return runs, size


def _part_slices(entry: Entry, box: Box, outer: Box) -> dict[str, tuple[slice, ...]]:
    """`within`, for each part. The parts that have one value for a member are cut by members alone."""
    members, *inner = where = within(box, outer)
    if entry.format is None:
        return {"data": where}
    format, corners = FORMATS[entry.format], ([each.start for each in inner], [each.stop for each in inner])
    slices: dict[str, tuple[slice, ...]] = {part.name: (members,) for part in entry.parts}
    for name, shape in (("data", format.data_shape), ("scale", format.scale_shape)):
        slices[name] = (members, *map(slice, *(shape(*corner) for corner in corners)))
    return slices


def _widened(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """A GPU copies a strided array one element a thread, so the elements should be wide."""
    raw = [each.unsqueeze(-1) if each.ndim == 1 else each for each in tensors]
    if any(each.stride(-1) != 1 for each in raw):
        return raw
    raw = [each.view(torch.uint8) for each in raw]
    word = math.gcd(8, *(n for each in raw for n in (each.shape[-1], each.storage_offset(), *each.stride()[:-1])))
    return [each.view(_WORDS[word]) for each in raw]


def box_views(
    entry: Entry, source: Parts, source_box: Box, box: Box, target: Parts, target_box: Box
) -> list[list[torch.Tensor]]:
    """For each part, the view that `copy_box` reads and the one that it writes."""
    ours, theirs = _part_slices(entry, box, source_box), _part_slices(entry, box, target_box)
    return [_widened(source[name][ours[name]], target[name][theirs[name]]) for name in source]


def copy_box(entry: Entry, source: Parts, source_box: Box, box: Box, target: Parts, target_box: Box) -> None:
    """Copies `box` from parts that hold `source_box` to parts that hold `target_box`. Devices may differ."""
    for new, old in box_views(entry, source, source_box, box, target, target_box):
        old.copy_(new)


def cut(entries: Sequence[Entry], parcel: Parcel, share: Share) -> Parcel:
    """What a share has of a parcel, with zeros as padding. If that is all of it, it is the parcel itself."""
    found = [(run, box) for run in parcel.runs if run.entry in share for box in overlaps(run.box, share[run.entry])]
    runs, size = lay_out(entries, ((run.entry, box) for run, box in found))
    if runs == list(parcel.runs):
        return parcel
    data = parcel.data.new_zeros(size)
    for (old, box), new in zip(found, runs, strict=True):
        entry = entries[new.entry]
        copy_box(entry, run_parts(entry, old, parcel.data), old.box, box, run_parts(entry, new, data), box)
    return Parcel(runs, data)


def _is_box(entry: Entry, box: Box) -> bool:
    sizes = (entry.count, *entry.shape)
    return len(box) == len(sizes) and all(
        (0 <= start < stop <= size or start == stop == size == 0)
        and start % step == 0
        and (stop % step == 0 or stop == size)
        for (start, stop), size, step in zip(box, sizes, block_of(entry), strict=True)
    )


def read_runs(entries: Sequence[Entry], described: Any, size: int) -> list[Run]:
    """Runs from the network, which must lie within their entries and within `size` bytes.

    Each is `[entry, box, offset]`, or `[entry, first member, count, offset]` for whole members.
    """
    if not isinstance(described, list | tuple):
        raise SyncError("A parcel's note has no list of `runs`.")
    runs = []
    for each in described:
        try:
            index, *middle, offset = each
            box = members_box(entries[index], *middle) if len(middle) == 2 else tuple(map(tuple, *middle))
            numbers = [index, offset, *itertools.chain(*box)]
            valid = all(type(n) is int and n >= 0 for n in numbers) and _is_box(entries[index], box)
        except (IndexError, TypeError, ValueError):
            valid = False
        if not valid:
            raise SyncError(f"A bucket describes a run, {str(each)[:80]}, that the manifest does not have.")
        if offset % ALIGNMENT or offset + box_bytes(entries[index], box) > size:
            raise SyncError(f"A bucket's run of {entries[index].member_name(box[0][0])} lies outside the bucket.")
        runs.append(Run(index, box, offset))
    return runs
