"""Block FP8: E4M3 elements, and a float32 scale for each 128 x 128 block."""

import torch

from qrefit._formats.elements import E4M3, divide, power_of_two
from qrefit._formats.format import Format, QuantizedTensor, block_amax, from_blocks, per_block, spread_nan, to_blocks

SMALLEST_SCALE = 2.0**-126
SMALLEST_INPUT_AMAX = 1e-10  # As in SGLang's per-token-group kernels.


def round_groups(x: torch.Tensor, width: int, rule: str | None) -> torch.Tensor:
    """Activations as block FP8 kernels round them, with a scale for each `width` values of a token."""
    rows = x.unsqueeze(-2)
    blocks = to_blocks(rows, (1, width))
    largest = block_amax(blocks).clamp(min=SMALLEST_INPUT_AMAX)
    if rule == "round_up":
        scale = power_of_two(E4M3.scale_exponent(largest, rule))
        multiplier = 1 / scale
    else:
        scale, multiplier = largest * (1 / 448), torch.full_like(largest, 448) / largest
    values = E4M3.round(blocks * per_block(multiplier)) * per_block(scale)
    return from_blocks(spread_nan(values, largest), rows.shape).squeeze(-2).to(x.dtype)


class BlockFP8(Format):
    """The scale is `amax / 448`, or the next power of two under the rule `round_up`."""

    def quantize(self, weight: torch.Tensor, rule: str, amax: torch.Tensor | None = None) -> QuantizedTensor:
        blocks = to_blocks(weight, self.block)
        largest = block_amax(blocks)
        scale = power_of_two(E4M3.scale_exponent(largest, rule)) if rule == "round_up" else divide(largest, 448)
        scale = scale.clamp(min=SMALLEST_SCALE)
        return QuantizedTensor(self.name, E4M3.encode(from_blocks(blocks / per_block(scale), weight.shape)), scale)

    def dequantize(self, quantized: QuantizedTensor) -> torch.Tensor:
        return from_blocks(to_blocks(quantized.data, self.block) * per_block(quantized.scale), quantized.data.shape)

    def fake_quantize_input(
        self, x: torch.Tensor, input_scale: torch.Tensor | float | None = None, rule: str | None = None
    ) -> torch.Tensor:
        return round_groups(x, self.block[1], rule)


FP8 = BlockFP8(
    "fp8",
    E4M3,
    block=(128, 128),
    scale_dtype=torch.float32,
    rules=("amax", "round_up"),
    ragged=True,
    has_kernels=True,
    on_block_fp8_kernels=True,
    spellings=("native",),
)
