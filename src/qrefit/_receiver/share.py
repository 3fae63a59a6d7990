"""Learns a rank's share of a layer from its copy plan, and re-bases the copies onto that share's compact form.

Here a stack is an array of bytes, whose last axis counts bytes too. A need is a mask of blocks for each axis.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from qrefit._dialects import Dialect
from qrefit._formats import FORMATS
from qrefit._manifest import Entry
from qrefit._plan.boxes import Need, Parts, block_of, copy_box, whole_need
from qrefit._receiver.assembly import Wanted
from qrefit._receiver.site import Compact, Copy, Image, Plan, Side, Site, Staging
from qrefit._receiver.trace import widen

Masks = list[np.ndarray]


class _Irregular(Exception):
    """A copy does not read along its stack's axes, or would not be evenly spaced in the compact stack."""


class _Stack(NamedTuple):
    """One part of an entry, under its name in the checkpoint."""

    part: str
    sizes: tuple[int, ...]
    units: tuple[int, ...]  # How much of each axis one block takes.


class _Step(NamedTuple):
    """One dimension of a copy, as a walk along one axis of its stack."""

    length: int
    axis: int
    step: int
    target: int  # The target's stride.


def _stacks(entry: Entry, dialect: Dialect, layer: str) -> dict[str, _Stack]:
    stacks = {}
    for part in entry.parts:
        sizes, units = [entry.count, *part.shape], [1] * (1 + len(part.shape))
        if entry.format and part.name == "data":
            units[1:] = FORMATS[entry.format].data_shape(*block_of(entry)[1:])
        sample = torch.zeros([*[1] * len(part.shape), 4], dtype=part.dtype, device="cpu")
        for name, spelled in dialect.spell_part(entry, part.name, sample).items():
            width = spelled.nbytes // 4  # A dialect may widen a part, such as E8M0 scales to float32.
            in_bytes = ((*each[:-1], each[-1] * width) for each in (sizes, units))
            stacks[name.removeprefix(layer)] = _Stack(part.name, *in_bytes)
    return stacks


def _strides(sizes: Sequence[int]) -> list[int]:
    return [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]


def _in_bytes(copy: Copy) -> Copy:
    """Undoes `widen`. The compact stack may allow only narrower words."""
    source, target = sides = copy.source, copy.target
    if source.dtype != target.dtype or (source.stride[-1], target.stride[-1]) != (1, 1):
        return copy
    size = source.dtype.itemsize
    source, target = (Side(torch.uint8, s.offset, (*(n * size for n in s.stride[:-1]), 1)) for s in sides)
    return copy._replace(shape=(*copy.shape[:-1], copy.shape[-1] * size), source=source, target=target)


