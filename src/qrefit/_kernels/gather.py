"""Rearranges the bytes of each of many equal blocks by one table. This is the definition; a GPU has a kernel."""

from typing import NamedTuple

import torch

from qrefit._kernels.backends import launcher

IN_ORDER = tuple(range(8))


class Gather(NamedTuple):
    """Byte `k` of a block's output word `w` is `values[block[table[k, w]]]`, or `~table[k, w]` if that is negative.

    Nibble `n` of the word is then taken from its nibble `nibbles[n]`.
    """

    blocks: int
    table: torch.Tensor  # int32 [4, words]
    values: torch.Tensor | None = None  # uint8 [256]. None leaves bytes as they are.
    nibbles: tuple[int, ...] = IN_ORDER


def gather_in_pytorch(out: torch.Tensor, source: torch.Tensor, gather: Gather) -> None:
    index = gather.table.T.flatten()
    picked = source.view(gather.blocks, -1).index_select(1, index.clamp(min=0))
    if gather.values is not None:
        picked = gather.values[picked.int()]
    picked = torch.where(index < 0, (~index).to(torch.uint8), picked)
    if gather.nibbles != IN_ORDER:
        halves = torch.stack([picked & 15, picked >> 4], -1).view(-1, 8)[:, list(gather.nibbles)]
        picked = halves[:, 0::2] | halves[:, 1::2] << 4
    out.copy_(picked.view(-1))


def gather_into(out: torch.Tensor, source: torch.Tensor, gather: Gather) -> None:
    """`out` and `source` are flat uint8, and do not overlap."""
    if out.is_cuda and launcher("cuda", torch.bfloat16):
        from qrefit._kernels.gpu.gather import launch_gather

        launch_gather(out, source, gather)
    else:
        gather_in_pytorch(out, source, gather)
