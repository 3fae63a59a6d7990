"""Signs of life from ranks that the front end has not started, such as those on other hosts.

A thread of each rank counts upward in the store of the engine's own process group, so no further port is opened.
"""

import concurrent.futures
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from qrefit._transport.hosts import store_address
from qrefit._transport.threads import in_background

_PULSE_SECONDS = 0.2
_CONNECT_SECONDS = 10

Address = tuple[str, int]


class _Counters:
    """A connection to the store, for one thread at a time. After an error it is made anew."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._store: dist.TCPStore | None = None

    def add(self, rank_ids: Sequence[str], amount: int) -> list[int]:
        store, self._store = self._store, None
        store = store or dist.TCPStore(*self._address, timeout=timedelta(seconds=_CONNECT_SECONDS))
        counts = [store.add(f"qrefit/pulse/{each}", amount) for each in rank_ids]
        self._store = store
        return counts


def start_pulse(rank_id: str) -> Address | None:
    """In a rank. Returns where it can be read, or None if the engine's store is not on the network."""
    if (address := store_address()) is None:
        return None
    counters = _Counters(address)  # The engine's own connection is locked while it waits on that.

    def count() -> None:
        while True:
            with suppress(RuntimeError):
                counters.add([rank_id], 1)
            time.sleep(_PULSE_SECONDS)

    threading.Thread(target=count, name="qrefit-pulse", daemon=True).start()
    return address


class Pulses:
    """The front end's reader. Making one raises a RuntimeError if the store cannot be reached."""

    def __init__(self, address: Address, rank_ids: Sequence[str]) -> None:
        self._counters, self._ids = _Counters(address), rank_ids
        self._counters.add(rank_ids, 0)
        self._reading: Future[list[int]] | None = None

    def read(self) -> list[int] | None:
        """Each rank's count. None if the store does not answer at once, as when its own process is stopped."""
        if self._reading is None or self._reading.done():
            self._reading = in_background("qrefit-pulse", lambda: self._counters.add(self._ids, 0))
        reading = self._reading
        concurrent.futures.wait([reading], _PULSE_SECONDS)
        return reading.result() if reading.done() and reading.exception() is None else None
