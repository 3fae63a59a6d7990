"""The steps of a cold load, for one layer of an engine's model, and the copy plan that stands in for its loader."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from qrefit._dialects import members
from qrefit._kernels.jobs import Repeat
from qrefit._kernels.moves import Moves, Rows
from qrefit._receiver.adapter import Adapter
from qrefit._receiver.blank import Blank, Seed
from qrefit._receiver.census import view

# A layer's checkpoint tensors: for each entry, its names and their [members, ...] stacks.
Image = list[dict[str, torch.Tensor]]


def ancestors(names: Iterable[str]) -> set[str]:
    split = [name.split(".") for name in names if name]
    return {".".join(parts[:end]) for parts in split for end in range(len(parts))}


class Notices:
    """Slower paths that a receiver took, once for each cause. They go to the trainer: an engine's log is often off."""

    def __init__(self) -> None:
        self._kinds: set[str] = set()
        self._waiting: list[str] = []

    def add(self, template: str, *values: object) -> None:
        if template not in self._kinds:
            self._kinds.add(template)
            self._waiting.append(template.format(*values))

    def take(self) -> list[str]:
        waiting, self._waiting = self._waiting, []
        return waiting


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


@functools.lru_cache(maxsize=4096)
def _rows_of(copy: Copy) -> Rows | None:
    """None if the copy converts values, or has more to its layout than rows."""
    source, target, size = copy.source, copy.target, copy.target.dtype.itemsize
    axes = [(1, 1, 1)]  # From the innermost: a length, and the two strides. Axes that continue each other are one.
    for length, at, to in reversed(list(zip(copy.shape, source.stride, target.stride, strict=True))):
        inner, inner_at, inner_to = axes[-1]
        if length == 1 or (at, to) == (inner * inner_at, inner * inner_to):
            axes[-1] = length * inner, inner_at, inner_to
        else:
            axes.append((length, at, to))
    if source.dtype != target.dtype or len(axes) > 2 or not copy.nbytes:
        return None
    number, at, to = axes[1] if axes[1:] else (1, 0, 0)
    return Rows(number, axes[0][0] * size, at * size, to * size)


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


# What repeats the copies of a plan that share a launch, and its other copies.
Launched = tuple[Repeat, list[Copy]]
_MAX_KEPT = 16


@dataclass(frozen=True, slots=True)
class Plan:
    """What the loader does with a layer: a few strided `copies`, then the loader for the stacks that are `left`."""

    copies: tuple[Copy, ...]
    left: frozenset[str]
    written: frozenset[int]  # Storages that the loader was seen to write,
    covered: frozenset[int]  # and those that the copies overwrite in full.
    unused: frozenset[str] = frozenset()  # Stacks that make no difference in this rank.

    def run(
        self,
        stacks: Mapping[str, torch.Tensor],
        storage: Callable[[int], torch.Tensor],
        compact: Compact | None = None,
        kept: dict[object, Launched] | None = None,
    ) -> None:
        """`kept` has the launches of earlier runs, by all that they depend on. A trainer's buffers stay in place."""
        storages = {index: storage(index) for index in {copy.storage for copy in self.copies}}
        tensors = *stacks.values(), *storages.values()
        key = *stacks, *storages, *map(torch.Tensor.data_ptr, tensors), *map(torch.Tensor.numel, tensors)
        if kept and key in kept:
            repeat, others = kept[key]
            repeat()
        else:
            copies = compact.choose(self.copies, stacks) if compact and compact.shapes else self.copies
            moves = Moves()
            others = [copy for copy in copies if not self._add(moves, copy, stacks, storages[copy.storage])]
            if (launched := moves.launch()) and kept is not None:
                if len(kept) == _MAX_KEPT:
                    kept.clear()
                kept[key] = launched, others
        for stack, index, shape, source, target, value in others:
            into = view(storages[index], target.dtype, target.offset, shape, target.stride)
            if stack is None:
                into.fill_(value)
            else:
                into.copy_(view(stacks[stack], source.dtype, source.offset, shape, source.stride))

    def _add(self, moves: Moves, copy: Copy, stacks: Mapping[str, torch.Tensor], storage: torch.Tensor) -> bool:
        """Each byte of a covered storage is written once, so the order of its copies makes no difference."""
        if copy.stack is None or copy.storage not in self.covered or (rows := _rows_of(copy)) is None:
            return False
        return moves.add(storage, stacks[copy.stack], rows, copy.target.offset, copy.source.offset)


class Staging(dict[Seed, torch.Tensor]):
    """The storage that stands in for each blank one, made when it is first needed."""

    def __init__(self, make: Callable[[Seed], torch.Tensor] = Seed.fresh) -> None:
        self._make = make

    def __missing__(self, seed: Seed) -> torch.Tensor:
        return self.setdefault(seed, self._make(seed))


@dataclass(frozen=True, slots=True)
class Site:
    """Where a layer lives in the engine, and the steps of a cold load there."""

    name: str
    adapter: Adapter
    blank: Blank
    scope: list[str]
    seeds: list[Seed]
    notices: Notices

    def modules(self, names: Collection[str]) -> dict[str, nn.Module]:
        return {name: self.blank.modules[name] for name in self.scope if name in names}

    def staged(self, names: Collection[str], staging: Staging) -> AbstractContextManager[None]:
        return self.blank.staged(names, staging.__getitem__, ancestors(self.scope[:1] + list(names)) - set(names))

    def stacks(self, image: Image) -> dict[str, torch.Tensor]:
        """Named from the layer down, so that one plan can serve every layer of a kind."""
        return {name.removeprefix(self.name): stack for stacks in image for name, stack in stacks.items()}

    def load(self, image: Image, only: Collection[str] | None = None) -> None:
        def tensors() -> Iterator[tuple[str, torch.Tensor]]:
            for stacks in image:
                chosen = {n: t for n, t in stacks.items() if only is None or n.removeprefix(self.name) in only}
                yield from members(chosen) if chosen else ()

        self.adapter.load(tensors())

    def load_by(self, plan: Plan, image: Image, staging: Staging) -> None:
        plan.run(self.stacks(image), lambda index: staging[self.seeds[index]])
        if plan.left:
            self.load(image, plan.left)

    def post_process(self, names: Collection[str]) -> None:
        for module in self.modules(names).values():
            self.adapter.post_process(module)
