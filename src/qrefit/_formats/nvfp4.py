"""NVFP4: E2M1 elements, an E4M3 scale for each 16 of a row, and a float32 scale for the whole matrix."""

from typing import Any

import torch

from qrefit._errors import QrefitError
from qrefit._formats.elements import E2M1, E4M3, divide
from qrefit._formats.format import (
    Format,
    QuantizedTensor,
    Scheme,
    block_amax,
    from_blocks,
    per_block,
    spread_nan,
    to_blocks,
)

# The smallest normal E4M3 value, as in torchao. Weight-only kernels re-encode scales and cannot hold a smaller one.
SMALLEST_SCALE = 2.0**-6
# Keeps the reciprocal of both scales together finite.
SMALLEST_GLOBAL_SCALE = 2.0**-116
# The rule of activations whose global scale is not static.
PER_TOKEN = "per_token"


def scale_per_row(x: torch.Tensor, input_scale: torch.Tensor | float | None, rule: str | None = None) -> torch.Tensor:
    """The activations' global scale as a float32 view of shape `x.shape[:-1]`: each token's own, or the static one."""
    if rule == PER_TOKEN:
        return x.detach().abs().amax(-1).float() * (1 / (448 * 6))
    if input_scale is None:
        raise QrefitError("NVFP4 activations need a static input scale. Pass input_scale, which is amax / (448 * 6).")
    if not isinstance(input_scale, torch.Tensor):
        input_scale = torch.full((), input_scale, dtype=torch.float32, device=x.device)
    scale = input_scale.detach().to(x.device, torch.float32)
    return (scale.squeeze(-1) if scale.ndim == x.ndim else scale).expand(x.shape[:-1])


class TwoLevelFP4(Format):
    """The global scale is `amax / (448 * 6)`, and a block's is `block_amax / 6 / global`."""

    def quantize(self, weight: torch.Tensor, rule: str, amax: torch.Tensor | None = None) -> QuantizedTensor:
        blocks = to_blocks(weight, self.block)
        largest = block_amax(blocks)
        if amax is None:
            amax = largest.amax(dim=(-2, -1))
        global_scale = divide(amax.expand(weight.shape[:-2]), 448 * 6).clamp(min=SMALLEST_GLOBAL_SCALE)
        outer = global_scale[..., None, None]
        scale = E4M3.encode((divide(largest, 6) / outer).clamp(min=SMALLEST_SCALE))
        multiplier = (1 / outer) / scale.float()
        data = E2M1.encode(from_blocks(blocks * per_block(multiplier), weight.shape))
        return QuantizedTensor(self.name, data, scale, global_scale)

    def dequantize(self, quantized: QuantizedTensor) -> torch.Tensor:
        assert quantized.global_scale is not None
        values = E2M1.decode(quantized.data)
        # The first product is exact, so the result is rounded once.
        scaled = from_blocks(to_blocks(values, self.block) * per_block(quantized.scale.float()), values.shape)
        return scaled * quantized.global_scale[..., None, None]

    def fake_quantize_input(
        self, x: torch.Tensor, input_scale: torch.Tensor | float | None = None, rule: str | None = None
    ) -> torch.Tensor:
        rows = x.unsqueeze(-2)
        outer = scale_per_row(x, input_scale, rule)[..., None, None].clamp(min=SMALLEST_GLOBAL_SCALE)
        blocks = to_blocks(rows, self.block)
        largest = block_amax(blocks)
        # Unlike a weight's, this scale may be subnormal or zero, and saturates when the static scale is too small.
        scale = E4M3.round((largest * (1 / 6)) * (1 / outer))
        multiplier = torch.where(scale == 0, 0, 1 / (scale * outer))
        values = spread_nan(E2M1.round(blocks * per_block(multiplier)) * per_block(scale), largest)
        return (from_blocks(values, rows.shape) * outer).squeeze(-2).to(x.dtype)


_GROUPS: dict[str, Any] = {"type": "float", "symmetric": True, "dynamic": False, "num_bits": 4}
_GROUPS |= {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
NVFP4 = TwoLevelFP4(
    "nvfp4",
    E2M1,
    block=(1, 16),
    scale_dtype=torch.float8_e4m3fn,
    rules=("amax",),
    has_global=True,
    has_kernels=True,
    scheme=Scheme("nvfp4-pack-quantized", "weight_packed", _GROUPS, _GROUPS | {"dynamic": "local"}),
    spellings=("modelopt",),
)
