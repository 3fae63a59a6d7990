"""The kernels, as LLVM functions that work through a range of tiles of one run of contiguous matrices."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from llvmlite import ir

from qrefit._formats import FORMATS, fp8, int4, nvfp4
from qrefit._formats.elements import E4M3
from qrefit._kernels.cpu.elements import (
    encode,
    load_elements,
    load_values,
    magnitude,
    nan_unless_finite,
    power_of_two,
    round_element,
    round_to_bf16,
    store_elements,
    store_values,
)
from qrefit._kernels.cpu.vectors import F32, I8, I16, I32, I64, Value, fold, repeat
from qrefit._kernels.jobs import Step

FLAT_TILE = 8192
SCRATCH_ROW = FLAT_TILE // 16 * 4  # Bytes: one word for each block of a tile.
SCRATCH_ROWS = 5
# FP8 reads a tile twice, row by row: wide enough for the prefetcher, and small enough to stay in the cache.
FP8_TILE_BLOCKS = 16
FP8_TILE_COLS = 128 * FP8_TILE_BLOCKS


class Arguments(NamedTuple):
    """A kernel's arguments, all int64. Most are a `Run`'s fields."""

    addresses: Value
    tiles: Value  # In each matrix.
    peaks: Value  # Receives the bits of each tile's largest magnitude.
    rows: Value
    cols: Value
    data: Value
    scale: Value
    global_scale: Value
    amax: Value
    tag: Value
    begin: Value
    end: Value


def lanes_for(step: Step, rows: int, cols: int) -> int:
    """The vector length: a whole block where blocks are short, and else the longest that leaves no remainder."""
    if step.format == "fp8":
        return math.gcd(cols, 32)
    return step.width if step.format else math.gcd(rows * cols, 32)


def tiles_for(step: Step, rows: int, cols: int) -> int:
    if step.format == "fp8":
        return -(-rows // _fp8_height(step)) * -(-cols // FP8_TILE_COLS)
    return -(-rows * cols // FLAT_TILE)


def _fp8_height(step: Step) -> int:
    return 1 if step.op == "input" else 128


def build(step: Step, source: torch.dtype, lanes: int) -> str:
    """The text of a module whose function `kernel` takes `Arguments`."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * len(Arguments._fields)), "kernel")
    function.attributes.add("nounwind")
    builder = ir.IRBuilder(function.append_basic_block())
    args = Arguments(*(Value(builder, argument) for argument in function.args))
    scratch = Value(builder, builder.ptrtoint(builder.alloca(ir.ArrayType(I8, SCRATCH_ROWS * SCRATCH_ROW)), I64))

    def each_tile(index: Value) -> None:
        matrix = index // args.tiles
        tile = _Tile(step, source, lanes, args, matrix, index - matrix * args.tiles)
        (args.peaks + index * 4).store(tile.fp8(scratch) if step.format == "fp8" else tile.flat(scratch))

    repeat(args.begin, args.end, 1, each_tile)
    builder.ret_void()
    return str(module)


def _nvfp4_scales(amax: Value, outer: Value) -> tuple[Value, Value, Value]:
    """What values are multiplied by, the scale, and the scale's byte."""
    wanted = (amax.as_float() / 6 / outer).max(nvfp4.SMALLEST_SCALE)
    size = round_element(wanted, E4M3)
    return (1 / outer) / size, size, encode(wanted, E4M3)


def _nvfp4_input_scales(amax: Value, outer: Value) -> tuple[Value, Value, Value]:
    size = round_element(amax.as_float() * (1 / 6) * (1 / outer), E4M3)
    return (size.like(0) < size).where(1 / (size * outer), 0), size, encode(size, E4M3)


def _int4_scales(amax: Value) -> tuple[Value, Value, Value]:
    """What values are divided by, the scale, and its 16 bits."""
    size = round_to_bf16((amax.as_float() / int4.LARGEST).max(int4.SMALLEST_SCALE))
    return size, size, size.bits() >> 16


