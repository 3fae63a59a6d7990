"""GPU memory that another process can open, straight from the CUDA driver.

PyTorch's own sharing depends on its allocator's settings, and keeps reference counts in files that leak if a peer dies.
"""

import ctypes
import functools
from typing import Any

import torch

_LAZY_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(device: torch.device, function: str, *arguments: Any) -> None:
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # Also makes the device's context current in this thread.
        status = getattr(_driver(), function)(*arguments)
    if status:
        name = ctypes.c_char_p()
        _driver().cuGetErrorName(status, ctypes.byref(name))
        raise OSError(f"{function} failed with {(name.value or b'').decode() or status}")


def _tensor(pointer: int, size: int, device: torch.device) -> torch.Tensor:
    storage = torch._C._construct_storage_from_data_pointer(pointer, device, size)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage, 0, (size,), (1,))


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory under another storage, for a finalizer that must not keep the first alive."""
    return _tensor(tensor.data_ptr(), len(tensor), tensor.device)


def allocate(size: int, device: torch.device) -> tuple[torch.Tensor, str]:
    """A buffer, and the handle that opens it elsewhere."""
    pointer, handle = ctypes.c_uint64(), _Handle()
    try:
        _call(device, "cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(size))
    except OSError:
        torch.cuda.empty_cache()
        _call(device, "cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(size))
    tensor = _tensor(pointer.value, size, device)
    try:
        _call(device, "cuIpcGetMemHandle", ctypes.byref(handle), pointer)
    except OSError:
        free(tensor)
        raise
    return tensor, bytes(handle).hex()


def free(tensor: torch.Tensor) -> None:
    _call(tensor.device, "cuMemFree_v2", ctypes.c_uint64(tensor.data_ptr()))


def open_handle(handle: str, size: int, device: torch.device) -> torch.Tensor:
    """The buffer as seen from `device`, which reaches another GPU's memory by peer access."""
    pointer, base, length = ctypes.c_uint64(), ctypes.c_uint64(), ctypes.c_size_t()
    raw = _Handle.from_buffer_copy(bytes.fromhex(handle))
    _call(device, "cuIpcOpenMemHandle_v2", ctypes.byref(pointer), raw, ctypes.c_uint(_LAZY_PEER_ACCESS))
    _call(device, "cuMemGetAddressRange_v2", ctypes.byref(base), ctypes.byref(length), pointer)
    tensor = _tensor(pointer.value, min(size, length.value), device)
    if size > length.value:
        close_handle(tensor)
        raise OSError(f"the shared buffer has {length.value} bytes, not {size}")
    return tensor


def close_handle(tensor: torch.Tensor) -> None:
    _call(tensor.device, "cuIpcCloseMemHandle", ctypes.c_uint64(tensor.data_ptr()))
