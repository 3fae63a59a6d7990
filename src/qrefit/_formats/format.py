"""What all formats share: blocks, shapes, scale rules, and the quantized tensor."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from qrefit._errors import RecipeError
from qrefit._formats.elements import Element
from qrefit._storage import check_memory


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """A matrix, or a batch of matrices, in one of the number formats.

    `data` is float8_e4m3fn, or uint8 with two 4-bit elements a byte. `scale` has one entry a block. `global_scale` has
    the batch's shape in NVFP4, and is None otherwise. Both scales are multipliers on dequantization.
    """

    format: str
    data: torch.Tensor
    scale: torch.Tensor
    global_scale: torch.Tensor | None = None

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The values that this stands for, computed in float32 and then rounded to `dtype`."""
        self._check_memory()
        return get_format(self.format).dequantize(self).to(dtype)

    def _check_memory(self) -> None:
        for name in ("data", "scale", "global_scale"):
            if (part := getattr(self, name)) is not None and not part.is_meta:
                check_memory(part, f"The quantized tensor's `{name}`")


@dataclass(frozen=True, eq=False)
class Scheme:
    """How the compressed-tensors library spells a format. `weights` and `activations` go into a configuration group."""

    storage: str
    weight_name: str
    weights: Mapping[str, Any]
    activations: Mapping[str, Any] | None
    in_words: bool = False  # The codes are stored as int32, beside a `weight_shape`.


@dataclass(frozen=True)
class Format(ABC):
    """A number format, defined in plain PyTorch, with all that the rest of qrefit needs to know of it."""

    name: str
    element: Element
    block: tuple[int, int]
    scale_dtype: torch.dtype
    rules: tuple[str, ...]  # The first is the default.
    has_global: bool = False  # Whether fused matrices share one more scale, and their input has a static one.
    ragged: bool = False  # Whether blocks at the edges may be cut short.
    has_kernels: bool = False  # Whether `_kernels` has compiled code for it, which must give the same bytes.
    on_block_fp8_kernels: bool = False  # Whether those can serve it. They give activations float32 scales.
    scheme: Scheme | None = None
    spellings: tuple[str, ...] = ()  # Its other spellings in checkpoints: `native`, `modelopt`.
    weight_only: bool = False  # Whether every kernel for it leaves activations alone.
    variant_of: str | None = None  # For formats that differ only in their blocks' width, the name that all go by.

    @property
    def family(self) -> str:
        """Its name in a recipe, whose `group_size` tells variants apart."""
        return self.variant_of or self.name

    @property
    def data_dtype(self) -> torch.dtype:
        return self.element.dtype

    def fits(self, rows: int, cols: int) -> bool:
        return self.ragged or (rows % self.block[0] == 0 and cols % self.block[1] == 0)

    def data_shape(self, rows: int, cols: int) -> tuple[int, int]:
        return rows, cols // self.element.per_byte

    def scale_shape(self, rows: int, cols: int) -> tuple[int, int]:
        return -(-rows // self.block[0]), -(-cols // self.block[1])

    def rule(self, requested: str | None) -> str:
        """The scale rule's own spelling, or the default for None."""
        if requested is None:
            return self.rules[0]
        if not isinstance(requested, str) or requested.lower() not in self.rules:
            raise RecipeError(
                f"{self.name} has no scale rule {requested!r}. Use {' or '.join(self.rules)}, or leave it unset."
            )
        return requested.lower()

    @abstractmethod
    def quantize(self, weight: torch.Tensor, rule: str, amax: torch.Tensor | None = None) -> QuantizedTensor:
        """Quantize finite `[..., rows, cols]` values. `amax`, one float32 a matrix, sets a shared global scale."""

    @abstractmethod
    def dequantize(self, quantized: QuantizedTensor) -> torch.Tensor:
        """The values as float32."""

    @abstractmethod
    def fake_quantize_input(
        self, x: torch.Tensor, input_scale: torch.Tensor | float | None = None, rule: str | None = None
    ) -> torch.Tensor:
        """Activations `[..., K]` as this format's matrix kernels round them. NaN or infinity turns its block to NaN.

        `input_scale` is NVFP4's static multiplier, one for all rows or one for each. `rule` is the inputs' scale rule.
        """

    def fake_quantize(self, weight: torch.Tensor, rule: str, amax: torch.Tensor | None = None) -> torch.Tensor:
        """Quantize and dequantize, as float32. NaN or infinity turns all values that share its scale to NaN."""
        values = to_blocks(self.dequantize(self.quantize(weight, rule, amax)), self.block)
        return from_blocks(spread_nan(values, block_amax(to_blocks(weight, self.block))), weight.shape)


# By name. The package's `__init__` lists them.
FORMATS: dict[str, Format] = {}


def families() -> list[str]:
    return list(dict.fromkeys(format.family for format in FORMATS.values()))


def get_format(name: str) -> Format:
    """The format of that name, in any letter case."""
    format = FORMATS.get(name.strip().lower()) if isinstance(name, str) else None
    if format is None:
        raise RecipeError(f"{name!r} is not a number format. Use one of {', '.join(FORMATS)}.")
    return format


def to_blocks(matrices: torch.Tensor, block: tuple[int, int]) -> torch.Tensor:
    """`[..., rows, cols]` as float32 `[..., blocks down, block rows, blocks across, block cols]`, padded with zeros."""
    *batch, rows, cols = matrices.shape
    down, across = -(-rows // block[0]), -(-cols // block[1])
    padded = F.pad(matrices.float(), (0, across * block[1] - cols, 0, down * block[0] - rows))
    return padded.reshape(*batch, down, block[0], across, block[1])


def from_blocks(blocks: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """The inverse of `to_blocks`, given the shape without padding."""
    return blocks.flatten(-4, -3).flatten(-2)[..., : shape[-2], : shape[-1]].contiguous()


def block_amax(blocks: torch.Tensor) -> torch.Tensor:
    """The largest magnitude of each block, `[..., blocks down, blocks across]`."""
    return blocks.abs().amax(dim=(-3, -1))


def per_block(scale: torch.Tensor) -> torch.Tensor:
    """One value a block, shaped to multiply the blocks."""
    return scale[..., :, None, :, None]


def spread_nan(blocks: torch.Tensor, amax: torch.Tensor) -> torch.Tensor:
    """NaN for every block whose `amax` is not finite, which saturation would otherwise hide."""
    return torch.where(per_block(amax.isfinite()), blocks, torch.nan)
