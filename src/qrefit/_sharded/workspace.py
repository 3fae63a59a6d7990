"""A rank's own work in a round: one launch for each format, whatever the number of tiles."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence

import torch

from qrefit import _kernels
from qrefit._errors import QrefitError
from qrefit._formats import FORMATS
from qrefit._kernels.jobs import NO_FAULT, Job, new_fault_flag
from qrefit._sender.collector import Index
from qrefit._sharded.plan import Round, quantized_bytes, stored_as
from qrefit._sharded.shards import Box, Shard, Sources, extent, within


class Workspace:
    """The memory in which a rank packs and quantizes its tiles.

    `memory` and `amax` are on the group's device. Shards that are elsewhere are quantized where they are.
    """

    def __init__(self, index: Index, shards: Sequence[Shard], size: int, device: torch.device) -> None:
        self._entries = entries = index.manifest.entries
        self._shards = shards
        self._tags = [0, *itertools.accumulate(entry.count for entry in entries)]
        self._slots: dict[int, int] = {}
        slots = 0
        for group in itertools.chain(*index.groups.values()):
            if entries[group[0]].has_global:
                self._slots |= dict.fromkeys(group, slots)
                slots += entries[group[0]].count
        self.amax = torch.zeros(slots, dtype=torch.float32, device=device)
        self.memory = torch.empty(size, dtype=torch.uint8, device=device)
        self._faults: dict[torch.device, torch.Tensor] = {}

    def measure(self, rounds: Iterable[Round]) -> None:
        """Raises `amax` to that of the values which this rank contributes."""
        for round in rounds:
            own = [(tile.entry, tile.fragments[0]) for tile, _, seam in round.tiles if seam is None]
            jobs: dict[tuple[torch.device, torch.dtype], list[Job]] = {}
            for place, fragment in own + [pack[:2] for pack in round.packs]:
                if place in self._slots:
                    job = self._job(place, fragment.box, self._shards[fragment.shard].cut(fragment.box), 0)
                    jobs.setdefault((job.sources[0].device, self._entries[place].dtype), []).append(job)
            for (device, dtype), alike in jobs.items():
                amax = self.amax.to(device)
                _kernels.measure(alike, dtype, amax)
                self.amax.copy_(amax)

    def _job(self, place: int, box: Box, sources: Sources, start: int) -> Job:
        offsets = list(stored_as(self._entries[place], box).offsets(start, len(sources)).values())[:3]
        first = box[0][0]
        return Job(sources, *offsets)._replace(slot=self._slots.get(place, 0) + first, tag=self._tags[place] + first)

    def _values(self, place: int, box: Box, start: int) -> torch.Tensor:
        dtype, shape = self._entries[place].dtype, extent(box)
        return self.memory[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)

    def pack(self, round: Round) -> None:
        """This rank's fragments of seams, rounded to the model's dtype so that no float32 master travels."""
        work = []
        for place, (_, shard, box), start in round.packs:
            stop = start + self._values(place, box, start).nbytes
            work.append((place, self._job(place, box, self._shards[shard].cut(box), start), stop))
        self._launch(work, quantize=False, blame=True)

    def quantize(self, round: Round) -> None:
        """Fills the outbox. Raises if a value of this rank is not finite."""
        own: list[tuple[int, Job, int]] = []
        joined: list[tuple[int, Job, int]] = []
        for (place, box, _, fragments), start, seam in round.tiles:
            if seam is None:
                sources = self._shards[fragments[0].shard].cut(box)
            else:
                sources = values = self._values(place, box, seam.start)
                for part, at in seam.fragments:
                    values[within(part, box)] = self._values(place, part, at)
            if self._entries[place].dtype.is_floating_point:
                stop = start + quantized_bytes(self._entries[place], box)
                (own if seam is None else joined).append((place, self._job(place, box, sources, start), stop))
            else:
                for target, source in zip(self._values(place, box, start), sources, strict=True):
                    target.copy_(source)
        self._launch(own, quantize=True, blame=True)
        # A seam's NaN was found when it was packed, by the rank that holds it.
        self._launch(joined, quantize=True, blame=False)
        tag = min(map(int, self._faults.values()), default=NO_FAULT)
        if tag != NO_FAULT:
            place = bisect_right(self._tags, tag) - 1
            name = self._entries[place].member_name(tag - self._tags[place])
            raise QrefitError(f"{name} holds NaN or infinity. Check the last optimizer step.")

    def _launch(self, work: list[tuple[int, Job, int]], *, quantize: bool, blame: bool) -> None:
        """Each item is an entry, a job, and the end of the job's output."""
        kinds: dict[tuple[torch.device, str | None, str | None, torch.dtype], list[tuple[Job, int]]] = {}
        for place, job, stop in work:
            entry = self._entries[place]
            kind = job.sources[0].device, entry.format if quantize else None, entry.rule, entry.dtype
            kinds.setdefault(kind, []).append((job, stop))
        for (device, format, rule, dtype), alike in kinds.items():
            out, jobs = self.memory, [job for job, _ in alike]
            if device != out.device:
                out = torch.empty(max(stop for _, stop in alike), dtype=torch.uint8, device=device)
            if blame and device not in self._faults:
                self._faults[device] = new_fault_flag(device)
            fault = self._faults[device] if blame else new_fault_flag(device)
            if format is None or rule is None:
                _kernels.copy_into(out, jobs, dtype, fault)
            else:
                _kernels.quantize_into(out, jobs, FORMATS[format], rule, dtype, fault, self.amax.to(device))
            for job, stop in alike if out is not self.memory else ():
                self.memory[job.data : stop].copy_(out[job.data : stop])
