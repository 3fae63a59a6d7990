"""The kernels. One entry point finds a program's tile, and `OP` and `FORMAT` choose at compile time what it does.

Every tensor arrives as an address, whether from the table or, for a single stack, as an argument.
"""

# Triton reads annotations as its own types, so tensors carry none.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from qrefit._formats import fp8, int4, nvfp4
from qrefit._kernels.gpu.elements import (
    INFINITY,
    bits,
    constant,
    decode_e2m1,
    decode_e4m3,
    decode_int4,
    divide,
    divide_by_short,
    encode_e2m1,
    encode_e4m3,
    encode_int4,
    from_bits,
    largest,
    nan_unless_finite,
    narrow,
    power_of_two,
    round_element,
    round_integer,
    widen,
)
from qrefit._kernels.gpu.tiles import find_record, load_rounded, pointer, row_tile, square_tile

FP8_SMALLEST_SCALE = tl.constexpr(fp8.SMALLEST_SCALE)
FP8_SMALLEST_INPUT_AMAX = tl.constexpr(fp8.SMALLEST_INPUT_AMAX)
INT4_LARGEST = tl.constexpr(int4.LARGEST)
INT4_SMALLEST_SCALE = tl.constexpr(int4.SMALLEST_SCALE)
NVFP4_SMALLEST_SCALE = tl.constexpr(nvfp4.SMALLEST_SCALE)
NVFP4_SMALLEST_GLOBAL_SCALE = tl.constexpr(nvfp4.SMALLEST_GLOBAL_SCALE)


@triton.jit
def _exponent(amax, CARRY: tl.constexpr, FP4: tl.constexpr):
    return tl.maximum(((bits(amax) + CARRY) >> 23) - (2 if FP4 else 8), 0)


@triton.jit
def _report(amax, fault, tag):
    if amax >= INFINITY:
        tl.atomic_min(pointer(fault, tl.int32, 4), tag.to(tl.int32), sem="relaxed")


