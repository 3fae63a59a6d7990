"""Codes the rounds of a delta on several threads, ahead of the lanes that ask for them."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

import torch

from qrefit._kernels.compare import digest
from qrefit._plan.boxes import Share
from qrefit._sender.image import SenderImage
from qrefit._transport import delta
from qrefit._transport.cargo import Cargo
from qrefit._transport.threads import Serial

_MAX_CODERS = 8  # Each may hold a copy of a share's part of a round.


def new_coders() -> list[Serial]:
    """Not as many as PyTorch has threads, since torchrun gives a trainer only one of those."""
    return [Serial("qrefit-coder") for _ in range(min(_MAX_CODERS, os.cpu_count() or 1))]


class Deltas:
    """One attempt's deltas against the image's base. Ranks with the same share get the same bytes."""

    def __init__(self, image: SenderImage, coders: Sequence[Serial]) -> None:
        self._image, self._coders, self._lock = image, coders, threading.Lock()
        self._coded: dict[tuple[int, str], Future[Cargo | None]] = {}

    def cargo(self, number: int, name: str, share: Share) -> Cargo | None:
        """None if the round's own bytes have to go. `name` is the share's."""
        with self._lock:
            for ahead in range(number, len(self._image.rounds))[: len(self._coders)]:
                if (ahead, name) not in self._coded:
                    coder = self._coders[len(self._coded) % len(self._coders)]
                    self._coded[ahead, name] = coder.submit(partial(self._code, ahead, share))
        return self._coded[number, name].result()

    def _code(self, number: int, share: Share) -> Cargo | None:
        if (found := self._image.changed_part(number, share)) is None:
            return None
        (runs, data), changes = found
        if len(coded := delta.encode(changes)) >= len(data):
            return None
        note = {"runs": runs, "digest": digest(data), "delta": True}
        return Cargo(note, torch.frombuffer(bytearray(coded), dtype=torch.uint8))
