"""The kernels, as LLVM functions that work through a range of tiles of one run of contiguous matrices."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from llvmlite import ir

from qrefit._formats import FORMATS, fp8, nvfp4
from qrefit._formats.elements import E2M1, E4M3
from qrefit._kernels.cpu.elements import (
    load_elements,
    load_values,
    magnitude,
    nan_unless_finite,
    power_of_two,
    round_element,
    store_elements,
    store_values,
)
from qrefit._kernels.cpu.vectors import F32, I8, I32, I64, Value, fold, repeat
from qrefit._kernels.steps import Step

FLAT_TILE = 16384
# FP8 reads a tile twice, row by row: wide enough for the prefetcher, and small enough to stay in the cache.
FP8_TILE_BLOCKS = 8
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
        return math.gcd(cols, 16)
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
    scratch = Value(builder, builder.ptrtoint(builder.alloca(ir.ArrayType(I32, 2 * FP8_TILE_BLOCKS)), I64))

    def each_tile(index: Value) -> None:
        matrix = index // args.tiles
        tile = _Tile(step, source, lanes, args, matrix, index - matrix * args.tiles)
        (args.peaks + index * 4).store(tile.fp8(scratch) if step.format == "fp8" else tile.flat())

    repeat(args.begin, args.end, 1, each_tile)
    builder.ret_void()
    return str(module)


class _Tile:
    """Emits the work on one tile. Positions count elements from the start of its matrix."""

    def __init__(self, step: Step, source: torch.dtype, lanes: int, args: Arguments, matrix: Value, tile: Value):
        self.step, self.source, self.lanes, self.args, self.matrix, self.tile = step, source, lanes, args, matrix, tile
        self.element = FORMATS[step.format].element if step.format else E4M3
        self.address = (args.addresses + matrix * 8).load(I64)
        self.start = matrix * args.rows * args.cols
        self.zero, self.no_peak = tile.like(0), tile.like(0, I32)

    def flat(self) -> Value:
        """A tile of consecutive elements, one block a turn. Returns its peak."""
        first = self.tile * FLAT_TILE
        stop = (first + FLAT_TILE).min(self.args.rows * self.args.cols)
        if not self.step.format:
            return fold(first, stop, self.lanes, self.no_peak.spread(self.lanes), self._scan).largest_lane()
        if self.step.op == "dequantize":
            repeat(first, stop, self.lanes, self._dequantize_block)
            return self.no_peak
        if self.step.format != "nvfp4":
            block = self._mx_block
        else:
            block = self._nvfp4_input_block if self.step.op == "input" else self._nvfp4_blocks()

        def turn(position: Value, peak: Value) -> Value:
            x = self._load(position)
            amax = magnitude(x).largest_lane()
            block(position, x, amax)
            return peak.max(amax)

        return fold(first, stop, self.lanes, self.no_peak, turn)

    def fp8(self, scratch: Value) -> Value:
        """A row of FP8 blocks. `scratch` holds two words for each: its amax, and then its two factors."""
        args, step, height = self.args, self.step, _fp8_height(self.step)
        across, per_row = (args.cols + (FP8_TILE_COLS - 1)) // FP8_TILE_COLS, (args.cols + 127) // 128
        strip = self.tile // across
        top, left = strip * height, (self.tile - strip * across) * FP8_TILE_COLS
        blocks = (per_row - left // 128).min(FP8_TILE_BLOCKS)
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
            slot = scratch + block * 8
            slot.store(fold(first, stop, self.lanes, slot.load(I32).spread(self.lanes), self._scan).largest_lane())

        def choose_scale(block: Value, peak: Value) -> Value:
            slot = scratch + block * 8
            amax = slot.load(I32)
            size, factor = self._fp8_factors(amax)
            if step.op == "quantize":
                (scales + block * 4).store(size)
            slot.store(nan_unless_finite(size, amax))
            (slot + 4).store(factor)
            return peak.max(amax)

        def convert(block: Value, first: Value, stop: Value) -> None:
            size, factor = (scratch + block * 8).load(F32), (scratch + block * 8 + 4).load(F32)
            divides = step.carry < 0 and step.op != "input"

            def turn(position: Value) -> None:
                x = self._load(position)
                self._finish(position, x / factor if divides else x * factor, size)

            repeat(first, stop, self.lanes, turn)

        if step.op == "dequantize":
            each_span(dequantize)
            return self.no_peak
        scratch.store(self.no_peak.spread(2 * FP8_TILE_BLOCKS))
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
        x = self._load(position)
        if self.step.op == "copy":
            self._store(position, x)
        return peaks.max(magnitude(x))

    def _mx_block(self, position: Value, x: Value, amax: Value) -> None:
        exponent = self._exponent(amax)
        if self.step.op == "quantize":
            self._scale_address(position).store(exponent.cast("trunc", I8))
        divisor = (exponent < 1).where(exponent.like(self.step.at_zero), exponent)
        multiplier = ((exponent.like(254) - divisor) << 23).as_float()
        self._finish(position, x * multiplier, nan_unless_finite(power_of_two(exponent), amax))

    def _nvfp4_blocks(self) -> Callable[[Value, Value, Value], None]:
        outer = ((self.args.amax + self.matrix * 4).load(F32) / (448 * 6)).max(nvfp4.SMALLEST_GLOBAL_SCALE)
        inverse = 1 / outer
        if self.step.op == "quantize":
            (self.args.global_scale + self.matrix * 4).store(outer)

        def block(position: Value, x: Value, amax: Value) -> None:
            wanted = (amax.as_float() / 6 / outer).max(nvfp4.SMALLEST_SCALE)
            size = round_element(wanted, E4M3)
            if self.step.op == "quantize":
                store_elements(self._scale_address(position), wanted, E4M3)
            self._finish(position, x * (inverse / size), nan_unless_finite(size, amax), outer)

        return block

    def _nvfp4_input_block(self, position: Value, x: Value, amax: Value) -> None:
        static = self.args.amax + position // self.args.cols * self.args.tag * 4
        outer = static.load(F32).max(nvfp4.SMALLEST_GLOBAL_SCALE)
        size = round_element(amax.as_float() * (1 / 6) * (1 / outer), E4M3)
        multiplier = (size.like(0) < size).where(1 / (size * outer), 0)
        self._store(position, round_element(x * multiplier, E2M1) * nan_unless_finite(size, amax) * outer)

    def _dequantize_block(self, position: Value) -> None:
        values, scale = self._load_elements(position), self._scale_address(position)
        if self.step.format == "nvfp4":
            values = values * load_elements(scale, 0, E4M3) * (self.args.global_scale + self.matrix * 4).load(F32)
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
        return self.args.scale + (self.start + position) // self.lanes

    def _load(self, position: Value) -> Value:
        return load_values(self.address + position * self.source.itemsize, self.lanes, self.source, self.step.dtype)

    def _load_elements(self, position: Value) -> Value:
        return load_elements(self.address + position // self.element.per_byte, self.lanes, self.element)

    def _store(self, position: Value, values: Value) -> None:
        store_values(self.args.data + (self.start + position) * self.step.dtype.itemsize, values, self.step.dtype)