@triton.jit
def _square(
    source, tile, matrix, rows, cols, row_stride, col_stride, data, scale, fault, tag,
    OP: tl.constexpr, CARRY: tl.constexpr, DTYPE: tl.constexpr, HEIGHT: tl.constexpr, NATIVE: tl.constexpr,
):  # fmt: skip
    """One block of an FP8 weight."""
    mask, offsets, target = square_tile(tile, rows, cols, row_stride, col_stride, HEIGHT)
    scale = pointer(scale, tl.float32, 4) + (matrix * tl.cdiv(rows, 128) * tl.cdiv(cols, 128) + tile)
    start = matrix * rows * cols
    if OP == "dequantize":
        values = decode_e4m3(tl.load(source + offsets, mask=mask), NATIVE) * tl.load(scale)
    else:
        x = load_rounded(source + offsets, mask, DTYPE, NATIVE)
        amax = largest(x, None, NATIVE)
        if CARRY < 0:
            size = tl.maximum(tl.div_rn(amax, constant(448.0)), constant(FP8_SMALLEST_SCALE))
            x = divide(x, size, NATIVE)
        else:
            exponent = tl.maximum(_exponent(amax, CARRY, False), 1)
            size = power_of_two(exponent)
            x *= power_of_two(254 - exponent)
        if OP == "fake":
            values = round_element(x, False, NATIVE) * nan_unless_finite(size, amax)
    if OP == "quantize":
        tl.store(pointer(data + start, tl.uint8, 1 if HEIGHT else 8) + target, encode_e4m3(x, NATIVE), mask=mask)
        tl.store(scale, size)
        _report(bits(amax), fault, tag)
    else:
        out = pointer(data + start * (DTYPE.primitive_bitwidth // 8), DTYPE, 2 if HEIGHT else 16)
        tl.store(out + target, narrow(values, DTYPE, NATIVE), mask=mask)


@triton.jit
def _store_elements(data, x, power, block, exists, target, FP4: tl.constexpr, NATIVE: tl.constexpr):
    # Promising no more alignment than one thread's share keeps the results in the threads that computed them.
    if FP4:
        WORDS: tl.constexpr = x.shape[1] // 8
        words = pointer(data, tl.int32, 4) + (block[:, None] * WORDS + tl.arange(0, WORDS)[None, :])
        tl.store(words, encode_e2m1(x, power, NATIVE), mask=exists[:, None])
    else:
        tl.store(pointer(data, tl.uint8, 8) + target, encode_e4m3(x * power, NATIVE), mask=exists[:, None])


@triton.jit
def _fp8_input(x, amax, CARRY: tl.constexpr, NATIVE: tl.constexpr):
    floored = tl.maximum(amax, FP8_SMALLEST_INPUT_AMAX)
    if CARRY < 0:
        size = floored * (1 / 448)
        multiplier = tl.div_rn(constant(448.0), floored)
    else:
        exponent = _exponent(floored, CARRY, False)
        size = power_of_two(exponent)
        multiplier = power_of_two(254 - exponent)
    return round_element(x * multiplier[:, None], False, NATIVE) * nan_unless_finite(size, amax)[:, None]


@triton.jit
def nvfp4_input(x, amax, outer, NATIVE: tl.constexpr):
    """`[blocks, 16]` activations rounded, given each block's largest magnitude and static scale."""
    outer = tl.maximum(outer, NVFP4_SMALLEST_GLOBAL_SCALE, propagate_nan=tl.PropagateNan.ALL)
    size = round_element((amax * (1 / 6)) * tl.div_rn(constant(1.0), outer), False, NATIVE)
    multiplier = tl.where(size == 0, 0.0, tl.div_rn(constant(1.0), tl.where(size == 0, 1.0, size) * outer))
    values = round_element(x * multiplier[:, None], True, NATIVE)
    return values * nan_unless_finite(size, amax)[:, None] * outer[:, None]


@triton.jit
def nvfp4_scaled(x, amax, matrix_amax, NATIVE: tl.constexpr):
    """`[blocks, 16]` weights divided by their scales; the blocks' scales as codes and as values; the global scale."""
    outer = tl.div_rn(matrix_amax, constant(448.0 * 6))
    outer = tl.maximum(outer, NVFP4_SMALLEST_GLOBAL_SCALE, propagate_nan=tl.PropagateNan.ALL)
    # The upper bound changes no result, and keeps `divide` finite when a given amax is too small.
    sixth = tl.minimum(divide_by_short(amax, constant(6.0), NATIVE), outer * 512.0)
    code = encode_e4m3(tl.maximum(divide(sixth, outer, NATIVE), NVFP4_SMALLEST_SCALE), NATIVE)
    size = decode_e4m3(code, NATIVE)
    return x * divide_by_short(tl.div_rn(constant(1.0), outer), size, NATIVE)[:, None], code, size, outer


@triton.jit
def _groups(
    source, tile, matrix, rows, cols, row_stride, col_stride, data, scale, fault, tag,
    OP: tl.constexpr, DTYPE: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, HEIGHT: tl.constexpr,
    NATIVE: tl.constexpr,
):  # fmt: skip
    """One tile of an INT4 weight."""
    first, block, exists, mask, offsets, target = row_tile(
        tile, rows, cols, row_stride, col_stride, WIDTH, SIZE, HEIGHT
    )
    start = matrix * rows * cols
    scale = pointer(scale + 2 * (start // WIDTH + first), tl.bfloat16, 2) + block
    WORDS: tl.constexpr = WIDTH // 8
    words = first * WORDS + (block[:, None] * WORDS + tl.arange(0, WORDS)[None, :])
    if OP == "dequantize":
        values = decode_int4(tl.load(source + words, mask=exists[:, None]))
        values *= widen(tl.load(scale, mask=exists))[:, None]
    else:
        x = load_rounded(source + offsets, mask, DTYPE, NATIVE)
        amax = largest(x, 1, NATIVE)
        size = divide_by_short(amax, constant(INT4_LARGEST), NATIVE)
        code = narrow(tl.maximum(size, INT4_SMALLEST_SCALE), tl.bfloat16, NATIVE)
        x = divide_by_short(x, widen(code)[:, None], NATIVE)
        if OP == "fake":
            values = round_integer(x) * nan_unless_finite(widen(code), amax)[:, None]
    if OP == "quantize":
        tl.store(pointer(data + start // 2, tl.int32, 4) + words, encode_int4(x), mask=exists[:, None])
        tl.store(scale, code, mask=exists)
        _report(tl.max(bits(amax), 0), fault, tag)
    else:
        out = pointer(data + start * (DTYPE.primitive_bitwidth // 8), DTYPE, 2 if HEIGHT else 16)
        tl.store(out + target, narrow(values, DTYPE, NATIVE), mask=mask)


@triton.jit
def _rows(
    source, tile, matrix, rows, cols, row_stride, col_stride, data, scale, global_scale, amax_slot, fault, tag,
    OP: tl.constexpr, FORMAT: tl.constexpr, CARRY: tl.constexpr, AT_ZERO: tl.constexpr, DTYPE: tl.constexpr,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, HEIGHT: tl.constexpr, NATIVE: tl.constexpr,
):  # fmt: skip
    """One tile of blocks that lie within rows."""
    FP4: tl.constexpr = FORMAT == "mxfp4" or FORMAT == "nvfp4"
    first, block, exists, mask, offsets, target = row_tile(
        tile, rows, cols, row_stride, col_stride, WIDTH, SIZE, HEIGHT
    )
    start = matrix * rows * cols
    scale = pointer(scale + start // WIDTH + first, tl.uint8, 1) + block
    global_scale = pointer(global_scale, tl.float32, 4) + matrix

    if OP == "dequantize":
        if FP4:
            WORDS: tl.constexpr = WIDTH // 8
            words = source + first * WORDS + (block[:, None] * WORDS + tl.arange(0, WORDS)[None, :])
            values = decode_e2m1(tl.load(words, mask=exists[:, None]))
        else:
            values = decode_e4m3(tl.load(source + offsets, mask=mask), NATIVE)
        code = tl.load(scale, mask=exists)
        if FORMAT == "nvfp4":
            values = values * decode_e4m3(code, NATIVE)[:, None] * tl.load(global_scale)
        else:
            values *= power_of_two(code.to(tl.int32))[:, None]
    else:
        x = load_rounded(source + offsets, mask, DTYPE, NATIVE)
        if OP == "measure" or OP == "copy":
            amax = largest(x, None, NATIVE)
            values = x
        else:
            amax = largest(x, 1, NATIVE)

    if OP == "measure":
        # Magnitudes are ordered as their bits are, with NaN above all.
        tl.atomic_max(pointer(amax_slot, tl.int32, 4) + matrix, bits(amax), sem="relaxed")
    elif OP == "copy":
        _report(bits(amax), fault, tag)
    elif OP == "input" and FORMAT != "nvfp4":
        values = _fp8_input(x, amax, CARRY, NATIVE)
    elif OP == "input":
        # `tag` is the stride of the static scales, which lie at `amax_slot`, one for each row.
        per_row = cols // WIDTH
        row = first // per_row + ((first % per_row).to(block.dtype) + block) // per_row.to(block.dtype)
        outer = tl.load(pointer(amax_slot, tl.float32, 4) + row * tag, mask=exists, other=1.0)
        values = nvfp4_input(x, amax, outer, NATIVE)
    elif OP != "dequantize":
        if FORMAT == "nvfp4":
            x, code, size, outer = nvfp4_scaled(x, amax, tl.load(pointer(amax_slot, tl.float32, 4) + matrix), NATIVE)
            power = constant(1.0)
        else:
            exponent = _exponent(amax, CARRY, FP4)
            code = exponent.to(tl.uint8)
            size = power_of_two(exponent)
            power = from_bits((254 - tl.where(exponent == 0, AT_ZERO, exponent)) << 23)[:, None]
        if OP == "quantize":
            _store_elements(data + (start // 2 if FP4 else start), x, power, first + block, exists, target, FP4, NATIVE)
            tl.store(scale, code, mask=exists)
            if FORMAT == "nvfp4":
                tl.store(global_scale, outer, mask=tile == 0)
            _report(tl.max(bits(amax), 0), fault, tag)
        else:
            values = round_element(x * power, FP4, NATIVE) * nan_unless_finite(size, amax)[:, None]
            if FORMAT == "nvfp4":
                values *= outer

    if OP != "measure" and OP != "quantize":
        out = pointer(data + start * (DTYPE.primitive_bitwidth // 8), DTYPE, 2 if HEIGHT else 16)
        tl.store(out + target, narrow(values, DTYPE, NATIVE), mask=mask)


SCALARS = [
    "table", "runs", "fault", "source", "step", "tiles", "rows", "cols", "row_stride", "col_stride",
    "data", "scale", "global_scale", "amax_slot", "tag",
]  # fmt: skip


@triton.jit(do_not_specialize=SCALARS)
def process(
    table: tl.int64, runs: tl.int32, fault: tl.int64, source: tl.int64, step: tl.int64, tiles: tl.int32,
    rows: tl.int64, cols: tl.int64, row_stride: tl.int64, col_stride: tl.int64,
    data: tl.int64, scale: tl.int64, global_scale: tl.int64, amax_slot: tl.int64, tag: tl.int64,
    TABLE: tl.constexpr, OP: tl.constexpr, FORMAT: tl.constexpr, CARRY: tl.constexpr, AT_ZERO: tl.constexpr,
    SOURCE: tl.constexpr, DTYPE: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, HEIGHT: tl.constexpr,
    NATIVE: tl.constexpr,
):  # fmt: skip
    """Work on one tile. With `TABLE`, the arguments from `source` on come from the tile's record.

    `CARRY` is the scale rule as `Element.carry` gives it, or -1 for `amax`. `AT_ZERO` is the MX scale byte that
    elements are divided by when the real one is 0. `WIDTH` is that of a block, or 0 for FP8's square ones.
    """
    tile = tl.program_id(0)
    if TABLE:
        records = pointer(table.to(tl.int64), tl.int64, 8)
        record = find_record(records, runs)
        tile -= tl.load(record).to(tl.int32)
        source, tiles = tl.load(record + 1), tl.load(record + 2).to(tl.int32)
        rows, cols = tl.load(record + 3), tl.load(record + 4)
        row_stride, col_stride = tl.load(record + 5), tl.load(record + 6)
        data, scale, global_scale = tl.load(record + 7), tl.load(record + 8), tl.load(record + 9)
        amax_slot, tag = tl.load(record + 10), tl.load(record + 11)
    index = (tile.to(tl.uint32) // tiles.to(tl.uint32)).to(tl.int32)
    tile -= index * tiles
    matrix = index.to(tl.int64)
    address = tl.load(records + source + matrix) if TABLE else source + matrix * step
    if HEIGHT:
        values = pointer(address, SOURCE, 1)
    else:
        values = pointer(address, SOURCE, (4 if tl.int32 == SOURCE else 8) if OP == "dequantize" else 16)
    # The interpreter types an argument by its value.
    rows, cols, fault = rows.to(tl.int64), cols.to(tl.int64), fault.to(tl.int64)
    scale, global_scale = scale.to(tl.int64), global_scale.to(tl.int64)
    if WIDTH == 0:
        _square(
            values, tile, matrix, rows, cols, row_stride, col_stride, data, scale, fault, tag + matrix,
            OP, CARRY, DTYPE, HEIGHT, NATIVE,
        )  # fmt: skip
    elif FORMAT == "int4":
        _groups(
            values, tile, matrix, rows, cols, row_stride, col_stride, data, scale, fault, tag + matrix,
            OP, DTYPE, WIDTH, SIZE, HEIGHT, NATIVE,
        )  # fmt: skip
    else:
        _rows(
            values, tile, matrix, rows, cols, row_stride, col_stride, data, scale, global_scale, amax_slot, fault,
            tag + matrix, OP, FORMAT, CARRY, AT_ZERO, DTYPE, WIDTH, SIZE, HEIGHT, NATIVE,
        )  # fmt: skip