class _Tile:
    """Emits the work on one tile. Positions count elements from the start of its matrix."""

    def __init__(self, step: Step, source: torch.dtype, lanes: int, args: Arguments, matrix: Value, tile: Value):
        self.step, self.source, self.lanes, self.args, self.matrix, self.tile = step, source, lanes, args, matrix, tile
        self.element = FORMATS[step.format].element if step.format else E4M3
        self.scale_type = I16 if step.format == "int4" else I8
        self.address = (args.addresses + matrix * 8).load(I64)
        self.start = matrix * args.rows * args.cols
        self.zero, self.no_peak = tile.like(0), tile.like(0, I32)
        # BF16 magnitudes can be compared as they are stored, twice as many at once.
        self.short = source == step.dtype == torch.bfloat16
        self.no_peaks = tile.like(0, I16 if self.short else I32).spread(lanes)

    def flat(self, scratch: Value) -> Value:
        """A tile of consecutive elements. Returns its peak.

        Scales are computed sixteen blocks at a time, between one pass over the blocks and another.
        """
        step, args = self.step, self.args
        first = self.tile * FLAT_TILE
        stop = (first + FLAT_TILE).min(args.rows * args.cols)
        if not step.format:
            return self._peak(fold(first, stop, self.lanes, self.no_peaks, self._scan))
        if step.op == "dequantize":
            repeat(first, stop, self.lanes, self._dequantize_block)
            return self.no_peak

        blocks, outer = (stop - first) // self.lanes, None
        amaxes, statics, multipliers, sizes, codes = (scratch + row * SCRATCH_ROW for row in range(SCRATCH_ROWS))
        has_statics = step.format == "nvfp4" and step.op == "input"
        if step.format == "nvfp4" and not has_statics:
            outer = ((args.amax + self.matrix * 4).load(F32) / (448 * 6)).max(nvfp4.SMALLEST_GLOBAL_SCALE)
            if step.op == "quantize":
                (args.global_scale + self.matrix * 4).store(outer)

        def measure(block: Value, peak: Value) -> Value:
            position = first + block * self.lanes
            amax = self._peak(self._magnitudes(position))
            (amaxes + block * 4).store(amax)
            if has_statics:
                static = (args.amax + position // args.cols * args.tag * 4).load(F32)
                (statics + block * 4).store(static.max(nvfp4.SMALLEST_GLOBAL_SCALE))
            return peak.max(amax)

        def choose_scales(block: Value) -> None:
            amax = (amaxes + block * 4).load(I32, 16)
            if has_statics:
                multiplier, size, code = _nvfp4_input_scales(amax, (statics + block * 4).load(F32, 16))
            elif step.op == "input":
                (size, multiplier), code = self._fp8_factors(amax), amax  # Only quantizing stores a code.
            elif step.format == "int4":
                multiplier, size, code = _int4_scales(amax)
            else:
                multiplier, size, code = self._mx_scales(amax) if outer is None else _nvfp4_scales(amax, outer)
            for row, values in ((multipliers, multiplier), (sizes, nan_unless_finite(size, amax)), (codes, code)):
                (row + block * 4).store(values)

        def convert(block: Value) -> None:
            position, offset = first + block * self.lanes, block * 4
            self._prefetch(position + FLAT_TILE)
            if step.op == "quantize":
                self._scale_address(position).store((codes + offset).load(I32).cast("trunc", self.scale_type))
            x, factor = self._load(position), (multipliers + offset).load(F32)
            scaled = x / factor if step.format == "int4" else x * factor
            second = (statics + offset).load(F32) if has_statics else outer
            self._finish(position, scaled, (sizes + offset).load(F32), second)

        peak = fold(self.zero, blocks, 1, self.no_peak, measure)
        repeat(self.zero, blocks, 16, choose_scales)
        repeat(self.zero, blocks, 1, convert)
        return peak

    def fp8(self, scratch: Value) -> Value:
        """A row of FP8 blocks. Returns its peak."""
        args, step, height = self.args, self.step, _fp8_height(self.step)
        across, per_row = (args.cols + (FP8_TILE_COLS - 1)) // FP8_TILE_COLS, (args.cols + 127) // 128
        strip = self.tile // across
        top, left = strip * height, (self.tile - strip * across) * FP8_TILE_COLS
        blocks = (per_row - left // 128).min(FP8_TILE_BLOCKS)
        to_next = (left + FP8_TILE_COLS < args.cols).where(left.like(FP8_TILE_COLS), args.cols * height - left)
        sizes, factors, peaks = (scratch + row * SCRATCH_ROW for row in range(3))
        scales = args.scale + ((self.matrix * ((args.rows + 127) // 128) + strip) * per_row + left // 128) * 4

        def each_span(body: Callable[[Value, Value, Value], None]) -> None:
            def span(row: Value, block: Value) -> None:
                col, row_start = left + block * 128, row * args.cols
                body(block, row_start + col, row_start + (col + 128).min(args.cols))

            bottom = (top + height).min(args.rows)
            repeat(top, bottom, 1, lambda row: repeat(self.zero, blocks, 1, lambda block: span(row, block)))

        def dequantize(block: Value, first: Value, stop: Value) -> None:
            size = (scales + block * 4).load(F32)
            repeat(first, stop, self.lanes, lambda at: self._store(at, self._load_elements(at) * size))

        def measure(block: Value, first: Value, stop: Value) -> None:
            slot = peaks + block * (4 * self.lanes)
            slot.store(fold(first, stop, self.lanes, slot.load(self.no_peaks.element, self.lanes), self._scan))

        def choose_scale(block: Value, peak: Value) -> Value:
            amax = self._peak((peaks + block * (4 * self.lanes)).load(self.no_peaks.element, self.lanes))
            size, factor = self._fp8_factors(amax)
            if step.op == "quantize":
                (scales + block * 4).store(size)
            (sizes + block * 4).store(nan_unless_finite(size, amax))
            (factors + block * 4).store(factor)
            return peak.max(amax)

        def convert(block: Value, first: Value, stop: Value) -> None:
            size, factor = (sizes + block * 4).load(F32), (factors + block * 4).load(F32)
            divides = step.carry < 0 and step.op != "input"

            def turn(position: Value) -> None:
                self._prefetch(position + to_next)
                x = self._load(position)
                self._finish(position, x / factor if divides else x * factor, size)

            repeat(first, stop, self.lanes, turn)

        if step.op == "dequantize":
            each_span(dequantize)
            return self.no_peak
        repeat(self.zero, blocks, 1, lambda block: (peaks + block * (4 * self.lanes)).store(self.no_peaks))
        each_span(measure)
        peak = fold(self.zero, blocks, 1, self.no_peak, choose_scale)
        each_span(convert)
        return peak

    def _fp8_factors(self, amax: Value) -> tuple[Value, Value]:
        """The scale, and what values are multiplied by; or divided by, for weights under the rule `amax`."""
        largest = amax.as_float().max(fp8.SMALLEST_INPUT_AMAX) if self.step.op == "input" else amax.as_float()
        if self.step.carry >= 0:
            exponent = self._exponent(largest.bits()).max(1)
            return power_of_two(exponent), power_of_two(exponent.like(254) - exponent)
        if self.step.op == "input":
            return largest * (1 / 448), 448 / largest
        size = (largest / 448).max(fp8.SMALLEST_SCALE)
        return size, size

    def _scan(self, position: Value, peaks: Value) -> Value:
        if self.step.op == "copy":
            self._store(position, self._load(position))
        return peaks.max(self._magnitudes(position))

    def _magnitudes(self, position: Value) -> Value:
        if self.short:
            return (self.address + position * 2).load(I16, self.lanes) & 0x7FFF
        return magnitude(self._load(position))

    def _peak(self, magnitudes: Value) -> Value:
        """The largest of `_magnitudes`, as the bits of a float32."""
        largest = magnitudes.largest_lane()
        return largest.cast("zext", I32) << 16 if self.short else largest

    def _mx_scales(self, amax: Value) -> tuple[Value, Value, Value]:
        """What values are multiplied by, the scale, and the scale's byte."""
        exponent = self._exponent(amax)
        divisor = (exponent < 1).where(exponent.like(self.step.at_zero), exponent)
        return ((exponent.like(254) - divisor) << 23).as_float(), power_of_two(exponent), exponent

    def _dequantize_block(self, position: Value) -> None:
        values, scale = self._load_elements(position), self._scale_address(position)
        if self.step.format == "nvfp4":
            values = values * load_elements(scale, 0, E4M3) * (self.args.global_scale + self.matrix * 4).load(F32)
        elif self.step.format == "int4":
            values = values * load_values(scale, 0, torch.bfloat16, torch.bfloat16)
        else:
            values = values * power_of_two(scale.load(I8).cast("zext", I32))
        self._store(position, values)

    def _finish(self, position: Value, scaled: Value, size: Value, outer: Value | None = None) -> None:
        """Store scaled values as elements, or as what those elements stand for."""
        if self.step.op == "quantize":
            store_elements(self.args.data + (self.start + position) // self.element.per_byte, scaled, self.element)
        else:
            values = round_element(scaled, self.element) * size
            self._store(position, values if outer is None else values * outer)

    def _exponent(self, amax: Value) -> Value:
        return (((amax + self.step.carry) >> 23) - self.element.max_exponent).max(0)

    def _scale_address(self, position: Value) -> Value:
        return self.args.scale + (self.start + position) // self.lanes * (self.scale_type.width // 8)

    def _prefetch(self, position: Value) -> None:
        (self.address + position * self.source.itemsize).prefetch()

    def _load(self, position: Value) -> Value:
        return load_values(self.address + position * self.source.itemsize, self.lanes, self.source, self.step.dtype)

    def _load_elements(self, position: Value) -> Value:
        return load_elements(self.address + position // self.element.per_byte, self.lanes, self.element)

    def _store(self, position: Value, values: Value) -> None:
        store_values(self.args.data + (self.start + position) * self.step.dtype.itemsize, values, self.step.dtype)
