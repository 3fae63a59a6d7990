# mypy: allow-untyped-defs, allow-incomplete-defs
"""NVFP4 for stacked experts in one pass on a GPU, where measuring first and rounding then would take two.

A matrix's global scale depends on its largest magnitude, which a training step seldom changes, and a micro-batch never.
So one kernel rounds with the last values while it measures the present ones, and a second rounds again those matrices
for which the guess was wrong. The result does not depend on the guess.
"""

import torch
import triton
import triton.language as tl

from qrefit._kernels.gpu.kernels import _rows
from qrefit._kernels.gpu.launch import TYPES, has_native_instructions
from qrefit._kernels.gpu.tiles import pointer

TILE = 4096
# Programs that share the second rounding of a matrix. Most return at once, so there are few.
LANES = 64
_SCALARS = ["source", "out", "guess", "amax", "rows", "cols", "tiles"]


@triton.jit
def _tile(
    source, out, amax, matrix, tile, rows, cols,
    OP: tl.constexpr, SOURCE: tl.constexpr, DTYPE: tl.constexpr, SIZE: tl.constexpr, NATIVE: tl.constexpr,
):  # fmt: skip
    rows, cols, out, amax = rows.to(tl.int64), cols.to(tl.int64), out.to(tl.int64), amax.to(tl.int64)
    values = pointer(source + matrix * rows * cols * (SOURCE.primitive_bitwidth // 8), SOURCE, 16)
    unused = tl.zeros((), tl.int64)
    _rows(
        values, tile, matrix, rows, cols, cols, 1, out, unused, unused, amax, unused, unused,
        OP, "nvfp4", -1, 0, DTYPE, 16, SIZE, 0, NATIVE,
    )  # fmt: skip


@triton.jit(do_not_specialize=_SCALARS)
def _round_and_measure(
    source: tl.int64, out: tl.int64, guess: tl.int64, amax: tl.int64, rows: tl.int64, cols: tl.int64, tiles: tl.int32,
    SOURCE: tl.constexpr, DTYPE: tl.constexpr, SIZE: tl.constexpr, NATIVE: tl.constexpr,
):  # fmt: skip
    matrix, tile = tl.program_id(1).to(tl.int64), tl.program_id(0)
    _tile(source, out, guess, matrix, tile, rows, cols, "fake", SOURCE, DTYPE, SIZE, NATIVE)
    # This reads the tile from the cache.
    _tile(source, out, amax, matrix, tile, rows, cols, "measure", SOURCE, DTYPE, SIZE, NATIVE)


@triton.jit(do_not_specialize=_SCALARS)
def _correct(
    source: tl.int64, out: tl.int64, guess: tl.int64, amax: tl.int64, rows: tl.int64, cols: tl.int64, tiles: tl.int32,
    SOURCE: tl.constexpr, DTYPE: tl.constexpr, SIZE: tl.constexpr, NATIVE: tl.constexpr,
):  # fmt: skip
    matrix, tile = tl.program_id(1).to(tl.int64), tl.program_id(0)
    guessed = tl.load(pointer(guess.to(tl.int64), tl.int32, 4) + matrix)
    if guessed != tl.load(pointer(amax.to(tl.int64), tl.int32, 4) + matrix):
        while tile < tiles:
            _tile(source, out, amax, matrix, tile, rows, cols, "fake", SOURCE, DTYPE, SIZE, NATIVE)
            tile += tl.num_programs(0)


def suits(stack: torch.Tensor) -> bool:
    """Whether the kernels can read `[count, rows, cols]` as flat, aligned memory."""
    flat = stack.is_contiguous() and stack.data_ptr() % 16 == 0
    return flat and stack.dtype in TYPES and 0 < len(stack) < 1 << 16


def round_from_guess(stack: torch.Tensor, guess: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The stack's `fake_quantize` and `matrix_amax`. `guess` is contiguous float32, one value for each matrix."""
    count, rows, cols = stack.shape
    out, amax, tiles = torch.empty_like(stack, dtype=dtype), torch.zeros_like(guess), -(-rows * cols // TILE)
    addresses = [tensor.data_ptr() for tensor in (stack, out, guess, amax)]
    constants = TYPES[stack.dtype], TYPES[dtype], TILE, has_native_instructions(stack.device)
    with torch.cuda.device_of(stack):
        for kernel, programs in ((_round_and_measure, tiles), (_correct, min(tiles, LANES))):
            kernel[programs, count](*addresses, rows, cols, tiles, *constants, num_warps=4, enable_fp_fusion=False)
    return out, amax
