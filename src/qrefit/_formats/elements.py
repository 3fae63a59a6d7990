"""The element types. Values round to nearest, ties to even, saturate, and keep the sign of zero."""

from collections.abc import Callable
from dataclasses import dataclass

import torch


def divide(values: torch.Tensor, divisor: float) -> torch.Tensor:
    """IEEE division. On CUDA, PyTorch would multiply by the reciprocal of a Python number."""
    return values / torch.full_like(values, divisor)


def _encode_e4m3(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-448, 448).to(torch.float8_e4m3fn)


def _encode_e2m1(values: torch.Tensor) -> torch.Tensor:
    size = values.abs().clamp(max=6)
    # The eight magnitudes are 0, 0.5, 1, 1.5 | 2, 3 | 4, 6: three evenly spaced runs.
    index = torch.where(size < 2, (size * 2).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    codes = index.to(torch.uint8) | (values.signbit().to(torch.uint8) << 3)
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def _decode_e2m1(data: torch.Tensor) -> torch.Tensor:
    codes = torch.stack([data & 15, data >> 4], dim=-1).flatten(-2)
    index = (codes & 7).float()
    size = torch.where(index < 4, index / 2, torch.where(index < 6, index - 2, index * 2 - 8))
    return torch.where(codes > 7, -size, size)


@dataclass(frozen=True)
class Element:
    """A small number type, and how float32 values along the last dimension are stored in it."""

    dtype: torch.dtype
    per_byte: int
    mantissa_bits: int
    max_exponent: int
    largest: float
    encode: Callable[[torch.Tensor], torch.Tensor]
    decode: Callable[[torch.Tensor], torch.Tensor]

    def round(self, values: torch.Tensor) -> torch.Tensor:
        """The nearest values of this type, as float32."""
        return self.decode(self.encode(values))

    def carry(self, rule: str) -> int:
        """Added to the bits of a float32 `amax`, this raises its exponent just when `rule` takes the next scale."""
        if rule == "round_up":
            largest_fraction = self.largest / 2**self.max_exponent - 1
            return 2**23 - 1 - int(largest_fraction * 2**23)
        return 1 << (22 - self.mantissa_bits) if rule == "even" else 0

    def scale_exponent(self, amax: torch.Tensor, rule: str) -> torch.Tensor:
        """The exponent of the power-of-two scale for a block, biased by 127, as int32."""
        return (((amax.view(torch.int32) + self.carry(rule)) >> 23) - self.max_exponent).clamp(min=0)


def power_of_two(exponent: torch.Tensor) -> torch.Tensor:
    """Exactly `2 ** (exponent - 127)` as float32, for exponents from 0 to 254."""
    return (exponent.to(torch.int32) << 23).clamp(min=1 << 22).view(torch.float32)


E4M3 = Element(torch.float8_e4m3fn, 1, 3, 8, 448.0, _encode_e4m3, torch.Tensor.float)
E2M1 = Element(torch.uint8, 2, 1, 2, 6.0, _encode_e2m1, _decode_e2m1)
