"""A list of changed bytes, and the keys of a digest: what `compare` and its GPU kernels share."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import xxhash

DIGEST_WORDS = 1024
Limit = Callable[[int], float]


class Changes(NamedTuple):
    """The bytes in which two buffers differ. Byte `positions[i]` grows by `steps[i]`, modulo 256. Positions rise."""

    positions: torch.Tensor  # int32
    steps: torch.Tensor  # uint8


@functools.cache
def digest_keys(device: torch.device) -> torch.Tensor:
    keys = [xxhash.xxh3_64_intdigest(index.to_bytes(4, "little")) | 1 for index in range(DIGEST_WORDS)]
    return torch.from_numpy(np.array(keys, np.uint64).view(np.int64)).to(device)
