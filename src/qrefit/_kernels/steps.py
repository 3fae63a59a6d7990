"""What a compiled kernel is specialized for. The CPU and the GPU share this description."""

import functools
import math
from typing import Literal, NamedTuple

import torch

from qrefit._formats import FORMATS
from qrefit._formats.mx import multiplier_at_zero

Op = Literal["measure", "copy", "quantize", "fake", "input", "dequantize"]


class Step(NamedTuple):
    """One operation on the matrices of a run."""

    op: Op
    dtype: torch.dtype  # What sources are rounded to, and what values are written as.
    format: str = ""
    width: int = 8  # Of a block within a row, or 0 for FP8's square blocks.
    carry: int = -1  # A power-of-two scale rule as `Element.carry` gives it, or -1 for the rule `amax`.
    at_zero: int = 0  # The MX scale byte that elements are divided by when the real one is 0.


@functools.cache
def weight_step(op: Op, dtype: torch.dtype, format: str, rule: str = "amax") -> Step:
    definition = FORMATS[format]
    height, width = definition.block
    carry = -1 if rule == "amax" else definition.element.carry(rule)
    return Step(op, dtype, format, width if height == 1 else 0, carry, 127 - int(math.log2(multiplier_at_zero(rule))))


@functools.cache
def input_step(dtype: torch.dtype, format: str, rule: str | None) -> Step:
    if format in ("mxfp8", "mxfp4") and rule != "amax":
        return weight_step("fake", dtype, "mxfp8", "round_up")
    return weight_step("input", dtype, format, rule or "amax")._replace(width=FORMATS[format].block[1])
