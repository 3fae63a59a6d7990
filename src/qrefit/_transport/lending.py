"""The movers `shm` and `cuda`: the lane opens the giver's memory and reads it where it is."""

import contextlib
import os
import socket
from typing import Any

import torch

from qrefit._transport import cuda_ipc
from qrefit._transport.cargo import Cargo, Filling, chunks, copy_now, own_stream
from qrefit._transport.control import Control
from qrefit._transport.memory import SharedMemory, after_last_view, map_descriptor, with_room
from qrefit._transport.wire import Message

_LARGEST_CHUNK = 64 << 20


class Lender:
    """The giver's end. Bytes that lie in no memory of the lane's kind are copied into one of two that do."""

    def __init__(self, kind: Any, control: Control, device: torch.device) -> None:
        self._kind, self._control, self._device, self._stream = kind, control, device, own_stream(device)
        self._spares: list[SharedMemory | None] = [None, None]
        # What the lane has open, each with a view that keeps it from being freed.
        self._lent: dict[int, tuple[SharedMemory, torch.Tensor]] = {}

    def give(self, header: Message, cargo: Cargo) -> None:
        memory, data, descriptor = cargo.memory, cargo.data, None
        if len(data):
            if memory is None or memory.kind != self._kind or memory.closed:
                memory, data = self._copy(cargo)
            if data.untyped_storage().data_ptr() != memory.pointer:
                raise OSError("a cargo's data is no view into its memory")
            header |= {"memory": memory.id, "offset": data.storage_offset()}
            if memory.id not in self._lent:
                self._lent[memory.id], descriptor = (memory, data), memory.descriptor
                header["open"] = {"size": data.untyped_storage().nbytes(), "handle": memory.handle}
        header["closed"] = [key for key, (each, _) in self._lent.items() if each.closed]
        self._control.send(header, descriptor)

    def _copy(self, cargo: Cargo) -> tuple[SharedMemory, torch.Tensor]:
        size, memory = len(cargo.data), self._spares[0]
        if memory is None or len(memory.tensor) < size:
            if memory is not None:
                memory.close()
            memory = SharedMemory(self._kind, with_room(size), self._device)
        self._spares = [self._spares[1], memory]
        for chunk in chunks(size, _LARGEST_CHUNK) if cargo.filling else [slice(0, size)]:
            self._stay_in_touch()
            cargo.wait_for(chunk.stop, self._stay_in_touch)
            copy_now(memory.tensor[chunk], cargo.data[chunk], self._stream)
        return memory, memory.tensor[:size]

    def _stay_in_touch(self) -> None:
        self._control.check()
        self._control.keep_alive()

    def forget(self, dropped: list[int]) -> None:
        for key in dropped:
            self._lent.pop(key, None)

    def close(self) -> None:
        """CUDA forbids freeing what another process has open, so this waits until the lane's socket is closed."""
        if self._kind == "cuda" and self._lent:
            with contextlib.suppress(OSError):
                self._control.socket.setblocking(True)
                while self._control.socket.recv(1 << 16):
                    pass
        self._lent, self._spares = {}, [None, None]


def _close_handle(tensor: torch.Tensor, connection: socket.socket) -> None:
    with connection:
        cuda_ipc.close_handle(tensor)


class Borrower:
    """The lane's end. A memory stays open as long as any view of it lives, even after the lane is closed."""

    def __init__(self, kind: str, control: Control, device: torch.device) -> None:
        self._kind, self._control, self._device = kind, control, device
        self._open: dict[int, torch.Tensor] = {}
        self._dropped: list[int] = []

    def place(self, header: Message) -> torch.Tensor:
        if "open" in header:
            self._open[header["memory"]] = self._attach(header["memory"], **header["open"])
        data = torch.empty(0, dtype=torch.uint8)
        if header["size"]:
            data = self._open[header["memory"]].narrow(0, header["offset"], header["size"])
        for key in header["closed"]:
            self._open.pop(key, None)
        if dropped := [self._dropped.pop() for _ in range(len(self._dropped))]:  # Other threads may be appending.
            self._control.send({"dropped": dropped})
        return data

    def _attach(self, key: int, size: int, handle: str) -> torch.Tensor:
        if self._kind == "cuda":
            tensor = cuda_ipc.open_handle(handle, size, self._device)
            # The copy of the socket keeps the giver from seeing a disconnection while the handle is open.
            after_last_view(tensor, _close_handle, cuda_ipc.alias(tensor), self._control.socket.dup())
        else:
            descriptor = self._control.descriptors.pop()
            try:
                tensor = map_descriptor(descriptor, size)
            finally:
                os.close(descriptor)
        after_last_view(tensor, self._dropped.append, key)
        return tensor

    def fill(self, data: torch.Tensor, filling: Filling) -> None:
        filling.advance(len(data))

    def close(self) -> None:
        self._open = {}