def _steps(length: int, stride: int, target: int, sizes: Sequence[int]) -> list[_Step]:
    """A dimension that runs over the end of an axis, as in a flattened tensor, becomes several."""
    if length == 1 or stride == 0:
        return [_Step(length, 0, 0, target)]
    axis, unit = next((axis, unit) for axis, unit in enumerate(_strides(sizes)) if unit <= stride)
    if stride % unit:
        raise _Irregular
    step = stride // unit
    if (length - 1) * step < sizes[axis]:
        return [_Step(length, axis, step, target)]
    inner = sizes[axis] // step
    if axis == 0 or sizes[axis] % step or length % inner:
        raise _Irregular
    return [*_steps(length // inner, stride * inner, target * inner, sizes), _Step(inner, axis, step, target)]


def _walk(copy: Copy, stack: _Stack) -> tuple[list[_Step], list[np.ndarray]]:
    """A copy's steps, and for each axis the indices that it reads, with one dimension for each step along it.

    The last step is through the bytes of one element.
    """
    size = copy.source.dtype.itemsize
    if copy.source.offset >= math.prod(stack.sizes):
        raise _Irregular
    steps = []
    for length, stride, target in zip(copy.shape, copy.source.stride, copy.target.stride, strict=True):
        steps += _steps(length, stride * size, target, stack.sizes)
    steps.append(_Step(size, len(stack.sizes) - 1, 1, 0))
    indices = [np.array(start) for start in np.unravel_index(copy.source.offset, stack.sizes)]
    for each in steps:
        if each.step:
            indices[each.axis] = np.add.outer(indices[each.axis], np.arange(each.length) * each.step)
    if any(read.max() >= size for read, size in zip(indices, stack.sizes, strict=True)):
        raise _Irregular
    return steps, indices


def _rebase(copy: Copy, stack: _Stack, masks: Masks) -> Copy:
    """The same copy, from the stack without the blocks that `masks` leaves out."""
    steps, indices = _walk(copy, stack)
    kept = [mask.repeat(unit)[:size] for mask, unit, size in zip(masks, stack.units, stack.sizes, strict=False)]
    units = _strides([int(each.sum()) for each in kept])
    places = [(each.cumsum() - 1)[read] * unit for each, read, unit in zip(kept, indices, units, strict=True)]
    strides, dimensions = [], [0] * len(places)
    for each in steps:
        distances = {0}
        if each.step:
            distances = set(np.unique(np.diff(places[each.axis], axis=dimensions[each.axis])).tolist()) or {1}
            dimensions[each.axis] += 1
        if len(distances) > 1:
            raise _Irregular
        strides.append(distances.pop())
    offset, size = sum(int(each.min()) for each in places), copy.source.dtype.itemsize
    if any(number % size for number in (offset, *strides[:-1])):
        raise _Irregular
    source = Side(copy.source.dtype, offset, tuple(stride // size for stride in strides[:-1]))
    target = copy.target._replace(stride=tuple(each.target for each in steps[:-1]))
    return widen(copy._replace(shape=tuple(each.length for each in steps[:-1]), source=source, target=target))


def _unmerged(copy: Copy) -> Iterator[Copy]:
    """The loader's own copies, which `merge` joined along the first dimension."""
    for index in range(copy.shape[0]):
        source, target = (
            side._replace(offset=side.offset + index * side.stride[0] * side.dtype.itemsize)
            for side in (copy.source, copy.target)
        )
        yield copy._replace(shape=(1, *copy.shape[1:]), source=source, target=target)


def _reads(copy: Copy, stack: _Stack) -> list[list[np.ndarray]]:
    try:
        return [_walk(_in_bytes(copy), stack)[1]]
    except _Irregular:
        return [_walk(_in_bytes(each), stack)[1] for each in _unmerged(copy)]


def _rebased(copy: Copy, stack: _Stack, masks: Masks) -> tuple[Copy, ...]:
    try:
        return (_rebase(_in_bytes(copy), stack, masks),)
    except _Irregular:
        return tuple(_rebase(_in_bytes(each), stack, masks) for each in _unmerged(copy))


def _masks(entry: Entry, stacks: Mapping[str, _Stack], plan: Plan) -> Masks | None:
    """The blocks that the plan reads, or None if it makes no use of the entry."""
    sizes = zip((entry.count, *entry.shape), block_of(entry), strict=True)
    masks = [np.zeros(-(-size // step), dtype=bool) for size, step in sizes]
    used = stacks.keys() & (plan.left | {copy.stack for copy in plan.copies})
    if not used:
        return None
    for name in used:
        stack = stacks[name]
        if stack.part == "input_scale":
            continue
        if name in plan.left:
            # A part with one value for each member has only the first axis.
            for mask in masks[: len(stack.sizes)]:
                mask[:] = True
        for copy in plan.copies:
            if copy.stack == name:
                for indices in _reads(copy, stack):
                    for mask, read, unit in zip(masks, indices, stack.units, strict=False):
                        mask[read // unit] = True
    # A member's scales come only with a box of it.
    for mask in masks:
        mask[:1] |= not mask.any()
    return masks


def _need(entry: Entry, masks: Masks) -> Need:
    need = []
    for mask, step, size in zip(masks, block_of(entry), (entry.count, *entry.shape), strict=True):
        edges = np.minimum(np.flatnonzero(np.diff(mask, prepend=False, append=False)) * step, size).tolist()
        need.append(tuple(zip(edges[::2], edges[1::2], strict=True)))
    return tuple(need)


class Shares:
    """Finds what a rank needs of each layer. Layers with one plan and one form of entries share the result."""

    def __init__(self, entries: Sequence[Entry], dialect: Dialect, spell: Callable[[Mapping[int, Parts]], Image]):
        self._entries, self._dialect, self._spell = entries, dialect, spell
        self._known: dict[object, tuple[list[Need | None], Compact]] = {}

    def learn(
        self, site: Site, plan: Plan, indices: Sequence[int], probe: Callable[[], dict[int, Parts]]
    ) -> tuple[dict[int, Need], Compact]:
        """The needs of these entries, and the plan's copies for their compact form. `probe` gives random weights."""
        entries = [self._entries[index] for index in indices]
        kind = plan, tuple((e.name.removeprefix(site.name), e.count, e.shape, e.dtype, e.format) for e in entries)
        if kind not in self._known:
            self._known[kind] = self._study(site, plan, indices, probe)
        needs, compact = self._known[kind]
        return {index: need for index, need in zip(indices, needs, strict=True) if need is not None}, compact

    def _study(
        self, site: Site, plan: Plan, indices: Sequence[int], probe: Callable[[], dict[int, Parts]]
    ) -> tuple[list[Need | None], Compact]:
        needs: dict[int, Need | None] = {}
        copies: dict[Copy, tuple[Copy, ...]] = {}
        for index in indices:
            try:
                needs[index], rebased = self._propose(site, plan, self._entries[index])
                copies |= rebased
            except _Irregular:
                needs[index] = self._whole(site, index)
        cropped = {index: need for index, need in needs.items() if need and need != whole_need(self._entries[index])}
        compact = self._rehearse(site, plan, cropped, copies, probe()) if cropped else Compact({}, {})
        if compact is None:
            needs |= {index: self._whole(site, index) for index in cropped}
        return list(needs.values()), compact or Compact({}, {})

    def _whole(self, site: Site, index: int) -> Need:
        entry = self._entries[index]
        site.notices.add("The loader's reads of {} do not make a box, so this rank receives all of it.", entry.name)
        return whole_need(entry)

    def _propose(self, site: Site, plan: Plan, entry: Entry) -> tuple[Need | None, dict[Copy, tuple[Copy, ...]]]:
        stacks = _stacks(entry, self._dialect, site.name)
        masks = _masks(entry, stacks, plan)
        if masks is None:
            return None, {}
        if all(mask.all() for mask in masks):
            return whole_need(entry), {}
        rebased = {}
        for copy in plan.copies:
            if copy.stack in stacks and stacks[copy.stack].part != "input_scale":
                rebased[copy] = _rebased(copy, stacks[copy.stack], masks)
        return _need(entry, masks), rebased

    def _rehearse(
        self,
        site: Site,
        plan: Plan,
        needs: Mapping[int, Need],
        copies: dict[Copy, tuple[Copy, ...]],
        whole: dict[int, Parts],
    ) -> Compact | None:
        """None unless the re-based copies give the bytes of the plan, which has been held against the loader."""
        cropped = dict(whole)
        for index, need in needs.items():
            entry, wanted = self._entries[index], Wanted(self._entries[index], need)
            cropped[index] = wanted.parts(wanted.allocate(whole[index]["data"].device))
            for piece, frame in wanted.cut(wanted.whole).pieces:
                copy_box(entry, whole[index], wanted.whole, piece, cropped[index], frame)
            if "input_scale" in whole[index]:
                cropped[index]["input_scale"] = whole[index]["input_scale"]
        large, small = (site.stacks(self._spell(parts)) for parts in (whole, cropped))
        compact = Compact({name: each.shape for name, each in small.items() if each.shape != large[name].shape}, copies)
        expected, found = Staging(), Staging()
        plan.run(large, lambda index: expected[site.seeds[index]])
        plan.run(small, lambda index: found[site.seeds[index]], compact)
        holds = all(torch.equal(storage, found[seed]) for seed, storage in expected.items())
        return compact if holds and plan.left.isdisjoint(compact.shapes) else None
