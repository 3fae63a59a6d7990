"""The definition's bytes, fast: Triton on a GPU, vectorized threads on a CPU.

`out` is a flat uint8 buffer on the sources' device, and `dtype` is what a source is rounded to first. Only `quantize`
waits for the device.
"""

import math
from collections.abc import Sequence

import torch

from qrefit._errors import QrefitError
from qrefit._formats import Format, QuantizedTensor, get_format
from qrefit._formats.nvfp4 import scale_per_row
from qrefit._kernels.backends import backend_for
from qrefit._kernels.jobs import NO_FAULT, Job, new_fault_flag

__all__ = [
    "NO_FAULT",
    "Job",
    "copy_into",
    "dequantize",
    "fake_quantize",
    "fake_quantize_input",
    "matrix_amax",
    "measure",
    "new_fault_flag",
    "quantize",
    "quantize_into",
]


def measure(jobs: Sequence[Job], dtype: torch.dtype, amax: torch.Tensor) -> None:
    """Raise float32 `amax[job.slot + i]` to the largest magnitude in the job's matrix `i`."""
    backend_for(amax.device, dtype).measure(jobs, dtype, amax)


def quantize_into(
    out: torch.Tensor,
    jobs: Sequence[Job],
    format: Format,
    rule: str,
    dtype: torch.dtype,
    fault: torch.Tensor,
    amax: torch.Tensor | None = None,
) -> None:
    """Quantize all jobs into `out`. Without `amax` from `measure`, each matrix gets a global scale of its own."""
    if not format.has_global:
        amax = None
    elif amax is None:
        slots, own = 0, []
        for job in jobs:
            own.append(job._replace(slot=slots))
            slots += len(job.sources)
        jobs, amax = own, torch.zeros(slots, dtype=torch.float32, device=out.device)
        measure(jobs, dtype, amax)
    backend_for(out.device, dtype).quantize_into(out, jobs, format, rule, dtype, fault, amax)


def copy_into(out: torch.Tensor, jobs: Sequence[Job], dtype: torch.dtype, fault: torch.Tensor) -> None:
    """Cast unquantized tensors into `out`, and look for NaN and infinity on the way."""
    backend_for(out.device, dtype).copy_into(out, jobs, dtype, fault)


