"""Rounds weights and activations in one pass each, and lets gradients straight through."""

from typing import Any

import torch

from qrefit import _kernels
from qrefit._formats import FORMATS
from qrefit._kernels.backends import launcher
from qrefit._qat.scales import Site


def _weight(
    master: torch.Tensor, format: str, rule: str, shards: int, amax: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    # Each shard is a matrix of its own to an engine: its blocks start at its first row.
    matrices = master.detach().unflatten(-2, (shards, -1))
    rounded = _kernels.fake_quantize(matrices, FORMATS[format], rule, None if amax is None else amax[..., None], dtype)
    return rounded.view(master.shape).detach()


def _amax(master: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return _kernels.matrix_amax(master, dtype)


def _input(x: torch.Tensor, format: str, rule: str, handle: torch.Tensor | None) -> torch.Tensor:
    if handle is None:
        return _kernels.fake_quantize_input(x, FORMATS[format], None, rule)
    site = Site.of(handle)
    scale = site.observe(x)
    if not site.rounds:
        return x.clone(memory_format=torch.contiguous_format)
    return _kernels.fake_quantize_input(x, FORMATS[format], scale, rule)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, function: Any, arguments: tuple[Any, ...]) -> torch.Tensor:
        return function(x, *arguments)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return gradient, None, None


# `torch.compile` cannot trace the kernels. Without it the operators are passed by, as their dispatch is slow.
_weight_op = torch.library.custom_op("qrefit::qat_weight", _weight, mutates_args=())
_weight_op.register_fake(lambda master, format, rule, shards, amax, dtype: master.new_empty(master.shape, dtype=dtype))
_weight_op.register_autograd(lambda ctx, gradient: (gradient, None, None, None, None, None))
_amax_op = torch.library.custom_op("qrefit::qat_amax", _amax, mutates_args=())
_amax_op.register_fake(lambda master, dtype: master.new_empty(master.shape[:-2], dtype=torch.float32))
# Observing is a side effect that the compiler does not see. It takes a maximum, so order and repetition do no harm.
_input_op = torch.library.custom_op("qrefit::qat_input", _input, mutates_args=())
_input_op.register_fake(lambda x, format, rule, handle: x.new_empty(x.shape))
_input_op.register_autograd(lambda ctx, gradient: (gradient, None, None, None))


def round_weight(
    master: torch.Tensor, format: str, rule: str, shards: int, amax: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """What an engine that computes in `dtype` makes of `master`, whose rows are `shards` matrices."""
    if torch.compiler.is_compiling():
        return _weight_op(master, format, rule, shards, amax, dtype)
    return _StraightThrough.apply(master, _weight, (format, rule, shards, amax, dtype))


def _has_triton(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    return tensor.is_cuda and launcher("cuda", dtype) is not None


def round_stack(
    master: torch.Tensor, format: str, last_amax: torch.Tensor | None, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """`round_weight` and `weight_amax` in NVFP4, for matrices that share their global scales with no others."""
    if last_amax is not None and last_amax.device == master.device and master.ndim == 3 and _has_triton(master, dtype):
        from qrefit._qat import guess

        if guess.suits(master):
            rounded, amax = guess.round_from_guess(master.detach(), last_amax, dtype)
            return _StraightThrough.apply(master, lambda _: rounded.detach(), ()), amax
    amax = _amax(master, dtype)
    return round_weight(master, format, "amax", 1, amax, dtype), amax


def weight_amax(master: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The largest magnitude of each matrix."""
    return _amax_op(master.detach(), dtype) if torch.compiler.is_compiling() else _amax(master, dtype)


def round_input(x: torch.Tensor, format: str, rule: str, site: Site | None) -> torch.Tensor:
    """What the format's matrix kernels make of `x`. NVFP4's have a `site`, which observes it."""
    handle = None if site is None else site.handle
    if torch.compiler.is_compiling():
        return _input_op(x, format, rule, handle)
    return _StraightThrough.apply(x, _input, (format, rule, handle))
