"""Cuts an entry into tiles of whole blocks, and chooses the rank that quantizes each. All ranks get the same answer."""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from qrefit._errors import QrefitError
from qrefit._formats import FORMATS
from qrefit._manifest.entry import Entry
from qrefit._sharded.placement import Span
from qrefit._sharded.shards import Box, extent


class Fragment(NamedTuple):
    """A box within one of a rank's shards."""

    rank: int
    shard: int
    box: Box


class Tile(NamedTuple):
    """A box of whole blocks that one rank quantizes.

    With several fragments it is a *seam*: blocks that a shard boundary cuts, whose values travel to the owner.
    """

    entry: int
    box: Box
    owner: int
    fragments: tuple[Fragment, ...]

    def clipped(self, dim: int, start: int, stop: int) -> "Tile":
        def clip(box: Box) -> Box:
            return (*box[:dim], (max(box[dim][0], start), min(box[dim][1], stop)), *box[dim + 1 :])

        fragments = (Fragment(rank, shard, clip(box)) for rank, shard, box in self.fragments)
        return Tile(self.entry, clip(self.box), self.owner, tuple(f for f in fragments if min(extent(f.box)) > 0))


class Uncovered(QrefitError):
    """A part of an entry that no rank has, or that `rank` has twice."""

    def __init__(self, text: str, rank: int | None = None) -> None:
        super().__init__(text)
        self.rank = rank


def _block(entry: Entry) -> tuple[int, ...]:
    return (1, *FORMATS[entry.format].block) if entry.format else (1,) * (1 + len(entry.shape))


def _cells(cuts: Sequence[list[int]], box: Box) -> Iterator[tuple[int, ...]]:
    """The cells of the grid that a box touches."""
    spans = zip(cuts, box, strict=True)
    return itertools.product(
        *(range(bisect_right(at, start) - 1, bisect_left(at, stop)) for at, (start, stop) in spans)
    )


def _segments(cuts: list[int], block: int) -> list[Span]:
    """Between the cuts, where each that falls inside a block gives way to both edges of that block."""
    size = cuts[-1]
    edges = {edge for cut in cuts[:-1] for edge in (cut // block * block, min(-(-cut // block) * block, size))}
    return list(itertools.pairwise(sorted(edges | {size})))


def _missing(entry: Entry, box: Box) -> Uncovered:
    name = entry.member_name(box[0][0])
    if extent(box[1:]) == entry.shape:
        return Uncovered(
            f"{name} is missing from the weights of all ranks. Send it, or add it to the recipe's `frozen`."
        )
    where = ", ".join(f"{start}:{stop}" for start, stop in box[1:])
    return Uncovered(f"No rank of the group sends {name}[{where}]. Give connect a group with all ranks that share it.")


def tiles_of(index: int, entry: Entry, held: Sequence[Fragment], receivers: Collection[int]) -> list[Tile]:
    """`held` is every rank's shards of the entry. Where ranks hold the same part, one of them is read."""
    sizes = (entry.count, *entry.shape)
    if 0 in sizes:
        return []
    cuts = [sorted({0, size, *(edge for each in held for edge in each.box[dim])}) for dim, size in enumerate(sizes)]
    holders: dict[tuple[int, ...], dict[int, int]] = {}
    for rank, shard, box in held:
        for cell in _cells(cuts, box):
            if holders.setdefault(cell, {}).setdefault(rank, shard) != shard:
                raise Uncovered(f"{entry.member_name(cuts[0][cell[0]])} comes twice.", rank)
    tiles = []
    for box in itertools.product(*map(_segments, cuts, _block(entry))):
        fragments = []
        for cell in _cells(cuts, box):
            whole = tuple((at[place], at[place + 1]) for at, place in zip(cuts, cell, strict=True))
            if cell not in holders:
                raise _missing(entry, whole)
            # What a receiver has need not travel. Otherwise replicas take turns.
            ranks = [rank for rank in holders[cell] if rank in receivers] or list(holders[cell])
            rank = ranks[index % len(ranks)]
            common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(whole, box, strict=True))
            fragments.append(Fragment(rank, holders[cell][rank], common))
        owner = max(fragments, key=lambda each: (math.prod(extent(each.box)), each.rank in receivers)).rank
        tiles.append(Tile(index, box, owner, tuple(fragments)))
    return tiles


def split(tile: Tile, entry: Entry, elements: int, dim: int = 0) -> Iterator[Tile]:
    """Into tiles of at most so many elements, or else of one row of blocks."""
    sizes = extent(tile.box)
    if math.prod(sizes) <= elements or dim >= min(len(sizes), 2):
        yield tile
        return
    block, (start, stop) = _block(entry)[dim], tile.box[dim]
    step = max(elements // (math.prod(sizes) // sizes[dim] * block), 1) * block
    for low in range(start, stop, step):
        yield from split(tile.clipped(dim, low, low + step), entry, elements, dim + 1)
