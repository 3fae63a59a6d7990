"""The OCP microscaling formats: a power-of-two scale, stored as an E8M0 byte, for each 32 elements of a row."""

from typing import Any

import torch

from qrefit._formats.elements import E2M1, E4M3, power_of_two
from qrefit._formats.format import Format, QuantizedTensor, Scheme, block_amax, from_blocks, per_block, to_blocks
from qrefit._formats.fp8 import round_groups


def multiplier_at_zero(rule: str) -> float:
    """What elements are multiplied by when the scale byte is 0, which takes a block below 2^-118.

    The scale 2^-127 is subnormal and some hardware flushes it. These are torchao's ways around that.
    """
    return 1.0 if rule == "round_up" else 2.0**126


class Microscaling(Format):
    """The rules `floor`, `round_up` and `even` are torchao's FLOOR, RCEIL and EVEN."""

    def quantize(self, weight: torch.Tensor, rule: str, amax: torch.Tensor | None = None) -> QuantizedTensor:
        blocks = to_blocks(weight, self.block)
        exponent = self.element.scale_exponent(block_amax(blocks), rule)
        multiplier = torch.where(exponent == 0, multiplier_at_zero(rule), power_of_two(254 - exponent))
        data = self.element.encode(from_blocks(blocks * per_block(multiplier), weight.shape))
        return QuantizedTensor(self.name, data, exponent.to(torch.uint8))

    def dequantize(self, quantized: QuantizedTensor) -> torch.Tensor:
        values = self.element.decode(quantized.data)
        return from_blocks(to_blocks(values, self.block) * per_block(power_of_two(quantized.scale)), values.shape)

    def fake_quantize_input(
        self, x: torch.Tensor, input_scale: torch.Tensor | float | None = None, rule: str | None = None
    ) -> torch.Tensor:
        if rule == "amax":  # A block FP8 kernel that is given MXFP8's blocks.
            return round_groups(x, self.block[1], rule)
        # MX kernels take MXFP8 activations with either kind of weight, and always round their scales up.
        return MXFP8.fake_quantize(x.unsqueeze(-2), "round_up").squeeze(-2).to(x.dtype)


_GROUPS: dict[str, Any] = {"type": "float", "symmetric": True, "dynamic": False}
_GROUPS |= {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_INPUTS = _GROUPS | {"num_bits": 8, "dynamic": True}
MXFP8 = Microscaling(
    "mxfp8",
    E4M3,
    block=(1, 32),
    scale_dtype=torch.uint8,
    rules=("round_up", "floor", "even"),
    has_kernels=True,
    on_block_fp8_kernels=True,
    scheme=Scheme("mxfp8-quantized", "weight", _GROUPS | {"num_bits": 8}, _INPUTS),
    spellings=("native",),
)
MXFP4 = Microscaling(
    "mxfp4",
    E2M1,
    block=(1, 32),
    scale_dtype=torch.uint8,
    rules=("even", "floor", "round_up"),
    has_kernels=True,
    scheme=Scheme("mxfp4-pack-quantized", "weight_packed", _GROUPS | {"num_bits": 4}, _INPUTS),
)
