"""Rearranges the bytes of each of many equal blocks by one table. This is the definition; a GPU has a kernel."""

import torch

from qrefit._kernels.backends import has_triton
from qrefit._kernels.gather_table import IN_ORDER, Gather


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
    if has_triton(out.device):
        from qrefit._kernels.gpu.gather import launch_gather

        launch_gather(out, source, gather)
    else:
        gather_in_pytorch(out, source, gather)
