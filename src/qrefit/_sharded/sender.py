"""`Sender` for weights that are spread over ranks. Every rank that has engines gets the same buckets."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from qrefit._errors import QrefitError
from qrefit._manifest import Manifest
from qrefit._sender import Bucket, Sender
from qrefit._sharded.flow import Flow
from qrefit._sharded.plan import Layout, Plan
from qrefit._sharded.ranks import Halted, Ranks
from qrefit._sharded.reading import Reading
from qrefit._sharded.scales import settle_scales
from qrefit._sharded.shards import Shard, shards_of
from qrefit._sharded.tiles import Uncovered
from qrefit._sharded.workspace import Workspace
from qrefit._weights.handover import Handover


class ShardedSender(Sender):
    """A sender for weights that are spread over ranks.

    `receivers` are the ranks that get buckets. All ranks must give the same arguments.

    Twice `bucket_bytes` is shared out: 3/4 of it to each of the transport's two buffers, 3/8 to the workspace, and the
    last 1/8 to the kernels' copies of strided tiles.
    """

    def __init__(self, manifest: Manifest, ranks: Ranks, receivers: Sequence[int], bucket_bytes: int) -> None:
        super().__init__(manifest)
        self._ranks, self.receivers = ranks, receivers
        self._size = super().buffer_size(bucket_bytes * 3 // 4)
        self._room = max(bucket_bytes * 3 // 8, self._size // 2)
        self._planned: tuple[Layout, Plan] | None = None

    def buffer_size(self, bucket_bytes: int) -> int:
        """The same on every rank, whatever its transport would choose."""
        return self._size

    def buckets(self, weights: Any, buffers: Iterator[torch.Tensor], budget: int) -> Iterator[Bucket]:
        """A collective call, which yields nothing on a rank that is no receiver. `weights` may be what `open` gave."""
        handover = weights if isinstance(weights, Handover) else Handover(weights)
        flow = handover.weights if isinstance(handover.weights, Flow) else self.open(handover)
        if self._ranks.rank in self.receivers:
            yield from flow.buckets(buffers)
        flow.finish()
        if flow.halted is not None:
            raise flow.halted

    def open(self, handover: Handover) -> Flow:
        """A collective call: all that comes before the first bucket, and needs no engine to pause."""
        ranks, entries = self._ranks, self._index.manifest.entries
        shards = self._read(handover)
        plan = self._plan([(shard.entry, shard.box) for shard in shards])
        with ranks.guard():
            workspace = Workspace(self._index, shards, plan.workspace, ranks.device)
            workspace.measure(round for _, rounds in plan.buckets for round in rounds)
        scales = settle_scales(ranks, entries, handover)
        if len(workspace.amax):
            ranks.keep_largest(workspace.amax)
        return Flow(ranks, entries, plan, workspace, scales)

    def _read(self, handover: Handover) -> list[Shard]:
        ranks, renew = self._ranks, handover.renew
        handover.renew = False  # It would call collectives of its own, which a rank that has failed does not reach.
        with ranks.guard():
            reading = Reading(handover, self._index.manifest)
            if reading.copied_bytes > self._size:
                warnings.warn(
                    "With a process group, a one-pass stream is copied and held until the sync ends, which takes more "
                    "than a bucket here. Give a module, a mapping or a list.",
                    stacklevel=2,
                )
        handover.renew = renew
        ranks.vote()
        for prefix, make in reading.derived:
            with ranks.guard():
                reading.derive(prefix, make)
        with ranks.guard():
            reading.check(self._index.manifest.ties)
            return shards_of(self._index.manifest, reading.found)
        return []

    def _plan(self, layout: Layout) -> Plan:
        ranks = self._ranks
        if ranks.vote(self._planned is None or self._planned[0] != layout)[0]:
            self._planned, layouts, problem = None, ranks.gather(layout), None
            with ranks.guard():
                try:
                    plan = Plan(self._index, layouts, ranks.rank, self.receivers, self._size, self._room)
                    self._planned = layout, plan
                except Uncovered as error:
                    problem = str(error) if error.rank is None else ranks.summary({error.rank: str(error)})
            ranks.vote()
            if problem is not None:
                raise Halted(problem, QrefitError)
        assert self._planned is not None
        return self._planned[1]
