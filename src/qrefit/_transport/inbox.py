"""Shared memory into which an engine's front end reads an HTTP body, and from which its ranks read the payload.

Without it a payload rides in the engine's own messages, which copy it many times and give each rank all of it.
"""

import logging
import threading
from dataclasses import dataclass

import numpy as np
import torch

from qrefit._transport.buffers import Buffers
from qrefit._transport.wire import Message, Payload

_log = logging.getLogger("qrefit")
# A smaller frame costs less in a message than the ranks' opening of a buffer does.
_MIN_BYTES = 64 << 10
_GROWTH_BYTES = 16 << 20
_START = 256  # The buffer's token lies before this.


@dataclass(frozen=True)
class Place:
    """Where a payload lies in the buffer of this token. If the ranks have not opened that yet, `offer` says how."""

    token: str
    start: int
    stop: int
    offer: Message | None


class Inbox:
    """One buffer, lent to one request at a time. It grows to the largest frame, and lasts as long as the engine.

    A request that finds it lent gets a new one, since the other may have stalled for good. The other keeps its memory,
    and its payload goes in a message.
    """

    def __init__(self) -> None:
        self.is_open = False
        self._buffers: Buffers | None = None
        self._offer: Message | None = None
        self._loan: memoryview | None = None
        self._lock = threading.RLock()

    def lend(self, size: int) -> memoryview | None:
        """Room for a frame, until `take_back`. None if the frame is to go in a message."""
        if not self.is_open or size < _MIN_BYTES:
            return None
        with self._lock:
            if self._buffers is None or self._loan is not None or self._buffers.size < _START + size:
                self._free()
                try:
                    rounded = -(-(_START + size) // _GROWTH_BYTES) * _GROWTH_BYTES
                    self._buffers = Buffers("shm", rounded, torch.device("cpu"), count=1)
                except OSError as error:
                    self._close(error)
                    return None
                self._offer = self._buffers.offer()
            self._loan = self._buffers.tensors[0].numpy().data[_START : _START + size]
            return self._loan

    def take_back(self, room: memoryview) -> None:
        """Ends the loan, if `room` is one. A buffer that no rank has opened would stay in /dev/shm, so it goes."""
        with self._lock:
            if room is self._loan:
                self._loan = None
                if self._offer is not None:
                    self._free()

    def place_of(self, payload: Payload) -> Place | None:
        """None unless the payload lies in the buffer."""
        with self._lock:
            if self._buffers is None or not len(payload):
                return None
            start = np.frombuffer(payload, np.uint8).ctypes.data - self._buffers.tensors[0].data_ptr()
            if not 0 <= start < self._buffers.size:
                return None
            return Place(self._buffers.token, start, start + len(payload), self._offer)

    def opened(self, place: Place, error: Exception | None = None) -> None:
        """Notes that all ranks have opened a buffer, or why not. Another may have taken its place meanwhile."""
        with self._lock:
            if self._buffers is None or self._buffers.token != place.token:
                return
            self._offer = None
            self._buffers.withdraw()
            if error is not None:
                self._close(error)

    def _free(self) -> None:
        """A frame that is still in use keeps its mapping."""
        buffers, self._buffers, self._offer, self._loan = self._buffers, None, None, None
        if buffers is not None:
            buffers.close()

    def _close(self, cause: Exception) -> None:
        _log.warning("Weights that come over HTTP take a slower way to the ranks, since shared memory fails: %s", cause)
        self.is_open = False
        self._free()
