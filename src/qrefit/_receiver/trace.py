"""Watches the PyTorch operations of an engine's loader, and proposes a copy plan.

It sees neither other threads nor hand-written kernels. A proposal counts only once its result has been compared with
the loader's.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from qrefit._receiver.census import has_bytes
from qrefit._receiver.plan import Copy, Plan, Side, merge
from qrefit._receiver.storage import address, whole

_aten = torch.ops.aten


def _tensors(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from _tensors(value)
        elif has_bytes(value):
            yield value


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

    def _locate(self, tensor: torch.Tensor) -> tuple[str, int] | None:
        start, size, name = self._spans[bisect_right(self._starts, tensor.data_ptr()) - 1]
        return (name, tensor.data_ptr() - start) if 0 <= tensor.data_ptr() - start < size else None

    def saw(self, func: Any, args: Any, kwargs: Any, operands: list[torch.Tensor], result: Any) -> None:
        into = args[0] if args else None
        if into is operands[0] and (storage := self._storages.get(address(into))) is not None:
            if func._schema.is_mutable:
                self._written.add(storage)
            shape = tuple(into.shape)
            target = Side(into.dtype, int(into.storage_offset()) * into.element_size(), into.stride())
            if func in (_aten.zero_.default, _aten.fill_.Scalar):
                self._copies.append(Copy(None, storage, shape, target._replace(offset=0), target, *args[1:]))
                return
            if func in (_aten.copy_.default, _aten.fill_.Tensor) and (found := self._locate(operands[-1])):
                source = Side(operands[-1].dtype, found[1], operands[-1].expand(shape).stride())
                self._copies.append(Copy(found[0], storage, shape, source, target))
                return
        for operand in operands:
            if found := self._locate(operand):
                self._odd_stacks.add(found[0])
            elif address(operand) in self._storages:
                self._odd_storages.add(self._storages[address(operand)])

    def read(self) -> set[str]:
        """The stacks that the loader was seen to use."""
        return self._odd_stacks | {copy.stack for copy in self._copies if copy.stack}

    def plain_copies(self, stack: str) -> list[Copy]:
        """The copies from this stack, if the loader was seen to do nothing else with it."""
        return [] if stack in self._odd_stacks else [copy for copy in self._copies if copy.stack == stack]

    def propose(self) -> Plan:
        """Whatever shares a storage with anything but plain copies is left to the loader."""
        left = self._odd_stacks | {name for *_, name in self._spans} - self.read()
        odd = set(self._odd_storages)
        copies = merge(self._copies)
        while tainted := [copy for copy in copies if copy.storage in odd or copy.stack in left]:
            left |= {copy.stack for copy in tainted if copy.stack}
            odd |= {copy.storage for copy in tainted}
            copies = tuple(copy for copy in copies if copy not in tainted)
        copied = [sum(copy.nbytes for copy in copies if copy.storage == index) for index in range(len(self._sizes))]
        covered = frozenset(index for index, size in enumerate(self._sizes) if copied[index] == size)
        return Plan(copies, frozenset(left), frozenset(self._written), covered)
