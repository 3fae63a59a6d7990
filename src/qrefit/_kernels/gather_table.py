"""The table by which `gather` rearranges bytes."""

from typing import NamedTuple

import torch

IN_ORDER = tuple(range(8))


class Gather(NamedTuple):
    """One rearrangement of bytes, for each of many equal blocks.

    Byte `k` of a block's output word `w` is `values[block[table[k, w]]]`, or `~table[k, w]` if that is negative.

    Nibble `n` of the word is then taken from its nibble `nibbles[n]`.
    """

    blocks: int
    table: torch.Tensor  # int32 [4, words]
    values: torch.Tensor | None = None  # uint8 [256]. None leaves bytes as they are.
    nibbles: tuple[int, ...] = IN_ORDER
