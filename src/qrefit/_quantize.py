"""The public functions on one tensor."""

from typing import Any

import torch

from qrefit import _kernels
from qrefit._formats import Format, QuantizedTensor, get_format


def quantize(weight: torch.Tensor, format: str, *, scale_rule: str | None = None) -> QuantizedTensor:
    """Quantize a matrix to `"fp8"`, `"mxfp8"`, `"mxfp4"`, `"nvfp4"`, `"int4"` or `"int4_g128"`.

    Leading dimensions are a batch of matrices.

    Raises:
        RecipeError: The format or the scale rule is unknown.
        QrefitError: The weight does not fit the format's blocks, or holds NaN or infinity.
    """
    resolved = get_format(format)
    return _kernels.quantize(weight, resolved, resolved.rule(scale_rule))


def fake_quantize(weight: torch.Tensor, format: str, *, scale_rule: str | None = None) -> torch.Tensor:
    """Bit for bit `quantize(...).dequantize(weight.dtype)`, with a straight-through gradient.

    It raises what `quantize` raises. Under `torch.compile` or CUDA graph capture it cannot wait for values, so there
    NaN or infinity in the weight shows as NaN in the result.
    """
    resolved = get_format(format)
    rule = resolved.rule(scale_rule)
    _kernels.check_weight(weight, resolved, "weight")
    if _can_read(weight):
        faulty = _kernels.matrix_amax(weight).flatten().isfinite().logical_not().nonzero()
        if len(faulty):
            raise _kernels.not_finite(weight, int(faulty[0]), "weight")
    return _StraightThrough.apply(weight, resolved, rule)


def _can_read(weight: torch.Tensor) -> bool:
    if torch.compiler.is_compiling() or weight.is_meta:
        return False
    return not (weight.is_cuda and torch.cuda.is_current_stream_capturing())


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, format: Format, rule: str) -> torch.Tensor:
        return _kernels.fake_quantize(weight, format, rule)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return gradient, None, None
