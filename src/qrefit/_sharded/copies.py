"""The strided copies that move quantized tiles to their places in a bucket."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from qrefit._formats import FORMATS
from qrefit._manifest.entry import Entry
from qrefit._sharded.shards import Box, extent

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Copy(NamedTuple):
    """One strided copy.

    In bytes. Each step is a length, a stride in the source and one in the target; the last is contiguous.
    """

    source: int
    target: int
    steps: tuple[tuple[int, int, int], ...]

    def run(self, source: torch.Tensor, target: torch.Tensor) -> None:
        *outer, (row, _, _) = self.steps
        # A GPU copies a strided array one element a thread, so the elements should be wide.
        word = math.gcd(8, self.source, self.target, row, *(stride for _, *strides in outer for stride in strides))
        shape = [*(step[0] for step in outer), row // word]
        ours, theirs = (
            flat[start:][: (len(flat) - start) // word * word]
            .view(_WORDS[word])
            .as_strided(shape, [*(step[side] // word for step in outer), 1])
            for side, flat, start in ((1, source, self.source), (2, target, self.target))
        )
        theirs.copy_(ours)


def _copy(
    source: int, target: int, sizes: Sequence[int], corner: Sequence[int], whole: Sequence[int], item: int
) -> Copy:
    """Of a contiguous array, to a corner of a larger one."""
    steps, ours, theirs = [(item, 1, 1)], item, item
    for size, start, length in reversed(list(zip(sizes, corner, whole, strict=True))):
        target += start * theirs
        inner, inner_ours, inner_theirs = steps[0]
        if inner * inner_theirs == theirs:
            steps[0] = inner * size, inner_ours, inner_theirs
        elif size > 1:
            steps.insert(0, (size, ours, theirs))
        ours, theirs = ours * size, theirs * length
    return Copy(source, target, tuple(steps))


def copies_of(entry: Entry, run: tuple[int, int, int, int], box: Box, tile: Entry, start: int) -> Iterator[Copy]:
    """For a tile that is stored at `start` like an entry of its own, and belongs to a bucket's `run`."""
    _, first, count, offset = run
    members, corner = extent(box)[0], tuple(low for low, _ in box[1:])
    corners: list[tuple[int, ...]] = [corner]
    if entry.format:
        format = FORMATS[entry.format]
        corners = [format.data_shape(*corner), format.scale_shape(*corner)]
        if format.has_global and not any(corner):
            corners.append(())
    sources, targets = tile.offsets(start, members), entry.offsets(offset, count)
    for ours, theirs, at in zip(tile.parts, entry.parts, corners, strict=False):
        geometry = (members, *ours.shape), (box[0][0] - first, *at), (count, *theirs.shape)
        yield _copy(sources[ours.name], targets[ours.name], *geometry, ours.dtype.itemsize)


def merged(copies: Iterable[Copy]) -> list[Copy]:
    """Equal copies at regular distances become one, so that even shards cost no launch for each rank."""
    series: list[list[Copy]] = []
    latest: dict[object, list[Copy]] = {}
    for copy in copies:
        alike = latest.get(copy.steps, [])
        step = _distance(alike[-1], copy) if alike else (0, 0)
        if min(step) <= 0 or (alike[1:] and step != _distance(*alike[:2])):
            series.append(alike := [])
            latest[copy.steps] = alike
        alike.append(copy)
    return [
        first._replace(steps=((1 + len(rest), *_distance(first, rest[0])), *first.steps)) if rest else first
        for first, *rest in series
    ]


def _distance(first: Copy, second: Copy) -> tuple[int, int]:
    return second.source - first.source, second.target - first.target
