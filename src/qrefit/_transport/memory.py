"""Memory that a giver can lend to another process on its host.

It lives as long as any view of it does. A giver keeps a view for each lane that has it open, so nothing is freed under
a reader, in whatever order things are closed.
"""

import itertools
import mmap
import os
import weakref
from collections.abc import Callable
from typing import Any, Literal

import torch

from qrefit._transport import cuda_ipc

_IDS = itertools.count()


def after_last_view(tensor: torch.Tensor, release: Callable[..., object], *arguments: Any) -> None:
    """Calls `release` once no tensor uses this one's storage. Not at exit, when threads may still be reading."""
    finalizer: Any = weakref.finalize(tensor.untyped_storage(), release, *arguments)
    finalizer.atexit = False


def map_descriptor(descriptor: int, size: int) -> torch.Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)


def with_room(size: int) -> int:
    """The size of a buffer for `size` bytes, such that slightly larger cargos do not each need a new one."""
    return size + size // 8 + 4096


class SharedMemory:
    """Flat bytes: on a GPU (`cuda`), in a file with no name (`shm`), or in a tensor that cannot be lent (`plain`)."""

    def __init__(self, kind: Literal["cuda", "shm", "plain"], size: int, device: torch.device) -> None:
        self.kind, self.id, self.closed = kind, next(_IDS), False
        self.handle: str | None = None
        self.descriptor: int | None = None
        room = max(size, 1)  # Neither the driver nor mmap gives zero bytes.
        try:
            if kind == "cuda":
                tensor, self.handle = cuda_ipc.allocate(room, device)
                after_last_view(tensor, cuda_ipc.free, cuda_ipc.alias(tensor))
                torch.cuda.current_stream(tensor.zero_().device).synchronize()
            elif kind == "shm":
                tensor = self._create_file(room)
            else:
                tensor = torch.zeros(room, dtype=torch.uint8, device=device)
        except RuntimeError as error:
            raise OSError(f"{size} bytes of {kind} memory could not be allocated: {error}") from None
        self.tensor, self.pointer = tensor[:size], tensor.data_ptr()

    def _create_file(self, size: int) -> torch.Tensor:
        if not hasattr(os, "memfd_create"):
            raise OSError("this Python has no os.memfd_create, which shared memory needs")
        self.descriptor = os.memfd_create("qrefit")
        try:
            os.posix_fallocate(self.descriptor, 0, size)  # Too little memory is an error now, and not SIGBUS later.
            tensor = map_descriptor(self.descriptor, size)
        except BaseException:
            os.close(self.descriptor)
            raise
        after_last_view(tensor, os.close, self.descriptor)
        return tensor

    def close(self) -> None:
        """Tells lanes to drop it. It is freed when they have, and no view of it is left in this process."""
        self.closed, self.tensor = True, torch.empty(0, dtype=torch.uint8)
