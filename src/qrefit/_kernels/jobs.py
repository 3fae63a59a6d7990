"""What a kernel launch is asked to do: runs of equally shaped matrices, and where their bytes go."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

NO_FAULT = 2**31 - 1


class Job(NamedTuple):
    """A run of matrices of one shape, dtype and device. Its outputs lie side by side, matrix after matrix.

    `sources` is one `[count, rows, cols]` tensor with any strides, or a sequence of `[rows, cols]` ones that pass
    `all_ordinary`. A copy job's tensors may have any shape. `data`, `scale` and `global_scale` are byte offsets
    into the output buffer, and multiples of 256.
    """

    sources: torch.Tensor | Sequence[torch.Tensor]
    data: int = 0
    scale: int = 0
    global_scale: int = 0
    # Matrix i takes its global scale from `amax[slot + i]`, so matrices that an engine fuses name the same slot.
    slot: int = 0
    # If matrix i holds NaN or infinity, the fault flag is lowered to `tag + i`.
    tag: int = 0


def new_fault_flag(device: torch.device) -> torch.Tensor:
    """One int32 that stays `NO_FAULT` while all values are finite. Reading it is the only synchronization."""
    return torch.full((1,), NO_FAULT, dtype=torch.int32, device=device)
