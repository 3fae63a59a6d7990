"""What ranks would hold and need, for a plan that is made with no trainer and no engine at hand."""

import functools
from collections.abc import Callable, Sequence

from qrefit._manifest.entry import Entry
from qrefit._plan.boxes import Box, Share, block_of
from qrefit._plan.tiles import Layout

# A dimension of a box, the number of chunks that it is cut into, and how many neighbouring ranks have the same chunk.
Split = tuple[int, int, int]


@functools.lru_cache(maxsize=256)
def _chunks(sizes: tuple[int, ...], steps: tuple[int, ...], splits: tuple[Split, ...], ranks: int) -> dict[int, Box]:
    """Each rank's box, if it has one. As in `torch.chunk`, the last chunks may be short or empty."""
    boxes = {}
    for rank in range(ranks):
        box = [(0, size) for size in sizes]
        for dim, chunks, neighbours in splits:
            length = -(-sizes[dim] // (chunks * steps[dim])) * steps[dim]
            start = rank // neighbours % chunks * length
            box[dim] = start, min(start + length, sizes[dim])
        if all(start < stop for start, stop in box):
            boxes[rank] = tuple(box)
    return boxes


def fsdp2_splits(entry: Entry, ranks: int) -> tuple[Split, ...]:
    """Along a tensor's first dimension, which for stacked experts counts the experts."""
    return ((int(entry.count == 1 and bool(entry.shape)), ranks, 1),)


def even_layouts(entries: Sequence[Entry], ranks: int, splits: Callable[[Entry], tuple[Split, ...]]) -> list[Layout]:
    """What each trainer rank holds. Its edges may cut blocks."""
    layouts: list[list[tuple[int, Box]]] = [[] for _ in range(ranks)]
    for index, entry in enumerate(entries):
        if not entry.frozen:
            sizes = (entry.count, *entry.shape)
            for rank, box in _chunks(sizes, (1,) * len(sizes), splits(entry), ranks).items():
                layouts[rank].append((index, box))
    return list(layouts)


def even_shares(entries: Sequence[Entry], ranks: int, splits: Callable[[Entry], tuple[Split, ...]]) -> list[Share]:
    """What each rank of an engine needs, in whole blocks."""
    shares: list[dict] = [{} for _ in range(ranks)]
    for index, entry in enumerate(entries):
        if not entry.frozen:
            for rank, box in _chunks((entry.count, *entry.shape), block_of(entry), splits(entry), ranks).items():
                shares[rank][index] = tuple(zip(box))
    return list(shares)
