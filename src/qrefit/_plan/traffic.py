"""Counts the bytes that a plan moves, and the time that they take on links of one speed."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qrefit._manifest.entry import Entry
from qrefit._plan.boxes import Box, Need, Share, extent
from qrefit._plan.tiles import Tile


@dataclass(frozen=True)
class Traffic:
    """The bytes of one plain sync for each rank, without padding."""

    sent: list[int]  # By trainer ranks to engines. Equal shares count once, since their ranks relay them.
    seams: list[int]  # By trainer ranks to each other.
    received: list[int]  # By engine ranks.

    def seconds(self, gbps: float) -> float:
        """The least that a sync takes if each rank has a link of this many Gbit/s, in each direction."""
        outgoing = (sent + seams for sent, seams in zip(self.sent, self.seams, strict=True))
        return max(*outgoing, *self.received, 0) * 8 / (gbps * 1e9)


def _overlap_bytes(entry: Entry, boxes: Sequence[Box], needs: Sequence[Need | None]) -> tuple[np.ndarray, np.ndarray]:
    """What all needs together have of each box, and what each need has of all boxes."""
    starts, stops = np.array(boxes).T
    of_boxes, of_needs = np.zeros(len(boxes), dtype=np.int64), Counter[Need | None]()
    for need, count in Counter(filter(None, needs)).items():
        for wanted in itertools.product(*need):
            low, high = np.array(wanted).T[..., None]
            sizes = np.minimum(stops, high) - np.maximum(starts, low)
            # Shapes are plain arithmetic, so one entry can have those of all the overlaps.
            member = sum(part.nbytes for part in replace(entry, shape=tuple(sizes[1:])).parts)
            nbytes = sizes[0] * member * (sizes > 0).all(axis=0)
            of_boxes += count * nbytes
            of_needs[need] += int(nbytes.sum())
    return of_boxes, np.array([of_needs[need] for need in needs], dtype=np.int64)


def count_traffic(
    entries: Sequence[Entry], tiles: Mapping[int, Sequence[Tile]], trainer_ranks: int, shares: Sequence[Share]
) -> Traffic:
    """`shares` has one for each rank of each engine."""
    numbers: dict[object, int] = {}
    places = [numbers.setdefault(frozenset(share.items()), len(numbers)) for share in shares]
    distinct = list(dict(zip(places, shares, strict=True)).values())
    sent, received = np.zeros(trainer_ranks, dtype=np.int64), np.zeros(len(distinct), dtype=np.int64)
    seams = [0] * trainer_ranks
    known: dict[object, tuple[np.ndarray, np.ndarray]] = {}  # Layers are alike, so each kind of entry is counted once.
    for index, own in tiles.items():
        if not own:
            continue
        entry, boxes, needs = entries[index], [tile.box for tile in own], [share.get(index) for share in distinct]
        kind = entry.dtype, entry.format, *boxes, *needs
        if (counted := known.get(kind)) is None:
            counted = known[kind] = _overlap_bytes(entry, boxes, needs)
        np.add.at(sent, [tile.owner for tile in own], counted[0])
        received += counted[1]
        for tile in own:
            for holder, box in tile.fragments:
                if holder != tile.owner:
                    seams[holder] += math.prod(extent(box)) * entry.dtype.itemsize
    return Traffic(sent.tolist(), seams, received[places].tolist())
