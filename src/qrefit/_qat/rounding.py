"""Rounds weights and activations in one pass each, and lets gradients straight through."""

import functools
import importlib
from typing import Any

import torch

from qrefit import _kernels
from qrefit._errors import QrefitError
from qrefit._formats import FORMATS
from qrefit._kernels.backends import launcher
from qrefit._qat.handles import Handled, behind
from qrefit._qat.scales import Site


class Guess(Handled):
    """The largest magnitudes that a weight's matrices had when they were last rounded. No result depends on them."""

    amax: torch.Tensor | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Guess, ()


@functools.cache
def _one_pass(device_type: str, dtype: torch.dtype) -> Any:
    """The module whose kernels measure while they round, where they can run."""
    has_triton = device_type == "cuda" and launcher(device_type, dtype)
    return importlib.import_module("qrefit._qat.one_pass") if has_triton else None


def _weight(
    master: torch.Tensor, format: str, rule: str, shards: int, amax: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    if shards == 1:
        return _kernels.fake_quantize(master, FORMATS[format], rule, amax, dtype)
    # Each shard is a matrix of its own to an engine: its blocks start at its first row.
    matrices = master.detach().unflatten(-2, (shards, -1))
    rounded = _kernels.fake_quantize(matrices, FORMATS[format], rule, None if amax is None else amax[..., None], dtype)
    return rounded.view(master.shape).detach()


def _lone_weight(master: torch.Tensor, format: str, handle: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    guess, kernels = behind(handle) or Guess(), _one_pass(master.device.type, dtype)
    if kernels and FORMATS[format].has_kernels and guess.amax is not None and kernels.suits(master, guess.amax):
        rounded, guess.amax = kernels.round_from_guess(master, guess.amax, dtype)
        return rounded
    guess.amax = _amax([master], dtype)
    return _kernels.fake_quantize(master, FORMATS[format], "amax", guess.amax, dtype)


def _amax(masters: list[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    amax = None
    for master in masters:
        amax = _kernels.matrix_amax(master, dtype, amax)
    assert amax is not None
    return amax


def _input(x: torch.Tensor, format: str, rule: str) -> torch.Tensor:
    return _kernels.fake_quantize_input(x, FORMATS[format], None, rule)


def _observed_input(x: torch.Tensor, format: str, handle: torch.Tensor) -> torch.Tensor:
    site, kernels = behind(handle), _one_pass(x.device.type, x.dtype)
    if site is None:
        raise QrefitError("QAT was switched between a compiled forward pass and its backward pass. Switch it after.")
    if kernels and FORMATS[format].has_kernels and site.rounds and kernels.suits(x):
        scale, peak = site.prepare(x)
        if peak is not None:
            return kernels.round_input(x, scale, peak)
    scale = site.observe(x)
    if not site.rounds:
        return x.clone(memory_format=torch.contiguous_format)
    return _kernels.fake_quantize_input(x, FORMATS[format], scale)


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
_amax_op.register_fake(lambda masters, dtype: masters[0].new_empty(masters[0].shape[:-2], dtype=torch.float32))
_input_op = torch.library.custom_op("qrefit::qat_input", _input, mutates_args=())
_input_op.register_fake(lambda x, format, rule: x.new_empty(x.shape))
_input_op.register_autograd(lambda ctx, gradient: (gradient, None, None))
# These have side effects that the compiler does not see. Order and repetition do no harm, as one is a guess and the
# other a maximum. But a CUDA graph would replay them with the state that it captured.
_STATEFUL = (torch.Tag.cudagraph_unsafe,)
_lone_weight_op = torch.library.custom_op("qrefit::qat_weight_alone", _lone_weight, mutates_args=(), tags=_STATEFUL)
_lone_weight_op.register_fake(lambda master, format, handle, dtype: master.new_empty(master.shape, dtype=dtype))
_lone_weight_op.register_autograd(lambda ctx, gradient: (gradient, None, None, None))
_observed_op = torch.library.custom_op("qrefit::qat_input_observed", _observed_input, mutates_args=(), tags=_STATEFUL)
_observed_op.register_fake(lambda x, format, handle: x.new_empty(x.shape))
_observed_op.register_autograd(lambda ctx, gradient: (gradient, None, None))


def _straight_through(function: Any, operator: Any, x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    if torch.compiler.is_compiling():
        return operator(x, *arguments)
    if x.requires_grad and torch.is_grad_enabled():
        return _StraightThrough.apply(x, function, arguments)
    return function(x, *arguments)


def round_weight(
    master: torch.Tensor, format: str, rule: str, shards: int, amax: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """What an engine that computes in `dtype` makes of `master`, whose rows are `shards` matrices."""
    return _straight_through(_weight, _weight_op, master, format, rule, shards, amax, dtype)


def round_lone_weight(master: torch.Tensor, format: str, guess: Guess, dtype: torch.dtype) -> torch.Tensor:
    """`round_weight` in NVFP4, for matrices that share their global scales with no others."""
    return _straight_through(_lone_weight, _lone_weight_op, master, format, guess.handle, dtype)


def shared_amax(masters: list[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    """The largest magnitude of each matrix and of those at its place in the other weights."""
    if torch.compiler.is_compiling():
        return _amax_op([master.detach() for master in masters], dtype)
    return _amax(masters, dtype)


def round_input(x: torch.Tensor, format: str, rule: str, site: Site | None) -> torch.Tensor:
    """What the format's matrix kernels make of `x`. NVFP4's have a `site`, which observes it."""
    if site is None:
        return _straight_through(_input, _input_op, x, format, rule)
    return _straight_through(_observed_input, _observed_op, x, format, site.handle)
