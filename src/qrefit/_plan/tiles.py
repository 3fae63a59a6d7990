"""Cuts what the trainer's ranks hold into tiles of whole blocks, and chooses the rank that quantizes each.

It is a pure function of all ranks' layouts, so every rank gets the same answer.
"""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from qrefit._errors import QrefitError
from qrefit._manifest.entry import Entry
from qrefit._plan.boxes import Box, Span, block_of, box_bytes, extent

# The boxes that one rank holds, each with the index of its entry.
Layout = Sequence[tuple[int, Box]]
# Replicas do not share out anything smaller, since each piece costs its receivers a copy.
_MIN_PIECE_BYTES = 16 << 10
# Nor anything smaller than this part of an even load. Taking turns with such pieces balances well enough.
_PIECES_OF_A_RANK = 4096


class Fragment(NamedTuple):
    """A box that lies within one of a rank's shards."""

    rank: int
    box: Box


class Tile(NamedTuple):
    """A box of whole blocks that one rank quantizes and sends.

    With `fragments` it is a *seam*: blocks that a shard's edge cuts, whose values first travel to the owner.
    """

    entry: int
    box: Box
    owner: int
    nbytes: int
    fragments: tuple[Fragment, ...] = ()


class Uncovered(QrefitError):
    """A part of an entry that no rank has, or that `rank` has twice."""

    def __init__(self, text: str, rank: int | None = None) -> None:
        super().__init__(text)
        self.rank = rank


class _Cell(NamedTuple):
    """A tile before it has an owner. `pieces` are its parts, each with all the ranks that hold it."""

    box: Box
    nbytes: int
    pieces: list[tuple[Box, list[int]]]
    candidates: list[int]  # Those that hold a largest piece.
    stretches: list[tuple[Box, int]]  # The tiles that it becomes if it is no seam, with their sizes.


def _places(cuts: Sequence[list[int]], box: Box) -> Iterator[tuple[int, ...]]:
    """The places of the grid that a box touches."""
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
        return Uncovered(f"{name} is missing from the weights of all ranks. {entry.if_missing}")
    where = ", ".join(f"{start}:{stop}" for start, stop in box[1:])
    return Uncovered(f"No rank of the group sends {name}[{where}]. Give connect a group with all ranks that share it.")


def _stretches(entry: Entry, box: Box, replicas: int) -> list[tuple[Box, int]]:
    """Replicas each take a stretch of the members, or of the rows if that is clearly more even. Longer ones first."""
    blocks = [-(-size // step) for size, step in zip(extent(box), block_of(entry), strict=True)]
    longest = [-(-count // replicas) / count for count in blocks]
    dim = int(len(box) > 1 and 1.1 * longest[1] < longest[0])
    (start, stop), parts = box[dim], min(replicas, blocks[dim])
    stretches = []
    for place in range(parts):
        end = min(start + (blocks[dim] // parts + (place < blocks[dim] % parts)) * block_of(entry)[dim], stop)
        stretch = (*box[:dim], (start, end), *box[dim + 1 :])
        stretches.append((stretch, box_bytes(entry, stretch)))
        start = end
    return stretches


def _cells(entry: Entry, held: Sequence[tuple[int, Box]], least: int) -> list[_Cell]:
    """`held` is every rank's boxes of the entry. Replicas share out no less than `least` bytes each."""
    sizes = (entry.count, *entry.shape)
    if 0 in sizes:
        return []
    cuts = [sorted({0, size, *(edge for _, box in held for edge in box[dim])}) for dim, size in enumerate(sizes)]
    holders: dict[tuple[int, ...], list[int]] = {}
    for rank, box in held:
        for place in _places(cuts, box):
            ranks = holders.setdefault(place, [])
            if ranks and ranks[-1] == rank:
                raise Uncovered(f"{entry.member_name(cuts[0][place[0]])} comes twice.", rank)
            ranks.append(rank)
    cells = []
    for box in itertools.product(*map(_segments, cuts, block_of(entry))):
        pieces = []
        for place in _places(cuts, box):
            whole = tuple((at[index], at[index + 1]) for at, index in zip(cuts, place, strict=True))
            if place not in holders:
                raise _missing(entry, whole)
            common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(whole, box, strict=True))
            pieces.append((common, holders[place]))
        volumes = [math.prod(extent(piece)) for piece, _ in pieces]
        largest = max(volumes)
        ranks = [rank for volume, (_, each) in zip(volumes, pieces, strict=True) if volume == largest for rank in each]
        nbytes = box_bytes(entry, box)
        replicas = min(len(ranks), nbytes // least)
        cells.append(
            _Cell(box, nbytes, pieces, ranks, _stretches(entry, box, replicas) if replicas > 1 else [(box, nbytes)])
        )
    return cells


def plan_tiles(entries: Sequence[Entry], layouts: Sequence[Layout]) -> dict[int, list[Tile]]:
    """The tiles of each entry that a sync sends. Among ranks that hold the same, the least busy is chosen."""
    # A million boxes are slow to compare, so each different pair of rank and box gets a number.
    pairs: list[tuple[int, Box]] = []
    held: dict[int, list[int]] = {index: [] for index, entry in enumerate(entries) if not entry.frozen}
    for rank, layout in enumerate(layouts):
        numbers: dict[Box, int] = {}
        for index, box in layout:
            held[index].append(numbers.setdefault(box, len(pairs) + len(numbers)))
        pairs += [(rank, box) for box in numbers]
    if not any(numbered for index, numbered in held.items() if entries[index].is_draft):
        held = {index: numbered for index, numbered in held.items() if not entries[index].is_draft}
    even_load = sum(entries[index].nbytes() for index in held) // len(layouts)
    least = max(even_load // _PIECES_OF_A_RANK, _MIN_PIECE_BYTES)
    known: dict[object, list[_Cell]] = {}  # Layers are alike, so each kind of entry is cut once.
    load = [0] * len(layouts)
    tiles: dict[int, list[Tile]] = {}
    for index, numbered in held.items():
        entry = entries[index]
        kind = entry.count, entry.shape, entry.dtype, entry.format, *numbered
        if (cells := known.get(kind)) is None:
            cells = known[kind] = _cells(entry, [pairs[number] for number in numbered], least)
        own = tiles[index] = []
        for box, nbytes, pieces, ranks, stretches in cells:
            if len(ranks) > 1:
                ranks = sorted(ranks, key=load.__getitem__)
            if len(pieces) > 1:
                owner = ranks[0]
                fragments = [Fragment(owner if owner in each else each[index % len(each)], at) for at, each in pieces]
                own.append(Tile(index, box, owner, nbytes, tuple(fragments)))
                load[owner] += nbytes
                continue
            for owner, (stretch, size) in zip(ranks, stretches, strict=False):
                own.append(Tile(index, stretch, owner, size))
                load[owner] += size
    return tiles
