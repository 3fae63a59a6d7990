"""The kernels' interface on top of the definition: for any device and dtype, a few million elements at a time."""

from collections.abc import Iterator, Sequence

import torch

from qrefit._formats import Format, QuantizedTensor
from qrefit._kernels.jobs import NO_FAULT, Job

CHUNK_ELEMENTS = 1 << 22


def _chunks(stack: torch.Tensor) -> Iterator[tuple[slice, slice]]:
    """Matrices and rows that cover `[count, rows, cols]` without cutting a block."""
    count, rows, cols = stack.shape
    if stack.numel() == 0:
        return
    matrices = max(1, CHUNK_ELEMENTS // (rows * cols))
    height = max(1, CHUNK_ELEMENTS // (128 * cols)) * 128 if matrices == 1 else rows
    for first in range(0, count, matrices):
        for top in range(0, rows, height):
            yield slice(first, min(first + matrices, count)), slice(top, min(top + height, rows))


def _scale_rows(format: Format, rows: slice) -> slice:
    return slice(rows.start // format.block[0], -(-rows.stop // format.block[0]))


def _stacks(job: Job) -> Iterator[tuple[int, torch.Tensor]]:
    if isinstance(job.sources, torch.Tensor):
        yield 0, job.sources.detach()
    else:
        yield from ((index, source.detach()[None]) for index, source in enumerate(job.sources))


def _view(out: torch.Tensor, offset: int, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    return out[offset : offset + torch.Size(shape).numel() * dtype.itemsize].view(dtype).view(*shape)


def _report(fault: torch.Tensor, values: torch.Tensor, tag: int) -> None:
    tags = torch.arange(tag, tag + len(values), dtype=torch.int32, device=values.device)
    finite = values.float().isfinite().reshape(len(values), -1).all(dim=1)
    fault.copy_(torch.minimum(fault, torch.where(finite, NO_FAULT, tags).min()))


def measure(jobs: Sequence[Job], dtype: torch.dtype, amax: torch.Tensor) -> None:
    for job in jobs:
        for first, stack in _stacks(job):
            for matrices, rows in _chunks(stack):
                slots = amax[job.slot + first :][matrices]
                slots.copy_(torch.maximum(slots, stack[matrices, rows].to(dtype).abs().amax(dim=(1, 2)).float()))


def quantize_into(
    out: torch.Tensor,
    jobs: Sequence[Job],
    format: Format,
    rule: str,
    dtype: torch.dtype,
    fault: torch.Tensor,
    amax: torch.Tensor | None,
) -> None:
    for job in jobs:
        count = len(job.sources)
        for first, stack in _stacks(job):
            data = _view(out, job.data, format.data_dtype, (count, *format.data_shape(*stack.shape[1:])))[first:]
            scale = _view(out, job.scale, format.scale_dtype, (count, *format.scale_shape(*stack.shape[1:])))[first:]
            outer = _view(out, job.global_scale, torch.float32, (count,))[first:] if format.has_global else None
            slots = None if amax is None else amax[job.slot + first :]
            parts = QuantizedTensor(format.name, data, scale, outer)
            quantize(parts, stack, format, rule, dtype, fault, job.tag + first, slots)


def quantize(
    out: QuantizedTensor,
    stack: torch.Tensor,
    format: Format,
    rule: str,
    dtype: torch.dtype,
    fault: torch.Tensor,
    tag: int,
    amax: torch.Tensor | None,
) -> None:
    for matrices, rows in _chunks(stack):
        values = stack[matrices, rows].to(dtype)
        _report(fault, values, tag + matrices.start)
        quantized = format.quantize(values, rule, None if amax is None else amax[matrices])
        out.data[matrices, rows] = quantized.data
        out.scale[matrices, _scale_rows(format, rows)] = quantized.scale
        if out.global_scale is not None and quantized.global_scale is not None:
            out.global_scale[matrices] = quantized.global_scale


def copy_into(out: torch.Tensor, jobs: Sequence[Job], dtype: torch.dtype, fault: torch.Tensor) -> None:
    for job in jobs:
        for first, stack in _stacks(job):
            target = _view(out, job.data, dtype, (len(job.sources), *stack.shape[1:]))[first : first + len(stack)]
            target.copy_(stack)
            if target.numel() and dtype.is_floating_point:
                flat = target.view(len(stack), -1, 1)
                for matrices, rows in _chunks(flat):
                    _report(fault, flat[matrices, rows], job.tag + first + matrices.start)


def dequantize(out: torch.Tensor, quantized: QuantizedTensor, format: Format) -> None:
    for matrices, rows in _chunks(out):
        chunk = QuantizedTensor(
            format.name,
            quantized.data[matrices, rows],
            quantized.scale[matrices, _scale_rows(format, rows)],
            None if quantized.global_scale is None else quantized.global_scale[matrices],
        )
        out[matrices, rows] = format.dequantize(chunk)


def fake_quantize(out: torch.Tensor, stack: torch.Tensor, format: Format, rule: str, amax: torch.Tensor | None) -> None:
    for matrices, rows in _chunks(stack):
        values = stack[matrices, rows].to(out.dtype)
        out[matrices, rows] = format.fake_quantize(values, rule, None if amax is None else amax[matrices])


def fake_quantize_input(
    out: torch.Tensor, x: torch.Tensor, format: Format, rule: str | None, input_scale: torch.Tensor | None
) -> None:
    for _, rows in _chunks(x[None]):
        out[rows] = format.fake_quantize_input(x[rows], None if input_scale is None else input_scale[rows], rule)
