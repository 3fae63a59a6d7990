"""Watches the PyTorch operations of an engine's loader, and proposes a copy plan.

It sees neither hand-written kernels nor threads, but for those of a pool. A proposal counts only once its result
has been compared with the loader's.
"""

import math
import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from qrefit._receiver.census import address, has_bytes, whole
from qrefit._receiver.site import Copy, Plan, Side

_aten = torch.ops.aten
# PyTorch moves strided data an element at a time, so the widest element is by far the fastest.
_WIDE = (torch.complex128, torch.int64, torch.int32, torch.int16, torch.uint8)


def _tensors(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from _tensors(value)
        elif has_bytes(value):
            yield value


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


class Watch(TorchDispatchMode):
    """Counts the operations that read or write data, as opposed to making views."""

    operations = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports the compiler, and wraps every operation for its sake.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func.is_view and isinstance(result, torch.Tensor) and address(result) == address(args[0]):
            return result
        operands = list(_tensors((*args, *kwargs.values())))
        if func.is_view and operands and all(address(out) == address(operands[0]) for out in _tensors([result])):
            return result
        if operands:
            self.operations += 1
            self.saw(func, args, kwargs, operands, result)
        return result

    def saw(self, func: Any, args: Any, kwargs: Any, operands: list[torch.Tensor], result: Any) -> None:
        """Called after each such operation."""


class Marking(Watch):
    """A `Watch` for post-processing.

    Also marks uninitialized memory, so that a kernel's scratch space can be told from what derives from weights.
    """

    _MARK = 0xA5
    _EMPTY = (_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func.overloadpacket in self._EMPTY and has_bytes(result):
            whole(result).fill_(self._MARK)
        return result

    @classmethod
    def never_written(cls, tensor: torch.Tensor) -> bool:
        raw = whole(tensor)
        return len(raw) >= 4 and int(raw[0]) == cls._MARK and bool((raw == cls._MARK).all())


class _PoolBypass:
    """Has the threads that are within `without_pools` do at once what they submit to any thread pool.

    Several engines of one process may trace at once, so the first to come replaces `submit`, and the last puts it back.
    """

    def __init__(self) -> None:
        self._threads: set[int] = set()
        self._lock, self._submit = threading.Lock(), ThreadPoolExecutor.submit

    @contextmanager
    def __call__(self) -> Iterator[None]:
        def submit(pool: ThreadPoolExecutor, function: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
            if threading.get_ident() not in self._threads:
                return self._submit(pool, function, *args, **kwargs)
            future: Future[Any] = Future()
            future.set_result(function(*args, **kwargs))
            return future

        with self._lock:
            if not self._threads:
                self._submit, ThreadPoolExecutor.submit = ThreadPoolExecutor.submit, submit  # type: ignore[method-assign, assignment]
            self._threads.add(threading.get_ident())
        try:
            yield
        finally:
            with self._lock:
                self._threads.remove(threading.get_ident())
                if not self._threads:
                    ThreadPoolExecutor.submit = self._submit  # type: ignore[method-assign]


without_pools = _PoolBypass()  # A trace would not see what a loader does in a pool.


class _Temporary(NamedTuple):
    """A loader's own copy of a view of a stack, as `contiguous` makes."""

    tensor: torch.Tensor  # Held, so that no other gets its address.
    original: torch.Tensor

    def origin(self, part: torch.Tensor) -> torch.Tensor | None:
        """The view of the stack that holds the same values as `part`, if that is the temporary, or it narrowed."""
        if (part.dtype, part.stride()) != (self.tensor.dtype, self.tensor.stride()):
            return None
        found, offset = self.original, int(part.storage_offset())
        for axis in sorted(range(part.ndim), key=part.stride().__getitem__, reverse=True):
            start, offset = divmod(offset, part.stride(axis)) if found.shape[axis] > 1 else (0, offset)
            if start + part.shape[axis] > found.shape[axis]:
                return None
            found = found.narrow(axis, start, part.shape[axis])
        return found


class Trace(Watch):
    """Records plain copies from `stacks` into `storages`, and which of either took part in anything else."""

    def __init__(self, stacks: Mapping[str, torch.Tensor], storages: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._spans = sorted((stack.data_ptr(), stack.nbytes, name) for name, stack in stacks.items())
        self._starts = [span[0] for span in self._spans]
        self._storages = {address(storage): index for index, storage in enumerate(storages)}
        self._sizes = [len(storage) for storage in storages]
        self._copies: list[Copy] = []
        self._written: set[int] = set()
        self._odd_stacks: set[str] = set()
        self._odd_storages: set[int] = set()
        self._temporaries: dict[int, _Temporary] = {}
        self._unfollowed: dict[int, str] = {}  # The stacks of temporaries that were not copied on, and so may be kept.

    def _locate(self, tensor: torch.Tensor) -> tuple[str, int] | None:
        start, size, name = self._spans[bisect_right(self._starts, tensor.data_ptr()) - 1]
        return (name, tensor.data_ptr() - start) if 0 <= tensor.data_ptr() - start < size else None

    def _origin(self, tensor: torch.Tensor) -> torch.Tensor:
        temporary = self._temporaries.get(address(tensor))
        origin = temporary.origin(tensor) if temporary else None
        return tensor if origin is None else origin

    def _odd(self) -> set[str]:
        return self._odd_stacks | set(self._unfollowed.values())

    def saw(self, func: Any, args: Any, kwargs: Any, operands: list[torch.Tensor], result: Any) -> None:
        into = args[0] if args else None
        if func is _aten.clone.default and (found := self._locate(operands[0])):
            self._temporaries[address(result)] = _Temporary(result, operands[0])
            self._unfollowed[address(result)] = found[0]
            return
        if into is operands[0] and (storage := self._storages.get(address(into))) is not None:
            if func._schema.is_mutable:
                self._written.add(storage)
            shape = tuple(into.shape)
            target = Side(into.dtype, int(into.storage_offset()) * into.element_size(), into.stride())
            if func in (_aten.zero_.default, _aten.fill_.Scalar):
                self._copies.append(Copy(None, storage, shape, target._replace(offset=0), target, *args[1:]))
                return
            read = self._origin(operands[-1])
            if func in (_aten.copy_.default, _aten.fill_.Tensor) and (found := self._locate(read)):
                source = Side(read.dtype, found[1], read.expand(shape).stride())
                self._unfollowed.pop(address(operands[-1]), None)
                self._copies.append(Copy(found[0], storage, shape, source, target))
                return
        for operand in operands:
            temporary = self._temporaries.get(address(operand))
            if found := self._locate(temporary.original if temporary else operand):
                self._odd_stacks.add(found[0])
            elif address(operand) in self._storages:
                self._odd_storages.add(self._storages[address(operand)])

    def read(self) -> set[str]:
        """The stacks that the loader was seen to use."""
        return self._odd() | {copy.stack for copy in self._copies if copy.stack}

    def plain_copies(self, stack: str) -> list[Copy]:
        """The copies from this stack, if the loader was seen to do nothing else with it."""
        return [] if stack in self._odd() else [copy for copy in self._copies if copy.stack == stack]

    def propose(self) -> Plan:
        """Whatever shares a storage with anything but plain copies is left to the loader."""
        left = self._odd() | {name for *_, name in self._spans} - self.read()
        odd = set(self._odd_storages)
        copies = merge(self._copies)
        while tainted := [copy for copy in copies if copy.storage in odd or copy.stack in left]:
            left |= {copy.stack for copy in tainted if copy.stack}
            odd |= {copy.storage for copy in tainted}
            copies = tuple(copy for copy in copies if copy not in tainted)
        copied = [sum(copy.nbytes for copy in copies if copy.storage == index) for index in range(len(self._sizes))]
        covered = frozenset(index for index, size in enumerate(self._sizes) if copied[index] == size)
        return Plan(copies, frozenset(left), frozenset(self._written), covered)
