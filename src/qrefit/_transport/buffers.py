"""Shared buffers with names, as the first release's trainers make them. Lanes lend `SharedMemory` instead."""

import mmap
import os
import re
import secrets
from pathlib import Path
from typing import Literal

import torch

from qrefit._transport import cuda_ipc
from qrefit._transport.wire import Message

_SHM = Path("/dev/shm")
_TOKEN_BYTES = 16


def _map(name: str, size: int, create: bool) -> torch.Tensor:
    if not re.fullmatch(r"qrefit-[0-9a-f]{32}-\d", name):
        raise OSError("that is not the name of a qrefit buffer")
    flags = os.O_RDWR | os.O_NOFOLLOW | (os.O_CREAT | os.O_EXCL if create else 0)
    descriptor = os.open(_SHM / name, flags, 0o600)
    try:
        if create:
            os.posix_fallocate(descriptor, 0, size)  # A full /dev/shm is an error now, and not SIGBUS later.
        return torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
    finally:
        os.close(descriptor)


class NamedBuffer:
    """One buffer that other processes of this host can open."""

    def __init__(self, kind: Literal["cuda", "shm"], size: int, device: torch.device) -> None:
        self._kind, self._token = kind, secrets.token_hex(_TOKEN_BYTES)
        if kind == "cuda":
            self.tensor, self._handle = cuda_ipc.allocate(size, device)
            return
        self._handle = f"qrefit-{self._token}-0"
        try:
            self.tensor = _map(self._handle, size, create=True)
        except BaseException:
            self.withdraw()
            raise

    def offer(self) -> Message:
        """What `Opened` needs. The token that it finds inside proves that it opened the right memory."""
        self.tensor[:_TOKEN_BYTES] = torch.tensor(list(bytes.fromhex(self._token)), dtype=torch.uint8)
        if self.tensor.is_cuda:
            torch.cuda.synchronize(self.tensor.device)
        return {"kind": self._kind, "size": len(self.tensor), "token": self._token, "handles": [self._handle]}

    def withdraw(self) -> None:
        """Removes the file's name, so that nothing stays behind whichever process is killed."""
        if self._kind == "shm":
            (_SHM / self._handle).unlink(missing_ok=True)

    def close(self) -> None:
        self.withdraw()
        if self._kind == "cuda":
            cuda_ipc.free(self.tensor)


class Opened:
    """The buffers of another process's offer."""

    def __init__(self, offer: Message, device: torch.device) -> None:
        self._cuda = offer["kind"] == "cuda"
        self.tensors: list[torch.Tensor] = []
        try:
            for handle in offer["handles"][:2]:
                if self._cuda:
                    self.tensors.append(cuda_ipc.open_handle(handle, offer["size"], device))
                else:
                    self.tensors.append(_map(handle, offer["size"], create=False))
                if bytes(self.tensors[-1][:_TOKEN_BYTES].tolist()).hex() != offer["token"]:
                    raise OSError("the memory that opened is not the trainer's")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        tensors, self.tensors = self.tensors, []
        for tensor in tensors if self._cuda else ():
            cuda_ipc.close_handle(tensor)
