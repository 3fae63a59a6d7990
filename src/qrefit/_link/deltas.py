"""Codes the rounds of a delta on several threads, ahead of the lanes that ask for them."""

import functools
import threading
from collections.abc import Callable

import torch

from qrefit._kernels.compare import digest
from qrefit._plan.boxes import Share
from qrefit._sender.image import SenderImage
from qrefit._transport import delta
from qrefit._transport.cargo import Cargo
from qrefit._transport.threads import Crew

MAX_CODERS = 8  # Each may hold a copy of a share's part of a round.


class _Once:
    """A call that is made by the first thread to want its result. So a lane never waits in a coder's queue."""

    def __init__(self, work: Callable[[], Cargo | None]) -> None:
        self._work, self._lock = functools.cache(work), threading.Lock()

    def __call__(self) -> Cargo | None:
        with self._lock:
            return self._work()


class Deltas:
    """One attempt's deltas against the image's base. Ranks with the same share get the same bytes."""

    def __init__(self, image: SenderImage, coders: Crew) -> None:
        self._image, self._coders, self._lock = image, coders, threading.Lock()
        self._coded: dict[tuple[int, str], _Once] = {}

    def cargo(self, number: int, name: str, share: Share) -> Cargo | None:
        """None if the round's own bytes have to go. `name` is the share's."""
        with self._lock:
            for ahead in range(number, len(self._image.rounds))[: 1 + self._coders.size]:
                if (ahead, name) not in self._coded:
                    self._coded[ahead, name] = once = _Once(functools.partial(_coded, self._image, ahead, share))
                    if ahead != number:
                        self._coders.submit(once)
        return self._coded[number, name]()


def _coded(image: SenderImage, number: int, share: Share) -> Cargo | None:
    if (found := image.changed_part(number, share)) is None:
        return None
    (runs, data), changes = found
    if len(coded := delta.encode(changes)) >= len(data):
        return None
    note = {"runs": runs, "digest": digest(data), "delta": True}
    return Cargo(note, torch.frombuffer(bytearray(coded), dtype=torch.uint8))
