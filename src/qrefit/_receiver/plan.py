"""The copy plan: what an engine's loader does with a layer, as a few strided copies."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from qrefit._receiver.storage import view

# PyTorch moves strided data an element at a time, so the widest element is by far the fastest.
_WIDE = (torch.complex128, torch.int64, torch.int32, torch.int16, torch.uint8)


class Side(NamedTuple):
    """The source or the target of a copy, within its storage."""

    dtype: torch.dtype
    offset: int  # In bytes.
    stride: tuple[int, ...]  # In elements.


class Copy(NamedTuple):
    """One strided copy.

    From a stack of checkpoint tensors, or from a number, into one of the layer's blank storages.
    """

    stack: str | None
    storage: int
    shape: tuple[int, ...]
    source: Side
    target: Side
    value: float = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.target.dtype.itemsize


class Compact(NamedTuple):
    """How a plan reads stacks that hold only the rank's share."""

    shapes: Mapping[str, torch.Size]  # Of those stacks that are smaller for it.
    copies: Mapping[Copy, tuple[Copy, ...]]  # What stands in for each copy from them.

    def choose(self, copies: Iterable[Copy], stacks: Mapping[str, torch.Tensor]) -> Iterator[Copy]:
        """A stack that came whole keeps its copies."""
        for copy in copies:
            if copy.stack and stacks[copy.stack].shape == self.shapes.get(copy.stack):
                yield from self.copies[copy]
            else:
                yield copy


@dataclass(frozen=True, slots=True)
class Plan:
    """How a layer is loaded. `copies`, then the loader for the stacks that are `left`."""

    copies: tuple[Copy, ...]
    left: frozenset[str]
    written: frozenset[int]  # Storages that the loader was seen to write,
    covered: frozenset[int]  # and those that the copies overwrite in full.
    unused: frozenset[str] = frozenset()  # Stacks that make no difference in this rank.

    def run(
        self, stacks: Mapping[str, torch.Tensor], storage: Callable[[int], torch.Tensor], compact: Compact | None = None
    ) -> None:
        copies = compact.choose(self.copies, stacks) if compact and compact.shapes else self.copies
        for stack, index, shape, source, target, value in copies:
            into = view(storage(index), target.dtype, target.offset, shape, target.stride)
            if stack is None:
                into.fill_(value)
            else:
                into.copy_(view(stacks[stack], source.dtype, source.offset, shape, source.stride))


def _repeat(copy: Copy, count: int, source_step: int, target_step: int) -> Copy:
    def outer(side: Side, step: int) -> Side:
        return side._replace(stride=(step // side.dtype.itemsize, *side.stride))

    source, target = outer(copy.source, source_step), outer(copy.target, target_step)
    return copy._replace(shape=(count, *copy.shape), source=source, target=target)


def widen(copy: Copy) -> Copy:
    source, target = sides = copy.source, copy.target
    if copy.stack is None or source.dtype != target.dtype or (source.stride[-1], target.stride[-1]) != (1, 1):
        return copy
    size = source.dtype.itemsize
    lengths = [step * size for step in (copy.shape[-1], *source.stride[:-1], *target.stride[:-1])]
    common = math.gcd(source.offset, target.offset, *lengths)
    wide = next(dtype for dtype in _WIDE if common % dtype.itemsize == 0)
    source, target = (Side(wide, s.offset, (*(n * size // wide.itemsize for n in s.stride[:-1]), 1)) for s in sides)
    return copy._replace(shape=(*copy.shape[:-1], lengths[0] // wide.itemsize), source=source, target=target)


def merge(copies: Iterable[Copy]) -> tuple[Copy, ...]:
    """Joins copies that differ only in evenly spaced offsets, as those of a layer's experts do."""
    alike: dict[Copy, list[tuple[int, int]]] = {}
    for copy in copies:
        pattern = copy._replace(source=copy.source._replace(offset=0), target=copy.target._replace(offset=0))
        alike.setdefault(pattern, []).append((copy.source.offset, copy.target.offset))
    merged = []
    for pattern, offsets in alike.items():
        start = 0
        while start < len(offsets):
            (source, target), following = offsets[start], offsets[min(start + 1, len(offsets) - 1)]
            steps = max(following[0] - source, 0), max(following[1] - target, 0)
            count = 1
            for later in offsets[start + 1 :] if steps[1] else ():
                if later != (source + count * steps[0], target + count * steps[1]):
                    break
                count += 1
            first = pattern._replace(
                source=pattern.source._replace(offset=source), target=pattern.target._replace(offset=target)
            )
            merged.append(widen(_repeat(first, count, *(steps if count > 1 else (0, 0)))))
            start += count
    return tuple(merged)
