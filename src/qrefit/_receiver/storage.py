"""Tensors as bytes in a storage, apart from the objects and flags that an engine wraps them in."""

import torch

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def address(tensor: torch.Tensor) -> int:
    """Identifies the storage behind a tensor, for as long as that storage lives."""
    return tensor.untyped_storage().data_ptr()


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """All the bytes of a tensor's storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def view(
    base: torch.Tensor, dtype: torch.dtype, offset: int, shape: tuple[int, ...], stride: tuple[int, ...]
) -> torch.Tensor:
    """A view that starts `offset` bytes into `base`."""
    start = base.storage_offset() * base.element_size() + offset
    if start % dtype.itemsize:
        raise ValueError(f"a view of {dtype} cannot start at byte {start} of its storage")
    blank = torch.empty(0, dtype=dtype, device=base.device)
    return blank.set_(base.untyped_storage(), start // dtype.itemsize, shape, stride)


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, which can be written whatever its owner's flags, and compared despite NaN."""
    shape = tuple(min(size, 1) if step == 0 else size for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return view(tensor, _INTEGERS.get(tensor.element_size(), tensor.dtype), 0, shape, tensor.stride())


def layout(tensor: torch.Tensor) -> tuple[object, ...]:
    """What a captured kernel assumes about a tensor, apart from its address."""
    stride = tuple(step if size > 1 else 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tuple(tensor.shape), tensor.dtype, stride, tensor.device.type


def same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return layout(first) == layout(second) and torch.equal(bits(first), bits(second))
