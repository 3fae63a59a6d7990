"""Which part of which matrix a program works on.

A launch has one program for each tile of each matrix. Its table holds a record for each run of equal matrices, then
one address for each matrix. Offsets between tiles have 64 bits.
"""

# Triton reads annotations as its own types, so tensors carry none.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from qrefit._kernels.gpu.elements import narrow, widen

RECORD = tl.constexpr(12)


@triton.jit
def find_record(table, runs):
    """The last record whose first tile, its first field, is not after this program."""
    low = tl.zeros((), tl.int32)
    size = runs
    while size > 1:
        half = size >> 1
        low = tl.where(tl.load(table + (low + half) * RECORD) <= tl.program_id(0), low + half, low)
        size -= half
    return table + low * RECORD


@triton.jit
def pointer(address, DTYPE: tl.constexpr, ALIGNMENT: tl.constexpr):
    return tl.multiple_of(address.to(tl.pointer_type(DTYPE)), ALIGNMENT)


@triton.jit
def load_rounded(pointers, mask, DTYPE: tl.constexpr, NATIVE: tl.constexpr):
    """Values rounded to `DTYPE`, as float32."""
    x = tl.load(pointers, mask=mask, other=0.0)
    if x.dtype != DTYPE:
        x = narrow(widen(x), DTYPE, NATIVE)
    return widen(x)


@triton.jit
def row_tile(tile, rows, cols, row_stride, col_stride, WIDTH: tl.constexpr, SIZE: tl.constexpr, HEIGHT: tl.constexpr):
    """A tile of `SIZE` elements as `[blocks, WIDTH]`, where a block is part of a row.

    With `HEIGHT` 0 the matrix is contiguous and a whole number of blocks, and the tile is simply the next elements.
    Otherwise it spans `HEIGHT` rows, so that a transposed source is still read in whole cache lines.

    Returns the index of the tile's first block and each block's index from there, which blocks and which elements
    exist, and the elements' offsets in the source and in a contiguous result.
    """
    BLOCKS: tl.constexpr = SIZE // WIDTH
    block = tl.arange(0, BLOCKS)
    lane = tl.arange(0, WIDTH)[None, :]
    if HEIGHT == 0:
        first = tile.to(tl.int64) * BLOCKS
        exists = block < tl.minimum((rows * cols) // WIDTH - first, BLOCKS).to(tl.int32)
        mask = exists[:, None]
        source = first * WIDTH + (block[:, None] * WIDTH + lane)
        target = source
    else:
        ACROSS: tl.constexpr = BLOCKS // HEIGHT
        per_row = tl.cdiv(cols, WIDTH)
        across = tl.cdiv(per_row, ACROSS).to(tl.int32)
        row = (tile // across).to(tl.int64) * HEIGHT + block // ACROSS
        column = (tile % across).to(tl.int64) * ACROSS + block % ACROSS
        first = tl.zeros((), tl.int64)
        block = row * per_row + column
        exists = (row < rows) & (column < per_row)
        col = column[:, None] * WIDTH + lane
        mask = exists[:, None] & (col < cols)
        source = row[:, None] * row_stride + col * col_stride
        target = row[:, None] * cols + col
    return first, block, exists, mask, source, target


@triton.jit
def square_tile(tile, rows, cols, row_stride, col_stride, HEIGHT: tl.constexpr):
    """Block number `tile` of a matrix in blocks of 128 x 128: which elements exist, and their two offsets."""
    across = tl.cdiv(cols, 128).to(tl.int32)
    row = (tile // across).to(tl.int64) * 128 + tl.arange(0, 128)[:, None]
    col = (tile % across).to(tl.int64) * 128 + tl.arange(0, 128)[None, :]
    if HEIGHT == 0:
        cols = (cols >> 3) << 3  # Changes nothing, but proves the alignment that wide accesses need.
        source = row * cols + col
    else:
        source = row * row_stride + col * col_stride
    return (row < rows) & (col < cols), source, row * cols + col
