"""What a kernel launch is asked to do: a step, on runs of equally shaped matrices, and where their bytes go."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch

from qrefit._errors import QrefitError
from qrefit._formats import FORMATS
from qrefit._formats.mx import multiplier_at_zero

NO_FAULT = 2**31 - 1
NATIVE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

Op = Literal["measure", "copy", "quantize", "fake", "input", "dequantize"]


class Job(NamedTuple):
    """A run of matrices of one shape, dtype and device. Its outputs lie side by side, matrix after matrix.

    `sources` is one `[count, rows, cols]` tensor with any strides, or a sequence of `[rows, cols]` ones that pass
    `all_ordinary`. A copy job's tensors may have any shape. `data`, `scale` and `global_scale` are byte offsets
    into the output buffer, and multiples of 256.
    """

    sources: torch.Tensor | Sequence[torch.Tensor]
    data: int = 0
    scale: int = 0
    global_scale: int = 0
    # Matrix i takes its global scale from `amax[slot + i]`, so matrices that an engine fuses name the same slot.
    slot: int = 0
    # If matrix i holds NaN or infinity, the fault flag is lowered to `tag + i`.
    tag: int = 0


def new_fault_flag(device: torch.device) -> torch.Tensor:
    """One int32 that stays `NO_FAULT` while all values are finite. Reading it is the only synchronization."""
    return torch.full((1,), NO_FAULT, dtype=torch.int32, device=device)


class Step(NamedTuple):
    """One operation on the matrices of a run. A compiled kernel is specialized for one, on the CPU as on the GPU."""

    op: Op
    dtype: torch.dtype  # What sources are rounded to, and what values are written as.
    format: str = ""
    width: int = 8  # Of a block within a row, or 0 for FP8's square blocks.
    carry: int = -1  # A power-of-two scale rule as `Element.carry` gives it, or -1 for the rule `amax`.
    at_zero: int = 0  # The MX scale byte that elements are divided by when the real one is 0.


@functools.cache
def weight_step(op: Op, dtype: torch.dtype, format: str, rule: str = "amax") -> Step:
    definition = FORMATS[format]
    height, width = definition.block
    carry = -1 if rule == "amax" else definition.element.carry(rule)
    at_zero = 127 - int(math.log2(multiplier_at_zero(rule)))
    return Step(op, dtype, definition.family, width if height == 1 else 0, carry, at_zero)


@functools.cache
def input_step(dtype: torch.dtype, format: str, rule: str | None) -> Step:
    if format in ("mxfp8", "mxfp4") and rule != "amax":
        return weight_step("fake", dtype, "mxfp8", "round_up")
    return weight_step("input", dtype, format, rule or "amax")._replace(width=FORMATS[format].block[1])


class Run(NamedTuple):
    """A job as compiled kernels see it: addresses, one shape and strides. Its tensors have passed `_storage`.

    Steps that write values write them at `data`. For NVFP4 activations, `amax` is the address of the rows' static
    scales and `tag` is their stride.
    """

    sources: torch.Tensor | Sequence[torch.Tensor]  # Keeps a converted copy alive.
    dtype: torch.dtype
    rows: int
    cols: int
    row_stride: int
    col_stride: int
    data: int = 0
    scale: int = 0
    global_scale: int = 0
    amax: int = 0
    tag: int = 0

    @property
    def contiguous(self) -> bool:
        """Whether each matrix is, whatever lies between them."""
        return (self.col_stride == 1 or self.cols == 1) and (self.row_stride == self.cols or self.rows == 1)

    def addresses(self) -> np.ndarray:
        sources = self.sources
        if isinstance(sources, torch.Tensor):
            step = sources.stride(0) * self.dtype.itemsize
            return sources.data_ptr() + np.arange(sources.shape[0], dtype=np.int64) * step
        addresses = np.fromiter(map(torch.Tensor.data_ptr, sources), np.int64, len(sources))
        if not addresses.all():
            raise QrefitError("A tensor has no plain storage to read. Pass dense, local tensors.")
        return addresses


# Makes a launch again, on the same addresses. It holds none of the tensors.
Repeat = Callable[[], None]


class Recording:
    """The launches of a pass, and the address of each matrix that they read."""

    def __init__(self) -> None:
        self.launches: list[Repeat] = []
        self.sources: list[np.ndarray] = [np.empty(0, np.int64)]
        self.is_complete = True

    def add(self, launch: Repeat | None, runs: Sequence[Run] = ()) -> None:
        """None stands for work that cannot be repeated."""
        if launch is None:
            self.is_complete = False
        else:
            self.launches.append(launch)
            self.sources += [run.addresses() for run in runs]


def stack_run(
    stack: torch.Tensor, data: int = 0, scale: int = 0, global_scale: int = 0, amax: int = 0, tag: int = 0
) -> Run:
    """The run of one `[count, rows, cols]` tensor."""
    _, rows, cols = stack.shape
    _, row_stride, col_stride = stack.stride()
    return Run(stack, stack.dtype, rows, cols, row_stride, col_stride, data, scale, global_scale, amax, tag)


def job_runs(jobs: Sequence[Job], dtype: torch.dtype, out: torch.Tensor | None, amax: torch.Tensor | None) -> list[Run]:
    """The runs of all jobs that are not empty. Tensors that are not matrices count as one row."""
    base = 0 if out is None else out.data_ptr()
    slots = 0 if amax is None else amax.data_ptr()
    device = next(tensor.device for tensor in (out, amax) if tensor is not None)
    runs = []
    for sources, data, scale, global_scale, slot, tag in jobs:
        if isinstance(sources, torch.Tensor):
            if sources.numel() == 0:
                continue
            if sources.dtype not in NATIVE_DTYPES:
                sources = sources.detach().to(dtype)
            if sources.ndim != 3:
                sources = sources.detach().reshape(len(sources), 1, -1)
            first, (_, rows, cols), (_, row_stride, col_stride) = sources, sources.shape, sources.stride()
        else:
            if not sources or sources[0].numel() == 0:
                continue
            if sources[0].dtype not in NATIVE_DTYPES:
                sources = [source.detach().to(dtype) for source in sources]
            first = sources[0]
            rows, cols = first.shape if first.ndim == 2 else (1, first.numel())
            row_stride, col_stride = cols, 1
        if (found := first.device) != device:
            raise QrefitError(f"A tensor on {found} cannot be written to a bucket on {device}. Move it there first.")
        results = (base + data, base + scale, base + global_scale, slots + 4 * slot, tag)
        runs.append(Run(sources, first.dtype, rows, cols, row_stride, col_stride, *results))
    return runs
