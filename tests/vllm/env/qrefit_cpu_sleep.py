"""Sleep for vLLM's CPU worker, which ignores it. It does to the memory what the CUDA allocator does.

A read or a write of what sleeps kills the process. What a deep sleep discards comes back as NaN.
"""

import ctypes
import mmap

import torch
from torch.utils._pytree import tree_leaves

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_NO_ACCESS, _ANY_ACCESS = 0, mmap.PROT_READ | mmap.PROT_WRITE


def _storages(worker, tag):
    model = worker.get_model()
    caches = tree_leaves([getattr(module, "kv_cache", None) for module in model.modules()])
    tensors = model.parameters() if tag == "weights" else filter(torch.is_tensor, caches)
    return [tensor.untyped_storage() for tensor in tensors]


def _protect(worker, tag, access):
    """Only the pages that a storage has to itself."""
    for storage in _storages(worker, tag):
        start = -(-storage.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        end = (storage.data_ptr() + storage.nbytes()) // mmap.PAGESIZE * mmap.PAGESIZE
        if end > start and _libc.mprotect(start, end - start, access):
            raise OSError(ctypes.get_errno(), "mprotect failed")


def _sleep(worker, level=1):
    if level == 2:
        for storage in _storages(worker, "weights"):
            storage.fill_(0xFF)
    for tag in ("weights", "kv_cache"):
        _protect(worker, tag, _NO_ACCESS)


def _wake_up(worker, tags=None):
    for tag in tags or ("weights", "kv_cache"):
        _protect(worker, tag, _ANY_ACCESS)


def install():
    from vllm.v1.worker.cpu_worker import CPUWorker

    CPUWorker.sleep, CPUWorker.wake_up = _sleep, _wake_up
