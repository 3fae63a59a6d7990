"""Orders tiles into rounds, layer by layer. In a round each trainer rank fills one bucket."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from qrefit._manifest import Manifest
from qrefit._manifest.entry import DRAFT, Entry
from qrefit._plan.boxes import Box, Run, block_of, box_bytes, extent, lay_out, members_box
from qrefit._plan.tiles import Fragment, Tile, plan_tiles


def _room(entry: Entry, tile: Tile) -> int:
    """What a tile takes of its owner's memory. A seam's values are there twice: as they arrive, and put together."""
    if not tile.fragments:
        return tile.nbytes
    return tile.nbytes + 2 * math.prod(extent(tile.box)) * entry.dtype.itemsize


def _clipped(entry: Entry, tile: Tile, dim: int, start: int, stop: int) -> Tile:
    def clip(box: Box) -> Box:
        return (*box[:dim], (max(box[dim][0], start), min(box[dim][1], stop)), *box[dim + 1 :])

    box, fragments = clip(tile.box), (Fragment(rank, clip(box)) for rank, box in tile.fragments)
    kept = tuple(fragment for fragment in fragments if min(extent(fragment.box)) > 0)
    return Tile(tile.entry, box, tile.owner, box_bytes(entry, box), kept)


def _split(entry: Entry, tile: Tile, room: int, dim: int = 0) -> Iterator[Tile]:
    """By members and then by rows, into tiles that fit, or else are one row of blocks."""
    if dim >= min(len(tile.box), 2) or _room(entry, tile) <= room:
        yield tile
        return
    block, (start, stop) = block_of(entry)[dim], tile.box[dim]
    step = max(room // _room(entry, _clipped(entry, tile, dim, start, start + block)), 1) * block
    for low in range(start, stop, step):
        yield from _split(entry, _clipped(entry, tile, dim, low, low + step), room, dim + 1)


def _rounds_of_layer(entries: Sequence[Entry], tiles: Sequence[Tile], room: int) -> list[list[Tile]]:
    """As few as let every owner's bucket fit."""
    rounds: list[list[Tile]] = [[]]
    numbers: dict[int, int] = defaultdict(int)
    used: dict[int, int] = defaultdict(int)
    for whole in tiles:
        entry, owner = entries[whole.entry], whole.owner
        # Most tiles fit as they are, and there may be a million.
        fits = whole.nbytes <= room and not whole.fragments
        for tile in (whole,) if fits else _split(entry, whole, room):
            size = tile.nbytes if fits else _room(entry, tile)
            if used[owner] and used[owner] + size > room:
                numbers[owner], used[owner] = numbers[owner] + 1, 0
                if numbers[owner] == len(rounds):
                    rounds.append([])
            rounds[numbers[owner]].append(tile)
            used[owner] += size
    return rounds


def plan_rounds(manifest: Manifest, tiles: Mapping[int, Sequence[Tile]], bucket_bytes: int) -> list[list[Tile]]:
    """Layers share a round while all ranks' tiles together fit one bucket.

    So what an engine's rank gets in a round is at most a bucket, or its share of one layer. A draft has rounds of its
    own, which are empty in a sync that does not bring it.
    """
    entries = manifest.entries
    rounds: list[list[Tile]] = []
    used = bucket_bytes
    for name, indices in manifest.layers.items():
        layer = [tile for index in indices for tile in tiles.get(index, ())]
        size = sum(_room(entries[tile.entry], tile) for tile in layer)
        if used + size <= bucket_bytes and rounds and name != DRAFT:
            rounds[-1] += layer
            used += size
        elif layer:
            rounds += _rounds_of_layer(entries, layer, bucket_bytes)
            used = size
    return rounds


def runs_of(entries: Sequence[Entry], tiles: Sequence[Tile], owner: int) -> tuple[list[Run], int]:
    """The bucket of one rank in a round, and its size."""
    return lay_out(entries, ((tile.entry, tile.box) for tile in tiles if tile.owner == owner))


def whole_layout(entries: Sequence[Entry]) -> list[tuple[int, Box]]:
    """What a trainer of one rank holds: all that a sync sends."""
    return [(index, members_box(e, 0, e.count)) for index, e in enumerate(entries) if not e.frozen]


def whole_rounds(manifest: Manifest, bucket_bytes: int) -> list[list[Tile]]:
    return plan_rounds(manifest, plan_tiles(manifest.entries, [whole_layout(manifest.entries)]), bucket_bytes)
