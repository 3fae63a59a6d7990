# mypy: allow-untyped-defs, allow-incomplete-defs
"""NVFP4 in one pass over a GPU's memory, where measuring and rounding would take one each.

An activation is rounded with a scale that is known already. A weight's global scale depends on its largest magnitude,
which a training step seldom changes, and a micro-batch never. So one kernel rounds with the last values while it
measures the present ones, and a second rounds again those matrices for which the guess was wrong. The result does not
depend on the guess.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from qrefit._kernels.gpu.elements import bits, from_bits, largest, nan_unless_finite, narrow, round_element
from qrefit._kernels.gpu.kernels import nvfp4_input, nvfp4_scaled
from qrefit._kernels.gpu.launch import TYPES, has_native_instructions
from qrefit._kernels.gpu.tiles import load_rounded, pointer, row_tile
from qrefit._storage import all_ordinary

TILE = 4096
# Programs that share the second rounding of a matrix. Most return at once, so there are few.
LANES = 64

_SCALARS = ["source", "out", "known", "measured", "length"]
_compiled: dict[tuple[object, ...], tuple[Any, tuple[object, ...]]] = {}


@triton.jit
def _round_tile(
    source, out, matrix, tile, length, outer,
    WEIGHT: tl.constexpr, SOURCE: tl.constexpr, DTYPE: tl.constexpr, SIZE: tl.constexpr, NATIVE: tl.constexpr,
):  # fmt: skip
    """Returns the bits of the tile's largest magnitude. `outer` is a weight's `amax`, or an activation's scale."""
    start = matrix.to(tl.int64) * length
    _, _, _, mask, offsets, _ = row_tile(tile, length.to(tl.int64), 1, 0, 0, 16, SIZE, 0)
    values = pointer(source + start * (SOURCE.primitive_bitwidth // 8), SOURCE, 16)
    x = load_rounded(values + offsets, mask, DTYPE, NATIVE)
    amax = largest(x, 1, NATIVE)
    if WEIGHT:
        x, _, size, outer = nvfp4_scaled(x, amax, outer, NATIVE)
        x = round_element(x, True, NATIVE) * nan_unless_finite(size, amax)[:, None] * outer
    else:
        x = nvfp4_input(x, amax, outer[None], NATIVE)
    target = pointer(out + start * (DTYPE.primitive_bitwidth // 8), DTYPE, 16)
    tl.store(target + offsets, narrow(x, DTYPE, NATIVE), mask=mask)
    return tl.max(bits(amax), 0)


@triton.jit(do_not_specialize=_SCALARS)
def _round_and_measure(
    source: tl.int64, out: tl.int64, known: tl.int64, measured: tl.int64, length: tl.int64,
    WEIGHT: tl.constexpr, SOURCE: tl.constexpr, DTYPE: tl.constexpr, SIZE: tl.constexpr, NATIVE: tl.constexpr,
):  # fmt: skip
    matrix, tile = tl.program_id(1), tl.program_id(0)
    outer = tl.load(pointer(known.to(tl.int64), tl.float32, 4) + matrix)
    amax = _round_tile(source, out, matrix, tile, length, outer, WEIGHT, SOURCE, DTYPE, SIZE, NATIVE)
    # Magnitudes are ordered as their bits are, with NaN above all.
    tl.atomic_max(pointer(measured.to(tl.int64), tl.int32, 4) + matrix, amax, sem="relaxed")


@triton.jit(do_not_specialize=_SCALARS)
def _correct(
    source: tl.int64, out: tl.int64, known: tl.int64, measured: tl.int64, length: tl.int64,
    WEIGHT: tl.constexpr, SOURCE: tl.constexpr, DTYPE: tl.constexpr, SIZE: tl.constexpr, NATIVE: tl.constexpr,
):  # fmt: skip
    matrix, tile = tl.program_id(1), tl.program_id(0)
    amax = tl.load(pointer(measured.to(tl.int64), tl.int32, 4) + matrix)
    if amax != tl.load(pointer(known.to(tl.int64), tl.int32, 4) + matrix):
        while tile < tl.cdiv(length, SIZE):
            _round_tile(source, out, matrix, tile, length, from_bits(amax), WEIGHT, SOURCE, DTYPE, SIZE, NATIVE)
            tile += tl.num_programs(0)


def suits(tensor: torch.Tensor, guess: torch.Tensor | None = None) -> bool:
    """Whether the kernels can read it as flat, aligned memory of whole blocks, with this guess for its matrices."""
    if guess is not None and (guess.shape != tensor.shape[:-2] or guess.device != tensor.device or guess.numel() >> 16):
        return False
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.dtype in TYPES and tensor.numel() > 0
    return plain and all_ordinary([tensor]) and tensor.data_ptr() % 16 == 0 and tensor.shape[-1] % 16 == 0


def round_from_guess(stack: torch.Tensor, guess: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The stack's `fake_quantize` and `matrix_amax`. `guess` is contiguous float32, one value for each matrix."""
    out, amax = torch.empty_like(stack, dtype=dtype), torch.zeros_like(guess)
    tiles, count = -(-stack.shape[-2] * stack.shape[-1] // TILE), guess.numel()
    _start(_round_and_measure, tiles, count, True, stack, out, guess, amax)
    _start(_correct, min(tiles, LANES), count, True, stack, out, guess, amax)
    return out, amax


def round_input(x: torch.Tensor, scale: torch.Tensor, peak: torch.Tensor) -> torch.Tensor:
    """`fake_quantize_input`, which also raises `peak` to the largest magnitude in `x`. Both are one float32."""
    out = torch.empty_like(x)
    _start(_round_and_measure, -(-x.numel() // TILE), 1, False, x, out, scale, peak)
    return out


def _start(kernel: Any, programs: int, count: int, weight: bool, *tensors: torch.Tensor) -> None:
    source, out, *_ = tensors
    device, scalars = source.device, (*map(torch.Tensor.data_ptr, tensors), source.numel() // count)
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return _start(kernel, programs, count, weight, *tensors)
    key = id(kernel), weight, source.dtype, out.dtype, device, has_native_instructions(device)
    if known := _compiled.get(key):
        known[0][programs, count, 1](*scalars, *known[1])
        return None
    constants = weight, TYPES[source.dtype], TYPES[out.dtype], TILE, key[-1]
    compiled = kernel[programs, count](*scalars, *constants, num_warps=4, enable_fp_fusion=False)
    if compiled is not None:  # The interpreter compiles nothing.
        _compiled[key] = compiled, constants
    return None