def matrix_amax(weight: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """The largest magnitude of each matrix of `[..., rows, cols]`, as float32."""
    dtype = dtype or weight.dtype
    return backend_for(weight.device, dtype, weight.dtype).stack_amax(_stack(weight), dtype).view(weight.shape[:-2])


def quantize(
    weight: torch.Tensor, format: Format, rule: str, amax: torch.Tensor | None = None, name: str = "weight"
) -> QuantizedTensor:
    """Quantize `[..., rows, cols]` into storage of its own. Errors call the tensor `name`."""
    check_weight(weight, format, name)
    *batch, rows, cols = weight.shape
    parts = [
        (format.data_dtype, (*batch, *format.data_shape(rows, cols))),
        (format.scale_dtype, (*batch, *format.scale_shape(rows, cols))),
    ]
    if format.has_global:
        parts.append((torch.float32, tuple(batch)))
    tensors = [torch.empty(shape, dtype=dtype, device=weight.device) for dtype, shape in parts]
    sizes = [-(-tensor.nbytes // 256) * 256 for tensor in tensors]
    offsets = [sum(sizes[:index]) for index in range(len(sizes))]
    out = torch.empty(sum(sizes), dtype=torch.uint8, device=weight.device)
    fault = new_fault_flag(weight.device)
    quantize_into(out, [Job(_stack(weight), *offsets)], format, rule, weight.dtype, fault, _flat_amax(amax, weight))
    if (index := int(fault)) != NO_FAULT:
        raise not_finite(weight, index, name)
    for tensor, offset in zip(tensors, offsets, strict=True):
        tensor.copy_(out[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape))
    return QuantizedTensor(format.name, *tensors)


def dequantize(quantized: QuantizedTensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The same as `quantized.dequantize(dtype)`, in one pass."""
    format = get_format(quantized.format)
    data, outer = quantized.data, quantized.global_scale
    out = torch.empty((*data.shape[:-1], data.shape[-1] * format.element.per_byte), dtype=dtype, device=data.device)
    if out.numel():
        outer = None if outer is None else outer.expand(data.shape[:-2]).reshape(-1).contiguous()
        flat = QuantizedTensor(format.name, _stack(data).contiguous(), _stack(quantized.scale).contiguous(), outer)
        backend_for(out.device, dtype).dequantize(_stack(out), flat, format)
    return out


def fake_quantize(
    weight: torch.Tensor, format: Format, rule: str, amax: torch.Tensor | None = None, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """Round to `dtype`, quantize, and dequantize to `dtype`. NaN or infinity turns all that shares its scale to NaN."""
    check_weight(weight, format, "weight")
    out = torch.empty(weight.shape, dtype=dtype or weight.dtype, device=weight.device)
    if out.numel():
        backend, stack = backend_for(out.device, out.dtype, weight.dtype), _stack(weight)
        if format.has_global:
            amax = backend.stack_amax(stack, out.dtype) if amax is None else _flat_amax(amax, weight)
        backend.fake_quantize(_stack(out), stack, format, rule, amax if format.has_global else None)
    return out


def fake_quantize_input(
    x: torch.Tensor, format: Format, input_scale: torch.Tensor | float | None = None, rule: str | None = None
) -> torch.Tensor:
    """The same as `format.fake_quantize_input`, in one pass."""
    if not format.fits(format.block[0], x.shape[-1]):
        raise QrefitError(f"Activations of width {x.shape[-1]} do not fit {format.name}'s blocks of {format.block[1]}.")
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    if out.numel():
        scale = scale_per_row(x, input_scale).reshape(-1) if format.has_global else None
        rows = x.detach().reshape(-1, x.shape[-1])
        backend_for(x.device, x.dtype).fake_quantize_input(out.view(rows.shape), rows, format, rule, scale)
    return out


def check_weight(weight: torch.Tensor, format: Format, name: str) -> None:
    """Refuse what `format` cannot hold, without reading any value."""
    if not isinstance(weight, torch.Tensor):
        raise QrefitError(f"{name} is a {type(weight).__name__}. Pass a torch.Tensor.")
    if not weight.dtype.is_floating_point or weight.dtype.itemsize == 1:
        raise QrefitError(f"{name} is {weight.dtype}. Pass unquantized weights: bfloat16, float16 or float32.")
    if weight.ndim < 2 or 0 in weight.shape[-2:]:
        raise QrefitError(
            f"{name} has shape {list(weight.shape)}. Pass a matrix that is not empty, or a batch of them."
        )
    if not format.fits(*weight.shape[-2:]):
        raise QrefitError(
            f"{name} has {weight.shape[-1]} columns, and {format.name} needs a multiple of {format.block[1]}. "
            "Leave it in full precision, or use fp8, which takes any shape."
        )


def not_finite(weight: torch.Tensor, index: int, name: str) -> QrefitError:
    """The error for matrix `index` of a batch."""
    what = "NaN" if _stack(weight)[index].isnan().any() else "infinity"
    where = f" in matrix {index}" if weight.ndim > 2 else ""
    return QrefitError(f"{name} holds {what}{where}, which cannot be quantized. Check the last optimizer step.")


def _stack(matrices: torch.Tensor) -> torch.Tensor:
    return matrices.detach().reshape(math.prod(matrices.shape[:-2]), *matrices.shape[-2:])


def _flat_amax(amax: torch.Tensor | None, weight: torch.Tensor) -> torch.Tensor | None:
    if amax is None:
        return None
    return amax.detach().to(weight.device, torch.float32).expand(weight.shape[:-2]).reshape(-1).contiguous()
