"""Operations on one tensor. On a GPU, a CUDA graph can capture all of them but `quantize`."""

import torch

from qrefit._errors import QrefitError
from qrefit._formats import FORMATS, Format, QuantizedTensor, get_format
from qrefit._formats.nvfp4 import scale_per_row
from qrefit._kernels import backends, plain
from qrefit._kernels.jobs import NATIVE_DTYPES, NO_FAULT, Job, Step, input_step, new_fault_flag, stack_run, weight_step
from qrefit._storage import PLAIN, values_of


def matrix_amax(
    weight: torch.Tensor, dtype: torch.dtype | None = None, amax: torch.Tensor | None = None
) -> torch.Tensor:
    """The largest magnitude of each matrix of `[..., rows, cols]` after rounding to `dtype`, as float32.

    Given `amax`, an earlier result of the same shape, it raises that.
    """
    weight = _plain(weight, "weight")
    stack, dtype = _stack(weight), dtype or weight.dtype
    if amax is None:
        amax = torch.zeros(weight.shape[:-2], dtype=torch.float32, device=weight.device)
    elif (amax.shape, amax.device) != (weight.shape[:-2], weight.device):
        raise QrefitError("Matrices that share a global scale must be on one device, and stacked alike.")
    if stack.numel() and stack.dtype in NATIVE_DTYPES and (launch := backends.launcher(amax.device.type, dtype)):
        launch(Step("measure", dtype), [stack_run(stack, amax=amax.data_ptr())], amax.device)
    else:
        plain.measure([Job(stack)], dtype, amax.view(-1))
    return amax


def quantize(
    weight: torch.Tensor, format: Format, rule: str, amax: torch.Tensor | None = None, name: str = "weight"
) -> QuantizedTensor:
    """Quantize `[..., rows, cols]` into storage of its own. Errors call the tensor `name`."""
    check_weight(weight, format, name)
    weight = _plain(weight, name)
    *batch, rows, cols = weight.shape
    device, stack = weight.device, _stack(weight)
    data = torch.empty((*batch, *format.data_shape(rows, cols)), dtype=format.data_dtype, device=device)
    scale = torch.empty((*batch, *format.scale_shape(rows, cols)), dtype=format.scale_dtype, device=device)
    outer = torch.empty(batch, dtype=torch.float32, device=device) if format.has_global else None
    quantized = QuantizedTensor(format.name, data, scale, outer)
    if data.numel() == 0 or weight.is_meta:
        return quantized
    amax, fault = _global_amax(weight, format, amax, weight.dtype), new_fault_flag(device)
    if launch := backends.launcher_for(format, device.type, weight.dtype):
        run = stack_run(stack, *map(_address, (data, scale, outer, amax)))
        launch(weight_step("quantize", weight.dtype, format.name, rule), [run], device, fault)
    else:
        plain.quantize(_stacked(quantized), stack, format, rule, weight.dtype, fault, 0, amax)
    if (index := int(fault)) != NO_FAULT:
        raise not_finite(weight, index, name)
    return quantized


