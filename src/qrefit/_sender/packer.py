"""Lays runs out in buckets, and quantizes each bucket straight into the transport's buffer."""

import itertools
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch

from qrefit import _kernels
from qrefit._errors import QrefitError
from qrefit._formats import FORMATS
from qrefit._kernels.jobs import NO_FAULT, Job, new_fault_flag
from qrefit._manifest.entry import ALIGNMENT, Entry
from qrefit._sender.collector import Index, Run
from qrefit._storage import all_ordinary, check_memory
from qrefit._weights.scales import scale_for


@dataclass(slots=True)
class Bucket:
    """The runs that one message announces, and the buffer that holds them.

    Each run is an entry, its first member, their count, and the offset of their bytes in the buffer.
    """

    buffer: torch.Tensor
    runs: list[tuple[int, int, int, int]] = field(default_factory=list)
    nbytes: int = 0


def _device(run: Run) -> torch.device:
    return run.sources.device if isinstance(run.sources, torch.Tensor) else run.sources[0].device


class Packer:
    """Fills one buffer after another. A bucket is complete, and free of NaN, when it is yielded.

    With `recheck`, the owner of the weights runs between two buckets, and may have freed them.
    """

    def __init__(
        self,
        index: Index,
        buffers: Iterator[torch.Tensor],
        input_scales: Mapping[str, torch.Tensor],
        unmeasured: float,
        recheck: bool,
    ) -> None:
        self._entries = entries = index.manifest.entries
        self._index, self._buffers, self._input_scales = index, buffers, input_scales
        self._unmeasured_scale, self._rechecks = unmeasured, recheck
        self._tags = [0, *itertools.accumulate(entry.count for entry in entries)]
        self._slots = {i: self._tags[group[0]] for groups in index.groups.values() for group in groups for i in group}
        self._bucket: Bucket | None = None
        self._started: set[str] = set()
        self._unmeasured: list[Run] = []
        self._placed: list[tuple[Run, int]] = []
        self._amax: torch.Tensor | None = None
        self._faults: dict[torch.device, torch.Tensor] = {}
        self._scratch: dict[torch.device, torch.Tensor] = {}

    def add(self, runs: list[Run]) -> Iterator[Bucket]:
        """Places one layer's runs. Their tensors are read at the next `launch`."""
        if not runs:
            return
        layer = self._entries[runs[0].entry].layer
        if self._bucket and layer not in self._started:
            # The receiver copies a layer that straddles buckets, so start a new one if that avoids it.
            size = sum(self._entries[i].nbytes() for group in self._index.groups[layer] for i in group)
            if len(self._bucket.buffer) - self._bucket.nbytes < size <= len(self._bucket.buffer):
                yield from self.finish()
        self._started.add(layer)
        self._unmeasured += [run for run in runs if self._entries[run.entry].has_global]
        for index, first, sources in runs:
            entry = self._entries[index]
            while len(sources):
                bucket = self._bucket = self._bucket or Bucket(next(self._buffers))
                count = _fitting(entry, len(sources), len(bucket.buffer) - bucket.nbytes)
                self._recheck(Run(index, first, sources))
                if count:
                    self._placed.append((Run(index, first, sources[:count]), bucket.nbytes))
                    bucket.runs.append((index, first, count, bucket.nbytes))
                    bucket.nbytes += entry.nbytes(count)
                    first, sources = first + count, sources[count:]
                if len(sources):
                    yield from self.finish()

    def _recheck(self, run: Run) -> None:
        index, first, sources = run
        if not self._rechecks or (isinstance(sources, list) and all_ordinary(sources)):
            return
        for member, tensor in enumerate(sources if isinstance(sources, list) else [sources], first):
            check_memory(tensor, self._entries[index].member_name(member))

    def _job(self, run: Run, start: int = 0) -> Job:
        offsets = list(self._entries[run.entry].offsets(start, len(run.sources)).values())[:3]
        slot, tag = self._slots[run.entry] + run.first, self._tags[run.entry] + run.first
        return Job(run.sources, *offsets)._replace(slot=slot, tag=tag)

    def _measure(self) -> None:
        """Before any matrix of a group is quantized, since the others may go into the next bucket."""
        jobs: dict[tuple[torch.device, torch.dtype], list[Job]] = {}
        for run in self._unmeasured:
            self._recheck(run)
            jobs.setdefault((_device(run), self._entries[run.entry].dtype), []).append(self._job(run))
        self._unmeasured = []
        for (device, dtype), alike in jobs.items():
            if self._amax is None:
                self._amax = torch.zeros(self._tags[-1], dtype=torch.float32, device=device)
            self._amax = self._amax.to(device)
            _kernels.measure(alike, dtype, self._amax)

    def launch(self) -> None:
        """Reads every tensor that has been placed: one launch for each format."""
        self._measure()
        by_device: dict[torch.device, list[tuple[Run, int]]] = {}
        for placed in self._placed:
            by_device.setdefault(_device(placed[0]), []).append(placed)
        self._placed = []
        for device, here in by_device.items():
            assert self._bucket is not None
            buffer = out = self._bucket.buffer
            if device != buffer.device:
                if device not in self._scratch:
                    self._scratch[device] = torch.empty(len(buffer), dtype=torch.uint8, device=device)
                out = self._scratch[device]
            self._write(out, here)
            for run, start in here if out is not buffer else ():
                stop = start + self._entries[run.entry].nbytes(len(run.sources))
                buffer[start:stop].copy_(out[start:stop])

    def _write(self, out: torch.Tensor, placed: list[tuple[Run, int]]) -> None:
        jobs: dict[tuple[str | None, str | None, torch.dtype], list[Job]] = {}
        for run, start in placed:
            entry, count = self._entries[run.entry], len(run.sources)
            if not entry.dtype.is_floating_point:
                for target, source in zip(entry.views(out, start, count)["data"], run.sources, strict=True):
                    target.copy_(source)
                continue
            jobs.setdefault((entry.format, entry.rule, entry.dtype), []).append(self._job(run, start))
            if entry.has_global:
                self._write_input_scale(entry, run.first, entry.views(out, start, count)["input_scale"])
        if out.device not in self._faults:
            self._faults[out.device] = new_fault_flag(out.device)
        fault = self._faults[out.device]
        for (format, rule, dtype), alike in jobs.items():
            if format is None or rule is None:
                _kernels.copy_into(out, alike, dtype, fault)
            else:
                amax = None if self._amax is None else self._amax.to(out.device)
                _kernels.quantize_into(out, alike, FORMATS[format], rule, dtype, fault, amax)

    def _write_input_scale(self, entry: Entry, first: int, target: torch.Tensor) -> None:
        scale = scale_for(self._input_scales, entry.name)
        if scale is None:
            target.fill_(self._unmeasured_scale)
        else:
            target.copy_(scale.reshape(-1).expand(entry.count)[first : first + len(target)])

    def finish(self) -> Iterator[Bucket]:
        """Yields the bucket that is being filled. Reading the fault flag also waits for its bytes."""
        self.launch()
        tag = min(map(int, self._faults.values()), default=NO_FAULT)
        if tag != NO_FAULT:
            index = bisect_right(self._tags, tag) - 1
            name = self._entries[index].member_name(tag - self._tags[index])
            raise QrefitError(f"{name} holds NaN or infinity. Check the last optimizer step.")
        bucket, self._bucket = self._bucket, None
        if bucket:
            yield bucket


def _fitting(entry: Entry, available: int, room: int) -> int:
    if entry.nbytes(available) <= room:
        return available
    count = max(room - ALIGNMENT * len(entry.parts), 0) // sum(part.nbytes for part in entry.parts)
    return count or int(entry.nbytes(1) <= room)
