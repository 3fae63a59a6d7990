"""INT4: integers from -7 to 7, and a BF16 scale for each 32 or 128 of a row. Its kernels leave activations alone."""

import torch

from qrefit._formats.elements import Element, divide
from qrefit._formats.format import Format, QuantizedTensor, Scheme, block_amax, from_blocks, per_block, to_blocks

LARGEST = 7.0
ZERO = 8  # The code of 0. Checkpoints from elsewhere may also hold -8, which is code 0.
SMALLEST_SCALE = 2.0**-100  # Of a group of zeros, too.


def _encode(values: torch.Tensor) -> torch.Tensor:
    codes = (values.nan_to_num().round().clamp(-LARGEST, LARGEST) + ZERO).to(torch.uint8)
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def _decode(data: torch.Tensor) -> torch.Tensor:
    return torch.stack([data & 15, data >> 4], dim=-1).flatten(-2).float() - ZERO


INTEGER = Element(torch.uint8, 2, 3, 2, LARGEST, _encode, _decode)


class GroupedInt4(Format):
    """The scale is `amax / 7`, rounded to BF16 before any value is divided by it."""

    def quantize(self, weight: torch.Tensor, rule: str, amax: torch.Tensor | None = None) -> QuantizedTensor:
        blocks = to_blocks(weight, self.block)
        scale = divide(block_amax(blocks), LARGEST).clamp(min=SMALLEST_SCALE).bfloat16()
        data = INTEGER.encode(from_blocks(blocks / per_block(scale.float()), weight.shape))
        return QuantizedTensor(self.name, data, scale)

    def dequantize(self, quantized: QuantizedTensor) -> torch.Tensor:
        values = INTEGER.decode(quantized.data)
        return from_blocks(to_blocks(values, self.block) * per_block(quantized.scale.float()), values.shape)

    def fake_quantize_input(
        self, x: torch.Tensor, input_scale: torch.Tensor | float | None = None, rule: str | None = None
    ) -> torch.Tensor:
        return x


def _in_groups_of(size: int, name: str) -> GroupedInt4:
    weights = {"type": "int", "num_bits": 4, "symmetric": True, "dynamic": False, "strategy": "group"}
    scheme = Scheme("pack-quantized", "weight_packed", weights | {"group_size": size}, None, in_words=True)
    return GroupedInt4(
        name,
        INTEGER,
        block=(1, size),
        scale_dtype=torch.bfloat16,
        rules=("amax",),
        has_kernels=True,
        weight_only=True,
        scheme=scheme,
        variant_of="int4",
    )


INT4, INT4_G128 = _in_groups_of(32, "int4"), _in_groups_of(128, "int4_g128")