def dequantize(quantized: QuantizedTensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The same as `quantized.dequantize(dtype)`, in one pass."""
    format, data = get_format(quantized.format), quantized.data
    out = torch.empty((*data.shape[:-1], data.shape[-1] * format.element.per_byte), dtype=dtype, device=data.device)
    _check_parts(quantized, format, out.shape)
    quantized._check_memory()
    if out.numel() == 0:
        return out
    parts, target = _stacked(quantized), _stack(out)
    if launch := backends.launcher_for(format, out.device.type, dtype):
        # FP4 codes are read eight at a time.
        aligned = parts.data if parts.data.data_ptr() % 8 == 0 else parts.data.clone()
        run = stack_run(target, *map(_address, (out, parts.scale, parts.global_scale)))
        codes = (
            aligned.view(-1).view(torch.uint8 if format.element.per_byte == 1 else torch.int32).view(len(target), -1)
        )
        run = run._replace(sources=codes, dtype=codes.dtype)
        launch(weight_step("dequantize", dtype, format.name), [run], out.device)
    else:
        plain.dequantize(target, parts, format)
    return out


def fake_quantize(
    weight: torch.Tensor, format: Format, rule: str, amax: torch.Tensor | None = None, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """Round to `dtype`, quantize, and dequantize to `dtype`. NaN or infinity turns all that shares its scale to NaN."""
    check_weight(weight, format, "weight")
    dtype = dtype or weight.dtype
    if torch.compiler.is_compiling():
        return _fake_quantize_op(weight.detach(), format.name, rule, None if amax is None else amax.detach(), dtype)
    weight = _plain(weight, "weight")
    out = torch.empty_like(weight, dtype=dtype, memory_format=torch.contiguous_format)
    if out.numel() == 0:
        return out
    stack = _stack(weight if weight.dtype in NATIVE_DTYPES else weight.detach().to(dtype))
    amax = _global_amax(weight, format, amax, dtype)
    if launch := backends.launcher_for(format, out.device.type, dtype):
        run = stack_run(stack, out.data_ptr(), amax=_address(amax))
        launch(weight_step("fake", dtype, format.name, rule), [run], out.device)
    else:
        plain.fake_quantize(_stack(out), stack, format, rule, amax)
    return out


def fake_quantize_input(
    x: torch.Tensor, format: Format, input_scale: torch.Tensor | float | None = None, rule: str | None = None
) -> torch.Tensor:
    """The same as `format.fake_quantize_input`, in one pass."""
    if format.weight_only:
        return x
    if not format.fits(format.block[0], x.shape[-1]):
        raise QrefitError(f"Activations of width {x.shape[-1]} do not fit {format.name}'s blocks of {format.block[1]}.")
    scale, rule = (scale_per_row(x, input_scale, rule), format.rule(None)) if format.has_global else (None, rule)
    if torch.compiler.is_compiling():
        return _fake_quantize_input_op(x.detach(), format.name, scale, rule)
    x = _plain(x, "The input")
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    if out.numel() == 0:
        return out
    rows = _stack(x.detach().reshape(1, -1, x.shape[-1]))
    scale = None if scale is None else _plain(scale, "The input scale").reshape(-1)
    if launch := backends.launcher_for(format, x.device.type, x.dtype):
        run = stack_run(rows, out.data_ptr(), amax=_address(scale), tag=0 if scale is None else scale.stride(0))
        launch(input_step(x.dtype, format.name, rule), [run], x.device)
    else:
        plain.fake_quantize_input(out.view(rows.shape[1:]), rows[0], format, rule, scale)
    return out


# `torch.compile` cannot trace addresses, and would round differently if it compiled the definition.
@torch.library.custom_op("qrefit::fake_quantize", mutates_args=())
def _fake_quantize_op(
    weight: torch.Tensor, format: str, rule: str, amax: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    return fake_quantize(weight, FORMATS[format], rule, amax, dtype)


@torch.library.custom_op("qrefit::fake_quantize_input", mutates_args=())
def _fake_quantize_input_op(x: torch.Tensor, format: str, scale: torch.Tensor | None, rule: str | None) -> torch.Tensor:
    return fake_quantize_input(x, FORMATS[format], scale, rule)


_fake_quantize_op.register_fake(lambda weight, format, rule, amax, dtype: weight.new_empty(weight.shape, dtype=dtype))
_fake_quantize_input_op.register_fake(lambda x, format, scale, rule: x.new_empty(x.shape))


def check_weight(weight: torch.Tensor, format: Format, name: str) -> None:
    """Refuse what `format` cannot hold, without reading any value."""
    if not isinstance(weight, torch.Tensor):
        raise QrefitError(f"{name} is a {type(weight).__name__}. Pass a torch.Tensor.")
    if not weight.dtype.is_floating_point or weight.dtype.itemsize == 1:
        raise QrefitError(f"{name} is {weight.dtype}. Pass unquantized weights: bfloat16, float16 or float32.")
    if weight.is_nested:
        raise QrefitError(f"{name} is a nested tensor. Pass a matrix, or a batch of equal ones.")
    if weight.ndim < 2 or 0 in weight.shape[-2:]:
        raise QrefitError(f"{name} has shape {list(weight.shape)}. Pass a non-empty matrix, or a batch of them.")
    if not format.fits(*weight.shape[-2:]):
        raise QrefitError(
            f"{name} has {weight.shape[-1]} columns, and {format.name} needs a multiple of {format.block[1]}. "
            "Leave it in full precision, or use fp8, which takes any shape."
        )


def not_finite(weight: torch.Tensor, index: int, name: str) -> QrefitError:
    """The error for matrix `index` of a batch."""
    what = "NaN" if _stack(_plain(weight, name))[index].isnan().any() else "infinity"
    where = f" in matrix {index}" if weight.ndim > 2 else ""
    return QrefitError(f"{name} holds {what}{where}, which cannot be quantized. Check the last optimizer step.")


def _check_parts(quantized: QuantizedTensor, format: Format, shape: torch.Size) -> None:
    """Kernels trust addresses, so parts that do not belong together must not reach them."""
    data, scale, outer = quantized.data, quantized.scale, quantized.global_scale
    if not (
        format.fits(*shape[-2:])
        and (data.dtype.itemsize, scale.dtype.itemsize) == (1, format.scale_dtype.itemsize)
        and scale.shape == (*shape[:-2], *format.scale_shape(*shape[-2:]))
        and scale.device == data.device
        and (outer is not None) == format.has_global
    ):
        raise QrefitError(
            f"Data {list(data.shape)} of {data.dtype} and scales {list(scale.shape)} of {scale.dtype}, "
            f"{'without' if outer is None else 'with'} a global scale, are not one {format.name} tensor on one device."
        )


def _plain(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """Shapes alone pass through on the meta device."""
    return tensor if tensor.is_meta and type(tensor) in PLAIN else values_of(tensor, name)


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _stack(matrices: torch.Tensor) -> torch.Tensor:
    """`[..., rows, cols]` as `[count, rows, cols]`. The tensor must have passed `_plain`."""
    matrices = matrices.detach()
    if matrices.ndim == 2:
        return matrices.unsqueeze(0)
    return matrices if matrices.ndim == 3 else matrices.flatten(0, -3)


def _stacked(quantized: QuantizedTensor) -> QuantizedTensor:
    data, scale, outer = _plain(quantized.data, "data"), _plain(quantized.scale, "scale"), quantized.global_scale
    outer = None if outer is None else _per_matrix(outer, data)
    return QuantizedTensor(quantized.format, _stack(data).contiguous(), _stack(scale).contiguous(), outer)


def _per_matrix(values: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    values = _plain(values, "global_scale")
    if (values.shape, values.dtype, values.device) == (matrices.shape[:-2], torch.float32, matrices.device):
        return values.detach().reshape(-1).contiguous()
    return values.detach().to(matrices.device, torch.float32).expand(matrices.shape[:-2]).reshape(-1).contiguous()


def _global_amax(
    weight: torch.Tensor, format: Format, amax: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor | None:
    if not format.has_global:
        return None
    return matrix_amax(weight, dtype).view(-1) if amax is None else _per_matrix(amax, weight)
