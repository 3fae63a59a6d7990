"""Which part of a whole tensor a rank holds. Nothing here communicates."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from qrefit._errors import QrefitError
from qrefit._weights.derived import is_sharded

Span = tuple[int, int]
Spans = tuple[Span, ...]


class Local(NamedTuple):
    """A rank's part of a tensor.

    Along each dimension, `tensor` holds the `spans` of a tensor of `shape`, one after another. None is all of it.
    """

    tensor: torch.Tensor
    shape: torch.Size
    spans: tuple[Spans, ...] | None = None


def chunk(size: int, chunks: int, index: int) -> Span:
    """As `torch.chunk` cuts: the last chunks may be short or empty."""
    length = -(-size // chunks)
    return min(length * index, size), min(length * (index + 1), size)


def _select(spans: Spans, wanted: Sequence[Span]) -> Spans:
    """The spans that lie at the `wanted` places when `spans` are laid end to end."""
    found: list[Span] = []
    for low, high in wanted:
        place = 0
        for start, stop in spans:
            first, last = start + max(low - place, 0), min(start + high - place, stop)
            if first < last:
                found.append((found.pop()[0] if found and found[-1][1] == first else first, last))
            place += stop - start
    return tuple(found)


def _length(spans: Spans) -> int:
    return sum(stop - start for start, stop in spans)


@functools.lru_cache(maxsize=4096)
def _spans(shape: tuple[int, ...], cuts: tuple[tuple[int, int, int, int], ...]) -> tuple[Spans, ...]:
    spans: list[Spans] = [((0, size),) for size in shape]
    for dim, factor, chunks, index in cuts:
        # A strided shard is this rank's chunk of each of `factor` chunks.
        wanted = []
        for outer in range(factor):
            start, stop = chunk(_length(spans[dim]), factor, outer)
            low, high = chunk(stop - start, chunks, index)
            wanted.append((start + low, start + high))
        spans[dim] = _select(spans[dim], wanted)
    return tuple(spans)


def local_part(name: str, tensor: Any) -> Local:
    """A DTensor's local shard. Any other tensor is whole."""
    if not is_sharded(tensor):
        return Local(tensor.detach(), tensor.shape)
    mesh, shape = tensor.device_mesh, tensor.shape
    with torch.no_grad():
        local = tensor.to_local()
        # After an asynchronous redistribution it is a wrapper, which has no memory for a kernel to read.
        local = (local.wait() if hasattr(local, "wait") else local).detach()
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return Local(local, shape, ((),) * max(len(shape), 1))
    cuts = []
    for placement, chunks, index in zip(tensor.placements, mesh.shape, coordinate, strict=True):
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            cuts.append((placement.dim, int(getattr(placement, "split_factor", 1)), chunks, index))
        elif not placement.is_replicate():
            raise QrefitError(f"{name} has the placement {placement!r}. Redistribute it to Shard or Replicate first.")
    spans = _spans(tuple(shape), tuple(cuts))
    expected = list(map(_length, spans))
    if expected != list(local.shape) and (local.numel() or all(expected)):
        raise QrefitError(
            f"{name} has a local shard of shape {list(local.shape)}, but {list(tensor.placements)} of {list(shape)} "
            f"gives this rank {expected}. For uneven shards, pass shape and stride to DTensor.from_local."
        )
    return Local(local, shape, spans)
