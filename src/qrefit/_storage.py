"""Whether a tensor's values lie where its address says.

A tensor can have a shape and no memory behind it: offloading frees its storage, and a wrapper subclass has none.
PyTorch's own operations do not check that any more than a kernel does, so both would crash the process. Every tensor
of a user passes `values_of` or `all_ordinary` before anything reads it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from qrefit._errors import QrefitError

PLAIN = frozenset({Tensor, nn.Parameter})
_REMEDY = "Pass a dense, local tensor, such as a DTensor's full_tensor() or a quantized tensor's master weight."


def values_of(tensor: Tensor, name: str) -> Tensor:
    """A plain tensor with the values that `tensor` computes with: as a rule, itself. Errors call it `name`."""
    if type(tensor) not in PLAIN:
        tensor = _unwrapped(tensor, name)
    check_memory(tensor, name)
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def check_memory(tensor: Tensor, name: str) -> None:
    """Raises unless all elements of a plain tensor lie inside its storage."""
    if tensor.is_meta:
        raise QrefitError(f"{name} is on the meta device and has no values. Load it, or bring it back if offloaded.")
    if tensor.layout != torch.strided or tensor.is_nested:
        layout = "nested" if tensor.is_nested else tensor.layout
        raise QrefitError(f"{name} has the layout {layout}, and no plain storage to read. {_REMEDY}")
    if not (count := tensor.numel()) or not (tensor.is_cuda or tensor.is_cpu):
        return  # Other devices have no kernels, and some have no addresses.
    try:
        storage = tensor.untyped_storage()
        held = storage.nbytes() if storage.data_ptr() else 0
    except RuntimeError:
        raise QrefitError(f"{name} only stands for a tensor, and has no plain storage to read. {_REMEDY}") from None
    if not tensor.is_contiguous():
        count = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if held < (needed := (count + tensor.storage_offset()) * tensor.itemsize):
        raise QrefitError(
            f"{name} has no memory for its values: its storage holds {held:,} of {needed:,} bytes, so it was freed or "
            "offloaded. Bring it back, and keep it until it has been read."
        )


def all_ordinary(tensors: Sequence[Tensor]) -> bool:
    """Whether these plain tensors of one shape, dtype and device are contiguous, and need nothing of `values_of`.

    It goes attribute by attribute, since an MoE has tens of thousands of tensors.
    """
    try:
        storages = list(map(Tensor.untyped_storage, tensors))
        if not all(map(UntypedStorage.data_ptr, storages)):
            return False
    except RuntimeError:  # One has no storage at all.
        return False
    if any(map(Tensor.is_neg, tensors)) or not all(map(Tensor.is_contiguous, tensors)):
        return False
    size, width = tensors[0].nbytes, tensors[0].itemsize
    offsets: list[Any] = list(map(Tensor.storage_offset, tensors))
    held = map(UntypedStorage.nbytes, storages)
    if not any(offsets):
        return min(held) >= size
    return all(room >= size + offset * width for room, offset in zip(held, offsets, strict=True))


def _unwrapped(tensor: Tensor, name: str) -> Tensor:
    """Asks a subclass to copy itself into a plain tensor, and takes what it would have copied from."""
    kind = type(tensor).__name__
    try:
        with torch.no_grad():
            target = torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
            with _Interception(target, name) as interception:
                target.copy_(tensor)
    except (QrefitError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # A subclass refuses in a way of its own.
        cause = f"{type(error).__name__}: {error}".partition("\n")[0][:120]
        raise QrefitError(f"{name} is a {kind}, which has no plain storage to read ({cause}). {_REMEDY}") from error
    found = interception.source
    if found is None or found.shape != target.shape:
        raise QrefitError(f"{name} is a {kind}, which has no plain storage to read. {_REMEDY}")
    return found.to(target.dtype)


class _Interception(TorchDispatchMode):
    """Sees what a subclass makes of a copy into `target`: it checks each operation's inputs, and skips that copy."""

    def __init__(self, target: Tensor, name: str) -> None:
        super().__init__()
        self._target, self._name = target, name
        self.source: Tensor | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if any(type(each).__torch_dispatch__ is not Tensor.__torch_dispatch__ for each in tensors):
            return NotImplemented  # The subclass goes first, and its own operations come back here.
        for each in tensors:
            if each is not self._target:
                check_memory(each, self._name)
        asks = func is torch.ops.aten.is_pinned.default  # A wrapper that wraps its results again asks this.
        if asks or not any(each is self._target for each in tensors):
            return func(*args, **(kwargs or {}))
        if func is not torch.ops.aten.copy_.default or args[0] is not self._target:
            raise ValueError(f"it copies itself with {func}")
        with torch._C.DisableTorchFunctionSubclass():
            self.source = args[1].as_subclass(Tensor).detach()
        return self._target
