"""Bucket buffers. The sender makes them once, and an engine on the same host opens them once."""

import mmap
import os
import re
import secrets
import socket
from pathlib import Path
from typing import Literal

import torch

from qrefit._transport import cuda_ipc
from qrefit._transport.wire import Message

# `local` is for an engine in this process, and `bytes` travel inside the messages.
Kind = Literal["local", "cuda", "shm", "bytes", "broadcast"]

_SHM = Path("/dev/shm")
_TOKEN_BYTES = 16


def host_id() -> str:
    """Equal in two processes that may be able to share memory. Opening a buffer is the proof."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return boot.read_text().strip() if boot.exists() else socket.gethostname()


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


class Buffers:
    """The sender's side. While the engine reads one buffer, the other is filled."""

    def __init__(self, kind: Kind, size: int, device: torch.device, count: int = 2) -> None:
        self.kind, self.size, self.token = kind, size, secrets.token_hex(_TOKEN_BYTES)
        self.tensors: list[torch.Tensor] = []
        self._handles: list[str] = []
        try:
            for index in range(1 if kind == "local" else count):
                self._allocate(index, device)
        except BaseException:
            self.close()
            raise

    def _allocate(self, index: int, device: torch.device) -> None:
        if self.kind == "cuda":
            tensor, handle = cuda_ipc.allocate(self.size, device)
            self._handles.append(handle)
        elif self.kind == "shm":
            self._handles.append(f"qrefit-{self.token}-{index}")
            tensor = _map(self._handles[-1], self.size, create=True)
        else:
            # Zeros, since the padding between runs travels too.
            tensor = torch.zeros(self.size, dtype=torch.uint8, device=device)
        self.tensors.append(tensor)

    def offer(self) -> Message:
        """What an engine needs to open them. The token that it finds inside proves that it opened the right ones."""
        for tensor in self.tensors:
            tensor[:_TOKEN_BYTES] = torch.tensor(list(bytes.fromhex(self.token)), dtype=torch.uint8)
            if tensor.is_cuda:
                torch.cuda.synchronize(tensor.device)
        return {"kind": self.kind, "size": self.size, "token": self.token, "handles": self._handles}

    def withdraw(self) -> None:
        """Removes the files' names, so that nothing stays behind whichever process is killed."""
        for name in self._handles if self.kind == "shm" else ():
            (_SHM / name).unlink(missing_ok=True)

    def close(self) -> None:
        self.withdraw()
        tensors, self.tensors = self.tensors, []
        for tensor in tensors if self.kind == "cuda" else ():
            cuda_ipc.free(tensor)


class Opened:
    """The engine's side."""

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
