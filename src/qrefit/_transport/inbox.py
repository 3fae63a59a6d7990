"""Shared memory into which an engine's front end reads an HTTP body, and from which its ranks read the payload.

Without it a payload rides in the engine's own messages, which copy it many times and give each rank all of it.
"""

import logging
import threading

import numpy as np
import torch

from qrefit._transport.buffers import Buffers
from qrefit._transport.wire import Message, Payload

_log = logging.getLogger("qrefit")
# A smaller frame costs less in a message than the ranks' opening of a buffer does.
_MIN_BYTES = 64 << 10
_GROWTH_BYTES = 16 << 20
_START = 256  # The buffer's token lies before this.


def _address(payload: Payload) -> int:
    return int(np.frombuffer(payload, np.uint8).ctypes.data)


class Inbox:
    """One buffer, lent to one request at a time. It grows to the largest frame, and lasts as long as the engine.

    `offer` is what ranks need to open it, until they have.
    """

    def __init__(self) -> None:
        self.is_open = False
        self.offer: Message | None = None
        self._buffers: Buffers | None = None
        self._lent = threading.Lock()

    def lend(self, size: int) -> memoryview | None:
        """Room for a frame, until `take_back`. None if the frame is to go in a message."""
        if not self.is_open or size < _MIN_BYTES or not self._lent.acquire(blocking=False):
            return None
        try:
            if self._buffers is None or self._buffers.size < _START + size:
                self._replace(-(-(_START + size) // _GROWTH_BYTES) * _GROWTH_BYTES)
        except OSError as error:
            self.give_up(error)
        if self._buffers is None:
            self.take_back()
            return None
        return self._buffers.tensors[0].numpy().data[_START : _START + size]

    def take_back(self) -> None:
        self._lent.release()

    def _replace(self, size: int) -> None:
        self._free()
        self._buffers = Buffers("shm", size, torch.device("cpu"), count=1)
        self.offer = self._buffers.offer()

    def _free(self) -> None:
        """A frame that is still being read keeps its mapping."""
        buffers, self._buffers, self.offer = self._buffers, None, None
        if buffers is not None:
            buffers.close()

    def place_of(self, payload: Payload) -> tuple[int, int] | None:
        """Where in the buffer a payload starts and ends, if it lies there."""
        if (buffers := self._buffers) is None or not len(payload):
            return None
        start = _address(payload) - buffers.tensors[0].data_ptr()
        return (start, start + len(payload)) if 0 <= start < buffers.size else None

    def opened(self) -> None:
        """Call once all ranks have opened the buffer."""
        self.offer = None
        if self._buffers is not None:
            self._buffers.withdraw()

    def give_up(self, cause: Exception) -> None:
        _log.warning("Weights that come over HTTP take a slower way to the ranks, since shared memory fails: %s", cause)
        self.is_open = False
        self._free()
