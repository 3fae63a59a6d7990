"""Fused, stacked matrices: first in the checkpoint's layout, and after post-processing in a kernel's."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import nn

from qrefit import _kernels
from qrefit._formats import FORMATS, QuantizedTensor
from qrefit._manifest import Entry


def swizzle(scale: torch.Tensor) -> torch.Tensor:
    """`[count, rows, cols]` in the tiles of block-scaled matrix kernels: 128 rows by 4 bytes, interleaved by 32."""
    raw = scale.view(torch.uint8)
    words = F.pad(raw, (0, -raw.shape[2] % 4, 0, -raw.shape[1] % 128)).view(torch.int32)
    return words.unflatten(1, (-1, 4, 32)).permute(0, 1, 4, 3, 2).clone(memory_format=torch.contiguous_format)


def unswizzle(tiles: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The inverse of `swizzle`, with its padding."""
    return tiles.permute(0, 1, 4, 3, 2).clone(memory_format=torch.contiguous_format).flatten(1, 3).view(dtype)


@dataclass
class Method:
    """How a `Packed` is multiplied. As in serving engines, some of what the kernel reads is here, in no parameter."""

    format: str
    input_rule: str | None  # None leaves inputs alone.
    global_scale: torch.Tensor | None = None  # [count, shards]
    input_scale: torch.Tensor | None = None  # One for all shards and all experts: the largest.

    def round_input(self, x: torch.Tensor) -> torch.Tensor:
        if self.input_rule is None:
            return x
        return _kernels.fake_quantize_input(x, FORMATS[self.format], self.input_scale, self.input_rule)


class Packed(nn.Module):
    """The entries of one fusion group, its *shards*, one under another in `[count, rows, cols]` parameters."""

    def __init__(self, entries: Sequence[Entry], device: torch.device) -> None:
        super().__init__()
        first = entries[0]
        self.method = Method(str(first.format), first.input_rule)
        self.processed = False
        self._dtype = first.dtype
        self._parts = {part.name: part for part in first.parts}
        self._rows: dict[str, list[int]] = {}
        for place, part in enumerate(first.parts):
            # A scalar takes one row.
            heights = (entry.parts[place].shape[0] if part.shape else 1 for entry in entries)
            rows = self._rows[part.name] = list(accumulate(heights, initial=0))
            blank = torch.zeros(first.count, rows[-1], *part.shape[1:], dtype=part.dtype, device=device)
            self.register_parameter(part.name, nn.Parameter(blank, requires_grad=False))

    def place(self, part: str, shard: int) -> slice | int:
        """The rows of a blank parameter that take one shard's checkpoint tensor."""
        return slice(*self._rows[part][shard : shard + 2]) if self._parts[part].shape else shard

    def post_process(self) -> None:
        """Replaces every parameter, so the loaders that were attached to them are gone."""
        if self.processed:
            return
        loaded = {name: self.get_parameter(name).data for name in self._parts}
        for name in loaded:
            delattr(self, name)
        self.weight = nn.Parameter(loaded["data"].view(torch.int8), requires_grad=False)
        self.weight_scale = nn.Parameter(swizzle(loaded["scale"]), requires_grad=False)
        if "global_scale" in loaded:
            self.method.global_scale = loaded["global_scale"].clone()
            self.method.input_scale = loaded["input_scale"].amax()
        self.processed = True

    def dequantize(self, members: slice, shards: slice) -> torch.Tensor:
        """These members of adjacent shards of one height, as `[members, rows, cols]` in the model's dtype."""

        def cut(part: str, stack: torch.Tensor) -> torch.Tensor:
            rows = self._rows[part]
            chosen = stack[:, rows[shards.start] : rows[shards.stop], : self._parts[part].shape[1]]
            # Each shard is a matrix of its own: its blocks start at its first row.
            return chosen.unflatten(1, (shards.stop - shards.start, -1))

        data = cut("data", self.weight[members].view(self._parts["data"].dtype))
        scale = cut("scale", unswizzle(self.weight_scale[members], self._parts["scale"].dtype))
        outer = None if self.method.global_scale is None else self.method.global_scale[members, shards]
        return _kernels.dequantize(QuantizedTensor(self.method.format, data, scale, outer), self._dtype).flatten(1, 2)
