"""The source of a trainer whose weights are spread over ranks. Each rank quantizes its own tiles."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from qrefit._errors import QrefitError
from qrefit._manifest import Manifest
from qrefit._manifest.entry import Entry
from qrefit._plan.boxes import Box, Parcel, Run, Share, lay_out, overlaps, run_parts, within
from qrefit._plan.rounds import plan_rounds, runs_of
from qrefit._plan.tiles import Tile, Uncovered, plan_tiles
from qrefit._sender.collector import Index
from qrefit._sender.encoder import Encoder, Sources, Work
from qrefit._sharded.ranks import Halted, Ranks
from qrefit._sharded.reading import Reading
from qrefit._sharded.scales import settle_scales
from qrefit._sharded.shards import Shard, shards_of
from qrefit._weights.scales import Handover

# A copy of a one-pass stream that is larger than this is worth a warning.
_STREAM_BYTES = 256 << 20


class _Round:
    """One rank's part in a round: its bucket, and the fragments of seams that it sends and gets.

    Fragments lie in one workspace, in a stretch for each pair of holder and owner.
    """

    def __init__(self, entries: Sequence[Entry], wide: Sequence[Entry], tiles: Sequence[Tile], rank: int) -> None:
        self.runs, self.nbytes = runs_of(entries, tiles, rank)
        self.tiles = [tile for tile in tiles if tile.owner == rank]
        self.has_seams = any(tile.fragments for tile in tiles)
        routes: dict[tuple[int, int], list[tuple[int, Box]]] = {}
        for tile in tiles:
            for holder, box in tile.fragments:
                if rank in (holder, tile.owner):
                    routes.setdefault((holder, tile.owner), []).append((tile.entry, box))
        self.packed: list[Run] = []
        self.fragments: dict[tuple[int, Box], Run] = {}
        self.sends: dict[int, slice] = {}
        self.receives: dict[int, slice] = {}
        self.workspace = 0
        for (holder, owner), boxes in routes.items():
            runs, size = lay_out(wide, boxes)
            runs = [run._replace(offset=run.offset + self.workspace) for run in runs]
            self.fragments |= {(run.entry, run.box): run for run in runs}
            if holder == rank:
                self.packed += runs
            if owner != rank:
                self.sends[owner] = slice(self.workspace, self.workspace + size)
            elif holder != rank:
                self.receives[holder] = slice(self.workspace, self.workspace + size)
            self.workspace += size


class ShardedSource:
    """A `Source` on each rank of a group. A failure on one rank is kept for the link's next vote."""

    def __init__(self, manifest: Manifest, ranks: Ranks) -> None:
        self._manifest, self._ranks, self._index = manifest, ranks, Index(manifest, with_frozen=False)
        # Fragments travel rounded to the model's dtype, so that no float32 master does.
        self._wide = [replace(entry, format=None, rule=None) for entry in manifest.entries]
        self.epoch = self.nbytes = 0
        self._layout: list[tuple[int, Box]] | None = None
        self._tiles: dict[int, list[Tile]] = {}
        self._measured: list[tuple[int, Box]] = []
        self._rounds: dict[int, list[_Round]] = {}
        self._shards: dict[int, list[Shard]] = {}
        self._encoder = Encoder(0, {})

    def open(self, handover: Handover) -> None:
        ranks, entries = self._ranks, self._manifest.entries
        shards = self._read(handover)
        self._plan([(shard.entry, shard.box) for shard in shards])
        self._shards = {}
        for shard in shards:
            self._shards.setdefault(shard.entry, []).append(shard)
        encoder = self._encoder = Encoder(self._index.slot_count, {})
        with ranks.guard():
            encoder.measure(self._work(index, box, self._values(index, box)) for index, box in self._measured)
            encoder.amax(ranks.device)
        scales = settle_scales(ranks, entries, handover)
        encoder.input_scales = {entries[i].name: torch.tensor(scale, device="cpu") for i, scale in scales.items()}
        if self._index.slot_count:
            ranks.keep_largest(encoder.amax(ranks.device))

    def close(self) -> None:
        self._shards, self._encoder = {}, Encoder(0, {})

    def _read(self, handover: Handover) -> list[Shard]:
        ranks, renew = self._ranks, handover.renew
        handover.renew = False  # It would call collectives of its own, which a rank that has failed does not reach.
        with ranks.guard():
            reading = Reading(handover, self._manifest)
            if reading.copied_bytes > _STREAM_BYTES:
                warnings.warn(
                    "With a process group, a one-pass stream is copied and held until the sync ends, which takes "
                    f"{reading.copied_bytes / 1e9:.1f} GB here. Give a module, a mapping or a list.",
                    stacklevel=2,
                )
        handover.renew = renew
        ranks.vote()
        for prefix, make in reading.derived:
            with ranks.guard():
                reading.derive(prefix, make)
        with ranks.guard():
            reading.check(self._manifest.ties)
            return shards_of(self._manifest, reading.found)
        return []

    def _plan(self, layout: list[tuple[int, Box]]) -> None:
        """The plan holds for as long as no rank's shards change shape."""
        ranks = self._ranks
        if not ranks.vote(layout != self._layout)[0]:
            return
        self._layout, self._rounds, self.epoch = None, {}, self.epoch + 1
        layouts, problem = ranks.gather(layout), None
        with ranks.guard():
            try:
                self._tiles = plan_tiles(self._manifest.entries, layouts)
            except Uncovered as error:
                problem = str(error) if error.rank is None else ranks.summary({error.rank: str(error)})
        ranks.vote()
        if problem is not None:
            raise Halted(problem, QrefitError)
        self.nbytes = sum(tile.nbytes for each in self._tiles.values() for tile in each if tile.owner == ranks.rank)
        tiles = (tile for index in self._index.slots for tile in self._tiles[index])
        pieces = ((tile.entry, *piece) for tile in tiles for piece in tile.fragments or [(tile.owner, tile.box)])
        self._layout, self._measured = layout, [(index, box) for index, rank, box in pieces if rank == ranks.rank]

    def _rounds_of(self, bucket_bytes: int) -> list[_Round]:
        if bucket_bytes not in self._rounds:
            entries, rounds = self._manifest.entries, plan_rounds(self._manifest, self._tiles, bucket_bytes)
            self._rounds[bucket_bytes] = [_Round(entries, self._wide, each, self._ranks.rank) for each in rounds]
        return self._rounds[bucket_bytes]

    def has_part_of(self, share: Share) -> bool:
        return any(any(overlaps(box, share[index])) for index, box in self._layout or () if index in share)

    def buffer_size(self, bucket_bytes: int) -> int:
        return max((each.nbytes for each in self._rounds_of(bucket_bytes)), default=0)

    def image_runs(self, bucket_bytes: int) -> list[tuple[list[Run], int]]:
        return [(each.runs, each.nbytes) for each in self._rounds_of(bucket_bytes)]

    def _values(self, index: int, box: Box) -> Sources:
        return next(shard for shard in self._shards[index] if shard.holds(box)).cut(box)

    def _work(self, index: int, box: Box, sources: Sources, offset: int = 0) -> Work:
        return Work(self._manifest.entries[index], box, sources, offset, self._index.slots.get(index, 0))

    def buckets(self, weights: Any, buffers: Iterator[torch.Tensor], bucket_bytes: int) -> Iterator[Parcel]:
        """The weights are those given to `open`. The ranks vote before each bucket is yielded."""
        ranks, rounds = self._ranks, self._rounds_of(bucket_bytes)
        with ranks.guard():
            size = max((each.workspace for each in rounds), default=0)
            workspace = torch.empty(size, dtype=torch.uint8, device=ranks.device)
        ranks.vote()
        for each in rounds:
            buffer = next(buffers)
            if each.has_seams:
                with ranks.guard():
                    packed = (Work(self._wide[i], box, self._values(i, box), at) for i, box, at in each.packed)
                    self._encoder.write(workspace, packed)
                ranks.exchange(workspace, each.sends, each.receives)
            with ranks.guard():
                self._quantize(each, workspace, buffer)
            ranks.vote()
            yield Parcel(each.runs, buffer[: each.nbytes])

    def _quantize(self, round: _Round, workspace: torch.Tensor, buffer: torch.Tensor) -> None:
        own, seams = [], []
        for tile, (index, box, offset) in zip(round.tiles, round.runs, strict=True):
            if not tile.fragments:
                own.append(self._work(index, box, self._values(index, box), offset))
                continue
            wide = self._wide[index]
            values = workspace.new_empty([stop - start for start, stop in box], dtype=wide.dtype)
            for _, part in tile.fragments:
                values[within(part, box)] = run_parts(wide, round.fragments[index, part], workspace)["data"]
            seams.append(self._work(index, box, values, offset))
        self._encoder.write(buffer, own)
        # A seam's NaN was found when it was packed, by the rank that holds it.
        self._encoder.write(buffer, seams, blame=False)
        self._encoder.check()
