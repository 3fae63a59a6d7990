"""Where an engine's front end keeps the parcels that come over HTTP, until its ranks have taken them.

A body is read straight into shared memory, which ranks on this host borrow. Those on other hosts get it over a lane.
"""

import logging
import threading
import warnings
import weakref
from dataclasses import dataclass

import numpy as np
import torch

from qrefit._transport.giver import Cargo, Giver, Shelf
from qrefit._transport.memory import SharedMemory
from qrefit._transport.wire import Message, Payload

_log = logging.getLogger("qrefit")
_MIN_BYTES = 64 << 10  # A smaller frame is not worth a room of its own.
_CPU = torch.device("cpu")


@dataclass(eq=False)
class _Room:
    """A piece of memory, and how many requests and parcels use it."""

    memory: SharedMemory
    users: int = 1

    def offset_of(self, payload: Payload) -> int | None:
        offset = np.frombuffer(payload, np.uint8).ctypes.data - self.memory.tensor.data_ptr()
        return offset if 0 <= offset < len(self.memory.tensor) else None


class Depot:
    """Rooms are used again, and last as long as the engine. There are as many as were ever in use at once."""

    def __init__(self, lease: float) -> None:
        self._shelf = Shelf(("source", "share", "number"), alive=False)  # Parcels come before their round is due.
        self.giver = Giver(self._shelf, lease, _CPU)
        weakref.finalize(self, self.giver.close).atexit = False
        self._rooms: list[_Room] = []
        self._kept: dict[tuple[str, int], list[tuple[Message, _Room | None]]] = {}
        self._shares = True
        self._lock = threading.RLock()

    def _new_memory(self, size: int) -> SharedMemory:
        if self._shares:
            try:
                return SharedMemory("shm", size, _CPU)
            except OSError as error:
                _log.warning("Weights that come over HTTP take a slower way, since shared memory fails: %s", error)
                self._shares = False
        return SharedMemory("plain", size, _CPU)

    def lend(self, size: int) -> memoryview:
        """Memory for a frame, until `take_back`."""
        if size < _MIN_BYTES:
            return np.empty(size, np.uint8).data
        with self._lock:
            idle = sorted((room for room in self._rooms if not room.users), key=lambda room: len(room.memory.tensor))
            if room := next((room for room in idle if len(room.memory.tensor) >= size), None):
                room.users = 1
            else:
                for small in idle[:1]:
                    self._rooms.remove(small)
                    small.memory.close()
                self._rooms.append(room := _Room(self._new_memory(size + size // 16)))
            return room.memory.tensor.numpy().data[:size]

    def _room_of(self, payload: Payload) -> _Room | None:
        return next((room for room in self._rooms if len(payload) and room.offset_of(payload) is not None), None)

    def take_back(self, frame: memoryview) -> None:
        with self._lock:
            if room := self._room_of(frame):
                room.users -= 1

    def put(self, request: Message, note: Message, payload: Payload | torch.Tensor) -> None:
        """Keeps a payload where it lies, for the lanes that make this request."""
        with self._lock:
            room = None
            if isinstance(payload, torch.Tensor):
                cargo = Cargo(note, payload)
            elif room := self._room_of(payload):
                room.users += 1
                cargo = Cargo(note, room.memory.tensor[room.offset_of(payload) :][: len(payload)], room.memory)
            else:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # That the bytes are read-only. They are only read.
                    cargo = Cargo(note, torch.from_numpy(np.frombuffer(payload, np.uint8)))
            self._kept.setdefault((request["attempt"], request["number"]), []).append((request, room))
            self._shelf.put(request, lambda request, lends: cargo)

    def release(self, attempt: str, number: int) -> None:
        """All ranks are done with this round."""
        with self._lock:
            for request, room in self._kept.pop((attempt, number), ()):
                self._shelf.remove(request)
                if room is not None:
                    room.users -= 1

    def end(self, attempt: str) -> None:
        with self._lock:
            self._shelf.end(attempt)
            for key in [key for key in self._kept if key[0] == attempt]:
                self.release(*key)
