"""Finds the bytes in which two buffers differ, and takes a buffer's digest, on the device that holds them."""

from collections.abc import Sequence

import numpy as np
import torch
import xxhash

from qrefit._kernels.backends import has_triton
from qrefit._kernels.changes import DIGEST_WORDS, Changes, Limit, digest_keys


def _take_in_pytorch(new: torch.Tensor, old: torch.Tensor, most: Limit) -> Changes | None:
    # NumPy finds sparse marks many times faster than PyTorch does on a CPU.
    differs = new != old if new.is_cuda else torch.from_numpy(new.numpy() != old.numpy())
    count = differs.count_nonzero() if new.is_cuda else np.count_nonzero(differs.numpy())
    if count > most(len(new)):
        old.copy_(new)
        return None
    positions = differs.nonzero()[:, 0] if new.is_cuda else torch.from_numpy(np.flatnonzero(differs.numpy()))
    values = new[positions]
    changes = Changes(positions.int(), values - old[positions])
    old[positions] = values
    return changes


def take_changes(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], most: Limit) -> list[Changes | None]:
    """For each pair `(new, old)` of flat uint8 below 2 GiB, makes `old` equal to `new` and says what changed.

    None stands for more changes than `most` allows a pair of that size.
    """
    fast = [has_triton(new.device) and (new.data_ptr() | old.data_ptr() | len(new)) % 4 == 0 for new, old in pairs]
    taken: list[Changes | None] = []
    if any(fast):
        from qrefit._kernels.gpu.compare import launch_changes

        taken = launch_changes([pair for pair, is_fast in zip(pairs, fast, strict=True) if is_fast], most)
    return [
        taken.pop(0) if is_fast else _take_in_pytorch(*pair, most) for pair, is_fast in zip(pairs, fast, strict=True)
    ]


def _block_sums(buffer: torch.Tensor) -> torch.Tensor:
    if has_triton(buffer.device):
        from qrefit._kernels.gpu.compare import launch_block_sums

        return launch_block_sums(buffer)
    words, keys = buffer.cpu().numpy().view(np.uint32), digest_keys(torch.device("cpu")).numpy().view(np.uint64)
    whole = len(words) - len(words) % DIGEST_WORDS
    blocks = [words[:whole].reshape(-1, DIGEST_WORDS), *([words[None, whole:]] if whole < len(words) else [])]
    sums = [np.einsum("ij,j->i", each, keys[: each.shape[1]], dtype=np.uint64) for each in blocks]
    return torch.from_numpy(np.concatenate(sums).view(np.uint8))


def digest(buffer: torch.Tensor) -> str:
    """Of flat uint8 in whole 32-bit words. It guards against accidents, and is the same on every device.

    Each block of words is multiplied with fixed 64-bit keys and summed. So are the sums, and XXH3 takes what is left.
    """
    return xxhash.xxh3_128_hexdigest(_block_sums(_block_sums(buffer)).cpu().numpy().data, seed=len(buffer))
