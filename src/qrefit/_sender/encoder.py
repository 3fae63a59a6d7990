"""The one quantizing loop: boxes of weights to their bytes, with one launch for each format."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from qrefit import _kernels
from qrefit._errors import QrefitError
from qrefit._formats import FORMATS
from qrefit._kernels.jobs import NO_FAULT, Job, Recording, new_fault_flag
from qrefit._manifest.entry import DEFAULT_INPUT_SCALE, Entry
from qrefit._plan.boxes import Box, box_bytes, stored_as
from qrefit._weights.scales import scale_for

# Members of one shape: a stack with any strides, or a list of contiguous tensors.
Sources = torch.Tensor | list[torch.Tensor]
_CHECKED = (torch.bfloat16, torch.float16, torch.float32, torch.float64)  # Others are copied as they are.


class Work(NamedTuple):
    """The values of a box, and the offset at which its bytes go.

    Entries that share their global scales name the same `slot`. Member `i` has the magnitude `amax[slot + i]`.
    """

    entry: Entry
    box: Box
    sources: Sources
    offset: int = 0
    slot: int = 0

    @property
    def device(self) -> torch.device:
        return self.sources.device if isinstance(self.sources, torch.Tensor) else self.sources[0].device

    def job(self, tag: int = 0) -> Job:
        (first, stop), start = self.box[0], self.offset
        edges = stored_as(self.entry, self.box).edges(stop - first)
        scale, global_scale = edges[1], edges[2] if self.entry.has_global else 0
        return Job(self.sources, start, start + scale, start + global_scale, self.slot + first, tag)


class Encoder:
    """One pass over one set of weights: `measure` all that share a global scale, `write` them, and `check`.

    An entry that `input_scales` lacks gets the activation scale `unmeasured`.
    """

    def __init__(
        self, slots: int, input_scales: Mapping[str, torch.Tensor], unmeasured: float = DEFAULT_INPUT_SCALE
    ) -> None:
        self._slots, self.input_scales, self._unmeasured = slots, input_scales, unmeasured
        self._amax: torch.Tensor | None = None
        self._faults: dict[torch.device, torch.Tensor] = {}
        self._scratch: dict[torch.device, torch.Tensor] = {}
        self._tags = [0]  # Where each piece of work begins, counted in members.
        self._written: list[tuple[Entry, int]] = []
        self.recording: Recording | None = None
        self.scaled: list[Work] = []  # While it records: the work with activation scales, which no launch writes.

    def start_as(self, other: "Encoder") -> None:
        """Readies it for its recorded launches to be repeated, in the pass for which `other` was made."""
        self.input_scales, self._unmeasured = other.input_scales, other._unmeasured
        for fault in self._faults.values():
            fault.fill_(NO_FAULT)
        if self._amax is not None:
            self._amax.zero_()

    def _leave_unrecorded(self) -> None:
        if self.recording is not None:
            self.recording.add(None)

    def amax(self, device: torch.device) -> torch.Tensor:
        """The largest magnitudes so far. The encoder goes on with this very tensor."""
        if self._amax is None:
            with torch.inference_mode(False):  # A later pass may write it in any mode.
                self._amax = torch.zeros(self._slots, dtype=torch.float32, device=device)
        self._amax = self._amax.to(device)
        return self._amax

    def measure(self, work: Iterable[Work]) -> None:
        jobs: dict[tuple[torch.device, torch.dtype], list[Job]] = {}
        for each in work:
            jobs.setdefault((each.device, each.entry.dtype), []).append(each.job())
        for (device, dtype), alike in jobs.items():
            _kernels.measure(alike, dtype, self.amax(device), self.recording)

    def write(self, buffer: torch.Tensor, work: Iterable[Work], *, blame: bool = True) -> None:
        """Values are quantized on the device where they lie. Without `blame`, `check` overlooks them."""
        by_device: dict[torch.device, list[Work]] = {}
        for each in work:
            by_device.setdefault(each.device, []).append(each)
        for device, here in by_device.items():
            if device not in self._faults:
                with torch.inference_mode(False):
                    self._faults[device] = new_fault_flag(device)
            fault = self._faults[device] if blame else new_fault_flag(device)
            if device == buffer.device:
                self._launch(buffer, here, fault)
                continue
            self._leave_unrecorded()
            if len(self._scratch.get(device, ())) < len(buffer):
                self._scratch[device] = torch.empty(len(buffer), dtype=torch.uint8, device=device)
            self._launch(self._scratch[device], here, fault)
            for each in here:
                stretch = slice(each.offset, each.offset + box_bytes(each.entry, each.box))
                buffer[stretch].copy_(self._scratch[device][stretch])

    def _launch(self, out: torch.Tensor, work: list[Work], fault: torch.Tensor) -> None:
        jobs: dict[tuple[str | None, str | None, torch.dtype], list[Job]] = {}
        for each in work:
            entry, count = each.entry, each.box[0][1] - each.box[0][0]
            if entry.format is None and entry.dtype not in _CHECKED:
                targets = stored_as(entry, each.box).views(out, each.offset, count)["data"]
                for target, source in zip(targets, each.sources, strict=True):
                    target.copy_(source)
                self._leave_unrecorded()
                continue
            jobs.setdefault((entry.format, entry.rule, entry.dtype), []).append(each.job(self._tags[-1]))
            self._tags.append(self._tags[-1] + count)
            self._written.append((entry, each.box[0][0]))
            if entry.has_global:
                self.write_input_scale(out, each)
                if self.recording is not None:
                    self.scaled.append(each._replace(sources=[]))
        for (format, rule, dtype), alike in jobs.items():
            if format is None or rule is None:
                _kernels.copy_into(out, alike, dtype, fault, self.recording)
            else:
                amax = None if self._amax is None else self.amax(out.device)
                _kernels.quantize_into(out, alike, FORMATS[format], rule, dtype, fault, amax, self.recording)

    def write_input_scale(self, out: torch.Tensor, work: Work) -> None:
        entry, count = work.entry, work.box[0][1] - work.box[0][0]
        start = stored_as(entry, work.box).offsets(work.offset, count)["input_scale"]
        target = out[start : start + 4 * count].view(torch.float32)
        scale = scale_for(self.input_scales, entry.name)
        if scale is None:
            target.fill_(self._unmeasured)
        elif scale.numel() == 1:
            target.fill_(float(scale))
        else:
            target.copy_(scale.reshape(-1)[slice(*work.box[0])])

    def check(self) -> None:
        """Raises if a value was not finite. Reading the flags also waits for the bytes."""
        tag = min(map(int, self._faults.values()), default=NO_FAULT)
        if tag != NO_FAULT:
            place = bisect_right(self._tags, tag) - 1
            entry, first = self._written[place]
            name = entry.member_name(first + tag - self._tags[place])
            raise QrefitError(f"{name} holds NaN or infinity. Check the last optimizer step.")
